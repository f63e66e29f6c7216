"""Cheaper layers for a trained network, which give its results up to rounding."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fusion

Model = TypeVar("Model", bound=nn.Module)


def for_inference(model: Model) -> Model:
    """Fold each batch norm into the layer before it, and pool without noting where the maxima were.

    This changes `model`, which must be in eval mode, and cannot be trained or saved afterwards.
    """
    for layers in [each for each in model.modules() if isinstance(each, nn.Sequential)]:
        for number, layer in enumerate(layers):
            before = layers[number - 1] if number else None
            if isinstance(layer, nn.BatchNorm1d) and isinstance(before, nn.Linear):
                layers[number - 1], layers[number] = fusion.fuse_linear_bn_eval(before, layer), nn.Identity()
            elif isinstance(layer, nn.BatchNorm2d) and isinstance(before, nn.Conv2d | nn.ConvTranspose2d):
                fused = fusion.fuse_conv_bn_eval(before, layer, transpose=before.transposed)
                layers[number - 1], layers[number] = fused, nn.Identity()
            elif isinstance(layer, nn.MaxPool2d) and (layer.kernel_size, layer.stride, layer.padding) == (2, 2, 0):
                layers[number] = _Halving(layer.ceil_mode)
    return model.eval()


class _Halving(nn.Module):
    def __init__(self, ceil_mode: bool) -> None:
        super().__init__()
        self.ceil_mode = ceil_mode

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[2] % 2 or maps.shape[3] % 2 or not maps.is_cpu:
            return F.max_pool2d(maps, 2, ceil_mode=self.ceil_mode)
        rows = torch.maximum(maps[:, :, ::2], maps[:, :, 1::2])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])
