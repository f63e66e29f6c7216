"""Optical flow: how fast each part of a scene moves, and frames carried along that motion.

Frames have the shape [batch, time, height, width]. A velocity is [batch, 2, height, width]: the columns and the rows
that are crossed from one frame to the next.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.recipes.forecast.climate import departure

_COARSEST = 6
_BLOCK = 4
"""A velocity is fitted for each block of this many cells a side, to the blocks around it."""
_DAMPING = 0.25
"""Where a frame has less contrast than this share of its mean, the coarser level's velocity prevails."""
_TRIALS, _MOST_ERROR = 6, 0.7
_CELLS_A_FRAME, _FEWEST_CELLS = 3, 16


def cell_for(frames: Tensor, *, is_sure: bool = False) -> int | None:
    """Return the side in pixels of a grid on which the scene moves a few cells a frame, or None if it stands still.

    `frames` is [time, 2, height, width]. The scene moves if carrying a frame forward foretells the next clearly better
    than leaving it, and than carrying it backward, which blurs noise as much.
    """
    errors, travel = torch.zeros(3), 0.0
    for first in range(2, len(frames), max(1, len(frames) // _TRIALS)):
        past, (truth, counts) = frames[None, first - 2 : first], frames[first]
        mean = past[:, :, 0].nanmean().nan_to_num()
        values, weights, velocity = track(past, mean, 1)
        values, weights = (each[:, -1:].expand(-1, 3, -1, -1) for each in (values, weights))
        forecasts, known = carried(values, weights, velocity, torch.tensor([1.0, 0.0, -1.0]))
        squares = (counts * known.amin(1) * departure(truth, counts, mean + forecasts).square())[0]
        errors += squares.sum((1, 2))
        travel += float((squares[1] * velocity[0].square().sum(0).sqrt()).sum())
    if not (is_sure or errors[0] < _MOST_ERROR * errors[1:].min()):
        return None
    speed = travel / (float(errors[1]) or 1)  # where the scene changes
    largest = min(speed / _CELLS_A_FRAME, min(frames.shape[2:]) / _FEWEST_CELLS)
    return 1 << int(math.log2(max(1, largest)))


def extrapolated(past: Tensor, mean: Tensor, cell: int, steps: int) -> Tensor:
    """Return the optical-flow forecast: the last frame at its full resolution, carried on for each of the `steps`."""
    velocity = cell * enlarged(track(past[:, -2:], mean, cell)[2], cell, past)
    values, weights = past[:, -1:].expand(-1, steps, -1, -1, -1).unbind(2)
    leads = torch.arange(1, steps + 1, device=past.device)
    return mean + carried(departure(values, weights, mean), weights, velocity, leads)[0]


def track(past: Tensor, mean: Tensor, cell: int) -> tuple[Tensor, Tensor, Tensor]:
    """Take [batch, time, 2, height, width], and return the cells' departures from `mean`, weights and velocity."""
    values, weights = past.unbind(2)
    values, weights = _coarser((values - mean).nan_to_num(), weights, cell)
    pair = (torch.cat([each[:, -2:][:, :1], each[:, -1:]], dim=1) for each in (values, weights))  # or one frame, twice
    return values, weights, optical_flow(*pair)


def optical_flow(values: Tensor, weights: Tensor) -> Tensor:
    """Fit the velocity between two frames by Lucas and Kanade's method. Halved frames give the first guess."""
    if min(int(values.shape[2]), int(values.shape[3])) >= 2 * _COARSEST:
        guess = 2 * enlarged(optical_flow(*_coarser(values, weights, 2)), 2, values)
    else:
        guess = torch.zeros_like(values)
    moved, known = carried(values[:, :1], weights[:, :1], guess, values.new_ones(1))
    both = F.pad(moved + values[:, 1:], (1, 1, 1, 1), mode="replicate") / 4
    across, down = both[..., 1:-1, 2:] - both[..., 1:-1, :-2], both[..., 2:, 1:-1] - both[..., :-2, 1:-1]
    # To first order, the velocity (u, v) has across * u + down * v = change. Solve that by least squares.
    change = moved - values[:, 1:] + across * guess[:, :1] + down * guess[:, 1:]
    by_x, by_y = (known * weights[:, 1:] * slope for slope in (across, down))
    sums = _pooled(torch.cat([by_x * across, by_y * down, by_x * down, by_x * change, by_y * change], dim=1), _BLOCK)
    sums = blurred(blurred(sums, 3), 3)
    xx, yy, xy, x, y = (sums / (sums[:, :2].mean((1, 2, 3), keepdim=True) + 1e-30)).unbind(1)
    u, v = _pooled(guess, _BLOCK).unbind(1)
    xx, yy, x, y = xx + _DAMPING, yy + _DAMPING, x + _DAMPING * u, y + _DAMPING * v
    return enlarged(torch.stack([yy * x - xy * y, xx * y - xy * x], 1) / (xx * yy - xy * xy)[:, None], _BLOCK, values)


def carried(values: Tensor, weights: Tensor, velocity: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """Move each frame on by its own of the `times`. What comes from outside repeats the edge, and has no weight."""
    height, width = int(values.shape[2]), int(values.shape[3])
    rows, columns = (torch.arange(side, device=values.device) + 0.5 for side in (height, width))
    # `grid_sample` has the frame's edges at -1 and 1.
    x = (columns - times[:, None, None] * velocity[:, :1]) * (2 / width) - 1
    y = (rows[:, None] - times[:, None, None] * velocity[:, 1:]) * (2 / height) - 1
    frames, origins = torch.stack([values, weights], dim=2), torch.stack([x, y], dim=-1)
    found = F.grid_sample(frames.flatten(0, 1), origins.flatten(0, 1), padding_mode="border", align_corners=False)
    values, weights = found.view_as(frames).unbind(2)
    return values, weights * (torch.maximum(x.abs(), y.abs()) < 1)


def blurred(frames: Tensor, side: int) -> Tensor:
    """Return the mean of the square around each pixel, as far as it lies in the frame."""
    rows = F.avg_pool2d(frames, (side, 1), 1, (side // 2, 0), count_include_pad=False)
    return F.avg_pool2d(rows, (1, side), 1, (0, side // 2), count_include_pad=False)


def enlarged(frames: Tensor, factor: int, like: Tensor) -> Tensor:
    """Undo a pooling by `factor`. The last cells may reach beyond the frames that they were made from."""
    larger: Tensor = F.interpolate(frames, scale_factor=float(factor), mode="bilinear") if factor > 1 else frames
    return larger[..., : int(like.shape[-2]), : int(like.shape[-1])]


def _coarser(values: Tensor, weights: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    masses = _pooled(weights, factor)
    return _pooled(weights * values, factor) / masses.clamp(min=1e-12), masses


def _pooled(frames: Tensor, factor: int) -> Tensor:
    return F.avg_pool2d(frames, factor, ceil_mode=True, count_include_pad=False) if factor > 1 else frames
