"""A pretrained wav2vec2 model, from the Hub or from a folder. No code of its own is ever run."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import samplewise as sw
from samplewise.errors import require
from samplewise.recipes._shared.hub import architecture, check_complete, loading
from samplewise.recipes.transcribe.text import BLANK

_DROPOUTS = ("hidden_dropout", "attention_dropout", "activation_dropout", "feat_proj_dropout", "final_dropout")
# Naming the kernel keeps a config from naming one on the Hub, which transformers would download and run.
_ATTENTION = "sdpa"
_SPACE = "|"
_WANTED = "a wav2vec2 model and its processor"
_USAGE = """\
# Using this model

```python
from transformers import pipeline

recognise = pipeline("automatic-speech-recognition", str(folder))


def transcribe(samples):
    return recognise(samples)["text"]
```

`folder` is this folder. `samples` is one channel at {rate} Hz, with a full scale of 1.
This decodes greedily. `samplewise predict` searches with a language model, which is not exported.
"""


class Backbone(nn.Module):
    """Takes samples [batch, time] and lengths. Returns log-probabilities [batch, frames, symbols] and lengths."""

    def __init__(self, description: Mapping[str, Any], symbols: int, dropout: float = 0.0) -> None:
        super().__init__()
        transformers = require("transformers", extra="huggingface")
        values = architecture(description["config"], "wav2vec2") | dict.fromkeys(_DROPOUTS, dropout)
        values |= {"vocab_size": symbols, "pad_token_id": BLANK, "bos_token_id": None, "eos_token_id": None}
        # Masks and LayerDrop are drawn for a whole micro-batch, and a short one makes the masking fail.
        values |= dict.fromkeys(("mask_time_prob", "mask_feature_prob", "layerdrop"), 0.0)
        self.ctc = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**values, attn_implementation=_ATTENTION))
        self.ctc.freeze_feature_encoder()
        self.standardises = bool(description["standardises"])

    def frames(self, lengths: Tensor) -> Tensor:
        for kernel, stride in zip(self.ctc.config.conv_kernel, self.ctc.config.conv_stride, strict=True):
            lengths = (lengths - kernel) // stride + 1
        return lengths

    def forward(self, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        base, frames = self.ctc.wav2vec2, self.frames(lengths)
        # One at a time, since the base models' first layer normalises over time, and would count the padding.
        encoded = [self._encoded(row[:length]) for row, length in zip(samples, lengths.tolist(), strict=True)]
        hidden = base.feature_projection(pad_sequence(encoded, batch_first=True))[0]
        real = torch.arange(hidden.shape[1], device=hidden.device) < frames[:, None]
        hidden = base.encoder(hidden, attention_mask=real)[0]
        return self.ctc.lm_head(self.ctc.dropout(hidden)).float().log_softmax(-1), frames

    def _encoded(self, samples: Tensor) -> Tensor:
        if self.standardises:
            samples = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
        encoded: Tensor = self.ctc.wav2vec2.feature_extractor(samples[None])[0].T
        return encoded

    def save(self, folder: Path, alphabet: Sequence[str], rate: int) -> None:
        """Write what `transformers.pipeline("automatic-speech-recognition", folder)` loads."""
        transformers = require("transformers", extra="huggingface")
        space = _SPACE if _SPACE not in alphabet else "<space>"
        tokens = ["<pad>", *(space if letter == " " else letter for letter in alphabet)]
        vocabulary = folder / "vocab.json"
        vocabulary.write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(
            str(vocabulary), bos_token=None, eos_token=None, word_delimiter_token=space
        )
        extractor = transformers.Wav2Vec2FeatureExtractor(
            sampling_rate=rate,
            do_normalize=self.standardises,
            return_attention_mask=self.ctc.config.feat_extract_norm == "layer",
        )
        for each in (self.ctc, tokenizer, extractor):
            each.save_pretrained(folder)
        (folder / "README.md").write_text(_USAGE.format(rate=rate))


class Pretrained(NamedTuple):
    description: dict[str, Any]
    """All that is needed to build the model again, as JSON data."""
    rate: int
    weights: dict[str, Tensor]
    rows: dict[str, int]
    """The output layer's row for each letter, and under "" for the blank. Empty if there is no output layer."""

    def start(self, alphabet: Sequence[str], dropout: float = 0.0) -> Backbone:
        """Return the model with an output layer for `alphabet`. The letters that it knows keep their weights."""
        model = Backbone(self.description, len(alphabet) + 1, dropout)
        weights = {name: self.weights.get(name, own) for name, own in model.ctc.state_dict().items()}
        for name, own in model.ctc.lm_head.state_dict(prefix="lm_head.").items():
            weights[name] = own.clone()
            for symbol, letter in enumerate(["", *alphabet]):
                if (row := self.rows.get(letter, self.rows.get(letter.lower()))) is not None:
                    weights[name][symbol] = self.weights[name][row]
        model.ctc.load_state_dict(weights)
        return model


def config_values(name: str) -> dict[str, Any]:
    """Return what a backbone's config.json holds, whatever its kind."""
    with loading(name, "a Whisper or wav2vec2 model and its processor"):
        values: dict[str, Any] = require("transformers", extra="huggingface").PreTrainedConfig.get_config_dict(name)[0]
    return values


def load_pretrained(name: str) -> Pretrained:
    transformers, values = require("transformers", extra="huggingface"), config_values(name)
    if values.get("model_type") != "wav2vec2" or values.get("add_adapter") or values.get("quantization_config"):
        raise sw.UserError(
            f"{name} is not a plain wav2vec2 or Whisper model, but has the model_type {values.get('model_type')!r}, "
            "an adapter or quantized weights; give --backbone one such as openai/whisper-tiny"
        )
    with loading(name, _WANTED):
        config = transformers.Wav2Vec2Config(**architecture(values, "wav2vec2"))
        extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(name)
        model, report = transformers.Wav2Vec2ForCTC.from_pretrained(
            name, config=config, attn_implementation=_ATTENTION, dtype=torch.float32, output_loading_info=True
        )
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("masked_spec_embed"))
    check_complete(name, (key for key in missing if not key.startswith("lm_head.")))
    description = {"config": architecture(values, "wav2vec2"), "standardises": extractor.do_normalize}
    return Pretrained(description, extractor.sampling_rate, model.state_dict(), {} if missing else _rows(name, config))


def _rows(name: str, config: Any) -> dict[str, int]:
    with loading(name, _WANTED):
        tokenizer = require("transformers", extra="huggingface").Wav2Vec2CTCTokenizer.from_pretrained(name)
    special = {tokenizer.pad_token: "", tokenizer.word_delimiter_token: " "}
    letters = {special.get(token, token.lower()): row for token, row in sorted(tokenizer.get_vocab().items())}
    return {letter: row for letter, row in letters.items() if len(letter) <= 1 and row < config.vocab_size}
