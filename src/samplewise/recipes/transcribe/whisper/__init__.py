"""Fine-tuning Whisper, an encoder-decoder that writes its own tokens."""

import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import require, suggest
from samplewise.formats.speech.transcripts import Spoken
from samplewise.recipes._shared.hub import architecture
from samplewise.recipes.transcribe.backbone import config_values
from samplewise.recipes.transcribe.examples import Example
from samplewise.recipes.transcribe.settings import Settings
from samplewise.recipes.transcribe.text import normalised
from samplewise.recipes.transcribe.whisper import export, pretrained
from samplewise.recipes.transcribe.whisper.features import RATE, LogMel
from samplewise.recipes.transcribe.whisper.model import NONE_BANNED, Banned, Whisper
from samplewise.recipes.transcribe.whisper.pretrained import END, NO_TIMES, START, TRANSCRIBE, Description

FEWEST_TO_CROP = 500
"""Whisper has only ever heard whole windows, and repeats itself on less. It takes so many clips to learn better."""
_WORTH_CROPPING = 1 / 3
"""The share of a window that the mean clip may fill. Longer clips gain too little to give up the stock `pipeline`."""
FEWEST_UNTUNED = 50
_SPACE = "\u0120"
"""As a byte-level tokenizer spells it."""


@dataclass
class WhisperRecogniser:
    """A `Recogniser`."""

    model: Whisper
    tokenizer: Any
    description: Description
    settings: Settings
    banned: Banned = NONE_BANNED

    @classmethod
    def start(cls, run: sw.Run[Settings], values: Mapping[str, Any], training: Sequence[Spoken]) -> Self:
        """Load the backbone, whose config has these values, and choose its language and its window."""
        settings, name = run.settings, str(run.settings.backbone)
        network, tokenizer, is_multilingual = pretrained.load(name, values, settings.dropout or 0.0)
        window = pretrained.window_of(network.config)
        if settings.max_length > window:
            raise sw.UserError(f"{name} hears at most {window} s at once; give --max-length {window}")
        is_short = np.mean([each.audio.seconds for each in training]) < _WORTH_CROPPING * window
        pads = {"auto": not is_short or len(training) < FEWEST_TO_CROP, "whole": True, "clip": False}[settings.window]

        known = pretrained.languages_of(tokenizer) if is_multilingual else {"en": -1}
        if settings.language not in (None, *known):
            raise sw.UserError(
                f"{name} has no language {settings.language!r}; {suggest(str(settings.language), known)}"
            )
        language = settings.language or (run.facts.get("backbone") or {}).get("language")
        if is_multilingual and not language:
            language = run.workers.from_leader(lambda: _language_of(training, network, tokenizer))
        description = Description(
            config=architecture(values, "whisper"),
            tokenizer=tokenizer.to_str(),
            language=language if is_multilingual else None,
            pads=pads,
        )
        return cls._of(network.train(), tokenizer, description, settings)

    @classmethod
    def trained(cls, run: sw.Run[Settings]) -> Self:
        transformers, description = require("transformers", extra="huggingface"), run.facts["backbone"]
        network = transformers.WhisperForConditionalGeneration(pretrained.config_of(description["config"]))
        tokenizer = require("tokenizers", extra="huggingface").Tokenizer.from_str(description["tokenizer"])
        recogniser = cls._of(network, tokenizer, description, run.settings)
        run.load(recogniser.model)
        return recogniser

    @classmethod
    def _of(cls, network: Any, tokenizer: Any, description: Description, settings: Settings) -> Self:
        task = [f"<|{description['language']}|>", TRANSCRIBE] if description["language"] else []
        *prompt, end = map(tokenizer.token_to_id, [START, *task, NO_TIMES, END])
        # A transcript that spells a special token is text like any other.
        tokenizer.encode_special_tokens = True
        return cls(Whisper(network, prompt, end, pads=description["pads"]), tokenizer, description, settings)

    @cached_property
    def front_end(self) -> LogMel:
        return _front_end(self.model)

    def summary(self) -> str:
        heard = "whole windows" if self.model.pads else "each clip's own frames"
        return f"Whisper, in the language {self.description['language'] or 'en'!r}, on {heard}"

    def symbols(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(" " * bool(text) + text, add_special_tokens=False).ids
        return tokens

    def room(self, lengths: Tensor) -> Tensor:
        return self.model.room(lengths)

    def room_needed(self, text: str) -> int:
        return len(self.symbols(text))

    def loss(self, model: Any, batch: Example) -> tuple[Tensor, list[str]]:
        nats, tokens = model(batch.inputs, batch.lengths, batch.symbols, batch.symbol_counts)
        return nats, [] if tokens is None else self._decoded(tokens)

    def texts(self, inputs: Tensor, lengths: Tensor) -> Iterator[tuple[str, str]]:
        return ((text, text) for text in self._decoded(self.model.transcribe(inputs, lengths, self.banned)))

    def untuned(self, run: sw.Run[Settings]) -> Self:
        """Return the backbone as it is meant to be used, on whole windows. It spells numbers if the transcripts do."""
        name = str(run.settings.backbone)
        network, tokenizer, _ = pretrained.load(name, config_values(name))
        untuned = self._of(network.to(run.device), tokenizer, self.description | {"pads": True}, self.settings)
        untuned.banned = _unwanted(tokenizer, has_digits=any(map(str.isdigit, run.facts["alphabet"])))
        return untuned

    def affordable_untuned(self, seconds: Sequence[float]) -> int:
        """Return how many clips the untuned model may hear in whole windows, at about the cost of all in this one."""
        windows = len(seconds) if self.model.pads else sum(seconds) / self.front_end.extractor.chunk_length
        return max(FEWEST_UNTUNED, round(windows))

    def export(self) -> sw.ExportFolder:
        language = self.description["language"]
        return sw.ExportFolder(lambda folder: export.save(folder, self.model, self.tokenizer, self.front_end, language))

    def _decoded(self, tokens: Tensor) -> list[str]:
        return [normalised(text, self.settings.verbatim) for text in self.tokenizer.decode_batch(tokens.tolist())]


def _unwanted(tokenizer: Any, *, has_digits: bool) -> Banned:
    """Like Whisper's own decoding, begin with a word. Denied a numeral, the model would else often say nothing."""
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    numerals = [number for token, number in vocabulary.items() if not has_digits and re.search("[0-9]", token)]
    marks = [number for token, number in vocabulary.items() if not token.strip(_SPACE + string.punctuation)]
    return Banned(numerals, at_first=[*marks, tokenizer.token_to_id(END)])


def _front_end(model: Whisper) -> LogMel:
    return LogMel(model.network.config.num_mel_bins, pretrained.window_of(model.network.config), pads=model.pads)


@torch.no_grad()
def _language_of(spoken: Sequence[Spoken], network: Any, tokenizer: Any) -> str:
    """Ask the model, about one window that is filled with clips from all over the data."""
    model = Whisper(network, [tokenizer.token_to_id(START)], tokenizer.token_to_id(END), pads=True)
    front_end, languages = _front_end(model), pretrained.languages_of(tokenizer)
    seconds = sum(each.audio.seconds for each in spoken)
    chosen = spoken[:: max(1, int(seconds / front_end.extractor.chunk_length))]
    features = torch.from_numpy(front_end.of_samples(np.concatenate([each.audio.read(RATE) for each in chosen])))
    return [*languages][
        model.likeliest_after_start(features[None], torch.tensor([len(features)]), [*languages.values()])
    ]
