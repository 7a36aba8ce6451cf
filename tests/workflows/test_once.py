import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorwell as tw
from harness import eventually
from workflows.peers import Barrier, Event


def never():
    raise AssertionError("the loader was called")


def start_together(store, barrier):
    loads = []

    def load():
        loads.append(time.sleep(0.1))
        return {"pid": os.getpid()}

    barrier.wait()
    group = store.once("data", load)
    return len(loads), group["pid"].item(), group.version


def test_one_of_many_processes_loads(peer):
    barrier = Barrier(4)
    results = [each.result() for each in [peer(start_together, barrier) for _ in range(4)]]
    assert sorted(loads for loads, *_ in results) == [0, 0, 0, 1]
    assert len({(pid, version) for _, pid, version in results}) == 1


def test_one_of_many_threads_loads(store):
    loads = []

    def load():
        loads.append(time.sleep(0.05))
        return {"a": 1}

    with ThreadPoolExecutor(6) as pool:
        versions = set(pool.map(lambda _: store.once("data", load).version, range(6)))
    assert (len(loads), len(versions)) == (1, 1)


def load_badly(store, loading, folder):
    def load():
        loading.set()
        eventually((folder / "fail").exists, 100)
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        store.once("data", load)
    time.sleep(100)  # its claim must end without the process ending


@pytest.mark.parametrize("end", ["raise", "kill"])
def test_a_waiter_takes_over(store, peer, tmp_path, end):
    loading = Event()
    first = peer(load_badly, loading, tmp_path)
    assert loading.wait(60)
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(store.once, "data", lambda: {"by": 2}, timeout=60)
        with pytest.raises(tw.Timeout, match="still loading 'data' after 0.05 s"):
            store.once("data", never, timeout=0.05)
        assert not waiter.done()
        first.kill() if end == "kill" else (tmp_path / "fail").touch()
        assert waiter.result()["by"].item() == 2


def test_another_key_reloads(store):
    old = store.once("data", lambda: {"a": 1}, key="v1")
    assert store.once("data", never, key="v1").version == old.version
    new = store.once("data", lambda: {"a": 2}, key="v2")
    assert (old["a"].item(), new["a"].item(), store.get_group("data").key) == (1, 2, "v2")
    assert store.once("data", never).version == new.version
    assert store.once("plain", lambda: {"a": 1}, attrs={"b": 2}).key is None
    assert store.once("plain", never).attrs == {"b": 2}
    assert store.once("plain", lambda: {"a": 2}, key="v1")["a"].item() == 2


@pytest.mark.parametrize("key", [None, "v0"])
def test_a_group_that_was_put_is_taken_but_never_replaced(store, key):
    version = store.put_group("data", {"a": 1}, key=key).version
    with pytest.raises(tw.Conflict, match="does not have the key 'v1'.* not replaced"):
        store.once("data", never, key="v1")
    assert store.once("data", never).version == version


def test_nor_is_one_that_is_put_while_the_loader_runs(store):
    def load(name):
        store.put_group(name, {"by": 1})
        return {"by": 2}

    assert store.once("a", lambda: load("a"))["by"].item() == 1
    with pytest.raises(tw.Conflict, match="not replaced"):
        store.once("b", lambda: load("b"), key="v1")
    assert store["b/by"].item() == 1


def test_a_tensor_in_the_way_is_a_conflict(store):
    store.put("data", 1)
    with pytest.raises(tw.Conflict):
        store.once("data", lambda: {"a": 1})


def test_a_failed_reload_keeps_the_old_version(store):
    store.once("data", lambda: {"a": 1}, key="v1")
    with pytest.raises(tw.InvalidArgument, match="maps keys to tensors"):
        store.once("data", lambda: [1], key="v2")
    assert store.once("data", never, key="v1")["a"].item() == 1


def test_the_loader_is_a_function(store):
    with pytest.raises(tw.InvalidArgument, match="loader must be a function"):
        store.once("data", {"a": 1})


def test_a_loader_may_load_another_group(store):
    outer = store.once("outer", lambda: store.once("inner", lambda: {"a": 5}))
    assert outer["a"].item() == 5


def test_a_loader_that_waits_for_itself_is_refused(store):
    with pytest.raises(tw.InvalidArgument, match="never end"):
        store.once("g", lambda: store.once("g", dict))


def test_an_earlier_fork_keeps_no_claim_alive(store):
    store.usage()  # leaves a connection for the child to inherit
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        time.sleep(60)
        os._exit(0)
    try:
        for key in ("a", "b"):
            assert store.once("g", lambda: {"x": [1]}, key, timeout=20).key == key
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, "v1"])
def test_a_loader_that_lost_its_turn_to_a_restart_publishes_over_nobody(serve, key):
    def load_across_a_restart():
        server.kill()
        server.start()
        with server.connect(shared_memory=False) as other, ThreadPoolExecutor(1) as pool:
            second = pool.submit(other.once, "data", lambda: {"by": 2}, key=key)
            versions.append(second.result().version)
        return {"by": 1}

    server, versions = serve(), []
    with server.connect(shared_memory=False) as store:
        group = store.once("data", load_across_a_restart, key=key)
        assert (group["by"].item(), [group.version]) == (2, versions)
        assert store.get_group("data").version == group.version
