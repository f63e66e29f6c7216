"""What `predict` writes: a table of clips, a table of people, and the key frames with their labels drawn."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samplewise.errors import require
from samplewise.formats.image.images import read_image
from samplewise.formats.outputs import claim
from samplewise.formats.packed import plain_name
from samplewise.formats.tables.writing import names_a_table, write_table
from samplewise.formats.video.scenes import Clip

# By action. All are light, since the names are written on them in black.
_COLOURS = ("#ff8a80", "#ffd180", "#ffff8d", "#b9f6ca", "#84ffff", "#82b1ff", "#ea80fc", "#e0e0e0", "#ccff90")


class Label(NamedTuple):
    number: int
    name: str
    probability: float


class Prediction(NamedTuple):
    video: str
    clip: Clip
    picture: Path | None
    activity: Label
    actions: list[Label]

    def people(self) -> Iterator[tuple[int, np.ndarray, Label]]:
        """Yield each person's number, box in the key frame, and action."""
        boxes = self.clip.boxes[:, self.clip.boxes.shape[1] // 2]
        return zip(self.clip.people.tolist(), boxes, self.actions, strict=True)


def write_predictions(out: Path, predictions: Iterable[Prediction]) -> list[Path]:
    """Return what was written. A table's name gets the clips, with the people in NAME.people beside it."""
    is_folder = not names_a_table(out)
    name = plain_name(out)
    tables = (
        [out / "groups.csv", out / "people.csv"]
        if is_folder
        else [out, out.with_name(f"{name.stem}.people{out.name[len(name.stem) :]}")]
    )
    for table in tables:
        claim(table)
    groups, people, frames = [], [], []
    for each in predictions:  # all of them, so that a failure leaves the tables of an earlier call as they are
        place = each.video, each.clip.frame
        groups.append([*place, *each.activity[1:]])
        people += [[*place, person, *map(_plain, box), *action[1:]] for person, box, action in each.people()]
        if each.picture is not None and is_folder:
            frames = [out / "frames"]
            draw(each, each.picture, frames[0] / each.video / f"{each.clip.frame}.jpg")
    decimals = {"probability": 4}
    write_table(tables[0], ["video", "frame", "activity", "probability"], groups, decimals=decimals)
    columns = ["video", "frame", "person", "x1", "y1", "x2", "y2", "action", "probability"]
    write_table(tables[1], columns, people, decimals=decimals)
    return tables + frames


def draw(prediction: Prediction, source: Path, target: Path) -> None:
    pillow, drawing, fonts = (require(f"PIL.{name}", extra="video") for name in ("Image", "ImageDraw", "ImageFont"))
    picture = pillow.fromarray(read_image(source, channels=3).transpose(1, 2, 0))
    pen, size = drawing.Draw(picture), max(10, picture.height // 45)

    def tag(text: str, left: float, top: float, colour: str, size: int) -> None:
        font = fonts.load_default(size)
        corner = max(0, min(left, picture.width - font.getlength(text))), max(0, top)
        pen.rectangle(pen.textbbox(corner, text, font), fill=colour)
        pen.text(corner, text, fill="black", font=font)

    for _, box, action in prediction.people():
        pen.rectangle(box.tolist(), outline=_COLOURS[action.number], width=2)
    for _, box, action in prediction.people():
        tag(action.name, box[0], box[1] - size - 2, _COLOURS[action.number], size)
    tag(f"{prediction.activity.name} {prediction.activity.probability:.0%}", size, size / 2, "white", 2 * size)
    target.parent.mkdir(parents=True, exist_ok=True)
    picture.save(claim(target), quality=90)


def _plain(side: np.floating) -> float:
    return int(side) if side == int(side) else float(f"{side:g}")
