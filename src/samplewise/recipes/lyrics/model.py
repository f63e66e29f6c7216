"""A network after that of Fell et al. (2018), with every line's window computed in one pass over the matrix."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Segmenter(nn.Module):
    """Returns [songs, lines]: the logit that a stanza ends after each line.

    It takes `similarities` [songs, kinds, lines, lines] and `features` [songs, lines, features], padded with zeros,
    and `counts` [songs], the number of lines in each. A gap between lines sees the `window` rows on either side of it.
    """

    def __init__(self, kinds: int, features: int, *, window: int, filters: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.window = window
        self.convolutions = nn.Sequential(
            nn.Conv2d(kinds + 1, filters, 3), nn.ReLU(), nn.Conv2d(filters, filters, (2 * window - 2, 3)), nn.ReLU()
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
        real = torch.arange(similarities.shape[-1], device=counts.device) < counts[:, None]
        inside = (real[:, :, None] & real[:, None, :])[:, None].to(similarities.dtype)
        rows = (self.window - 1, self.window)
        # Only the input is padded, and with zeros, so the padding of a batch looks like the edge of a song.
        matrix = F.pad(torch.cat([similarities, inside], 1), (2, 2, *rows))
        matrix = matrix.to(memory_format=torch.channels_last)
        found = self.convolutions(matrix)  # [songs, filters, rows, columns]
        # A pattern may lie in any column. On the diagonal, it is one among the window's own lines.
        anywhere, nearby = (found * inside).amax(3), found.diagonal(dim1=2, dim2=3)
        joined = self.from_matrix(torch.cat([anywhere, nearby], 1).transpose(1, 2))
        if self.from_lines is not None:
            joined = joined + self.from_lines(F.pad(features.transpose(1, 2), rows)).transpose(1, 2)
        logits: Tensor = self.head(joined)
        return logits[..., 0]
