"""Gradient accumulation for a loss that couples the examples of a batch.

First every micro-batch is encoded, and the loss of all rows is differentiated with respect to those rows. Then each
micro-batch is encoded again, with the same random draws, and passes its rows' gradient back through the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from samplewise import seeds
from samplewise.data.source import MicroBatch
from samplewise.engine.context import Context
from samplewise.engine.update.accumulation import Divisors
from samplewise.engine.update.precision import LossScale
from samplewise.engine.update.work import Work
from samplewise.objective.calling import Objective, Output
from samplewise.objective.coupled import Rows, copy_of, join
from samplewise.objective.scalars.reader import ScalarReader
from samplewise.tensors import Number, to_device

_THE_LOSS = MicroBatch(-1, 0, None)
"""Gives the loss a seed of its own."""


@dataclass(slots=True)
class _Encoded(Output):
    rows: Rows = ()
    slopes: Sequence[Tensor | None] = field(default_factory=list)

    def gradients(self, divisors: Sequence[Number], scale: float) -> tuple[list[Tensor], list[Tensor]]:
        pairs = [(r, s) for r, s in zip(self.rows, self.slopes, strict=True) if r.requires_grad and s is not None]
        return [rows for rows, _ in pairs], [slope for _, slope in pairs]


class Coupling(Divisors):
    """The loss is divided by its own counts when `begin` differentiates it, so no micro-batch needs a divisor."""

    def __init__(
        self, context: Context, objective: Objective, reseed: Callable[[MicroBatch, Work], None], loss_scale: LossScale
    ) -> None:
        super().__init__(
            context, objective, self.forward, ScalarReader(objective, trains=True), is_scaled=loss_scale.is_used
        )
        context.strategy.check_coupled_loss()
        self._reseed, self._loss_scale = reseed, loss_scale
        self._outputs: dict[int, _Encoded] = {}

    def begin(self, work: Work) -> None:
        workers, strategy, own = self._context.workers, self._context.strategy, {}
        # The first micro-batch comes last. If it may keep its graph, that spares it a second pass.
        keeper = strategy.shortcut_for(work.micro_batches)
        live: Rows = ()
        for micro_batch in reversed(work.micro_batches):
            strategy.buffers.rewind()
            with torch.set_grad_enabled(micro_batch is keeper):
                live = self._encode(micro_batch, work)
            own[micro_batch.number] = micro_batch.examples, copy_of(live)
        shares = workers.gather(to_device(own, seeds.CPU)) if workers.count > 1 else [own]
        if not (parts := dict(sorted(item for share in shares for item in share.items()))):
            return
        leads, examples = min(parts) in own, sum(size for size, _ in parts.values())
        sizes = [micro_batch.examples for micro_batch in work.micro_batches]
        strategy.buffers.collect_whole_batch(lambda: self._differentiate(parts, leads, work), examples, sizes, leads)
        if keeper is not None:
            self._outputs[keeper.number].rows = live

    def forward(self, micro_batch: MicroBatch, work: Work) -> Output:
        output = self._outputs.pop(micro_batch.number)
        output.rows = output.rows or self._encode(micro_batch, work)
        return output

    def of(self, output: Output, work: Work) -> Sequence[Number]:
        return ()

    def _encode(self, micro_batch: MicroBatch, work: Work) -> Rows:
        self._reseed(micro_batch, work)
        return self._objective.encode(micro_batch)

    def _differentiate(self, parts: dict[int, tuple[int, Rows]], leads: bool, work: Work) -> None:
        """Every worker does this. The loss's sums, and its own parameters' gradient, count on the one that `leads`."""
        leaves = join([rows for _, rows in parts.values()], self._context.device)
        variables = [leaf.requires_grad_() for leaf in leaves if leaf.is_floating_point() or leaf.is_complex()]
        self._reseed(_THE_LOSS, work)
        # The copies let the loss work in place, as it could on what `encode` returned.
        whole = self._objective.couple([leaf.clone() for leaf in leaves], sum(size for size, _ in parts.values()))
        totals, slopes = whole.gradients(whole.counts(), self._loss_scale.scale)
        if totals and (leads or variables):
            torch.autograd.backward(totals, slopes, inputs=None if leads else variables)

        self.terms, nothing = len(whole.loss), {name: [(0.0, 0, 0)] * len(each) for name, each in whole.means.items()}
        self._outputs = {number: _Encoded([], 0, nothing) for number in parts}  # type: ignore[arg-type]
        self._outputs[min(parts)] = _Encoded([], whole.samples, whole.means)
        for column, leaf in enumerate(leaves):
            sizes = [len(rows[column]) for _, rows in parts.values()]
            pieces = [None] * len(sizes) if leaf.grad is None else leaf.grad.split(sizes)
            for output, piece in zip(self._outputs.values(), pieces, strict=True):
                output.slopes = [*output.slopes, piece]
