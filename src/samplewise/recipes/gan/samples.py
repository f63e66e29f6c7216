"""Drawing a generator's images, showing them and scoring them."""

import math
import tomllib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import samplewise as sw
from samplewise.formats.text import read_text
from samplewise.recipes import image
from samplewise.recipes._shared.images import EVALUATION_BATCH
from samplewise.recipes.gan.model import Gan


@torch.no_grad()
def draw(model: Gan, count: int, seed: int) -> Tensor:
    """Return images with pixels from -1 to 1. The noise is drawn on the CPU, so a seed means the same anywhere."""
    device = next(model.parameters()).device
    noise = torch.randn(count, model.noise, generator=torch.Generator().manual_seed(seed))
    return torch.cat([model.generator(part.to(device)).float().cpu() for part in noise.split(EVALUATION_BATCH)])


def grid(samples: Tensor) -> Tensor:
    """Lay images out in a square with grey lines between them, as uint8 of shape [1 or 3, height, width]."""
    count, channels, height, width = samples.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    tiles = F.pad(samples[:, : 3 if channels >= 3 else 1], (1, 0, 1, 0, 0, 0, 0, rows * columns - count))
    sheet = tiles.unflatten(0, (rows, columns)).permute(2, 0, 3, 1, 4)
    sheet = F.pad(sheet.reshape(-1, rows * (height + 1), columns * (width + 1)), (0, 1, 0, 1))
    return ((sheet + 1) * 127.5).round().to(torch.uint8)


class Judge:
    """The classifier of a trained `image` run, which says how varied and how clear a generator's images are."""

    def __init__(self, folder: Path, run: sw.Run[Any]) -> None:
        # Building a model draws random numbers, and having a judge must not change the training.
        with torch.random.fork_rng(devices=[]):
            trained = sw.Run(_classifier_settings(folder, run.settings), folder)
            self.classifier = trained.load(image.build_model(trained))
        self.device, self.autocast = run.device, run.autocast
        if trained.facts["shape"] != run.facts["shape"]:
            raise sw.UserError(
                f"{folder} classifies images whose channels, height and width are {trained.facts['shape']}, "
                f"and these are {run.facts['shape']}; train a classifier on the same images"
            )
        white = trained.facts["full_scale"]
        if (white is None) != (run.facts["full_scale"] is None):
            raise sw.UserError(f"{folder} was trained on pixels of another scale; train it on the same images")
        scale = white / run.facts["full_scale"] if white else 1
        self.black, self.white = (scale * value for value in run.facts["pixel_range"])

    @torch.no_grad()
    def scores(self, samples: Tensor) -> dict[str, float]:
        """Each score comes with its interval, for a generator of which only these samples were drawn."""
        pixels = self.black + (samples + 1) / 2 * (self.white - self.black)
        with self.autocast():
            logits = torch.cat([self.classifier(part.to(self.device)) for part in pixels.split(EVALUATION_BATCH)])
        confidences, classes = logits.float().softmax(1).max(1)
        is_rarest = classes == classes.bincount(minlength=logits.shape[1]).argmin()
        scores: dict[str, float] = {}
        for name, values in {"smallest_class_share": is_rarest, "confidence": confidences}.items():
            scores |= {name: float(values.double().mean())} | sw.interval(name, values.cpu(), most=1)
        return scores


def _classifier_settings(folder: Path, own: sw.Settings) -> image.Settings:
    path, cure = folder / "config.toml", "give --classifier a folder that 'samplewise train image' wrote"
    if not path.is_file():
        raise sw.UserError(f"{folder} {'has no config.toml' if folder.is_dir() else 'is not a folder'}; {cure}")
    try:
        saved = tomllib.loads(read_text(path))
        if saved["recipe"] != "image":
            raise sw.UserError(f"{folder} is a run of the recipe {saved['recipe']!r}; {cure}")
        return image.Settings(
            channels=tuple(saved["channels"]),
            width=saved.get("hidden") or saved["width"],
            seed=own.seed,
            device=own.device,
        )
    except (tomllib.TOMLDecodeError, KeyError, TypeError, RecursionError) as error:
        raise sw.UserError(f"{path} does not describe a classifier ({error!r}); {cure}") from error
