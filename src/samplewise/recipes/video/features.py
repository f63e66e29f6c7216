"""Fixed first layers. Each takes raw pixels of shape [batch, channels, time, height, width]."""

import torch
from torch import Tensor
from torch.nn import functional as F

_CELL = 4
# Where a cell's brightness changes by less than this per pixel, its flow is drawn to zero.
_FAINT_GRADIENT = 0.2
_BLACK_LEVEL = 4
# Not 1, so that a motion which fills the frame can still be seen.
_STEADYING = 0.8


def pixels(clips: Tensor) -> Tensor:
    """Colours, with mean 0 and deviation 1 in each clip, so that a dark one looks like a bright one."""
    deviation, mean = torch.std_mean(clips, dim=(1, 2, 3, 4), keepdim=True)
    return (clips - mean) / (deviation + 1)


def differences(clips: Tensor) -> Tensor:
    """The change in brightness from each frame to the next."""
    return torch.asinh(4 * _change(_brightness(clips), 1))[:, None]


def motion(clips: Tensor) -> Tensor:
    """The optical flow, less most of its median over the frame, which is taken to be the camera's motion."""
    flow = optical_flow(clips)
    camera = flow.flatten(3).sort(dim=3).values[..., flow.shape[3] * flow.shape[4] // 2]
    return torch.asinh(4 * (flow - _STEADYING * camera[..., None, None]))


def optical_flow(clips: Tensor) -> Tensor:
    """Lucas and Kanade's flow in cells of 4x4 pixels: [batch, (right, down), time - 1, rows, columns].

    In each cell it is the (u, v), in pixels per frame, that minimises mean((u dx + v dy + dt)^2) + faint^2 (u^2 + v^2).
    """
    smooth = _mean_of_neighbours(_mean_of_neighbours(_brightness(clips), 2), 3)
    between = _mean_of_neighbours(smooth, 1)
    dx = _mean_of_neighbours(_change(between, 3), 2)
    dy = _mean_of_neighbours(_change(between, 2), 3)
    dt = _mean_of_neighbours(_mean_of_neighbours(_change(smooth, 1), 2), 3)
    xx, xy, yy, xt, yt = (
        F.avg_pool2d(first * second, _CELL, ceil_mode=True)
        for first, second in ((dx, dx), (dx, dy), (dy, dy), (dx, dt), (dy, dt))
    )
    xx, yy = xx + _FAINT_GRADIENT**2, yy + _FAINT_GRADIENT**2
    return torch.stack([xy * yt - yy * xt, xy * xt - xx * yt], dim=1) / (xx * yy - xy * xy)[:, None]


def _brightness(clips: Tensor) -> Tensor:
    """[batch, time, height, width]. The logarithm brings out dark parts, and turns flicker into an offset to remove."""
    level = torch.log(clips[:, 0] + _BLACK_LEVEL)
    level = level - level.mean(dim=(2, 3), keepdim=True)
    return level / (level.square().mean(dim=(1, 2, 3), keepdim=True).sqrt() + 0.01)


def _change(values: Tensor, dim: int) -> Tensor:
    """`torch.diff`, which the quicker of PyTorch's ONNX exporters lacks."""
    length = values.shape[dim] - 1
    return values.narrow(dim, 1, length) - values.narrow(dim, 0, length)


def _mean_of_neighbours(values: Tensor, dim: int) -> Tensor:
    length = values.shape[dim] - 1
    return (values.narrow(dim, 0, length) + values.narrow(dim, 1, length)) / 2
