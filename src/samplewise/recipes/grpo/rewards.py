"""Reward functions, called as TRL calls them."""

import asyncio
import copy
import importlib.util
import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import samplewise as sw
from samplewise.errors import suggest
from samplewise.recipes.grpo.prompts import Prompt
from samplewise.recipes.grpo.settings import Settings

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)-?\.\d+")
_TRUTHS = ("answer", "solution", "ground_truth")
_OWN_ARGUMENTS = ("prompt", "completion", "completion_ids")


def exact(completions: list[Any], **columns: Any) -> list[float]:
    """1 for the row's answer, whatever white space surrounds it."""
    return [
        float(_text(each).strip() == truth.strip()) for each, truth in zip(completions, _truths(columns), strict=True)
    ]


def number(completions: list[Any], **columns: Any) -> list[float]:
    """1 if the last number is the last one of the row's answer.

    >>> number(["So 1,200.0.", "10-3", "none"], answer=["#### 1200", 3, 3])
    [1.0, 1.0, 0.0]
    """
    wanted = [*map(_last_number, _truths(columns))]
    if None in wanted:
        raise ValueError("the row's answer holds no number")
    return [float(_last_number(_text(each)) == truth) for each, truth in zip(completions, wanted, strict=True)]


_BUILT_IN = {"exact": exact, "number": number}


class Rewards:
    """Each function gets one prompt's group at a time, so no reward depends on how the batch is split."""

    def __init__(self, run: sw.Run[Settings], prompts: Sequence[Prompt]) -> None:
        specs = run.settings.reward
        if not specs:
            raise sw.UserError("this recipe needs a reward; give --reward FILE.py:FUNCTION, exact or number")
        self.names = [spec.rpartition(":")[2] for spec in specs]
        self._functions, self._weights = [*map(_function, specs)], run.settings.reward_weights or (1.0,) * len(specs)
        self._columns = [*{name: None for prompt in prompts for name in prompt.row if name not in _OWN_ARGUMENTS}]

    def __call__(
        self, prompt: Prompt, texts: list[str], tokens: list[list[int]], progress: Any
    ) -> tuple[np.ndarray, list[tuple[str, float]]]:
        """Return each answer's weighted sum, and values to log."""
        count, logged = len(texts), list[tuple[str, float]]()
        completions = (
            texts if isinstance(prompt.given, str) else [[{"role": "assistant", "content": each}] for each in texts]
        )
        data: dict[str, Any] = {name: [prompt.row.get(name)] * count for name in self._columns}
        data |= {"prompts": [prompt.given] * count, "completions": completions, "completion_ids": tokens}
        services = {
            "trainer_state": progress,
            "log_metric": lambda name, value: logged.append((name, float(value))),
            "log_extra": lambda *_, **__: None,
        }
        scores = np.array(
            [
                _called(name, function, copy.deepcopy(data) | services, prompt)
                for name, function in zip(self.names, self._functions, strict=True)
            ]
        )
        if np.isnan(scores).all(0).any():
            raise sw.UserError(f"{prompt.place}: every reward is None for an answer; have one of them return a number")
        for name, own in zip(self.names, scores, strict=True):
            logged += [(f"reward_{name}", each) for each in own.tolist() if not math.isnan(each)]
        return np.array(self._weights) @ np.nan_to_num(scores), logged


def progress_of(clock: sw.Clock) -> SimpleNamespace:
    """What reward functions read from TRL's `trainer_state`."""
    return SimpleNamespace(global_step=clock.steps, epoch=clock.epochs)


def _called(name: str, function: Callable[..., Any], arguments: dict[str, Any], prompt: Prompt) -> list[float]:
    """None says that the function does not apply, and becomes NaN."""
    count = len(arguments["completions"])
    try:
        returned = function(**arguments)
        values = [*(_event_loop().run_until_complete(returned) if inspect.isawaitable(returned) else returned)]
        numbers = [None if value is None else float(value) for value in values]
    except Exception as error:
        raise sw.UserError(f"{prompt.place}: the reward {name} raised {error!r:.300}; correct it or the row") from error
    if len(numbers) != count or not all(math.isfinite(each) for each in numbers if each is not None):
        raise sw.UserError(
            f"{prompt.place}: the reward {name} returned {numbers!r:.200}; return a finite number for each of the "
            f"{count} answers"
        )
    return [math.nan if each is None else each for each in numbers]


_event_loop = cache(asyncio.new_event_loop)  # a client that a function keeps is bound to one


def _function(spec: str) -> Callable[..., Any]:
    if spec in _BUILT_IN:
        return _BUILT_IN[spec]
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not Path(file).is_file():
        raise sw.UserError(f"--reward {spec} names no function in a file; write FILE.py:FUNCTION, exact or number")
    members = vars(_module(Path(file).resolve()))
    if not callable(function := members.get(name)):
        raise sw.UserError(
            f"{file} has no function {name!r}; {suggest(name, [n for n in members if callable(members[n])])}"
        )
    return function  # type: ignore[no-any-return]


@cache
def _module(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"samplewise_reward_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))  # as `python FILE.py` does, so that it finds its neighbours
    spec.loader.exec_module(module)
    return module


def _text(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"])


def _truths(columns: dict[str, Any]) -> list[str]:
    for name in _TRUTHS:
        if None not in columns.get(name, [None]):
            return [*map(str, columns[name])]
    raise ValueError(f"the row has no {' or '.join(_TRUTHS)}")


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None
