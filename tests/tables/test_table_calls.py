"""Opening a table, and what its calls take and refuse, on every path."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwell as tw
from harness import ROOT, GiB, MiB, eventually, run_python
from tabular import fields, held, keys_of, row, rows
from tensorwell_core import dtypes
from tensorwell_core.table import limits


@pytest.fixture
def table(store):
    table = store.table("t", fields(), 3)
    table.extend(rows([10, 11, 12]))
    yield table
    vars(table).clear()  # pytest keeps it for longer than the store may stay in use


def test_a_table_describes_itself_and_is_listed_apart(store):
    made = store.table("a/t", {"x": (np.float32, 2), "n": int}, 5, "wait", attrs={"env": "pong"})
    [listed] = store.list_tables("a/")
    for table in (made, store.table("a/t"), listed):
        assert table.fields == {"x": ("float32", (2,)), "n": ("int64", ())}
        assert (table.name, table.rows, table.when_full) == ("a/t", 5, "wait")
        assert table.attrs == {"env": "pong"}
    assert len(made) == 0
    assert store.list() == store.list_groups() == store.list_tables("b") == []
    assert store.usage().named >= made.nbytes


def test_racing_creators_get_one_table(open_store):
    def create_and_add(key):
        return open_store().table("t", fields(), 100_000).add(row(key))

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(create_and_add, range(4))) == [0, 1, 2, 3]


def test_another_spec_is_a_conflict_but_another_order_is_not(store, table):
    assert len(store.table("t", dict(reversed(fields().items())), 3)) == 3
    for arguments, complaint in (
        ((fields(5), 3), r"'body' is int64 of shape \(4,\), not int64 of shape \(5,\)"),
        ((fields() | {"more": "bool"}, 3), "'more' is absent"),
        ((fields(), 4), "rows=3, not 4"),
        ((None, 4), "rows=3, not 4"),
        ((fields(), 3, "wait"), "when_full='overwrite', not 'wait'"),
    ):
        with pytest.raises(tw.Conflict, match=complaint):
            store.table("t", *arguments)


def test_a_wrong_spec_makes_nothing(store):
    for arguments in (
        ({}, 1),
        (["x"], 1),
        ({"x": "int8"},),
        ({"x": "int8"}, 0),
        ({"x": "int8"}, 1.5),
        ({"x": "int8"}, 1 << 40),
        ({"x": "int8"}, 1, "block"),
        ({"x": "object"}, 1),
        ({"x": ("int8", -1)}, 1),
        ({"x": ("int8", (1 << 40, 1 << 40))}, 1),
        ({"": "int8"}, 1),
        ({3: "int8"}, 1),
    ):
        with pytest.raises(tw.InvalidArgument):
            store.table("t", *arguments)
    with pytest.raises(tw.OutOfMemory):
        store.table("t", {"x": ("uint8", MiB)}, 1 << 20)
    with pytest.raises(tw.NotFound):
        store.table("t")


def test_a_name_is_of_one_kind(store, table):
    store.put("x", [1])
    for call in (lambda: store.table("x", fields(), 3), lambda: store.put("t", [1])):
        with pytest.raises(tw.Conflict):
            call()
    for call in (lambda: store.table("x"), lambda: store.get("t"), lambda: store.read("t")):
        with pytest.raises(tw.TensorwellError):
            call()
    assert held(table) == {0: 10, 1: 11, 2: 12}


def test_a_handle_outlives_its_name_and_a_new_table_starts_empty(store, table):
    store.delete("t")
    with pytest.raises(tw.NotFound):
        store.table("t")
    assert store.table("t", fields(), 3).add(row(1)) == 0
    assert table.add(row(13)) == 3
    assert held(table) == {1: 11, 2: 12, 3: 13}


def test_a_table_expires(store):
    store.table("t", fields(), 3, ttl=0.05)
    eventually(lambda: not store.list_tables())


def test_recycled_memory_shows_no_old_rows_readers_or_priorities(store):
    for _ in range(2):
        store.full(MiB, 255, dtype="uint8")
    table = store.table("t", fields(), 12_000)
    table.add(row(1))
    assert table.sample(2, prioritized=True).probabilities.tolist() == [1, 1]
    assert table.status() == tw.TableStatus(1, 1, {})


def test_a_wrong_row_is_refused_and_displaces_nothing(table):
    for wrong, complaint in (
        ({"key": 1, "body": [1] * 4}, "'check' is missing"),
        (row(1) | {"more": 1}, "'more' is not a field"),
        ({"key": 1, "body": [1] * 4, "chek": 1}, "'check' is missing, 'chek' is not a field"),
        (row(1) | {"body": 1}, r"'body': expected the shape \(4,\), not \(\)"),
        (row(1) | {"body": np.ones((1, 4), int)}, "expected the shape"),
        (row(1) | {"body": [[1], [1, 2]]}, "equal length"),
        (row(1) | {"key": 1.5}, "int64 cannot hold 1.5"),
        (row(1) | {"key": np.nan}, "int64 cannot hold nan"),
        (row(1) | {"key": 1 << 63}, "int64 cannot hold"),
        (row(1) | {"key": 1 << 70}, "'key'"),
        (row(1) | {"check": 1j}, "complex"),
        (row(1) | {"check": "1"}, "'check'"),
        (row(1) | {"check": None}, "'check'"),
        (row(1) | {"check": np.datetime64("2020")}, "'check'"),
        ([1, [1] * 4, 1], "mapping"),
    ):
        with pytest.raises(tw.InvalidArgument, match=complaint):
            table.add(wrong)
    for wrong in (rows([1, 2]) | {"key": [1]}, rows([1]) | {"key": 1}, rows(range(4)), row(1)):
        with pytest.raises(tw.InvalidArgument):
            table.extend(wrong)
    for priority in (-1, np.nan, np.inf, 1e300, [1, 2, 3], "high"):
        with pytest.raises(tw.InvalidArgument):
            table.add(row(1), priority)
        with pytest.raises(tw.InvalidArgument):
            table.extend(rows([1, 2]), priority)
        with pytest.raises(tw.InvalidArgument):
            table.set_priorities([0, 1], priority)
    assert held(table) == {0: 10, 1: 11, 2: 12}
    assert (table.sample(9, prioritized=True).probabilities == 1 / 3).all()


@pytest.mark.parametrize("path", ["embedded"])
@pytest.mark.parametrize(
    ("dtype", "fitting", "unfit"),
    [
        ("uint8", [255, True, 3.0, np.int64(7), np.array(2.0)], [256, -1, np.int64(-1), 0.5]),
        ("uint64", [2**64 - 1, np.int8(1)], [np.int64(-1), 2.0**64]),
        ("bool", [True, np.True_, 1, 0.0], [2, 0.5]),
        ("float16", [65504, 0.5, np.float32(2), np.inf], [1e5, np.float32(1e5), 100_000]),
        ("float32", [0.25, 3, -np.inf, np.float64(1)], [1e39, np.array(-1e300), 10**40]),
        ("bfloat16", [0.5, 3, np.float32(2)], [1e39]),
        ("float8_e4m3fn", [448, 0.5], [1000.0, np.inf]),
        ("complex64", [1j, 2.0, 3], [1e39j]),
        ("U3", ["abc", "", np.str_("é")], ["abcd", 1, b"a"]),
        ("datetime64[s]", [np.datetime64("2020-01-02")], [np.datetime64(1, "ms"), 1.5]),
    ],
)
def test_a_value_fits_if_only_rounding_changes_it(store, dtype, fitting, unfit):
    table = store.table("t", {"x": dtype}, 8)
    for value in fitting:
        assert table.read(table.add({"x": value}))["x"][0] == value
        assert table.read(table.extend({"x": [value]}))["x"][0] == value
    for value in unfit:
        with pytest.raises(tw.InvalidArgument):
            table.add({"x": value})


def test_every_dtype_and_any_strides_come_back(store):
    specs = {dtype.name: (dtype.name, (2, 3)) for dtype in dtypes.BUILT_IN}
    table = store.table("t", specs | {"none": ("int8", 0), "day": "datetime64[D]"}, 2)
    values = np.array([[1, 2], [4, 1], [2, 4]], ">f8").T
    given = {dtype.name: values.astype("f4").astype(dtype.numpy) for dtype in dtypes.BUILT_IN}
    given |= {"float64": values, "none": [], "day": np.datetime64("2020-02-03")}
    found = table.read([table.add(given)])
    assert all((found[key][0] == given[key]).all() for key in given)
    assert found["day"][0] == np.datetime64("2020-02-03")
    assert all(array.flags.c_contiguous and array.flags.writeable for array in found.values())


def test_results_are_private_and_pickle(table):
    table.latest(3)["body"][...] = 0
    found = pickle.loads(pickle.dumps(table.sample(5)))
    assert keys_of(found) == (found.ids + 10).tolist()
    assert table.read([])["body"].shape == (0, 4)
    assert table.extend({"key": [], "body": [], "check": []}).tolist() == []


def test_wrong_requests_for_rows_are_refused(table):
    for call in (
        lambda: table.sample(0),
        lambda: table.sample(1 << 40),
        lambda: table.sample(1.0),
        lambda: table.sample(1, seed="a"),
        lambda: table.sample(1, prioritized="yes"),
        lambda: table.latest(-1),
        lambda: table.latest(timeout=-1),
        lambda: table.read([0.0]),
        lambda: table.read([True]),
        lambda: table.read([[0]]),
        lambda: table.set_priorities([3], 1),
        lambda: table.set_priorities([-1], 1),
        lambda: table.reader(""),
        lambda: table.reader("r" * 129),
        lambda: table.reader("r").take(0),
        lambda: table.reader("r").take(copy=False),
    ):
        with pytest.raises(tw.InvalidArgument):
            call()


@pytest.mark.parametrize("width", [4, 100_000])
def test_out_is_filled_unless_it_does_not_fit(store, width):
    table = store.table("t", fields(width), 3)
    table.extend(rows([10, 11, 12], width))
    out, expected = table.sample(8, seed=1), table.sample(8, seed=2)
    before = keys_of(out)
    for wrong in (out["check"][:7], out["check"].astype("f4"), np.broadcast_to(0.0, 8), None, [0]):
        with pytest.raises(tw.InvalidArgument, match="'check'"):
            table.sample(8, out=out | {"check": wrong})
    assert keys_of(out) == before
    out["key"] = np.zeros(16, np.int64)[::2]
    found = table.sample(8, seed=2, out=out)
    assert all(found[key] is out[key] for key in out)
    assert keys_of(found) == keys_of(expected)


def test_torch_tensors_go_in_and_come_out(store):
    torch = pytest.importorskip("torch")
    table = store.table("t", {"x": (torch.bfloat16, (2,)), "n": torch.int64}, 2)
    table.add({"x": torch.ones(2, requires_grad=True), "n": torch.tensor(5)}, torch.tensor(2.0))
    table.set_priorities(torch.tensor([0]), torch.ones(1, requires_grad=True))
    out = {"x": torch.zeros(3, 2, dtype=torch.bfloat16), "n": torch.zeros(3, dtype=torch.int64)}
    for found in (table.sample(3, out=out).torch(), out):
        assert (found["x"].dtype, found["x"].sum(), found["n"].sum()) == (torch.bfloat16, 6, 15)


def test_a_table_and_its_reader_pickle_by_reference(table, server):
    code = """
        import pickle
        table, reader = pickle.loads(bytes.fromhex(sys.argv[1]))
        with reader.take(2) as rows:
            table.extend(rows)
    """
    pickled = pickle.dumps((table, table.reader("r")))
    assert len(pickled) < 2000
    run_python(code, pickled.hex(), env=os.environ | {"TENSORWELL_TOKEN": server.token})
    assert held(table) == {2: 12, 3: 10, 4: 11}
    assert table.readers() == {"r": tw.ReaderStatus(position=2, ready=3, taken=0)}


def test_a_seed_gives_the_same_rows_on_every_path_and_machine(store):
    table = store.table("t", {"key": "int64"}, 5000)
    for _ in range(2):
        ids = table.extend({"key": np.arange(4000)}, np.arange(4000) % 7 / 3)
    assert ids[-1] == 7999
    assert table.sample(4, seed=7).ids.tolist() == [4721, 7998, 5911, 4717]
    assert table.sample(4, seed=7, prioritized=True).ids.tolist() == [6722, 5000, 7912, 6719]
    assert table.sample(9).ids.tolist() != table.sample(9).ids.tolist()


def test_the_manual_states_every_limit():
    section = (ROOT / "docs/tables.md").read_text().partition("## Limits")[2].partition("## ")[0]
    stated = [line.split("|")[2].split() for line in section.splitlines() if line[:2] == "| "][1:]
    values = [
        2 ** int(number[2:]) if "^" in number else float(number.replace(",", ""))
        for number, *_ in stated
    ]
    values = [
        value * (GiB if "GiB" in words else 1) for value, words in zip(values, stated, strict=True)
    ]
    assert sorted(values) == sorted(v for name, v in vars(limits).items() if name[:4] == "MAX_")


def test_the_large_columns_of_a_sample_do_not_overlap(store):
    specs = {"a": ("uint8", 70_001), "n": ("int64", ()), "b": ("float64", 9_001)}
    table = store.table("t", specs, 8)
    for n in range(8):
        table.add({"a": np.full(70_001, n, "uint8"), "n": n, "b": np.full(9_001, -n, "float64")})
    batch = table.sample(33)
    assert (batch["n"] == batch["a"].T).all()
    assert (-batch["n"] == batch["b"].T).all()
    assert batch["b"].flags.aligned
