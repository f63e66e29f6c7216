"""A series in GeoTIFF or NetCDF files: a file per date, a band per date, or both."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial
from pathlib import Path

from samplewise.errors import UserError
from samplewise.formats.bad_items import BadItems
from samplewise.formats.rasters.bands import Band, list_bands, read_bands
from samplewise.formats.rasters.dates import time_in_name
from samplewise.formats.rasters.layers import Frame, Layer, Layers, Reading, Role, role_of
from samplewise.formats.rasters.times import calendar_of, of_one_kind


class _Catalogue:
    """The bands of some files. A band's layer is named by its label, and by its path below the folder."""

    def __init__(self, source: Path, files: list[Path]) -> None:
        self.source = source
        self.names: dict[Band, str] = {}
        self.roles: dict[Band, Role] = {}
        for file in files:
            try:
                bands = list_bands(file)
            except UserError as error:
                if file == source:
                    raise
                bands = [Band(file, problem=error)]
            path = "" if file == source else file.relative_to(source).as_posix()
            has_layers = len({band.label for band in bands}) > 1
            for band in bands:
                self.names[band] = f"{path} {band.label}".lower()
                self.roles[band] = role_of(band.label if has_layers else self.names[band])

    def matching(self, text: str | None, flag: str) -> list[Band]:
        """A whole label comes first, so that `ndvi` does not choose `ndvi_error` too."""
        wanted = (text or "").lower()
        exact = [band for band in self.names if wanted and band.label.lower() == wanted]
        if found := exact or [band for band, name in self.names.items() if wanted in name]:
            return found
        labels = ", ".join(dict.fromkeys(band.label for band in self.names if band.label))
        raise UserError(
            f"{self.source} has no layer with {text!r} in its path or name; check {flag}"
            + (f", and choose from {labels:.300}" if labels else "")
        )

    def layer(self, bands: Sequence[Band]) -> Layer:
        files = list(dict.fromkeys(band.path for band in bands))
        first = files[0].name if files[0] == self.source else files[0].relative_to(self.source).as_posix()
        name = first + f" and {len(files) - 1:,} more files" * (len(files) > 1)
        labels = {band.label for band in bands}
        return Layer(
            f"{bands[0].label} in {name}" if len(labels) == 1 and bands[0].label else name,
            len(bands),
            partial(read_bands, bands),
        )


def file_layers(source: Path, files: list[Path], reading: Reading, bad: BadItems) -> Layers:
    """Choose the bands of the values, and pair each with its quality band, by date."""
    catalogue = _Catalogue(source, files)
    roles = catalogue.roles
    quality = catalogue.matching(reading.quality_layer, "--quality-layer")
    if reading.quality_layer is None:
        role = reading.quality_role(set(roles.values()))
        quality = [band for band in quality if roles[band] == role]
    else:
        role = "weights" if roles[quality[0]] == "weights" else "codes"
    taken = set(quality)
    values = [band for band in catalogue.matching(reading.layer, "--layer") if band not in taken]
    values = [band for band in values if roles[band] == "values"]
    if not values:
        raise UserError(f"{source} holds only quality layers; give the folder or file that holds the values too")
    if not reading.quality:
        quality, role = [], None
    if files == [source] and len(values) > 1 and not any(band.day for band in values):
        _check_one_layer(values, "--layer")
        _check_one_layer(quality, "--quality-layer")
        if quality and len(quality) != len(values):
            raise UserError(f"{source} has {len(values)} frames, and {len(quality)} of quality; pass --no-quality")
        return Layers(catalogue.layer(values), catalogue.layer(quality) if quality else None, role, None)

    dated = _by_date(values, "--layer", bad)
    if not dated:
        bad.settle(len(values))
    layer = catalogue.layer(list(dated.values()))
    if not quality:
        return Layers(layer, None, None, list(dated))
    qualities = _by_date(quality, "--quality-layer", bad)
    paired = catalogue.layer(quality)._replace(frames=partial(_paired, dated, qualities, quality[0].path.parent))
    return Layers(layer, paired, role, list(dated))


def _check_one_layer(bands: list[Band], flag: str) -> None:
    """The bands of a GeoTIFF with no dates are frames. NetCDF's variables are not."""
    if len(variables := list(dict.fromkeys(band.variable or "" for band in bands))) > 1:
        raise UserError(f"{bands[0].path} holds the layers {', '.join(variables)}; say which is meant with {flag}")


def _by_date(bands: list[Band], flag: str, bad: BadItems) -> dict[date, Band]:
    dated: dict[date, list[Band]] = defaultdict(list)
    times = {}
    for band in bands:
        try:
            times[band] = band.day or time_in_name(band.path)
        except UserError as error:
            bad.add(str(band.problem or error))
    if len(calendars := {calendar_of(time): band for band, time in times.items()}) > 1:
        raise UserError(f"{' and '.join(map(str, calendars.values()))} differ in their calendars; convert them to one")
    for band, time in zip(times, of_one_kind([*times.values()]), strict=True):
        dated[time].append(band)
    for day, (first, *others) in dated.items():
        if others:
            raise UserError(
                f"{first} and {others[0]} are both dated {day}; keep one frame for each time, or give {flag} "
                + (
                    f"the name of one layer, such as {first.label!r}"
                    if first.label != others[0].label
                    else "a part of the path that only one layer's files have"
                )
            )
    return {day: dated[day][0] for day in sorted(dated)}


def _paired(values: dict[date, Band], qualities: dict[date, Band], folder: Path) -> Iterator[Frame]:
    frames = read_bands([qualities[day] for day in values if day in qualities])
    for day, band in values.items():
        if day in qualities:
            yield next(frames)
        else:
            cure = "add it, or pass --no-quality"
            yield Frame(
                str(band), UserError(f"{band} has no quality file dated {day}, as others have in {folder}; {cure}")
            )
