"""An encoder-decoder Transformer, with one embedding for both sides and the output."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.kernels import is_eager_on_cpu, product_type
from samplewise.recipes._shared.sentences.rows import PAD, previous_tokens
from samplewise.recipes.transformer.attention import Attend, Packing, by_head, over_packed, over_padded


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, states: Tensor, attend: Attend, attended: Tensor | None = None) -> Tensor:
        """With no keys and values in `attended`, the states attend to themselves."""
        output: Tensor = self.out(attend(self.query(states), self.key_value(states) if attended is None else attended))
        return output


def feed_forward(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, width))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width)
        self.feed_forward = feed_forward(width, hidden)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, attend: Attend) -> Tensor:
        states = states + self.dropout(self.attention(self.norm(states), attend))
        output: Tensor = states + self.dropout(self.feed_forward(states))
        return output


class DecoderLayer(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width)
        self.source_norm = nn.LayerNorm(width)
        self.source_attention = Attention(width)
        self.feed_forward = feed_forward(width, hidden)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, to_past: Attend, to_source: Attend, source: Tensor) -> Tensor:
        states = states + self.dropout(self.attention(self.norm(states), to_past))
        states = states + self.dropout(self.source_attention(self.source_norm(states), to_source, source))
        output: Tensor = states + self.dropout(self.feed_forward(states))
        return output


class Transformer(nn.Module):
    """Layers are normalised first, and positions are sinusoids, so the weights set no limit on length."""

    def __init__(self, tokens: int, width: int, heads: int, hidden: int, layers: tuple[int, int], dropout: float):
        super().__init__()
        self.width, self.heads = width, heads
        self.embedding = nn.Embedding(tokens, width)
        nn.init.normal_(self.embedding.weight, std=0.5 / math.sqrt(width))
        self.rates: Tensor
        self.register_buffer("rates", 1e-4 ** torch.linspace(0, 1, width // 2), persistent=False)
        self.dropout = nn.Dropout(dropout)
        self.encoder = nn.ModuleList(EncoderLayer(width, hidden, dropout) for _ in range(layers[0]))
        self.encoder_norm = nn.LayerNorm(width)
        self.decoder = nn.ModuleList(DecoderLayer(width, hidden, dropout) for _ in range(layers[1]))
        self.decoder_norm = nn.LayerNorm(width)

    def forward(self, source: Tensor, prefix: Tensor) -> Tensor:
        """Return the logits of the token after each of `prefix`: [batch, time, tokens]."""
        return self.logits(self._padded_states(source, prefix))

    def forced(self, source: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states [places, width] that predict the targets, and those targets, of which some are padding."""
        prefix = previous_tokens(targets)
        # A run that began with PyTorch's dropout must go on drawing a number for each padded place.
        has_stock_masks = self.training and self.dropout.p > 0 and type(self.dropout) is nn.Dropout
        if has_stock_masks or not is_eager_on_cpu(source):
            return self._padded_states(source, prefix).flatten(0, 1), targets.flatten()
        read, written = Packing(source, self.heads), Packing(targets, self.heads)
        sources = self._encode_packed(source, read)
        states = self.embed(written.packed(prefix), prefix.shape[1], written.times)
        to_pasts = [over_packed(written, written, is_causal=True)] * len(sources)
        return self.decode(states, to_pasts, over_packed(written, read), sources), written.packed(targets)

    def sources_by_head(self, source: Tensor) -> list[Tensor]:
        """Return what `encode` does, as [2, batch, heads, time, width / heads]."""
        if not is_eager_on_cpu(source):
            sources = self.encode(self.embed(source, source.shape[1]), over_padded(self.heads, source != PAD))
            return [by_head(each, self.heads).contiguous() for each in sources]
        read = Packing(source, self.heads)
        return [read.spread(each, 2).unflatten(1, (-1, self.heads)) for each in self._encode_packed(source, read)]

    def encode(self, states: Tensor, attend: Attend) -> list[Tensor]:
        """Return the source's keys and values for each decoder layer."""
        for layer in self.encoder:
            states = layer(states, attend)
        states = self.encoder_norm(states)
        return [layer.source_attention.key_value(states) for layer in cast(Iterable[DecoderLayer], self.decoder)]

    def decode(
        self, states: Tensor, to_pasts: Sequence[Attend], to_source: Attend, sources: Sequence[Tensor]
    ) -> Tensor:
        for layer, to_past, source in zip(self.decoder, to_pasts, sources, strict=True):
            states = layer(states, to_past, to_source, source)
        normed: Tensor = self.decoder_norm(states)
        return normed

    def logits(self, states: Tensor) -> Tensor:
        return F.linear(states, self.embedding.weight)

    def embed(self, tokens: Tensor, length: int, times: Tensor | int | slice = slice(None)) -> Tensor:
        """The tokens stand at these `times` of rows of this `length`."""
        vectors = self.embedding(tokens) * math.sqrt(self.width)
        angles = torch.arange(length, device=tokens.device, dtype=vectors.dtype)[:, None] * self.rates
        vectors = vectors + torch.cat([angles.sin(), angles.cos()], dim=1)[times]
        # In float32, the residual stream would be cast twice in each block.
        embedded: Tensor = self.dropout(vectors.to(product_type(vectors)) if vectors.is_cpu else vectors)
        return embedded

    def _encode_packed(self, source: Tensor, read: Packing) -> list[Tensor]:
        return self.encode(self.embed(read.packed(source), source.shape[1], read.times), over_packed(read, read))

    def _padded_states(self, source: Tensor, prefix: Tensor) -> Tensor:
        to_source = over_padded(self.heads, source != PAD)
        sources = self.encode(self.embed(source, source.shape[1]), to_source)
        to_pasts = [over_padded(self.heads, None)] * len(sources)
        return self.decode(self.embed(prefix, prefix.shape[1]), to_pasts, to_source, sources)
