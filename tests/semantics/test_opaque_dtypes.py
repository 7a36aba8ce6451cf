"""NumPy's dates, durations, strings and structures, and the packed floats of safetensors."""

import datetime as dt
import pickle

import ml_dtypes
import numpy as np
import pytest

import tensorwell as tw
from semantics.support import refused
from tensorwell_core import dtypes
from tensorwell_core.rules import literals

POINT = np.dtype([("x", "<f4"), ("tag", "<U2"), ("seen", "M8[s]"), ("box", "<i2", (2,))])
PADDED = np.dtype([("é 3L", "u1"), ("inner", [("a", "<f8"), ("b", "S3")])], align=True)
ARRAYS = {
    "dates": np.array(["2024-01-05T01:02:03.000000004", "NaT", "1969-12-31"], "M8[ns]"),
    "weeks": np.array([1, -2, "NaT"], "m8[2W]"),
    "text": np.array(["año", "", "日本語ですか"]),
    "bytes": np.array([b"a\0b", b"\xff", b""]),
    "void": np.array([b"abc", b"\0\1\2", b"xyz"], "V3"),
    "points": np.array([(n, "p", n, (n, -n)) for n in range(3)], POINT),
    "padded": np.array([(n, (0.5, b"ab")) for n in range(3)], PADDED),
    "long": np.arange(3, dtype=np.longdouble) / 3,
    "packed": np.arange(9, dtype="u1").view(dtypes.resolve("float6_e2m3fn_x4").numpy),
}


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert literals.to_json(actual) == literals.to_json(expected)


@pytest.mark.parametrize("device", ["shm", "disk"])
def test_they_are_stored_read_and_viewed(store, device):
    group = store.put_group("g", ARRAYS, device=device)
    for key, array in ARRAYS.items():
        x = store.put(key, array, device=device)
        assert_same(pickle.loads(pickle.dumps(x)).numpy(), array)
        assert_same(store.read(key, [2, 0]), array[[2, 0]])
        assert_same(x[::2].clone().numpy(), array[::2])
        assert_same(store.get_group("g").numpy()[key], array)
        assert x.digest() == group[key].digest()
        x[0] = array[2]
        assert_same(x.numpy(), array[[2, 1, 2]])
    assert {info.name: info.dtype for info in store.list("g/")} == {
        f"g/{key}": array.dtype for key, array in ARRAYS.items()
    }


def test_any_byte_order_is_stored_as_little_endian(store):
    only_an_array_is_swapped = np.array([((1, 2),)], [("box", ">i2", (2,))])
    swapped = [array.astype(array.dtype.newbyteorder(">")) for array in ARRAYS.values()]
    for array in (*swapped, only_an_array_is_swapped):
        native = array.astype(array.dtype.newbyteorder("="))
        assert_same(store.put("x", array).numpy(), native)
        assert_same(store.put_group("g", {"x": array}).numpy()["x"], native)


def test_the_padding_of_a_structure_is_copied_too(store):
    data = np.random.default_rng(0).bytes(PADDED.itemsize * 50_000)
    array = np.frombuffer(data, PADDED)
    x = store.empty(len(array), dtype=PADDED).copy_(array)
    assert x.tobytes() == store.put_group("g", {"x": array})["x"].tobytes() == data


def test_the_fill(store):
    assert np.isnat(store.empty(2, dtype="datetime64[D]").numpy()).all()
    assert store.empty(2, dtype="<U3").tolist() == ["", ""]
    x = store.empty(2, dtype=POINT)
    x[1] = (1.5, "ab", "2024-01-05", [1, 2])
    assert literals.to_json(x.numpy()) == [
        {"x": "nan", "tag": "", "seen": "NaT", "box": [32767, 32767]},
        {"x": 1.5, "tag": "ab", "seen": "2024-01-05T00:00:00", "box": [1, 2]},
    ]
    assert x.stats().unwritten == 1


def test_values_are_written_as_python_has_them(store):
    names = store.empty(0, dtype="<U4").append_("ab").append_(["c", "nan"])
    assert names.append_(np.array(["d"])).tolist() == ["ab", "c", "nan", "d"]
    with refused("with a dtype such as '<U8'"):
        store.put("x", ["ab", "c"])
    assert store.tensor(["ab", "c"], dtype="<U2").tolist() == ["ab", "c"]
    days = store.zeros(2, dtype="M8[D]").fill_(np.datetime64("2024-01"))
    days[1] = dt.date(2025, 2, 3)
    assert days.tolist() == [dt.date(2024, 1, 1), dt.date(2025, 2, 3)]
    assert store.put("day", np.datetime64("2024-01-05")).item() == dt.date(2024, 1, 5)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("<U2", "abc"),
        ("<U2", np.array("abc")),
        ("<U2", b"ab"),
        ("M8[D]", "2024-01-05T12:00"),
        ("M8[ns]", "3000-01-01"),
        ("M8[D]", "soon"),
        (POINT, (1.0, "a")),
        (POINT, (1.0, "a", "NaT", [1, 70_000])),
        (POINT, (1.0, "a", "NaT", [1])),
    ],
)
def test_a_value_is_never_cut_to_fit(store, dtype, value):
    x = store.zeros(1, dtype=dtype)
    with refused("cannot be converted"):
        x[0] = value
    assert not any(x.tobytes())


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_names_and_json_lead_back(array):
    dtype = dtypes.of_numpy(array.dtype)
    assert dtype.name.isascii()
    assert dtypes.resolve(dtype.name) == dtypes.stored(dtype.name, dtype.itemsize) == dtype
    for part in (array, array[0, ...], array[:0], array[None]):
        assert_same(literals.to_array(literals.to_json(part), dtype), part)


def test_in_rest(http):
    for key, array in ARRAYS.items():
        dtype = dtypes.of_numpy(array.dtype).name
        http.put(f"/v1/data/{key}", params={"dtype": dtype, "shape": 3}, content=array.tobytes())
        assert http.get(f"/v1/tensors/{key}").json()["dtype"] == dtype
        assert http.get(f"/v1/data/{key}?format=json").json() == literals.to_json(array)


@pytest.mark.parametrize(
    ("dtype", "cause"),
    [
        (np.dtype(object), "Python objects"),
        (np.dtypes.StringDType(), "astype"),
        (np.dtype([("a", "O")]), "Python objects"),
        (np.dtype([("a", ml_dtypes.bfloat16)]), "bfloat16"),
        (POINT[["tag", "x"]], "repack_fields"),
        ("<U0", "1 to"),
        ("<U999999999", "cannot be stored"),
        ("[('a', 'M8[s/0]')]", "fixed-width"),
        ("[('a', '<f4', (2**40,))]", "list of fields"),
        ("[('a', '<f4', (99999999,))]", "1 to"),
        ("[" * 20_000, "list of fields"),
        ("[" * 40_000, "at most"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_stored(dtype, cause):
    with refused(cause):
        dtypes.resolve(dtype)


def test_packed_floats_cross_to_torch(store):
    torch = pytest.importorskip("torch")
    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this torch has no float4")
    packed = torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    back = store.put("x", packed).torch()
    assert (back.dtype, back.view(torch.uint8).tolist()) == (packed.dtype, list(range(6)))


def test_pandas_times_keep_their_nanoseconds(store):
    pd = pytest.importorskip("pandas")
    time = pd.Timestamp("2024-01-05 03:00:00.000000004+02:00")
    exact = np.array(["2024-01-05T01:00:00.000000004", "NaT"], "M8[ns]")
    assert_same(store.tensor([time, pd.NaT], dtype="M8[ns]").numpy(), exact)
    assert_same(store.empty(0, dtype="M8[ns]").append_(time).numpy(), exact[:1])
    table = store.table("events", {"at": "M8[ns]", "took": "m8[ns]"}, rows=1)
    table.add({"at": time, "took": pd.Timedelta(1001)})
    row = table.sample(1)
    assert (row["at"][0], row["took"][0]) == (exact[0], np.timedelta64(1001, "ns"))
    with refused("would become"):
        store.tensor([time], dtype="M8[us]")


@pytest.mark.filterwarnings("error")
def test_a_time_with_a_zone_is_stored_in_utc(store):
    time = dt.datetime.fromisoformat("2024-01-05T03:00+02:00")
    assert store.tensor([time], dtype="M8[s]").numpy()[0] == np.datetime64("2024-01-05T01:00")
    with refused("datetime64"):
        store.put("x", time)


def test_a_far_date_does_not_wrap_in_its_lists_finest_unit(store):
    moment = np.datetime64(1, "ns")
    assert store.put("x", [np.datetime64("2024"), moment]).numpy()[0] == np.datetime64("2024")
    with pytest.raises(tw.InvalidArgument):
        store.put("x", [np.datetime64("9999-12-31"), moment])
