"""Whisper's network, on the layers of transformers. Its own forward pass takes 30 s of audio or nothing."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.errors import require
from samplewise.recipes.transcribe.whisper.layers import PackedLayer, Packing, attention_kernel

MARGIN = 4
"""Frames of silence, of 20 ms, that the encoder hears after a clip."""
DYNAMIC_RANGE = 2.0
"""In the unit of Whisper's features, which is 40 dB."""
_SILENCE = -1.5
_FEWEST_TO_CAST_FOR = 128
"""For fewer tokens, a CPU takes longer to round the output layer to 16 bits than it then saves."""


class Banned(NamedTuple):
    """Tokens that decoding never chooses."""

    anywhere: Sequence[int] = ()
    at_first: Sequence[int] = ()


NONE_BANNED = Banned()


class Whisper(nn.Module):
    """Takes features [batch, time, bins] and lengths. No clip's result depends on the others in its batch.

    The encoder hears each clip and a `MARGIN`, or if it `pads`, a whole window as in pretraining.
    """

    def __init__(self, network: Any, prompt: Sequence[int], end: int, *, pads: bool) -> None:
        super().__init__()
        self.network, self.prompt, self.end, self.pads = network, list(prompt), end, pads
        network.model.encoder.layers = nn.ModuleList(map(PackedLayer, network.model.encoder.layers))
        # The tokens' table is half of the smallest model, and few of its rows occur in the transcripts.
        network.model.decoder.embed_tokens.requires_grad_(False)
        network.model.encoder.embed_positions.requires_grad_(False)

    def frames(self, lengths: Tensor) -> Tensor:
        return ((lengths + 1) // 2 + MARGIN).clamp(max=self.network.config.max_source_positions)

    def room(self, lengths: Tensor) -> Tensor:
        """Return the most tokens that each clip may be given. Nobody says 50 a second, but a model in a loop does."""
        return self.frames(lengths).clamp(max=self.network.config.max_target_positions - len(self.prompt))

    def forward(
        self, features: Tensor, lengths: Tensor, tokens: Tensor, counts: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the summed loss of the tokens and of the end, and outside training also what `transcribe` would."""
        heard, real = self.encode(features, lengths)
        places = torch.arange(tokens.shape[1] + 1, device=tokens.device)
        targets = torch.where(places < counts[:, None], F.pad(tokens, (0, 1)), self.end)
        hidden = self._decode(torch.cat([self._prompts(heard), tokens], dim=1), heard, real)
        scored = places <= counts[:, None]
        logits = self._logits(hidden[:, len(self.prompt) - 1 :][scored])
        nats = F.cross_entropy(logits, targets[scored], reduction="sum")
        return nats, None if self.training else self._greedy(heard, real, self.room(lengths))

    def transcribe(self, features: Tensor, lengths: Tensor, banned: Banned = NONE_BANNED) -> Tensor:
        """Return the likeliest token at each step, as [batch, steps], padded with the end."""
        return self._greedy(*self.encode(features, lengths), self.room(lengths), banned)

    def likeliest_after_start(self, features: Tensor, lengths: Tensor, choices: Sequence[int]) -> int:
        """Return the place in `choices` of the token that follows the first of the prompt, which is the language."""
        heard, real = self.encode(features, lengths)
        hidden = self._decode(self._prompts(heard)[:, :1], heard, real)
        return int(self.network.proj_out(hidden[:, 0]).log_softmax(-1).sum(0)[list(choices)].argmax())

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return [batch, frames, width], and the attention mask of the frames that count."""
        encoder, window = self.network.model.encoder, self.network.config.max_source_positions
        frames = torch.full_like(lengths, window) if self.pads else self.frames(lengths)
        time = torch.arange(2 * int(frames.max()), device=features.device)
        features = F.pad(features.transpose(1, 2), (0, len(time) - features.shape[1]))
        is_sound, is_heard = time < lengths[:, None, None], time < 2 * frames[:, None, None]
        peaks = features.masked_fill(~is_sound, _SILENCE).amax((1, 2), keepdim=True)
        # After its own frames a clip has zeros, like the first convolution's padding. The second reads none of them.
        features = torch.where(is_sound, features, (peaks - DYNAMIC_RANGE).clamp(min=_SILENCE)) * is_heard
        hidden = F.gelu(encoder.conv2(F.gelu(encoder.conv1(features)))).transpose(1, 2).contiguous()
        hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
        packing = Packing(is_heard[:, 0, ::2])
        rows = packing.pack(hidden)
        for layer in encoder.layers:
            rows = layer(rows, packing)
        return packing.unpack(encoder.layer_norm(rows)), packing.mask

    def _decode(self, tokens: Tensor, heard: Tensor, real: Tensor, cache: Any = None) -> Tensor:
        decoder, start = self.network.model.decoder, 0 if cache is None else cache.get_seq_length()
        hidden = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[start : start + tokens.shape[1]]
        with attention_kernel(heard):
            for layer in decoder.layers:
                hidden = layer(hidden, None, heard, encoder_attention_mask=real, cache=cache)  # causal, given no mask
        normalised: Tensor = decoder.layer_norm(hidden)
        return normalised

    def _prompts(self, heard: Tensor) -> Tensor:
        return torch.tensor(self.prompt, device=heard.device).expand(len(heard), -1)

    def _logits(self, hidden: Tensor) -> Tensor:
        """The tokens after the end are tasks, languages and times, which have no place in a transcript."""
        is_cast_wasted = hidden.is_cpu and len(hidden) < _FEWEST_TO_CAST_FOR
        with torch.autocast("cpu", enabled=False) if is_cast_wasted else nullcontext():
            return F.linear(hidden, self.network.proj_out.weight[: self.end + 1])

    def _greedy(self, heard: Tensor, real: Tensor, room: Tensor, banned: Banned = NONE_BANNED) -> Tensor:
        transformers = require("transformers", extra="huggingface")
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        tokens, said, is_over = self._prompts(heard), list[Tensor](), room == 0
        while not is_over.all():
            logits = self._logits(self._decode(tokens, heard, real, cache)[:, -1])
            logits[:, [*banned.anywhere, *(() if said else banned.at_first)]] = -torch.inf
            said.append(logits.argmax(1).masked_fill(is_over, self.end))
            tokens, is_over = said[-1][:, None], (said[-1] == self.end) | (room <= len(said))
        return torch.stack(said, dim=1)
