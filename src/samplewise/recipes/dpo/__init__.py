"""Direct preference optimization (Rafailov et al., 2023), with the losses of IPO and SimPO as alternatives."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import samplewise as sw
from samplewise.integrations.huggingface import log_probs
from samplewise.recipes._shared.intervals import bounds, known
from samplewise.recipes._shared.language.commands import PredictOptions, export, opened, predict, show
from samplewise.recipes._shared.language.loading import padding
from samplewise.recipes._shared.language.model import Reference, starting_model, trainer_of
from samplewise.recipes.dpo.pairs import Pair, collate, pairs_of
from samplewise.recipes.dpo.settings import Facts, Settings

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


def train(run: sw.Run[Settings]) -> None:
    settings, (config, encoder) = run.settings, opened(run)
    training, validation = pairs_of(run, config, encoder).for_training()
    run.remember(chats=any(pair.is_chat for pair in training), stops=sorted(encoder.stops))
    if run.is_dry:
        return show(encoder, (side for pair in training for side in (pair.chosen, pair.rejected)))

    model = starting_model(run, config, encoder)
    trainer = trainer_of(run, model, Preference(run, model), len(training) / settings.batch)
    held_out = _batches(run, config, validation) if validation else None
    run.fit(trainer, _batches(run, config, training), until=settings.schedule, validation=held_out)
    return None


class Preference:
    """The objective. An answer's reward is how much likelier it has become than under the starting model."""

    def __init__(self, run: sw.Run[Settings], model: Any) -> None:
        self._settings = run.settings
        self._reference = None if run.settings.loss == "simpo" else Reference(run, model)
        self._known: dict[str, Tensor] = {}

    def __call__(self, model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        loss, beta = self._settings.loss, self._settings.reward_scale()
        start = self._at_the_start(model, batch)
        totals, lengths = _totals(log_probs, model, batch), (batch["labels"][..., 1:] != -100).sum(2)
        gains = totals - start
        rewards = beta * (gains / lengths if loss == "simpo" else gains)
        margin = _lead(rewards)
        if loss == "ipo":
            losses = (_lead(gains / lengths) - 1 / (2 * beta)) ** 2
        else:
            losses = -F.logsigmoid(margin - self._settings.target_margin * (loss == "simpo"))
        return {
            "loss": losses,
            "accuracy": margin > 0,
            "margin": margin,
            "chosen_reward": rewards[:, 0],
            "likelihood_accuracy": _lead(totals / lengths) > 0,
        }

    def _at_the_start(self, model: Any, batch: Mapping[str, Tensor]) -> Tensor | float:
        """Each pair goes through the reference alone, so its value is the same in any micro-batch, and can be kept."""
        if self._reference is None:
            return 0.0
        if not batch["labels"].is_cpu:  # there, one more pass costs less than looking at each pair
            return _totals(self._reference, model, batch)
        values = []
        for tokens, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            length = int((labels != -100).nonzero()[:, 1].max()) + 1
            pair = {"input_ids": tokens[:, :length], "labels": labels[:, :length]}
            if (key := sw.digest(*(each.cpu().numpy() for each in pair.values()))) not in self._known:
                self._known[key] = self._reference(model, pair).sum(1)
            values.append(self._known[key])
        return torch.stack(values)


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    config, encoder = opened(run)
    pairs, groups = pairs_of(run, config, encoder).to_score()
    batches, model = _batches(run, config, pairs), starting_model(run, config, encoder)
    preference = Preference(run, model)

    def with_bounds(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        scores = preference(model, batch)
        for name in ("loss", "accuracy", "likelihood_accuracy"):
            scores |= bounds(name, scores[name], groups=groups)
        return scores

    trainer = run.evaluator(model, with_bounds)
    start = trainer.evaluate(batches)
    sw.load_weights(model, run.folder)
    return known(trainer.evaluate(batches)) | {
        f"baseline_{name}": start[name] for name in ("loss", "likelihood_accuracy")
    }


def _totals(scorer: Callable[..., Tensor], model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Both answers of a pair lie in one tree, so their prompt is computed once."""
    return scorer(model, {name: each.flatten(0, 1) for name, each in batch.items()}).sum(1).view(-1, 2)


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


def _batches(run: sw.Run[Settings], config: Any, pairs: list[Pair]) -> sw.Batches:
    size = run.settings.per_pass(run.device, sum(pair.tokens for pair in pairs) / len(pairs))
    return run.batches(pairs, micro_size=size, collate=partial(collate, padding(run.device, config)))
