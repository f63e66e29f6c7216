"""The policy and value networks, and the running scales that let one set of defaults suit many environments."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import samplewise as sw
from samplewise.recipes.ppo.settings import Settings


class Agent(nn.Module):
    """Takes flat observations of shape [..., size], and returns the likeliest actions, of shape [..., parts].

    `choices` has an entry for each part of an action: its number of choices, or 0 if it is continuous.
    """

    def __init__(self, observation_size: int, choices: Sequence[int], hidden: Sequence[int]) -> None:
        super().__init__()
        self.observation_scale = RunningScale(observation_size)
        self.return_scale = RunningScale()
        self.head = Choices(choices) if all(choices) else Gaussian(len(choices))
        # The small gain starts the policy out indifferent to what it sees.
        self.actor = _network([observation_size, *hidden, self.head.size], last_gain=0.01)
        self.critic = _network([observation_size, *hidden, 1], last_gain=1.0)

    def forward(self, observations: Tensor) -> Tensor:
        return self.head.likeliest(self.actor(self._standardized(observations)))

    def policy(self, observations: Tensor) -> Distribution:
        parts = self.head.distribution(self.actor(self._standardized(observations)).float())
        return Independent(parts, 1, validate_args=False)

    def value(self, observations: Tensor) -> Tensor:
        """Return the expected discounted return, in the environment's own units."""
        standard: Tensor = self.critic(self._standardized(observations)).float().squeeze(-1)
        return self.return_scale.mean + self.return_scale.deviation() * standard

    def _standardized(self, observations: Tensor) -> Tensor:
        # A feature that has been constant so far has next to no deviation.
        return ((observations - self.observation_scale.mean) / self.observation_scale.deviation()).clamp(-10, 10)


class Choices(nn.Module):
    """A categorical distribution for each part of an action."""

    padding: Tensor

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        self.size = len(choices) * max(choices)
        self.register_buffer("padding", torch.arange(max(choices)) >= torch.tensor(choices)[:, None], persistent=False)

    def distribution(self, outputs: Tensor) -> Distribution:
        return Categorical(logits=self._logits(outputs), validate_args=False)

    def likeliest(self, outputs: Tensor) -> Tensor:
        return self._logits(outputs).argmax(-1)

    def _logits(self, outputs: Tensor) -> Tensor:
        return torch.unflatten(outputs, -1, self.padding.shape).masked_fill(self.padding, -math.inf)


class Gaussian(nn.Module):
    """A normal distribution for each part of an action, where -1 and 1 stand for that part's bounds."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.log_deviation = nn.Parameter(torch.full([size], -0.5))

    def distribution(self, outputs: Tensor) -> Distribution:
        return Normal(outputs, self.log_deviation.exp(), validate_args=False)

    def likeliest(self, outputs: Tensor) -> Tensor:
        return outputs


class RunningScale(nn.Module):
    """The mean and deviation of all rows so far. They are buffers, so they are saved with the weights."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def deviation(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()

    def update(self, rows: Tensor) -> None:
        self.count.add_(len(rows))
        share, shift = len(rows) / self.count, rows.mean(0) - self.mean
        self.variance.copy_((1 - share) * (self.variance + share * shift**2) + share * rows.var(0, correction=0))
        self.mean.add_(share * shift)


def build_model(run: sw.Run[Settings]) -> Agent:
    return Agent(run.facts["observation_size"], run.facts["choices"], run.settings.width)


def _network(sizes: Sequence[int], last_gain: float) -> nn.Sequential:
    network = nn.Sequential()
    for number, (inputs, outputs) in enumerate(pairwise(sizes), 2):
        layer, is_last = nn.Linear(inputs, outputs), number == len(sizes)
        nn.init.orthogonal_(layer.weight, last_gain if is_last else math.sqrt(2))
        nn.init.zeros_(layer.bias)
        network.extend([layer] if is_last else [layer, nn.Tanh()])
    return network
