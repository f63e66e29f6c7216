"""Keeping FSDP2's collectives in one order on all workers, whatever passes each of them makes.

FSDP2 expects every worker to run the same blocks in the same order. Otherwise it hangs, or joins the shards of two
different blocks. So its collectives come in sweeps, which are those of one ordinary forward or backward pass.

1. A worker that needs a collective outside the current sweep finishes that sweep, and then says what it needs.
2. One short message chooses the next sweep. An ordinary micro-batch costs two, however many blocks there are.
3. Every worker makes every collective of the sweep, through FSDP2. For a block that it skips, or if it is idle, it
   gathers weights that it does not use, and adds a gradient of zero.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

from samplewise import torch_private
from samplewise.parallel.sharded.unit import Unit
from samplewise.parallel.workers import Workers

_OUTER = -1
"""The place of a stack's units that are not blocks."""
_NOWHERE = 1 << 20
_RADIX = 1 << 22


class _Action(Enum):
    GATHER = auto()
    GATHER_AND_KEEP = auto()
    """For a backward pass, which needs the weights until the block's reduction."""
    REDUCE = auto()


class _Need(IntEnum):
    """The highest is met first."""

    NOTHING = 0
    NEXT_ROUND = 1
    BACKWARD = 2
    FORWARD = 3


class _Event(NamedTuple):
    action: _Action
    unit: Unit


class Stack:
    """The units that one forward pass uses. `blocks` are in the order in which it is expected to call them."""

    def __init__(self, roots: Sequence[Any], units: Sequence[Unit]) -> None:
        self.roots = roots
        self.outer = [unit for unit in units if not unit.is_block]
        self.blocks = [unit for unit in units if unit.is_block]
        self.called: list[str] = []
        """The names of the blocks in the longest forward pass that this worker has made."""
        self.calling: list[str] = []

    def note_call(self, unit: Unit) -> None:
        if unit.name in self.calling:
            self.calling = []
        self.calling.append(unit.name)
        self.called = max(self.called, self.calling, key=len)

    def reorder(self, called: Sequence[str]) -> None:
        """Let these blocks take their places among each other in this order."""
        by_name = {unit.name: unit for unit in self.blocks}
        following, known = iter(called), set(called)
        self.blocks = [by_name[next(following)] if unit.name in known else unit for unit in self.blocks]

    def place(self, unit: Unit) -> int:
        return self.blocks.index(unit) if unit.is_block else _OUTER

    def forward_sweep(self, start: int) -> list[_Event]:
        units = [*self.outer, *self.blocks] if start == _OUTER else self.blocks[start:]
        return [_Event(_Action.GATHER, unit) for unit in units]

    def backward_sweep(self, start: int, end: int) -> list[_Event]:
        """As in FSDP2, each block is gathered while the one after it computes."""
        blocks = self.blocks[end if end <= start else 0 : start + 1][::-1]
        events = [_Event(_Action.GATHER_AND_KEEP, unit) for unit in blocks[:1]]
        for place, unit in enumerate(blocks):
            events += [_Event(_Action.GATHER_AND_KEEP, following) for following in blocks[place + 1 : place + 2]]
            events.append(_Event(_Action.REDUCE, unit))
        return events + [_Event(_Action.REDUCE, unit) for unit in self.outer]


class Lockstep:
    """One for each process, since a worker that waits has to serve all sharded models."""

    def __init__(self, processes: Workers) -> None:
        self.expects_passes = True
        """False while no worker can be in the user's code, which spares a message before each of the engine's own."""
        self.postponed: set[Unit] = set()
        """The units whose gradients stay unreduced until the update's end."""
        self.round = 0
        """How often all workers have been between two passes at once."""
        self._processes = processes
        self._stacks: weakref.WeakValueDictionary[int, Stack] = weakref.WeakValueDictionary()
        self._registered = 0
        self._sweep: deque[_Event] = deque()
        self._is_agreeing = False

    @classmethod
    def of(cls, workers: Workers) -> "Lockstep":
        processes = workers.processes
        if not isinstance(processes.before_talking, cls):
            processes.before_talking = cls(processes)
        return processes.before_talking

    def register(self, stack: Stack) -> None:
        self._registered += 1
        self._stacks[self._registered] = stack
        for unit in (*stack.outer, *stack.blocks):
            place = self._registered, stack, unit
            unit.group.intercept(partial(self._may_gather, *place), partial(self._after_backward, *place))

    def __call__(self) -> None:
        """Serve the others until all have called this, as they do before any other exchange."""
        if self.expects_passes and not self._is_agreeing:
            self.wait()

    def wait(self) -> None:
        self._serve_until(_Need.NOTHING)

    def end_round(self) -> None:
        """Serve the others until none is in a pass."""
        self._serve_until(_Need.NEXT_ROUND)

    def end_pass(self, stacks: Sequence[Stack]) -> None:
        """Reduce the gradients that this worker still holds."""
        self._finish_sweep()
        for number, stack in [*self._stacks.items()]:
            stack.calling = []
            for unit in (*reversed(stack.blocks), *stack.outer) if stack in stacks else ():
                if unit not in self.postponed and unit.has_gradients():
                    self._reach(_Event(_Action.REDUCE, unit), _Need.BACKWARD, number, stack)
                    self._serve(self._sweep.popleft())
        self._finish_sweep()

    def _may_gather(self, number: int, stack: Stack, unit: Unit, is_prefetch: bool) -> bool:
        """FSDP2 is about to gather a unit that this worker does not hold."""
        is_backward = unit.is_block and torch_private.is_in_backward()
        event = _Event(_Action.GATHER_AND_KEEP if is_backward else _Action.GATHER, unit)
        if is_prefetch and not (self._sweep[0] == event if self._sweep else is_backward and unit.awaits_backward):
            return False
        if unit.is_block and not is_backward:
            stack.note_call(unit)
        self._reach(event, _Need.BACKWARD if is_backward else _Need.FORWARD, number, stack)
        self._sweep.popleft()
        unit.note_gathering()
        return True

    def _after_backward(self, number: int, stack: Stack, unit: Unit) -> None:
        """FSDP2 is about to reduce a unit. What is not reduced here is when the sweep passes it, or the pass ends."""
        if unit.is_block and unit not in self.postponed and unit.has_gradients():
            self._reach(_Event(_Action.REDUCE, unit), _Need.BACKWARD, number, stack)
            self._sweep.popleft()
            unit.reduce(self.round, releases=True)

    def _reach(self, event: _Event, need: _Need, number: int, stack: Stack) -> None:
        """Return once `event` is the next of the sweep."""
        while event not in self._sweep:
            self._finish_sweep()
            place = stack.place(event.unit)
            if need is _Need.FORWARD:
                self._agree(need, number, _NOWHERE - place)
            else:
                waiting = (place for place, unit in enumerate(stack.blocks) if unit.awaits_backward)
                self._agree(need, number, place - _OUTER, next(waiting, _NOWHERE))
        while self._sweep[0] != event:
            self._serve(self._sweep.popleft())

    def _serve_until(self, need: _Need) -> None:
        self._finish_sweep()
        while self._agree(need) > need:
            self._finish_sweep()

    def _agree(self, need: _Need, number: int = 0, reach: int = 0, end: int = _NOWHERE) -> _Need:
        """Choose the next sweep. Of those for one need and stack, that with the longest `reach` covers the others."""
        with self._agreeing():
            request, lowest = self._processes.max_numbers([(need * _RADIX + number) * _RADIX + reach, -end])
        chosen, number, reach = _Need(request // _RADIX**2), request // _RADIX % _RADIX, request % _RADIX
        self.round += chosen is _Need.NEXT_ROUND
        if chosen is _Need.FORWARD:
            self._sweep += self._stacks[number].forward_sweep(_NOWHERE - reach)
        elif chosen is _Need.BACKWARD:
            self._sweep += self._stacks[number].backward_sweep(reach + _OUTER, -lowest)
            for _, unit in self._sweep:
                unit.awaits_backward = False
        return chosen

    def _finish_sweep(self) -> None:
        while self._sweep:
            self._serve(self._sweep.popleft())

    def _serve(self, event: _Event) -> None:
        """Make a collective that this worker's own pass has not asked for, and leave that pass what it is using."""
        action, unit = event
        if action is _Action.REDUCE:
            releases = unit.is_block and not unit.group.is_computing
            if any(unit.trained()) and unit not in self.postponed:
                unit.reduce(self.round, releases=releases)
            elif releases:
                unit.group.release()
            return
        keeps = action is _Action.GATHER_AND_KEEP or unit.group.is_gathered
        unit.note_gathering()
        unit.gather()
        if not keeps:
            unit.group.release()

    @contextmanager
    def _agreeing(self) -> Iterator[None]:
        self._is_agreeing = True
        try:
            yield
        finally:
            self._is_agreeing = False
