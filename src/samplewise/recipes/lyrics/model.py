"""A network after that of Fell et al. (2018), with every line's window computed in one pass over the matrix."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.kernels import is_eager_on_cpu

_PERIODS = range(3, 17)
_EVIDENCE = 16
_CONTRAST = 4.0
"""Brings differences between similarities to about the size of the other inputs."""


class Segmenter(nn.Module):
    """Returns [songs, lines]: the logit that a stanza ends after each line.

    It takes `similarities` [songs, kinds, lines, lines] and `features` [songs, lines, features], padded with zeros,
    and `counts` [songs], the number of lines in each. A gap between lines sees the `window` rows on either side of it.
    """

    def __init__(self, kinds: int, features: int, *, window: int, filters: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.window = window
        self.convolutions = nn.Sequential(
            nn.Conv2d(kinds + 1, filters, 3), nn.ReLU(inplace=True), nn.Conv2d(filters, filters, (2 * window - 2, 3))
        )
        self.from_matrix = nn.Linear(2 * filters, hidden)
        self.from_lines = nn.Conv1d(features, hidden, 2 * window, bias=False) if features else None
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(hidden, 1),
        )

    def forward(self, similarities: Tensor, features: Tensor, counts: Tensor) -> Tensor:
        logits: Tensor = self.head(self.gaps(similarities, features, counts))
        return logits[..., 0]

    def gaps(self, similarities: Tensor, features: Tensor, counts: Tensor) -> Tensor:
        """Return [songs, lines, hidden]: a vector for the gap after each line."""
        real = torch.arange(similarities.shape[-1], device=counts.device) < counts[:, None]
        inside = (real[:, :, None] & real[:, None, :])[:, None].to(similarities.dtype)
        rows = (self.window - 1, self.window)
        # Only the input is padded, and with zeros, so the padding of a batch looks like the edge of a song.
        matrix = F.pad(torch.cat([similarities, inside], 1), (2, 2, *rows))
        matrix = matrix.to(memory_format=torch.channels_last)
        found = self.convolutions(matrix)  # [songs, filters, rows, columns]
        # A pattern may lie in any column. On the diagonal, it is one among the window's own lines.
        found += (~real).to(found.dtype)[:, None, None] * (torch.finfo(found.dtype).min / 2)  # ONNX multiplies it by 0
        # With the channels last, as they are in memory, the diagonal's gradient needs no other layout.
        anywhere, nearby = _row_maxima(found), found.permute(0, 2, 3, 1).diagonal(dim1=1, dim2=2)
        joined: Tensor = self.from_matrix(torch.cat([anywhere, nearby], 1).relu().transpose(1, 2))
        if self.from_lines is not None:
            joined = joined + self.from_lines(F.pad(features.transpose(1, 2), rows)).transpose(1, 2)
        return joined


def _row_maxima(values: Tensor) -> Tensor:
    """Pooling remembers where each maximum was, which `amax` looks for again. An export needs a fixed kernel."""
    return F.max_pool2d(values, (1, values.shape[3])).squeeze(3) if is_eager_on_cpu(values) else values.amax(3)


class PeriodicSegmenter(Segmenter):
    """Also reads the song as a whole, in which stanzas of one shape recur.

    For each period, a gap sees the mean of all gaps that lie whole periods away, and how alike such lines are.
    The periods compete for the song by a softmax.
    """

    def __init__(self, kinds: int, features: int, *, window: int, filters: int, hidden: int, dropout: float) -> None:
        super().__init__(kinds, features, window=window, filters=filters, hidden=hidden, dropout=dropout)
        self.evidence = nn.Linear(hidden, _EVIDENCE)
        self.periods = nn.Parameter(torch.zeros(len(_PERIODS), 1, filters))
        self.per_period = nn.Linear(_EVIDENCE + 2 * kinds + 4, filters)
        self.mixed = nn.Sequential(nn.ReLU(), nn.Linear(filters, filters), nn.ReLU())
        self.fit = nn.Sequential(nn.Linear(2 * filters, filters), nn.ReLU(), nn.Linear(filters, 1))
        self.from_periods = nn.Linear(filters, hidden)

    def gaps(self, similarities: Tensor, features: Tensor, counts: Tensor) -> Tensor:
        local = super().gaps(similarities, features, counts).to(similarities.dtype)  # sums of masks must be exact
        lines = torch.arange(local.shape[1], device=counts.device)
        periods = torch.arange(_PERIODS.start, _PERIODS.stop, device=counts.device)[:, None]
        distances, counts = (lines[:, None] - lines).abs(), counts[:, None, None]
        in_step = (distances % periods[:, :, None] == 0).to(local.dtype)  # [periods, lines, lines]
        apart = in_step * (distances > 0)
        is_line, is_gap = (lines < counts).to(local.dtype), (lines < counts - 1).to(local.dtype)  # [songs, 1, lines]

        # From here on, tensors are [songs, periods, lines, ...].
        evidence = self.evidence(local.relu()) * is_gap.transpose(1, 2)
        pooled = (in_step @ evidence[:, None]) / (in_step @ is_gap[..., None]).clamp(min=1)
        partners = (apart @ is_line[..., None]) * is_line[..., None]
        likeness = torch.einsum("pij,skij->spik", apart, similarities)
        overall = likeness.sum(2, keepdim=True) / partners.sum(2, keepdim=True).clamp(min=1)
        usual = (similarities * (distances > 0)).sum((2, 3))[:, None, None] / (counts * (counts - 1)).clamp(min=1)[
            ..., None
        ]
        ends_here = ((lines + 1) % periods == 0).to(local.dtype) * is_gap
        flags = [ends_here, (counts - 1 - lines) % periods == 0, counts % periods == 0, counts >= 2 * periods]
        inputs = [
            pooled,
            _CONTRAST * (likeness / partners.clamp(min=1) - usual),
            _CONTRAST * (overall - usual).expand_as(likeness),
            torch.stack([flag.to(local.dtype).expand_as(ends_here) for flag in flags], 3),
        ]
        seen = self.mixed(self.per_period(torch.cat(inputs, 3)) + self.periods)

        means = [
            (seen * mask[..., None]).sum(2) / mask.sum(2, keepdim=True).clamp(min=1) for mask in (is_gap, ends_here)
        ]
        shares = self.fit(torch.cat(means, 2)).softmax(1)
        joined: Tensor = local + self.from_periods((shares[..., None] * seen).sum(1))
        return joined
