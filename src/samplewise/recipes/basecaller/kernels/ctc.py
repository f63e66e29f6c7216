"""CTC's loss, and its prefix beam search. Class 0 is the blank, and 1 to 4 are the bases."""

import math

import numpy as np

from samplewise.recipes.basecaller.kernels.compiling import kernel
from samplewise.recipes.basecaller.kernels.scaling import LEAST_OVERLAP, overlap, rescale

_HASH = np.uint64(0x9E3779B97F4A7C15)


@kernel
def losses(
    log_posteriors: np.ndarray,
    frames: np.ndarray,
    bases: np.ndarray,
    lengths: np.ndarray,
    gradient: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill in each row's loss and its gradient. The loss is NaN where float64 is too narrow, or no path fits."""
    gradient[:] = 0
    for row in range(len(log_posteriors)):
        symbols = np.zeros(2 * lengths[row] + 1, np.int64)
        symbols[1::2] = bases[row, : lengths[row]]
        out[row] = _loss(np.exp(log_posteriors[row, : frames[row]].astype(np.float64)), symbols, gradient[row])


@kernel
def _loss(posteriors: np.ndarray, symbols: np.ndarray, gradient: np.ndarray) -> float:
    """`symbols` are the bases, with a blank before, between and after them."""
    frames, places = len(posteriors), len(symbols)
    # Two spare places keep the inner loops free of branches.
    may_skip, emitted = np.zeros(places + 2), np.zeros(places + 2)
    for place in range(2, places):
        may_skip[place] = symbols[place] != symbols[place - 2]
    after = np.empty((frames, places))
    after[frames - 1 :] = 0
    after[frames - 1 :, -2:] = 1
    for frame in range(frames - 1, 0, -1):
        for place in range(places):
            emitted[place] = after[frame, place] * posteriors[frame, np.uint64(symbols[place])]
        for place in range(places):
            after[frame - 1, place] = emitted[place] + emitted[place + 1] + may_skip[place + 2] * emitted[place + 2]
        rescale(after[frame - 1])

    before, reached, loss = np.zeros(places + 2), np.empty(places), 0.0
    before[2] = 1
    for frame in range(frames):
        for place in range(places):
            mass = before[place + 2] + before[place + 1] + may_skip[place] * before[place]
            reached[place] = mass * posteriors[frame, np.uint64(symbols[place])]
        total = overlap(reached, after[frame])
        if not total > LEAST_OVERLAP:
            return math.nan
        for symbol in range(posteriors.shape[1]):
            mass = 0.0
            for place in range(places):
                mass += reached[place] * after[frame, place] * (symbols[place] == symbol)
            gradient[frame, symbol] = -mass / total
        loss -= math.log(rescale(reached))
        for place in range(places):
            before[place + 2] = reached[place]
    return loss - math.log(before[places] + before[places + 1])


@kernel
def beam_search(posteriors: np.ndarray, width: int, path: np.ndarray) -> None:
    """Fill in the path of the likeliest sequence, summed over alignments.

    A prefix is known by a hash. Its probability is split by whether its last frame was a blank. Each has five
    candidates: itself, and itself with one more base.
    """
    frames, size = len(posteriors), 1
    in_blank, in_base, blanks = np.ones(width), np.zeros(width), np.empty(width)
    prefixes, parents, lasts = (
        np.ones((2, width), np.uint64),
        np.zeros((2, width), np.uint64),
        np.zeros((2, width), np.uint8),
    )
    candidates, totals = np.empty((width, 5)), np.empty(width + 1)
    elders, kept = np.empty(width, np.int64), np.empty(width + 1, np.int64)
    sources, emitted = np.empty((frames, width), np.int16), np.empty((frames, width), np.uint8)
    for frame in range(frames):
        now, then = frame % 2, 1 - frame % 2
        for beam in range(size):
            total, last = in_blank[beam] + in_base[beam], lasts[now, beam]
            blanks[beam] = total * posteriors[frame, 0]
            candidates[beam, 0] = in_base[beam] * posteriors[frame, last]
            for base in range(1, 5):
                candidates[beam, base] = (in_blank[beam] if base == last else total) * posteriors[frame, base]

        # A prefix that grows into another of the beam joins it. The likelier of the two says when the base began.
        for beam in range(size):
            elders[beam] = -1
            for elder in range(size):
                if parents[now, beam] == prefixes[now, elder]:
                    joining = candidates[elder, lasts[now, beam]]
                    if joining > blanks[beam] + candidates[beam, 0]:
                        elders[beam] = elder
                    candidates[beam, 0] += joining
                    candidates[elder, lasts[now, beam]] = 0

        count = 0
        for beam in range(size):
            for base in range(5):
                total, rank = candidates[beam, base] + (0.0 if base else blanks[beam]), count
                while rank and total > totals[rank - 1]:
                    totals[rank], kept[rank] = totals[rank - 1], kept[rank - 1]
                    rank -= 1
                totals[rank], kept[rank] = total, 5 * beam + base
                if count < width and (total > 0 or not count):
                    count += 1

        size = count
        for rank in range(size):
            beam, base = divmod(kept[rank], 5)
            in_blank[rank], in_base[rank] = (
                (0.0 if base else blanks[beam]) / totals[0],
                candidates[beam, base] / totals[0],
            )
            prefixes[then, rank] = _extend(prefixes[now, beam], base) if base else prefixes[now, beam]
            parents[then, rank] = prefixes[now, beam] if base else parents[now, beam]
            lasts[then, rank] = base if base else lasts[now, beam]
            has_joined = not base and elders[beam] >= 0
            sources[frame, rank] = elders[beam] if has_joined else beam
            emitted[frame, rank] = lasts[now, beam] if has_joined else base

    beam = 0
    for frame in range(frames - 1, -1, -1):
        path[frame], beam = emitted[frame, beam], sources[frame, beam]


@kernel
def _extend(prefix: np.uint64, base: int) -> np.uint64:
    mixed = (prefix + np.uint64(base)) * _HASH
    return mixed ^ (mixed >> np.uint64(29))
