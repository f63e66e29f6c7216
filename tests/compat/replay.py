"""Replays the golden trajectories through the public API."""

import json
from pathlib import Path

import torch
from torch import nn

import samplewise as sw
from samplewise.compat import cntk, slim

FILES = [json.loads(path.read_text()) for path in sorted(Path(__file__).with_name("golden").glob("*.json"))]
PROBLEM = {name: torch.tensor(values, dtype=torch.float64) for name, values in FILES[0]["problem"].items()}
CASES = {case["name"]: case for file in FILES for case in file["cases"]}


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.b = nn.Parameter(PROBLEM["W"].clone()), nn.Parameter(PROBLEM["b"].clone())

    def forward(self, inputs):
        return inputs @ self.W + self.b


def row_loss(model, batch):
    inputs, targets, *mask = batch
    losses = (model(inputs) - targets).square().sum(-1)
    return sw.mean(losses, mask=mask[0]) if mask else losses


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def micro_batches(call, pieces=1):
    """A call's rows, or its padded sequences, cut into at most `pieces`."""
    columns = [PROBLEM[name][slice(*call["rows"])] for name in ("x", "y")]
    if lengths := call.get("lengths"):
        columns.append(torch.ones(sum(lengths), dtype=torch.bool))
        columns = [nn.utils.rnn.pad_sequence(column.split(lengths), batch_first=True) for column in columns]
    batches = zip(*(column.tensor_split(pieces) for column in columns), strict=True)
    return [batch for batch in batches if len(batch[0])]


def cntk_value(value):
    if isinstance(value, dict):
        options = {name: value[name] for name in value.keys() - {"fn", "value"}}
        return getattr(cntk, value["fn"])(cntk_value(value["value"]), **options)
    return [tuple(item) if isinstance(item, list) else item for item in value] if isinstance(value, list) else value


def cntk_learner(config, model):
    arguments = {name: cntk_value(value) for name, value in config["args"].items()}
    learner = getattr(cntk, config["fn"])([getattr(model, name) for name in config["params"]], **arguments)
    if distributed := config.get("distributed"):
        learner = getattr(cntk, distributed["fn"])(learner, **distributed["args"])
        if distributed.get("metric_aggregator"):
            learner.set_as_metric_aggregator()
    return learner


def slim_value(value, model):
    if not isinstance(value, dict):
        return value
    if "fn" in value:
        decay = {name: value[name] for name in ("decay_steps", "decay_rate", "staircase")}
        if "learning_rate" in value:
            return lambda clock: slim.exponential_decay(value["learning_rate"], clock.steps, **decay)
        return lambda rate, step: slim.exponential_decay(rate, step, **decay)
    if limit := value.get("per_tensor_norm"):
        return lambda pairs: [(slim.clip_by_norm(gradient, limit), variable) for gradient, variable in pairs]
    if name := value.get("class") or value.get("instance") or value.get("factory"):
        kind = getattr(slim, f"{name.replace('SGD', 'GradientDescent')}Optimizer")
        arguments = {key: slim_value(item, model) for key, item in value.get("args", {}).items()}
        return (
            kind if "class" in value else kind(**arguments) if "instance" in value else lambda lr: kind(lr, **arguments)
        )
    return value


def trainer_for(case, **options):
    model, config = Affine(), case["config"]
    if case["library"] == "cntk":
        return sw.Trainer(model, row_loss, [cntk_learner(each, model) for each in config["learners"]], **options)
    arguments = {name: slim_value(value, model) for name, value in config.items()}
    return slim.optimize_loss(model, row_loss, **arguments, **options)


def replay(case, calls, *, pieces=1, run_dir=None, restart_after=()):
    """Return what each call leaves behind. The calls in `restart_after` end with a checkpoint and a new trainer."""
    trainer, results = trainer_for(case, run_dir=run_dir), []
    for number, call in enumerate(calls):
        if "reset_learning_rate" in call:
            trainer.learners[0].reset_learning_rate(cntk_value(call["reset_learning_rate"]))
        loss = trainer.step(*micro_batches(call, pieces)).get("loss")
        result = {"params": flat(trainer.model), "loss": loss}
        if case["library"] == "cntk":
            result["seen"] = trainer.learners[0].total_number_of_samples_seen
        else:
            result["summaries"] = trainer.summaries()
        results.append(result)
        if number in restart_after:
            trainer.save()
            del trainer
            trainer = trainer_for(case, run_dir=run_dir)
            assert trainer.resumed
    return results


def assert_follows(results, calls, atol):
    assert len(results) == len(calls)
    for result, call in zip(results, calls, strict=True):
        torch.testing.assert_close(
            result["params"], torch.tensor(call["params"], dtype=torch.float64), rtol=0, atol=atol
        )
