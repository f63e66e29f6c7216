"""Drawing answers, and scoring each once."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

import samplewise as sw
from samplewise.integrations import huggingface
from samplewise.recipes._shared.language.commands import stops_of
from samplewise.recipes.grpo.prompts import Prompt
from samplewise.recipes.grpo.rewards import Rewards, progress_of
from samplewise.recipes.grpo.settings import Settings

_ANSWERS_AT_ONCE = 64


class Group(NamedTuple):
    """One prompt's answers."""

    prompt: Prompt
    answers: list[list[int]]
    texts: list[str]
    rewards: np.ndarray
    logged: list[tuple[str, float]]


class Player:
    def __init__(
        self, run: sw.Run[Settings], encoder: huggingface.Encoder, rewards: Rewards, trainer: sw.Trainer
    ) -> None:
        self._settings, self._rewards, self._trainer = run.settings, rewards, trainer
        self._tokenizer, self._stops = encoder.tokenizer, stops_of(run, encoder)

    def play(self, prompts: Sequence[Prompt], numbers: Sequence[int], count: int, step: int) -> list[Group]:
        """Answer the prompts with these numbers, together. An answer's draws do not depend on its company."""
        settings, trainer, groups = self._settings, self._trainer, []
        size = _ANSWERS_AT_ONCE // count or 1
        for some in (numbers[start : start + size] for start in range(0, len(numbers), size)):
            with trainer.autocast():
                drawn = huggingface.sample(
                    trainer.model,
                    [prompts[number].tokens.tolist() for number in some],
                    count,
                    max_new_tokens=settings.max_new_tokens,
                    temperature=settings.temperature,
                    stop=self._stops,
                    seeds=[(settings.seed, step, number) for number in some],
                )
            groups += [self._scored(prompts[number], answers) for number, answers in zip(some, drawn, strict=True)]
        return groups

    def play_all(
        self, prompts: Sequence[Prompt], shares: Sequence[Sequence[int]], count: int, step: int
    ) -> list[Group]:
        """Play this worker's shares. If a reward fails on any worker, all raise its error."""
        groups, failure = [], None
        with self._trainer.evaluating():
            try:
                groups = [group for numbers in shares for group in self.play(prompts, numbers, count, step)]
            except sw.UserError as error:
                failure = error
        if message := next(filter(None, self._trainer.workers.gather(failure and str(failure))), None):
            raise sw.UserError(message) from failure
        return groups

    def score(self, prompts: Sequence[Prompt]) -> dict[str, float]:
        """Answer each prompt once, with the same draws at every step."""
        workers, numbers = self._trainer.workers, range(len(prompts))
        shares = [numbers[start : start + _ANSWERS_AT_ONCE] for start in numbers[::_ANSWERS_AT_ONCE]]
        metrics = self.summary(self.play_all(prompts, shares[workers.rank :: workers.count], 1, -1))
        return {name: value for name, value in metrics.items() if name != "spread"}

    def summary(self, groups: list[Group]) -> dict[str, float]:
        """Return the means over all workers' groups."""
        values = defaultdict(list)
        for share in self._trainer.workers.gather([group.logged for group in groups]):
            for name, value in (pair for logged in share for pair in logged):
                values[name].append(value)
        return {name: fmean(values[name]) for name in sorted(values)}

    def _scored(self, prompt: Prompt, answers: list[list[int]]) -> Group:
        has_ended = [answer[-1] in self._stops for answer in answers]
        kept = [answer[: len(answer) - ended] for answer, ended in zip(answers, has_ended, strict=True)]
        texts = [self._tokenizer.decode(each, skip_special_tokens=True) for each in kept]
        rewards, logged = self._rewards(prompt, texts, answers, progress_of(self._trainer.clock))
        columns: dict[str, Any] = {
            "reward": rewards,
            "spread": [rewards.std(ddof=len(answers) > 1)],
            "length": map(len, answers),
            "cut_off": [not ended for ended in has_ended],
        }
        logged += [(name, float(value)) for name, each in columns.items() for value in each]
        return Group(prompt, answers, texts, rewards, logged)
