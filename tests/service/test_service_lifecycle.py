"""Readiness, draining, and workers that come and go."""

import json
import os
import shutil
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from watched import Metrics, patched

import tensorwell as tw
from harness import MiB, Server, eventually, suspend


def begin(server, request, *headers):
    """A connection on which a request's head has been sent."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    lines = [f"{request} HTTP/1.1", "host: localhost", f"authorization: Bearer {server.token}"]
    connection.sendall("\r\n".join([*lines, *headers, "", ""]).encode())
    return connection


def begin_upload(server, name):
    """Of a MiB, which the server has asked for."""
    request = f"PUT /v1/data/{name}?shape={MiB}&dtype=uint8"
    connection = begin(server, request, f"content-length: {MiB}", "expect: 100-continue")
    assert connection.recv(100).startswith(b"HTTP/1.1 100")
    return connection


def answer(connection):
    """The status and the JSON of a response after which the server closes."""
    with connection.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


def has_been_read(connection):
    """Whether the server's end has taken all that was sent."""
    ends = [f"{port:04X}" for _, port in (connection.getpeername(), connection.getsockname())]
    for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
        _, local, remote, _, queues, *_ = line.split()
        if [local[-4:], remote[-4:]] == ends:
            return int(queues.partition(":")[2], 16) == 0
    return False


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("workers", [1, 3])
def test_sigterm_finishes_transfers_ends_waits_and_takes_no_more(watch, workers):
    server = watch("--workers", workers)
    with ExitStack() as stack:
        waiter = stack.enter_context(begin(server, "GET /v1/wait/never?timeout=600"))
        uploads = [stack.enter_context(begin_upload(server, f"x{n}")) for n in range(4)]
        eventually(lambda: has_been_read(waiter))  # or it would be closed as an idle one
        children = server.workers()
        server.process.terminate()
        eventually(lambda: refuses_connections(server))
        assert answer(waiter)[0] == 503
        for upload in uploads:
            upload.sendall(b"\7" * MiB)
            assert answer(upload)[1]["nbytes"] == MiB
    assert server.process.wait(30) == 0
    assert all(map(has_ended, children))
    with tw.open(server.directory) as store:
        assert [store[name].stats().mean for name in store] == [7] * 4
    assert server.events(level="error") == []


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_draining_has_an_end(watch, workers):
    server = watch("--drain-seconds", 0.2, "--stall-seconds", 600, "--workers", workers)
    with begin_upload(server, "x") as stalled:
        assert server.stop() == 0
        assert answer(stalled)[1]["title"] == "Unavailable"
    assert "Traceback" not in server.log.read_text()
    with tw.open(server.directory) as store:
        assert store.usage().used == 0


def test_ctrl_c_right_after_the_banner_is_a_clean_stop(watch):
    server = watch("--workers", 2)
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(30) == 0
    assert [event["message"] for event in server.events()] == ["serving", "stopped"]


def test_counts_are_whole_with_several_workers_and_across_their_deaths(watch):
    server = watch("--workers", 3)
    files = sorted(server.directory.rglob("*"))
    asked = 0

    def ask_of(worker):
        """With the others frozen, it alone can accept."""
        nonlocal asked
        others = [pid for pid in server.workers() if pid != worker]
        with ExitStack() as stack, server.http() as http:
            for pid in others:
                os.kill(pid, signal.SIGSTOP)
                stack.callback(os.kill, pid, signal.SIGCONT)
            for _ in range(5):
                assert http.get("/healthz").is_success
                asked += 1
            http.get("/readyz")  # answered only after the last of those was counted

    def counted():
        with server.http() as http:
            return Metrics(http)("requests_total", route="/healthz")

    def settled(gone=()):
        def are_serving():  # each has the tally mapped once it has started
            pids = set(server.workers()) - set(gone)
            maps = [Path(f"/proc/{pid}/maps").read_text() for pid in pids]
            return sum("tensorwell-metrics" in text for text in maps) == 3 and pids

        return eventually(are_serving)

    workers = settled()
    for _ in range(2):
        for worker in workers:
            ask_of(worker)
        assert counted() == asked
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        workers = settled(gone=workers)
        assert counted() == asked
    assert len(server.events(message="replacing a worker", exit=-9)) == 6

    server.kill()
    eventually(lambda: all(map(has_ended, workers)))
    assert refuses_connections(server)
    left = set(server.directory.rglob("*")) - set(files)
    assert [path for path in left if not path.name.startswith("index.db")] == []


@pytest.mark.slow
def test_workers_that_cannot_start_end_the_service(directory):
    breaking = "from tensorwell_service.service import Service; Service.__init__ = None"
    with (directory.parent / "log").open("w+") as log:
        server = Server(directory, "--workers", 2, command=patched(breaking), stderr=log)
        with server:
            assert server.process.wait(30) == 1
        log.seek(0)
        assert "a worker could not start" in log.read()


def test_a_full_store_is_ready_and_a_removed_one_is_not(watch):
    server = watch("--capacity", "4MiB")
    with server.connect() as store, server.http(headers={}) as http:
        store.zeros(4 * MiB, dtype="uint8", name="all")
        assert http.get("/readyz").is_success
    shutil.rmtree(server.directory)
    with server.http(headers={}) as http:
        response = http.get("/readyz")
        assert (response.status_code, http.get("/healthz").status_code) == (503, 200)
    assert "removed" in response.json()["detail"]
    assert str(server.directory) not in response.text


@pytest.mark.slow
def test_a_service_that_was_frozen_lets_clients_renew_before_it_reaps(watch):
    server = watch("--lease-seconds", 2)
    with server.http() as http, tw.open(server.directory) as store:
        storage = http.post("/v1/tensors", json={"name": "x", "shape": [4]}).json()["storage"]
        assert http.put("/v1/leases/ours", json={"hold": {"x": storage["id"]}}).is_success
        suspend(server.process)
        store.delete("x")
        time.sleep(3.2)
        server.process.send_signal(signal.SIGCONT)
        thawed = time.monotonic()
        eventually(lambda: store.usage().held == 0)
        assert time.monotonic() - thawed > 1.9
