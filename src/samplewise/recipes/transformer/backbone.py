"""A pretrained encoder-decoder of transformers, such as T5, BART or Marian, with its own tokenizer."""

import re
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import require
from samplewise.formats.language.corpus import Corpus
from samplewise.formats.language.lines import Line
from samplewise.formats.language.pairs import Pair
from samplewise.recipes._shared.hub import check_complete, loading
from samplewise.recipes._shared.sentences.lines import short_enough
from samplewise.recipes._shared.sentences.rows import padded
from samplewise.recipes._shared.softmax import choice_among
from samplewise.recipes.transformer.scores import forced_scores
from samplewise.recipes.transformer.settings import Settings
from samplewise.recipes.transformer.text import Examples, Translation, characters

IGNORE = -100
_WANTED = "an encoder-decoder model and its tokenizer"
# A config may name kernels on the Hub here, which transformers would download and run.
_NO_FOREIGN_CODE = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}
_TOKEN_IDS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id")
_ENCODED_AT_ONCE, _DECODED_AT_ONCE = 1000, 16


@dataclass(frozen=True)
class LabelledExamples(Examples):
    """Batches as transformers takes them. Padding is told by the lengths, since any number may be a token."""

    def get_batch(self, indices: np.ndarray) -> dict[str, Tensor]:  # type: ignore[override]
        targets, real = _masked(self.targets, indices)
        return _inputs(self.sources, indices) | {"labels": targets.masked_fill(~real, IGNORE)}


def objective(model: Any, batch: dict[str, Tensor], *, smoothing: float) -> dict[str, Any]:
    logits, labels = model(**batch, use_cache=False).logits.flatten(0, 1), batch["labels"].flatten()
    choice = choice_among(logits, labels.clamp(min=0))
    return forced_scores(choice, logits.mean(1, dtype=choice.own.dtype), labels != IGNORE, smoothing)


class Backbone:
    """`model` has the pretrained weights until it is trained, or given to `run.load`."""

    def __init__(self, run: sw.Run[Settings], settings: Settings) -> None:
        assert settings.backbone is not None
        self.settings = settings
        self.model, self.tokenizer = _load(settings.backbone, settings)
        limit = getattr(self.model.config, "max_position_embeddings", None)
        extra = len(self.tokenizer(settings.prefix).input_ids) + 1
        if limit and settings.max_length + extra > limit:
            raise sw.UserError(
                f"--max-length={settings.max_length} exceeds this model's context length; give at most {limit - extra}"
            )
        self._run = run
        # A name on the Hub may come to mean other weights, which would give another baseline.
        weights = torch.cat([each.detach().flatten()[:64] for each in self.model.parameters()])
        tokens = repr(sorted(self.tokenizer.get_vocab().items())).encode()
        self.checksum = zlib.crc32(tokens, zlib.crc32(weights.numpy().tobytes()))
        if run.facts and run.facts.get("backbone") != self.checksum:
            raise sw.UserError(
                f"{settings.backbone} is not the model that {run.folder} started from; "
                "name that one with --backbone, or choose another folder with --run"
            )

    def split_source(self, text: str) -> list[str]:
        return list(self.tokenizer.tokenize(characters(text)))

    def short_enough(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        return short_enough(pairs, [self.split_source] * 2, self.settings.max_length, "pairs")

    def examples(self, pairs: Iterable[Pair]) -> LabelledExamples:
        sources, targets, rest = _Rows(), _Rows(), self.short_enough(pairs)
        while block := list(islice(rest, _ENCODED_AT_ONCE)):
            sources.extend(self._encoded([source for source, _ in block]))
            targets.extend(self.tokenizer(text_target=[characters(target.text) for _, target in block]).input_ids)
        return LabelledExamples(sources.corpus(), targets.corpus())

    def translate(self, lines: Sequence[Line], *, scored: bool = False) -> list[Translation]:
        """Scores take another pass through the model, and are 0 unless they are asked for."""
        rows = _Rows()
        rows.extend(self._encoded(lines) if lines else [])
        sources, settings = rows.corpus(), self.settings
        ends = set(np.ravel(self.model.generation_config.eos_token_id).tolist())
        search = {"num_beams": settings.beam} | (
            {"length_penalty": settings.length_penalty} if settings.beam > 1 else {}
        )

        def decode(model: Any, inputs: dict[str, Tensor]) -> list[Translation]:
            written, found = model.generate(**inputs, max_new_tokens=settings.max_length, **search)[:, 1:], []
            for row, tokens in enumerate(written.tolist()):
                length = next((place for place, token in enumerate(tokens, 1) if token in ends), len(tokens))
                score = 0.0
                if scored:
                    own = {name: each[row : row + 1] for name, each in inputs.items()}
                    loss = float(model(**own, labels=written[row : row + 1, :length].contiguous()).loss)
                    score = -loss * length ** (1 - settings.length_penalty)
                text = characters(self.tokenizer.decode(tokens[:length], skip_special_tokens=True))
                found.append(Translation(text, score, ended=tokens[length - 1] in ends))
            return found

        order = np.argsort(sources.lengths, kind="stable")
        batches = sw.Batches(order.tolist(), _DECODED_AT_ONCE, collate=lambda rows: _inputs(sources, np.array(rows)))
        found = self._run.evaluator(self.model).predict(batches, decode)
        return [found[place] for place in np.argsort(order)]

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _encoded(self, lines: Sequence[Line]) -> list[list[int]]:
        return list(self.tokenizer([self.settings.prefix + characters(line.text) for line in lines]).input_ids)


class _Rows:
    def __init__(self) -> None:
        self.tokens, self.offsets = array("i"), array("q", [0])

    def extend(self, rows: Iterable[list[int]]) -> None:
        for row in rows:
            self.tokens.extend(row)
            self.offsets.append(len(self.tokens))

    def corpus(self) -> Corpus:
        return Corpus(np.asarray(self.tokens), np.asarray(self.offsets))


def _masked(corpus: Corpus, lines: np.ndarray) -> tuple[Tensor, Tensor]:
    rows, lengths = padded(corpus, lines), torch.from_numpy(corpus.offsets[lines + 1] - corpus.offsets[lines])
    return rows, torch.arange(rows.shape[1]) < lengths[:, None]


def _inputs(sources: Corpus, lines: np.ndarray) -> dict[str, Tensor]:
    rows, real = _masked(sources, lines)
    return {"input_ids": rows, "attention_mask": real.long()}


def _load(name: str, settings: Settings) -> tuple[Any, Any]:
    transformers = require("transformers", extra="huggingface")
    with loading(name, _WANTED):
        config = transformers.AutoConfig.from_pretrained(name, **_NO_FOREIGN_CODE)
    is_seq2seq = config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if not is_seq2seq or getattr(config, "quantization_config", None):
        raise sw.UserError(
            f"{name} is a {config.model_type} model, not an unquantized encoder-decoder for text; "
            "give --backbone one such as google-t5/t5-small"
        )
    for key, value in config.to_dict().items():
        if re.search("dropout|layerdrop", key) and type(value) in (int, float):
            setattr(config, key, 0.0 if "layerdrop" in key else settings.dropout)
    with loading(name, _WANTED):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # With `use_kernels`, once on a GPU, the model would fetch layers from the Hub and run them.
        model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, use_kernels=False, **_NO_FOREIGN_CODE
        )
    check_complete(name, report["missing_keys"])
    # With no files to read, transformers makes an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise sw.UserError(f"{name} has no tokenizer; give --backbone a folder with {_WANTED}")
    # Its other settings, such as a least length, were meant for the task that it was trained on.
    model.generation_config = transformers.GenerationConfig(
        **{key: getattr(model.generation_config, key, None) for key in _TOKEN_IDS}
    )
    return model, tokenizer
