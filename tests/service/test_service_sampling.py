"""What the dashboard asks of the service."""

import math
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from harness import GiB, eventually
from tensorwell_core.dtypes import BUILT_IN
from tensorwell_service.dashboard.sampling import EXACT_UP_TO


@pytest.fixture
def client(guarded):
    with guarded.http() as http:
        yield http


@pytest.fixture
def preview(client):
    def ask(name="x", **query):
        response = client.get(f"/v1/dashboard/preview/{quote(name)}", params=query)
        assert response.status_code < 500
        return response.json()

    return ask


@pytest.fixture
def names(client):
    def ask(**query):
        page = client.get("/v1/dashboard/names", params=query).json()
        return [item["name"] for item in page["items"]], page["cursor"]

    return ask


def test_a_small_tensor_is_shown_exactly(owner, preview):
    x = owner.empty(2, 3, name="x")
    x[0] = np.array([1, -math.inf, -math.nan], "float32")
    x[1, 0] = 3
    shown = preview()
    assert not shown["sampled"]
    counts = {"numel": 6, "unwritten": 2, "nans": 3}
    assert shown["stats"] == {"min": "-inf", "max": 3, "mean": "-inf", **counts}
    assert shown["map"]["cells"] == [[1, "-inf", "nan"], [3, None, None]]
    assert shown["histogram"]["counts"] == [1, *[0] * 46, 1]


@pytest.mark.parametrize("dtype", [row.name for row in BUILT_IN])
def test_every_dtype_shows_what_was_never_written(owner, preview, dtype):
    owner.empty(3, dtype=dtype, name="x")[:2].fill_(1)
    shown = preview()
    assert shown["map"]["cells"] == [[1, 1, 1 if dtype == "bool" else None]]
    assert shown["histogram"]["counts"] == [3 if dtype == "bool" else 2]


@settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    arrays.arrays(
        st.sampled_from(["float64", "float16", "int64", "uint64", "int8", "complex128"]),
        arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4),
    )
)
def test_the_histogram_counts_each_finite_written_element_once(owner, preview, array):
    owner.put("x", array)
    if array.dtype.kind in "iu":
        counted = array[array != np.iinfo(array.dtype).max]
    else:
        with np.errstate(all="ignore"):
            values = np.abs(array) if array.dtype.kind == "c" else array
        counted = np.asarray(values)[np.isfinite(values)]
    histogram = preview()["histogram"]
    if not counted.size:
        assert histogram is None
        return
    assert sum(histogram["counts"]) == counted.size
    assert (histogram["low"], histogram["high"]) == (counted.min().item(), counted.max().item())
    assert histogram["counts"][0] > 0 < histogram["counts"][-1]


def test_the_histogram_is_numpys(owner, preview):
    data = np.random.default_rng(0).normal(size=5000)
    owner.put("x", data)
    assert preview()["histogram"]["counts"] == np.histogram(data, 48)[0].tolist()


def test_a_large_tensor_is_sampled_fairly_and_mapped_from_corner_to_corner(owner, preview):
    x = owner.empty(2048, 1024, name="x")
    x[:1536] = np.arange(1024, dtype="float32")
    shown = preview()
    stats, cells = shown["stats"], shown["map"]["cells"]
    assert shown["sampled"]
    assert stats["numel"] < EXACT_UP_TO
    assert stats["unwritten"] / stats["numel"] == 0.25
    assert stats["mean"] == pytest.approx(511.5, rel=0.05)
    assert cells[0] == shown["map"]["columns"]
    assert (cells[0][-1], shown["map"]["rows"][-1]) == (1023, 2047)
    assert [set(row) == {None} for row in cells] == [row >= 1536 for row in shown["map"]["rows"]]


@pytest.mark.parametrize(
    "shape", [(10 * GiB // 16, 4), (1 << 54, 4), (*[2] * 50, *[1] * 13, 4)], ids=len
)
def test_a_tensor_far_too_large_to_visit_opens(owner, preview, shape):
    owner.link("x", owner.arange(4, dtype="float32").expand(shape))
    stats = preview()["stats"]
    assert (stats["min"], stats["max"], stats["mean"]) == (0, 3, 1.5)


@pytest.mark.parametrize(
    ("shape", "index"),
    [((8, 6, 3), ":, :, 0"), ((3, 8, 6), "0, :, :"), ((9, 3, 5, 5), "0, 0, :, :"), ((), "")],
)
def test_the_first_slice_shows_an_image_whichever_way_its_channels_lie(
    owner, preview, shape, index
):
    owner.zeros(shape, name="x")
    assert preview()["map"]["index"] == index


@pytest.mark.parametrize("index", ["1, :, 1:3", " [1,:,1:3] ", "1:2, ..., 1:3"])
def test_any_slice_of_a_strided_tensor(owner, preview, index):
    data = np.arange(24).reshape(4, 3, 2)
    owner.link("x", owner.tensor(data).permute(2, 1, 0))
    assert preview(index=index)["map"]["cells"] == data.T[1, :, 1:3].tolist()


def test_members_and_tensors_on_disk_open(owner, preview):
    owner.put_group("a b", {"first": np.zeros(3), "c?d#": np.array([4, 5])})
    owner.full((2,), 6, name="x", device="disk")
    assert preview("a b/c?d#")["map"]["cells"] == [[4, 5]]
    assert preview()["map"]["cells"] == [[6, 6]]


def test_what_cannot_be_shown_says_why(owner, preview):
    owner.empty(2, device="meta", name="meta")
    owner.empty(2, deferred=True, name="deferred")
    owner.zeros(2, name="x")
    assert "no data" in preview("meta")["detail"]
    assert "first write" in preview("deferred")["detail"]
    assert preview("missing")["status"] == 404
    for index in ("5", "0,0", "one", "::0", "[0],[1]"):
        assert preview(index=index)["status"] == 400


def test_search_finds_any_part_in_any_case_and_takes_it_literally(owner, names):
    for name in ("Straße/Weights", "a_b", "axb", "100%"):
        owner.zeros(1, name=name)
    owner.put_group("model", {"weight": np.zeros(1)})
    assert names(search="WEIGHT")[0] == ["Straße/Weights", "model/weight"]
    assert names(search="STRASSE")[0] == ["Straße/Weights"]
    assert (names(search="_")[0], names(search="%")[0]) == (["a_b"], ["100%"])
    assert names(search="ode", kind="group") == (["model"], None)
    assert names(search="' OR 1 --") == ([], None)


def test_search_pages_through_all_names(owner, names):
    owner.put_group("many", {f"{number:04}": np.zeros(1) for number in range(2500)})
    found, cursor = [], ""
    while cursor is not None:
        page, cursor = names(search="99", limit=10, cursor=cursor)
        found += page
    assert found == [f"many/{number:04}" for number in range(2500) if "99" in f"{number:04}"]


def test_an_expired_name_is_not_found(owner, names):
    owner.zeros(1, name="brief", ttl=0.01)
    eventually(lambda: "brief" not in owner)
    assert names() == ([], None)
