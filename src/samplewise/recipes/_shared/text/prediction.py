"""The inputs and outputs of `predict`: prompts, sentences to score, and where the result goes."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats.language.lines import Line
from samplewise.formats.language.vocabulary import END, UNKNOWN, Vocabulary
from samplewise.recipes._shared.sentences.lines import LineOptions, encoded
from samplewise.recipes._shared.sentences.outputs import check_text_name, write_lines
from samplewise.recipes._shared.sentences.rows import map_lines
from samplewise.recipes._shared.text.generation import Sampling, generate
from samplewise.recipes._shared.text.model import LanguageModel
from samplewise.recipes._shared.text.parts import vocabulary_of
from samplewise.recipes._shared.text.units import Unit

SCORE_COLUMNS = {"log_probability": 3, "perplexity": 2, "tokens": 0, "unknown": 0, "sentence": 0}
"""With their decimals."""
_WINDOW = 1024


@dataclass(frozen=True)
class GenerationOptions(Sampling, sw.StandardPredictOptions):
    prompt: str | None = None
    """The text to continue. It is taken as typed, with any line end, and never as a file's name."""
    text_column: str | None = None
    """A table's column of text, by header or number from 1, or 0 for whole lines. By default, the one called text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_text_name(self.out)

    def input_lines(self) -> list[list[str]]:
        """Return the lines of each input: a file, standard input, or the argument itself."""
        return [
            [line.text for line in LineOptions([each], self.out, text_column=self.text_column).lines()]
            if each.strip()
            else each.split("\n")
            for each in self.inputs
        ]

    def prompt_lines(self) -> list[str]:
        if re.search("[\ud800-\udfff]", self.prompt or ""):
            raise sw.UserError("--prompt is not UTF-8 text; type it in a UTF-8 terminal")
        return re.split(r"\r\n|\r|\n", unicodedata.normalize("NFC", self.prompt or ""))

    def write(self, lines: Iterable[str]) -> None:
        write_lines(self.out, lines)


def continuations(
    run: sw.Run[Any], model: LanguageModel, unit: Unit, prompts: Iterable[Iterable[str]], sampling: Sampling
) -> Iterator[str]:
    """Yield each prompt, given as lines, with what the model adds. A blank line comes between two texts."""
    vocabulary, gap = vocabulary_of(run), ""
    for lines in prompts:
        shown, numbers = [], []
        for line in lines:
            tokens = list(unit.split(line))
            shown += [END, *tokens]
            numbers += [vocabulary.numbers[END], *vocabulary.encode(tokens)]
        if unknown := [token for token in dict.fromkeys(shown) if token not in vocabulary.numbers]:
            warn(f"the model does not know {', '.join(map(repr, unknown[:8]))} in the prompt, and reads {UNKNOWN}")
        for added in generate(model, vocabulary, numbers[1:], sampling):
            yield gap + unit.join([*shown[1:], *added])
            gap = "\n"


def score_rows(
    trainer: sw.Trainer, vocabulary: Vocabulary, unit: Unit, lines: Sequence[Line]
) -> Iterator[tuple[float, float, int, int, str]]:
    """Yield the `SCORE_COLUMNS` of each line, which is scored by itself, with its `<eos>`."""
    sentences = encoded(lines, vocabulary, unit.split)
    totals = map_lines(trainer, sentences, partial(log_probabilities, end=vocabulary.numbers[END]))
    counts = sentences.lengths
    perplexities = (-totals / torch.from_numpy(counts)).exp()
    unknown = np.add.reduceat(sentences.tokens == vocabulary.unknown, sentences.offsets[:-1], dtype=np.int64)
    shown = (unit.separator.join(unit.split(line.text)) for line in lines)
    return zip(totals.tolist(), perplexities.tolist(), counts.tolist(), unknown.tolist(), shown, strict=True)


@torch.no_grad()
def log_probabilities(model: LanguageModel, rows: Tensor, end: int) -> Tensor:
    """Score each row up to its `end`, a window at a time, so that a sentence of any length takes bounded memory."""
    previous, state = F.pad(rows[:, :-1], (1, 0), value=end), None
    is_real = (previous == end).cumsum(1) == 1
    totals = torch.zeros(len(rows), dtype=torch.float64, device=rows.device)
    for inputs, targets, real in zip(*(each.split(_WINDOW, 1) for each in (previous, rows, is_real)), strict=True):
        hidden, state = model.encode(inputs, state)
        totals.index_add_(0, real.nonzero()[:, 0], -model.choice(hidden[real], targets[real]).losses.double())
    return totals
