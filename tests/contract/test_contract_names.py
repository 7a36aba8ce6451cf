"""Putting, getting, linking, listing and deleting."""

import numpy as np
import pytest

import tensorwell as tw
from harness import KiB, MiB, eventually
from tensorwell_core import dtypes


@pytest.mark.parametrize("nbytes", [0, 4, KiB, 128 * KiB, 3 * MiB + 4, 9 * MiB])
def test_put_get_and_read_give_the_same_bytes(store, open_store, device, nbytes):
    data = np.arange(nbytes // 4, dtype="int32")
    put = store.put("x", data, device=device)
    other = open_store()
    got = other["x"]
    assert (got.name, got.shape, got.dtype, got.device) == ("x", data.shape, data.dtype, device)
    assert got.version == put.version
    for array in (got.numpy(), other.read("x"), np.asarray(put)):
        np.testing.assert_array_equal(array, data, strict=True)
    assert got.tobytes() == data.tobytes()


def test_every_dtype_keeps_its_bits(store, device):
    for dtype in dtypes.BUILT_IN:
        raw = bytes(range(2 if dtype.kind == "bool" else 256)) * 48
        data = np.frombuffer(raw, dtype.numpy).reshape(2, -1)
        assert store.put("x", data, device=device).dtype == dtype.numpy
        assert store.read("x").tobytes() == raw


def test_put_stores_a_row_major_copy(store, device):
    data = np.arange(6).reshape(2, 3).T
    tensor = store.put("x", data, device=device)
    data[:] = 0
    assert (tensor.stride(), tensor.tolist()) == ((2, 1), [[0, 3], [1, 4], [2, 5]])
    again = store.put("y", tensor.t())
    tensor.zero_()
    assert (again.device, again.stride()) == (device, (3, 1))
    assert again.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_read_is_private_and_takes_an_index_and_out(store, device):
    store.put("x", np.arange(12).reshape(3, 4), device=device)
    store.read("x")[:] = -1
    assert store.read("x", np.s_[1:, ::2]).tolist() == [[4, 6], [8, 10]]
    out = np.empty(4, "int64")
    assert store.read("x", -1, out=out) is out
    assert out.tolist() == [8, 9, 10, 11]
    with pytest.raises(tw.InvalidArgument, match="shape"):
        store.read("x", out=out)
    with pytest.raises(IndexError):
        store.read("x", 3)


def test_the_store_is_like_a_dict(store):
    store["a"] = [1]
    assert ("a" in store, "b" in store, 1 in store, list(store)) == (True, False, False, ["a"])
    del store["a"]
    for call in (store.get, store.read, store.delete):
        with pytest.raises(KeyError, match="no tensor is named 'a'"):
            call("a")


@pytest.mark.parametrize(
    "name", ["a/b/c", "é 名 🙂", "%2F?#&=+;", "x:fill", "..a", " a ", "a" * 512, "'\"\\<b>*"]
)
def test_names_are_labels(store, device, name):
    store.put(name, [1], device=device)
    assert [entry.name for entry in store.list()] == [name]
    assert store.read(name).tolist() == [1]
    assert store.wait(name) == store[name].version
    store.delete(name)
    assert name not in store


def test_bad_names_are_refused(store):
    for name in ("", "/a", "a/", "a//b", "a/../b", ".", "a\n", "a\0", "é" * 257, "\ud800", 1, None):
        with pytest.raises(tw.InvalidArgument, match="name"):
            store.put(name, [1])
    assert store.list() == []


def test_a_factory_refuses_a_name_that_is_taken(store, device):
    store.ones(2, name="x", device=device)
    with pytest.raises(tw.AlreadyExists, match="'x'"):
        store.zeros(MiB, name="x", device=device)
    assert store.read("x").tolist() == [1, 1]


def test_link_names_without_a_copy(store, device):
    temporary = store.arange(6, device=device)
    assert temporary.name is None
    before = store.usage()
    store.link("all", temporary)
    store.link("odd", temporary[1::2])
    after = store.usage()
    assert (after.used, after.disk, after.tensors) == (before.used, before.disk, 2)
    del temporary
    store["odd"].fill_(-1)
    store.delete("odd")
    assert store.read("all").tolist() == [0, -1, 2, -1, 4, -1]


def test_list_gives_metadata_in_order_by_prefix(store):
    for name in ("b", "a/2", "a/1", "a%", "ab"):
        store.zeros(2, 3, dtype="int8", name=name)
    assert [entry.name for entry in store.list()] == ["a%", "a/1", "a/2", "ab", "b"]
    assert [entry.name for entry in store.list("a/")] == ["a/1", "a/2"]
    [entry] = store.list("a%")
    assert (entry.shape, entry.dtype, entry.nbytes) == ((2, 3), np.int8, 6)


def test_versions_never_repeat(store, device):
    first = store.put("x", [1], device=device, if_version=0)
    versions = [first.version, first.fill_(2).version]
    with pytest.raises(tw.Conflict, match=f"has version {versions[1]}"):
        store.put("x", [3], if_version=versions[0])
    versions.append(store.put("x", [3], if_version=versions[1]).version)
    store.delete("x")
    versions.append(store.put("x", [4]).version)
    assert versions == sorted(set(versions))


def test_a_handle_keeps_its_storage_but_not_its_name(store, open_store, device):
    other = open_store()
    store.put("x", np.full(MiB, 7, "uint8"), device=device)
    handle = other["x"]
    array = other["x"][:4].numpy()
    for _ in range(3):  # enough for a freed storage to be recycled
        store.put("x", np.zeros(MiB, "uint8"), device=device)
    with pytest.raises(tw.Conflict, match="replaced"):
        handle.fill_(1)
    store.delete("x")
    assert (handle[-1].item(), array.tolist()) == (7, [7] * 4)
    del handle, array
    eventually(lambda: store.usage().used + store.usage().disk == 0)


def test_a_closed_store_says_so_and_its_arrays_stay_valid(open_store):
    with open_store() as store:
        array = store.put("x", [1, 2]).numpy()
    with pytest.raises(tw.Unavailable, match="closed"):
        store.get("x")
    assert array.tolist() == [1, 2]


def test_numpys_strings_serve_as_names_and_keys(store):
    name, member, key = np.array(["g", "w", "v1"])
    store.put_group(name, {member: np.ones(1)}, key=key)
    assert (list(store), store.get_group(name).key) == (["g/w"], "v1")
