"""What the dashboard asks of the service."""

import math
import threading
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from harness import GiB, KiB, MiB, eventually
from tensorwell_core.dtypes import BUILT_IN
from tensorwell_service.dashboard.figures import SAMPLED_ABOVE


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
def listing(client):
    return lambda **query: client.get("/v1/dashboard/names", params=query).json()


@pytest.fixture
def names(listing):
    return lambda **query: [item["name"] for item in listing(order="name", **query)["items"]]


def test_a_small_tensor_is_shown_exactly(owner, preview):
    x = owner.empty(2, 3, name="x")
    x[0] = np.array([1, -math.inf, -math.nan], "float32")
    x[1, 0] = 3
    shown = preview()
    assert shown["values"]["exact"]
    counts = {"numel": 6, "unwritten": 2, "nans": 3}
    assert shown["values"]["stats"] == {"min": "-inf", "max": 3, "mean": "-inf", **counts}
    assert shown["slice"]["cells"] == [[1, "-inf", "nan"], [3, None, None]]
    assert shown["values"]["histogram"]["counts"] == [1, *[0] * 46, 1]


@pytest.mark.parametrize("dtype", [row.name for row in BUILT_IN])
def test_every_dtype_shows_what_was_never_written(owner, preview, dtype):
    owner.empty(3, dtype=dtype, name="x")[:2].fill_(1)
    shown = preview()
    assert shown["slice"]["cells"] == [[1, 1, 1 if dtype == "bool" else None]]
    assert shown["values"]["histogram"]["counts"] == [3 if dtype == "bool" else 2]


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
    histogram = preview().get("values", {}).get("histogram")
    if not counted.size:
        assert histogram is None
        return
    assert sum(histogram["counts"]) == counted.size
    assert (histogram["low"], histogram["high"]) == (counted.min().item(), counted.max().item())
    assert histogram["counts"][0] > 0 < histogram["counts"][-1]


def test_the_histogram_is_numpys(owner, preview):
    data = np.random.default_rng(0).normal(size=5000)
    owner.put("x", data)
    assert preview()["values"]["histogram"]["counts"] == np.histogram(data, 48)[0].tolist()


def test_a_large_tensor_is_sampled_fairly_and_mapped_from_corner_to_corner(owner, preview):
    x = owner.empty(2048, 1024, name="x", device="disk")
    x[:1536] = np.arange(1024, dtype="float32")
    shown = preview()
    stats, cells = shown["values"]["stats"], shown["slice"]["cells"]
    assert not shown["values"]["exact"]
    assert stats["numel"] < SAMPLED_ABOVE
    assert stats["unwritten"] / stats["numel"] == 0.25
    assert stats["mean"] == pytest.approx(511.5, rel=0.05)
    assert cells[0] == shown["slice"]["columns"]
    assert (cells[0][-1], shown["slice"]["rows"][-1]) == (1023, 2047)
    assert [set(row) == {None} for row in cells] == [row >= 1536 for row in shown["slice"]["rows"]]


@pytest.mark.parametrize(
    "shape", [(10 * GiB // 16, 4), (1 << 54, 4), (*[2] * 50, *[1] * 13, 4)], ids=len
)
def test_a_tensor_far_too_large_to_visit_opens(owner, preview, shape):
    owner.link("x", owner.arange(4, dtype="float32").expand(shape))
    values = preview(exact=True)["values"]
    assert not values["can_be_exact"]
    assert [values["stats"][figure] for figure in ("min", "max", "mean")] == [0, 3, 1.5]


@pytest.mark.parametrize(("side", "asked"), [(2000, False), (4100, True)])
def test_rare_values_are_found_at_once_or_on_request(owner, preview, side, asked):
    x = owner.zeros(side, side, name="x")
    x[3, 5], x[1777, 9] = 1e6, math.nan
    assert preview()["values"]["exact"] != asked
    stats = preview(exact=asked)["values"]["stats"]
    assert (stats["max"], stats["nans"]) == (1e6, 1)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "uint64"])
def test_never_written_integers_are_only_counted(owner, preview, dtype):
    x = owner.empty(3_000_000, dtype=dtype, name="x")
    assert preview()["values"]["stats"]["max"] is None
    x[0], x[-2:] = 1, 4
    stats = preview()["values"]["stats"]
    assert (stats["min"], stats["max"], stats["mean"], stats["unwritten"]) == (1, 4, 3, 2_999_997)


def test_the_layout_and_the_values_are_of_one_version(owner, preview):
    done = threading.Event()

    def replace():
        while not done.is_set():
            for size in range(1, 9):
                owner.put("x", np.full(size, size))

    owner.put("x", np.ones(1))
    writer = threading.Thread(target=replace)
    writer.start()
    try:
        for shown in [preview() for _ in range(30)]:
            [size] = shown["metadata"]["shape"]
            assert shown["values"]["stats"]["max"] == size
            assert shown["slice"]["cells"] == [[size] * size]
    finally:
        done.set()
        writer.join()


@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "is_image"),
    [
        ((8, 6, 3), "uint8", [0, 1, 2], True),
        ((8, 6, 4), "uint8", [0, 1, 2], True),
        ((9, 3, 5, 5), "float32", [2, 3, 1], True),
        ((9, 28, 28), "uint8", [1, 2, None], True),
        ((8, 6, 3), "int32", [0, 1, None], False),
        ((4, 8, 6), "float32", [1, 2, None], False),
        ((8, 3, 4, 4), "float32", [2, 3, None], False),
        ((1000, 16), "uint8", [0, 1, None], False),
        ((), "uint8", [None, None, None], False),
    ],
)
def test_the_first_slice_is_an_image_or_the_last_two_dimensions(
    owner, preview, shape, dtype, axes, is_image
):
    owner.zeros(shape, dtype=dtype, name="x")
    shown = preview()["slice"]
    assert (list(shown["axes"].values()), shown["is_image"]) == (axes, is_image)


def test_an_images_white_is_a_value(owner, preview):
    image = np.random.default_rng(0).choice(np.array([0, 9, 255], "uint8"), (3, 6, 5))
    owner.put("x", image)
    shown = preview()
    assert shown["slice"]["cells"] == image.transpose(1, 2, 0).tolist()
    assert shown["values"]["stats"]["max"] == 255


@pytest.mark.parametrize(
    "index", ["[1,2],0", "[2,-3,2], 1:, 3", "1, 2:, 1::2", "None,...,-1", "[1]"]
)
def test_a_slices_positions_are_those_in_the_tensor(owner, preview, index):
    data = np.arange(3 * 7 * 6).reshape(3, 7, 6)
    owner.put("x", data)
    shown = preview(index=index)["slice"]
    assert sorted(np.ravel(shown["cells"])) == sorted(eval(f"data[{index}]").ravel())
    for row, line in zip(shown["rows"], shown["cells"], strict=True):
        for column, cell in zip(shown["columns"], line, strict=True):
            drawn = {shown["axes"]["rows"]: row, shown["axes"]["columns"]: column}
            assert cell == data[tuple(drawn.get(dim, at) for dim, at in enumerate(shown["at"]))]


@pytest.mark.parametrize("index", ["1, :, 1:3", " [1,:,1:3] ", "1:2, ..., 1:3"])
def test_any_slice_of_a_strided_tensor(owner, preview, index):
    data = np.arange(24).reshape(4, 3, 2)
    owner.link("x", owner.tensor(data).permute(2, 1, 0))
    assert preview(index=index)["slice"]["cells"] == data.T[1, :, 1:3].tolist()


def test_members_and_tensors_on_disk_open(owner, preview):
    owner.put_group("a b", {"first": np.zeros(3), "c?d#": np.array([4, 5])})
    owner.full((2,), 6, name="x", device="disk")
    assert preview("a b/c?d#")["slice"]["cells"] == [[4, 5]]
    assert preview()["slice"]["cells"] == [[6, 6]]


def test_what_cannot_be_shown_says_why(owner, preview):
    owner.empty(2, device="meta", name="meta")
    owner.empty(2, deferred=True, name="deferred")
    owner.zeros(2, name="x")
    assert "no data" in preview("meta")["note"]
    assert "first write" in preview("deferred")["note"]
    assert preview("missing")["status"] == 404
    for index in ("5", "0,0", "one", "::0", "[0],[1]", "[[0]](1,1)", "0:0"):
        assert preview(index=index)["slice"].keys() == {"error"}


def test_the_tree_totals_the_memory_held_largest_first(owner, listing):
    owner.empty(8 * MiB, dtype="uint8", name="shrunk").resize_(1)
    x = owner.zeros(MiB, name="a/b/x")
    owner.link("a/view", x[:10])
    owner.zeros(1, name="a/small")
    owner.zeros(1, name="a")
    owner.zeros(KiB, name="file", device="disk")
    owner.empty(GiB, name="meta", device="meta")
    tied = np.zeros(MiB, "uint8")
    owner.put_group("model", {"in/w": tied, "in/tied": tied, "out": np.zeros(4 * KiB, "uint8")})

    def rows(prefix):
        fields = ("name", "kind", "tensors", "held")
        return [tuple(map(item.get, fields)) for item in listing(prefix=prefix)["items"]]

    assert rows("") == [
        ("shrunk", "tensor", 1, 8 * MiB),
        ("a/", "prefix", 3, 4 * MiB + 4 * KiB),
        ("model", "group", 3, MiB + 4 * KiB),
        ("a", "tensor", 1, 4 * KiB),
        ("file", "tensor", 1, 0),
        ("meta", "tensor", 1, 0),
    ]
    assert listing()["total"]["held"] == owner.usage().named
    assert listing()["total"]["tensors"] == owner.usage().tensors
    assert listing()["total"]["disk"] >= 4 * KiB
    assert [held for *_, held in rows("a/")] == [4 * MiB, 4 * MiB, 4 * KiB]
    assert rows("model/") == [("model/in/", "prefix", 2, MiB), ("model/out", "tensor", 1, 4 * KiB)]


def test_a_link_to_a_member_keeps_its_whole_group(owner, listing):
    group = owner.put_group("g", {"large": np.zeros(MiB, "uint8"), "small": np.zeros(1)})
    owner.link("x", group["small"])
    owner.delete_group("g")
    assert listing()["items"][0]["held"] == owner.usage().named > MiB


def test_search_finds_any_part_in_any_case_and_takes_it_literally(owner, names):
    for name in ("Straße/Weights", "a_b", "axb", "100%"):
        owner.zeros(1, name=name)
    owner.put_group("model", {"weight": np.zeros(1)})
    assert names(search="WEIGHT") == ["Straße/Weights", "model/weight"]
    assert names(search="STRASSE") == ["Straße/Weights"]
    assert (names(search="_"), names(search="%")) == (["a_b"], ["100%"])
    assert names(search="ode") == ["model", "model/weight"]
    assert names(search="ode", kind="group") == names(kind="group") == ["model"]
    assert names(search="' OR 1 --") == []


def test_matches_are_counted_and_any_page_can_be_asked_for(owner, listing, names):
    owner.put_group("many", {f"{number:04}": np.zeros(1) for number in range(2500)})
    wanted = [f"many/{number:04}" for number in range(2500) if "99" in f"{number:04}"]
    assert listing(search="99", limit=10)["total"]["entries"] == len(wanted) == 43
    assert names(search="99", limit=10, page=3) == wanted[20:30]
    assert names(search="99", limit=10, page=77) == wanted[40:]


def test_an_expired_name_is_not_found(owner, names):
    owner.zeros(1, name="brief", ttl=0.01)
    eventually(lambda: "brief" not in owner)
    assert names() == []
