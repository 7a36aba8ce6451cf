import io
import json
import os
import struct
import sys
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.numpy as reference
from hypothesis import given

from tensorwell._files.load import opened
from tensorwell_core.dtypes import UINT8, resolve
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats import checkpoints, npy, npz, saving
from tensorwell_core.formats.contents import Contents
from tensorwell_core.formats.progress import counted, with_progress
from tensorwell_core.layout import contiguous
from tensorwell_core.limits import MiB
from tensorwell_core.stream import Stream, pour_many

from .support import assert_holds, damaged, joined, noise, seeded, stream_of

ARRAYS = {
    "layer/weight": noise("f4", (600, 500)),
    "file.npy": noise("u1", (3,)),
    "scalar": np.array(7),
    "empty": np.zeros((0, 2)),
    "also empty": np.zeros((0, 2)),
}
SUFFIXES = [".npy", ".npz", ".safetensors"]
ONE = stream_of(np.arange(4))


@contextmanager
def open_file(path):
    with opened(path) as contents:
        yield contents.data


def save_file(path, data, key):
    saving.save_file(path, Contents(data), key)


def refused(path, cause):
    with pytest.raises(InvalidArgument, match=cause), open_file(path):
        pass


def only(contents):
    return contents if isinstance(contents, Stream) else contents["x"]


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_groups_come_back_in_order_and_tied(tmp_path, suffix):
    path = tmp_path / f"group{suffix}"
    members = {key: stream_of(array) for key, array in ARRAYS.items()}
    members = {"head": members["layer/weight"]} | members
    save_file(path, members, "unused")
    with open_file(path) as loaded:
        assert list(loaded) == list(members)
        assert loaded["head"] is loaded["layer/weight"]
        assert len(set(loaded.values())) == len(ARRAYS)
        for key in [*reversed(ARRAYS), *ARRAYS]:
            assert_holds(loaded[key], ARRAYS[key])
        pairs = list(zip(loaded["head"].chunks(), loaded["head"].chunks(), strict=True))
        assert len(pairs) > 1
        assert all(left == right for left, right in pairs)


def test_other_tools_read_what_is_saved(tmp_path):
    for suffix in SUFFIXES:
        save_file(tmp_path / f"a{suffix}", ONE, "x")
    save_file(tmp_path / "tied.npz", {"a": ONE, "b": ONE}, "")
    assert np.load(tmp_path / "a.npy").tolist() == [0, 1, 2, 3]
    assert reference.load_file(tmp_path / "a.safetensors")["x"].tolist() == [0, 1, 2, 3]
    with np.load(tmp_path / "a.npz") as single, np.load(tmp_path / "tied.npz") as tied:
        assert single["x"].tolist() == tied["a"].tolist() == tied["b"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_reads_numpys_archives(tmp_path, save):
    arrays = ARRAYS | {"odd": noise(">c8", (3, 4)).T, "zeros": np.zeros(4 * MiB)}
    save(tmp_path / "a.npz", **arrays)
    with open_file(tmp_path / "a.npz") as loaded:
        assert list(loaded) == list(arrays)
        for key, array in arrays.items():
            assert_holds(loaded[key], array)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_home_and_upper_case(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_file(f"~/A{suffix.upper()}", ONE, "x")
    assert os.listdir(tmp_path) == [f"A{suffix.upper()}"]
    with open_file(f"~/A{suffix.upper()}") as loaded:
        assert_holds(only(loaded), np.arange(4))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_memory_stays_bounded(tmp_path, suffix):
    large = Stream(contiguous(UINT8, (24 * MiB,)), lambda: (bytes(MiB) for _ in range(24)))
    tracemalloc.start()
    try:
        save_file(tmp_path / f"a{suffix}", large, "x")
        with open_file(tmp_path / f"a{suffix}") as loaded:
            assert sum(map(len, only(loaded).chunks())) == 24 * MiB
        assert tracemalloc.get_traced_memory()[1] < 8 * MiB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_save_leaves_the_old_file(tmp_path, suffix):
    def interrupted():
        yield bytes(8)
        raise KeyboardInterrupt

    path = tmp_path / f"a{suffix}"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        save_file(path, Stream(ONE.layout, interrupted), "x")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_permissions_are_those_of_an_ordinary_write(tmp_path):
    path = tmp_path / "a.npy"
    (tmp_path / "plain").touch()
    save_file(path, ONE, "x")
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o600)
    save_file(path, ONE, "x")
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.npy", {"x": ONE}, "one tensor"),
        ("a.pt", ONE, "suffix"),
        ("a.npz", stream_of(noise(resolve("bfloat16").numpy, (1,))), "bfloat16"),
        ("a.safetensors", stream_of(np.zeros(1, complex)), "complex128"),
    ],
)
def test_refused_saves_leave_nothing(tmp_path, name, contents, cause):
    with pytest.raises(InvalidArgument, match=cause):
        save_file(tmp_path / name, contents, "x")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.pkl", b"\x80", "pickles are never loaded"),
        ("a.bin", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.csv", b"1,2", "suffix"),
        ("a.npz", b"", "not a zip"),
    ],
)
def test_other_files_are_called_what_they_are(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    refused(tmp_path / name, f"{name}: .*{cause}")


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError), open_file(tmp_path / "model"):
        pass
    with pytest.raises(FileNotFoundError):
        save_file(tmp_path / "missing/a.npy", ONE, "x")
    refused(None, "path")


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
@pytest.mark.parametrize(("change", "cause"), [(-1, "too short"), (1, "too long")])
def test_a_wrong_length_is_found_on_opening(tmp_path, suffix, change, cause):
    path = tmp_path / f"a{suffix}"
    save_file(path, ONE, "x")
    os.truncate(path, path.stat().st_size + change)
    refused(path, cause)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_truncated_while_open(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    save_file(path, stream_of(ARRAYS["layer/weight"]), "x")
    with open_file(path) as loaded:
        os.truncate(path, 50_000)
        with pytest.raises(InvalidArgument, match="cut short"):
            joined(only(loaded).chunks())
        with pytest.raises(InvalidArgument, match="cut short"):
            only(loaded).pour(np.empty(only(loaded).layout.nbytes, np.uint8))


def test_members_of_every_size_are_poured_together_and_counted_once(tmp_path):
    sizes = [0, 1, 300_000, 4 * MiB, 9 * MiB + 5]
    members = {f"m{size}": noise("u1", (size,)) for size in sizes}
    reference.save_file(members, path := tmp_path / "a.safetensors")
    targets, steps = {key: np.empty_like(array) for key, array in members.items()}, []
    with open_file(path) as loaded:
        streams = counted(loaded, steps.append)
        pour_many((targets[key], streams[key]) for key in members)
    assert all(np.array_equal(targets[key], members[key]) for key in members)
    assert sum(steps) == sum(sizes)


def archive(data, name="x.npy", method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def patched(data, offset, value):
    """With one field of the central directory's entry overwritten."""
    result = bytearray(data)
    struct.pack_into("<I", result, data.rindex(b"PK\1\2") + offset, value)
    return bytes(result)


MEMBER = npy.header(UINT8, (64,)) + bytes(range(64))
BAD_ARCHIVES = {
    "objects": (archive(MEMBER.replace(b"'|u1'", b"'|O' ")), "'x.npy'.*pickled"),
    "torch.save": (archive(b"\x80", "archive/data.pkl"), "is a pickle"),
    "other file": (archive(b"hello", "notes.txt"), "holds no .npy data"),
    "not an array": (archive(b"hello"), "not in .npy format"),
    "huge shape": (archive(npy.header(UINT8, (1 << 50,))), "too short"),
    "padding": (archive(MEMBER + bytes(MiB)), "too long"),
    "impossible size": (patched(archive(MEMBER), 24, 1 << 31), "can unpack to"),
    "more than the archive": (patched(archive(MEMBER), 20, 1 << 31), "more bytes than it has"),
    "checksum": (patched(archive(MEMBER), 16, 0), "CRC"),
    "encrypted": (patched(archive(MEMBER), 8, 1), "is encrypted"),
    "bzip2": (archive(MEMBER, method=zipfile.ZIP_BZIP2), "compression method"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_ARCHIVES.values(), ids=BAD_ARCHIVES)
def test_bad_archives_are_refused_on_opening(tmp_path, data, cause):
    (tmp_path / "a.npz").write_bytes(data)
    refused(tmp_path / "a.npz", cause)


def test_duplicate_members(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as zipped:
        zipped.writestr("x.npy", MEMBER)
        zipped.writestr("x", MEMBER)
    refused(tmp_path / "a.npz", "duplicate member 'x'")


@seeded
@given(damaged(archive(MEMBER)))
def test_a_damaged_archive_never_gives_wrong_values(data):
    try:
        values = [joined(member.chunks()) for member in npz.read(io.BytesIO(data)).data.values()]
    except InvalidArgument:
        return
    assert all(value == bytes(range(64)) for value in values)


INDEX = "model.safetensors.index.json"
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.fixture
def snapshot(tmp_path):
    """As in the Hugging Face cache, where every file is a symlink to a blob."""
    directory = tmp_path / "snapshot"
    directory.mkdir()
    reference.save_file({"a": np.arange(2), "stale": np.ones(1)}, tmp_path / "0", {"tied": "a"})
    reference.save_file({"b": np.arange(3)}, tmp_path / "1")
    weight_map = {"b": SHARDS[1], "a": SHARDS[0]}
    index = {"metadata": {"total_size": 40, "head": "b"}, "weight_map": weight_map}
    (tmp_path / "2").write_text(json.dumps(index))
    for blob, name in enumerate([*SHARDS, INDEX]):
        (directory / name).symlink_to(f"../{blob}")
    return directory


@pytest.mark.parametrize("name", [".", INDEX])
def test_a_sharded_checkpoint(snapshot, name):
    with open_file(snapshot / name) as loaded:
        assert list(loaded) == ["b", "a"]
        assert_holds(loaded["a"], np.arange(2))
        assert_holds(loaded["b"], np.arange(3))


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        (None, "weight_map"),
        ({"a": 1}, "weight_map"),
        ({"a": SHARDS[1]}, "lacks it"),
        ({"a": "../0"}, "not a file in the index's directory"),
        ({"a": "/0"}, "not a file in the index's directory"),
    ],
)
def test_a_bad_index(snapshot, weight_map, cause):
    (snapshot / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    refused(snapshot, cause)


def test_directories_without_an_index(snapshot):
    (snapshot / INDEX).unlink()
    refused(snapshot, "holds the shard")
    (snapshot / SHARDS[0]).unlink()
    (snapshot / SHARDS[1]).rename(snapshot / "model.safetensors")
    (snapshot / "pytorch_model.bin").touch()
    with open_file(snapshot) as loaded:
        assert list(loaded) == ["b"]
    (snapshot / "model.safetensors").unlink()
    (snapshot / "pytorch_model.bin").unlink()
    refused(snapshot, "holds no .safetensors file")


@pytest.mark.parametrize(
    "names",
    [
        "model.safetensors model.safetensors.index.json model-00001-of-00002.safetensors",
        "model.safetensors.index.json consolidated.safetensors pytorch_model.bin",
        "model.safetensors model.fp16.safetensors model.safetensors.index.fp16.json",
        "model.safetensors.index.fp16.json model.fp16-00001-of-00002.safetensors",
        "model.safetensors.fp16.index.json model-00001-of-00002.fp16.safetensors",
        "pytorch_model.bin training_args.bin optimizer.pt",
        "diffusion_pytorch_model.safetensors.index.json diffusion_pytorch_model.safetensors",
        "a.safetensors a.safetensors.index.json a-00001-of-00002.safetensors",
        "a.safetensors a.fp16.safetensors a.bin",
        "a.safetensors.index.json first.safetensors second.safetensors",
        "a.safetensors.index.json a.safetensors.index.fp16.json",
        "a.safetensors a.safetensors.index.fp16.json a.fp16-00001-of-00002.safetensors",
        "v1.5.safetensors .hidden.safetensors",
        "weights.PT README.md",
    ],
)
def test_a_folder_gives_the_first_of_these(tmp_path, names):
    for name in names.split():
        (tmp_path / name).touch()
    assert checkpoints.find(tmp_path).name == names.split()[0]


def test_a_folder_with_several_checkpoints(tmp_path):
    for name in ("a.safetensors", "b.safetensors"):
        (tmp_path / name).touch()
    refused(tmp_path, "several")


def test_no_bar_without_a_terminal(capsys):
    with with_progress(ONE, "Loading") as wrapped:
        assert wrapped is ONE
    assert capsys.readouterr() == ("", "")


def test_a_bar_on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as output, open(terminal, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        with with_progress({"a": ONE, "b": ONE}, "[/x]") as wrapped:
            assert wrapped["a"] is wrapped["b"]
            assert_holds(wrapped["a"], np.arange(4))
            assert_holds(wrapped["b"], np.arange(4))
        monkeypatch.undo()
        print("end", file=stderr, flush=True)
        shown = output.readline() + output.readline()
    assert b"[/x]" in shown
    assert b"32/32 bytes" in shown


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_chunk_longer_than_a_step_of_writing_is_saved_whole(tmp_path, suffix):
    array = noise("u1", (9 * MiB + 5,))
    stream = Stream(contiguous(UINT8, array.shape), lambda: iter([array.data]))
    save_file(path := tmp_path / f"long{suffix}", stream, "x")
    loaded = reference.load_file(path) if suffix == ".safetensors" else np.load(path)
    assert np.array_equal(loaded if suffix == ".npy" else loaded["x"], array)
