"""The client under lost requests, lost answers and restarts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwell as tw
from harness import KiB, MiB, Server, eventually, suspend

BATCH, READ, WAIT = b"POST /v1/batch", b"POST /v1/read", b"GET /v1/wait"
LOSSES = {
    "a stale connection": {"sent": 0},
    "a cut request": {"sent": 300},
    "a lost answer": {"answered": 0},
    "a cut answer": {"answered": 200},
    "a gateway's error": {"answered": 0, "reply": b"HTTP/1.1 502 \r\nContent-Length: 0\r\n\r\n"},
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("width", [2, 256 * KiB], ids=["small", "large"])
def test_an_append_is_applied_once(remote, proxy, local, loss, width):
    x = remote.zeros(1, width, name="x")
    for _ in range(2):
        proxy.break_next(BATCH, **LOSSES[loss])
    assert x.append_(np.ones(width, np.float32)).shape == (2, width)
    assert local["x"][:, -1].tolist() == [0, 1]
    assert x.version == local["x"].version


def test_each_kind_of_change_is_applied_once(remote, proxy, local):
    def losing_the_answer(call, *arguments, **keywords):
        proxy.break_next(BATCH, answered=0)
        return call(*arguments, **keywords)

    x = losing_the_answer(remote.rand, 3, name="x")
    assert x.tolist() == local["x"].tolist()
    assert losing_the_answer(x.resize_, 5).shape == (5,)
    assert losing_the_answer(remote.link, "y", x).name == "y"
    z = losing_the_answer(remote.put, "z", np.ones(2), if_version=0)
    assert z.version == local["z"].version
    losing_the_answer(remote.delete, "z", if_version=z.version)
    group = losing_the_answer(remote.put_group, "g", {"a": np.ones(2)}, if_version=0)
    assert group.version == local.get_group("g").version
    losing_the_answer(remote.delete_group, "g")
    assert losing_the_answer(remote.ones, 2).tolist() == [1, 1]
    assert list(local) == ["x", "y"]


def test_a_retry_does_not_undo_what_others_did_meanwhile(remote, proxy, local):
    proxy.break_next(BATCH, answered=0, then=lambda: local.put("x", np.array([2])))
    remote.put("x", np.array([1]))
    assert local["x"].tolist() == [2]


@pytest.mark.parametrize(
    "change",
    [lambda store: store.put_group("g", {"theirs": [2]}), lambda store: store.delete_group("g")],
    ids=["replaced", "deleted"],
)
def test_a_retried_put_group_gives_its_own_version(remote, proxy, local, change):
    first = []
    proxy.break_next(
        BATCH, answered=0, then=lambda: (first.append(local.get_group("g")), change(local))
    )
    group = remote.put_group("g", {"ours": np.array([1])}, key="k")
    assert (group.version, group.key, list(group)) == (first[0].version, "k", ["ours"])
    assert group["ours"].tolist() == [1]
    assert "g/ours" not in local


def test_a_batch_is_applied_once(remote, proxy, local):
    local.zeros(1, 2, name="x")
    local.arange(2, name="other")
    proxy.break_next(BATCH, answered=0)
    with remote.batch() as batch:
        other = batch.read("other")
        row = batch.ones(2).fill_(4)
        x = batch.get("x").append_(row).append_(np.array([5, 6]))
        rows = batch.read(x)
    assert other.result().tolist() == [0, 1]
    assert rows.result().tolist() == local["x"].tolist() == [[0, 0], [4, 4], [5, 6]]


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param(lambda b: (b.read("x"), b.get("x").fill_(2)), id="read, then fill"),
        pytest.param(lambda b: (b.get("x").clone(), b.get("x").fill_(2)), id="clone, then fill"),
        pytest.param(lambda b: (b.get("x"), b.put("x", [2.0])), id="get, then replace"),
        pytest.param(lambda b: (b.get("x"), b.delete("x")), id="get, then delete"),
    ],
)
def test_a_lost_answer_that_cannot_be_made_again_is_an_error(remote, proxy, local, steps):
    local.ones(1, name="x")
    proxy.break_next(BATCH, answered=0)
    with pytest.raises(tw.Unavailable, match="its answer was lost"), remote.batch() as batch:
        steps(batch)
    assert "x" not in local or local["x"].tolist() == [2]


def test_one_array_in_two_steps(remote, local):
    array = np.arange(3)
    with remote.batch() as batch:
        batch.put("a", array)
        batch.put("b", array)
    assert local["a"].tolist() == local["b"].tolist() == [0, 1, 2]


def test_a_cut_download_starts_over(remote, proxy, local):
    x = local.ones(4 * MiB, dtype="uint8", name="x")
    proxy.break_next(READ, answered=MiB, then=lambda: local.put("x", np.full(x.shape, 2, np.uint8)))
    assert (remote.read("x") == 2).all()


def test_a_failed_download_leaves_out_and_files_as_they_were(remote, proxy, local, tmp_path):
    local.ones(4 * MiB, dtype="uint8", name="x")
    out = np.zeros(4 * MiB, np.uint8)
    proxy.break_next(READ, answered=MiB, then=lambda: local.delete("x"))
    with pytest.raises(tw.NotFound):
        remote.read("x", out=out)
    assert not out.any()

    local.ones(4 * MiB, dtype="uint8", name="x")
    (tmp_path / "x.npy").write_text("old")
    proxy.break_next(READ, answered=MiB)
    with pytest.raises(tw.Unavailable, match="lost the connection"):
        remote.save("x", tmp_path / "x.npy")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "reply", [b"200 OK\r\nContent-Length: 2\r\n\r\n{}", b"404 No\r\nContent-Length: 2\r\n\r\nno"]
)
def test_another_program_at_the_address_is_named_as_such(server, proxy, reply):
    proxy.break_next(b"GET /v1/store", sent=0, reply=b"HTTP/1.1 " + reply)
    with pytest.raises(tw.Unavailable, match="not Tensorwell"):
        tw.connect(proxy.url, server.token)


def from_a_gateway(status, body):
    head = b"HTTP/1.1 %d \r\nContent-Type: application/problem+json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


@pytest.mark.parametrize("body", [b'{"title": "Gateway"}', b'{"type": "a", "detail": "b"}', b"no"])
def test_a_gateways_problem_document_is_not_taken_for_ours(local, remote, proxy, body):
    local.ones(1, name="x")
    proxy.break_next(READ, sent=0, reply=from_a_gateway(503, body))
    assert remote.read("x").tolist() == [1]
    proxy.break_next(READ, sent=0, reply=from_a_gateway(429, body))
    with pytest.raises(tw.Unavailable, match="429, is not Tensorwell"):
        remote.read("x")


def test_data_without_its_headers_is_an_error(remote, proxy):
    proxy.break_next(READ, sent=0, reply=b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    with pytest.raises(tw.Unavailable, match="lacks tensorwell-shape"):
        remote.read("x")


def test_a_client_rides_out_restarts_with_its_waits_and_appends(serve):
    server = serve()
    with server.connect(shared_memory=False) as store, ThreadPoolExecutor() as threads:
        log = store.zeros(0, dtype="int64", name="log")
        waits = [
            threads.submit(store.wait, "done", timeout=100),
            threads.submit(asyncio.run, tw.AsyncStore(store).wait("done", timeout=100)),
        ]
        has_restarted = False

        def append():
            while not has_restarted:
                log.append_(len(log))

        appending = threads.submit(append)
        try:
            for stop in (server.kill, server.stop):
                seen = len(log)
                eventually(lambda seen=seen: len(log) > seen + 20 or appending.done())
                stop()
                server.start()
        finally:
            has_restarted = True
        appending.result()
        version = store.ones(1, name="done").version
        assert [wait.result() for wait in waits] == [version] * 2
        assert store.read("log").tolist() == list(range(len(log)))


def test_a_silent_absent_or_different_service_is_an_error(serve, directory):
    server = serve("--token", "the-same-for-both-stores")
    with server.connect(shared_memory=False, timeout=2) as store:
        x = store.ones(2, name="x")
        suspend(server.process)
        with pytest.raises(tw.Timeout, match="did not answer"):
            x.tolist()
        server.kill()
        with pytest.raises(tw.Unavailable, match="cannot reach"):
            x.tolist()

        with (
            Server(directory.with_name("new"), *server.flags, port=server.port) as new,
            new.connect() as stranger,
        ):
            stranger.full((2,), 9.0, name="x")  # with the same storage id and version
            for call in (x.tolist, x.zero_):
                with pytest.raises(tw.Unavailable, match="connect again"):
                    call()
            assert stranger["x"].tolist() == [9, 9]


def test_closing_a_store_ends_its_calls(remote):
    x = remote.ones(2)
    remote.close()
    for call in (x.tolist, remote.usage, lambda: remote.wait("x")):
        with pytest.raises(tw.Unavailable, match="closed"):
            call()
