"""`put`, `get`, `load` and `save`: files, pipes, and what is refused."""

import io
import json

import numpy as np
import pytest
import safetensors.numpy
from command_line import cli_fixture, flags_fixture, npy_bytes  # noqa: F401

from harness import MiB
from tensorwell_core.dtypes import BUILT_IN
from tensorwell_core.limits import MAX_JSON_BYTES
from tensorwell_service.cli import get

GRID = np.arange(12, dtype="int16").reshape(3, 4)
NPY = npy_bytes(GRID)
SAFETENSORS = safetensors.numpy.save({"only": GRID})

on_one_path = pytest.mark.parametrize("path", ["embedded"])
on_both_sides = pytest.mark.parametrize("path", ["embedded", "http"])


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def as_array(result):
    assert result.status == 0, result.errors
    return np.load(io.BytesIO(result.data))


@on_both_sides
@pytest.mark.parametrize(
    ("file", "data", "options"),
    [
        ("x.npy", NPY, []),
        ("X.NPY", npy_bytes(np.asfortranarray(GRID).astype(">i2")), []),
        ("no suffix", NPY, ["--dtype", "int16"]),
        ("x.safetensors", SAFETENSORS, []),
        ("x.bin", GRID.tobytes(), ["--shape", "3,4", "--dtype", "int16"]),
        ("x.raw", GRID.tobytes(), ["--shape", "(3, 4)", "--dtype", "torch.int16"]),
        ("x.raw", GRID.tobytes(), ["--shape", "3x4", "--dtype", "int16"]),
        ("x.json", json.dumps(GRID.tolist()).encode(), ["--dtype", "int16"]),
        ("x.txt", json.dumps(GRID.tolist(), indent=1).encode("utf-8-sig"), ["--dtype", "int16"]),
        ("x.json", json.dumps(GRID.tolist()).encode("utf-16"), ["--dtype", "int16"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_put_reads_each_form_from_a_file_and_a_pipe(cli, store, tmp_path, file, data, options):
    (tmp_path / file).write_bytes(data)
    said = cli("put", "a", tmp_path / file, *options).text
    assert said == f"a: int16 (3, 4), 24 B, version {store['a'].version}\n"
    assert cli("put", "b", *options, "--json", stdin=data).json["version"] == store["b"].version
    assert_same(store.read("a"), GRID)
    assert_same(store.read("b"), GRID)


@on_both_sides
@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (b"", [], "is empty"),
        (NPY[:-1], [], "too short"),
        (NPY[:40], [], "cut short"),
        (NPY + b"\n", [], "too long"),
        (npy_bytes(np.zeros(3 * MiB, "uint8")) + b"\n", [], "too long"),
        (npy_bytes(np.zeros(3 * MiB, "uint8"))[:-1], [], "too short"),
        (npy_bytes(np.zeros(0)) + b"\n", [], "too long"),
        (npy_bytes(np.array([{}])), [], "pickled"),
        (NPY, ["--dtype", "float32"], "does not convert"),
        (SAFETENSORS + b"\n", [], "too long"),
        (safetensors.numpy.save({"a": GRID, "b": GRID}), [], "use load"),
        (b"PK\3\4 and so on", [], ".npz"),
        (b"1,2\n3,4\n", [], "not JSON"),
        (b"\xff\x00\x80", [], "--shape"),
        (b"[" * 100_000, [], "not JSON"),
        (b"[[1], [2, 3]]", [], "equal length"),
        (b'{"a": 1}', [], "number"),
        (b"[300]", ["--dtype", "uint8"], "300"),
        (b"1234", ["--shape", "2", "--dtype", "uint8"], "too long"),
        (b"1234", ["--shape", "-4", "--dtype", "uint8"], "negative"),
        (b"1234", ["--shape", "1000000000000", "--dtype", "uint8"], "1000000000000"),
        (b"[1]", ["--dtype", "float33"], "unknown dtype"),
        (b"[1]", ["--ttl", "0"], "lifetime"),
        (b"[1]", ["--if-version", "0"], "was expected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_changes_nothing(cli, store, data, options, cause):
    version = store.put("x", GRID).version
    assert cause in cli("put", "x", *options, stdin=data).refusal()
    assert store["x"].version == version


@on_one_path
def test_wrong_flags_and_paths(cli, store, tmp_path):
    store.put("x", GRID)
    assert "--dtype" in cli("put", "x", "--shape", "2").refusal(2)
    assert "--shape" in cli("put", "x", "--shape", "a,b", "--dtype", "int8").refusal(2)
    assert "--device" in cli("put", "x", "--device", "cuda").refusal(2)
    assert "not both" in cli("get", "x", "--json", "-f", "raw").refusal(2)
    assert "suffix" in cli("get", "x", tmp_path / "x.npy", "-f", "raw").refusal(2)
    assert "needs a file" in cli("save", "x", "-", "--json").refusal(2)
    assert "suffix" in cli("save", "x", tmp_path / "x.csv").refusal()
    assert "no/x.npy" in cli("save", "x", tmp_path / "no/x.npy").refusal()
    assert "a\\nb\\x1b.npy: No such file" in cli("load", "a\nb\x1b.npy", "x").refusal()
    assert "past 32 MiB" in cli("put", "x", stdin=b" " * (MAX_JSON_BYTES + 1)).refusal()
    assert list(tmp_path.iterdir()) == []


def test_get_in_each_format(cli, store):
    store.link("x", store.tensor(GRID.T).t())
    assert_same(as_array(cli("get", "x")), GRID)
    assert_same(as_array(cli("save", "x", "-")), GRID)
    assert_same(safetensors.numpy.load(cli("get", "x", "-f", "safetensors").data)["x"], GRID)
    assert cli("get", "x", "-f", "raw").data == GRID.tobytes()
    assert cli("get", "x", "--json").json == GRID.tolist()
    assert cli("get", "x", "-f", "text").text == f"{GRID}\n"


def test_get_of_a_part(cli, store, tmp_path):
    store.put("x", GRID)
    assert_same(as_array(cli("get", "x", "-i", "1:,::2")), GRID[1:, ::2])
    assert cli("get", "x", "--index", "-1,-1", "--json").json == 11
    assert cli("get", "x", tmp_path / "rows.npy", "-i", "[2,0]").status == 0
    assert_same(np.load(tmp_path / "rows.npy"), GRID[[2, 0]])
    assert "out of" in cli("get", "x", "-i", "3").refusal()


@on_both_sides
@pytest.mark.parametrize("shape", [(), (0, 3), (1000,), (1001,), (6, 7, 8, 3), (1, 40, 40)])
def test_text_is_what_numpy_prints_and_pipes_keep_the_shape(cli, store, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    cli("put", "x", stdin=npy_bytes(array))
    assert cli("get", "x", "-f", "text").text == f"{array}\n"
    assert_same(as_array(cli("get", "x")), array)


@on_both_sides
def test_a_vast_tensor_is_previewed_without_reading_it(cli, store):
    store.link("vast", store.ones(1).expand(1 << 20, 1 << 20))
    assert cli("get", "vast", "-f", "text").rows[0] == "[[1. 1. 1. ... 1. 1. 1.]"
    assert "at most" in cli("get", "vast", "--json").refusal()


@on_one_path
@pytest.mark.parametrize("dtype", [row.name for row in BUILT_IN])
def test_every_dtype_is_shown_and_survives_a_pipe(cli, store, dtype):
    x = store.empty(2, 3, dtype=dtype, name="x")
    piped = cli("get", "x", "-f", "safetensors").data
    assert cli("put", "y", "--json", stdin=piped).json["dtype"] == dtype
    assert store["y"].digest() == x.digest()
    assert np.shape(cli("get", "x", "--json").json)[:2] == (2, 3)
    assert len(cli("get", "x", "-f", "text").rows) >= 2


@on_one_path
def test_json_keeps_extreme_numbers(cli, store):
    for text in (
        b"[1798876812.345, 1e+39]",
        b'["nan", "-inf", 0.5]',
        b"[9223372036854775807, -1]",
        b"true",
    ):
        cli("put", "x", stdin=text)
        assert cli("get", "x", "--json").data == text + b"\n"


@on_both_sides
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("datetime64[D]", ["2024-01-05", "NaT"]),
        ("<U4", [["año", "nan"]]),
        ("[('x', '<f8'), ('tag', '|S2')]", [{"x": 0.1, "tag": "ab"}]),
    ],
)
def test_dates_strings_and_structures(cli, store, dtype, values):
    assert cli("put", "x", "--dtype", dtype, stdin=json.dumps(values).encode()).status == 0
    assert cli("info", "x", "--stats", "--json").json["dtype"] == dtype
    assert dtype in cli("ls").text
    for format in ("npy", "safetensors"):
        cli("put", "y", stdin=cli("get", "x", "-f", format).data)
        assert cli("get", "y", "--json").json == values
    assert cli("get", "x", "-f", "text").text == f"{store.read('x')}\n"


@on_both_sides
def test_what_cannot_be_sent_is_refused_before_the_first_byte(cli, store):
    store.zeros(2, dtype="bfloat16", name="brain")
    store.empty(16 * MiB, name="later", deferred=True)
    store.empty(16 * MiB, name="meta", device="meta")
    store.put_group("model", {"w": GRID})
    assert "safetensors" in cli("get", "brain").refusal()
    assert "no data" in cli("get", "later").refusal()
    assert "no data" in cli("get", "meta").refusal()
    assert "is a group" in cli("get", "model").refusal()
    assert "no tensor or group" in cli("get", "absent").refusal()


@on_both_sides
@pytest.mark.parametrize("shape", [(100,), (9, 5), (1, 3, 40)])
def test_slabs_add_up_to_the_tensor(cli, store, monkeypatch, shape):
    monkeypatch.setattr(get, "_SLAB_BYTES", 100)
    x = store.link("x", store.rand(shape[::-1]).permute(*reversed(range(len(shape)))))
    assert_same(as_array(cli("get", "x")), x.numpy(copy=True))


@pytest.mark.parametrize("device", ["shm", "disk"])
def test_a_group_is_loaded_and_saved(cli, store, tmp_path, device):
    members = {"a": GRID, "b.weight": np.ones(5, "float32")}
    safetensors.numpy.save_file(members, tmp_path / "model.safetensors")
    said = cli("load", tmp_path, "m", "--device", device, "--ttl", 600, "--if-version", 0).text
    assert said.startswith("m: a group of 2 tensors")
    assert (store["m/a"].device, store["m/a"].expires is None) == (device, False)
    saved = cli("save", "m", tmp_path / "m.npz", "--json").json
    assert saved["nbytes"] == (tmp_path / "m.npz").stat().st_size
    with np.load(tmp_path / "m.npz") as archive:
        np.testing.assert_equal(dict(archive), members)
    assert cli("load", tmp_path / "m.npz", "again", "--json").json["members"] == 2


@on_one_path
def test_a_checkpoint_in_shards(cli, store, tmp_path):
    store.put_group("a", {key: np.ones(100) for key in "xyz"})
    assert cli("save", "a", tmp_path / "m.safetensors.index.json", "--shard-size", "1K").status == 0
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    assert cli("load", tmp_path, "b", "--json").json["members"] == 3


def test_a_group_goes_through_a_pipe(cli, store):
    tied = np.arange(100_000.0)
    members = {"small": GRID, "in": tied, "none": np.zeros(0, "int8"), "out": tied}
    store.put_group("a", members)
    piped = cli("save", "a", "-").data
    assert len(piped) < 2 * tied.nbytes
    for device in ("shm", "disk"):
        assert cli("load", "-", "b", "--device", device, stdin=piped).text.startswith("b: a group")
        copy = store.get_group("b").numpy()
        assert list(copy) == list(members)
        assert copy["in"] is copy["out"]
        np.testing.assert_equal(copy, members)


@on_one_path
def test_attributes_go_through_a_pipe(cli, store):
    store.put("x", GRID, attrs={"step": 1})
    store.put_group("g", {"a": GRID}, attrs={"step": 1})
    for name in ("x", "g"):
        cli("load", "-", f"{name}2", stdin=cli("save", name, "-").data)
    assert store["x2"].attrs == store.get_group("g2").attrs == {"step": 1}
