"""The two networks. Each describes every person, pools the people, and has a head for the group and for a person."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.image_backbone import ImageBackbone
from samplewise.recipes.group_activity.geometry import PERSON_FEATURES, SUMMARY_FEATURES, describe, summarize

# Adam moves a weight by about the learning rate a step, and a single layer has further to go than a deep network's.
_GAIN = 5


class Batch(NamedTuple):
    """Clips, padded to the most people in any of them."""

    boxes: Tensor
    """[clips, people, steps, 4], NaN for padding and where a person is not seen."""
    pictured: Tensor
    """[clips, people, steps]: which boxes have a crop."""
    crops: Tensor
    """[crops, 3, height, width] bytes, in the order of `pictured`."""
    activities: Tensor
    """[clips]"""
    actions: Tensor
    """[clips, people], negative for padding and where unknown."""


class Guess(NamedTuple):
    """Log-probabilities at each step, and the steps that count."""

    steps: Tensor
    """[..., steps, classes]"""
    seen: Tensor
    """[..., steps]"""

    def probabilities(self) -> Tensor:
        """Return the mean over time."""
        return masked_mean(self.steps.exp(), self.seen, -2).squeeze(-2)

    def loss(self, labels: Tensor) -> Tensor:
        """Return the cross-entropy, averaged over time. Mask the result where a label is negative."""
        chosen = self.steps.take_along_dim(labels.clamp(min=0)[..., None, None], -1)
        return -masked_mean(chosen, self.seen, -2)[..., 0, 0]


class PooledNetwork(nn.Module):
    """A linear layer on the boxes' features, averaged over time and over the people. It suits few scenes."""

    def __init__(self, activities: int, actions: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.group_head = nn.Linear(SUMMARY_FEATURES, activities)
        self.person_head = nn.Linear(SUMMARY_FEATURES, actions)
        self.person_context = nn.Linear(SUMMARY_FEATURES, actions, bias=False)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, boxes: Tensor, *_: Tensor) -> tuple[Guess, Guess]:
        seen = ~boxes[..., 0].isnan()
        real = seen.any(2, keepdim=True)
        people = summarize(boxes.to(self.group_head.weight.dtype), seen)[:, :, None]  # as if of one step
        group = self.dropout(masked_mean(people, real, 1))
        group_logits, person_logits = (
            self.group_head(group[:, 0]),
            self.person_head(people) + self.person_context(group),
        )
        return (
            Guess((_GAIN * group_logits).log_softmax(-1), real.any(1)),
            Guess((_GAIN * person_logits).log_softmax(-1), real),
        )


class GroupNetwork(nn.Module):
    """Returns the guesses for the group and for each person. The order of the people and padding change neither."""

    def __init__(
        self, activities: int, actions: int, hidden: int, dropout: float, appearance: nn.Module | None
    ) -> None:
        """`appearance` makes `hidden` features of a crop. With none, the network sees boxes alone."""
        super().__init__()
        self.geometry = nn.Linear(PERSON_FEATURES, hidden)
        self.appearance = appearance
        self.recurrent = nn.GRU(hidden, hidden, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(dropout)
        self.group_head = nn.Linear(4 * hidden, activities)
        self.person_head = nn.Linear(2 * hidden, actions)
        self.person_context = nn.Linear(4 * hidden, actions, bias=False)

    def forward(self, boxes: Tensor, pictured: Tensor, crops: Tensor) -> tuple[Guess, Guess]:
        if self.appearance is None or not len(crops):
            return self.guess(boxes, None)
        looks = self.look_at(crops)
        return self.guess(boxes, looks.new_zeros(*pictured.shape, looks.shape[-1]).index_put((pictured,), looks))

    def look_at(self, crops: Tensor) -> Tensor:
        assert self.appearance is not None
        crops = crops.to(self.geometry.weight.dtype)
        looks: Tensor = self.appearance(crops / 255 if isinstance(self.appearance, PretrainedCrops) else crops / 64 - 2)
        return looks

    def guess(self, boxes: Tensor, looks: Tensor | None) -> tuple[Guess, Guess]:
        """`looks` is [clips, people, steps, hidden], with zeros where there is no crop."""
        seen = ~boxes[..., 0].isnan()
        # Half of a batch is padding, so each real person gets a row: [rows, steps, ...].
        rows = seen.any(2).flatten().nonzero()[:, 0]

        def of_rows(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, rows)

        def padded(values: Tensor, fill: float) -> Tensor:
            every = values.new_full((seen.shape[0] * seen.shape[1], seen.shape[2], values.shape[2]), fill)
            return every.index_put_((rows,), values).view(*seen.shape, -1)

        features = self.geometry(of_rows(describe(boxes.to(self.geometry.weight.dtype), seen)))
        if looks is not None:
            features = features + of_rows(looks)
        shown = of_rows(seen)[..., None].to(features.dtype)
        tracks = self._follow(self.dropout(features.relu() * shown))

        count = seen.sum(1)[..., None].to(tracks.dtype)
        mean = padded(tracks * shown, 0).sum(1) / count.clamp(min=1)
        # A GRU's states lie between -1 and 1, so a step that is not seen is never the largest.
        largest = padded(tracks + 2 * (shown - 1), -1).max(1).values * count.clamp(max=1)
        group = self.dropout(torch.cat([mean, largest], -1))  # [clips, steps, 4 * hidden]
        person_logits = padded(self.person_head(tracks), 0) + self.person_context(group)[:, None]
        return Guess(self.group_head(group).log_softmax(-1), seen.any(1)), Guess(person_logits.log_softmax(-1), seen)

    def _follow(self, features: Tensor) -> Tensor:
        return both_ways(self.recurrent, features) if self.training and features.is_cpu else self.recurrent(features)[0]


def both_ways(gru: nn.GRU, inputs: Tensor) -> Tensor:
    """Return what a bidirectional `gru` does. On a CPU, one loop for both directions over whole rows is faster."""
    from_input, from_state, input_bias, state_bias = map(torch.stack, zip(*gru.all_weights, strict=True))
    steps, parts = inputs.permute(1, 2, 0).contiguous(), [2 * gru.hidden_size, gru.hidden_size]
    given = from_input @ torch.stack([steps, steps.flip(0)], 1) + input_bias[..., None]
    state, states = given.new_zeros(2, gru.hidden_size, len(inputs)), []  # [directions, hidden, rows]
    for gates, candidate in zip(*given.split(parts, 2), strict=True):
        own_gates, own_candidate = torch.baddbmm(state_bias[..., None], from_state, state).split(parts, 1)
        reset, keep = (gates + own_gates).sigmoid().chunk(2, 1)
        state = torch.addcmul(candidate, reset, own_candidate).tanh().lerp(state, keep)
        states.append(state)
    forwards, backwards = torch.stack(states).unbind(1)
    return torch.cat([forwards, backwards.flip(0)], 1).permute(2, 0, 1).contiguous()


def masked_mean(values: Tensor, mask: Tensor, dim: int) -> Tensor:
    """`mask` lacks the last dimension of `values`. The mean of nothing is 0, and `dim` is kept."""
    mask = mask[..., None]
    return torch.where(mask, values, 0).sum(dim, keepdim=True) / mask.sum(dim, keepdim=True).clamp(min=1)


Network = PooledNetwork | GroupNetwork


class PretrainedCrops(nn.Module):
    def __init__(self, backbone: ImageBackbone, features: int) -> None:
        super().__init__()
        self.backbone, self.project = backbone, nn.Linear(backbone.features, features)

    def forward(self, crops: Tensor) -> Tensor:
        # Of length 1, or one Adam step over so many inputs would drown what the boxes tell.
        looks: Tensor = self.project(F.normalize(self.backbone(crops), dim=1))
        return looks


def crop_network(size: tuple[int, int], channels: tuple[int, ...], features: int) -> nn.Sequential:
    layers, cells = nn.Sequential(), math.prod(math.ceil(side / 2 ** len(channels)) for side in size)
    for before, after in zip((3, *channels), channels, strict=False):
        # Batch norm would tie each clip's result to the others in its micro-batch.
        layers.extend([nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(1, after), nn.ReLU()])
    return layers.extend([nn.Flatten(), nn.Linear(cells * channels[-1], features)])
