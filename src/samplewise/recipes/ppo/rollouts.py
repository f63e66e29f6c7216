"""Playing many environments side by side, to the same result on any number of workers."""

from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import warn
from samplewise.recipes.ppo.environment import Transition, open_environment
from samplewise.recipes.ppo.model import Agent
from samplewise.recipes.ppo.settings import Settings

# Test and validation episodes count up from below this, so training never plays one of them.
FIRST_TRAINING_SEED = 2**30


class Rollout(NamedTuple):
    """The fields of `Transition`, each of shape [time, environments, ...]."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    terminated: Tensor
    truncated: Tensor


class Players:
    """The training environments. Each worker steps its share of them, and all receive the whole rollout."""

    same_on_all_workers = True
    """Tells the trainer that `state_dict` holds every worker's episodes, so any number of workers can load it."""

    def __init__(self, run: sw.Run[Settings]) -> None:
        self._run = run
        self._transitions = 0
        numbers = range(run.workers.rank, run.settings.envs, run.workers.count)
        self._own = {number: open_environment(run) for number in numbers}
        for number in self._own:
            self._start_episode(number)

    @torch.no_grad()
    def play(self, agent: Agent) -> tuple[Rollout, dict[str, float]]:
        """Return the next rollout, and the metrics of the episodes that ended in it."""
        run, settings = self._run, self._run.settings
        tracks: dict[int, list[Transition]] = {number: [] for number in self._own}
        act, ended = agent.frozen(explores=True), []
        # Other workers' rows stay zero. With a row for every environment, each one's rounding and random draws
        # are the same however the environments are shared out.
        observations = np.zeros((settings.envs, run.facts["observation_size"]), np.float32)
        for _ in range(settings.horizon):
            self._transitions += settings.envs
            for number, environment in self._own.items():
                observations[number] = environment.observation
            actions = act(observations)
            for number, environment in self._own.items():
                tracks[number].append(environment.step(actions[number]))
                if environment.is_over:
                    ended.append((environment.total_reward, len(environment.actions)))
                    self._start_episode(number)

        stacked = {number: [np.array(field) for field in zip(*track, strict=True)] for number, track in tracks.items()}
        fields = [np.stack(field, axis=1) for field in zip(*self._from_all(stacked), strict=True)]
        tensors = [torch.from_numpy(field) for field in fields]
        rollout = Rollout(*((each.float() if each.is_floating_point() else each).to(run.device) for each in tensors))
        progress: dict[str, float] = {"transitions": self._transitions}
        if ended := [episode for share in run.workers.gather(ended) for episode in share]:
            returns, lengths = zip(*ended, strict=True)
            progress |= {"return": fmean(returns), "length": fmean(lengths), "episodes": len(ended)}
        return rollout, progress

    def state_dict(self) -> dict[str, Any]:
        episodes = self._from_all({number: environment.episode() for number, environment in self._own.items()})
        return {"transitions": self._transitions, "episodes": episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._transitions = state["transitions"]
        strayed = [number for number, each in self._own.items() if not each.replay(state["episodes"][number])]
        for number in strayed:
            self._start_episode(number)
        if restarted := sum(self._run.workers.gather(len(strayed))):
            warn(
                f"{self._run.settings.env} does not repeat itself from a seed and the same actions, so {restarted} of "
                f"its {self._run.settings.envs} episodes start anew, and the run will differ from an unbroken one"
            )

    def close(self) -> None:
        for environment in self._own.values():
            environment.close()

    def _start_episode(self, number: int) -> None:
        draw = np.random.default_rng([self._run.settings.seed, number, self._transitions])
        self._own[number].reset(int(draw.integers(FIRST_TRAINING_SEED, 2 * FIRST_TRAINING_SEED)))

    def _from_all(self, own: dict[int, Any]) -> list[Any]:
        """Join the workers' values, in the order of the environments."""
        joined = {number: value for share in self._run.workers.gather(own) for number, value in share.items()}
        return [joined[number] for number in sorted(joined)]
