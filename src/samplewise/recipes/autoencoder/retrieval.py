"""Finding the nearest sentences, by their embeddings or by their words alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samplewise.formats.language.corpus import Corpus
from samplewise.recipes._shared.kernels import row_argmax
from samplewise.recipes._shared.sentences.rows import END, PAD

_SCORES_AT_ONCE = 1 << 22


def nearest(queries: Tensor, candidates: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
    """Return the cosines and indices of each query's nearest candidates: [queries, count]."""
    queries, candidates = F.normalize(queries.float()), F.normalize(candidates.float())
    step, count = max(1, _SCORES_AT_ONCE // len(candidates)), min(count, len(candidates))
    cosines, indices = zip(*((part @ candidates.T).topk(count) for part in queries.split(step)), strict=True)
    return torch.cat(cosines), torch.cat(indices)


def nearest_by_words(queries: Sequence[Sequence[int]], candidates: Corpus, words: int) -> Tensor:
    """Return the index of each query's nearest candidate, by the cosine of their word counts."""
    tokens, starts = torch.from_numpy(candidates.tokens.astype(np.int64)), torch.from_numpy(candidates.offsets[:-1])
    lines = np.repeat(np.arange(len(candidates)), candidates.lengths)
    pairs, counts = np.unique((lines * words + candidates.tokens)[candidates.tokens != END], return_counts=True)
    norms = torch.from_numpy(np.bincount(pairs // words, counts**2, len(candidates))).sqrt().float()
    step, found = max(1, _SCORES_AT_ONCE // max(words, len(candidates))), []
    for start in range(0, len(queries), step):
        some = queries[start : start + step]
        bags = torch.zeros(words, len(some))
        np.add.at(bags.numpy(), (np.concatenate(some), np.repeat(np.arange(len(some)), [*map(len, some)])), 1)
        bags[PAD] = bags[END] = 0
        products = F.embedding_bag(tokens, bags, starts, mode="sum")  # [candidates, queries]
        found.append(row_argmax((products / norms[:, None]).T))
    return torch.cat(found)


def share_found(indices: Tensor, sentences: Corpus) -> float:
    """Return how often query i found sentence i, or another copy of it."""
    return float(np.mean([np.array_equal(sentences[i], sentences[found]) for i, found in enumerate(indices.tolist())]))
