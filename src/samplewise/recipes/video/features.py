"""Fixed first layers. Each takes raw pixels of shape [batch, channels, time, height, width].

In between, brightness is laid out as [height, width, time, batch], so that every operation runs along whole rows.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.recipes._shared.kernels import is_eager_on_cpu
from samplewise.recipes._shared.log_scale import log_scale

_CELL = 4
# Where a cell's brightness changes by less than this per pixel, its flow is drawn to zero.
_FAINT_GRADIENT = 0.2
_BLACK_LEVEL = 4
# Not 1, so that a motion which fills the frame can still be seen.
_STEADYING = 0.8


def pixels(clips: Tensor) -> Tensor:
    """Colours, with mean 0 and deviation 1 in each clip, so that a dark one looks like a bright one."""
    clips = clips.float()
    deviation, mean = torch.std_mean(clips, dim=(1, 2, 3, 4), keepdim=True)
    return (clips - mean) / (deviation + 1)


def differences(clips: Tensor) -> Tensor:
    """The change in brightness from each frame to the next."""
    level, contrast = _brightness(clips)
    return _compressed((level[:, :, 1:] - level[:, :, :-1]) / contrast).permute(3, 2, 0, 1)[:, None]


def motion(clips: Tensor) -> Tensor:
    """The optical flow, less most of its median over the frame, which is taken to be the camera's motion."""
    flow = optical_flow(clips)
    return _compressed(flow - _STEADYING * _median(flow.flatten(3))[..., None, None])


def optical_flow(clips: Tensor) -> Tensor:
    """Lucas and Kanade's flow in cells of 4x4 pixels: [batch, (right, down), time - 1, rows, columns].

    In each cell it is the (u, v), in pixels per frame, that minimises mean((u dx + v dy + dt)^2) + faint^2 (u^2 + v^2).
    The derivatives are those at the centre of each 2x2x2 pixels, after smoothing over 2x2.
    """
    level, contrast = _brightness(clips)
    smooth = _sums_of_four(level)
    between, dt = smooth[:, :, 1:] + smooth[:, :, :-1], _sums_of_four(smooth[:, :, 1:] - smooth[:, :, :-1])
    # Along the diagonals, a derivative is one subtraction: da = dx + dy, and db = dx - dy.
    da, db = between[1:, 1:] - between[:-1, :-1], between[:-1, 1:] - between[1:, :-1]
    aa, ab, bb, at, bt = (_cell_means(one * other) for one, other in ((da, da), (da, db), (db, db), (da, dt), (db, dt)))
    # Nothing was divided on the way, so da and db are 8 times their size, and dt 16 times, before the contrast.
    faint = 2 * (8 * _FAINT_GRADIENT * contrast) ** 2
    aa, bb = aa + faint, bb + faint
    a, b, determinant = ab * bt - bb * at, ab * at - aa * bt, aa * bb - ab * ab
    return (torch.stack([a + b, a - b]) / (2 * determinant)).permute(4, 0, 3, 1, 2).contiguous()


def _brightness(clips: Tensor) -> tuple[Tensor, Tensor]:
    """Return it with each clip's spread. The logarithm brings out dark parts, and turns flicker into an offset."""
    frames = clips[:, 0].transpose(0, 1).contiguous()
    level = frames.permute(2, 3, 0, 1).contiguous().float().add(_BLACK_LEVEL).log_()
    level = level.sub_(level.mean((0, 1)))
    return level, (level * level).mean((0, 1)).mean(0).sqrt() + 0.01


def _sums_of_four(values: Tensor) -> Tensor:
    rows = values[1:] + values[:-1]
    return rows[:, 1:] + rows[:, :-1]


def _cell_means(values: Tensor) -> Tensor:
    cells = F.avg_pool2d(values.flatten(2)[None].permute(0, 3, 1, 2), _CELL, ceil_mode=True)[0].permute(1, 2, 0)
    return cells.reshape(*cells.shape[:2], *values.shape[2:])


def _median(values: Tensor) -> Tensor:
    """NumPy's sort is vectorized, and ten times as fast."""
    ordered = torch.from_numpy(np.sort(values.numpy())) if is_eager_on_cpu(values) else values.sort().values
    return ordered[..., values.shape[-1] // 2]


def _compressed(values: Tensor) -> Tensor:
    return log_scale(4 * values) * values.sign()
