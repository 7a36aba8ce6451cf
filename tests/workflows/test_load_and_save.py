import json
import os
import pickle
import pty
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tensorwell as tw
from harness import MiB, eventually
from tensorwell_core.dtypes import BUILT_IN
from tensorwell_core.formats import saving
from workflows.peers import status

BASE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
AWKWARD = {
    "transposed": BASE.transpose(2, 0, 1),
    "reversed": BASE[::-1, :, ::-2],
    "broadcast": np.broadcast_to(BASE[0, 0], (3, 4)),
    "big-endian": BASE.astype(">i4"),
    "fortran": np.asfortranarray(BASE.astype(">f8")),
    "0-d": np.array(2.5),
    "empty": np.zeros((0, 3), np.int8),
    "also empty": np.zeros((0, 3), np.int8),
}


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for key, array in expected.items():
        native = array.astype(array.dtype.newbyteorder("="))
        np.testing.assert_array_equal(actual[key], native, strict=True, err_msg=key)


def test_awkward_arrays_as_npy(store, tmp_path):
    file = tmp_path / "a.npy"
    for key, array in AWKWARD.items():
        np.save(file, array)
        assert_same({key: store.load(file, "x").numpy()}, {key: array})
        store.put("x", array)
        store.save("x", file)
        assert_same({key: np.load(file)}, {key: array})


def test_awkward_arrays_in_groups(store, tmp_path):
    np.savez_compressed(tmp_path / "theirs.npz", **AWKWARD)
    assert_same(store.load(tmp_path / "theirs.npz", "g").numpy(), AWKWARD)
    store.put_group("g", AWKWARD)
    store.save("g", tmp_path / "g.npz")
    store.save("g", str(tmp_path / "g.safetensors"))
    with np.load(tmp_path / "g.npz") as archive:
        assert_same(archive, AWKWARD)
    assert_same(load_file(tmp_path / "g.safetensors"), AWKWARD)
    assert_same(store.load(tmp_path / "g.safetensors", "h").numpy(), AWKWARD)


def test_a_view_and_a_member_are_saved_by_their_values(store, tmp_path):
    store.link("view", store.put("x", BASE).permute(2, 0, 1)[::2])
    store.put_group("g", {"pad": [1], "a": BASE})
    store.save("view", tmp_path / "a.safetensors")
    store.save("g/a", tmp_path / "a.npy")
    assert_same(load_file(tmp_path / "a.safetensors"), {"view": BASE.transpose(2, 0, 1)[::2]})
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), BASE)


def test_every_dtype_that_safetensors_has(store, tmp_path):
    members = {
        row.name: np.frombuffer(row.fill * 3, row.numpy) for row in BUILT_IN if row.safetensors
    }
    store.put_group("g", members)
    store.save("g", tmp_path / "g.safetensors")
    loaded = store.load(tmp_path / "g.safetensors", "h").numpy()
    assert {key: (array.dtype.name, array.tobytes()) for key, array in loaded.items()} == {
        key: (key, array.tobytes()) for key, array in members.items()
    }


def test_a_checkpoint_that_another_tool_sharded(store, tmp_path):
    shards = {
        "m-00001-of-00002.safetensors": {"a": BASE},
        "m-00002-of-00002.safetensors": {"b": -BASE},
    }
    for name, members in shards.items():
        save_file(members, tmp_path / name)
    weight_map = {key: name for name, members in shards.items() for key in members}
    index = tmp_path / "m.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_same(store.load(tmp_path, "g").numpy(), {"a": BASE, "b": -BASE})
    store.save("g", index)
    assert all((tmp_path / name).exists() for name in shards)


def test_saving_in_shards(store, tmp_path):
    members = {"a": BASE, "b": -BASE, "large": np.ones(100), "c": BASE + 1, "tied": BASE}
    store.put_group("g", members)
    index = tmp_path / "model.safetensors.index.json"
    for size, count in ((1, 4), ("200 B", 3)):
        store.save("g", index, shard_size=size)
        weight_map = json.loads(index.read_text())["weight_map"]
        assert len(set(weight_map.values())) == count
        assert set(os.listdir(tmp_path)) == {index.name, *weight_map.values()}
        for key, name in weight_map.items():
            np.testing.assert_array_equal(load_file(tmp_path / name)[key], members[key])
        loaded = store.load(tmp_path, "h").numpy()
        assert_same(loaded, members)
        assert loaded["a"] is loaded["tied"]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickles_are_refused_and_never_run(store, tmp_path):
    trap = np.array([Trap(tmp_path / "sprung")])
    np.save(tmp_path / "a.npy", trap)
    np.savez(tmp_path / "a.npz", fine=BASE, trap=trap)
    for name in ("a.pt", "b.npy", "b.npz", "b.safetensors"):
        (tmp_path / name).write_bytes(pickle.dumps(trap))
    store.put("x", [1])
    for file in list(tmp_path.iterdir()):
        with pytest.raises(tw.InvalidArgument, match=file.name):
            store.load(file, "x")
    assert (store["x"].tolist(), (tmp_path / "sprung").exists()) == ([1], False)


def test_an_archive_damaged_in_the_middle_changes_nothing(store, tmp_path):
    file = tmp_path / "a.npz"
    np.savez(file, a=np.zeros(MiB))
    with file.open("r+b") as opened:
        opened.seek(6 * MiB)
        opened.write(b"damage")
    store.put_group("g", {"a": [1]})
    with pytest.raises(tw.InvalidArgument, match="CRC"):
        store.load(file, "g")
    assert store["g/a"].tolist() == [1]


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (ml_dtypes.bfloat16, "a.npy"),
        (ml_dtypes.float8_e5m2, "a.npz"),
        (np.complex128, "a.safetensors"),
        (np.complex128, "a.safetensors.index.json"),
    ],
)
def test_a_dtype_that_the_format_lacks_is_refused_by_name(store, tmp_path, dtype, name):
    store.put("x", np.ones(2, dtype))
    (tmp_path / name).write_text("old")
    with pytest.raises(tw.InvalidArgument, match=np.dtype(dtype).name):
        store.save("x", tmp_path / name)
    assert (os.listdir(tmp_path), (tmp_path / name).read_text()) == ([name], "old")


def test_errors_name_the_callers_path(store, tmp_path):
    store.put("x", [1])
    with pytest.raises(FileNotFoundError, match="missing/a.npy'"):
        store.save("x", tmp_path / "missing" / "a.npy")
    with pytest.raises(tw.NotFound, match="'y'"):
        store.save("y", tmp_path / "a.npy")
    with pytest.raises(tw.InvalidArgument, match="path of a file"):
        store.save("x", None)
    assert os.listdir(tmp_path) == []


def save_for_ever(store, file):
    while True:
        store.save("x", file)


def test_a_saved_file_is_one_version_also_after_a_kill(store, peer, tmp_path):
    tensor, file = store.zeros(MiB, name="x"), tmp_path / "x.npy"
    saver = peer(save_for_ever, file)
    eventually(file.exists, 60)
    for value in range(10):
        tensor.fill_(value)
        assert np.ptp(np.load(file)) == 0
    saver.kill()
    assert (np.load(file).shape, np.ptp(np.load(file))) == ((MiB,), 0)


@pytest.mark.parametrize("has_room", [True, False])
def test_writers_do_not_wait_for_a_slow_disk(store, tmp_path, monkeypatch, has_room):
    x, seen = store.zeros(24 * MiB, dtype="uint8", name="x"), []
    writer = threading.Thread(target=x.fill_, args=(1,))
    write = saving._write

    def slowly(chunks):
        for number, chunk in enumerate(chunks):
            if number == 1:
                writer.start()
                time.sleep(0.3)
            if number == 2:
                writer.join(30 if has_room else 0.1)
                seen.append(writer.is_alive())
            yield chunk

    monkeypatch.setattr(saving, "_write", lambda path, data, mode: write(path, slowly(data), mode))
    if not has_room:
        no_room = SimpleNamespace(memory_room=lambda: SimpleNamespace(free=0))
        monkeypatch.setattr("tensorwell._files.one_version.host", no_room)
    store.save("x", tmp_path / "x.npy")
    writer.join()
    assert (seen, np.load(tmp_path / "x.npy").any()) == ([not has_room], False)


def private_growth(store, folder):
    """In KiB, at its peak. Mapped pages of the store count towards the peak, and are taken off."""
    store.load(folder / "small.npy", "x")
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = status("VmHWM")
    tensor = store.load(folder / "large.npy", "x")
    store.save("x", folder / "out.safetensors")
    return status("VmHWM") - before - (tensor.nbytes >> 10 if store.shared_memory else 0)


def test_files_stream(peer, tmp_path):
    np.save(tmp_path / "small.npy", BASE)
    np.save(tmp_path / "large.npy", np.ones(48 * MiB, np.uint8))
    assert peer(private_growth, tmp_path).result() < 20 * 1024


def on_a_terminal(store, folder):
    master, terminal = pty.openpty()
    os.environ |= {"TERM": "xterm", "COLUMNS": "100"}
    with open(terminal, "w") as sys.stderr:
        store.save("g", folder / "[red]out.safetensors")
        store.load(folder / "[red]out.safetensors", "h")
    sys.stderr = sys.__stderr__
    shown = b""
    with suppress(OSError):  # a terminal's end
        while data := os.read(master, 1 << 16):
            shown += data
    return shown.decode()


def test_a_progress_bar_shows_on_a_terminal_only(store, peer, tmp_path, capfd):
    ones = np.ones(2 * MiB, np.uint8)
    store.put_group("g", {"a": ones, "tied": ones})
    store.save("g", tmp_path / "quiet.npz")
    assert capfd.readouterr() == ("", "")
    shown = peer(on_a_terminal, tmp_path).result()
    assert "[red]out.safetensors" in shown
    assert shown.count("2.0/2.0 MiB") >= 2
    assert store.get_group("h").nbytes == 2 * MiB


@pytest.mark.parametrize("path", ["embedded"])
def test_members_saved_out_of_order_are_not_read_over_and_over(store, tmp_path):
    members = {f"m{n}": np.full(8192, n, ("int64", "int32")[n % 2]) for n in range(400)}
    group = store.put_group("g", members, device="disk")  # which sorts them by dtype
    with mock.patch.object(store._backend, "read", wraps=store._backend.read) as read:
        store.save("g", tmp_path / "g.npz")
    assert sum(run.stop - run.start for (_, [run], _), _ in read.call_args_list) <= 3 * group.nbytes
    with np.load(tmp_path / "g.npz") as saved:
        np.testing.assert_equal(dict(saved), members)


def test_many_members_are_saved_in_few_reads(store, tmp_path):
    random = np.random.default_rng(0)
    members = {
        f"m{n}": random.integers(100, size=n % 7 * 1001).astype(("int8", "float64")[n % 2])
        for n in range(1500)
    }
    members |= {"large": random.random(100_000), "after": np.ones(3), "tied": members["m1"]}
    store.put_group("g", members)
    backend = store._backend
    with (
        mock.patch.object(backend, "read", wraps=backend.read) as read,
        mock.patch.object(backend, "reading", wraps=backend.reading) as reading,
    ):
        store.save(name_or_prefix="g", path=tmp_path / "g.safetensors")
    assert read.call_count + reading.call_count < 20
    loaded = store.load(tmp_path / "g.safetensors", name_or_prefix="again").numpy()
    np.testing.assert_equal(loaded, members)
