"""The recognisers that spell a letter or a blank at each frame: the network from scratch, and wav2vec2."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

import samplewise as sw
from samplewise.formats.speech.transcripts import Spoken
from samplewise.recipes._shared.ctc import ctc_loss
from samplewise.recipes.transcribe.backbone import Backbone, load_pretrained
from samplewise.recipes.transcribe.decoding import Decoder, best_path, count_ngrams
from samplewise.recipes.transcribe.examples import Example, Filterbank, Samples
from samplewise.recipes.transcribe.model import MEL_BINS, Network
from samplewise.recipes.transcribe.settings import Settings
from samplewise.recipes.transcribe.text import BLANK, frames_needed, letters_of

USUAL_RATE = 16_000


@dataclass
class CtcRecogniser:
    """A `Recogniser`."""

    model: Network | Backbone
    front_end: Filterbank | Samples
    alphabet: Sequence[str]
    ngrams: Mapping[str, int]
    description: Mapping[str, Any] | None
    settings: Settings

    @classmethod
    def start(cls, settings: Settings, training: Sequence[Spoken]) -> Self:
        letters, ngrams = letters_of(each.text for each in training), count_ngrams(each.text for each in training)
        if not settings.backbone:
            commonest = Counter(each.audio.rate for each in training).most_common(1)[0][0]
            front_end = Filterbank(settings.sample_rate or min(USUAL_RATE, commonest))
            return cls(Network(settings, len(letters) + 1), front_end, letters, ngrams, None, settings)
        pretrained = load_pretrained(settings.backbone)
        alphabet = sorted({*letters} | pretrained.rows.keys() - {""})
        torch.manual_seed(settings.seed)
        model = pretrained.start(alphabet, settings.dropout or 0.0)
        return cls(model, Samples(pretrained.rate), alphabet, ngrams, pretrained.description, settings)

    @classmethod
    def trained(cls, run: sw.Run[Settings], settings: Settings) -> Self:
        description, alphabet, rate = run.facts["backbone"], run.facts["alphabet"], run.facts["sample_rate"]
        model = Backbone(description, len(alphabet) + 1) if description else Network(settings, len(alphabet) + 1)
        run.load(model)
        front_end = Samples(rate) if description else Filterbank(rate)
        return cls(model, front_end, alphabet, run.facts["ngrams"], description, settings)

    def summary(self) -> str:
        return "wav2vec2, with CTC" if self.description else "convolutions and an LSTM from scratch, with CTC"

    def symbols(self, text: str) -> list[int]:
        # A letter that training never saw has no loss, but counts as an error.
        return [self._numbers[letter] for letter in text if letter in self._numbers]

    def room(self, lengths: Tensor) -> Tensor:
        return self.model.frames(lengths)

    def room_needed(self, text: str) -> int:
        return frames_needed(text)

    def loss(self, model: Any, batch: Example) -> tuple[Tensor, list[str]]:
        scores, frames = model(batch.inputs, batch.lengths)
        # Augmentation may leave too few frames for a transcript, which then has no loss.
        nats = ctc_loss(
            scores, batch.symbols, frames, batch.symbol_counts, blank=BLANK, reduction="sum", zero_infinity=True
        )
        rows = () if model.training else zip(scores.cpu().numpy(), frames.tolist(), strict=True)
        return nats, [best_path(row[:count], self.alphabet) for row, count in rows]

    def texts(self, inputs: Tensor, lengths: Tensor) -> Iterator[tuple[str, str]]:
        scores, frames = self.model(inputs, lengths)
        for row, count in zip(scores.cpu().numpy(), frames.tolist(), strict=True):
            yield self._decoder(row[:count]), best_path(row[:count], self.alphabet)

    def untuned(self, run: sw.Run[Settings]) -> Self | None:
        if self.description and self.settings.backbone and (pretrained := load_pretrained(self.settings.backbone)).rows:
            return replace(self, model=pretrained.start(self.alphabet).to(run.device).eval())
        return None

    def affordable_untuned(self, seconds: Sequence[float]) -> int:
        return len(seconds)

    def export(self) -> sw.Export | sw.ExportFolder:
        model, front_end = self.model, self.front_end
        if isinstance(model, Backbone):
            return sw.ExportFolder(lambda folder: model.save(folder, self.alphabet, front_end.rate))
        assert isinstance(front_end, Filterbank)
        symbols = ["<blank>", *("<space>" if letter == " " else letter for letter in self.alphabet)]
        return sw.Export(
            model,
            inputs={"features": 15 + 3 * torch.randn(3, 40, MEL_BINS), "lengths": torch.tensor([40, 17, 1])},
            outputs=["log_probabilities", "frames"],
            dynamic={"features": {0: "batch", 1: "time"}, "lengths": {0: "batch"}},
            documents={"symbols.txt": "\n".join([*symbols, ""]), "fbank.conf": front_end.extractor.as_config()},
            instructions=(
                f"- Average the audio's channels, and resample it to {front_end.rate} Hz, with a full scale of 32768. "
                "`features` are its Kaldi filterbanks under `fbank.conf`, padded with 0, and `lengths` counts each "
                "recording's frames.\n"
                "- `log_probabilities` has a column for each line of `symbols.txt`, and only its first `frames` "
                "rows count. Take the likeliest symbol of each, merge repeats, drop `<blank>`, and write `<space>` as "
                "a space. That is what `greedy_word_error` scores. `samplewise predict` searches with a language "
                "model, which is not exported."
            ),
        )

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {letter: number for number, letter in enumerate(self.alphabet, 1)}

    @cached_property
    def _decoder(self) -> Decoder:
        assert self.settings.lm_weight is not None
        return Decoder(self.alphabet, self.ngrams, self.settings.beam, self.settings.lm_weight)
