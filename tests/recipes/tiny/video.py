import numpy as np

from tests.formats.test_video_files import write_video

STEPS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
SMALL = ("--frames", 6, "--image-size", 32, 32, "--channels", 8, 16, "--batch", 8, "--clips", 2)
SMALL += ("--group-by", "file")


def drifting(direction, random, length=10):
    """A square that wraps around the edges, so that no single frame says anything of its direction."""
    background = random.integers(10, 30, (32, 32))
    square = np.roll(np.pad(np.ones((12, 12), bool), (0, 20)), random.integers(32, size=2), (0, 1))
    places = [np.roll(square, np.multiply(STEPS[direction], time), (0, 1)) for time in range(length)]
    return np.where(places, 150, background).astype(np.uint8)


def write_set(root, count, seed=0, change=lambda frames: frames):
    random = np.random.default_rng(seed)
    for direction in STEPS:
        for number in range(count):
            write_video(root / direction / f"{number}.mp4", change(drifting(direction, random)))
    return root


def make(folder):
    videos = write_set(folder / "videos", 5)
    return ["--data", videos, "--cache", folder / "cache", *SMALL], [videos / "up" / "0.mp4"]
