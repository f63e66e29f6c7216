"""What an export of the classifier says about its input."""

from collections.abc import Mapping
from typing import Any

from samplewise.formats.image.images import WHITE

_PILLOW = """
```python
import numpy as np
from PIL import Image, ImageOps


def prepare(path):
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("{mode}")
    pixels = np.atleast_3d(picture.resize(({width}, {height}), Image.Resampling.BILINEAR))
    return {{"pixels": pixels.transpose(2, 0, 1)[None].astype(np.float32){scaling}}}
```
"""


def instructions(facts: Mapping[str, Any]) -> str:
    (channels, height, width), white, kind = facts["shape"], facts["full_scale"], facts["picture_type"]
    colours = {1: "grey (0.299 R + 0.587 G + 0.114 B)", 3: "R, G and B"}.get(channels, "the files' channels in order")
    scale = f"from 0 for black to {white:g} for white" if white else "on the scale of the training images"
    text = (
        "- `pixels` is [batch, channels, height, width], with the top row first. Turn the picture upright, lay it "
        f"over white, and resize all of it to {width} wide by {height} high, bilinearly. Do not crop or pad it.\n"
        f"- The channels are {colours}, {scale}. The model normalises them itself.\n"
        "- `logits` has a column for each line of `labels.txt`. Their softmax gives the probabilities.\n"
    )
    if kind != "uint8" or channels not in (1, 3) or not white:
        return text
    scaling = "" if white == WHITE[kind] else f" * np.float32({white:g} / {WHITE[kind]})"
    return text + _PILLOW.format(mode="L" if channels == 1 else "RGB", width=width, height=height, scaling=scaling)
