"""A stack of recurrent layers that predicts the next token."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.recurrence import GRU, LSTM
from samplewise.recipes._shared.softmax import Choice, output_choice
from samplewise.recipes._shared.text.settings import TextSettings


class LanguageModel(nn.Module):
    """Takes tokens [batch, time] and a state, and returns the next tokens' logits and the state after them.

    The state is one tensor, [batch, layers, 2, width] for an LSTM and [batch, layers, 1, width] for a GRU.
    With `sparse`, the tables' gradients hold only the rows that were looked up.
    """

    def __init__(self, settings: TextSettings, tokens: int, *, sparse: bool = False) -> None:
        super().__init__()
        width, size = settings.width, settings.embedding or settings.width
        cell = LSTM if settings.model == "lstm" else GRU
        self.dropout = nn.Dropout(settings.dropout)
        self.is_variational = settings.variational_dropout
        self.state_shape = (settings.layers, 2 if cell is LSTM else 1, width)
        self.embedding = nn.Embedding(tokens, size, sparse=sparse)
        self.layers = nn.ModuleList(cell(width if depth else size, width) for depth in range(settings.layers))
        self.projection = nn.Linear(width, size) if settings.tied and size != width else nn.Identity()
        self.untied = None if settings.tied else nn.Embedding(tokens, width, sparse=sparse)
        self.bias = nn.Embedding(tokens, 1, sparse=sparse)
        nn.init.normal_(self.output.weight, std=self.output.embedding_dim**-0.5)
        nn.init.zeros_(self.bias.weight)

    @property
    def output(self) -> nn.Embedding:
        return self.embedding if self.untied is None else self.untied

    def tables(self) -> list[Tensor]:
        """Return the parameters that have a row per token."""
        return [module.weight for module in self.children() if isinstance(module, nn.Embedding)]

    def first_state(self, batch: int) -> Tensor:
        return self.bias.weight.new_zeros(batch, *self.state_shape)

    def encode(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return a vector for each position, to be compared with the output table, and the new state."""
        state = self.first_state(len(tokens)) if state is None else state
        before = state.to(self.bias.weight.dtype).permute(1, 2, 0, 3).contiguous()  # [layers, parts, batch, width]
        hidden, after = self._drop(self.embedding(tokens)), []
        for depth, layer in enumerate(self.layers):
            if isinstance(layer, LSTM):
                hidden, parts = layer(hidden, (before[depth, :1], before[depth, 1:]))
                after.append(torch.cat(parts))
            else:
                hidden, last = layer(hidden, before[depth])
                after.append(last)
            hidden = self._drop(hidden)
        return self.projection(hidden), torch.stack(after).permute(2, 0, 1, 3)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.output.weight, self.bias.weight[:, 0])

    def choice(self, hidden: Tensor, targets: Tensor) -> Choice:
        """Score `targets` [tokens] by the full softmax, given `hidden` [tokens, size]."""
        return output_choice(hidden, self.output.weight, self.bias.weight[:, 0], targets)

    def forward(self, tokens: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden, state = self.encode(tokens, state)
        return self.logits(hidden), state

    def _drop(self, hidden: Tensor) -> Tensor:
        """The variational kind drops the same units at every position (Gal and Ghahramani, 2016)."""
        if not (self.training and self.dropout.p):
            return hidden
        mask: Tensor = self.dropout(torch.ones_like(hidden[:, :1] if self.is_variational else hidden))
        return hidden * mask
