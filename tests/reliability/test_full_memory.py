"""Real limits: a small tmpfs, another program that fills it, a cgroup and a full disk."""

import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from processes import Child, in_child, insides_of, mount_tmpfs, private_mounts

import tensorwell as tw
from harness import MiB, Server, empty_out, eventually, python, run_python
from tensorwell_core.memory import host
from tensorwell_core.store.fsck import check

BYTES = {"dtype": "uint8"}


@pytest.fixture
def on_tmpfs(tmp_path):
    """Runs a function in a child that has a tmpfs of its own."""

    def run(function, options="size=64m"):
        def confined():
            private_mounts()
            function(mount_tmpfs(tmp_path / "tmpfs", options))

        in_child(confined)

    return run


def fill(folder):
    """As another program would, to the last byte."""
    with open(folder / "filler", "ab", buffering=0) as file:
        for size in (MiB, 4096):
            with suppress(OSError):
                while file.write(bytes(size)):
                    pass
    assert os.statvfs(folder).f_bavail == 0


def allocate_until_refused(store, prefix, size, **options):
    for number in range(100_000):
        try:
            store.full(size, 7, name=f"{prefix}{number}", **BYTES, **options)
        except tw.OutOfMemory as error:
            assert f"{prefix}{number}" not in store
            return str(error)
    raise AssertionError("nothing was refused")


def assert_all_sevens(store):
    for name in store:
        assert (store[name].numpy() == 7).all()


@pytest.mark.parametrize(("capacity", "remedy"), [(None, "--capacity"), ("1GiB", "--shm-size")])
def test_dockers_default_64_mb(on_tmpfs, capacity, remedy):
    def scenario(folder):
        with tw.open(folder / "store", capacity=capacity) as store:
            assert capacity or 48 * MiB < store.usage().capacity < 60 * MiB
            with pytest.raises(tw.OutOfMemory, match="--shm-size"):
                store.empty(100 * MiB, **BYTES, deterministic=False)
            for size in (5 * MiB, 300_000, 3000):
                assert remedy in allocate_until_refused(store, f"{size}/", size)
            assert_all_sevens(store)
            empty_out(store)
            assert store.zeros(45 * MiB, **BYTES).numpy().sum() == 0

    on_tmpfs(scenario)


def test_every_call_that_allocates_is_refused_and_changes_nothing(on_tmpfs):
    def scenario(folder):
        data = np.full(3 * MiB, 7, np.uint8)
        with tw.open(folder / "store") as store:
            x, later = store.put("x", data), store.empty(MiB, deferred=True)
            store.put_group("group", {"a": data})
            before = [(entry.name, entry.shape, entry.version) for entry in store.list()]
            for call in (
                lambda: store.put("x", data),
                lambda: store.put("x", data[:100_000]),
                lambda: store.put_group("group", {"a": data, "b": data + 1}),
                lambda: store.zeros(MiB),
                lambda: x.resize_(9 * MiB),
                lambda: x.append_(data),
                lambda: x.reserve_(9 * MiB),
                x.clone,
                lambda: later.fill_(1),
                lambda: later.numpy(writable=True),
            ):
                fill(folder)
                with pytest.raises(tw.OutOfMemory, match="--shm-size"):
                    call()
            assert [(entry.name, entry.shape, entry.version) for entry in store.list()] == before
            assert_all_sevens(store)
            (folder / "filler").unlink()
            assert x.append_(data).shape == (6 * MiB,)

    on_tmpfs(scenario)


@pytest.mark.parametrize("reopened", [False, True])
def test_delete_works_when_another_program_has_filled_the_tmpfs(on_tmpfs, reopened):
    def scenario(folder):
        store = tw.open(folder / "store")
        for number in range(1500):
            store.empty(1000, name=f"{number:0200}", device="meta")  # deleting frees no page
        store.put_group("group", {f"{number:0400}": np.ones(1) for number in range(4000)})
        if reopened:
            store.close()
        fill(folder)
        with store, tw.open(folder / "store") as again:
            assert len(again.list()) == 5500
            empty_out(again)
            assert not again.list()

    on_tmpfs(scenario)


def test_names_cannot_take_the_room_that_deletes_need(on_tmpfs):
    def scenario(folder):
        with tw.open(folder / "store") as store:
            x = store.put("x", [1])
            fill(folder)
            with pytest.raises(tw.OutOfMemory):  # noqa: PT012
                for number in range(20_000):
                    store.link(f"{number:0500}", x)
            del x
            empty_out(store)

    on_tmpfs(scenario, "size=8m")


def test_a_new_store_on_a_full_tmpfs_is_refused_until_there_is_room(on_tmpfs):
    def scenario(folder):
        fill(folder)
        for _ in range(1000):
            try:
                with tw.open(folder / "store", capacity="1MiB") as store:
                    assert store.put("x", [7]).tolist() == [7]
                return
            except tw.OutOfMemory as error:
                assert "--shm-size" in str(error)  # noqa: PT017
                os.truncate(folder / "filler", (folder / "filler").stat().st_size - 4096)
        raise AssertionError("it never opened")

    on_tmpfs(scenario, "size=8m")


def test_a_tmpfs_without_inodes(on_tmpfs):
    def scenario(folder):
        with tw.open(folder / "store") as store:
            assert "inodes" in allocate_until_refused(store, "x", 10)
            empty_out(store)

    on_tmpfs(scenario, "size=64m,nr_inodes=60")


def test_racing_a_program_that_fills_the_tmpfs_raises_no_sigbus(on_tmpfs):
    def scenario(folder):
        def fill_and_free():
            while True:
                with suppress(AssertionError):  # the store has just freed some
                    fill(folder)
                os.truncate(folder / "filler", (folder / "filler").stat().st_size // 2)

        def work():
            x = store.put("x", np.full(MiB, 7, np.uint8))
            x.append_(np.full(3 * MiB, 7, np.uint8))
            assert (store.empty(5 * MiB, **BYTES, deterministic=False).numpy() == 0).all()

        with tw.open(folder / "store") as store:
            work()
            with Child(fill_and_free):
                for _ in range(80):
                    with suppress(tw.OutOfMemory):
                        work()
                    assert_all_sevens(store)

    on_tmpfs(scenario, "size=24m")


def test_a_service_on_a_full_tmpfs_answers_507_and_still_deletes(on_tmpfs):
    def scenario(folder):
        with Server(folder / "store") as server, server.http() as http:
            with server.connect(shared_memory=False) as store:
                store.put("x", np.full(8 * MiB, 7, np.uint8))
                fill(folder)
                with pytest.raises(tw.OutOfMemory, match="--shm-size"):
                    store.put("x", np.zeros(8 * MiB, np.uint8))
                assert http.post("/v1/tensors", json={"shape": [MiB]}).status_code == 507
                assert_all_sevens(store)
                store.delete("x")
            eventually(lambda: http.post("/v1/tensors", json={"shape": [MiB]}).status_code == 201)

    on_tmpfs(scenario)


def test_a_full_disk(on_tmpfs, directory):
    def scenario(disk):
        with tw.open(directory, disk_dir=disk / "tensors") as store:
            for size in (MiB, 50_000, 10):
                allocate_until_refused(store, f"{size}/", size, device="disk")
            fill(disk)
            with pytest.raises(tw.OutOfMemory):
                store.put(f"{MiB}/0", np.zeros(MiB, np.uint8), device="disk")
            store.full(MiB, 7, name="in memory", **BYTES)
            assert_all_sevens(store)
            store.delete(f"{MiB}/0")
            store.delete(f"{MiB}/1")
            store.full(500_000, 7, name="again", device="disk", **BYTES)
            empty_out(store)
            assert not list(disk.glob("tensors/*.safetensors"))

    on_tmpfs(scenario, "size=6m")


def test_a_request_that_cannot_fit_takes_none_of_the_disk(on_tmpfs, directory):
    def scenario(disk):
        with tw.open(directory, disk_dir=disk / "tensors") as store:
            store.zeros(1, name="x", device="disk")
            free = os.statvfs(disk).f_bavail * os.statvfs(disk).f_frsize
            # A tmpfs undoes a failed reservation by itself, but ext4 keeps all that it could take.
            with (
                mock.patch("os.posix_fallocate", wraps=os.posix_fallocate) as reserve,
                pytest.raises(tw.OutOfMemory) as refusal,
            ):
                store.zeros(7 * MiB, device="disk", **BYTES)
            assert refusal.value.free == free
            assert all(call.args[2] < free for call in reserve.call_args_list)

    on_tmpfs(scenario, "size=6m")


def test_a_record_that_does_not_fit_on_the_disk_waits_and_blocks_nothing(on_tmpfs, directory):
    def scenario(disk):
        with tw.open(directory, disk_dir=disk / "tensors") as store:
            x = store.put("x", [7], device="disk")
            fill(disk)
            store.link("with the ballast's help", x)
            fill(disk)
            with pytest.raises(tw.Unavailable, match="will not outlast a reboot"):
                store.link("late", x)
            store.put("in memory", [7])
            store.delete("in memory")
            assert store.usage().tensors == 3
            (disk / "filler").unlink()
            with insides_of(directory) as insides:
                assert not check(insides).damaged
            assert len(list(disk.glob("tensors/names/*.json"))) == 3

    on_tmpfs(scenario, "size=4m")


@contextmanager
def cgroup(version, limit):
    """A child of our own memory cgroup. Yields the function with which a process joins it."""
    limit_name = {1: "memory.limit_in_bytes", 2: "memory.max"}[version]
    limits = [Path(found.limit_files[0]) for found in host._cgroups("/proc")]
    if not limits or limits[0].name != limit_name:
        pytest.skip(f"this machine's memory controller is not on cgroup v{version}")
    folder = limits[0].parent / f"tensorwell-test-{os.getpid()}"
    with ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(folder.rmdir)
            (folder / limit_name).write_text(str(limit))
        except OSError as error:
            pytest.skip(f"this user may not make a memory cgroup here: {error}")
        yield lambda: (folder / "cgroup.procs").write_text("0")


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def join(request):
    with cgroup(request.param, 300 * MiB) as join:
        yield join


def test_the_default_capacity_stays_below_a_cgroups_limit(join, directory):
    code = "print(tw.open(sys.argv[1]).usage().capacity)"
    assert 150 * MiB < int(run_python(code, directory, preexec_fn=join)) < 300 * MiB


FILL_A_CGROUP = """
    store = tw.open(sys.argv[1], capacity="8GiB")
    store.zeros(1)
    print(flush=True), sys.stdin.readline()
    held = []
    for size in (1 << 30, 100 << 20, 8 << 20, 100_000):
        try:
            while True:
                held.append(store.ones(size, dtype="uint8"))
        except tw.OutOfMemory as error:
            message = str(error)
    print(sum(tensor.nbytes for tensor in held), message, flush=True), sys.stdin.readline()
"""


def test_processes_that_fill_a_cgroup_together_are_refused_and_not_killed(join, directory):
    def turn():
        for process in processes:
            print(file=process.stdin, flush=True)
        return [process.stdout.readline() for process in processes]

    with ExitStack() as stack:
        processes = [python(FILL_A_CGROUP, directory, preexec_fn=join) for _ in range(3)]
        for process in processes:
            stack.enter_context(process).stdout.readline()
        answers = turn()
        turn()
        assert [process.wait() for process in processes] == [0, 0, 0]
    assert all("memory limit" in answer for answer in answers)
    assert sum(int(answer.split()[0]) for answer in answers) > 100 * MiB
    with tw.open(directory) as store:
        assert store.usage().used == 0
