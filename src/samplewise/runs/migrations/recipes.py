"""The settings and facts that an earlier release stored for a recipe, as they are stored today."""

from collections.abc import Callable, Mapping
from typing import Any

Facts = dict[str, Any]
_SPLIT_BY_POSITION = {
    *("acoustic", "autoencoder", "basecaller", "flow", "gan", "group-activity", "image", "lyrics"),
    *("speech-speaker", "transcribe", "transformer", "video"),
}
_ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "flow": {"components": 1},
    "forecast": {"motion": "off"},
    "basecaller": {"head": "ctc", "state_bases": 3, "activation": "silu", "residual": False},
    "group-activity": {"model": "recurrent"},
    "lyrics": {"model": "local"},
}
"""By recipe, what a run did before there was a setting for it, where that is not today's default."""


def settings(stored: Mapping[str, Any], old_names: Mapping[str, str]) -> dict[str, Any]:
    """An old name that stands beside its successor has since been given to another setting."""
    renamed = {old: new for old, new in old_names.items() if new not in stored}
    table = _ADDED_SETTINGS.get(stored["recipe"], {}) | {
        renamed.get(name, name): value for name, value in stored.items()
    }
    return table | ({"split": "validation"} if table.get("split") == "valid" else {})


def facts(recipe: str, stored: Facts) -> Facts:
    """Take facts that have no format version. Those of a user's own recipe stay as they are."""
    if recipe in _SPLIT_BY_POSITION:
        stored = stored | {"hold_out": None}  # `splits` cuts their data
    if recipe in {*_SPLIT_BY_POSITION, "char-lm", "forecast", "word-lm"}:
        stored = stored | {"stock_dropout": True}  # the recipes' own draws other masks
    return _FACTS[recipe](stored) if recipe in _FACTS else stored


def _text(stored: Facts) -> Facts:
    """Version 1 took the lines of a table whole, and such a run must find the same text again."""
    return {"reads_tables": False} | stored


def _llm(stored: Facts) -> Facts:
    """See `language.py` for how these runs read their rows."""
    adapters = {"trained_tokens": [], "stores_base": True, "layers": "all-linear"}
    return (
        {"reading": 2, "stops": [], "distils": False, "hold_outs": [{}] * len(stored.get("checksums", ()))}
        | adapters
        | stored
    )


def _basecaller(stored: Facts) -> Facts:
    return {"chemistries": [], "normalisation": "median", "borrows_closest": True} | stored


def _images(stored: Facts) -> Facts:
    return {"picture_type": "uint8"} | stored


def _flow(stored: Facts) -> Facts:
    return {"components": 1} | stored


def _forecast(stored: Facts) -> Facts:
    """Version 1 learned without the scale that the files state, and did not know where in a pixel its tie point is."""
    # Both releases multiplied by a stated scale of 10000, and read every calendar as the standard one.
    stored = {"modis_divides": False, "calendar": None, "cell": None} | stored
    if "grid" not in stored:
        return {"context": False, "uses_stated_scale": True, "slack": 0.0} | stored
    upgraded = {"context": False, "uses_stated_scale": False, "slack": 0.5, "scaling": None} | stored
    return upgraded | {"transform": _transform(stored["grid"])}


def _transform(tags: list[float]) -> list[float]:
    """Read a GeoTIFF's pixel scale and tie point, or its 4x4 matrix.

    >>> _transform([30, 30, 0, 1, 0, 0, 500, 900, 0])
    [30, 0, 470, 0, -30, 900]
    """
    if len(tags) == 16:
        return [tags[index] for index in (0, 1, 3, 4, 5, 7)]
    if len(tags) == 9:
        across, down, _, column, row, _, x, y, _ = tags
        return [across, 0, x - column * across, 0, -down, y + row * down]
    return []


_FACTS: dict[str, Callable[[Facts], Facts]] = {
    "autoencoder": _text,
    "basecaller": _basecaller,
    "char-lm": _text,
    "flow": _flow,
    "forecast": _forecast,
    "gan": _images,
    "image": _images,
    "llm": _llm,
    "word-lm": _text,
}
