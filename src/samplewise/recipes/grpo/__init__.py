"""Group relative policy optimization (Shao et al., 2024), with the mean over the whole batch's tokens as in DAPO."""

from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.integrations.huggingface import Encoded, log_probs
from samplewise.recipes._shared.language.commands import PredictOptions, export, opened, predict, show
from samplewise.recipes._shared.language.loading import padding
from samplewise.recipes._shared.language.model import Reference, starting_model, trainer_of
from samplewise.recipes.grpo.prompts import prompts_of
from samplewise.recipes.grpo.rewards import Rewards
from samplewise.recipes.grpo.rollouts import Group, Player
from samplewise.recipes.grpo.scores import Examiner
from samplewise.recipes.grpo.settings import Facts, Settings

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]

_ANSWERS_SHOWN_EVERY = 10


def train(run: sw.Run[Settings]) -> None:
    settings, (config, encoder) = run.settings, opened(run)
    prompts, validation = prompts_of(run, config, encoder).for_training()
    rewards, chats = Rewards(run, prompts + validation), any(isinstance(each.given, list) for each in prompts)
    stops = (
        encoder.stops | {encoder.tokenizer.convert_tokens_to_ids(encoder.template.usual_stop())}
        if chats
        else encoder.stops
    )
    run.remember(chats=chats, stops=sorted(stops), rewards=rewards.names)
    if run.is_dry:
        return show(encoder, (Encoded(each.tokens, np.zeros(len(each.tokens), bool)) for each in prompts))

    model = starting_model(run, config, encoder)
    reference = Reference(run, model) if settings.kl_weight else None
    order = sw.Batches(torch.arange(len(prompts)), settings.batch)
    epoch = lru_cache(1)(lambda number: [batch.tolist() for batch in order.epoch(number, seed=settings.seed)])
    steps, answers = len(epoch(0)) * settings.updates, len(prompts) * settings.group * settings.updates
    trainer = trainer_of(run, model, partial(objective, settings), steps, epoch_size=answers)
    workers, padded = trainer.workers, padding(run.device, config)
    player, size = Player(run, encoder, rewards, trainer), settings.fixed_micro_batch() or 1
    failure: sw.UserError | None = None

    for clock in trainer.rounds(
        until=settings.until or settings.schedule,
        validation=partial(player.score, validation) if validation else None,
        validate_every=settings.validate_every,
        best="max reward" if validation else None,
        checkpoint_every=settings.checkpoint_every,
    ):
        if failure is not None:
            raise failure
        numbers = epoch(clock.steps // steps)[clock.steps % steps // settings.updates]
        own = [numbers[start : start + size] for start in range(0, len(numbers), size)][workers.rank :: workers.count]
        # More answers at once are drawn faster, but their number changes the rounding.
        shares = own if settings.micro_batch or settings.same_bits else [[*chain(*own)]]
        try:
            groups = player.play_all(prompts, shares, settings.group, clock.steps)
        except sw.UserError as error:
            failure = error
            trainer.save()  # when this round is over, so the error waits for the next
            continue
        trainer.log.scalars(player.summary(groups), split="rollout")
        if groups and clock.steps // settings.updates % _ANSWERS_SHOWN_EVERY == 0:
            trainer.log.text("answers", _best_and_worst(groups[0]))

        micro_batches = [
            experience(settings, groups[start : start + size], padded) for start in range(0, len(groups), size)
        ]
        if reference is not None or settings.updates > 1:
            _add_fixed_log_probs(settings, trainer, reference, micro_batches)
        for _ in range(settings.updates):
            trainer.step(*micro_batches)
    return None


def experience(settings: Settings, groups: list[Group], padded: sw.pad) -> dict[str, Tensor]:
    """Return a row for each answer. Its advantage is its reward, standardized within its group."""
    rows, advantages = [], []
    for prompt, answers, _, rewards, _ in groups:
        is_tied = rewards.min() == rewards.max()
        advantages += [*(0 * rewards if is_tied else (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4))]
        for answer in answers:
            # A tied group has no gradient, so it is not computed. Its tokens still count in the mean.
            labels = [-100] * len(answer) if is_tied and not settings.kl_weight else answer
            rows.append(
                (torch.tensor([*prompt.tokens.tolist(), *answer]), torch.tensor([-100] * len(prompt.tokens) + labels))
            )
    tokens, labels = padded(rows)
    lengths = torch.tensor([len(answer) for group in groups for answer in group.answers])
    return {"input_ids": tokens, "labels": labels, "advantages": torch.tensor(advantages).float(), "lengths": lengths}


def objective(settings: Settings, model: Any, batch: dict[str, Tensor]) -> dict[str, sw.Mean]:
    now, advantages = log_probs(model, _rows(batch), temperature=settings.temperature), batch["advantages"][:, None]
    ratio = (now - batch.get("when_drawn", now.detach())).exp()
    clipped = ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range)
    values = {"loss": -torch.minimum(ratio * advantages, clipped * advantages)}
    if settings.updates > 1:
        values["clipped"] = (clipped * advantages < ratio * advantages).float()
    if settings.kl_weight:
        gap = batch["at_the_start"] - now
        values["kl"] = gap.exp() - gap - 1
        values["loss"] = values["loss"] + settings.kl_weight * values["kl"] * ratio
    is_answer = batch["labels"] != -100
    return {name: sw.Mean((each * is_answer).sum(), batch["lengths"].sum()) for name, each in values.items()}


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    config, encoder = opened(run)
    prompts, _ = prompts_of(run, config, encoder).to_score()
    rewards, model = Rewards(run, prompts), starting_model(run, config, encoder)
    player = Examiner(run, encoder, rewards, run.evaluator(model))
    baseline = player.score(prompts)
    sw.load_weights(model, run.folder)
    return player.score(prompts) | {"baseline_reward": baseline["reward"]}


def _add_fixed_log_probs(
    settings: Settings, trainer: sw.Trainer, reference: Reference | None, micro_batches: list[dict[str, Tensor]]
) -> None:
    """With one update, the model that drew the answers is the one that is differentiated, and needs no pass."""

    def fixed(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        rows, values = _rows(batch), {}
        if reference is not None:
            values["at_the_start"] = reference(model, rows, settings.temperature)
        if settings.updates > 1:
            values["when_drawn"] = log_probs(model, rows, temperature=settings.temperature)
        return values

    with trainer.evaluating(), trainer.autocast():
        for batch in micro_batches:
            batch |= fixed(trainer.model, {name: each.to(trainer.device) for name, each in batch.items()})


def _rows(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"input_ids": batch["input_ids"], "labels": batch["labels"]}


def _best_and_worst(group: Group) -> str:
    given = group.prompt.given
    lines = [f"prompt: {(given if isinstance(given, str) else given[-1]['content'])!r:.300}"]
    for number in (group.rewards.argmax(), group.rewards.argmin()):
        lines.append(f"reward {group.rewards[number]:g}: {group.texts[number]!r:.600}")
    return "\n".join(lines)
