"""A stretch of signal with its called bases, and predicted against observed quality."""

from pathlib import Path

import numpy as np

from samplewise.errors import require
from samplewise.formats.nanopore.sequences import spell
from samplewise.formats.outputs import claim
from samplewise.recipes.basecaller.calling import Call
from samplewise.recipes.basecaller.normalisation import by_median
from samplewise.recipes.basecaller.scoring import Identities

_SAMPLES_SHOWN = 400
_FEWEST_BASES = 30
_COLOURS = ("", "tab:green", "tab:blue", "tab:orange", "tab:red")


def plot_calls(path: Path, call: Call, scores: Identities, *, rna: bool) -> None:
    figure = require("matplotlib.figure", extra="nanopore").Figure(figsize=(10, 3.1), layout="constrained")
    trace, calibration = figure.subplots(1, 2, width_ratios=(2.6, 1))

    first = max(0, (len(call.read.signal) - _SAMPLES_SHOWN) // 2)
    shown = by_median(call.read.signal)[first : first + _SAMPLES_SHOWN]
    trace.plot(first + np.arange(len(shown)), shown, color="0.2", linewidth=0.9)
    is_shown = (call.starts >= first) & (call.starts < first + len(shown))
    bases = call.bases[is_shown]
    for start, base, letter in zip(call.starts[is_shown], bases, spell(bases, rna=rna), strict=True):
        trace.axvline(start, color=_COLOURS[base], alpha=0.25, linewidth=0.8)
        trace.text(start, 1.01, letter, color=_COLOURS[base], ha="center", va="bottom", size=7,
                   transform=trace.get_xaxis_transform())  # fmt: skip
    trace.set_xlabel(f"sample of read {call.read.id}", parse_math=False)
    trace.set_ylabel("normalised current")
    trace.margins(x=0.01)

    predicted = np.flatnonzero(scores.bases >= _FEWEST_BASES)
    # Half an error more keeps a quality with none on the chart.
    observed = -10 * np.log10((scores.errors[predicted] + 0.5) / (scores.bases[predicted] + 1))
    calibration.axline((0, 0), slope=1, color="0.7", linewidth=0.8)
    calibration.plot(predicted, observed, "o", markersize=4)
    calibration.set(xlabel="predicted quality", ylabel="observed quality")

    path.parent.mkdir(exist_ok=True)
    figure.savefig(claim(path), dpi=100)
