"""The network: each person over time, the people pooled, and a head for each."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.image_backbone import ImageBackbone
from samplewise.recipes.group_activity.geometry import PERSON_FEATURES, describe, masked_mean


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
        real = seen.any(2)
        features = self.geometry(describe(boxes.to(self.geometry.weight.dtype), seen))
        if looks is not None:
            features = features + looks

        tracks, _ = self.recurrent(self.dropout(torch.where(seen[..., None], features.relu(), 0)[real]))
        states = tracks.new_zeros(*seen.shape, tracks.shape[-1]).masked_scatter(real[..., None, None], tracks)
        group = self.dropout(pool(states, seen, 1))  # [clips, steps, 4 * hidden]
        person_logits = self.person_head(states) + self.person_context(group)[:, None]
        return Guess(self.group_head(group).log_softmax(-1), seen.any(1)), Guess(person_logits.log_softmax(-1), seen)


def pool(values: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Join the mean and the maximum over `dim` of the values that `mask` keeps, or zeros if it keeps none."""
    largest = values.masked_fill(~mask[..., None], -torch.inf).max(dim).values
    return torch.cat([masked_mean(values, mask, dim).squeeze(dim), largest.where(mask.any(dim)[..., None], 0)], -1)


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
