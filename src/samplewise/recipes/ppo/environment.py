"""A Gymnasium environment as the agent sees it: flat observations, flat actions, and an episode to replay."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import samplewise as sw
from samplewise.errors import require
from samplewise.recipes.ppo.settings import Settings

# Without a limit, a policy that walks into a wall would be scored for ever.
DEFAULT_EPISODE_LIMIT = 10_000


class Transition(NamedTuple):
    observation: np.ndarray
    action: np.ndarray
    reward: float
    next_observation: np.ndarray
    """What the action led to: at an episode's end its last observation, never the next one's first."""
    terminated: bool
    truncated: bool


class Environment:
    """One environment and its current episode, which its seed and its actions so far describe in full."""

    def __init__(self, name: str, episode_limit: int | None = None, **options: Any) -> None:
        self.name = name
        self._spaces = require("gymnasium", extra="control").spaces
        self.inner = _make(name, episode_limit, options)
        self.choices = self._count_choices()
        """For each part of an action, its number of choices, or 0 if it is continuous."""
        self._observation_space = self.inner.observation_space  # which Gymnasium looks up through all the wrappers
        try:
            self.observation_size = int(self._spaces.flatdim(self.inner.observation_space))
        except (ValueError, NotImplementedError) as error:
            raise sw.UserError(
                f"{name} has observations of no fixed size, {self.inner.observation_space}; "
                "register it with a wrapper that turns them into a Box"
            ) from error

    def reset(self, seed: int) -> None:
        self.seed, self.total_reward, self.is_over = seed, 0.0, False
        self.actions: list[np.ndarray] = []
        self.observation = self._flattened(self.inner.reset(seed=seed)[0])

    def step(self, action: np.ndarray) -> Transition:
        seen, reward, terminated, truncated, _ = self.inner.step(self.native(action))
        reward = float(reward if isinstance(reward, float) else np.asarray(reward).item())
        self.actions.append(action)
        if not math.isfinite(reward):
            raise self._not_finite("a reward")
        before, self.observation = self.observation, self._flattened(seen)
        self.total_reward += reward
        self.is_over = bool(terminated or truncated)
        return Transition(before, action, reward, self.observation, bool(terminated), bool(truncated))

    def episode(self) -> dict[str, Any]:
        """Return the episode so far as plain data. An environment itself could be saved only as a pickle."""
        return {"seed": self.seed, "actions": np.array(self.actions), "observation": self.observation}

    def replay(self, episode: dict[str, Any]) -> bool:
        """Play a saved episode again, and say whether it arrives where it stood."""
        self.reset(episode["seed"])
        for action in episode["actions"]:
            self.step(action)
            if self.is_over:
                return False
        return np.array_equal(self.observation, episode["observation"])

    def native(self, action: np.ndarray) -> Any:
        """Turn the agent's flat action into a member of the action space."""
        space, spaces = self.inner.action_space, self._spaces
        if isinstance(space, spaces.Discrete):
            return int(action[0] + space.start)
        action = action.reshape(space.shape)
        if isinstance(space, spaces.Box):
            low, high = self.action_range
            action = low / 2 * (1 - action) + high / 2 * (1 + action)
            action = np.minimum(np.maximum(action, space.low), space.high)
            action = action if space.dtype.kind == "f" else action.round()
        elif isinstance(space, spaces.MultiDiscrete):
            action = action + space.start
        return np.array(action, dtype=space.dtype)

    @cached_property
    def action_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The continuous actions that the agent's -1 and 1 stand for."""
        space = self.inner.action_space
        bounded = space.bounded_below & space.bounded_above
        return np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)

    def close(self) -> None:
        self.inner.close()

    def _count_choices(self) -> list[int]:
        space, spaces = self.inner.action_space, self._spaces
        if isinstance(space, spaces.Discrete):
            return [int(space.n)]
        if isinstance(space, spaces.MultiDiscrete):
            return [int(choices) for choices in space.nvec.flat]
        if isinstance(space, spaces.MultiBinary | spaces.Box):
            return [0 if isinstance(space, spaces.Box) else 2] * math.prod(space.shape)
        raise sw.UserError(
            f"{self.name} has actions of the kind {type(space).__name__}; "
            "register it with a wrapper that takes a Discrete, MultiDiscrete, MultiBinary or Box"
        )

    def _flattened(self, seen: Any) -> np.ndarray:
        observation = np.array(self._spaces.flatten(self._observation_space, seen), dtype=np.float32)
        if observation.size != self.observation_size:
            raise sw.UserError(
                f"{self.name} gave an observation of {observation.size} numbers, and its space has "
                f"{self.observation_size}; fix the environment's observation_space"
            )
        if np.count_nonzero(np.isfinite(observation)) < observation.size:
            raise self._not_finite("an observation")
        return observation

    def _not_finite(self, what: str) -> sw.UserError:
        return sw.UserError(
            f"{self.name} gave {what} that is not finite, after {len(self.actions)} actions of the episode "
            f"with seed {self.seed}; fix the environment, or register it with a wrapper that replaces such values"
        )


def open_environment(run: sw.Run[Settings], name: str | None = None, **options: Any) -> Environment:
    """Open the run's environment, or the one that the user has named, and check that it fits the run's agent."""
    environment = Environment(name or run.settings.env, run.settings.episode_limit, **options)
    for fact, value in (("observation_size", environment.observation_size), ("choices", environment.choices)):
        if run.facts.get(fact, value) != value:
            environment.close()
            raise sw.UserError(
                f"{environment.name} does not fit the agent in {run.folder}: {fact} is {run.facts[fact]} in the run, "
                f"and {value} here; use an environment with the spaces that it was trained on"
            )
        run.remember(**{fact: value})
    return environment


def _make(name: str, episode_limit: int | None, options: dict[str, Any]) -> Any:
    gymnasium = require("gymnasium", extra="control")
    module, colon, _ = name.rpartition(":")
    if colon and not all(part.isidentifier() for part in module.split(".")):
        raise sw.UserError(f"--env={name!r} names no module before its colon; write it as 'my_package.envs:Name-v0'")
    try:
        inner = gymnasium.make(name, max_episode_steps=episode_limit, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise sw.UserError(
            f"--env={name!r} cannot be made ({' '.join(str(error).split())}); give an installed environment, "
            "or 'module:Name-v0' with the module on PYTHONPATH"
        ) from error
    return inner if inner.spec.max_episode_steps else gymnasium.wrappers.TimeLimit(inner, DEFAULT_EPISODE_LIMIT)
