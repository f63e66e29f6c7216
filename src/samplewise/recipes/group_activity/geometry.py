"""What boxes tell of people. Lengths are in body heights, so the picture's size and origin do not matter.

Boxes have the shape [clips, people, steps, 4], and `seen` [clips, people, steps]. In between, values are laid out as
[features, people, steps, clips], and masks are zeros and ones, so that every operation runs along whole rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.recipes._shared.log_scale import log_scale

PERSON_FEATURES = 24
SUMMARY_FEATURES = PERSON_FEATURES + 8
_PEOPLE, _STEPS = -3, -2
# In body heights per step. Motion is read on a log scale above this, so that a sway and a run both register.
_SLOW = 0.03
# The same, for the motion over a whole clip, and between neighbours.
_CREEP, _DRIFT = 0.02, 0.05
_FARTHEST = 4


class _Tracks(NamedTuple):
    feet: Tensor
    size: Tensor
    seen: Tensor

    @classmethod
    def of(cls, boxes: Tensor, seen: Tensor) -> "_Tracks":
        boxes, seen = boxes.permute(3, 1, 2, 0).contiguous(), seen.permute(1, 2, 0).contiguous()
        left, top, right, bottom = torch.where(seen, boxes, boxes.new_tensor([0, 0, 1, 1])[:, None, None, None])
        feet, size = torch.stack([(left + right) / 2, bottom]), torch.stack([right - left, bottom - top])
        return cls(feet, size, seen.to(boxes.dtype)[None])


def describe(boxes: Tensor, seen: Tensor) -> Tensor:
    """Return [clips, people, steps, PERSON_FEATURES], with zeros where a person is not seen."""
    return _own_features(_Tracks.of(boxes, seen)).permute(3, 1, 2, 0)


def describe_on_average(boxes: Tensor, seen: Tensor) -> Tensor:
    """Return the mean over time of `describe`: [clips, people, PERSON_FEATURES]."""
    tracks = _Tracks.of(boxes, seen)
    return _mean(_own_features(tracks), tracks.seen, _STEPS)[:, :, 0].permute(2, 1, 0)


def summarize(boxes: Tensor, seen: Tensor) -> Tensor:
    """Return [clips, people, SUMMARY_FEATURES]: `describe_on_average`, the neighbours, and how steady a track is."""
    tracks = _Tracks.of(boxes, seen)
    averages = _mean(torch.cat([_own_features(tracks), _neighbourhood(tracks)]), tracks.seen, _STEPS)
    shape = (tracks.size[:1] / tracks.size[1:]).log()
    restlessness = _mean((shape - _mean(shape, tracks.seen, _STEPS)).square(), tracks.seen, _STEPS).sqrt()
    return torch.cat([averages, tracks.seen.mean(_STEPS, keepdim=True), 5 * restlessness])[:, :, 0].permute(2, 1, 0)


def _own_features(tracks: _Tracks) -> Tensor:
    feet, size, seen = tracks
    height, log_size = size[1:], size.log()

    moved = F.pad(seen[:, :, 1:] * seen[:, :, :-1], (0, 0, 1, 0))
    change = torch.cat([(feet - feet.roll(1, 2)) / height, log_size - log_size.roll(1, 2)]) * moved
    # What all people share is mostly the camera's motion.
    own_change = (change - _mean(change, moved, _PEOPLE)) * moved
    speeds = _motion(change / _SLOW)

    usual_height = _mean(height, seen, _PEOPLE).clamp(min=1)
    place = (feet - _mean(feet, seen, _PEOPLE)) / usual_height
    person = [
        speeds,
        _motion(own_change / _SLOW),
        _motion(_mean(change, moved, _STEPS) / _SLOW).expand_as(change),
        speeds[:2] * change[:2].sign(),
        3 * (log_size[:1] - log_size[1:] + 0.8),  # about 0 for someone who stands
        log_scale(place) * place.sign(),
        3 * (height / usual_height).log(),
        (seen.sum(_PEOPLE, keepdim=True).clamp(min=1).log() - 1.5).expand_as(height),
        moved,
        _journey(torch.cat([feet[:1], height]), seen).expand_as(change),
    ]
    return torch.cat(person) * seen


def _journey(places: Tensor, seen: Tensor) -> Tensor:
    """Describe the way from a person's first box to the last, in which the boxes' jitter cancels.

    `places` holds x and the height, whose change is motion towards the camera or away.
    """
    so_far = seen.cumsum(2)
    timed = torch.cat([places, torch.ones_like(seen).cumsum(2)])
    start, end = (_mean(timed, seen * (so_far == count), _STEPS) for count in (1, so_far[:, :, -1:]))
    height = ((start + end)[1:2] / 2).clamp(min=1)
    velocity = (end - start)[:2] / height / (end - start)[2:].clamp(min=1)
    own = velocity - _mean(velocity, so_far[:, :, -1:].clamp(max=1), _PEOPLE)
    across, along = velocity[:1].abs() / _CREEP, 4 * velocity[1:].abs() / _CREEP
    return torch.cat([_motion(torch.cat([across, along, own[:1] / _CREEP])), 2 * along / (across + along + 1)])


def _neighbourhood(tracks: _Tracks) -> Tensor:
    """Say how near the others are, whether they stand abreast or in line, and whether they keep their distance."""
    (x, y), height, seen = tracks.feet, tracks.size[1], tracks.seen[0]
    number = torch.ones_like(seen[:, :1, :1]).cumsum(0)
    pairs = seen[:, None] * seen * (number[:, None] != number)  # [people, others, steps, clips]
    unit, depth = height.rsqrt(), 2 * height.log()  # who is half as tall is taken to be 1.4 heights behind
    scale = unit[:, None] * unit
    across = ((x[:, None] - x) * scale).square()
    squares = (across + (depth[:, None] - depth).square()).clamp(max=_FARTHEST**2) * pairs + _FARTHEST**2 * (1 - pairs)
    distance, closeness = squares.sqrt(), (-squares).exp() * pairs

    def among_neighbours(values: Tensor, weights: Tensor = closeness) -> Tensor:
        return (weights * values).sum(1) / (weights.sum(1) + 0.1)

    followed = closeness * F.pad(pairs[:, :, :-1], (0, 0, 1, 0))
    features = [
        *((((-squares / reach**2).exp() * pairs).sum(1) + 1).log() for reach in (0.5, 1.2)),
        (distance.amin(1) + 0.1).log(),
        among_neighbours((across / (squares + 1e-3)).clamp(max=1)),
        _motion(among_neighbours((distance - distance.roll(1, 2)).abs(), followed) / _DRIFT),
        _motion(among_neighbours((y[:, None] - y).abs() * scale) / _DRIFT),
    ]
    return torch.stack(features)


def _mean(values: Tensor, mask: Tensor, dim: int) -> Tensor:
    """The mean of nothing is 0, and `dim` is kept."""
    return (values * mask).sum(dim, keepdim=True) / mask.sum(dim, keepdim=True).clamp(min=1)


def _motion(values: Tensor) -> Tensor:
    return log_scale(values) / 2
