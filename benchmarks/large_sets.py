"""The memory that training takes on a large image set and on a large table. Linux only.

"Private" is what the process must have. "Resident" adds the mapped files' pages, which the system can take back.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.memory import megabytes


def write_images(path, count):
    random = np.random.default_rng(0)
    np.savez(path, images=random.integers(0, 256, (count, 32, 32, 3), np.uint8), labels=np.arange(count) % 10)


def write_rows(path, count):
    rows = np.random.default_rng(0).normal(size=(count, 8))
    np.savetxt(path, rows, "%.5f", ",", header=",".join("abcdefgh"), comments="")


def peaks(*arguments):
    """Return the most private and resident megabytes of a command."""
    process = subprocess.Popen([sys.executable, "-m", "samplewise", *map(str, arguments)], stderr=subprocess.DEVNULL)
    most = {"RssAnon": 0, "VmHWM": 0}
    while process.poll() is None:
        most = {field: max(size, megabytes(field, process.pid)) for field, size in most.items()}
        time.sleep(0.02)
    assert process.returncode == 0, arguments
    return [size * 2**20 / 1e6 for size in most.values()]


SETS = [
    (["image", "--channels", 4, "--width", 16], "images.npz", write_images, (1000, 147_456)),
    (["flow", "--validation-share", 0.01], "rows.csv", write_rows, (1000, 500_000)),
]

if __name__ == "__main__":
    for recipe, name, write, counts in SETS:
        for count in counts:
            with tempfile.TemporaryDirectory() as folder:
                data = Path(folder, name)
                write(data, count)
                private, resident = peaks(
                    "train", *recipe, "--data", data, "--run", f"{folder}/run", "--until", "20 steps"
                )
                size = data.stat().st_size / 1e6
                print(f"{recipe[0]:6}{size:6.0f} MB of data: {private:6.0f} MB private, {resident:6.0f} MB resident")
