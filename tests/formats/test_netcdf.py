from datetime import date, timedelta

import netCDF4
import numpy as np
import pytest
import rasterio.shutil

from samplewise.errors import UserError
from samplewise.formats.rasters import Reading, read_series
from samplewise.formats.rasters.times import label_of
from tests.formats.raster_files import save_netcdf

STACK = np.arange(3 * 4 * 5, dtype=np.int16).reshape(3, 4, 5)
DATES = [date(2020, 1, 1) + timedelta(16 * step) for step in range(3)]


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET"])
def test_values_are_those_of_the_netcdf_library(tmp_path, form):
    packing = {"scale_factor": 0.5, "add_offset": 270.0, "_FillValue": 3, "missing_value": np.int16(8)}
    stacks = {"sst": STACK, "quality": (STACK % 2).astype(np.int8)}
    path = save_netcdf(tmp_path / "a.nc", stacks, form, valid_range=np.int16([1, 50]), **packing)
    series = read_series(path)
    with netCDF4.Dataset(path) as file:
        expected = file["sst"][:, ::-1].filled(np.nan)
    assert np.isnan(expected).sum() == 12
    np.testing.assert_array_equal(series.frames[:, 0], expected)
    np.testing.assert_array_equal(series.frames[:, 1], np.where(np.isnan(expected), 0, 1 - STACK % 2 / 2))
    assert (series.dates, series.layer, series.quality_layer) == (DATES, "sst in a.nc", "quality in a.nc")
    assert series.grid.transform == (0.5, 0, 19.75, 0, -0.5, 11.75)


def test_the_files_of_a_folder_join_by_their_times(tmp_path):
    save_netcdf(tmp_path / "b.nc", {"rain": STACK[:2]})
    save_netcdf(tmp_path / "a.nc", {"rain": STACK[2:]}, days=[24], time={"units": "hours since 2020-02-01"})
    series = read_series(tmp_path)
    np.testing.assert_array_equal(series.frames[:, 0], STACK)
    assert series.dates == DATES


def test_a_models_calendar_has_no_leap_day(tmp_path):
    path = save_netcdf(tmp_path / "a.nc", {"rain": STACK}, days=[0, 31, 59], time={"calendar": "noleap"})
    assert [label_of(day) for day in read_series(path).dates] == ["2020-01-01", "2020-02-01", "2020-03-01"]


def test_a_geotiff_made_from_it_keeps_the_dates(tmp_path):
    path = save_netcdf(tmp_path / "a.nc", {"rain": STACK}, scale_factor=0.5)
    rasterio.shutil.copy(f"netcdf:{path}:rain", tmp_path / "a.tif", driver="GTiff")
    series = read_series(tmp_path / "a.tif")
    np.testing.assert_array_equal(series.frames[:, 0], STACK / 2)
    assert series.dates == DATES


@pytest.mark.parametrize("units", ["days since 2020-01-01", "1"])
def test_one_of_several_variables_is_chosen_by_its_whole_name(tmp_path, units):
    path = save_netcdf(tmp_path / "a.nc", {"ndvi_error": -STACK, "ndvi": STACK}, time={"units": units})
    with pytest.raises(UserError, match=r"ndvi_error.*--layer"):
        read_series(path)
    np.testing.assert_array_equal(read_series(path, Reading("ndvi")).frames[:, 0], STACK)


def test_latitudes_are_not_taken_for_frames(tmp_path):
    with pytest.raises(UserError, match=r"rain runs along lat.*\(time, y, x\)"):
        read_series(save_netcdf(tmp_path / "a.nc", {"rain": STACK}, axes=("lat", "lon", "time")))


def test_levels_are_not_taken_for_frames(tmp_path):
    with netCDF4.Dataset(save_netcdf(tmp_path / "a.nc", {"lat_bounds": STACK}), "a") as file:
        file.createDimension("depth", 2)
        file.createVariable("salt", "f4", ("time", "depth", "lat", "lon"))[:] = 1
    with pytest.raises(UserError, match="salt runs along depth"):
        read_series(tmp_path / "a.nc")


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_file_that_is_cut_off_is_refused(tmp_path, form):
    path = save_netcdf(tmp_path / "a.nc", {"rain": np.ones((9, 30, 30))}, form)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(UserError, match=r"a\.nc.*fetch or export it again"):
        read_series(path)
