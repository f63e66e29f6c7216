import numpy as np

from tests.formats.test_rasters import composites, save_folder

SMALL = ("--channels", 4, 3, "--steps-in", 3, "--crop-size", 5, "--schedule", "20 steps", "--precision", "fp32")
DATES = composites(2010, 2021, step=92)


def scene():
    """Four seasons a year, with cloud, a missing pixel in the last year, and a corner that is never seen."""
    random = np.random.default_rng(0)
    shape = (len(DATES), 6, 7)
    seasons = 1500 * np.sin(np.arange(len(DATES)) * np.pi / 2)[:, None, None]
    values = (5000 + seasons + random.normal(0, 300, shape)).astype(np.int16)
    codes = random.choice(4, shape, p=[0.8, 0.1, 0.02, 0.08]).astype(np.int8)
    values[codes == 3] = 100
    codes[:, 0, 0] = 3
    values[-1, 2, 2], codes[-1, 2, 2] = -3000, -1
    return values, codes


def make(folder):
    return ["--data", save_folder(folder / "scene", *scene(), DATES), *SMALL], ["--start", "next"]
