"""Calling an objective so that its scalars arrive as totals and counts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from samplewise.data.source import MicroBatch
from samplewise.errors import UserError
from samplewise.objective.calling import Objective, Output, counted, detached
from samplewise.objective.means import Term
from samplewise.objective.scalars.forms import Fold, Sizes, loss_terms
from samplewise.objective.scalars.readings import Kind, Reading, total_and_count
from samplewise.objective.scalars.study import Place, Study, scalars_in
from samplewise.objective.scalars.tracing import Node, Tape
from samplewise.objective.scalars.trials import Split
from samplewise.objective.totals import LOSS, Name, Sum, Sums, Terms
from samplewise.parallel.workers import Workers

_BY_EXAMPLES = Reading(Kind.PER_EXAMPLE)
SPLIT_WOULD_CHANGE_IT = (
    "the loss is a scalar that splitting the batch would change: it is no weighted sum of means, sums and penalties, "
    "or it couples the examples. Return a value per sample, as in `return sw.mean(values, mask=mask)`. If the loss "
    "needs the whole batch, as a contrastive one does, pass `sw.whole_batch(encode, loss)` as the objective. To have "
    "it averaged over the micro-batches all the same, write `return sw.Mean(loss * len(inputs), len(inputs))`"
)


class ScalarReader:
    """One for an objective's training, and one for its evaluation, in which it may take other branches.

    In training, the loss becomes terms that can be differentiated. Anything that is only reported becomes the leaves
    of its expression, and `fold` computes it from their sums.
    """

    def __init__(self, objective: Objective, *, trains: bool) -> None:
        self.is_needed = False
        """Whether the objective has been seen to return a scalar. Tracing costs time, so it waits for that."""
        self.cannot_split_loss = False
        """In evaluation: whether the loss has no value but that of each batch."""
        self.folds: dict[Name, Fold] = {}
        self._objective, self._trains = objective, trains
        self._known: defaultdict[Place, list[Reading]] = defaultdict(list)
        self._widths: list[int] = []
        """For each term of the trained loss, how many terms its scalar became, or 0 if it is a mean already."""

    def __call__(
        self,
        call: Callable[[Tape], Any],
        micro_batch: MicroBatch,
        whole: int,
        study: Callable[[], tuple[Study, Iterable[Split]]],
    ) -> Output:
        """`call` makes the pass under a tape, from the same seed and buffers each time. `whole` counts the examples."""
        returned = call(tape := Tape())
        scalars = self._scalars_in(returned, tape)
        if new := {place: node for place, node in scalars.items() if self._reading(place, node) is None}:
            method, splits = study()
            self._learn(method.readings(new, splits))
            del returned, tape, scalars, new
            # The trials may have changed what the backward pass needs, such as buffers or gathered weights.
            returned = call(tape := Tape())
            scalars = self._scalars_in(returned, tape)
        return self._read(returned, scalars, Sizes(micro_batch.examples, whole))

    def fold(self, sums: Sums) -> Sums:
        """Return the sums with each scalar as one term, as they are when the batch is not split."""
        folded = Sums(sums.examples, sums.samples)
        for name, terms in sums.means.items():
            whole = name._replace(has_leaves=False)
            if name.has_leaves:
                value = self.folds[whole](terms, sums.examples)
                folded.means.setdefault(whole, []).append(Sum(value * sums.examples, sums.examples))
            elif name == LOSS and len(terms) == sum(width or 1 for width in self._widths):
                folded.means[name] = self._fold_loss(terms, sums.examples)
            else:
                folded.means[name] = [*terms]
        return folded

    def share(self, workers: Workers) -> list[dict[Name, Fold]]:
        """Tell workers that have had no micro-batch how to `fold`. Return each worker's own folds."""
        shares = workers.gather((self.folds, self._widths))
        for folds, widths in shares:
            self.folds, self._widths = folds | self.folds, self._widths or widths
        return [folds for folds, _ in shares]

    def _scalars_in(self, returned: Any, tape: Tape) -> dict[Place, Node]:
        # `with_counts` has declared that a scalar term counts the examples.
        is_declared = self._objective.declared_counts is not None
        return {
            place: node for place, node in scalars_in(returned, tape).items() if place[0] != LOSS or not is_declared
        }

    def _reading(self, place: Place, node: Node) -> Reading | None:
        return next((reading for reading in self._known[place] if reading.fits(node)), None)

    def _learn(self, readings: Mapping[Place, Reading | None]) -> None:
        for place, reading in readings.items():
            if reading is None and place[0] == LOSS:
                if self._trains:
                    raise UserError(SPLIT_WOULD_CHANGE_IT)
                self.cannot_split_loss = True
            self._known[place].append(reading or _BY_EXAMPLES)

    def _read(self, returned: Any, scalars: Mapping[Place, Node], sizes: Sizes) -> Output:
        output, means = self._objective.read(returned, sizes.own), {}
        for name, terms in Objective.terms_in(returned).items():
            parts = [self._with_reading((name, number), scalars) for number in range(len(terms))]
            if not any(parts):
                means[name] = output.means[name]
            elif name == LOSS and self._trains:
                output.loss = self._loss_terms(terms, parts, sizes)
                means[name] = detached(output.loss)
            else:
                means |= self._leaves(name, terms, parts, sizes.own)
        output.means, output.has_scalars = means, False
        return output

    def _with_reading(self, place: Place, scalars: Mapping[Place, Node]) -> tuple[Reading, Node] | None:
        if place not in scalars:
            return None
        if (reading := self._reading(place, scalars[place])) is None:
            raise UserError(f"the objective computes {place[0].metric!r} in another way each time; return sw.mean(...)")
        return reading, scalars[place]

    def _loss_terms(self, terms: Iterable[Term], parts: list[tuple[Reading, Node] | None], sizes: Sizes) -> Terms:
        found: Terms = []
        self._widths = []
        for term, part in zip(terms, parts, strict=True):
            own = loss_terms(*part, sizes) if part else counted([term], sizes.own)
            found += [(weight * term.weight, total, count) for weight, total, count in own] if part else own
            self._widths.append(len(own) if part else 0)
        return found

    def _leaves(
        self, name: Name, terms: Iterable[Term], parts: list[tuple[Reading, Node] | None], examples: int
    ) -> dict[Name, Terms]:
        pairs = [*zip(terms, parts, strict=True)]
        traced = [(term.weight, *part) for term, part in pairs if part]
        self.folds[name] = Fold(tuple(reading for _, reading, _ in traced), tuple(weight for weight, _, _ in traced))
        leaves = [total_and_count(*leaf, examples) for _, reading, node in traced for leaf in reading.leaves(node)]
        plain = detached(counted([term for term, part in pairs if not part], examples))
        own = detached([(1.0, total, count) for total, count in leaves])
        return ({name: plain} if plain else {}) | {name._replace(has_leaves=True): own}

    def _fold_loss(self, terms: list[Sum], examples: float) -> list[Sum]:
        folded, rest = [], iter(terms)
        for width in self._widths:
            own = [next(rest) for _ in range(width or 1)]
            quotients = [term.total / term.count for term in own if term.count]
            folded.append(own[0] if not width else Sum(sum(quotients) * examples, examples * bool(quotients)))
        return folded
