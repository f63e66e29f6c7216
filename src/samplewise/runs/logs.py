"""`metrics.jsonl` and the TensorBoard events, which a resumed run cuts back to its checkpoint."""

import json
import math
import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from samplewise.clock import Clock
from samplewise.errors import require
from samplewise.runs import files

_METRICS = "metrics.jsonl"


def as_json(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN and no infinity, so they become null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


class Logs:
    """Appends to the logs of `folder`, after dropping all that was written beyond `lengths`."""

    def __init__(self, folder: Path, lengths: Mapping[str, int]) -> None:
        self._folder = folder
        self._events: Path | None = None
        with files.writing(folder):
            for path in self.paths():
                length = lengths.get(path.name, 0)
                if not length:
                    path.unlink()
                elif path.stat().st_size > length:
                    os.truncate(path, length)
                elif path.name == _METRICS and path.stat().st_size < length:  # its last line may be torn
                    os.truncate(path, path.read_bytes().rfind(b"\n") + 1)

    def paths(self) -> list[Path]:
        return [
            *self._folder.glob(_METRICS),
            *self._folder.glob("tensorboard/events.out.tfevents.*.samplewise*"),
        ]

    def lengths(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self.paths()}

    def scalars(self, clock: Clock, split: str, metrics: Mapping[str, float], timing: Mapping[str, float]) -> None:
        line = {"clock": clock._asdict(), "split": split, "metrics": as_json(metrics)}
        text = json.dumps(line | {"timing": as_json(timing)} if timing else line)
        _append(self._folder / _METRICS, text.encode() + b"\n")
        values = [{"tag": f"{split}/{name}", "simple_value": value} for name, value in metrics.items()]
        values += [{"tag": f"timing/{name}", "simple_value": value} for name, value in timing.items()]
        self._event(step=clock.steps, summary={"value": values})

    def histogram(self, clock: Clock, name: str, values: np.ndarray) -> None:
        from tensorboardX.summary import make_histogram

        finite = values[np.isfinite(values)].astype(np.float64)
        if finite.size:
            self._event(step=clock.steps, summary={"value": [{"tag": name, "histo": make_histogram(finite, 64)}]})

    def image(self, clock: Clock, name: str, pixels: np.ndarray) -> None:
        """Log uint8 pixels of shape [height, width, 3], and keep the latest of each name in `pictures`."""
        from tensorboardX.summary import make_image

        picture = require("PIL.Image", extra="image").fromarray(pixels)
        notes = require("PIL.PngImagePlugin", extra="image").PngInfo()
        notes.add_text("step", str(clock.steps))  # for the report
        image = make_image(pixels)
        self._event(step=clock.steps, summary={"value": [{"tag": name, "image": image}]})
        files.replace(self._latest(name, ".png"), lambda partial: picture.save(partial, "PNG", pnginfo=notes))

    def text(self, clock: Clock, name: str, text: str) -> None:
        from tensorboardX.summary import text as text_summary

        # TensorBoard renders Markdown; indented, the text stays as it is.
        self._event(step=clock.steps, summary=text_summary(name, "    " + text.replace("\n", "\n    ")))
        content = f"step {clock.steps}\n{text}\n".encode(errors="replace")
        files.replace(self._latest(name, ".txt"), lambda partial: partial.write_bytes(content))

    def _latest(self, name: str, suffix: str) -> Path:
        path = self._folder / "pictures" / f"{quote(name, safe=' ').replace('.', '%2E'):.200}{suffix}"
        with files.writing(path):
            path.parent.mkdir(exist_ok=True)
        return path

    def _event(self, **fields: Any) -> None:
        # tensorboardX's own writer queues events in a thread, so it cannot say how long its file is.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        if self._events is None:
            # A new file for each start: a running TensorBoard never looks back into one that it has read.
            name = f"events.out.tfevents.{int(time.time())}.samplewise-{len(self.paths()):05d}"
            self._events = self._folder / "tensorboard" / name
            with files.writing(self._events):
                self._events.parent.mkdir(exist_ok=True)
            self._event(file_version="brain.Event:2")
        data = Event(wall_time=time.time(), **fields).SerializeToString()
        header = struct.pack("<Q", len(data))
        _append(self._events, b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (header, data)))


def _append(path: Path, content: bytes) -> None:
    with files.writing(path), path.open("ab") as file:
        file.write(content)
