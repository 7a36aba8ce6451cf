"""Saving and loading a table."""

import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensorwell as tw
from tabular import fields, held, keys_of, row, rows
from tensorwell._files import tables as table_files
from tensorwell_core.table import streaming


def busy_table(store, width=4):
    """It holds 3 to 6. Its reader has missed 2, done 3, and returned 4."""
    table = store.table("t", fields(width), 4, attrs={"env": "pong"})
    table.extend(rows([10, 11, 12], width), priority=9)
    reader = table.reader("r")
    with reader.take(2):
        table.extend(rows([13, 14, 15, 16], width), priority=[1, 0, 2, 5])
    with reader.take():
        pass
    with pytest.raises(ZeroDivisionError), reader.take():
        raise ZeroDivisionError
    return table


@pytest.mark.parametrize(("suffix", "width"), [(".safetensors", 50_000), (".npz", 4)])
def test_a_table_comes_back_whole(store, tmp_path, suffix, width):
    old = busy_table(store, width)
    store.save("t", tmp_path / f"t{suffix}")
    old.add(row(17, width))
    new = store.load(tmp_path / f"t{suffix}", "t")
    assert (new.fields, new.rows, new.attrs) == (old.fields, 4, {"env": "pong"})
    assert held(store.table("t")) == {3: 13, 4: 14, 5: 15, 6: 16}
    assert 7 in held(old)
    with new.reader("r").take(4) as taken:
        assert (keys_of(taken), taken.attempts.tolist()) == ([14, 15, 16], [2, 1, 1])
    assert new.add(row(18, width)) == 7
    drawn = new.sample(300, seed=0, prioritized=True)
    chances = dict(zip(keys_of(drawn), drawn.probabilities, strict=True))
    assert chances == {15: 2 / 16, 16: 5 / 16, 18: 9 / 16}


def test_an_empty_table_of_any_dtype_comes_back(store, tmp_path):
    spec = {"z": ("complex128", (2,)), "day": ("datetime64[D]", ())}
    made = store.table("t", spec, 3, "wait")
    store.save("t", tmp_path / "t.safetensors")
    new = store.load(tmp_path / "t.safetensors", "new")
    assert (new.fields, new.when_full, len(new)) == (made.fields, "wait", 0)


def test_other_programs_read_the_file(store, tmp_path):
    busy_table(store)
    store.save("t", tmp_path / "t.safetensors")
    saved = load_file(tmp_path / "t.safetensors")
    assert saved["key"].tolist() == [13, 14, 15, 16]
    assert saved["__priorities__"].tolist() == [1, 0, 2, 5]


@pytest.mark.parametrize("path", ["embedded"])
@pytest.mark.parametrize("length", [16, 400])
def test_a_table_is_saved_as_one_version_while_rows_are_added(store, tmp_path, length):
    def overwrite():
        key = 1
        while not stop.is_set():
            key = table.add(row(key, 5000), priority=key) + 1

    table, stop = store.table("t", fields(5000), length), threading.Event()
    table.add(row(0, 5000), priority=0)
    writer = threading.Thread(target=overwrite)
    writer.start()
    try:
        for _ in range(5):
            manifest, members = table._access.dump()
            ids = np.arange(manifest.first_id, manifest.first_id + manifest.length)
            assert manifest.length == min(length, ids[-1] + 1)
            assert (members["body"] == ids[:, None]).all()
            assert (members["__priorities__"] == ids).all()
    finally:
        stop.set()
        writer.join()


def test_a_file_that_contradicts_itself_replaces_nothing(store, tmp_path):
    table = busy_table(store)
    data, notes = contents = table_files.save(table, lambda contents: contents)
    manifest = notes.attrs["tensorwell.table"]
    reader = manifest["readers"]["r"]
    spoiled = [contents._replace(data=data | {"__priorities__": data["check"]})]
    spoiled += [contents._replace(data=data | {"more": data["key"]})]
    for change in (
        {"length": 3},
        {"rows": 3},
        {"first_id": -1},
        {"highest_priority": 0},
        {"fields": None},
        {"readers": {"r": reader | {"position": 8}}},
        {"readers": {"r": reader | {"returned": [[4, 4, 1]]}}},
    ):
        attrs = {"tensorwell.table": manifest | change}
        spoiled.append(contents._replace(notes=notes._replace(attrs=attrs)))
    for each in spoiled:
        with pytest.raises(tw.InvalidArgument):
            table_files.fill(store._session, "t", each)
    store.save("t", tmp_path / "t.npz")
    with pytest.raises(tw.InvalidArgument, match="shared memory"):
        store.load(tmp_path / "t.npz", "t", device="disk")
    assert store.table("t").version == table.version


@pytest.mark.parametrize("length", [7, 5000])
def test_a_seed_draws_the_same_rows_from_a_table_that_was_loaded(store, tmp_path, length):
    old = store.table("t", fields(), length)
    for keys in (range(length), range(length, length + length // 3)):
        old.extend(rows(keys), priority=np.sqrt(keys))
    store.save("t", tmp_path / "t.safetensors")
    new = store.load(tmp_path / "t.safetensors", "new")
    assert held(new) == held(old)
    before, after = (table.sample(50, seed=1, prioritized=True) for table in (old, new))
    assert keys_of(after) == keys_of(before)
    assert after.probabilities.tolist() == before.probabilities.tolist()


@pytest.mark.parametrize("path", ["embedded"])
@pytest.mark.parametrize(("pace", "tries"), [(0, 1), (2, 1), (40, 2)])
def test_saving_copies_a_whole_table_only_if_writers_overtake_it(store, monkeypatch, pace, tries):
    width, versions = 1 << 15, []
    monkeypatch.setattr(streaming, "_LEAST_LEAD_BYTES", 4 * 8 * width)
    table = store.table("t", fields(width), 64)

    def add(count):
        start = table.status().next_id
        table.extend(rows(range(start, start + count), width))

    def write(contents):
        versions.append(contents.notes.attrs["tensorwell.table"]["first_id"])
        columns = tw.Rows()
        for key, stream in contents.data.items():
            data = b"".join(add(pace) or bytes(chunk) for chunk in stream.chunks())
            columns[key] = np.frombuffer(data, stream.layout.dtype.numpy).reshape(64, -1).squeeze()
        columns.ids = np.arange(versions[-1], versions[-1] + 64)
        return columns

    add(64)
    add(10)
    saved = table_files.save(table, write)
    assert keys_of(saved) == saved.ids.tolist()
    assert len(versions) == tries
