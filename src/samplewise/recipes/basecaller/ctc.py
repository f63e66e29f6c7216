"""The CTC head's loss."""

from torch import Tensor

from samplewise.recipes._shared.ctc import ctc_loss
from samplewise.recipes.basecaller import compiled


def loss(log_posteriors: Tensor, frames: Tensor, bases: Tensor, lengths: Tensor) -> Tensor:
    """Return for each row -log P(bases), summed over their alignments to its frames."""
    losses = compiled.losses("ctc", log_posteriors, frames, bases, lengths)
    return ctc_loss(log_posteriors, bases, frames, lengths, reduction="none") if losses is None else losses
