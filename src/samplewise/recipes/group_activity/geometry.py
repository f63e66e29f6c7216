"""What boxes tell of people. Lengths are in body heights, so the picture's size and origin do not matter.

Boxes have the shape [clips, people, steps, 4], and `seen` [clips, people, steps].
"""

import torch
from torch import Tensor
from torch.nn import functional as F

PERSON_FEATURES = 20
PAIR_FEATURES = 6
# In body heights per step. Motion is read on a log scale above this, so that a sway and a run both register.
_SLOW = 0.03


def masked_mean(values: Tensor, mask: Tensor, dim: int) -> Tensor:
    """`mask` lacks the last dimension of `values`. The mean of nothing is 0, and `dim` is kept."""
    mask = mask[..., None]
    return torch.where(mask, values, 0).sum(dim, keepdim=True) / mask.sum(dim, keepdim=True).clamp(min=1)


def describe(boxes: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Return features of each person at each step, and of each pair over the clip.

    Their shapes are [clips, people, steps, PERSON_FEATURES] and [clips, people, people, PAIR_FEATURES].
    """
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
    ]
    key = boxes.shape[2] // 2
    pairs = _pairs(feet[:, :, key], height[:, :, key], usual_change[:, :, 0])
    return torch.where(seen[..., None], torch.cat(person, -1), 0), pairs


def _pairs(feet: Tensor, height: Tensor, change: Tensor) -> Tensor:
    offset = (feet[:, None] - feet[:, :, None]) / ((height[:, None] + height[:, :, None]) / 2)
    nearer = 3 * (height[:, None] / height[:, :, None]).log()
    drift = (change[:, None] - change[:, :, None]).norm(dim=-1, keepdim=True)
    sideways, down = (2 * offset[..., :1]).asinh(), (5 * offset[..., 1:]).asinh()
    return torch.cat([sideways.abs(), down, down.abs(), nearer, nearer.abs(), (drift / _SLOW).asinh() / 2], -1)
