from pathlib import Path

import numpy as np
import pytest

from samplewise.formats.nanopore.chiron import LabelledRead
from samplewise.formats.nanopore.sequences import kmer_numbers
from samplewise.recipes.basecaller.borrowing import CLOSEST, LOOSE, Borrowed
from samplewise.recipes.basecaller.surroundings import AHEAD, BEHIND, Surroundings, places_of

K = 3
LEVELS = np.random.default_rng(0).normal(size=4**K)


def random_bases(count, seed):
    return np.random.default_rng(seed).integers(1, 5, count).astype(np.uint8)


def shifts_of(bases):
    """An A five bases back, far outside the k-mer, raises the level."""
    return 0.2 * (np.roll(bases, 5) == 1)


def read_of(bases, noise=0.0):
    """A G ten bases ahead slows the strand."""
    dwells = np.where(np.roll(bases, -10) == 3, 12, 8)
    levels = np.pad(LEVELS[kmer_numbers(bases, K)], 1) + shifts_of(bases)
    signal = np.random.default_rng(1).normal(np.repeat(levels, dwells), noise)
    return LabelledRead(Path("read"), signal, bases, np.cumsum([0, *dwells]))


@pytest.mark.parametrize("count", [1, 5, 100])
def test_a_place_spells_its_surroundings(count):
    bases = random_bases(count, count)
    for place, number in enumerate(places_of(bases)):
        around = [bases[(place + offset) % count] - 1 for offset in range(-BEHIND, AHEAD + 1)]
        assert number == int("".join(map(str, around)), 4)


@pytest.mark.parametrize("count", [30_000, 300_000])
def test_effects_carry_over_to_other_sequences(count):
    seen, unseen = random_bases(count, 0), random_bases(1000, 1)
    noisy = np.random.default_rng(2).normal(shifts_of(seen), 0.05)
    surroundings = Surroundings(places_of(seen), noisy, np.diff(read_of(seen).edges))
    higher, slower = surroundings.effects(places_of(unseen)).T
    for fitted, true in (higher, shifts_of(unseen)), (slower, np.log(np.diff(read_of(unseen).edges))):
        slope, _ = np.polyfit(true, fitted, 1)
        assert 0.75 < slope < 1.02 and np.corrcoef(true, fitted)[0, 1] > 0.98  # the ridge shrinks them
    np.testing.assert_allclose(surroundings.own[-50:], surroundings.effects(places_of(seen)[-50:]), atol=1e-6)


def test_simulated_signal_shows_what_distant_bases_do():
    np.random.seed(0)
    borrowed, bases = Borrowed(LEVELS, K, [read_of(random_bases(30_000, 0))], Path(), LOOSE), random_bases(2000, 1)
    signal, dwells = borrowed(bases)
    true = read_of(bases)
    own = slice(1, 1 + len(dwells))
    errors = signal[np.cumsum(dwells) - 1] - true.signal[true.edges[own]]
    assert errors.std() < shifts_of(bases).std() / 3  # with the table alone, it would be 1.4 times that
    assert len(signal) == dwells.sum() and np.corrcoef(dwells, np.diff(true.edges)[own])[0, 1] > 0.8


def test_noise_does_not_give_the_bases_away():
    np.random.seed(0)
    read, piece = read_of(random_bases(6000, 0), noise=0.1), random_bases(6, 1)

    def kinds(way):
        borrowed = Borrowed(LEVELS, K, [read], Path(), way)
        return len({borrowed(piece)[0][0] for _ in range(300)})

    assert kinds(LOOSE) > 75 > 15 > kinds(CLOSEST)


def test_a_read_with_fewer_places_than_are_wanted_still_lends():
    signal, dwells = Borrowed(LEVELS, K, [read_of(random_bases(12, 0))], Path(), LOOSE)(random_bases(50, 1))
    assert len(dwells) == 48 and len(signal) == dwells.sum() and np.isfinite(signal).all()
