"""Picture files, as arrays of shape [channels, height, width]."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np

from samplewise.errors import UserError, require
from samplewise.formats.kinds import kind_of
from samplewise.formats.limits import check_pixels
from samplewise.formats.outputs import claim
from samplewise.formats.paths import check_suffix

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm"}
PixelType = Literal["uint8", "uint16", "float32"]
WHITE = {"uint8": 255, "uint16": 65535}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_LUMA = (0.299, 0.587, 0.114)


def read_image(
    path: Path,
    *,
    channels: int | None = None,
    size: tuple[int, int] | None = None,
    pixel_type: PixelType | None = "uint8",
) -> np.ndarray:
    """Read a picture upright, and transparency over white. `size` is (height, width).

    Without `channels`, a picture that has no colour gets 1, and any other 3.
    Without a `pixel_type`, it keeps its own values: 8 bits, 16 bits, or float32 for anything wider.
    """
    pillow = require("PIL.Image", extra="image")
    # Its own limit would stand in the way of --raise-limits.
    its_limit, pillow.MAX_IMAGE_PIXELS = pillow.MAX_IMAGE_PIXELS, None
    try:
        if (planes := _many_channels(path)) is not None:
            return _fitted_channels(planes, path, channels, size, pixel_type)
        with pillow.open(path, formats=_FORMATS) as opened:
            check_pixels(path, opened.width * opened.height)
            if pixel_type != "uint8" and (deep := _deep_pixels(opened, path)) is not None:
                pixels = _fitted_deep(deep, channels, size)
            else:
                pixels = _fitted(_eight_bits(_upright(opened), path), channels, size)
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        kind = kind_of(path) if isinstance(error, pillow.UnidentifiedImageError) else None
        seen = f"it is {kind}" if kind else error
        raise UserError(f"{path} cannot be read as a picture ({seen}); replace or remove it") from error
    finally:
        pillow.MAX_IMAGE_PIXELS = its_limit
    if channels not in (None, 1, 3):
        raise UserError(
            f"{path} is a grey or RGB picture, and the run takes {channels} channels; give a TIFF of as many"
        )
    pixels = pixels[:1] if channels is None and (pixels == pixels[:1]).all() else pixels
    return pixels if pixel_type is None else as_type(pixels, pixel_type, path)


def as_type(pixels: np.ndarray, pixel_type: str, path: Path) -> np.ndarray:
    """Widen 8 bits to 16, so that white stays white. Floats have no white, and so mix with nothing."""
    if pixels.dtype == pixel_type:
        return pixels
    if "float32" in (pixel_type, pixels.dtype.name):
        raise UserError(f"{path} holds {pixels.dtype} pixels, and the other pictures {pixel_type}; save them all alike")
    return pixels.astype(np.uint16) * 257


def write_image(path: Path, pixels: np.ndarray) -> None:
    """Write uint8 pixels of shape [1 or 3, height, width], in the format that the suffix names."""
    check_suffix(path, sorted(SUFFIXES, key=lambda suffix: (suffix != ".png", suffix)), "a picture")
    claim(path).parent.mkdir(parents=True, exist_ok=True)
    channels_last = pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)
    require("PIL.Image", extra="image").fromarray(channels_last).save(path)


def _many_channels(path: Path) -> np.ndarray | None:
    """Return the planes of a TIFF of which Pillow would keep only some: its pages, or bands besides the colours."""
    with path.open("rb") as file:
        if file.read(4) not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
            return None
    tifffile = require("tifffile", extra="image")
    try:
        with tifffile.TiffFile(path) as tiff:
            series, page = tiff.series[0], tiff.pages[0]
            stacked = {axis: size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXS"}
            is_stack = math.prod(stacked.values()) > 1
            # Kinds 1 and 2 are transparency. Any other extra sample is a band, such as near infrared.
            if not is_stack and all(kind in (1, 2) for kind in page.extrasamples) and len(page.extrasamples) < 2:
                return None
            if any(axis in "ZT" and size > 1 for axis, size in stacked.items()):
                raise UserError(f"{path} is a stack with the axes {series.axes}; save one plane or a projection of it")
            check_pixels(path, math.prod(series.shape))
            values = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], [-2, -1])
    except UserError:
        raise
    except Exception as error:  # its parsers and codecs raise errors of every kind
        raise ValueError(error) from error
    if not np.isfinite(values).all():
        raise UserError(f"{path} holds NaN or infinity; remove or repair it")
    planes: np.ndarray = values.reshape(-1, *values.shape[-2:])
    return planes if planes.dtype.name in WHITE else planes.astype(np.float32)


def _fitted_channels(
    planes: np.ndarray, path: Path, channels: int | None, size: tuple[int, int] | None, pixel_type: PixelType | None
) -> np.ndarray:
    if channels not in (None, len(planes)):
        raise UserError(f"{path} has {len(planes)} channels, and the run takes {channels}; give pictures like its own")
    pixels = _fitted_deep(planes, None, size)
    if pixel_type == "uint8" and pixels.dtype == np.uint16:
        return np.asarray((pixels / 257).round(), np.uint8)
    return pixels if pixel_type is None else as_type(pixels, pixel_type, path)


def _upright(picture: Any) -> Any:
    return require("PIL.ImageOps", extra="image").exif_transpose(picture)


def _eight_bits(picture: Any, path: Path) -> Any:
    # Pillow's own conversion clips 16-bit values at 255, which would turn the picture white.
    if picture.mode.startswith("I"):
        scaled = (np.asarray(picture).clip(0, 65535) / 257).round().astype(np.uint8)
        return require("PIL.Image", extra="image").fromarray(scaled)
    if picture.mode == "F":
        raise UserError(f"{path} holds floating-point values, whose range is unknown; save it with 8 or 16 bits")
    return picture


def _fitted(picture: Any, channels: int | None, size: tuple[int, int] | None) -> np.ndarray:
    pillow = require("PIL.Image", extra="image")
    if picture.has_transparency_data:
        picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("L" if channels == 1 or (channels is None and picture.mode == "L") else "RGB")
    return np.atleast_3d(_resized(picture, size)).transpose(2, 0, 1)


def _resized(picture: Any, size: tuple[int, int] | None) -> np.ndarray:
    if size is not None and picture.size != size[::-1]:
        picture = picture.resize(size[::-1], require("PIL.Image", extra="image").Resampling.BILINEAR)
    return np.array(picture)


def _deep_pixels(opened: Any, path: Path) -> np.ndarray | None:
    """Return the upright planes of a picture of more than 8 bits, as uint16 or float32."""
    if opened.mode.startswith(("I", "F")):
        planes = np.asarray(_upright(opened))[None]
        if not np.isfinite(planes).all():
            raise UserError(f"{path} holds NaN or infinity; remove or repair it")
        return planes.astype(np.uint16 if opened.mode.startswith("I;16") or opened.format == "PPM" else np.float32)
    if opened.format not in ("PNG", "TIFF") or opened.mode not in ("RGB", "RGBA") or not _has_16_bits(opened):
        return None
    # Of 16-bit colour, Pillow keeps only the upper byte.
    codecs, pillow = require("imagecodecs", extra="image"), require("PIL.Image", extra="image")
    values = (codecs.png_decode if opened.format == "PNG" else codecs.tiff_decode)(path.read_bytes())
    is_planar = opened.format == "TIFF" and opened.tag_v2.get(284) == 2  # PlanarConfiguration
    pictures = [pillow.fromarray(plane) for plane in (values if is_planar else values.transpose(2, 0, 1))]
    for picture in pictures:
        picture.getexif()[0x0112] = opened.getexif().get(0x0112, 1)  # Orientation
    planes = np.stack([_upright(picture) for picture in pictures])
    if len(planes) in (2, 4):
        opacity = planes[-1] / 65535 if opened.has_transparency_data else 1
        planes = (planes[:-1] * opacity + 65535 * (1 - opacity)).round()
    return planes.astype(np.uint16)


def _has_16_bits(opened: Any) -> bool:
    return 16 in opened.tag_v2.get(258, ()) if opened.format == "TIFF" else ";16" in str(opened.tile)  # BitsPerSample


def _fitted_deep(planes: np.ndarray, channels: int | None, size: tuple[int, int] | None) -> np.ndarray:
    pillow = require("PIL.Image", extra="image")
    mixed = np.tensordot(_LUMA, planes, 1)[None] if channels == 1 and len(planes) == 3 else planes
    resized = np.stack([_resized(pillow.fromarray(plane.astype(np.float32)), size) for plane in mixed])
    resized = resized.round() if planes.dtype.kind == "u" else resized
    return resized.astype(planes.dtype).repeat(channels // len(resized) if channels else 1, axis=0)
