"""A softmax over the target and a few drawn words, whose cost does not depend on the vocabulary."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.recipes._shared.kernels import round_rows
from samplewise.recipes._shared.softmax import EXCLUDED, choice_among
from samplewise.recipes._shared.text.model import LanguageModel

FLATTENING = 0.75
"""Words are drawn by this power of their frequency, so that rare ones are pushed down often enough too."""


class SampledSoftmax:
    """The candidates are the distinct words among `draws` draws (Jean et al., 2015).

    A word that is drawn with probability q is among them 1 - (1 - q) ** draws times on average. The log of that
    expected count is taken off its logit, the target's too, so that the model learns the full softmax's logits.
    """

    def __init__(self, frequencies: np.ndarray, draws: int, seed: int) -> None:
        chances = frequencies**FLATTENING / np.sum(frequencies**FLATTENING)
        self.draws, self.seed = draws, seed
        self.edges = chances.cumsum()[:-1]
        self.log_expected_count = torch.from_numpy(np.log(-np.expm1(draws * np.log1p(-chances))))

    def candidates(self, step: int) -> Tensor:
        """Draw from the step alone, so that every micro-batch and worker has the same candidates."""
        uniform = np.random.default_rng([self.seed, step]).random(self.draws)
        return torch.from_numpy(np.unique(self.edges.searchsorted(uniform)))

    def losses(self, model: LanguageModel, hidden: Tensor, targets: Tensor, step: int) -> Tensor:
        """Return the loss of each of `targets` [tokens], given `hidden` [tokens, size]."""
        self.log_expected_count = self.log_expected_count.to(model.bias.weight)
        candidates = self.candidates(step).to(targets.device)
        words, sizes = torch.cat([targets, candidates]), [len(targets), len(candidates)]
        target_vectors, vectors = model.output(words).split(sizes)
        target_biases, biases = (model.bias(words)[:, 0] - self.log_expected_count[words]).split(sizes)

        spare = round_rows(len(candidates) + 1) - len(candidates)
        logits = F.linear(hidden, F.pad(vectors, (0, 0, 0, spare)), F.pad(biases, (0, spare), value=EXCLUDED))
        # A target that was drawn by accident must not compete with itself. The others take a spare column.
        places = torch.searchsorted(candidates, targets)
        places = places.where(F.pad(candidates, (0, 1), value=-1)[places] == targets, len(candidates))
        return choice_among(logits, places)._replace(own=(hidden * target_vectors).sum(1) + target_biases).losses
