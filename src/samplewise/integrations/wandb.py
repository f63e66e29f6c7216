"""Logging a run to Weights & Biases."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

from samplewise.errors import UserError, require, suggest
from samplewise.integrations.tracking import Ending, Line, Tracker

_STEPS, _LINE = "clock/steps", "clock/line"


class WandB(Tracker):
    """Sends each line of the log to one W&B run, which a resumed run continues.

    `options` go to `wandb.init`: `name`, `config`, `entity`, `mode` and so on. The end of training waits up to
    `patience` seconds for the server.
    """

    service, id_file = "W&B", "wandb.id"

    def __init__(self, project: str | None = None, *, patience: float = 30.0, **options: Any) -> None:
        super().__init__(patience)
        self._wandb = require("wandb", extra="wandb")
        known = inspect.signature(self._wandb.init).parameters
        if unknown := [name for name in options if name not in known]:
            raise UserError(f"wandb.init takes no {unknown[0]}=; {suggest(unknown[0], known)}")
        self._options = {"project": project, **options}
        self.run: Any = None
        """W&B's own run object, from when the server has answered until the end of training."""

    def open(self, key: str, name: str, earlier: Sequence[Line]) -> None:
        if self.run is None:
            ours = {"id": key, "resume": "allow", "reinit": "create_new", "name": os.environ.get("WANDB_NAME", name)}
            self.run = self._wandb.init(**ours | self._options)
        # W&B's own step may never go back, and that of a resumed run does.
        self.run.define_metric("*", step_metric=_STEPS)
        present = self.run.summary.get(_LINE, 0)
        self.write([line for line in earlier if line.number > present])

    def write(self, lines: Sequence[Line]) -> None:
        for line in lines:
            clock = {f"clock/{unit}": count for unit, count in line.clock.items()}
            self.run.log({**line.metrics, **clock, _LINE: line.number})

    def close(self, ending: Ending) -> None:
        self.run.finish(exit_code=0 if ending == "finished" else 1)
        self.run = None
