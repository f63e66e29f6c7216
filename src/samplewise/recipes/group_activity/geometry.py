"""What boxes tell of people. Lengths are in body heights, so the picture's size and origin do not matter.

Boxes have the shape [clips, people, steps, 4], and `seen` [clips, people, steps].
"""

import torch
from torch import Tensor
from torch.nn import functional as F

PERSON_FEATURES = 24
# In body heights per step. Motion is read on a log scale above this, so that a sway and a run both register.
_SLOW = 0.03
# The same, for the motion over a whole clip.
_CREEP = 0.02


def masked_mean(values: Tensor, mask: Tensor, dim: int) -> Tensor:
    """`mask` lacks the last dimension of `values`. The mean of nothing is 0, and `dim` is kept."""
    mask = mask[..., None]
    return torch.where(mask, values, 0).sum(dim, keepdim=True) / mask.sum(dim, keepdim=True).clamp(min=1)


def describe(boxes: Tensor, seen: Tensor) -> Tensor:
    """Return [clips, people, steps, PERSON_FEATURES], with zeros where a person is not seen."""
    left, top, right, bottom = torch.where(seen[..., None], boxes, boxes.new_tensor([0, 0, 1, 1])).unbind(-1)
    size = torch.stack([right - left, bottom - top], -1)
    feet = torch.stack([(left + right) / 2, bottom], -1)
    height, log_size = size[..., 1:], size.log()

    moved = F.pad(seen[:, :, 1:] & seen[:, :, :-1], (1, 0))
    change = torch.cat([(feet - feet.roll(1, 2)) / height, log_size - log_size.roll(1, 2)], -1)
    change = torch.where(moved[..., None], change, 0)
    # What all people share is mostly the camera's motion.
    own_change = torch.where(moved[..., None], change - masked_mean(change, moved, 1), 0)
    usual_change = masked_mean(change, moved, 2)
    motion = torch.cat([change.abs(), own_change.abs(), usual_change.abs().expand_as(change), change[..., :2]], -1)

    usual_height = masked_mean(height, seen, 1).clamp(min=1)
    person = [
        (motion / _SLOW).asinh() / 2,
        3 * (log_size[..., :1] - log_size[..., 1:] + 0.8),  # about 0 for someone who stands
        ((feet - masked_mean(feet, seen, 1)) / usual_height).asinh(),
        3 * (height / usual_height).log(),
        seen.sum(1, keepdim=True).clamp(min=1).to(boxes.dtype).log()[..., None].expand_as(height) - 1.5,
        moved[..., None],
        _journey(torch.cat([feet[..., :1], height], -1), seen).expand_as(change),
    ]
    return torch.where(seen[..., None], torch.cat(person, -1), 0)


def _journey(places: Tensor, seen: Tensor) -> Tensor:
    """Describe the way from a person's first box to the last, in which the boxes' jitter cancels.

    `places` holds x and the height, whose change is motion towards the camera or away.
    """
    so_far = seen.long().cumsum(2)
    timed = torch.cat([places, torch.ones_like(places[..., :1]).cumsum(2)], -1)
    start, end = (masked_mean(timed, seen & (so_far == count), 2) for count in (1, so_far[:, :, -1:]))
    height = ((start + end)[..., 1:2] / 2).clamp(min=1)
    velocity = (end - start)[..., :2] / height / (end - start)[..., 2:].clamp(min=1)
    own = velocity - masked_mean(velocity, seen.any(2, keepdim=True), 1)
    across, along = velocity[..., :1].abs() / _CREEP, 4 * velocity[..., 1:].abs() / _CREEP
    speeds = torch.cat([across, along, own[..., :1].abs() / _CREEP], -1)
    return torch.cat([speeds.asinh() / 2, 2 * along / (across + along + 1)], -1)
