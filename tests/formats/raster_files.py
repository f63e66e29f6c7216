"""Raster files, written without the code under test."""

import numpy as np
import pytest
import rasterio
import tifffile

PLACE = {"crs": "EPSG:32613", "transform": rasterio.Affine(250, 0, 500_000, 0, -250, 2_900_000)}


def save_geotiff(path, values, *, nodata=None, east=500_000.0, **options):
    """With tifffile, which shares no code with GDAL."""
    tags = [
        (33550, "d", 3, (250.0, 250.0, 0.0)),
        (33922, "d", 6, (0, 0, 0, east, 2_900_000.0, 0)),
        (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32613)),
    ]
    tags += [] if nodata is None else [(42113, "s", 0, str(nodata))]
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, **{"compression": "lzw", "metadata": None, "extratags": tags} | options)
    return path


def save_with_gdal(path, bands, *, mask=None, attributes=(), **options):
    """`bands` is [bands, height, width], and `attributes` are such as `scales` and `descriptions`."""
    layout = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", "GTiff", dtype=bands.dtype, **layout, **PLACE | options) as dataset:
        for name, value in dict(attributes).items():
            setattr(dataset, name, value)
        dataset.write(bands)
        if mask is not None:
            dataset.write_mask(mask)
    return path


def save_netcdf(path, stacks, form="NETCDF4", *, days=None, axes=("time", "lat", "lon"), time=(), **attributes):
    """As climate data come: south first, with bounds and a land mask. `attributes` are the first variable's."""
    count, height, width = next(iter(stacks.values())).shape
    path.parent.mkdir(parents=True, exist_ok=True)
    with pytest.importorskip("netCDF4").Dataset(path, "w", format=form) as file:
        file.Conventions = "CF-1.8"
        for name, values, notes in (
            (
                "time",
                16.0 * np.arange(count) if days is None else days,
                {"units": "days since 2020-01-01"} | dict(time),
            ),
            ("lat", 10 + 0.5 * np.arange(height), {"units": "degrees_north"}),
            ("lon", 20 + 0.5 * np.arange(width), {"units": "degrees_east"}),
        ):
            file.createDimension(name, len(values))
            file.createVariable(name, "f8", (name,)).setncatts(notes)
            file[name][:] = values
        file.createDimension("ends", 2)
        file.createVariable("time_bnds", "f8", ("time", "ends"))[:] = 0
        file.createVariable("land", "i1", ("lat", "lon"))[:] = 1
        for name, stack in stacks.items():
            variable = file.createVariable(name, stack.dtype, axes, fill_value=attributes.pop("_FillValue", None))
            variable[:] = stack[:, ::-1].transpose([("time", "lat", "lon").index(axis) for axis in axes])
            variable.setncatts(attributes)
            attributes = {}
    return path
