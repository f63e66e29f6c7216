"""The loop around the steps: when to report, validate, call back, save and stop."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from time import perf_counter
from typing import TYPE_CHECKING

from samplewise import seeds
from samplewise.clock import Clock, Span, parse_limits
from samplewise.data.source import Position, Reader, Share, Source
from samplewise.engine import votes as vote
from samplewise.engine.callbacks import Callback
from samplewise.engine.express import Express
from samplewise.engine.reports import Reports
from samplewise.engine.saving import Saver
from samplewise.engine.stepper import Stepper
from samplewise.errors import Interrupted, UserError, warn
from samplewise.runs.progress import describe

if TYPE_CHECKING:
    from samplewise.engine.trainer import Trainer

_REDRAW_SECONDS = 0.2


class Loop:
    """One call of `fit` or `rounds`. Every decision follows from the clock or the votes, which all workers share."""

    def __init__(
        self,
        trainer: "Trainer",
        stepper: Stepper,
        saver: Saver,
        reports: Reports,
        until: str | Span,
        checkpoint_every: str | Span,
        callbacks: Sequence[Callback],
    ) -> None:
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise UserError(f"{callback!r} is no callback; write sw.Every('100 steps', function)")
        self._trainer, self._stepper, self._saver, self._reports = trainer, stepper, saver, reports
        self._standing, self._workers = saver.standing, stepper.context.workers
        self._limits = parse_limits(until)
        self._clock_limits = [limit for limit in self._limits if limit.unit != "seconds"]
        self._time_limit = min(
            (limit.amount for limit in self._limits if limit.unit == "seconds"), default=float("inf")
        )
        self._save_every = Span.parse(checkpoint_every, "checkpoint_every", zero=False)
        self._callbacks = _by_name(callbacks)
        self._periodic = [
            (Span.parse(callback.every, "every", wall_time=False, zero=False), callback)
            for callback in callbacks
            if callback.every is not None
        ]
        self._validation: Callable[[], Mapping[str, float]] | None = None
        self._validate_every = Span(1, "epochs")
        self._signals = vote.Signals()
        self._is_best = False
        self._started = self._saved_at = self._drawn_at = perf_counter()
        self._seconds_before = self._standing.seconds
        self._talked = self._workers.seconds
        self._horizon: tuple[float, ...] = Clock()
        self._wake_at = 0.0
        self.wishes = 0
        """This worker's votes to stop or save, from `trainer.stop` and `trainer.save`."""
        self.ending: str | None = None
        """The status that the loop will end with, once that is decided."""

    def validate_on(self, validation: Callable[[], Mapping[str, float]], every: Span) -> None:
        self._validation, self._validate_every = validation, every

    def fit(self, source: Source) -> None:
        stepper, standing, context = self._stepper, self._standing, self._stepper.context
        if not self._begin(self._workers.gather(source.describe())[0]):
            return
        start = Position(*standing.position or (math.ceil(stepper.clock.epochs), 0, self._workers.count))
        reader = Reader(context.seed, context.workers, context.device)
        shares = source.for_training(start, reader, lambda: stepper.clock)
        time = standing.time
        with self._running(), closing(shares):
            express, done = Express(stepper), perf_counter()
            while self.ending is None:
                share = self._next(shares)
                if share is None:
                    self._run_out_of_data()
                    break
                loaded, before = perf_counter(), stepper.clock
                time["data"] += loaded - done
                is_news = loaded >= self._wake_at or self._signals.votes or self.wishes
                votes = self._vote(loaded) if is_news else 0
                if not express.step(share):
                    votes = self._step(share, source.carries_state, votes)
                    express.follow(share)
                standing.position, clock, done = share.position, stepper.clock, perf_counter()
                time["compute"] += done - loaded
                if votes or is_news or self._signals.votes or any(map(operator.ge, clock, self._horizon)):
                    if self._after(before, votes, report=self._reports.every.crossed(before, clock)):
                        express.parameters = []
                    done = perf_counter()

    def _step(self, share: Share, carries_state: bool, votes: int) -> int:
        if share.starts_pass or not carries_state:
            self._stepper.carried = {}
        return self._stepper.step(
            share.micro_batches, epochs=share.epochs, votes=votes, indices=share.indices, meanwhile=share.load_next
        )

    def _next(self, shares: Iterator[Share]) -> Share | None:
        try:
            return next(shares, None)
        except Exception:
            # A signal to the whole process group also ends a DataLoader's processes.
            if self._signals.votes and self._workers.count == 1:
                self._interrupt(self._signals.votes)
            raise

    def rounds(self) -> Iterator[Clock]:
        if not self._begin(self._standing.data):
            return
        with self._running():
            while self.ending is None:
                before, started = self._stepper.clock, perf_counter()
                yield before
                self._standing.time["compute"] += perf_counter() - started
                self._after(before, self._gather_votes(), report=False)

    def _after(self, before: Clock, votes: int, report: bool) -> bool:
        """Do all that is due after a step or round. Say whether that ran any of the user's code."""
        clock = self._stepper.clock
        if self._workers.count > 1:
            talked, self._talked = self._workers.seconds - self._talked, self._workers.seconds
            self._standing.time["communication"] += talked
            self._standing.time["compute"] -= talked
        self._decide_ending(votes)
        if self.ending is not None:
            self._stepper.end_blocks()
        validates = self._validation is not None and self._validate_every.crossed(before, clock)
        if report or validates:
            self._reports.write()
        if validates:
            metrics = self._validate()
            for callback in self._callbacks.values():
                self._call_back(callback.on_validation, metrics)
        due = [callback for period, callback in self._periodic if period.crossed(before, clock)]
        for callback in due:
            self._call_back(callback.on_period)
        if validates or due:
            self._decide_ending(votes := votes | self._gather_votes())
        elif self._workers.count == 1:
            votes |= self._signals.votes  # nobody has to agree, so a signal need not wait for the next step
        if self.ending is None:
            if votes & vote.SIGNALLED:
                self._interrupt(votes)
            by_clock = self._save_every.unit != "seconds" and self._save_every.crossed(before, clock)
            if by_clock or votes & vote.SAVE or self._is_best:
                self._save()
        if perf_counter() - self._drawn_at > _REDRAW_SECONDS:
            self._draw()
        self._talked = self._workers.seconds
        self._look_ahead()
        return validates or bool(due)

    def _look_ahead(self) -> None:
        """Find the first reading of each unit, and the first moment, at which anything can be due."""
        clock, horizon = self._stepper.clock, dict.fromkeys(Clock._fields, math.inf)
        periods = [self._reports.every, self._validate_every, self._save_every, *(span for span, _ in self._periodic)]
        coming = [(span.unit, (span.periods(clock) + 1) * span.amount) for span in periods if span.unit in horizon]
        for unit, amount in (*coming, *((limit.unit, limit.amount) for limit in self._clock_limits)):
            horizon[unit] = min(horizon[unit], amount * (1 - 1e-6) - 1e-6)  # too early costs nothing
        self._horizon = tuple(horizon.values())
        next_save = self._saved_at + self._save_every.amount if self._save_every.unit == "seconds" else math.inf
        out_of_time = self._started + self._time_limit - self._seconds_before
        self._wake_at = min(self._drawn_at + _REDRAW_SECONDS, next_save, out_of_time)

    def _vote(self, now: float) -> int:
        votes = self._signals.votes | self.wishes
        if self._workers.is_leader:  # its stopwatch is the one that is saved
            if self._seconds(now) >= self._time_limit:
                votes |= vote.OUT_OF_TIME
            if self._save_every.unit == "seconds" and now - self._saved_at >= self._save_every.amount:
                votes |= vote.SAVE
        return votes

    def _gather_votes(self) -> int:
        return functools.reduce(operator.or_, b"".join(self._workers.gather_bytes(bytes([self._vote(perf_counter())]))))

    def _seconds(self, now: float) -> float:
        return self._seconds_before + now - self._started

    def _decide_ending(self, votes: int) -> None:
        for limit in self._clock_limits:
            if limit.reached(self._stepper.clock):
                self.ending = "finished"
        if votes & vote.STOP:
            self.ending = self.ending or "stopped early"
        if votes & vote.OUT_OF_TIME:
            self.ending = self.ending or "out of time"

    def _begin(self, data: str) -> bool:
        """Take up the run where it stands. Return False if there is nothing to do, so that nothing is written."""
        saver, standing, clock = self._saver, self._standing, self._stepper.clock
        until, at_an_end = " or ".join(map(str, self._limits)), standing.ended_at == clock.steps
        if [data, until] in standing.earlier:
            self._trainer.log.print(f"already beyond {until}, at {describe(clock, {})}")
            return False
        other_data = standing.data not in ("", data)
        if other_data and not (saver.has_looped and (at_an_end or not self._trainer.resumed)):
            raise UserError(
                f"{saver.folder.path if saver.folder else 'the run'} was trained on {standing.data}, and this is "
                f"{data}; give it the same data, or train in another folder"
            )
        repeats = not other_data and standing.until == until
        if saver.has_looped and at_an_end and not repeats:
            standing.callbacks = {}  # a script's next `fit` brings callbacks of its own
        for name, callback in self._callbacks.items():
            if name in standing.callbacks:
                callback.load_state_dict(standing.callbacks[name])

        self._decide_ending(vote.OUT_OF_TIME if self._workers.gather(standing.seconds)[0] >= self._time_limit else 0)
        if at_an_end and (self.ending is not None or (repeats and standing.status == "stopped early")):
            if not saver.is_published():
                saver.publish(saver.save())
                saver.release()
            self._trainer.log.print(f"{standing.status} already, at {describe(clock, {})}; raise until to go on")
            return False
        if at_an_end and not repeats:
            standing.earlier.append([standing.data, standing.until])
        if other_data or self._validation is None:
            standing.forget_validation()
        standing.data, standing.until, standing.position = data, until, None if other_data else standing.position
        return True

    @contextmanager
    def _running(self) -> Iterator[None]:
        saver, standing, log = self._saver, self._standing, self._trainer.log
        with self._signals.caught():
            try:
                saver.hold()
                standing.status = "running"
                if saver.folder is not None and self._workers.is_leader:
                    saver.folder.write_summary(saver.summary())
                self._announce()
                yield
                self._end()
            finally:
                log.progress.stop()
                standing.callbacks = {name: callback.state_dict() for name, callback in self._callbacks.items()}
                saver.release()
            if (votes := self._gather_votes()) & vote.SIGNALLED:
                raise Interrupted(vote.signal_number(votes))

    def _announce(self) -> None:
        context, clock, log = self._stepper.context, self._stepper.clock, self._trainer.log
        parameters = list(context.model.parameters())
        total, frozen = (
            sum(p.numel() for p in group) for group in (parameters, [p for p in parameters if not p.requires_grad])
        )
        log.print(
            f"{total:,} parameters{f' ({frozen:,} frozen)' if frozen else ''} on {context.device}"
            + (f", {self._workers.count} workers" if self._workers.count > 1 else "")
            + (f", going on from {describe(clock, {})}" if clock.steps else "")
        )
        log.progress.start(self._done())
        self._reports.restart_timer()

    def _end(self) -> None:
        standing, clock = self._standing, self._stepper.clock
        self._reports.write()
        merged = self._stepper.end_blocks()
        # This validation may be off the period, so callbacks do not see it: a higher `until` then changes nothing.
        if self._validation is not None and (merged or standing.validated_at != clock.steps):
            self._validate()
        for callback in self._callbacks.values():
            self._call_back(callback.on_end)
        standing.status, standing.ended_at = self.ending or "finished", clock.steps
        self._save(publish=True)
        spent = sum(standing.time.values()) or 1.0
        shares = ", ".join(f"{name} {seconds / spent:.0%}" for name, seconds in standing.time.items())
        self._trainer.log.print(f"{standing.status} at {describe(clock, {})} after {standing.seconds:.1f} s: {shares}")

    def _run_out_of_data(self) -> None:
        self.ending = "out of data"
        if self._workers.is_leader:
            warn(
                f"the data ran out at step {self._stepper.clock.steps:,}, before {self._standing.until}; "
                "a generator can be read only once, so pass an object whose __iter__ starts anew"
            )

    def _interrupt(self, votes: int) -> None:
        self._standing.status = "interrupted"
        self._save(publish=True)
        outcome = "saved; run the same command to go on" if self._saver.folder else "there is no run_dir to save in"
        self._trainer.log.print(f"interrupted at {describe(self._stepper.clock, {})}: {outcome}")
        raise Interrupted(vote.signal_number(votes))

    def _validate(self) -> dict[str, float]:
        standing, clock, started = self._standing, self._stepper.clock, perf_counter()
        assert self._validation is not None
        with self._trainer.evaluating():
            metrics = {name: float(value) for name, value in self._validation().items()}
        goal = self._trainer.goal
        cost = goal.cost(metrics)
        if standing.best is None or standing.goal != str(goal) or cost <= goal.cost(standing.best["metrics"]):
            standing.goal, standing.best = str(goal), {"clock": clock._asdict(), "metrics": metrics}
            self._is_best = True
        standing.validation, standing.validated_at = metrics, clock.steps
        self._trainer.log.scalars(metrics, split="validation")
        self._trainer.log.print(f"validation  {describe(clock, metrics)}{'  (best)' if self._is_best else ''}")
        standing.time["validation"] += perf_counter() - started
        self._reports.restart_timer()
        return metrics

    def _call_back(self, method: Callable[..., None], *arguments: object) -> None:
        context = self._stepper.context
        with seeds.preserved(context.device):
            seeds.reseed(seeds.derive(context.seed, seeds.Purpose.CALLBACK, self._stepper.clock.steps), context.device)
            method(self._trainer, *arguments)

    def _save(self, *, publish: bool = False) -> None:
        standing, started = self._standing, perf_counter()
        standing.seconds = self._seconds(started)
        standing.callbacks = {name: callback.state_dict() for name, callback in self._callbacks.items()}
        checkpoint = self._saver.save(is_best=self._is_best)
        if publish:
            self._saver.publish(checkpoint)
        self._is_best, self._saved_at = False, perf_counter()
        self.wishes &= ~vote.SAVE
        standing.time["checkpoints"] += self._saved_at - started

    def _done(self) -> float:
        seconds = self._seconds(perf_counter())
        return min(1.0, max(limit.fraction(self._stepper.clock, seconds) for limit in self._limits))

    def _draw(self) -> None:
        self._drawn_at = perf_counter()
        if self._workers.is_leader:
            status = describe(self._stepper.clock, self._reports.pending() or self._standing.training)
            self._trainer.log.progress.show(self._done(), status)
            if self._saver.folder is not None:
                self._saver.folder.checkpoints.check()


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Name callbacks by class, so that adding one of another class does not mix up their saved states."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        kind = type(callback).__name__
        named[f"{kind}{seen[kind]}"] = callback
        seen[kind] += 1
    return named
