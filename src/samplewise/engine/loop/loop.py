"""The loop: the next batch, the step, and the events that are due."""

import math
import operator
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NoReturn

from samplewise.clock import Clock
from samplewise.data.batches import Batches
from samplewise.data.source import Position, Reader, Share, Source
from samplewise.engine.context import Context
from samplewise.engine.evaluation.goals import UnknownMetric
from samplewise.engine.evaluation.validation import Validation
from samplewise.engine.guards import job
from samplewise.engine.guards.guards import Guards
from samplewise.engine.loop.agenda import Agenda
from samplewise.engine.loop.hooks import Hooks
from samplewise.engine.loop.reports import Reports
from samplewise.engine.loop.signals import Signals
from samplewise.engine.loop.step import Step
from samplewise.engine.persistence.resuming import Decision, Origin, Resumption
from samplewise.engine.persistence.saving import Saver
from samplewise.engine.persistence.state import Call, RunState
from samplewise.engine.update.work import Needed
from samplewise.errors import UserError, warn
from samplewise.parallel.votes import SAVE, SIGNALLED, STOP, Abandoned
from samplewise.runs.progress import describe, describe_speed
from samplewise.torch_private import label


@dataclass
class Loop:
    """One call of `fit` or `rounds`. Every decision follows from the clock or the votes, which all workers share."""

    context: Context
    state: RunState
    step: Step
    resumption: Resumption
    saver: Saver
    reports: Reports
    guards: Guards
    agenda: Agenda
    hooks: Hooks
    validation: Validation | None
    job: str
    """The digest of the objective and the model's code."""

    def __post_init__(self) -> None:
        self._log, self._votes, self._workers = self.reports.log, self.context.votes, self.context.workers
        self._signals = Signals(self._votes, speaks=self._workers.is_leader)
        self._ending: str | None = None
        """The status to end with, once the end has come."""
        self._is_best = False
        """Whether the weights have validated best, and are yet to be saved."""
        self._talked = self._workers.seconds
        self._data_label = label("samplewise/data")

    def fit(self, source: Source) -> None:
        state, agenda, spent = self.state, self.agenda, self.state.stopwatch.spent
        self.context.strategy.check_data(source.cure_for_workers())
        identity, content = self._workers.gather(source.identity())[0], self.guards.content_of(source, "training")
        if not self._begin(Call(identity, agenda.until, content, self.job), source):
            return
        start = state.course.position or Position(
            math.ceil(state.clock.epochs), 0, self.guards.parts_of_a_batch(source)
        )
        reader = self._reader(source)
        shares, sampler = source.for_training(start, reader, self.step.wait), partial(source.sample, reader)
        needed = Needed.SAMPLES if agenda.counts_samples or self.step.needs_samples() else Needed.NOTHING
        # The data stay open for the last checkpoint, since they know how far a loader in `state` has read ahead.
        with closing(shares), self._running():
            stepped = perf_counter()
            while self._ending is None and (share := self._next(shares)) is not None:
                loaded, before = perf_counter(), state.clock
                spent["data"] += loaded - stepped
                if wakes := loaded >= agenda.wake_at:
                    agenda.vote()
                if share.starts_pass or not source.carries_state:
                    state.carried.clear()
                self.step(share.micro_batches, share.epochs, share.indices, share.load_next, needed, sampler)
                state.course.position, stepped = share.position, perf_counter()
                spent["compute"] += stepped - loaded
                if self._votes.agreed() or any(map(operator.ge, state.clock, agenda.horizon)):
                    self._after(before, reports=self.reports.every.crossed(before, self.step.wait()))
                    stepped = perf_counter()
                elif wakes:
                    self._redraw()

    def rounds(self) -> Generator[Clock, None, None]:
        if not self._begin(self.state.course.call._replace(until=self.agenda.until, job=self.job)):
            return
        with self._running():
            while self._ending is None:
                before, started = self.state.clock, perf_counter()
                yield before
                self.state.stopwatch.spent["compute"] += perf_counter() - started
                self._gather_votes()
                self._after(before, reports=False)

    def _after(self, before: Clock, reports: bool) -> None:
        """Do all that is due after a step or round."""
        state, validation, spent = self.state, self.validation, self.state.stopwatch.spent
        spent["communication"] += self._workers.seconds - self._talked
        spent["compute"] -= self._workers.seconds - self._talked
        self._ending = self.agenda.ending()
        if self._ending is not None:
            self.context.strategy.reconcile()
        validates = validation is not None and validation.every.crossed(before, state.clock)
        if reports or validates:
            self.guards.check_progress(state.clock)
            self.reports.write()
        if validates:
            self.hooks.call("on_validation", self._validate(before))
        if self.hooks.call_periodic(before) or validates or (reports and self.hooks.listeners("on_report")):
            self._gather_votes()
            self._ending = self._ending or self.agenda.ending()
        if self._ending is None and self._votes.agreed() & SIGNALLED:
            self._interrupt()
        if self._ending is None and (self._is_best or self.agenda.wants_save(before)):
            self._save()
        self._talked = self._workers.seconds
        self._redraw()
        self.step.refresh()

    def _begin(self, call: Call, source: Source | None = None) -> bool:
        """Take up the run where it stands. Return False if there is nothing to do, so that nothing is written."""
        state, place = self.state, describe(self.state.clock, {})
        self._votes.clear()
        self._gather_votes()
        self._ending = self.agenda.ending()
        decision = self.resumption.decide(call, source, has_reached_until=self._ending is not None)
        if decision is Decision.SKIP:
            self._log.print(f"already beyond {call.until}, at {place}")
            return False
        sets = self.validation.identities(partial(self.guards.content_of, role="validation")) if self.validation else {}
        searches_anew = not state.validations.are_on(sets)
        # Early stopping and plateau decay compare with the best so far, which they forget along with the run.
        watchers = [name for name, each in self.hooks.by_name.items() if each in self.hooks.listeners("on_validation")]
        afresh = watchers if searches_anew or decision is Decision.BEGIN_FORK else []
        state.callbacks.adopt(
            self.hooks.by_name, [*state.callbacks.unclaimed] if decision is Decision.BEGIN_NEXT else afresh
        )
        if decision is Decision.ALREADY_ENDED:
            self._check_same_job(call)
            if not searches_anew:
                self.saver.publish_if_missing()
                state.callbacks.let_go()
                self._log.print(f"{state.course.status} already, at {place}; raise until to go on")
                return False
        if decision in (Decision.BEGIN_FORK, Decision.ROLL_BACK):  # a kill should not cost the change
            self._votes.requests |= SAVE
        callbacks = [*self.hooks.by_name.values()]
        runs_user_code = source is None or self._has_callbacks()
        self.guards.check_start(
            state.clock, [each for each in callbacks if each.state_dict()], runs_user_code=runs_user_code
        )
        if self.validation is not None:
            self.validation.check(getattr(each, "goal", None) for each in self.hooks.listeners("on_validation"))
        if searches_anew or state.course.has_other_data(call) or self.validation is None:
            state.validations.forget()
        state.validations.sets = sets
        state.course.take_up(call, state.clock.steps)
        state.optimizers.is_edited = False
        return True

    def _check_same_job(self, call: Call) -> None:
        """A run that has ended would hand back its old model, whatever the script now says."""
        is_edited = self.state.optimizers.is_edited and self.resumption.origin is Origin.OWN
        if is_edited or (self.resumption.origin is Origin.OWN and job.differ(call.job, self.state.course.call.job)):
            what = "other options for its optimizer" if is_edited else "another objective or model"
            raise UserError(
                f"{self.saver.folder} has ended with {what} than this script has; train in another folder, "
                "or raise until to go on with this one"
            )

    @contextmanager
    def _running(self) -> Iterator[None]:
        state = self.state
        with self._signals.catching():
            try:
                with state.stopwatch.running(), self.saver.noting_failure():
                    self.saver.hold()
                    self.saver.write_summary()
                    self._announce()
                    self._log.listener = self.hooks.report
                    self.saver.written()  # callbacks hear only of this loop's checkpoints
                    self.hooks.call("on_start")
                    self._finish_interrupted_validation()
                    self.step.refresh()
                    try:
                        yield
                    finally:
                        self.step.wait()
                    self._end()
            except BaseException as error:
                self.hooks.call("on_failure", error)
                raise
            finally:
                self._log.listener = None
                self._log.bar.stop()
                state.callbacks.let_go()
                with self._signals.saving():
                    self.saver.release()
            self._votes.gather()
            if self._votes.agreed() & SIGNALLED:
                raise self._signals.interruption()

    def _reader(self, source: Source) -> Reader:
        context, course = self.context, self.state.course
        if isinstance(source, Batches) and source.finds_micro_size:
            if course.micro_size is None:
                passes = [partial(each.objective.trial_pass, clock=self.state.clock) for each in self.step.updates]
                self.step.refresh()
                if not context.model.training:
                    context.model.train()
                course.micro_size = context.memory.find_micro_size(passes, source, trains=True)
            self._log.print(f"micro-batches of {course.micro_size:,}, the largest that fit when the run began")
        saved, room = tuple(self.state.user.parts.values()), context.memory.room_for_data()
        seed, size = context.seeder.seed, course.micro_size
        return Reader(seed, context.workers, context.device, saved, size, room, self._has_callbacks())

    def _has_callbacks(self) -> bool:
        return bool(self.hooks.by_name) or (self.validation is not None and self.validation.has_functions)

    def _finish_interrupted_validation(self) -> None:
        course = self.state.course
        if course.unfinished is not None:
            (before, stops), course.unfinished = course.unfinished, None
            self._votes.requests |= STOP * stops
            self._votes.gather()
            self._after(before, reports=False)

    def _next(self, shares: Iterator[Share]) -> Share | None:
        try:
            with self._data_label:
                share = next(shares, None)
        except Exception:
            # A signal to the whole process group also ends a DataLoader's processes.
            if self._votes.signals and self._workers.processes.count == 1:
                self._interrupt()
            raise
        if share is None:
            self._ending = "out of data"
            if self._workers.is_leader:
                warn(
                    f"the data ran out at step {self.state.clock.steps:,}, before {self.agenda.until}; "
                    "a generator can be read only once, so pass an object whose __iter__ starts anew"
                )
        return share

    def _gather_votes(self) -> None:
        self.agenda.vote()
        self._votes.gather()

    def _validate(self, before: Clock) -> dict[str, float]:
        state, votes = self.state, self._votes
        assert self.validation is not None
        goal = self.validation.goal
        state.course.unfinished = before, bool(votes.agreed() & STOP)
        try:
            with state.stopwatch.timing("validation"), votes.abandoning_evaluation():
                votes.abandon_if_signalled()
                metrics = self.validation.run()
            self._is_best |= state.validations.add(metrics, state.clock, str(goal), goal.cost)
        except Abandoned:
            self._interrupt()
        except UnknownMetric:  # a wrong name should not cost the training so far
            self._save()
            raise
        finally:
            state.course.unfinished = None
        self._log.scalars(metrics, split="validation")
        self._log.print(f"validation  {describe(state.clock, metrics)}{'  (best)' if self._is_best else ''}")
        self.reports.restart_timer()
        return metrics

    def _save(self, *, publish: bool = False) -> None:
        with self.state.stopwatch.timing("checkpoints"), self._signals.saving():
            self._announce_checkpoints(waits=True)  # before the next one prunes them
            self.saver.save(is_best=self._is_best, publish=publish)
            self._announce_checkpoints()
            if self._is_best and not publish:  # a kill leaves no time to write it
                self.saver.write_summary()
        self._is_best, self.agenda.saved_at = False, perf_counter()
        self._votes.withdraw(SAVE)

    def _announce_checkpoints(self, waits: bool = False) -> None:
        for path in self.saver.written(waits):
            self.hooks.call("on_checkpoint", path)

    def _interrupt(self) -> NoReturn:
        self.step.wait()
        self.state.course.status = "interrupted"
        self._save(publish=True)
        outcome = "saved; run the same command to go on" if self.saver.folder else "there is no run_dir to save in"
        self._log.print(f"interrupted at {describe(self.state.clock, {})}: {outcome}")
        raise self._signals.interruption()

    def _end(self) -> None:
        state, steps = self.state, self.state.clock.steps
        self.guards.check_progress(state.clock)
        for update in self.step.updates:
            update.check_has_learned()
        self.reports.write()
        has_merged = self.context.strategy.reconcile()
        # This validation may be off the period, so callbacks do not see it: a higher `until` then changes nothing.
        if self.validation is not None and (has_merged or state.validations.latest_step != steps):
            self._validate(state.clock)
        self.hooks.call("on_end")
        state.course.status, state.course.ended_at = self._ending or "finished", steps
        self._save(publish=True)
        total = state.stopwatch.total
        shares = ", ".join(f"{use} {seconds / total:.0%}" for use, seconds in state.stopwatch.spent.items())
        self._log.print(f"{state.course.status} at {describe(state.clock, {})} after {total:.1f} s: {shares}")

    def _announce(self) -> None:
        clock, parameters = self.state.clock, list(self.context.model.parameters())
        total, frozen = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if not p.requires_grad)
        self._log.print(
            f"{total:,} parameters{f' ({frozen:,} frozen)' if frozen else ''} on {self.context.device}"
            + (f", {count} workers" if (count := self._workers.processes.count) > 1 else "")
            + (f", going on from {describe(clock, {})}" if clock.steps else "")
        )
        self._log.bar.start(self.agenda.share_done())
        self.reports.restart_timer()

    def _redraw(self) -> None:
        if self.agenda.wants_redraw() and self._workers.is_leader:
            status = describe(self.step.wait(), self.reports.pending() or self.state.window.reported)
            self._log.bar.show(self.agenda.share_done(), f"{status}  {describe_speed(self.reports.speed())}")
            self._announce_checkpoints()
        self.agenda.look_ahead()
