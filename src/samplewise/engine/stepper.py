"""One step: every phase's updates on one batch, and then the clock."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from samplewise import torch_private
from samplewise.clock import UNCOUNTED, Clock
from samplewise.data.source import MicroBatch
from samplewise.engine.accumulation import Work
from samplewise.engine.average import MovingAverage
from samplewise.engine.context import Context
from samplewise.engine.metrics import Tally
from samplewise.engine.phase import Phase, learners_by_phase
from samplewise.engine.update import Update
from samplewise.errors import RunError, UserError, suggest, warn
from samplewise.learners.learner import Learner
from samplewise.learners.units import HalfLife
from samplewise.parallel.all_reduce import average
from samplewise.parallel.block_momentum import BlockMomentum

MOST_SKIPS_IN_A_ROW = 20


class Stepper:
    def __init__(
        self,
        context: Context,
        phases: Sequence[Phase],
        compile: Any,
        epoch_size: int | None,
        half_life: HalfLife | None,
    ) -> None:
        by_phase = learners_by_phase(phases, context.model)
        self.context = context
        self.learners: list[Learner] = list(dict.fromkeys(learner for learners in by_phase for learner in learners))
        self.block_learners = [learner for learner in self.learners if isinstance(learner.sync, BlockMomentum)]
        self.updates = [
            Update(context, number, phase, learners, self.learners, compile)
            for number, (phase, learners) in enumerate(zip(phases, by_phase, strict=True))
        ]
        own = set(context.model.parameters())
        self.outside_parameters = [
            p for p in dict.fromkeys(p for each in self.learners for p in each.parameters) if p not in own
        ]
        context.workers.broadcast_([*context.model.parameters(), *context.buffers.current(), *self.outside_parameters])
        self.average = None if half_life is None else MovingAverage(context.model, context.buffers, half_life)
        self.epoch_size = epoch_size
        self.clock = Clock()
        self.carried: dict[str, dict[int, Any]] = {}
        """The objective's `state`, by phase and micro-batch."""
        self.tallies = {update.prefix: Tally() for update in self.updates}
        """Each phase's sums since the last report."""
        self.skips = dict.fromkeys(self.tallies, 0)
        """Each phase's latest run of skipped updates."""
        self.latest: list[Any] = []
        """The sums of the latest step's updates, as `Metrics` takes them."""
        self._swapped = False

    def select(self, name: str | None) -> list[Update]:
        """Return the phase of that name, or else those whose turn it is."""
        if name is None:
            return [each for each in self.updates if each.phase.when is None or each.phase.when(self.clock)]
        names = [update.phase.name for update in self.updates]
        if name not in names:
            raise UserError(f"there is no phase {name!r}; {suggest(name, names) if any(names) else 'leave phase= out'}")
        return [self.updates[names.index(name)]]

    def step(
        self,
        micro_batches: Sequence[MicroBatch],
        *,
        epochs: float | None = None,
        phase: str | None = None,
        votes: int = 0,
        indices: Any = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> int:
        """Train on this worker's share of a batch, after which the clock shows `epochs`. Return everyone's votes."""
        clock, model, epoch_size = self.clock, self.context.model, self.epoch_size
        if not model.training:  # layers that the user has set apart, such as a frozen BatchNorm, stay as they are
            model.train()

        if epochs is None and not epoch_size and not clock.epochs:
            clock = clock._replace(epochs=UNCOUNTED)

        def measure(examples: int, samples: int) -> Clock:
            passed = examples / epoch_size if epoch_size else UNCOUNTED if epochs is None else epochs - clock.epochs
            return Clock(1, examples, samples, passed)

        size, carried, self.latest = None, {}, []
        for update in self.select(phase):
            for repetition in range(update.phase.repeat):
                gradient = update(
                    Work(micro_batches, clock, repetition, self.carried.get(update.prefix, {}), meanwhile),
                    votes,
                    measure,
                )
                votes = gradient.votes
                examples, samples = gradient.sums[:2]
                size = size or measure(round(examples), round(samples) if math.isfinite(samples) else 0)
                self.latest.append((update.prefix, update.objective.formulas, gradient.layout, gradient.sums))
                if gradient.is_finite:
                    self.tallies[update.prefix].add(gradient.layout, gradient.sums)
                    self.skips[update.prefix] = 0
                    carried[update.prefix] = gradient.states
                else:
                    self.note_skip(update, "gradient" if gradient.loss_is_finite else "loss", round(examples), indices)
                for learner in self.block_learners:
                    if isinstance(learner.sync, BlockMomentum) and learner.sync.is_due():
                        self._merge(learner)
        if size is None:
            shares = self.context.workers.gather((sum(micro.examples for micro in micro_batches), votes))
            size = measure(sum(examples for examples, _ in shares), 0)
            votes = functools.reduce(operator.or_, (vote for _, vote in shares))

        self.carried |= carried
        if self.average is not None and not any(self.skips.values()):
            self.average.update(size)
        seen = clock.examples + size.examples
        epochs = seen / epoch_size if epoch_size else self.clock.epochs if epochs is None else epochs
        self.clock = Clock(clock.steps + 1, seen, clock.samples + size.samples, epochs)
        return votes

    def end_blocks(self) -> bool:
        """Merge the blocks under way, so that all workers hold the same weights. Say whether there were any."""
        unmerged = self._unmerged()
        for learner in unmerged:
            self._merge(learner)
        return bool(unmerged)

    @property
    def trains_on_other_weights(self) -> bool:
        """Whether `weights_for_use` changes anything."""
        return bool(self.average and self.average.mass) or (self.context.workers.count > 1 and bool(self._unmerged()))

    @contextmanager
    def weights_for_use(self) -> Iterator[None]:
        """Lend the model the weights to evaluate: the moving average, and in mid-block the workers' mean."""
        if self._swapped or not self.trains_on_other_weights:
            yield
            return
        context = self.context
        everything = (*context.model.parameters(), *context.buffers.current())
        tensors = [tensor.detach() for tensor in everything if tensor.is_floating_point()]
        values = self.average.values if self.average and self.average.mass else tensors
        if self.block_learners and context.workers.count > 1:
            values = average(values, context.workers)
        originals = [tensor.clone() for tensor in tensors]
        torch_private.copy_(tensors, values)
        self._swapped = True
        try:
            yield
        finally:
            self._swapped = False
            with torch.no_grad():
                torch_private.copy_(tensors, originals)

    def _unmerged(self) -> list[Learner]:
        return [each for each in self.block_learners if isinstance(each.sync, BlockMomentum) and each.sync.block.steps]

    def _merge(self, learner: Learner) -> None:
        learner.merge(self.context.workers)
        self.context.buffers.average(self.context.workers)

    def note_skip(self, update: Update, culprit: str, examples: int, indices: Any) -> None:
        self.skips[update.prefix] += 1
        first = self.clock.examples
        batch = f"the run's examples {first:,} to {first + examples - 1:,}"
        if indices is not None:
            batch = f"the data set's examples {', '.join(map(str, indices[:32]))}{', ...' * (len(indices) > 32)}"
        problem = f"the {update.prefix}{culprit} is not finite at step {self.clock.steps + 1:,}, on {batch}"
        if self.skips[update.prefix] >= MOST_SKIPS_IN_A_ROW:
            raise RunError(
                f"{problem}, and that makes {MOST_SKIPS_IN_A_ROW} updates in a row; "
                "look for NaN in those examples, or lower the rate"
            )
        if self.context.workers.is_leader:
            warn(f"{problem}; the update is skipped")
