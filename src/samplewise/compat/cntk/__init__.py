"""CNTK 2.7's learners and schedules, with its names, arguments, defaults and numbers."""

from samplewise.compat.cntk.distributed import block_momentum_distributed_learner, data_parallel_distributed_learner
from samplewise.compat.cntk.factories import adadelta, adagrad, adam, fsadagrad, momentum_sgd, nesterov, rmsprop, sgd
from samplewise.compat.cntk.schedules import (
    IGNORE,
    learning_parameter_schedule,
    learning_parameter_schedule_per_sample,
    momentum_as_time_constant_schedule,
    momentum_schedule,
    momentum_schedule_per_sample,
)

__all__ = [
    "IGNORE",
    "adadelta",
    "adagrad",
    "adam",
    "block_momentum_distributed_learner",
    "data_parallel_distributed_learner",
    "fsadagrad",
    "learning_parameter_schedule",
    "learning_parameter_schedule_per_sample",
    "momentum_as_time_constant_schedule",
    "momentum_schedule",
    "momentum_schedule_per_sample",
    "momentum_sgd",
    "nesterov",
    "rmsprop",
    "sgd",
]
