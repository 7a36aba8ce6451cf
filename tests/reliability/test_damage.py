"""Files that were removed or cut short from outside, and what `check` makes of a store."""

import os
import shutil

import numpy as np
import pytest
from processes import in_child, insides_of, storage_files

import tensorwell as tw
from harness import MiB, Server, empty_out
from tensorwell_core.store.fsck import Report, check

DATA = np.arange(50_000.0)
HARMS = {
    "removed": os.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, DATA.nbytes // 2),
}
harms = pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)


@pytest.fixture
def disk(directory):
    return directory.parent / "disk"


@pytest.fixture
def store(directory, disk):
    with tw.open(directory, disk_dir=disk) as store:
        yield store


@pytest.fixture
def insides(store, directory):
    with insides_of(directory) as insides:
        yield insides


def only_file(directory):
    [file] = [*storage_files(directory), *directory.parent.glob("disk/*.safetensors")]
    return file


def tamper(insides, sql):
    insides.writer.run(insides.database.change, sql)


@harms
@pytest.mark.parametrize("device", ["shm", "disk"])
def test_a_lost_file_is_an_error_and_its_name_can_go(store, insides, directory, harm, device):
    for remedy in (lambda: store.put("x", DATA, device=device), lambda: store.delete("x")):
        store.put("x", DATA, device=device)
        insides.make_room()
        harm(only_file(directory))
        for call in (store.get, store.read):
            with pytest.raises(tw.NotFound, match="'x' was removed or cut short"):
                call("x")
        [loss] = check(insides).damaged
        assert "'x'" in loss
        assert "/" not in loss
        remedy()
        assert check(insides).damaged == []
    assert store.usage().used == store.usage().disk == 0


@harms
def test_a_handle_from_before_the_loss_raises_rather_than_crash(store, directory, harm):
    def scenario():
        x = store.put("x", DATA)
        harm(only_file(directory))
        for call in (
            x.tobytes,
            x.digest,
            x.clone,
            lambda: store.read("x"),
            lambda: x.fill_(1),
            lambda: x.resize_(MiB),
            lambda: x.append_(DATA),
        ):
            with pytest.raises(tw.NotFound, match="removed or cut short"):
                call()

    in_child(scenario)


def test_a_group_that_was_cut_short_raises_rather_than_crash(store, directory):
    def scenario():
        group = store.put_group("g", {"a": DATA, "b": -DATA})
        os.truncate(only_file(directory), DATA.nbytes + 4096)
        with pytest.raises(tw.NotFound, match="cut short"):
            group["b"].numpy(copy=True)

    in_child(scenario)
    with pytest.raises(tw.NotFound, match="cut short"):
        store.get_group("g")
    store.delete_group("g")


@pytest.mark.parametrize("length", [0, 300_000])
def test_a_table_that_was_cut_short_raises_rather_than_crash(store, directory, length):
    def scenario():
        table = store.table("t", {"x": "float64"}, len(DATA))
        reader = table.reader("r")
        table.extend({"x": DATA})
        os.truncate(only_file(directory), length)
        for call in (
            lambda: table.add({"x": 1}),
            lambda: table.sample(5000),
            table.latest,
            table.status,
            reader.take().__enter__,
            lambda: store.save("t", directory.parent / "t.npz"),
        ):
            with pytest.raises(tw.NotFound, match="cut short"):
                call()

    in_child(scenario)
    with pytest.raises(tw.NotFound, match="cut short"):
        len(store.table("t"))
    store.delete("t")


def test_an_array_outlives_the_removal_of_the_whole_directory(store, directory):
    array = store.put("x", DATA).numpy()
    shutil.rmtree(directory)
    assert np.array_equal(array, DATA)


@harms
def test_a_harmed_pool_file_is_not_trusted(store, directory, harm):
    store.put("x", DATA)
    store.delete("x")
    harm(only_file(directory))
    assert not store.empty(50_000, dtype="float64", deterministic=False).numpy().any()


def test_over_http_a_lost_file_is_an_error_without_a_path(directory):
    with Server(directory) as server, server.connect(shared_memory=False) as store:
        x = store.put("x", DATA)
        os.truncate(only_file(directory), 100)
        for call in (x.numpy, x.zero_, lambda: store.read("x")):
            with pytest.raises(tw.NotFound, match="cut short") as raised:
                call()
            assert str(directory) not in str(raised.value)
        store.delete("x")


def test_a_process_of_a_removed_store_cannot_reach_its_successor(store, directory):
    store.put("x", [1])
    shutil.rmtree(directory)
    with tw.open(directory) as successor:
        for number in range(5):
            successor.put(str(number), [number])
        with pytest.raises(tw.NotFound, match="removed"):
            store.read("x")
        with pytest.raises(tw.Unavailable, match="directory was removed"):
            store.put("y", [1])
        store.delete("x")
        assert [successor[name].item() for name in successor] == [*range(5)]


@pytest.mark.parametrize("lost", ["format", "id", "*/header", "*/claims", "*/ballast"])
def test_the_small_files_are_made_again(directory, disk, lost):
    def fill():
        with tw.open(directory, disk_dir=disk) as store:
            store.put("x", DATA)
            return store.put("on disk", DATA, device="disk").version

    version = in_child(fill)
    next(directory.glob(lost)).unlink()
    with tw.open(directory) as store, insides_of(directory) as insides:
        assert store.put("y", -DATA, device="disk").version > version
        assert np.array_equal(store.read("x"), DATA)
        assert check(insides) == Report(3, 0, 3, 0, [], [])


def test_a_removed_index_does_not_pass_for_an_empty_store(directory):
    in_child(lambda: tw.open(directory).close())
    next(directory.glob("*/index.db")).unlink()
    with pytest.raises(tw.TensorwellError, match="index was removed"):
        tw.open(directory)


def test_check_leaves_alone_whatever_has_an_owner(store, insides):
    store.link("alias", store.put("x", DATA))
    store.put_group("g", {"a": DATA, "b": -DATA}, device="disk")
    store.empty(5, name="deferred", deferred=True)
    store.empty(5, name="meta", device="meta")
    temporary = store.ones(5)
    for hold in (
        lambda held: insides.copies.keep(1, held, "cache"),
        lambda held: insides.copies.keep(2, held, "replica"),
        lambda held: insides.leases.update("overdue", -1, {"ticket": held.storage.id}),
    ):
        hold(store.put_group("held", {"a": DATA})["a"]._handle)
        store.delete_group("held")
    assert check(insides) == Report(6, 1, 8, 0, [], [])
    assert temporary.tolist() == [1] * 5


def test_check_reclaims_what_has_no_owner(store, insides, directory, disk):
    store.put("x", DATA, device="disk")
    stray = only_file(directory)
    shutil.copy(stray, disk / f"copy of {stray.name}")
    (disk / stray.name.replace("x.", "y.")).write_bytes(bytes(MiB))
    (next(directory.glob("*/storages")) / "99999").write_bytes(bytes(MiB))
    report = check(insides)
    assert report.repaired == ["Removed 2 MiB of files that belonged to no tensor."]
    assert report.reclaimed_bytes == 2 * MiB
    assert len(list(disk.glob("*.safetensors"))) == 2
    assert check(insides) == Report(1, 0, 1, 0, [], [])


def test_check_reclaims_what_a_dead_process_held(store, insides):
    in_child(lambda: store.zeros(MiB, dtype="uint8").nbytes)
    assert check(insides) == Report(0, 0, 0, MiB, [], [])


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE storages SET names = 0",
        "UPDATE storages SET names = 5, holds = 2",
        "INSERT INTO holds SELECT 'no such lease', '', id FROM storages",
    ],
)
def test_check_repairs_counts_before_it_trusts_them(store, insides, sql):
    store.put("x", DATA)
    tamper(insides, sql)
    assert check(insides).repaired
    assert check(insides) == Report(1, 0, 1, 0, [], [])
    assert np.array_equal(store.read("x"), DATA)
    empty_out(store)


def test_check_repairs_the_header(store, insides):
    version = store.put("x", DATA).version
    insides.header.totals.charged, insides.header.counter = 1 << 50, 1
    assert len(check(insides).repaired) == 2
    assert store.put("y", DATA).version > version


def test_a_name_without_a_storage_is_dropped_and_reported(store, insides):
    store.put("x", DATA)
    store.put_group("g", {"a": DATA})
    tamper(insides, "DELETE FROM storages")
    report = check(insides)
    assert (len(report.damaged), report.tensors, report.groups) == (2, 0, 0)
    assert check(insides) == Report(0, 0, 0, 0, [], [])


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_text("{")])
def test_check_writes_a_lost_record_again(store, insides, disk, harm):
    store.put("x", DATA, device="disk")
    [record] = disk.glob("names/*.json")
    whole = record.read_text()
    harm(record)
    assert len(check(insides).repaired) == 1
    assert record.read_text() == whole


def test_a_delete_while_the_disk_is_away_reaches_it_later(store, insides, disk):
    store.put("x", DATA, device="disk")
    away = disk.rename(disk.with_name("away"))
    assert check(insides).damaged == [
        "The disk directory is missing, or is mounted at another path."
    ]
    store.delete("x")
    store.put("y", DATA)
    away.rename(disk)
    assert check(insides).storages == 1
    assert not [*disk.glob("*.safetensors"), *disk.glob("names/*.json")]


def test_a_disk_that_is_gone_for_good_can_be_replaced(store, directory, disk):
    store.put("x", DATA, device="disk")
    shutil.rmtree(disk)
    with pytest.raises(tw.Conflict, match="delete them first"):
        tw.open(directory, disk_dir=disk.with_name("new"))
    store.delete("x")
    tw.open(directory, disk_dir=disk.with_name("new")).close()
    assert np.array_equal(store.put("x", DATA, device="disk").numpy(), DATA)


@pytest.mark.parametrize("start", [0, 1024, 20_000])
def test_a_damaged_index_is_an_error_of_ours_and_costs_no_file(directory, start):
    def fill():
        with tw.open(directory) as store:
            for number in range(300):
                store.put(f"{number:0100}", number)

    in_child(fill)
    with next(directory.glob("*/index.db")).open("r+b") as index:
        index.seek(start)
        index.write(b"\xff" * 8192)
    with pytest.raises(tw.TensorwellError, match="index is damaged"), tw.open(directory) as store:
        store.list()
    if start == 20_000:  # the store still opens
        with insides_of(directory) as insides:
            assert "index is damaged" in check(insides).damaged[0]
    assert len(storage_files(directory)) == 300
