"""The policy on its own, for ONNX."""

import numpy as np
import torch
from torch import Tensor, nn

from samplewise.recipes.ppo.environment import Environment
from samplewise.recipes.ppo.model import Agent


class Policy(nn.Module):
    """Takes flat observations, and returns flat actions in the environment's own units, as `native` does."""

    def __init__(self, agent: Agent, environment: Environment) -> None:
        super().__init__()
        self.agent, self.is_discrete = agent, all(environment.choices)
        space = environment.inner.action_space
        if self.is_discrete:
            self.start = torch.tensor(np.ravel(environment.native(np.zeros(len(environment.choices))))).long()
        else:
            self.low, self.high, self.at_minus_one, self.at_one = (
                torch.tensor(np.ravel(values), dtype=torch.float32)
                for values in (space.low, space.high, *environment.action_range)
            )
            self.is_whole = space.dtype.kind != "f"

    def forward(self, observations: Tensor) -> Tensor:
        actions: Tensor = self.agent(observations)
        if self.is_discrete:
            return actions + self.start
        actions = self.at_minus_one / 2 * (1 - actions) + self.at_one / 2 * (1 + actions)
        actions = actions.maximum(self.low).minimum(self.high)
        return actions.round() if self.is_whole else actions
