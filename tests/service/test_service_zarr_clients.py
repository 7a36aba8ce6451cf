"""The Zarr routes, read by zarr-python, xarray and tensorstore."""

import itertools

import numpy as np
import pytest
from watched import READ_TOKEN, Metrics

import tensorwell as tw
from tensorwell_core.dtypes import BUILT_IN

pytestmark = pytest.mark.slow

OPTIONS = {"headers": {"Authorization": f"Bearer {READ_TOKEN}"}}
STALE = "410|reshape|byte chunk|[Ee]nd of|Not enough|[Cc]hecksum|gzip|Zlib|[Dd]igest|bool|Seek"
STANDARD = [row.name for row in BUILT_IN if row.numpy.isbuiltin == 1]


@pytest.fixture
def with_zarr(guarded):
    zarr = pytest.importorskip("zarr")
    return lambda path: zarr.open(guarded.url + path, mode="r", storage_options=OPTIONS)


@pytest.fixture
def with_tensorstore(guarded):
    tensorstore = pytest.importorskip("tensorstore")
    headers = [f"Authorization: Bearer {READ_TOKEN}"]
    kvstore = {"driver": "http", "base_url": guarded.url, "headers": headers}
    return lambda path: tensorstore.open(
        {"driver": "zarr3", "kvstore": kvstore | {"path": f"{path}/"}}
    ).result()


@pytest.fixture
def with_xarray(guarded):
    xarray = pytest.importorskip("xarray")
    return lambda path: xarray.open_zarr(guarded.url + path, storage_options=OPTIONS, chunks=None)


@pytest.fixture(params=["with_zarr", "with_tensorstore"])
def open_array(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("dtype", STANDARD)
def test_every_standard_dtype(owner, open_array, dtype):
    data = np.random.default_rng(0).integers(0, 100, (3, 41, 70)).astype(dtype)
    owner.put("x", data)
    np.testing.assert_array_equal(np.asarray(open_array("/zarr/x")), data, strict=True)


@pytest.mark.parametrize("shape", [(), (0, 2), (300_001,)], ids=str)
def test_odd_shapes_and_names(owner, open_array, shape):
    x = owner.rand(shape, name="a b/é")
    np.testing.assert_array_equal(np.asarray(open_array("/zarr/a b/é")), x.numpy())


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "datetime64[10s]", "timedelta64[s]", "U3"])
def test_zarr_reads_times_and_strings(owner, with_zarr, dtype):
    data = np.array([0, 7, 365]).astype(dtype)
    owner.put("x", data)
    np.testing.assert_array_equal(with_zarr("/zarr/x")[:], data, strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_tensorstore_reads_the_small_floats(owner, with_tensorstore, dtype):
    owner.tensor([0, 1, 2, 3], dtype=dtype, name="x")
    assert np.asarray(with_tensorstore("/zarr/x")).astype(float).tolist() == [0, 1, 2, 3]


def test_the_live_address_shows_writes_and_replacements(owner, open_array):
    owner.zeros(5, 3, name="x")
    opened = open_array("/zarr/x")
    x = owner.put("x", np.ones((5, 3), "float32"))
    assert np.asarray(opened).tolist() == [[1] * 3] * 5
    x.fill_(2)
    assert np.asarray(opened).tolist() == [[2] * 3] * 5


@pytest.mark.parametrize(("row", "most"), [((), 200_000), ((3,), 50_000), ((90, 180), 200)])
def test_a_live_array_outlasts_every_append(owner, open_array, row, most):
    data = np.random.default_rng(0).random((most, *row), "float32")
    x, readers = owner.empty(0, *row, name="x"), {}
    for rows in (1, 2, 5, most // 3, most):
        x.append_(data[len(x) : rows])
        readers[rows] = open_array("/zarr/x")
    for rows, opened in readers.items():
        np.testing.assert_array_equal(np.asarray(opened), data[:rows], strict=True)


def test_rows_that_a_live_tensor_has_lost_read_as_never_written(owner, open_array):
    x = owner.ones(3, name="x")
    opened = open_array("/zarr/x")
    x.resize_(2)
    np.testing.assert_array_equal(np.asarray(opened), [1, 1, np.nan])


@pytest.mark.parametrize("rows", [3, 5, 50_000])
def test_a_live_member_fails_once_it_has_other_rows(owner, open_array, rows):
    owner.put_group("group", {"x": np.ones((4, 6))})
    opened = open_array("/zarr/group/x")
    owner.put_group("group", {"x": np.ones((rows, 6))})
    with pytest.raises(Exception, match=STALE):
        np.asarray(opened)


@pytest.mark.parametrize("change", ["delete", "write"])
def test_a_reader_fails_instead_of_making_up_values(owner, open_array, change):
    x = owner.ones(5, 3, name="x")
    opened = open_array(f"/zarr-at/{x.version}/x" if change == "write" else "/zarr/x")
    if change == "delete":
        owner.delete("x")
    else:
        x.fill_(2)
    with pytest.raises(Exception, match="410"):
        np.asarray(opened)


@pytest.mark.parametrize("name", ["x", "group/x"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4, 6), "int32"),
        ((4, 3), "float64"),
        ((6, 4), "float32"),
        ((4, 5), "float32"),
        ((24,), "float32"),
    ],
    ids=str,
)
def test_a_live_array_fails_once_it_has_another_dtype_or_row(owner, open_array, name, shape, dtype):
    def put(data):
        owner.put("x", data)
        owner.put_group("group", {"x": data})

    put(np.ones((4, 6), "float32"))
    opened = open_array(f"/zarr/{name}")
    put(np.ones(shape, dtype))
    with pytest.raises(Exception, match=STALE):
        np.asarray(opened)
    np.testing.assert_array_equal(np.asarray(open_array(f"/zarr/{name}")), np.ones(shape, dtype))


@pytest.mark.parametrize("shape", [(), (3,)], ids=str)
def test_no_dtype_is_taken_for_another(owner, open_array, shape):
    readers = {}
    for dtype in STANDARD:
        owner.put("x", np.ones(shape, dtype))
        readers[dtype] = open_array("/zarr/x")
    for dtype in [*STANDARD, "datetime64[s]", "U1"]:
        owner.put("x", np.ones(shape, "int64").astype(dtype))
        for opened_as, opened in readers.items():
            if opened_as == dtype:
                np.testing.assert_array_equal(np.asarray(opened), np.ones(shape, dtype))
            else:
                with pytest.raises(Exception, match=STALE):
                    np.asarray(opened)


def test_no_shape_is_taken_for_another_of_as_many_elements(owner, open_array):
    shapes, readers = [*itertools.permutations((1, 2, 6)), (2, 2, 3), (1, 3, 4)], {}
    for shape in shapes:
        owner.put_group("g", {"x": np.ones(shape)})
        readers[shape] = open_array("/zarr/g/x")
    for shape, opened_as in itertools.permutations(shapes, 2):
        owner.put_group("g", {"x": np.ones(shape)})
        with pytest.raises(Exception, match=STALE):
            np.asarray(readers[opened_as])


def test_no_time_or_string_is_taken_for_another(owner, with_zarr):
    for old, new in itertools.permutations(["M8[s]", "M8[10s]", "m8[s]", "U2", "int64"], 2):
        owner.put("x", np.array(1).astype(old))
        opened = with_zarr("/zarr/x")
        owner.put("x", np.array(1).astype(new))
        with pytest.raises(Exception, match=STALE):
            opened[...]


@pytest.mark.parametrize("shape", [(365, 90, 180), (2000, 32, 32), (12, 512, 512)], ids=str)
@pytest.mark.parametrize("live", [True, False])
def test_one_pixels_series_moves_a_small_part(guarded, owner, open_array, shape, live):
    x = owner.rand(shape, name="x")
    opened = open_array("/zarr/x" if live else f"/zarr-at/{x.version}/x")
    with guarded.http() as http:
        before = Metrics(http)("transferred_bytes_total", direction="out")
        series = np.asarray(opened[:, 20, 30])
        moved = Metrics(http)("transferred_bytes_total", direction="out") - before
    np.testing.assert_array_equal(series, x.numpy()[:, 20, 30])
    assert moved < x.nbytes / 10


def test_a_group_and_a_prefix_open_as_groups(owner, with_zarr, with_xarray):
    members = {"t": np.arange(24.0).reshape(2, 3, 4), "mask": np.eye(3, dtype=bool)}
    group = owner.put_group("runs/1", members | {"inner/w": np.ones(2)})
    assert with_zarr("/zarr/runs")["1/inner/w"][:].tolist() == [1, 1]
    assert list(with_zarr("/zarr")) == ["runs"]
    dataset = with_xarray(f"/zarr-at/{group.version}/runs/1")
    for key, data in members.items():
        np.testing.assert_array_equal(dataset[key].values, data, strict=True)


def test_xarray_takes_a_tensors_dims_and_attributes(owner, with_xarray):
    attrs = {"dims": ["time", "y"], "units": "mm"}
    x = owner.rand(3, 2, name="weather/rain", attrs=attrs)
    owner.put("weather/y", np.array([10, 20]), attrs={"dims": ["y"]})
    rain = with_xarray("/zarr/weather")["rain"]
    assert (rain.dims, rain.attrs["units"]) == (("time", "y"), "mm")
    np.testing.assert_array_equal(rain.sel(y=20), x.numpy()[:, 1])


@pytest.mark.parametrize(
    "dims", [["time", "y"], {"rain": ["time", "y"], "time": ["time"]}], ids=["list", "by key"]
)
def test_xarray_takes_a_groups_dims(owner, with_xarray, dims):
    days = np.array(["2027-01-01", "2027-01-02", "2027-01-03"], "datetime64[s]")
    members = {"rain": np.arange(6.0).reshape(3, 2), "time": days}
    group = owner.put_group("weather", members, attrs={"dims": dims})
    weather = with_xarray(f"/zarr-at/{group.version}/weather")
    assert (dict(weather.sizes), list(weather.coords)) == ({"time": 3, "y": 2}, ["time"])
    assert weather["rain"].sel(time="2027-01-02").values.tolist() == [2, 3]


def test_a_state_opens_as_its_arrays(owner, with_xarray):
    owner.put_state("run", {"w": np.ones(2), "step": 7, "lines": tw.records(["a"])})
    assert list(with_xarray("/zarr/run")) == ["w"]


def test_a_token_of_a_prefix_opens_that_prefix(guarded, owner, scoped):
    owner.ones(2, name="team/x")
    options = {"headers": {"Authorization": f"Bearer {scoped('team/')}"}}
    zarr = pytest.importorskip("zarr")
    team = zarr.open(f"{guarded.url}/zarr/team", mode="r", storage_options=options)
    assert team["x"][:].tolist() == [1, 1]
