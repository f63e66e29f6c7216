"""A model with no bottleneck, which restores a sentence by swapping neighbours back and inserting common words."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.formats.language.corpus import Corpus
from samplewise.recipes._shared.sentences.rows import END, PAD, START
from samplewise.recipes.autoencoder.noise import corrupt

NOTHING, RARE = PAD, START
"""What belongs in a gap, if it is not one of the common words."""
_LAYERS, _COMMON_WORDS = 4, 128
_MORE_SWAPS = 3.0
"""Training sees this many times the swaps, since each one teaches something. The logits are corrected for that."""


class Editor(nn.Module):
    """Gated convolutions, through which each place sees four words on either side."""

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        nn.init.normal_(self.words.weight, std=0.1)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(_LAYERS))
        self.layers = nn.ModuleList(nn.Linear(3 * width, 2 * width) for _ in range(_LAYERS))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1 + min(words, _COMMON_WORDS)))

    def forward(self, sentences: Tensor) -> Tensor:
        """Return each sentence's embedding, which is the sum of its words' vectors: [batch, width]."""
        real = (sentences != PAD)[:, :, None]
        total: Tensor = (self.words(sentences) * real).sum(1)
        return total / real.sum(1).to(total.dtype).sqrt()

    def edits(self, sentences: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits that each word changed places with the next, and of what is missing before it."""
        states, real = 3 * self.words(sentences), (sentences != PAD)[:, :, None]
        for norm, layer in zip(self.norms, self.layers, strict=True):
            padded = F.pad(norm(states) * real, (0, 0, 1, 1))
            gates, values = layer(torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], 2)).chunk(2, 2)
            states = states + F.silu(gates) * values
        logits = self.out(states)
        return logits[:, :, 0], logits[:, :, 1:]

    def restore(self, sentences: Tensor, _embeddings: Tensor | None = None) -> list[list[int]]:
        swaps, gaps = self.edits(sentences)
        return filled(swapped_back(sentences, swaps), gaps)


def swapped_back(sentences: Tensor, logits: Tensor) -> Tensor:
    """Of two swaps that would share a word, make the likelier."""
    following = F.pad(sentences[:, 1:], (0, 1), value=PAD)
    logits = logits.masked_fill((following == END) | (following == PAD), -math.inf)
    around = F.pad(logits, (1, 1), value=-math.inf)
    goes_right = ((logits > 0) & (logits > around[:, :-2]) & (logits >= around[:, 2:])).long()
    places = torch.arange(sentences.shape[1], device=sentences.device)
    return sentences.gather(1, places + goes_right - goes_right.roll(1, 1))


def filled(sentences: Tensor, logits: Tensor) -> list[list[int]]:
    """A word is inserted if it is likelier than nothing, since a wrong one in a real gap adds no error."""
    named = logits.index_fill(2, sentences.new_tensor([RARE]), -math.inf)
    inserted = named.argmax(2).masked_fill(sentences == PAD, NOTHING)
    rows = torch.stack([inserted, sentences], 2).flatten(1).tolist()
    return [[word for word in row if word not in (PAD, END)] for row in rows]


@dataclass(frozen=True)
class Edits:
    """Each sentence corrupted, with its swaps and its gaps. A swap may start at any place, as in real text."""

    sentences: Corpus
    omit: float
    swap: float
    for_training: bool = False

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sentence = self.sentences[index].astype(np.int64)
        kept = np.append(corrupt(np.arange(len(sentence) - 1), self.omit, 0), len(sentence) - 1)
        first, swap = np.random.randint(2), self.swap * (_MORE_SWAPS if self.for_training else 1)
        lefts = first + 2 * np.flatnonzero(np.random.random((len(kept) - 1 - first) // 2) < swap)
        words, swaps = sentence[kept], np.zeros_like(kept)
        words[lefts], words[lefts + 1], swaps[lefts] = words[lefts + 1], words[lefts], 1
        missing = np.where(np.diff(kept, prepend=-1) > 1, sentence[kept - 1], NOTHING)
        return words, swaps, np.where(missing < _COMMON_WORDS, missing, RARE)


def objective(model: Editor, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    words, swapped, missing = batch
    (swaps, gaps), real = model.edits(words), words != PAD
    swaps = swaps[real] + math.log(_MORE_SWAPS) * model.training
    losses = F.binary_cross_entropy_with_logits(swaps, swapped[real].to(swaps.dtype), reduction="none")
    return losses + F.cross_entropy(gaps[real], missing[real], reduction="none")
