"""`wait`, `if_version` and `ttl`."""

import asyncio
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import tensorwell as tw
from harness import MiB, eventually, run_python
from workflows.peers import Barrier, status

CHANGES = {
    "put": lambda store: store.put("x", [2]),
    "fill": lambda store: store["x"].fill_(2),
    "slice": lambda store: store["x"][:1].zero_(),
    "append": lambda store: store["x"].append_(2),
    "resize": lambda store: store["x"].resize_(3),
    "touch": lambda store: store["x"].touch_(),
    "delete and put": lambda store: (store.delete("x"), store.put("x", [2])),
}


def change(store, how):
    CHANGES[how](store)


def test_every_change_in_another_process_wakes_a_waiter(store, peer):
    version = store.put("x", [1]).version
    for how in CHANGES:
        changer = peer(change, how)
        newer = store.wait("x", newer_than=version, timeout=60)
        changer.result()
        assert version < newer == store["x"].version, how
        version = newer


def test_waiting_for_what_does_not_exist_yet(store):
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(store.wait, name, timeout=60) for name in ("g", "g/a")]
        store.put("other", [1])
        with pytest.raises(TimeoutError, match="'g' had no version newer than 0"):
            store.wait("g", timeout=0.05)
        version = store.put_group("g", {"a": 1}).version
        assert [wait.result() for wait in waits] == [version, version]
    assert store.wait("g", timeout=0) == version


def wake_ups_while_waiting(store):
    with suppress(tw.Timeout):
        store.wait("x", timeout=0.01)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    with suppress(tw.Timeout):
        store.wait("x", timeout=0.4)
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before


def test_a_waiter_does_not_poll(peer):
    assert peer(wake_ups_while_waiting).result() < 30


def test_a_thousand_http_waiters_hold_no_threads(server, http):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    request = "GET /v1/wait/x?timeout=90 HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    request += f"Authorization: Bearer {server.token}\r\n\r\n"
    threads = status("Threads", server.process.pid)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        waiters = []
        for _ in range(1000):
            waiters.append(
                stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 90))
            )
            waiters[-1].sendall(request.encode())
        assert http.get("/v1/wait/x?timeout=0.2").is_error  # behind all the others
        assert status("Threads", server.process.pid) < threads + 5
        http.post("/v1/tensors", json={"name": "x", "shape": [1]}).raise_for_status()
        assert {waiter.recv(4096)[:12] for waiter in waiters} == {b"HTTP/1.1 200"}


def test_async_waiters_hold_no_threads(store):
    async def main():
        awaited, threads = tw.AsyncStore(store), threading.active_count()
        waiters = [asyncio.create_task(awaited.wait("x", timeout=60)) for _ in range(100)]
        with pytest.raises(tw.Timeout):
            await awaited.wait("x", timeout=0.1)
        assert threading.active_count() < threads + 5
        version = (await awaited.put("x", [1])).version
        assert set(await asyncio.gather(*waiters)) == {version}

    asyncio.run(main())


def increment(store, barrier, times):
    barrier.wait()
    while times:
        counter = store["counter"]
        with suppress(tw.Conflict):
            store.put("counter", counter.item() + 1, if_version=counter.version)
            times -= 1


def test_if_version_loses_no_update(store, peer):
    store.put("counter", 0, if_version=0)
    barrier = Barrier(3)
    for each in [peer(increment, barrier, 10) for _ in range(3)]:
        each.result()
    assert store["counter"].item() == 30


def test_a_version_is_stale_after_any_change(store):
    for how, apply in CHANGES.items():
        version = store.put("x", [1]).version
        apply(store)
        for stale in (0, version):
            with pytest.raises(tw.Conflict):
                store.put("x", [9], if_version=stale)
        with pytest.raises(tw.Conflict):
            store.delete("x", if_version=version)
        assert store["x"].tolist() != [9], how


def test_a_ttl_ends_the_name_and_not_the_handle(store):
    store.put("cleared", [1], ttl=0.3)
    store.put("cleared", [2])
    group = store.put_group("g", {"a": [3]}, ttl=0.3)
    tensor = store.put("x", [4], ttl=0.3)
    assert tensor.expires <= time.time() + 0.3
    eventually(lambda: "x" not in store)
    assert (list(store), store.list_groups()) == (["cleared"], [])
    assert (tensor.tolist(), group["a"].tolist()) == ([4], [3])
    with pytest.raises(tw.Conflict):
        tensor.fill_(0)
    store.put("x", [5], if_version=0)


def test_a_write_does_not_extend_a_ttl(store):
    tensor = store.put("x", [1], ttl=600)
    assert tensor.fill_(2).append_(3).expires == store["x"].expires == tensor.expires


def test_expiry_makes_room_with_no_server_and_no_writer_left(directory):
    code = "tw.open(sys.argv[1], capacity='8MiB').zeros(6 << 20, dtype='uint8', name='x', ttl=0.1)"
    run_python(code, directory)
    with tw.open(directory) as store:
        eventually(lambda: "x" not in store)
        assert store.put("y", np.ones(6 * MiB, np.uint8)).nbytes == 6 * MiB


@pytest.mark.parametrize("awaited", [False, True])
def test_closing_a_store_ends_only_its_own_waits(open_store, awaited):
    def wait(store):
        if awaited:
            return asyncio.run(tw.AsyncStore(store).wait("x", timeout=30))
        return store.wait("x", timeout=30)

    with open_store() as other, ThreadPoolExecutor() as pool:
        with open_store() as store:
            ours, theirs = pool.submit(wait, store), pool.submit(wait, other)
            time.sleep(0.1)
        with pytest.raises(tw.Unavailable, match="closed"):
            ours.result(timeout=15)
        assert other.put("x", [1]).version == theirs.result()
