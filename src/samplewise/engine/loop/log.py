"""What a run tells its user: `trainer.log`."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from samplewise.engine.persistence.state import RunState
from samplewise.errors import UserError
from samplewise.runs.folder import RunFolder
from samplewise.runs.logs import Logs
from samplewise.runs.progress import ProgressBar
from samplewise.tensors import whole


class Log:
    """Writes at the current step. Any worker may call it; only the leader's calls have an effect."""

    def __init__(self, state: RunState, folder: RunFolder | None, *, leads: bool) -> None:
        self.bar = ProgressBar(enabled=leads)
        self.listener: Callable[[str, Mapping[str, float]], None] | None = None
        self._state = state
        self._folder = folder if leads else None

    def scalars(
        self, metrics: Mapping[str, float], *, split: str = "train", timing: Mapping[str, float] | None = None
    ) -> None:
        """Add a line to `metrics.jsonl`, and points to TensorBoard. `timing` is for what a rerun would change."""
        values = {name: float(value) for name, value in metrics.items()}
        if (logs := self._logs()) is not None:
            logs.scalars(self._state.clock, split, values, timing or {})
        if self.listener is not None:
            self.listener(split, values)

    def print(self, line: str) -> None:
        """Print to standard error, above the progress bar."""
        self.bar.print(line)

    def text(self, name: str, text: str) -> None:
        """Print `text`, and keep it for TensorBoard and the report."""
        self.print(text)
        if (logs := self._logs()) is not None:
            logs.text(self._state.clock, name, text)

    def image(self, name: str, pixels: Tensor | np.ndarray) -> None:
        """Log an image of shape [height, width] or [1 or 3, height, width]: uint8, or floats from 0 to 1."""
        image = torch.as_tensor(pixels).detach().cpu()
        if image.ndim != 2 and not (image.ndim == 3 and len(image) in (1, 3)):
            raise UserError(f"the image {name!r} has shape {list(image.shape)}; give [1 or 3, height, width]")
        if (logs := self._logs()) is not None:
            if image.dtype is not torch.uint8:
                image = (image.float().clamp(0, 1) * 255).round().to(torch.uint8)
            logs.image(self._state.clock, name, image.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())

    def histogram(self, name: str, values: Tensor) -> None:
        """Log the distribution of `values`. If they are sharded, all workers call this."""
        values = whole(values)
        if (logs := self._logs()) is not None:
            dense = values.coalesce().values() if values.is_sparse else values
            logs.histogram(self._state.clock, name, dense.detach().flatten().float().cpu().numpy())

    def _logs(self) -> Logs | None:
        return None if self._folder is None else self._folder.hold()
