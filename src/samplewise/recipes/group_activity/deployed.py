"""The network as it is exported: dense tensors in, and probabilities out."""

import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.formats.video.scenes import Layout, Window
from samplewise.recipes.group_activity.model import Network, PooledNetwork


class Deployed(nn.Module):
    """Takes `boxes` as `Batch` has them, and if the network reads pictures, a crop for each with `pictured`."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, boxes: Tensor, crops: Tensor | None = None, pictured: Tensor | None = None) -> tuple[Tensor, ...]:
        if isinstance(self.model, PooledNetwork):
            return tuple(guess.probabilities() for guess in self.model(boxes))
        looks = None
        if crops is not None and pictured is not None:
            clips, people, steps = pictured.shape
            looks = self.model.look_at(crops.flatten(0, 2)).reshape(clips, people, steps, -1) * pictured[..., None]
        return tuple(guess.probabilities() for guess in self.model.guess(boxes, looks))


def export_of(model: Network, layout: Layout, window: Window, crop_size: tuple[int, int] | None) -> sw.Export:
    shape = (2, 3, window.steps)
    corners = 300 * torch.rand(*shape[:2], 1, 2) + 10 * torch.rand(*shape, 2)
    inputs = {"boxes": torch.cat([corners, corners + torch.tensor([40, 100]) + 10 * torch.rand(*shape, 2)], -1)}
    inputs["boxes"][0, 0] = inputs["boxes"][1, 1, 0] = torch.nan
    if crop_size is not None:
        inputs["crops"] = torch.randint(256, (*shape, 3, *crop_size), dtype=torch.uint8)
        inputs["pictured"] = torch.rand(shape) < 0.8
    labels = {"activities": layout.activities, "actions": layout.actions}
    return sw.Export(
        Deployed(model),
        inputs=inputs,
        outputs=list(labels),
        dynamic={name: {0: "batch", 1: "people", 2: "time"} for name in inputs},
        documents={f"{output}.txt": "".join(f"{name}\n" for name in names) for output, names in labels.items()},
        instructions=instructions(window, crop_size),
    )


def instructions(window: Window, crop_size: tuple[int, int] | None) -> str:
    text = (
        "- `boxes` is [batch, people, time, 4]: left, top, right and bottom in pixels, from the top left corner. "
        "It is NaN for padding, and where a person is not seen. A person keeps one place along `people` at all steps. "
        f"A clip has {window.steps} steps, {window.stride} frame{'s' * (window.stride > 1)} apart, "
        f"and step {window.key}, from 0, is the one that is labelled.\n"
    )
    if crop_size:
        text += (
            "- `crops` holds each box in RGB, rounded to whole pixels, black outside the picture, and resized "
            f"bilinearly to {crop_size[1]} wide by {crop_size[0]} high. `pictured` says which boxes have one.\n"
        )
    return text + (
        "- `activities` and `actions` are probabilities, in the order of `activities.txt` and `actions.txt`. "
        "`actions` has a row for each person."
    )
