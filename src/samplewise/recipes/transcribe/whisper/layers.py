"""An encoder layer that spends nothing on padding but its attention."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

_FEWEST_TO_FUSE = 256
"""For fewer frames, the backward pass of the CPU's fused attention is slower than plain products."""
_ROUND_ROWS = 32
"""oneDNN compiles a kernel for each new number of rows."""


class Packing:
    """The `real` frames of a batch as the rows of one matrix."""

    def __init__(self, real: Tensor) -> None:
        self.mask = real[:, None, None]
        self._shape, places = real.shape, real.flatten().nonzero()[:, 0]
        self._places = F.pad(places, (0, -len(places) % _ROUND_ROWS))
        self._rows = real.flatten().cumsum(0) - 1

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._places)

    def unpack(self, rows: Tensor) -> Tensor:
        """A clip's padding repeats its last frame."""
        return rows.index_select(0, self._rows).view(*self._shape, -1)


class PackedLayer(nn.Module):
    """Takes over the parts of a `WhisperEncoderLayer`, under their names, so that transformers reads its weights."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = layer.self_attn, layer.self_attn_layer_norm
        self.fc1, self.fc2, self.final_layer_norm = layer.fc1, layer.fc2, layer.final_layer_norm
        self.activation_fn, self.dropout = layer.activation_fn, layer.dropout
        self.train(layer.training)

    def forward(self, rows: Tensor, packing: Packing) -> Tensor:
        attention, normalised = self.self_attn, self.self_attn_layer_norm(rows)
        queries, keys, values = (
            packing.unpack(project(normalised)).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        with attention_kernel(queries):
            mixed = F.scaled_dot_product_attention(queries, keys, values, packing.mask)
        rows = rows + self._dropped(attention.out_proj(packing.pack(mixed.transpose(1, 2).flatten(2))))
        return rows + self._dropped(self.fc2(self.activation_fn(self.fc1(self.final_layer_norm(rows)))))

    def _dropped(self, values: Tensor) -> Tensor:
        return F.dropout(values, self.dropout, self.training)


def attention_kernel(frames: Tensor) -> AbstractContextManager[Any]:
    """Return the context in which to attend to `frames`, of shape [..., time, width]."""
    is_plain = frames.is_cpu and frames.requires_grad and frames.shape[-2] < _FEWEST_TO_FUSE
    return sdpa_kernel(SDPBackend.MATH) if is_plain else nullcontext()
