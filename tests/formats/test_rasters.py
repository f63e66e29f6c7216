import zipfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest

from samplewise.errors import UserError
from samplewise.formats import policy
from samplewise.formats.rasters import Reading, read_series
from samplewise.formats.rasters.bands import Band, read_bands
from samplewise.formats.rasters.dates import date_in_name, following, without_gaps
from tests.formats.raster_files import save_geotiff
from tests.support import shared

STACK = np.arange(6 * 4 * 5, dtype=np.int16).reshape(6, 4, 5) * 50
CODES = (np.arange(STACK.size) % 4).astype(np.int8).reshape(STACK.shape)


def composites(first_year, last_year, step=16):
    return [
        date(year, 1, 1) + timedelta(day) for year in range(first_year, last_year + 1) for day in range(0, 365, step)
    ]


DATES = composites(2020, 2021)[20:26]


def save_folder(folder, stack, codes, dates):
    for values, quality, day in zip(stack, codes, dates, strict=True):
        save_geotiff(folder / "ndvi" / f"MOD13Q1.A{day:%Y%j}.h08v06.061.2024041152555.tif", values, nodata=-3000)
        save_geotiff(folder / "pixel_reliability" / f"{day}.tif", quality)
    return folder


@pytest.fixture
def folder(tmp_path):
    return save_folder(tmp_path / "scene", STACK, CODES, DATES)


def test_all_layouts_give_the_same_series(folder, tmp_path):
    weights = np.array([1, 0.5, 0, 0], np.float32)[CODES]
    np.savez_compressed(tmp_path / "codes.npz", ndvi=np.asfortranarray(STACK), qa=CODES, date=[*map(str, DATES)])
    np.savez(tmp_path / "weights.npz", x=STACK[..., None].astype(">i2"), weight=weights, time=np.array(DATES, "M8[ns]"))
    (tmp_path / "arrays").mkdir()
    for name, array in {"ndvi": STACK * 1e-4, "weights": weights, "dates": np.array(DATES, "S10")}.items():
        np.save(tmp_path / "arrays" / name, array)
    (folder / "ndvi" / "._litter.tif").write_text("not a picture")
    for source in (folder, tmp_path / "codes.npz", tmp_path / "weights.npz", tmp_path / "arrays"):
        series = read_series(source)
        np.testing.assert_array_equal(series.frames, np.stack([STACK * 1e-4, weights], axis=1, dtype=np.float32))
        assert (series.dates, series.has_quality) == (DATES, True)
        assert bool(series.grid) == (source == folder)


def test_the_modis_geotiffs_match_their_stack():
    folder = shared("data", "modis_ndvi")
    tiffs, stack = read_series(folder), read_series(folder / "stack.npz")
    np.testing.assert_array_equal(tiffs.frames, stack.frames)
    assert tiffs.dates == stack.dates
    assert (len(tiffs), np.isnan(tiffs.frames).sum()) == (572, 7)


@pytest.mark.parametrize(
    ("dtype", "mark", "tag", "setting"),
    [
        ("int16", -3000, -3000, None),
        ("int16", -3000, None, -3000),
        ("int16", -32768, None, None),
        ("uint16", 65535, None, None),
        ("float32", np.nan, "nan", None),
        ("float32", np.finfo("float32").min, "-3.402823e+38", None),
    ],
)
def test_missing_pixels_have_no_weight(tmp_path, dtype, mark, tag, setting):
    save_geotiff(tmp_path / "2020-01-01.tif", np.array([[mark, 0, 8]], dtype), nodata=tag)
    series = read_series(tmp_path, Reading(nodata=setting, scale=0.5))
    np.testing.assert_array_equal(series.frames[0, :, 0], [[np.nan, 0, 4], [0, 1, 1]])


def test_layers_and_weights_can_be_chosen(folder, tmp_path):
    for day in DATES:
        save_geotiff(folder / "evi" / f"{day}.tif", STACK[1])
        save_geotiff(folder / "scl" / f"{day}.tif", np.ones_like(CODES[0]))
    with pytest.raises(UserError, match=r"both dated 2020-11-16.*--layer"):
        read_series(folder)
    np.savez(tmp_path / "a.npz", ndvi=STACK, evi=STACK[[1] * 6], scl=CODES * 0 + 1, weight=np.ones(STACK.shape))
    for source in (folder, tmp_path / "a.npz"):
        series = read_series(source, Reading(layer="evi", quality_layer="scl", quality_weights=(1, 0.25)))
        np.testing.assert_allclose(series.frames[:, 0], STACK[[1] * 6] * 1e-4)
        assert (series.frames[:, 1] == 0.25).all()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"quality_bits": (0, 1, 2, 3, 4)}, [1, 0, 0, 0]),
        ({"quality_bits": (3, 4), "quality_weights": (1, 0, 0.5, 0)}, [1, 0, 0.5, 1]),
        ({"quality": False}, [1, 1, 1, 1]),
    ],
)
def test_a_bit_field_is_read_by_its_bits_or_left_alone(tmp_path, options, weights):
    clear, cloud, shadow, fill = 21824, 22280, 23888, 1
    stem = "LC08_L2SP_201032_20200101_20220823_02_T1"
    save_geotiff(tmp_path / f"{stem}_SR_B5.TIF", np.full((1, 4), 9000, np.uint16))
    save_geotiff(tmp_path / f"{stem}_QA_PIXEL.TIF", np.array([[clear, cloud, shadow, fill]], np.uint16))
    (tmp_path / f"{stem}_SR_B1.TIF").write_text("a layer that is not read may be damaged")
    assert read_series(tmp_path, Reading("SR_B5", **options)).frames[0, 1, 0].tolist() == weights
    with pytest.raises(UserError, match=r"21824 is not a quality code.*bit field.*--no-quality"):
        read_series(tmp_path, Reading("SR_B5"))


def test_bad_frames_are_listed_together_or_count_as_missing(folder, capsys):
    files = sorted(folder.glob("ndvi/*"))
    save_geotiff(files[0], STACK[0, :3])
    files[3].write_text("<html>")
    files[4].rename(folder / "ndvi/copy.tif")
    with pytest.raises(UserError, match=r"(?s)3 of 6 frames.*copy.tif has no date.*3x5 pixels.*a web page.*--skip-bad"):
        read_series(folder)
    with policy.reading(skip_bad=True):
        series = read_series(folder)
    assert "left out 3 of 6 frames" in capsys.readouterr().err
    assert np.isnan(series.frames[[0, 3, 4], 0]).all() and not series.frames[[0, 3, 4], 1].any()
    np.testing.assert_allclose(series.frames[[1, 2, 5], 0], STACK[[1, 2, 5]] * 1e-4)


def test_files_that_are_placed_alike_share_one_grid_unless_a_side_file_moves_one(folder):
    files = sorted(folder.glob("ndvi/*"))
    grids = [frame.raster().grid for frame in read_bands([*map(Band, files)])]
    assert all(grid is grids[0] for grid in grids) and grids[0].crs.to_epsg() == 32613
    Path(f"{files[3]}.aux.xml").write_text(
        "<PAMDataset><GeoTransform>0, 250, 0, 0, 0, -250</GeoTransform></PAMDataset>"
    )
    with pytest.raises(UserError, match=r"A2021001.* lies elsewhere"):
        read_series(folder)


def test_a_gap_is_named_or_filled(folder):
    next(folder.glob("ndvi/*A2021001*")).unlink()
    with pytest.raises(UserError, match=r"gap between 2020-12-18 and 2021-01-17.*--fill-gaps"):
        read_series(folder)
    series = read_series(folder, Reading(fill_gaps=True))
    assert series.dates == [*DATES[:3], date(2021, 1, 2), *DATES[4:]]
    assert not series.frames[3, 1].any()
    np.testing.assert_allclose(series.frames[4:, 0], STACK[4:] * 1e-4)


@pytest.mark.parametrize(
    ("name", "values", "options", "message"),
    [
        ("ndvi/*A2021001*", STACK[0, :3], {}, r"A2021001.* has 3x5 pixels, and .*A2020321.* 4x5"),
        ("ndvi/*A2021001*", STACK[0], {"east": 500_250.0}, r"A2021001.* lies elsewhere"),
        ("ndvi/*A2021001*", STACK[0] * 1e-4, {}, r"A2021001.* holds float64"),
        ("pixel*/2021-01-01*", CODES[0, :, :2], {}, r"2021-01-01.tif has 4x2 pixels"),
        ("pixel*/2021-01-01*", CODES[0] + 1, {}, r"2021-01-01.tif, row 0, column 3: 4 is not a quality code"),
        ("pixel*/2021-01-01*", None, {}, r"A2021001.* has no quality file dated 2021-01-01"),
    ],
)
def test_an_odd_frame_is_named(folder, name, values, options, message):
    path = next(folder.glob(name))
    path.unlink()
    if values is not None:
        save_geotiff(path, values, **options)
    with pytest.raises(UserError, match=message):
        read_series(folder)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": STACK[0]}, r"holds a \[4, 5\] of int16"),
        ({"a": STACK, "b": STACK}, "stacks a, b; say which is meant with --layer"),
        ({"a": STACK, "weight": STACK[:2]}, r"weight has shape \[2, 4, 5\]"),
        ({"a": STACK, "weight": np.ones((4, 5))}, r"weight has shape \[4, 5\]"),
        ({"a": STACK, "weight": -np.ones(STACK.shape)}, "frame 0, row 0, column 0: -1.0 is not a weight"),
        ({"a": STACK, "date": ["2020-01-01"]}, "6 frames, and dates of shape"),
        ({"a": STACK, "date": ["01/02/2020"] * 6}, "date of frame 0 is '01/02/2020'"),
        ({"a": STACK, "date": [*map(str, DATES[::-1])]}, "frame 1 is dated 2021-01-17"),
        ({"a": STACK, "date": DATES}, "array 'date'.*Python objects"),
    ],
)
def test_a_bad_stack_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=r"a\.npz.*" + message):
        read_series(tmp_path / "a.npz")


def test_a_short_array_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", STACK)
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-2])
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "a.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(UserError, match="not a complete"):
            read_series(tmp_path / name)


@pytest.mark.parametrize(
    "name",
    [
        "ndvi_2020_03_01",
        "2020.03.01",
        "LC08_L2SP_032042_20200301_20200822_02_T1",
        "S2A_20200301T173151",
        "MOD13Q1.061__250m_16_days_NDVI_doy2020061_aid0001",
        "MOD13Q1.061__250m_16_days_NDVI_doy2020061000000_aid0001",
        "MOD13Q1.A2020061.h08v06.061.20200411",
        "chirps-v2.0.2020.03",
        "ndvi_202003",
    ],
)
def test_dates_in_names(name):
    assert date_in_name(Path(f"{name}.tif")) == date(2020, 3, 1)


@pytest.mark.parametrize("name", ["frame_7", "2021-02-30", "A2021366", "A2021000", "01-02-2021"])
def test_names_without_a_sure_date_are_refused(name):
    with pytest.raises(UserError, match=name):
        date_in_name(Path(f"{name}.tif"))


@pytest.mark.parametrize(
    "dates",
    [
        composites(2019, 2024),
        composites(2019, 2024, step=8),
        [date(year, month, 15) for year in range(2019, 2025) for month in range(1, 13)],
        [date(year, month, day) for year in range(2019, 2022) for month in range(1, 13) for day in (1, 11, 21)],
        [date(2019, 1, 1) + timedelta(7 * week) for week in range(200)],
        [date(2019, 1, 1) + timedelta(day) for day in range(800)],
        [date(year, 1, 1) for year in range(1990, 2025)],
    ],
)
def test_calendars_have_no_gaps_and_go_on(dates):
    assert without_gaps(dates, Path("scene"), fill=False) == dates
    half = len(dates) // 2
    assert following(dates[:half], len(dates) - half) == dates[half:]
    for lost in range(1, 30):
        with pytest.raises(UserError, match=f"between {dates[lost - 1]} and {dates[lost + 1]}"):
            without_gaps(dates[:lost] + dates[lost + 1 :], Path("scene"), fill=False)
