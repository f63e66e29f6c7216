"""Finding the readings of an objective's scalars, by trials."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from samplewise import seeds
from samplewise.clock import Clock
from samplewise.objective.calling import Objective
from samplewise.objective.scalars.forms import NotLinear, Sizes, loss_terms
from samplewise.objective.scalars.readings import Evidence, Kind, Reading, walk, without_trial
from samplewise.objective.scalars.tracing import Node, Tape, needs_gradient
from samplewise.objective.scalars.trials import Split, Stillness
from samplewise.objective.totals import LOSS, Name

Place = tuple[Name, int]
"""A mean that the objective returns, and the number of one of its terms."""

_COMPARED_TENSORS = 8


def scalars_in(returned: Any, tape: Tape) -> dict[Place, Node]:
    node_of = tape.nodes()
    return {
        (name, number): node_of(term.total)
        for name, terms in Objective.terms_in(returned).items()
        for number, term in enumerate(terms)
        if term.denominator is None and isinstance(term.total, Tensor)
    }


@dataclass
class Study:
    objective: Objective
    clock: Clock
    device: torch.device
    trains: bool
    """Whether the loss has to be linear in its totals, so that its gradient can be accumulated."""
    may_differentiate: bool

    def readings(self, scalars: Mapping[Place, Node], splits: Iterable[Split]) -> dict[Place, Reading | None]:
        """Return a reading of each of a real pass's `scalars`, or None for one that a split would change."""
        found: dict[Place, Reading | None] = {}
        for split in splits:
            # Passes without gradients need next to no memory, and they settle all ordinary scalars.
            for holds_draws, differentiates in product((True, False), (False, True)[: 1 + self.trains]):
                trial = self._try(split, holds_draws, differentiates)
                for place in scalars.keys() & trial.keys() - found.keys():
                    found |= self._conclude(place, scalars[place], trial[place], differentiates)
                if found.keys() == scalars.keys():
                    return found
        return found | {place: self._without_trial(place, scalars[place]) for place in scalars.keys() - found.keys()}

    def _conclude(
        self, place: Place, real: Node, evidence: Evidence, differentiates: bool
    ) -> dict[Place, Reading | None]:
        """Return nothing if this trial leaves the matter open."""
        if not math.isfinite(float(torch.as_tensor(evidence.nodes[-1].value).detach())):
            return {}
        candidates = [*evidence.candidates()]
        is_trained = self.trains and place[0] == LOSS
        for reading in (each for each in candidates if each.fits(real) and (not is_trained or _is_linear(each, real))):
            if not is_trained or not _rests_on_values(reading, real):
                return {place: reading}
            if not differentiates:
                return {}
            if not self.may_differentiate or _gradients_agree(evidence, reading):
                return {place: reading}
        if is_trained and not differentiates and candidates:
            return {}
        # The trial's examples may have taken another branch of the objective than the real ones.
        is_conclusive = evidence.tolerance is not None and (
            not candidates or any(each.fits(real) for each in candidates)
        )
        return {place: None} if is_conclusive else {}

    def _without_trial(self, place: Place, real: Node) -> Reading | None:
        reading = without_trial(real)
        return None if reading and self.trains and place[0] == LOSS and not _is_linear(reading, real) else reading

    def _try(self, split: Split, holds_draws: bool, differentiates: bool) -> dict[Place, Evidence]:
        """An objective may fail on a batch of our own making in any way, and then this trial shows nothing."""
        for call, tolerance in self._precisions():
            with suppress(Exception), warnings.catch_warnings(action="ignore"), seeds.preserved(self.device):
                before, passes = _generators(self.device), []
                for micro_batch in split.micro_batches:
                    gradients = nullcontext() if differentiates else torch.no_grad()
                    with gradients, Stillness(holds_draws=holds_draws), Tape() as tape:
                        returned = call(micro_batch, self.clock)
                    passes.append(scalars_in(returned, tape))
                limit = tolerance if holds_draws and _generators(self.device) == before else None
                examples = tuple(micro_batch.examples for micro_batch in split.micro_batches)
                return {
                    place: Evidence(tuple(each[place] for each in passes), examples, limit, split.are_unlike)
                    for place in passes[0].keys() & passes[1].keys() & passes[2].keys()
                }
        return {}

    def _precisions(self) -> Iterator[tuple[Callable[..., Any], float]]:
        """Yield a way to call the objective, with the relative difference that rounding may then make."""
        weights = (each for each in self.objective.model.parameters() if each.is_floating_point())
        sizes = {vars(each).get("computes_in", each).itemsize for each in weights}  # a shard may be gathered in 16 bits
        single = 1e-3 if self.device.type == "cpu" else 5e-3  # a GPU may multiply in TF32
        yield self.objective.plain, {8: 1e-5, 4: single}.get(min(sizes, default=4), 5e-2)
        yield self.objective.uncompiled, 5e-2


def _is_linear(reading: Reading, node: Node) -> bool:
    try:
        loss_terms(reading, node, Sizes(1, 1))
    except NotLinear:
        return False
    return True


def _rests_on_values(reading: Reading, real: Node) -> bool:
    """Say whether only its values speak for a leaf. An untrained model's losses are alike under any weights."""

    def is_guess(leaf: Reading, node: Node) -> bool:
        if leaf.kind is Kind.FIXED:
            untraced = (each.value for each in walk(node) if each.operation in ("given", "custom function"))
            return not bool(node.value) or any(isinstance(each, Tensor) and each.grad_fn for each in untraced)
        return leaf.kind is Kind.PER_EXAMPLE or (leaf.kind is Kind.TOTAL and node.operation != "sum")

    return any(needs_gradient(node) and is_guess(leaf, node) for leaf, node in reading.leaves(real))


def _gradients_agree(evidence: Evidence, reading: Reading) -> bool:
    together, predicted = evidence.nodes[-1].value, evidence.predicted(reading)
    if not (isinstance(together, Tensor) and together.requires_grad and evidence.tolerance):
        return True
    parameters = [*islice(_nearest_parameters(together), _COMPARED_TENSORS)]
    try:
        right, found = (
            torch.cat([each.to_dense().flatten().double() for each in _gradients(value, parameters)])
            for value in (together, predicted)
        )
    except RuntimeError:  # reentrant checkpointing, say, gives no gradient to anything but `backward`
        return True
    return not bool((found - right).norm() > 3 * evidence.tolerance * right.norm() + 1e-7)


def _gradients(value: Tensor, parameters: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)


def _nearest_parameters(loss: Tensor) -> Iterator[Tensor]:
    """Those nearest the loss have the shortest backward pass."""
    reached: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    for function in filter(None, reached):
        if isinstance(parameter := getattr(function, "variable", None), torch.nn.Parameter):
            yield parameter
        reached += (following := [*dict.fromkeys(each for each, _ in function.next_functions if each not in seen)])
        seen.update(following)


def _generators(device: torch.device) -> object:
    on_device = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return seeds.host_states(), on_device
