"""From the posteriors of frames to bases. Class 0 is CTC's blank, and 1 to 4 are the bases.

A decoder returns a path: for each frame the base that begins there, or 0.
"""

from itertools import pairwise

import numpy as np

_SEGMENT = 128
_HIGHEST_QUALITY = 50


def greedy(posteriors: np.ndarray) -> np.ndarray:
    """Take the likeliest class of each frame of [..., frames, 5], and merge repeats.

    >>> greedy(np.eye(5)[[1, 1, 0, 1, 2]]).tolist()
    [1, 0, 0, 1, 2]
    """
    path: np.ndarray = posteriors.argmax(-1).astype(np.uint8)
    path[..., 1:][path[..., 1:] == path[..., :-1]] = 0
    return path


def decode(posteriors: np.ndarray, beam: int) -> np.ndarray:
    """Return a path for the stitched posteriors of a read. A beam of 1 is greedy.

    To bound the search's memory, the read is cut at its surest blanks, which nearly every alignment passes through.
    """
    if beam == 1:
        return greedy(posteriors)
    from samplewise.recipes.basecaller.kernels.ctc import beam_search

    path = np.zeros(len(posteriors), np.uint8)
    for span in _segments(posteriors[:, 0]):
        beam_search(posteriors[span], beam, path[span])
    return path


def qualities(posteriors: np.ndarray, path: np.ndarray) -> np.ndarray:
    """Return a Phred score per base: its highest posterior in the frames up to the next base."""
    starts = np.flatnonzero(path)
    if not len(starts):
        return np.zeros(0, np.uint8)
    return phred(np.maximum.reduceat(posteriors, starts)[np.arange(len(starts)), path[starts]])


def phred(probabilities: np.ndarray) -> np.ndarray:
    error = np.clip(1 - probabilities, 10 ** (-_HIGHEST_QUALITY / 10), 0.75)
    scores: np.ndarray = np.rint(-10 * np.log10(error)).astype(np.uint8)
    return scores


def _segments(blanks: np.ndarray) -> list[slice]:
    cuts = [0]
    while len(blanks) - cuts[-1] > _SEGMENT:
        earliest = cuts[-1] + _SEGMENT // 2
        cuts.append(earliest + int(blanks[earliest : cuts[-1] + _SEGMENT].argmax()))
    return [slice(start, end) for start, end in pairwise([*cuts, len(blanks)]) if start < end]
