"""The disk directory: its files, and what a new store finds in it."""

import os
import shutil
import signal
import time

import numpy as np
import pytest
import safetensors.numpy

import tensorwell as tw
from harness import MiB, eventually, python
from tensorwell_core.store.fsck import check


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def reboot(directory, disk):
    """A new store, with nothing of the last one but its disk directory."""
    stores = []

    def open_anew():
        if stores:
            stores[-1].close()
        shutil.rmtree(directory, ignore_errors=True)
        stores.append(tw.open(directory, capacity="8MiB", disk_dir=disk))
        return stores[-1]

    yield open_anew
    stores[-1].close()


def data_files(disk):
    return sorted(disk.glob("*.safetensors"))


def test_other_tools_open_the_files(reboot, disk):
    store = reboot()
    x = store.put("data/x", np.arange(6.0).reshape(2, 3).T, device="disk")
    x[0] = -1
    x.flush()
    group = store.put_group("g", {"a": np.ones(2, "int8"), "b": np.eye(2)}, device="disk")
    assert safetensors.numpy.load_file(disk / x.file)["data/x"].tolist() == x.tolist()
    loaded = safetensors.numpy.load_file(disk / group["a"].file)
    assert {key: array.tolist() for key, array in loaded.items()} == {
        "a": [1, 1],
        "b": [[1, 0], [0, 1]],
    }


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_reaches_its_file_whole(reboot, disk, order):
    array = np.arange(1501 * 1601, dtype="int32").reshape(1501, 1601, order=order)
    x = reboot().put("x", array, device="disk")
    assert np.array_equal(x.numpy(), array)
    assert np.array_equal(safetensors.numpy.load_file(disk / x.file)["x"], array)


def test_a_new_store_finds_names_groups_and_views(reboot, disk):
    store = reboot()
    store.put("x", [0], device="disk")
    x = store.put("x", np.arange(6, dtype="complex128"), device="disk")
    store.link("tail", x[4:])
    store.put_group("g", {"w": [1.5]}, key="v1", device="disk")
    store.put("deleted", [1], device="disk")
    store.delete("deleted")
    store.put("moved", [1], device="disk")
    store.put("moved", [2])
    store.put("brief", [1], device="disk", ttl=0.2)
    temporary = store.ones(2, device="disk")
    version = x.fill_(3).flush().version
    del x, temporary

    store = reboot()
    eventually(lambda: list(store) == ["g/w", "tail", "x"])
    assert (store.read("x").tolist(), store["tail"].storage_offset()) == ([3] * 6, 4)
    assert (store.get_group("g").key, store.read("g/w").tolist()) == ("v1", [1.5])
    assert store.put("new", [1]).version > version
    store["tail"].zero_()
    assert store.read("x").tolist() == [3] * 4 + [0] * 2
    eventually(lambda: store.usage() and len(data_files(disk)) == 2)


def test_a_new_store_finds_attributes_history_and_renamed_names(reboot):
    store = reboot()
    for step in range(4):
        store.put_group("g", {"w": [step]}, attrs={"step": step}, keep=3, device="disk")
    store.put("x", [1], device="disk")
    store.set_attrs("x", {"unit": "m"})
    store.rename("g", "g/best")
    store.rename("x", "y")
    store = reboot()
    assert (list(store), store["y"].attrs) == (["g/best/w", "y"], {"unit": "m"})
    store.put_group("g/best", {"w": [4]}, attrs={"step": 4}, device="disk")
    kept = store.history("g/best")
    assert [entry.attrs["step"] for entry in kept] == [4, 3, 2]
    assert store.get_group("g/best", version=kept[-1].version)["w"].tolist() == [2]


def test_no_version_comes_again_after_a_reboot(reboot):
    versions = [reboot().zeros(2, name="x", device="disk").version]
    for value in (1, 2):
        x = reboot()["x"]
        versions += [x.version, x.fill_(value).flush().version]
    assert versions == sorted(set(versions))
    assert versions[-1] < 2**53  # which JavaScript still holds exactly


def test_a_tensor_can_exceed_the_capacity(reboot):
    store = reboot()
    store.arange(4 * MiB, name="x", device="disk")
    assert reboot().read("x", slice(-2, None)).tolist() == [4 * MiB - 2, 4 * MiB - 1]


def test_puts_that_returned_survive_a_kill_and_the_loss_of_memory(reboot, directory, disk):
    reboot().close()
    writer = """
        store = tw.open(sys.argv[1])
        for value in range(10**6):
            store.put("x", np.full(50_000, value), device="disk")
            print(value, flush=True)
    """
    with python(writer, directory) as process:
        for _ in range(5):
            process.stdout.readline()
        process.send_signal(signal.SIGKILL)
        acknowledged = int(["4", *process.stdout.read().split()][-1])
    [value] = np.unique(reboot().read("x"))
    assert value - acknowledged in (0, 1)
    assert len(data_files(disk)) == 1


def test_files_of_others_are_left_alone(reboot, disk):
    disk.mkdir()
    (disk / "model.safetensors").write_bytes(b"mine")
    store = reboot()
    store.put("x", [1], device="disk")
    store.delete("x")
    assert [file.name for file in data_files(disk)] == ["model.safetensors"]


def test_it_needs_a_directory_which_the_store_remembers(directory, disk, monkeypatch):
    with tw.open(directory) as store, pytest.raises(tw.InvalidArgument, match="disk_dir"):
        store.empty(1, device="disk")
    with monkeypatch.context() as patch:
        patch.setenv("TENSORWELL_DISK_DIR", os.fspath(disk))
        tw.open(directory).close()
    with tw.open(directory) as store:
        assert (disk / store.empty(1, device="disk", name="x").file).exists()
    with pytest.raises(tw.Conflict, match="another disk directory"):
        tw.open(directory, disk_dir=disk.with_name("other"))


def test_two_open_stores_cannot_share_one(reboot, directory, disk):
    reboot().put("x", [1], device="disk")
    with pytest.raises(tw.Conflict, match="uses this disk directory"):
        tw.open(directory.with_name("second"), disk_dir=disk)


def test_a_closed_store_hands_over_its_directory_and_can_take_it_back(directory, disk):
    with tw.open(directory, disk_dir=disk) as first:
        first.put("x", [1], device="disk")
        first.put("in memory", [5])
    with tw.open(directory.with_name("second"), disk_dir=disk) as second:
        assert second.read("x").tolist() == [1]
        second.put("x", [2], device="disk")
    with tw.open(directory, disk_dir=disk) as first:
        assert (first.read("x").tolist(), first.read("in memory").tolist()) == ([2], [5])


def test_a_store_follows_its_directory_to_another_path(directory, disk):
    with tw.open(directory, disk_dir=disk) as store:
        version = store.put("x", [1], device="disk").version
    moved = disk.rename(disk.with_name("moved"))
    with tw.open(directory, disk_dir=moved) as store:
        assert (store["x"].tolist(), store["x"].version) == ([1], version)
        store.delete("x")
        eventually(lambda: not data_files(moved))


def test_a_history_outlasts_a_reboot_after_the_ttl_of_a_replaced_version(reboot):
    store = reboot()
    seconds = 4  # for which it must last, until the next version is on the disk
    for step, ttl in enumerate([None, seconds, None]):
        store.put_group("g", {"step": np.array([step])}, device="disk", keep=3, ttl=ttl)
    store.rename("g", "moved")
    time.sleep(seconds)
    store = reboot()
    kept = [store.get_group("moved", version=it.version) for it in store.history("moved")]
    assert [group["step"].item() for group in kept] == [2, 1, 0]


def test_versions_on_disk_outlast_a_reboot_when_the_newest_is_in_memory(reboot):
    store = reboot()
    for step, device in enumerate(["disk", "disk", "shm"]):
        store.put_group("run", {"w": [step]}, keep=3, attrs={"step": step}, device=device)
    assert not check(store._backend.store).repaired
    store = reboot()
    assert [version.attrs["step"] for version in store.history("run")] == [1, 0]
    for step in (3, 4, 5):
        store.put_group("run", {"w": [step]})
    assert "run" not in reboot()


def test_versions_on_disk_follow_what_later_ones_in_memory_say_of_the_name(reboot):
    store = reboot()
    store.put_group("run", {"w": [0]}, keep=5, device="disk")
    store.put_group("run", {"w": [1]}, ttl=1000)
    store.put_group("run", {"w": [2]}, keep=7)
    group = reboot().get_group("run")._handle
    assert (group.keep, group.whole.expires) == (7, None)


def test_a_refused_change_on_disk_leaves_batches_their_shared_commit(reboot):
    store = reboot()
    store.put("x", [1], device="disk")
    store.put_group("g", {"w": [0]})
    with pytest.raises(tw.Conflict):
        store.rename("x", "g/x")
    assert not store._backend.store.header.disk_behind
