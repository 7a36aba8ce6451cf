"""What the store keeps about tensors has a bounded share, comes back, and is never stale."""

import asyncio
import itertools
import os
import shutil
import signal
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from processes import Child, at_step, in_child, insides_of, mount_tmpfs, private_mounts

import tensorwell as tw
from harness import MiB, empty_out, run_python
from tensorwell_core import fibers
from tensorwell_core.limits import MAX_RECEIPTS
from tensorwell_core.memory import locks
from tensorwell_core.operations import copies, entries, in_place
from tensorwell_core.rights import Rights
from tensorwell_core.store import header
from tensorwell_core.store.engine import Engine
from tensorwell_core.store.fsck import check
from tensorwell_core.store.leases import Lease

ONE = np.ones(1, np.float32)


@pytest.fixture
def store(directory):
    with tw.open(directory) as store:
        yield store
        empty_out(store)


def on_a_tmpfs(tmp_path, scenario):
    def confined():
        private_mounts()
        scenario(mount_tmpfs(tmp_path / "tmpfs", "size=64m"))

    in_child(confined)


def taken(folder):
    stats = os.statvfs(folder)
    return (stats.f_blocks - stats.f_bavail) * stats.f_frsize


def fill_up(folder):
    with (folder / "another program's").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, 64 * MiB - taken(folder))


def put(name, data=ONE):
    return copies.Put.of(name=name, data=data)


def test_receipts_stay_within_their_budget(tmp_path):
    def scenario(folder):
        with tw.open(folder / "store") as store:
            send = lambda key, lease=None: store._backend.run_batch([put("x")], key, lease)  # noqa: E731
            in_flight = send("in flight", Lease("client", 600)).only().version
            versions = [send(f"{number:0200}").only().version for number in range(25_000)]
            assert taken(folder) < 10 * MiB
            assert send(f"{25_000 - MAX_RECEIPTS + 1:0200}").only().version in versions
            assert send("in flight").only().version == in_flight
            assert send(f"{0:0200}").only().version > versions[-1]

    on_a_tmpfs(tmp_path, scenario)


def test_the_index_is_counted_and_comes_back(tmp_path):
    def scenario(folder):
        with tw.open(folder / "store", capacity="4MiB") as store:
            x = store.put("x", ONE)
            before = store.usage().free
            with pytest.raises(tw.OutOfMemory, match="capacity"):  # noqa: PT012
                for number in itertools.count():
                    store.link(f"{number:0500}", x)
            assert store.usage().free < before // 10
            assert taken(folder) < 16 * MiB
            store._backend.run(entries.DeletePrefix.of(prefix="0"))
            assert store.zeros(3 * MiB, dtype="uint8").nbytes
        assert taken(folder) < 4 * MiB

    on_a_tmpfs(tmp_path, scenario)


def test_a_refused_group_of_many_members_leaves_nothing(tmp_path):
    def scenario(folder):
        with tw.open(folder / "store", capacity="1GiB") as store:
            store.put("x", ONE)
            before = taken(folder)
            with pytest.raises(tw.OutOfMemory):
                store.put_group("g", {f"{number:0500}": ONE for number in range(80_000)})
            assert taken(folder) < before + MiB

    on_a_tmpfs(tmp_path, scenario)


def test_a_writer_that_is_killed_leaves_a_new_version_that_check_names(store, directory):
    def write_and_die(step):
        with at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
            store["x"].uniform_(1, 2)

    torn = 0
    with insides_of(directory) as insides:
        for step in itertools.count(1, 3):
            version = store.put("x", np.zeros(100, np.float32)).version
            with Child(write_and_die, step) as child:
                if child.wait() == "done":
                    break
            assert store["x"].version > version or not store.read("x").any()
            if damaged := check(insides).damaged:
                torn += 1
                assert "'x' may be half written" in damaged[0]
                assert store.wait("x", version, timeout=5) == store["x"].version
                store["x"][0] = 1
                assert check(insides).damaged
                store["x"].fill_(1)
                assert not check(insides).damaged
    assert torn


def test_versions_survive_when_storages_share_a_slot(store, directory):
    tensors, slots = [], set()
    while len(tensors) == len(slots):
        tensors.append(store.zeros(1, name=str(len(tensors))))
        slots.add(header.slot_of(tensors[-1]._handle.storage.id))
    for value in range(2):
        versions = [tensor.fill_(value).version for tensor in tensors]
        assert versions == sorted(set(versions))
        assert [store[tensor.name].version for tensor in tensors] == versions
    assert run_python("print(tw.open(sys.argv[1])['0'].version)", directory) == str(versions[0])


def test_a_new_store_never_repeats_the_versions_of_the_last(directory):
    with tw.open(directory) as store:
        version = max(store.put("x", 1).version for _ in range(100))
    shutil.rmtree(directory)
    with tw.open(directory) as store:
        assert store.put("x", 2).version > version


def test_a_removed_header_is_not_replaced_under_those_who_use_it(directory):
    code = """
        try:
            print(tw.open(sys.argv[1]).put("x", 3).item())
        except tw.Unavailable as error:
            print(error)
    """
    with tw.open(directory) as store:
        version = store.put("x", 1).fill_(2).version
        next(directory.glob("*/header")).unlink()
        assert "stop them" in run_python(code, directory)
        assert store.read("x") == 2
    with tw.open(directory) as store:
        assert store["x"].version >= version
    assert run_python(code, directory) == "3"


def test_a_timeout_names_the_process_that_holds_the_lock(directory, monkeypatch):
    def hold():
        with store._backend.edit(store["x"]._handle):
            os.kill(os.getpid(), signal.SIGSTOP)

    monkeypatch.setenv("TENSORWELL_LOCK_TIMEOUT", "0.05")
    with tw.open(directory) as store:
        x = store.put("x", ONE)
        with Child(hold) as holder:
            assert holder.wait() == "stopped"
            with pytest.raises(tw.Timeout, match=rf"held by process {holder.pid} \(.*stopped\)"):
                x.fill_(1)


def test_no_writer_of_a_crowd_starves_even_if_others_are_killed(store):
    def write(name, times):
        for _ in times:
            store.put(name, ONE)

    with ExitStack() as stack:
        endless = [stack.enter_context(Child(write, f"a{n}", itertools.count())) for n in range(6)]
        finite = [stack.enter_context(Child(write, f"b{n}", range(200))) for n in range(4)]
        for child in endless[:3]:
            time.sleep(0.02)
            child.send(signal.SIGKILL)
        for child in finite:
            child.result()
    assert len(store.list("b")) == 4


def test_a_writer_that_has_queued_for_long_is_prompt_at_its_turn(monkeypatch):
    now, pauses = 0.0, []
    monkeypatch.setattr(locks, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(locks, "fibers", SimpleNamespace(sleep=pauses.append))
    patience = locks.Patience(30, "the store")
    now = 5.0
    patience.pause()
    patience.hurry()
    patience.pause()
    assert pauses == [0.02, 20e-6]


def test_a_request_is_one_commit_with_its_receipts_and_holds(store):
    engine, lease = store._backend, Lease("client", 60)
    engine.run_batch([put("a")], "first", lease)
    before = engine.store.sequence
    lease = lease._replace(release=["first/0"], answered=["first"])
    assert len(engine.run_batch([put(name) for name in "abc"], "second", lease).results) == 3
    assert engine.store.sequence == before + 2
    assert list(engine.store.leases.held("client")) == ["second/0", "second/1", "second/2"]
    discarded = put("d")
    discarded.is_discarded = True
    engine.run_batch([discarded], "third", Lease("client", 60))
    assert (engine.store.sequence, len(engine.store.leases.held("client"))) == (before + 4, 3)
    engine.end_lease("client")


def test_a_step_that_fails_in_a_shared_commit_keeps_those_before_it(store):
    steps = [put("a"), put("b"), entries.Delete.of(name="missing"), put("c")]
    outcome = store._backend.run_batch(steps)
    assert isinstance(outcome.error, tw.NotFound)
    assert [result.name for result in outcome.results] == list(store) == ["a", "b"]


def test_later_steps_of_one_commit_end_what_is_remembered_of_earlier_ones(store):
    link = entries.Link.of(tensor="b", name="alias")
    store._backend.run_batch([put("a"), entries.Delete.of(name="a"), put("b"), link])
    assert "a" not in store
    store.delete("b")
    store.put("other", -ONE)
    assert store.read("alias") == ONE


def test_awaited_writes_wait_for_a_reader_without_a_thread(store):
    async def scenario():
        with engine.reading("x"):
            fills = [in_place.Fill.of(tensor="x", value=value) for value in range(70)]
            writes = [asyncio.ensure_future(fibers.call(partial_run(fill))) for fill in fills]
            await asyncio.sleep(0.05)
            started = time.monotonic()
            await fibers.call(partial_run(put("other", np.ones(MiB))))
            assert time.monotonic() - started < 10
            assert not any(write.done() for write in writes)
        await asyncio.gather(*writes)

    def partial_run(operation):
        return lambda: engine.run(operation).version

    engine = store._backend
    store.zeros(100_000, name="x")
    asyncio.run(scenario())


def test_a_prefix_keeps_other_names_handles_leases_and_retry_keys_out_of_reach(store):
    secret, own = store.put("b/x", ONE)._handle, store.put("a/x", ONE)._handle
    store._backend.run_batch([put("b/y")], "key", Lease("client", 60))
    engine = Engine(store._backend.store, rights=Rights(prefix="a/"))
    for call in (
        lambda: engine.run(put("b/x")),
        lambda: engine.read("b/x", None, None),
        lambda: engine.wait("b/x", 0, 0),
        lambda: engine.page("b/", "", 10, "tensor"),
        lambda: engine.attach(secret.detached()),
        lambda: engine.rename("a/x", "b/z"),
        lambda: engine.delete_prefix(""),
    ):
        with pytest.raises(tw.Unauthorized):
            call()
    with pytest.raises(tw.NotFound):
        engine.attach(secret.detached().view(secret.layout))
    assert engine.attach(own.detached().view(own.layout)).storage.keeper
    assert [handle.name for handle in engine.page("", "", 10, "tensor")] == ["a/x"]
    grab = Lease("client", 60, {"grab": secret.storage.id}, release=["key/0"])
    assert engine.run_batch([put("a/y")], "key", grab).only().name == "a/y"
    assert list(engine.store.leases.held("client")) == ["key/0"]
    assert list(engine.store.leases.held(engine.rights.scoped("client"))) == ["key/0"]
    assert (
        secret.storage.id not in engine.store.leases.held(engine.rights.scoped("client")).values()
    )
    engine.end_lease("client")
    store._backend.end_lease("client")


@pytest.mark.parametrize("length", [1000, 4 * MiB])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_new_array_shows_the_store_whatever_was_done_to_an_old_one(store, length):
    torch = pytest.importorskip("torch")
    x = store.put("x", np.full((1, length), 8, np.float32)).reserve_(16 * length)
    halved = torch.from_numpy(x.numpy()[0][-10:]).div_(2)
    x.append_(np.full(length, 6, np.float32))
    assert x.numpy()[:, [0, -1]].tolist() == [[8, 8], [6, 6]]
    assert halved.tolist() == [4] * 10


def test_a_process_can_hold_100_000_arrays_of_one_storage(store):
    x = store.put("x", np.arange(100.0))
    held = [x.numpy() for _ in range(100_000)]
    x.fill_(3)
    assert held[0][0] == held[-1][-1] == 3


def test_scipy_shares_the_parts_of_a_sparse_matrix(store):
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.csr_array(np.eye(500))
    group = store.put_group("m", {"0": matrix.data, "1": matrix.indices, "2": matrix.indptr})
    parts = tuple(group.numpy().values())
    shared = sparse.csr_array(parts, shape=matrix.shape, copy=False)
    assert all(map(np.shares_memory, parts, (shared.data, shared.indices, shared.indptr)))


GROWTH = {
    "tokens": lambda engine, x, n: engine.store.tokens.add(f"{n:064}", "x" * 2000),
    "holds": lambda engine, x, n: engine.store.leases.update(
        str(n), 60, {f"{ticket:0200}": x.storage.id for ticket in range(20)}
    ),
    "a huge lease": lambda engine, x, n: engine.store.leases.update(
        str(n), 60, {f"{ticket:0200}": x.storage.id for ticket in range(12_000)}
    ),
    "receipts": lambda engine, x, n: engine.run_batch(
        [in_place.Touch.of(tensor=x)], str(n), Lease("client" * 300, 60)
    ).only(),
    "attributes": lambda engine, x, n: engine.run(
        entries.Link.of(tensor=x, name=str(n), attrs={"text": "x" * 50_000})
    ),
}


@pytest.mark.parametrize("growth", GROWTH)
def test_deletes_work_however_the_index_grows_on_a_full_filesystem(tmp_path, growth):
    def scenario(folder):
        with tw.open(folder / "store") as store:
            x = store.put("x", ONE, attrs={"text": "x" * 4 * MiB})._handle  # this lengthens the log
            store.put("large", np.ones(8 * MiB, np.uint8))
            fill_up(folder)
            with pytest.raises(tw.OutOfMemory):  # noqa: PT012
                for number in itertools.count():
                    GROWTH[growth](store._backend, x, number)
            store._backend.run_batch([entries.Delete.of(name="large")], "key").only()
            store.delete_prefix("")
            assert store.put("new", np.ones(MiB, np.uint8)).nbytes

    on_a_tmpfs(tmp_path, scenario)


@pytest.mark.slow
def test_the_longest_history_can_be_deleted_on_a_full_filesystem(tmp_path):
    def scenario(folder):
        with tw.open(folder / "store") as store:
            for step in range(10_000):
                version = store.put_group("g", {"a": ONE}, keep=10_000, attrs={"n": step}).version
            fill_up(folder)
            store.delete_group("g", if_version=version)
            assert store.usage().used == 0

    on_a_tmpfs(tmp_path, scenario)
