"""Choosing each answer's next token, whichever way its logits were computed."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from samplewise.integrations.huggingface.heads import wide


@dataclass
class Drawing:
    """The answers so far. Each token is the one at which the cumulative probability passes a fixed uniform number."""

    uniforms: np.ndarray
    temperature: float
    top_k: int | None
    rooms: np.ndarray
    stop: list[int]

    def __post_init__(self) -> None:
        self.answers: list[list[int]] = [[] for _ in self.rooms]

    def in_groups(self, count: int) -> list[list[list[int]]]:
        return [self.answers[start : start + count] for start in range(0, len(self.answers), count)]

    def draw(self, logits: Tensor, rows: np.ndarray, step: int) -> tuple[Tensor, np.ndarray]:
        """Extend these answers. Return their tokens, and which of them go on."""
        if not self.temperature:
            tokens = logits.argmax(-1)
        else:
            if self.top_k and self.top_k < logits.shape[1]:
                logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
            cumulative = (wide(logits) / self.temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
            marks = torch.tensor(self.uniforms[rows, step, None], device=logits.device) * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, marks, right=True)[:, 0].clamp(max=logits.shape[1] - 1)
        drawn = tokens.tolist()
        for row, token in zip(rows, drawn, strict=True):
            self.answers[row].append(token)
        return tokens, ~np.isin(drawn, self.stop) & (self.rooms[rows] > step + 1)
