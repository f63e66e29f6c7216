"""Replaying a micro-batch's forward and backward pass as one CUDA graph."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samplewise import capture, seeds, torch_private
from samplewise.capture import CannotCapture
from samplewise.data.source import MicroBatch
from samplewise.engine.context import Context
from samplewise.engine.cuda.capturing import Capturing
from samplewise.engine.update.accumulation import Divisors
from samplewise.engine.update.phase import Roster
from samplewise.engine.update.precision import LossScale
from samplewise.engine.update.work import Work
from samplewise.errors import UserError
from samplewise.objective.calling import Objective, Output
from samplewise.tensors import Number, form_of, map_tensors, strangers_in, tensors_in

# Libraries choose their algorithms and allocate their work space in the first few calls.
_EAGER_RUNS = 3
_MOST_GRAPHS = 64
_MOST_RESETS = 16
_NUMBERS = frozenset({bool, int, float})
_MOVES = "something assigns to a tensor's .data, which a replay would not follow; write .data.copy_(...)"


@dataclass(slots=True)
class _Replayed(Output):
    """Its backward pass has been made already."""

    def gradients(self, divisors: Sequence[Number], scale: float) -> tuple[list[Tensor], list[Tensor]]:
        return [], []


class Captured(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: Any
    parameters: list[Tensor]
    """Those that get a gradient."""
    constants: list[Tensor]
    """The graph knows these only by address, and a module drops its cached table when a longer input outgrows it."""


class Graphs:
    """A micro-batch of a shape that has recurred is replayed, and others run as usual.

    Each micro-batch is a graph of its own, since it has its own seed and shape. The graphs share their memory, and
    add their gradients into tensors outside it.
    """

    def __init__(
        self,
        context: Context,
        objective: Objective,
        roster: Roster,
        divisors: Divisors,
        loss_scale: LossScale,
        capturing: Capturing,
    ) -> None:
        self._context, self._objective, self._roster, self._divisors = context, objective, roster, divisors
        self._loss_scale, self._capturing, self._insists = loss_scale, capturing, capturing is Capturing.WHOLE_BATCHES
        self._seen: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, Captured] = {}
        self._most_graphs = _MOST_GRAPHS
        self._sums: dict[Tensor, Tensor] = {}
        self._parameters: list[Tensor] = []
        self._held: list[Tensor] = []
        """The tensors outside the graphs that these know by address."""
        self._addresses: list[int] = []
        self._moves = 0
        """How often they have moved since the last replay."""
        self._pool: Any = None
        self._setting: tuple[Any, ...] = ()
        self._checked: tuple[Any, ...] = ()
        self._resets, self._is_off, self._has_narrow_parameters = 0, False, False
        if objective.takes_clock:
            self._give_up("it takes clock")

    @property
    def takes_micro_batches(self) -> bool:
        return not (self._insists or self._is_off)

    def stand_aside(self, reason: str) -> None:
        if self.takes_micro_batches:
            self._give_up(reason)

    def refresh(self) -> None:
        """Expect that the user's code has changed what the graphs have built in."""
        self._checked = ()

    def replay(self, captured: Captured, micro_batch: MicroBatch, carried: Any) -> Output:
        if captured.inputs:
            torch_private.copy_(captured.inputs, tensors_in((micro_batch.data, carried)))
        self._hand_over(captured.parameters)
        captured.graph.replay()
        self._moves = 0
        # The next replay, of this graph or another, overwrites these.
        return _Replayed(*map_tensors(Tensor.clone, captured.outputs))

    def find(self, micro_batch: MicroBatch, carried: Any, work: Work) -> Captured | None:
        """Return the graph for this micro-batch, which may be captured now, or None if it has to run as usual."""
        if self._is_off or (self._insists and (work.is_split or self._objective.takes_state)):
            return None
        if work.is_split and self._divisors.terms > 1:
            self._give_up("its loss has several denominators, which gradient accumulation has to count first")
        if self._is_off or (work.is_split and self._divisors.provisional is None):
            return None
        if stranger := next(strangers_in((micro_batch.data, carried), self._context.device), None):
            self._give_up(
                f"its batch holds a {stranger}, which a replay would not renew; use tuples or dicts of tensors"
            )
            return None
        self._follow_setting()
        self._follow_moves()
        if work.is_split and self._has_narrow_parameters and not self._is_off:
            self._give_up(
                "gradients of 16-bit parameters are accumulated in float32; keep the trainable ones in float32"
            )
        is_first = all(parameter.grad is None for parameter in self._parameters)
        key = form_of((micro_batch.data, carried)), micro_batch.examples, self._divisors.provisional, is_first
        if key in self._captured or self._is_off:
            return self._captured.get(key)
        if len(self._captured) >= self._most_graphs or self._seen[key] < _EAGER_RUNS:
            if key in self._seen or len(self._seen) < 16 * _MOST_GRAPHS:
                self._seen[key] += 1
            return None
        if not self._capturing.affords_graph(self._context.device):
            self._most_graphs = len(self._captured)  # asking the driver again at every pass would slow them all
            return None
        try:
            self._captured[key] = self._capture(micro_batch, carried, work, is_first)
        except CannotCapture as error:
            if self._insists:
                raise UserError(
                    f"compile='graphs' cannot capture this objective: {error}, or leave compile off"
                ) from error
            self._give_up(str(error))
        return self._captured.get(key)

    def _follow_setting(self) -> None:
        """Drop the graphs if anything that they have built in has changed."""
        if (checked := (self._loss_scale.scale, *self._roster.learners)) == self._checked:
            return
        self._checked = checked
        self._parameters = [p for learner in self._roster.learners for p in learner.parameters if p.requires_grad]
        self._has_narrow_parameters = any(parameter.itemsize < 4 for parameter in self._parameters)
        modules = self._context.inventory.modules
        places = [*map(id, self._context.inventory.members())]
        options = [each for module in modules for each in vars(module).values() if type(each) in _NUMBERS]
        if (setting := (self._loss_scale.scale, [*map(id, self._parameters)], places, options)) != self._setting:
            self._resets += bool(self._captured) and setting[0] == self._setting[0]
            self._setting = setting
            self._start_over()
            if self._resets > _MOST_RESETS:
                self._give_up("the model keeps being changed between steps")

    def _follow_moves(self) -> None:
        """An optimizer or a forward pass may give a tensor other memory at any time, so this precedes every pass."""
        if not self._is_off and _addresses(self._held) != self._addresses:
            self._moves += 1
            self._resets += bool(self._captured)
            self._start_over()
            if self._moves > _EAGER_RUNS or self._resets > _MOST_RESETS:
                self._give_up(_MOVES, is_surprise=True)

    def _start_over(self) -> None:
        self._seen, self._captured, self._sums, self._pool = Counter(), {}, {}, None
        self._held, self._most_graphs = [], _MOST_GRAPHS
        self._hold()

    def _hold(self) -> None:
        tensors = (*self._held, *self._parameters, *self._sums.values(), *_tensors_of(self._context.model))
        self._held = [each for each in dict.fromkeys(tensors) if each.layout is torch.strided]
        self._addresses = _addresses(self._held)

    def _hand_over(self, parameters: list[Tensor]) -> None:
        """Make `.grad` the tensor that the graph writes, with the sum so far if it adds to that."""
        is_first = all(parameter.grad is None for parameter in self._parameters)
        for parameter in parameters:
            total, gradient = self._sums[parameter], parameter.grad
            if gradient is not total:
                if not is_first:
                    total.zero_() if gradient is None else total.copy_(gradient)
                parameter.grad = total

    def _capture(self, micro_batch: MicroBatch, carried: Any, work: Work, is_first: bool) -> Captured:
        model, provisional = self._context.model, self._divisors.provisional
        data, carried = map_tensors(Tensor.clone, (micro_batch.data, carried))
        self._sums |= {each: torch.zeros_like(each) for each in self._parameters if each not in self._sums}
        buffers, generators = [*model.buffers()], seeds.host_states()
        constants = [each.detach() for each in _tensors_of(model) if not isinstance(each, nn.Parameter)]
        self._hold()
        self._pool = self._pool or capture.new_pool()
        with _unmoved(self._held), _without_gradients(self._parameters), capture.capturing(self._pool) as graph:
            output = self._objective(micro_batch._replace(data=data), work.clock, carried)
            divisors = output.counts() if provisional is None else [provisional] * len(output.loss)
            torch.autograd.backward(*output.gradients(divisors, self._loss_scale.scale))
            used = [parameter for parameter in self._parameters if parameter.grad is not None]
            if used:
                write = torch_private.copy_ if is_first else torch_private.foreach("add_")
                write([self._sums[each] for each in used], [each.grad for each in used])
        if any(old is not new for old, new in zip(buffers, model.buffers(), strict=False)):
            self._context.strategy.buffers.rewind()
            raise CannotCapture("a module assigns a new buffer; change it in place")
        if generators != seeds.host_states():
            raise CannotCapture("it draws random numbers on the host; draw them on the device")
        outputs = [(1.0, 0.0, count) for count in output.counts()], output.samples, output.means, output.state
        return Captured(graph, tensors_in((data, carried)), outputs, used, constants)

    def _give_up(self, reason: str, *, is_surprise: bool = False) -> None:
        self._is_off, self._captured, self._sums, self._held = True, {}, {}, []
        self._capturing.excuse(self._context, reason, is_surprise=is_surprise)


@contextmanager
def _without_gradients(parameters: list[Tensor]) -> Iterator[None]:
    earlier = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, earlier, strict=True):
            parameter.grad = gradient


@contextmanager
def _unmoved(tensors: list[Tensor]) -> Iterator[None]:
    """What a capture assigns to `.data` has never been computed, so the old memory is put back."""
    earlier = [tensor.data for tensor in tensors]
    try:
        yield
    finally:
        moved = [(now, old) for now, old in zip(tensors, earlier, strict=True) if now.data_ptr() != old.data_ptr()]
        for tensor, old in moved:
            tensor.data = old
    if moved:
        raise CannotCapture(_MOVES)


def _addresses(tensors: list[Tensor]) -> list[int]:
    return [*map(Tensor.data_ptr, tensors)]


def _tensors_of(model: nn.Module) -> Iterator[Tensor]:
    """Its parameters, its buffers, and the constants that it keeps as plain attributes."""
    for module in model.modules():
        yield from (each for each in vars(module).values() if isinstance(each, Tensor) and not each.requires_grad)
        for table in (*torch_private.member_tables(module), torch_private.buffer_table(module)):
            yield from (each for each in table.values() if isinstance(each, Tensor))
