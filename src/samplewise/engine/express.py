"""The commonest step, with nothing decided twice.

On a small model, the general step's decisions cost half as much as the arithmetic. Between two events of a loop
they all come out the same, so this repeats the last general step's choices. It gives the same bits, and hands
anything unusual back to the general step.
"""

import math
import random

import numpy as np
import torch
from torch import Tensor

from samplewise import seeds, torch_private
from samplewise.clock import Clock
from samplewise.data.source import Share
from samplewise.engine.accumulation import backward, slope_for_each
from samplewise.engine.metrics import sum_rows
from samplewise.engine.objective import ONE_LOSS
from samplewise.engine.stepper import Stepper
from samplewise.learners.learner import Learner
from samplewise.tensors import read


class Express:
    """Serves one worker on the CPU with one micro-batch, one term, and one learner on the fused path."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._context = stepper, stepper.context
        self._update, self._learner = stepper.updates[0], stepper.learners[0]
        self._run_backward = torch_private.backward_function()
        self._seeder = _Seeder()
        self._is_possible = (
            (stepper.context.workers.count, len(stepper.updates), len(stepper.learners)) == (1, 1, 1)
            and stepper.context.device.type == "cpu"
            and not stepper.context.precision.is_scaled
            and (stepper.average, stepper.epoch_size, self._update.phase.when) == (None, None, None)
            and self._update.phase.repeat == 1
            and not self._update.objective.takes_state
            and type(self._learner) is Learner
        )
        self._frozen: list[Tensor] = []
        self.parameters: list[Tensor] = []
        """Those that the last general step updated. Empty it after any user's code that may have changed them."""

    def follow(self, share: Share) -> None:
        """Get ready to repeat the general step that has just been made, if it was of the common kind."""
        self.parameters = []
        if self._is_possible and len(share.micro_batches) == 1 and not any(self._stepper.skips.values()):
            layout = self._stepper.latest[0][2]
            if layout and layout[0][2] == 1 and self._update.trains_everything and self._learner.can_repeat():
                self.parameters = [parameter for parameter in self._learner.parameters if parameter.grad is not None]
                self._is_possible = len(self.parameters) == sum(p.requires_grad for p in self._learner.parameters)
                self.parameters *= self._is_possible
                self._frozen = [parameter for parameter in self._learner.parameters if not parameter.requires_grad]
                self._seeder.watch()

    def step(self, share: Share) -> bool:
        """Make the step, or return False with the run as it was."""
        parameters, stepper, buffers = self.parameters, self._stepper, self._context.buffers
        if not parameters or len(share.micro_batches) != 1 or not self._context.model.training:
            return False
        clock, (micro_batch,), objective = stepper.clock, share.micro_batches, self._update.objective
        buffers.remember()
        for parameter in parameters:
            parameter.grad = None
        self._seeder.reseed(seeds.derive(self._context.seed, seeds.Purpose.TRAIN, clock.steps, 0, 0, 0))

        returned = objective.run(micro_batch, clock)
        if type(returned) is Tensor and returned.ndim == 1 and returned.dtype is torch.float32 and returned.grad_fn:
            samples = returned.shape[0]
            self._run_backward((returned,), (slope_for_each(samples),))
            layout, total = ONE_LOSS, float(returned.detach().sum())
            sums: list[float] = [micro_batch.examples, samples, total, samples]
        else:
            output = objective.read(returned, micro_batch.examples)
            backward(output, [count for _, _, count in output.loss], 1.0)
            layout, sums = output.layout, sum_rows(read(output.numbers, seeds.CPU), output.layout, 1)

        gradients = [parameter.grad for parameter in parameters]
        has_thawed = self._frozen and any(parameter.grad is not None for parameter in self._frozen)
        if has_thawed or not (self._seeder.sufficed() and layout[0][2] == 1 and self._learner.fits_again(gradients)):
            buffers.discard_changes()
            return False
        norm = math.hypot(*map(Tensor.tolist, torch_private.norms(gradients)))  # type: ignore[arg-type]
        examples, samples = micro_batch.examples, round(sums[1]) if math.isfinite(sums[1]) else 0
        loss_is_finite = math.isfinite(sums[1] + sums[2] + sums[3])
        if loss_is_finite and math.isfinite(norm):
            if sums[3]:
                self._learner.repeat(clock, (1, examples, samples, share.epochs - clock.epochs), gradients, norm)
            stepper.tallies[self._update.prefix].add(layout, sums)
        else:
            buffers.discard_changes()
            stepper.note_skip(self._update, "gradient" if loss_is_finite else "loss", examples, share.indices)
            self.parameters = []  # the general step counts how long this goes on
        stepper.clock = Clock(clock.steps + 1, clock.examples + examples, clock.samples + samples, share.epochs)
        return True


class _Seeder:
    """Seeds NumPy and Python only once something draws from them, since that costs a tenth of a small step.

    Twin generators tell: as long as each global one gives its twin's next number, nobody else has drawn from it.
    """

    def __init__(self) -> None:
        self._seeds_all = False
        self._python, self._numpy = random.Random(), np.random.RandomState()

    def watch(self) -> None:
        if not self._seeds_all:
            for generator in (random, np.random, self._python, self._numpy):
                generator.seed(0)

    def reseed(self, seed: int) -> None:
        if self._seeds_all or not self.sufficed():  # a data set may have drawn since the last step
            seeds.reseed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def sufficed(self) -> bool:
        """Say whether all draws since `reseed` came from generators that it seeded."""
        if self._seeds_all:
            return True
        self._seeds_all = random.random() != self._python.random() or np.random.random() != self._numpy.random()
        return not self._seeds_all
