"""The one step of every run: each phase's updates on one batch, and then the clock."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from samplewise.clock import UNCOUNTED, Clock
from samplewise.data.source import MicroBatch
from samplewise.engine.context import Context
from samplewise.engine.evaluation.average import MovingAverage
from samplewise.engine.persistence.state import RunState
from samplewise.engine.update.update import Update
from samplewise.engine.update.work import Needed, Outcome, Work
from samplewise.errors import UserError, suggest
from samplewise.objective.scalars.trials import Sampler
from samplewise.objective.totals import Sums


class Step:
    """Runs the updates whose turn it is, and enters their outcomes in the run's state.

    `fit`, `rounds` and `trainer.step` all train through this. Whoever calls it calls `refresh` first, if any of the
    user's code has run since the last step, and `wait` before reading the state.
    """

    def __init__(
        self,
        context: Context,
        state: RunState,
        updates: list[Update],
        average: MovingAverage | None,
        epoch_size: int | None,
    ) -> None:
        self.updates, self.epoch_size = updates, epoch_size
        self.latest: list[tuple[Update, Sums]] = []
        """The updates of the latest step, skipped ones included."""
        self._context, self._state, self._average = context, state, average
        self._takes_turns = any(update.phase.when is not None for update in updates)
        self._work: Work | None = None

    def __call__(
        self,
        micro_batches: Sequence[MicroBatch],
        epochs: float | None = None,
        indices: Any = None,
        meanwhile: Callable[[], None] | None = None,
        needed: Needed = Needed.EVERYTHING,
        sampler: Sampler | None = None,
        phase: str | None = None,
    ) -> None:
        """Train on this worker's share of a batch, after which the clock shows `epochs`, if the data count them."""
        state, clock, model = self._state, self._state.clock, self._context.model
        if not model.training:  # layers that the user has set apart, such as a frozen BatchNorm, stay as they are
            model.train()
        if epochs is None and not self.epoch_size and not clock.epochs:
            clock = clock._replace(epochs=UNCOUNTED)
        is_split = self._context.strategy.always_splits or len(micro_batches) != 1
        self._work = work = Work(
            micro_batches, is_split, clock, epochs, self.epoch_size, state.carried, needed, meanwhile, sampler
        )

        own_generators = self._context.seeder.own
        first, carried, self.latest = None, {}, []
        for update in self.select(phase) if phase is not None or self._takes_turns else self.updates:
            for work.repetition in range(update.phase.repeat):
                with self._context.products:
                    outcome = self._keeping_generators(update, work) if is_split and own_generators else update(work)
                outcome.when_known(partial(self._note, update, clock, indices, self.latest))
                first = first or outcome
                if outcome.culprit is None:
                    carried[update.prefix] = outcome.states
        size = self._size_without_updates(work) if first is None else first.size

        state.carried.update(carried)
        # The average stands still while any phase's latest update is a skipped one.
        if self._average is not None and not state.health.skips.keys() - ({update.prefix} if first else set()):
            self._average.update(size, only_if=first is None or outcome.is_finite)
        examples = clock.examples + size.examples
        epochs = examples / self.epoch_size if self.epoch_size else state.clock.epochs if epochs is None else epochs
        state.clock, self._work = Clock(clock.steps + 1, examples, work.clock.samples + size.samples, epochs), None
        if first is not None and not size.samples:
            first.when_known(self._count_samples)

    def refresh(self) -> None:
        """Take account of whatever the user's code has done to the model and the learners."""
        self._context.inventory.refresh()
        for update in self.updates:
            update.refresh()

    def wait(self) -> Clock:
        """Wait for the latest update, so that the whole state is exact."""
        for update in self.updates:
            update.wait()
        return self._state.clock

    def needs_samples(self) -> bool:
        """Say whether a step depends on its own number of samples, or begins with a look at the clock."""
        looks = self._takes_turns or any(update.objective.takes_clock for update in self.updates)
        return looks or any(each.needs_samples for each in (*self._context.learners, self._average) if each is not None)

    def select(self, name: str | None) -> list[Update]:
        """Return the phase of that name, or else those whose turn it is."""
        if name is None:
            return [each for each in self.updates if each.phase.when is None or each.phase.when(self._state.clock)]
        names = [update.phase.name for update in self.updates]
        if name not in names:
            raise UserError(f"there is no phase {name!r}; {suggest(name, names) if any(names) else 'leave phase= out'}")
        return [self.updates[names.index(name)]]

    def _keeping_generators(self, update: Update, work: Work) -> Outcome:
        with self._context.seeder.keeping_own():
            return update(work)

    def _note(
        self, update: Update, before: Clock, indices: Any, latest: list[tuple[Update, Sums]], outcome: Outcome
    ) -> None:
        sums = update.for_reports(outcome.sums)
        latest.append((update, sums))
        if outcome.culprit is None:
            self._state.window.add(update.prefix, sums)
            self._state.health.note_update(update.prefix, sums)
        else:
            self._state.health.note_skip(update.prefix, outcome.culprit, before, outcome.size.examples, indices)

    def _count_samples(self, outcome: Outcome) -> None:
        """A step's samples may become known only during the next, whose schedules then need them."""
        samples = self._state.clock.samples + outcome.size.samples
        self._state.clock = self._state.clock._replace(samples=samples)
        if self._work is not None:
            self._work.clock = self._work.clock._replace(samples=samples)

    def _size_without_updates(self, work: Work) -> Clock:
        self.wait()
        self._context.votes.gather()
        (examples,) = self._context.workers.sum_numbers([sum(each.examples for each in work.micro_batches)])
        return work.size(Sums(examples))
