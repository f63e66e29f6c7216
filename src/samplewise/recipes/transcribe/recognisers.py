"""What the recipe asks of a kind of model, and which kind a run has."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor, nn

import samplewise as sw
from samplewise.formats.speech.transcripts import Spoken
from samplewise.recipes.transcribe.backbone import config_values
from samplewise.recipes.transcribe.ctc import CtcRecogniser
from samplewise.recipes.transcribe.examples import Example, FrontEnd
from samplewise.recipes.transcribe.parts import fingerprint
from samplewise.recipes.transcribe.settings import Settings
from samplewise.recipes.transcribe.text import letters_of
from samplewise.recipes.transcribe.whisper import WhisperRecogniser

_ONLY_CTC, _ONLY_WHISPER = ("beam", "lm_weight"), ("language", "window")


class Recogniser(Protocol):
    """A model, with the ways from audio to its input and between text and its symbols."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def front_end(self) -> FrontEnd: ...

    def summary(self) -> str: ...

    def symbols(self, text: str) -> list[int]: ...

    def room(self, lengths: Tensor) -> Tensor:
        """Return how much the model can write for inputs of these lengths, in the unit of `room_needed`."""

    def room_needed(self, text: str) -> int: ...

    def loss(self, model: Any, batch: Example) -> tuple[Tensor, list[str]]:
        """Return the summed loss, and outside training each utterance's text by greedy decoding."""

    def texts(self, inputs: Tensor, lengths: Tensor) -> Iterator[tuple[str, str]]:
        """Yield each utterance's text by the best decoding that there is, and by the greedy one."""

    def untuned(self, run: sw.Run[Settings]) -> "Recogniser | None":
        """Return the backbone before fine-tuning, if it can transcribe."""

    def affordable_untuned(self, seconds: Sequence[float]) -> int:
        """Return on how many clips of these lengths to score that."""

    def export(self) -> sw.Export | sw.ExportFolder: ...


def start(run: sw.Run[Settings], training: Sequence[Spoken]) -> Recogniser:
    """Return the recogniser before training, and have the run remember how to build it again."""
    settings = run.settings
    values = config_values(settings.backbone) if settings.backbone else {}
    is_whisper = values.get("model_type") == "whisper"
    _check_flags(settings, run.given, is_whisper=is_whisper)
    recogniser: CtcRecogniser | WhisperRecogniser
    if is_whisper:
        recogniser = WhisperRecogniser.start(run, values, training)
        run.remember(alphabet=letters_of(each.text for each in training), ngrams={})
    else:
        recogniser = CtcRecogniser.start(settings, training)
        run.remember(alphabet=recogniser.alphabet, ngrams=recogniser.ngrams)
    run.remember(sample_rate=recogniser.front_end.rate, backbone=recogniser.description)
    run.remember(utterances=fingerprint(training))
    return recogniser


def trained(run: sw.Run[Settings], **decoding: Any) -> Recogniser:
    """Return the recogniser with its best weights. `decoding` has settings that replace the run's."""
    is_whisper = "tokenizer" in (run.facts["backbone"] or {})
    settings = replace(run.settings, **decoding)
    _check_flags(settings, {*run.given, *decoding}, is_whisper=is_whisper)
    return WhisperRecogniser.trained(run) if is_whisper else CtcRecogniser.trained(run, settings)


def _check_flags(settings: Settings, given: Collection[str], *, is_whisper: bool) -> None:
    usual = Settings(backbone=settings.backbone)  # a config.toml gives every setting
    for name in _ONLY_CTC if is_whisper else _ONLY_WHISPER:
        if name in given and getattr(settings, name) != getattr(usual, name):
            reason = "Whisper is decoded greedily" if is_whisper else "only Whisper has it"
            raise sw.UserError(f"--{name.replace('_', '-')} has no effect, since {reason}; leave it out")
