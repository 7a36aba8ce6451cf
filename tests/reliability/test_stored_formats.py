"""What an earlier run stored still opens, and what a newer Tensorwell stored is left alone."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from processes import fingerprint, insides_of

import tensorwell as tw
from harness import ROOT, run_python
from tensorwell_core.store import local
from tensorwell_core.store.backing import disk_directory
from tensorwell_core.store.fsck import check
from tensorwell_core.store.index import schema

FIXTURES = ROOT / "tests/fixtures"
MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(params=[1, 2])
def old_store(request, directory):
    return shutil.copytree(FIXTURES / f"store-format-{request.param}", directory)


@pytest.fixture(params=[1, 2])
def old_disk(request, tmp_path):
    return shutil.copytree(FIXTURES / f"disk-format-{request.param}", tmp_path / "disk")


def assert_common_contents(store, device):
    assert np.array_equal(store.read("matrix"), MATRIX)
    assert store["matrix"].device == device
    assert (store["données"].dtype.name, store["données"].tolist()) == ("bfloat16", [1.5, 1.5])
    assert store["données"].expires
    model = store.get_group("model")
    assert (model.key, model["step"].item(), model["weight"].tolist()) == ("v1", 7, [*range(6)])
    assert np.shares_memory(model["weight"].numpy(), model["tied"].numpy())
    assert store.put("new", 1).version > max(store[name].version for name in ("matrix", "données"))


def test_a_store_of_each_format(old_store):
    with tw.open(old_store) as store, insides_of(old_store) as insides:
        report = check(insides)
        assert (report.tensors, report.groups, report.storages) == (11, 1, 9)
        assert report.damaged == report.repaired == []
        assert_common_contents(store, "shm")
        assert store.usage().capacity == 16 << 20
        store["matrix"][0, 1] = -1
        assert store["views/transposed"][1].tolist() == [-1, 5, 9]
        assert store["log"].append_(np.int64(5)).tolist() == [*range(6)]
        assert (store["deferred"].state, store["meta"].device) == ("deferred", "meta")
        assert store["seeded"].seed == (1 << 64) - 1
        with pytest.raises(tw.InvalidArgument, match="24 bytes"):
            store["bounded"].resize_(7)
        assert list(insides.leases.held("client")) == ["ticket"]


def test_a_disk_directory_of_each_format(old_disk, directory):
    with tw.open(directory, disk_dir=old_disk) as store:
        assert_common_contents(store, "disk")
        assert store.read("views/row").tolist() == MATRIX[1].tolist()


def test_the_fixtures_are_of_todays_formats(directory):
    def tables(connection):
        with closing(connection):
            return connection.execute("SELECT name, sql FROM sqlite_master").fetchall()

    today = sqlite3.connect(":memory:")
    today.executescript(schema.SCHEMA)
    [index] = shutil.copytree(FIXTURES / "store-format-2", directory).glob("store-*/index.db")
    advice = "raise the format's number, and run tests/fixtures/make_fixtures.py"
    assert tables(sqlite3.connect(index)) == tables(today), advice
    assert (FIXTURES / f"store-format-{local.FORMAT.version}").is_dir()
    assert (FIXTURES / f"disk-format-{disk_directory.FORMAT.version}").is_dir()


@pytest.mark.parametrize("whole", [True, False], ids=["like ours", "unlike ours"])
def test_a_newer_store_is_refused_untouched(old_store, whole):
    if not whole:
        shutil.rmtree(old_store)
        old_store.mkdir()
    (old_store / "format").write_text("Tensorwell store, format 3\n")
    before = fingerprint(old_store)
    with pytest.raises(tw.TensorwellError, match="has format 3.*upgrade"):
        tw.open(old_store, capacity="1GiB")
    assert fingerprint(old_store) == before


@pytest.mark.parametrize("old_store", [2], indirect=True)
def test_the_service_refuses_a_newer_store_untouched(old_store):
    (old_store / "format").write_text("Tensorwell store, format 3\n")
    before = fingerprint(old_store)
    command = [sys.executable, "-m", "tensorwell_service", "serve", "--port=0", "--dir", old_store]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert done.returncode
    assert "upgrade" in done.stderr
    assert "Traceback" not in done.stderr
    assert fingerprint(old_store) == before


def test_a_newer_disk_directory_is_refused_untouched(old_disk, directory):
    (old_disk / ".format").write_text("Tensorwell disk directory, format 3\n")
    before = fingerprint(old_disk)
    with pytest.raises(tw.TensorwellError, match="has format 3.*upgrade"):
        tw.open(directory, disk_dir=old_disk)
    assert fingerprint(old_disk) == before
    assert not directory.exists()


@pytest.mark.parametrize("name", ["format", "id"])
def test_someone_elses_file_of_our_name_is_left_alone(tmp_path, name):
    (tmp_path / name).write_bytes(b"../\xff")
    with pytest.raises(tw.InvalidArgument, match="is not a store"):
        tw.open(tmp_path)
    assert (tmp_path / name).read_bytes() == b"../\xff"


def test_files_copied_without_their_records_are_not_ours_to_remove(old_disk, directory):
    shutil.rmtree(old_disk / "names")
    files = set(old_disk.glob("*.safetensors"))
    with insides_of(directory, disk_dir=old_disk) as insides:
        assert check(insides).tensors == 0
    assert set(old_disk.glob("*.safetensors")) == files


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"storage": 1, "entry": 2}', "outside"])
def test_a_damaged_record_is_named_and_nothing_is_removed(old_disk, directory, text):
    record, files = min(old_disk.glob("names/*.json")), set(old_disk.glob("*.safetensors"))
    whole = record.read_text()
    if text == "outside":
        text = whole.replace(json.loads(whole)["storage"]["file"], "../elsewhere")
    record.write_text(text)
    with pytest.raises(tw.TensorwellError, match=f"{record.name} .* is damaged"):
        tw.open(directory, disk_dir=old_disk)
    assert set(old_disk.glob("*.safetensors")) == files
    record.write_text(whole)
    with tw.open(directory, disk_dir=old_disk) as store:
        assert_common_contents(store, "disk")


def test_a_disk_directory_passes_between_stores_but_is_never_shared(old_disk, directory):
    second = directory.parent / "second"
    with tw.open(directory, disk_dir=old_disk) as store:
        store.put("in memory", 1)
    with tw.open(directory), pytest.raises(tw.Conflict, match="uses this disk directory"):
        tw.open(second, disk_dir=old_disk)
    with tw.open(second, disk_dir=old_disk) as store:
        store.put("the second's", 2, device="disk")
        before = fingerprint(old_disk)
        with tw.open(directory) as first, insides_of(directory) as insides:
            assert list(first) == ["in memory"]
            assert check(insides).damaged == []
        assert fingerprint(old_disk) == before
    with tw.open(directory, disk_dir=old_disk) as store:
        assert_common_contents(store, "disk")
        assert store["the second's"].item() == 2


def test_a_process_that_missed_the_handover_removes_nothing(old_disk, directory):
    with tw.open(directory) as early:
        run_python("tw.open(sys.argv[1], disk_dir=sys.argv[2])", directory, old_disk)
        with tw.open(directory.parent / "second", disk_dir=old_disk) as store:
            early.delete("matrix")
            early.delete("views/row")
            early.usage()
            with pytest.raises(tw.TensorwellError, match="another store has it"):
                early.put("x", 1, device="disk")
            assert_common_contents(store, "disk")
