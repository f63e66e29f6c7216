"""The policy and value networks, and the running scales that let one set of defaults suit many environments."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.recipes.ppo.settings import Settings

Act = Callable[[np.ndarray], np.ndarray]

_NEVER = -1e30
"""The logit of a choice that does not exist. It is finite, so that its term of the entropy is 0."""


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
        return self.head.likeliest(self.actor(self.standardized(observations)))

    def standardized(self, observations: Tensor) -> Tensor:
        return _standardized(observations, self.observation_scale.mean, self.observation_scale.deviation())

    def judge(self, standardized: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each action, and the entropy of the policy that it came from."""
        return self.head.judge(self.actor(standardized).float(), actions)

    def value(self, observations: Tensor) -> Tensor:
        """Return the expected discounted return, in the environment's own units."""
        standard: Tensor = self.critic(self.standardized(observations)).float().squeeze(-1)
        return self.return_scale.mean + self.return_scale.deviation() * standard

    def frozen(self, *, explores: bool = False) -> Act:
        """Return the present policy as a function of rows of observations. If it `explores`, it draws its actions.

        For a few rows, calling the modules would take several times as long as their arithmetic.
        """
        mean, deviation = self.observation_scale.mean, self.observation_scale.deviation()
        layers = (each for each in self.actor if isinstance(each, nn.Linear))
        *hidden, (last_bias, last) = ((layer.bias.detach(), layer.weight.detach().T) for layer in layers)
        choose, device = self.head.sample if explores else self.head.likeliest, mean.device

        def act(observations: np.ndarray) -> np.ndarray:
            values = _standardized(torch.from_numpy(observations).to(device), mean, deviation)
            for bias, weight in hidden:
                values = torch.addmm(bias, values, weight).tanh_()
            return choose(torch.addmm(last_bias, values, last)).cpu().numpy()

        return act


class Choices(nn.Module):
    """A categorical distribution for each part of an action."""

    padding: Tensor

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        self.size, self._shape = len(choices) * max(choices), (len(choices), max(choices))
        self._is_padded = min(choices) < max(choices)
        self.register_buffer("padding", torch.arange(max(choices)) >= torch.tensor(choices)[:, None], persistent=False)

    def judge(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        # A softmax over the first axis runs along the batch, and not along a few choices.
        logs = self._logits(outputs).movedim(-1, 0).log_softmax(0)
        return logs.gather(0, actions[None]).sum((0, -1)), -(logs.exp() * logs).sum((0, -1))

    def sample(self, outputs: Tensor) -> Tensor:
        # Of independent exponential waits at these rates, each ends first with its own probability.
        rates = self._logits(outputs).softmax(-1)
        return (rates / torch.empty_like(rates).exponential_()).argmax(-1)

    def likeliest(self, outputs: Tensor) -> Tensor:
        return self._logits(outputs).argmax(-1)

    def _logits(self, outputs: Tensor) -> Tensor:
        logits = torch.unflatten(outputs, -1, self._shape)
        return logits.masked_fill(self.padding, _NEVER) if self._is_padded else logits


class Gaussian(nn.Module):
    """A normal distribution for each part of an action, where -1 and 1 stand for that part's bounds."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.log_deviation = nn.Parameter(torch.full([size], -0.5))

    def judge(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        volume = self.log_deviation.sum() + self.size * math.log(2 * math.pi) / 2
        errors = (actions - outputs) / self.log_deviation.exp()
        log_probabilities = -0.5 * (errors * errors).sum(-1) - volume
        return log_probabilities, (volume + self.size / 2).expand_as(log_probabilities)

    def sample(self, outputs: Tensor) -> Tensor:
        return torch.randn_like(outputs) * self.log_deviation.detach().exp() + outputs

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


def _standardized(observations: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    # A feature that has been constant so far has next to no deviation.
    return ((observations - mean) / deviation).clamp(-10, 10)


def _network(sizes: Sequence[int], last_gain: float) -> nn.Sequential:
    network = nn.Sequential()
    for number, (inputs, outputs) in enumerate(pairwise(sizes), 2):
        layer, is_last = nn.Linear(inputs, outputs), number == len(sizes)
        nn.init.orthogonal_(layer.weight, last_gain if is_last else math.sqrt(2))
        nn.init.zeros_(layer.bias)
        network.extend([layer] if is_last else [layer, nn.Tanh()])
    return network
