"""The flags of `train`, `eval` and `predict`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypedDict

import samplewise as sw
from samplewise.formats.tables.writing import check_table_name
from samplewise.recipes._shared.learners import LearnerSettings


@dataclass(frozen=True)
class Settings(LearnerSettings):
    """Learn to act in a Gymnasium environment. An epoch is one round: a rollout, and all the passes over it."""

    may_change = ("episodes", "validation_episodes")
    old_names: ClassVar = {"hidden": "width", "clip": "clip_range", "max_gradient_norm": "max_grad_norm"}
    presets: ClassVar = {
        "cntk": {"optimizer": "cntk-adam", "gae_lambda": 1.0, "entropy_weight": 0.01, "max_grad_norm": math.inf}
    }

    preset: Literal["cntk"] | None = None
    """The training of the CNTK original: its Adam with momenta per sample, observed returns, and no clipped norm."""
    env: str = "CartPole-v1"
    """A Gymnasium id. Write 'module:Name-v0' for one that your own module registers."""
    envs: int = 16
    """Copies of the environment, over all workers."""
    horizon: int = 128
    """Transitions that each copy adds to a rollout."""
    passes: int = 10
    """Passes over each rollout."""
    batch: int = 256
    """Transitions per optimizer step, over all workers."""
    width: tuple[int, ...] = (64, 64)
    """The units in each layer of the policy network, and of the value network."""
    lr: float = 1e-3
    """The initial learning rate."""
    schedule: str = "100 epochs"
    """The length of the run, over which the learning rate falls to a tenth."""
    discount: float = 0.98
    """The discount factor, gamma."""
    gae_lambda: float = 0.95
    """The lambda of generalized advantage estimation: 0 trusts the value network, and 1 the observed rewards."""
    clip_range: float = 0.2
    """PPO's epsilon: an action's probability ratio is clipped at this distance from 1."""
    value_weight: float = 0.5
    """The weight of the value network's squared error."""
    entropy_weight: float = 0.001
    """The weight of the entropy bonus."""
    max_grad_norm: float = 0.5
    """Gradient clipping: the largest global norm."""
    episode_limit: int | None = None
    """Truncate episodes at this length. By default the environment's own limit, or else 10,000."""
    validate_every: str = "5 epochs"
    """How often to validate, as in '500 steps' or '2 epochs'."""
    validation_episodes: int = 10
    """Episodes per validation."""
    episodes: int = 100
    """Episodes that eval plays."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is not None:
            raise sw.UserError(f"--data={self.data}: ppo reads no files; name an environment, as in --env Pendulum-v1")
        self.check_sizes("envs", "horizon", "passes", "width", "episode_limit", "validation_episodes", "episodes")
        for name in ("lr", "clip_range", "value_weight", "entropy_weight"):
            self.check_range(name, 0)
        if not self.max_grad_norm > 0:
            raise sw.UserError(f"--max-grad-norm={self.max_grad_norm!r} leaves no gradient; give more than 0")
        for flag, value in (("--discount", self.discount), ("--gae-lambda", self.gae_lambda)):
            if not 0 <= value <= 1:
                raise sw.UserError(f"{flag}={value!r} is out of range; give a number from 0 to 1")
        if self.envs * self.horizon < 2:
            raise sw.UserError("advantages cannot be normalized over one transition; raise --envs or --horizon")


@dataclass(frozen=True)
class PredictOptions(sw.StandardPredictOptions):
    """Play episodes, and print each one's seed, return and length. Given .npy files of observations, print actions."""

    inputs_are = ".npy files with one observation per row, or folders of them."

    out: Path | None = None
    """A table of every transition or action, or a .gif file for a film of the episodes."""
    episodes: int = 1
    """Episodes to play."""
    seed: int = 0
    """The seed of the first episode. The others count up from it."""
    env: str | None = None
    """The run's 'module:Name-v0', to allow the import, or another environment with the same spaces."""

    def __post_init__(self) -> None:
        if self.episodes < 1:
            raise sw.UserError(f"--episodes={self.episodes} would play nothing; give 1 or more")
        if self.seed < 0:
            raise sw.UserError(f"--seed={self.seed} is not a seed; give a whole number from 0 up")
        try:
            check_table_name(None if self.is_film else self.out)
        except sw.UserError as error:
            raise sw.UserError(f"{error}{'' if self.inputs else ', or in .gif for a film'}") from None

    @property
    def is_film(self) -> bool:
        return self.out is not None and self.out.suffix.lower() == ".gif" and not self.inputs


class Facts(TypedDict):
    observation_size: int
    choices: Any
