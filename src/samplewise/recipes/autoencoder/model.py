"""A GRU that reads a sentence into one vector, and a GRU that writes it out again."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.kernels import is_eager_on_cpu, mostly_unfinished, row_max, with_round_rows
from samplewise.recipes._shared.recurrence import GRU
from samplewise.recipes._shared.sentences.rows import END, PAD, START
from samplewise.recipes._shared.softmax import output_choice

BAND_EDGES = (500, 2500, 12_500)
"""The ranks at which the softmax's bands of rarer words begin."""


class BandedSoftmax(nn.Module):
    """An exact softmax in two levels: first a common word or a band of rarer ones, then a word of that band.

    Most targets are common words, so most rows of the table take no part in their loss. It is the adaptive softmax
    of Grave et al. (2017); PyTorch's own cannot share its weights with the embedding.
    """

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.edges = [0, *(edge for edge in BAND_EDGES if edge < words), words]
        self.sizes = [stop - start for start, stop in pairwise(self.edges)]
        self.bands = nn.Parameter(torch.zeros(len(BAND_EDGES), width))

    def losses(self, states: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        """Return -log p(target) for each of the states."""
        common, *rare = table.split(self.sizes)
        choices, within = targets, states.new_zeros(len(targets), dtype=table.dtype)
        for band, (words, start) in enumerate(zip(rare, self.edges[1:], strict=False)):
            rows = ((targets >= start) & (targets < start + len(words))).nonzero()[:, 0]
            choices = choices.index_fill(0, rows, len(common) + band)
            losses = output_choice(states.index_select(0, rows), words, None, targets[rows] - start).losses
            within = within.index_add(0, rows, losses.to(within.dtype))
        return output_choice(states, self.first_level(common), None, choices).losses + within

    def likeliest(self, states: Tensor, table: Tensor) -> Tensor:
        """Return each state's likeliest word. A band is opened only where, as a whole, it beats the best so far."""
        common, *rare = table.split(self.sizes)
        first = _logits(states, self.first_level(common))
        first[:, PAD] = first[:, START] = -math.inf
        scores, best = row_max(first[:, : len(common)])
        for band, (words, start) in enumerate(zip(rare, self.edges[1:], strict=False)):
            rows = (first[:, len(common) + band] > scores).nonzero()[:, 0]
            if len(rows):
                within, places = row_max(_logits(states[rows], words).log_softmax(1))
                rivals = first[rows, len(common) + band] + within
                best[rows] = torch.where(rivals > scores[rows], start + places, best[rows])
                scores[rows] = scores[rows].maximum(rivals)
        return best

    def first_level(self, common: Tensor) -> Tensor:
        return torch.cat([common, self.bands[: len(self.sizes) - 1]])


def _logits(states: Tensor, table: Tensor) -> Tensor:
    return F.linear(with_round_rows(states), table)[: len(states)].to(table.dtype)


class Autoencoder(nn.Module):
    """One table of word vectors serves the encoder, the decoder and the softmax."""

    def __init__(self, words: int, width: int, hidden: int) -> None:
        super().__init__()
        self.width = width
        self.words = nn.Embedding(words, width)
        nn.init.normal_(self.words.weight, std=1 / math.sqrt(width))
        self.encoder = GRU(width, hidden)
        self.summary = nn.Linear(hidden, width, bias=False)
        self.start = nn.Linear(width, hidden)
        self.hint = nn.Linear(width, width, bias=False)
        self.decoder = GRU(width, hidden)
        self.out = nn.Linear(hidden, width)
        self.softmax = BandedSoftmax(words, width)

    def forward(self, sentences: Tensor) -> Tensor:
        """Return each sentence's embedding: [batch, width].

        It sums over all positions, since a GRU's last state holds little more than the last few words.
        """
        vectors, real = self.look_up(sentences), (sentences != PAD)[:, :, None]
        states, _ = self.encoder(vectors)
        total: Tensor = self.summary((states * real).sum(1)) + (vectors * real).sum(1)
        return total / real.sum(1).to(total.dtype).sqrt()

    def decode(self, embeddings: Tensor, previous: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the softmax's input after each word of `previous`, and the state from which to go on."""
        state = self.start(embeddings).tanh()[None] if state is None else state
        states, after = self.decoder(self.look_up(previous) + self.hint(embeddings)[:, None], state)
        return self.out(states) + embeddings[:, None], after

    def restore(self, sentences: Tensor, embeddings: Tensor | None = None) -> list[list[int]]:
        """Return the likeliest word at each step, up to the end of the sentence, or a bound that stops a loop."""
        embeddings, state = self(sentences) if embeddings is None else embeddings, None
        limits = 2 * (sentences != PAD).sum(1) + 10
        rows, words = torch.arange(len(sentences), device=sentences.device), torch.full_like(limits, START)
        written = sentences.new_full((len(sentences), int(limits.max())), END)
        goes_on = torch.ones_like(limits, dtype=torch.bool)
        for time, column in enumerate(written.unbind(1), 1):
            states, state = self.decode(embeddings, words[:, None], state)
            words = self.softmax.likeliest(states[:, 0], self.words.weight).masked_fill(~goes_on, END)
            column[rows] = words
            goes_on = (words != END) & (time < limits[rows])
            if not goes_on.any():
                break
            kept = mostly_unfinished(goes_on)
            rows, words, goes_on, embeddings, state = (
                rows[kept],
                words[kept],
                goes_on[kept],
                embeddings[kept],
                state[:, kept],
            )
        return [[word for word in row if word != END] for row in written.tolist()]

    def look_up(self, words: Tensor) -> Tensor:
        """The softmax gives the table a dense gradient, to which a sparse one is added for less than another."""
        return F.embedding(words, self.words.weight, sparse=is_eager_on_cpu(words)) * math.sqrt(self.width)


class FinalStateAutoencoder(Autoencoder):
    """The classic form: the encoder's last state is the embedding, and the decoder sees it only as its first state."""

    def __init__(self, words: int, width: int, hidden: int) -> None:
        super().__init__(words, width, hidden)
        del self.summary, self.start, self.hint

    def forward(self, sentences: Tensor) -> Tensor:
        """Return each sentence's embedding: [batch, hidden]."""
        states: Tensor = self.encoder(self.look_up(sentences))[0]
        real = (sentences != PAD).long()
        is_last = real * (real.cumsum(1) == real.sum(1, keepdim=True))
        return (states * is_last[:, :, None]).sum(1)

    def decode(self, embeddings: Tensor, previous: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        states, after = self.decoder(self.look_up(previous), embeddings[None] if state is None else state)
        return self.out(states), after
