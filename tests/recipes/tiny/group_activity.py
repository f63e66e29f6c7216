import numpy as np
from PIL import Image, ImageDraw

from tests.formats.test_scenes import write_rows

SMALL = ["--width", 8, "--channels", 4, "--crop-size", 8, 4, "--frames", 3, "--batch", 8]
SMALL += ["--lr", 0.02, "--weight-decay", 0.05, "--schedule", "40 steps"]


def write_streets(folder, sequences=(1, 2, 3, 4, 5, 6), frames=8):
    """In odd sequences people walk, and in even ones they wait. Any one frame looks the same in both."""
    for sequence in sequences:
        random, rows = np.random.RandomState(sequence), []
        speed, action = (40, 5) if sequence % 2 else (0, 3)
        for track, start in enumerate(random.randint(0, 500, 4 if sequence > 4 else 3)):
            for step in range(track % 2, frames):
                left = start + speed * step * (-1) ** track + random.randint(2)
                rows.append([1 + 10 * step, left, 100, left + 40, 200, action, action - 1, track, 1])
        write_rows(folder / f"annotations/{sequence}_annotations.txt", rows, "\t")
    return folder


def write_matches(folder, clips=8):
    """The boxes never differ: only the players' colour tells that they spike or stand."""
    for match in (1, 2, 4):
        rows = []
        for key in range(10, 10 + 10 * clips, 10):
            activity, action, colour = ("l-spike", "spiking", "red") if key % 20 else ("l_set", "standing", "blue")
            rows.append([f"{key}.jpg", activity, 10, 40, 20, 40, action, 80, 45, 20, 40, action])
            tracks = []
            (folder / f"videos/{match}/{key}").mkdir(parents=True)
            for frame in (key - 1, key, key + 1):
                picture = Image.new("RGB", (128, 96), (120 + 2 * match,) * 3)
                for player, box in enumerate([(10, 40, 30, 80), (80, 45, 100, 85)]):
                    ImageDraw.Draw(picture).rectangle(box, fill=colour)
                    tracks.append([player, *box, frame, 0, 0, 0, action])
                picture.save(folder / f"videos/{match}/{key}/{frame}.jpg")
            write_rows(folder / f"tracks/{match}/{key}/{key}.txt", tracks)
        write_rows(folder / f"videos/{match}/annotations.txt", rows)
    return folder


def make(folder):
    return ["--data", write_matches(folder / "matches", clips=4), *SMALL], ["--out", folder / "labelled"]
