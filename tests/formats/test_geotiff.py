import shutil
from datetime import date

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from samplewise.errors import UserError
from samplewise.formats.rasters import Reading, read_series
from samplewise.formats.rasters.gdal import write_geotiff
from tests.formats.raster_files import PLACE, save_geotiff, save_with_gdal

VALUES = np.arange(-10, 20, dtype=np.int16).reshape(5, 6)
VALID = VALUES > 0
UNSCALED = Reading(scale=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "2020-01-01.tif"


def assert_frame(path, expected, reading=UNSCALED):
    values, weights = read_series(path, reading).frames[0]
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    np.testing.assert_array_equal(weights, ~np.isnan(expected))


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": None}, {"compression": "zstd", "predictor": True}, {"tile": (16, 16)}, {"byteorder": ">"}],
)
@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "float64"])
def test_reads_each_layout(path, options, dtype):
    assert_frame(save_geotiff(path, VALUES.astype(dtype), nodata=-9, **options), np.where(VALUES == -9, np.nan, VALUES))


def test_writing_keeps_the_georeferencing(path, tmp_path):
    write_geotiff(tmp_path / "b.tif", VALUES / np.float32(4), read_series(save_geotiff(path, VALUES)).grid)
    with Image.open(tmp_path / "b.tif") as independent:
        np.testing.assert_array_equal(independent, VALUES / 4)
        assert independent.tag_v2[42113] == "nan"
        assert independent.tag_v2[33550] + independent.tag_v2[33922] == (250, 250, 0, 0, 0, 0, 500_000, 2_900_000, 0)
        assert 32613 in independent.tag_v2[34735]


def test_control_points_are_kept(path, tmp_path):
    points = [rasterio.control.GroundControlPoint(*each) for each in [(0, 0, 7, 9), (0, 5, 8, 9), (4, 0, 7, 8)]]
    save_with_gdal(path, VALUES[None], transform=None, gcps=points)
    write_geotiff(tmp_path / "b.tif", VALUES / np.float32(4), read_series(path).grid)
    with rasterio.open(tmp_path / "b.tif") as written:
        assert [(point.x, point.y) for point in written.gcps[0]] == [(7, 9), (8, 9), (7, 8)]


def test_each_file_has_its_own_scale_and_offset_unless_one_is_given(path):
    save_with_gdal(path, VALUES[None], attributes={"scales": [0.5], "offsets": [3]})
    save_with_gdal(path.with_stem("2020-01-02"), 2 * VALUES[None], attributes={"scales": [0.25], "offsets": [3]})
    series = read_series(path.parent)
    np.testing.assert_array_equal(series.frames[:, 0], [VALUES / 2 + 3] * 2)
    assert (series.scaling, series.scale_is) == ((0.5, 3), "stated in the files")
    assert_frame(path, VALUES * 2, Reading(scale=2))
    assert_frame(path, VALUES / 2 - 1, Reading(offset=-1))
    save_with_gdal(path.with_stem("2020-01-03"), VALUES[None])
    with pytest.raises(UserError, match=r"only one of .*2020-01-03.* states a scale"):
        read_series(path.parent)


def test_the_scale_that_modis_states_is_a_divisor(path):
    series = read_series(save_with_gdal(path, VALUES[None], attributes={"scales": [10_000]}))
    np.testing.assert_allclose(series.frames[0, 0], VALUES / 10_000, rtol=1e-6)


@pytest.mark.parametrize("internal", [True, False])
def test_a_mask_hides_pixels(path, internal):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal):
        save_with_gdal(path, VALUES[None], mask=VALID, nodata=5)
    assert path.with_suffix(".tif.msk").exists() != internal
    assert_frame(path, np.where(VALID & (VALUES != 5), VALUES, np.nan))


def test_an_alpha_band_hides_pixels(path):
    save_with_gdal(path, np.stack([VALUES, 255 * VALID], dtype=np.int16), alpha="YES")
    assert_frame(path, np.where(VALID, VALUES, np.nan))


def test_what_lerc_leaves_out_is_missing(path):
    values = np.where(VALID, VALUES, np.nan).astype(np.float32)
    assert_frame(save_with_gdal(path, values[None], compress="lerc"), values)


@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -3000), ("float32", np.finfo("float32").min)])
def test_the_blocks_that_a_sparse_file_leaves_out_are_missing(path, dtype, nodata):
    values = np.full((32, 32), nodata, dtype)
    values[16:] = 7
    save_with_gdal(path, values[None], nodata=nodata, sparse_ok=True, tiled=True, blockxsize=16, blockysize=16)
    with tifffile.TiffFile(path) as file:
        assert file.pages.first.databytecounts[:2] == (0, 0)
    assert_frame(path, np.where(values == 7, 7, np.nan))


def test_a_world_file_and_side_metadata_are_read(path):
    tifffile.imwrite(path, VALUES)
    path.with_suffix(".tfw").write_text("30\n0\n0\n-30\n115\n885\n")
    band = '<PAMRasterBand band="1"><NoDataValue>4</NoDataValue><Scale>2</Scale></PAMRasterBand>'
    path.with_suffix(".tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert read_series(path).grid.transform == (30, 0, 100, 0, -30, 900)
    assert_frame(path, np.where(VALUES == 4, np.nan, 2 * VALUES), Reading())


def test_the_same_numbers_in_another_zone_lie_elsewhere(path):
    save_with_gdal(path, VALUES[None])
    save_with_gdal(path.with_stem("2020-01-02"), VALUES[None], crs="EPSG:32614")
    with pytest.raises(UserError, match="lies elsewhere"):
        read_series(path.parent)


def test_a_band_per_date_with_its_quality_band(tmp_path):
    """As Earth Engine exports a collection."""
    names = [f"2020_{month:02}_01_{layer}" for month in (2, 1, 3) for layer in ("NDVI", "EVI", "SummaryQA")]
    bands = np.stack([np.full_like(VALUES, n) for month in (2, 1, 3) for n in (month, 9, month - 1)])
    path = save_with_gdal(tmp_path / "qa.tif", bands, attributes={"descriptions": names})
    series = read_series(path, Reading(layer="ndvi", scale=1))
    assert series.dates == [date(2020, month, 1) for month in (1, 2, 3)]
    assert series.frames[:, :, 0, 0].tolist() == [[1, 1], [2, 0.5], [3, 0]]
    with pytest.raises(UserError, match=r"band 1 and .*band 2 are both dated.*--layer.*'NDVI'"):
        read_series(path)


def test_bands_with_no_dates_are_frames_in_a_file_and_layers_in_a_folder(path, monkeypatch):
    monkeypatch.setattr("samplewise.formats.rasters.bands._BYTES_AT_ONCE", 2 * 8 * VALUES.size)
    bands = np.stack([VALUES + n for n in range(5)])
    series = read_series(save_with_gdal(path, bands), UNSCALED)
    np.testing.assert_array_equal(series.frames[:, 0], bands)
    assert series.dates is None
    shutil.copy(path, path.with_stem("2020-01-02"))
    np.testing.assert_array_equal(read_series(path.parent, Reading("band 2", scale=1)).frames[:, 0], bands[[1, 1]])


def test_overviews_are_passed_over(path):
    tifffile.imwrite(save_geotiff(path, VALUES), VALUES[::2, ::2], append=True, subfiletype=1, metadata=None)
    assert_frame(path, VALUES)


@pytest.mark.parametrize(
    ("shape", "photometric", "message"),
    [((5, 6, 3), "rgb", "3 bands of colours"), ((3, 5, 6), "minisblack", "3 pages")],
)
def test_colours_and_pages_are_refused(path, shape, photometric, message):
    with pytest.raises(UserError, match=rf"01\.tif has {message}"):
        read_series(save_geotiff(path, np.zeros(shape, np.uint8), photometric=photometric))


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_a_file_cut_anywhere_is_refused(path, compression):
    whole = save_geotiff(path, VALUES, nodata=-32768, compression=compression).read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"01\.tif"):
            read_series(path)


def test_a_tag_that_cannot_be_read_is_not_passed_over(path):
    with tifffile.TiffFile(save_geotiff(path, VALUES, nodata=-3000)) as file:
        pointer = file.pages.first.tags[42113].offset + 8
    whole = path.read_bytes()
    path.write_bytes(whole[:pointer] + (10**6).to_bytes(4, "little") + whole[pointer + 4 :])
    with pytest.raises(UserError, match="GDALNoDataValue"):
        read_series(path)


@pytest.mark.parametrize(("side", "message"), [(100_000, "claims 10,000,000,000 pixels"), (4000, "unpacks to")])
def test_small_files_that_claim_too_much_are_refused(tmp_path, side, message):
    layout = {"height": side, "width": side, "count": 1, "dtype": "float64", "blockysize": side // 100}
    for year in range(2000, 2010):
        rasterio.open(tmp_path / f"{year}.tif", "w", "GTiff", sparse_ok=True, **layout, **PLACE).close()
    with pytest.raises(UserError, match=f"{message}.*--raise-limits"):
        read_series(tmp_path)


def virtual_raster(source):
    named = f"<SimpleSource><SourceFilename>{source}</SourceFilename></SimpleSource>"
    band = f'<VRTRasterBand dataType="Int16">{named}</VRTRasterBand>'
    return f'<VRTDataset rasterXSize="6" rasterYSize="5">{band}</VRTDataset>'


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("name", ["2020-01-01.tif", "2020-01-01.nc", "2020-01-01.tif.msk", "2020-01-01.aux"])
def test_a_file_that_names_another_is_not_followed(path, name):
    other = path.with_name(name)
    save_geotiff(path, VALUES)
    other.write_text(virtual_raster(save_geotiff(path.with_name("private"), VALUES)))
    with rasterio.open(other) as unguarded:
        np.testing.assert_array_equal(unguarded.read(1), VALUES)
    with pytest.raises(UserError, match=name):
        read_series(other if other.suffix == ".nc" else path)


def test_a_name_is_never_read_as_an_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_frame(save_geotiff(tmp_path / "zip:" / "2020.tif", VALUES).relative_to(tmp_path), VALUES)


def test_a_picture_under_a_geotiffs_name_is_called_what_it_is(path):
    Image.new("L", (6, 5)).save(path, "png")
    with pytest.raises(UserError, match=r"is a picture \(PNG\), not a GeoTIFF"):
        read_series(path)
