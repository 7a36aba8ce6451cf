"""Uploads and downloads that are cut off, stall, or are not wanted."""

import json
import os
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import safetensors.numpy
from wires import STALL_SECONDS, answer, dial, head, read_to_the_end, was_dropped

import tensorwell as tw
from harness import GiB, MiB, eventually

SIZE = 32 * MiB
RAW = f"shape={SIZE}&dtype=uint8"
UPLOADS = {
    "put": f"PUT /v1/data/x?{RAW}",
    "region": f"PATCH /v1/data/x?{RAW}",
    "append": f"POST /v1/data/x?{RAW}",
    "group": "PUT /v1/groups/g",
}


def start_upload(line, server, kind, *, chunked=False):
    """All but the last bytes."""
    sevens = np.full(SIZE, 7, np.uint8)
    body = safetensors.numpy.save({"a": sevens}) if kind == "group" else sevens.tobytes()
    if chunked:  # every byte of the data comes, but not the chunk that ends it
        line.sendall(head(server, UPLOADS[kind], "Transfer-Encoding: chunked"))
        line.sendall(b"%x\r\n%b\r\n" % (len(body), body))
    else:
        line.sendall(head(server, UPLOADS[kind], f"Content-Length: {len(body)}") + body[:-9])


def stock(store):
    store.ones(SIZE, dtype="uint8", name="x")
    store.put_group("g", {"a": np.ones(2)})
    return state(store)


def state(store):
    versions = {entry.name: entry.version for entry in store.list()}
    return versions, store["x"].digest(), store.usage().used


@pytest.mark.parametrize("chunked", [False, True], ids=["with a length", "chunked"])
@pytest.mark.parametrize("kind", UPLOADS)
def test_a_cut_off_upload_leaves_the_old_contents_and_frees_its_memory(
    server, local, kind, chunked
):
    before = stock(local)
    with dial(server) as line:
        start_upload(line, server, kind, chunked=chunked)
        eventually(lambda: local.usage().used >= 2 * SIZE)
        assert local.read("x", slice(2)).tolist() == [1, 1]
    eventually(lambda: state(local) == before)


def test_a_stalled_upload_is_told_so_and_frees_its_memory(hasty_server, hasty_local):
    before = stock(hasty_local)
    with dial(hasty_server) as large, dial(hasty_server) as small:
        small.sendall(head(hasty_server, "POST /v1/tensors/x:zero", "Content-Length: 3") + b"{}")
        start_upload(large, hasty_server, "region")
        for line in (small, large):
            status, problem = answer(line)
            assert (status, problem["detail"]) == (408, f"the upload stalled for {STALL_SECONDS} s")
        eventually(lambda: state(hasty_local) == before)
        assert read_to_the_end(small) == b""


def test_a_stalled_upload_holds_up_no_writer(server, local):
    stock(local)
    with dial(server) as line:
        start_upload(line, server, "region")
        local["x"].fill_(3)
        assert local.read("x", 0) == 3
        line.sendall(bytes(9))
        assert answer(line)[0] == 200
    assert local.read("x", [0, -1]).tolist() == [7, 0]


def test_many_stalled_uploads_hold_up_no_other(server, local):
    with ExitStack() as stack, server.connect(shared_memory=False, timeout=20) as remote:
        for number in range(100):
            request = f"PUT /v1/data/{number}?shape={2 * MiB}&dtype=uint8"
            stack.enter_context(dial(server)).sendall(
                head(server, request, f"Content-Length: {2 * MiB}")
            )
        eventually(lambda: local.usage().used >= 200 * MiB)
        remote.put("x", np.ones(MiB))
    assert list(local) == ["x"]


def test_slow_transfers_outlast_the_stall_time(hasty_server, hasty_local):
    hasty_local.ones(SIZE, dtype="uint8", name="x")
    with dial(hasty_server) as up, dial(hasty_server) as down:
        up.sendall(head(hasty_server, "PUT /v1/data/y?shape=16&dtype=int8", "Content-Length: 16"))
        down.sendall(head(hasty_server, "GET /v1/data/x", "Connection: close"))
        with down.makefile("rb") as file:
            received = 0
            for _ in range(16):
                up.sendall(b"\1")
                received += len(file.read(2 * MiB))
                time.sleep(STALL_SECONDS / 12)
            assert received + len(file.read()) > SIZE
        assert answer(up)[0] == 200


def test_a_refused_body_is_not_received_to_its_end(server, local):
    """This upload would take hours, and a client reads no answer until its writing ends."""
    with server.connect(shared_memory=False) as remote:
        with pytest.raises(tw.OutOfMemory) as refusal:
            remote.put("x", np.broadcast_to(np.zeros(MiB, np.uint8), (16 * MiB, MiB)))
        assert refusal.value.requested == 16 * 1024 * GiB
        assert remote.put("x", np.ones(2)).tolist() == [1, 1]


def test_a_connection_serves_on_after_a_refused_body(server, local):
    with dial(server) as line:
        line.sendall(head(server, "PUT /v1/data/x", f"Content-Length: {MiB}") + bytes(MiB))
        assert answer(line)[0] == 400
        line.sendall(head(server, "GET /v1/tensors"))
        assert answer(line) == (200, {"items": [], "cursor": None})


def start_download(line, server, request="GET /v1/data/x", body=b""):
    line.sendall(head(server, request, f"Content-Length: {len(body)}") + body)
    assert line.recv(12) == b"HTTP/1.1 200"


def test_a_stalled_download_gives_way_to_a_writer_and_is_visibly_short(serve):
    server = serve("--stall-seconds", 600, env={"TENSORWELL_LOCK_TIMEOUT": "2"})
    with tw.open(server.directory) as local, dial(server) as line:
        x = local.ones(SIZE, dtype="uint8", name="x")
        start_download(line, server)
        x.append_(np.uint8(5))  # this does not wait at all
        x.fill_(2)
        body = read_to_the_end(line).partition(b"\r\n\r\n")[2]
    assert 0 < len(body) < SIZE
    assert set(body) == {1}


def test_a_download_is_of_the_version_that_it_began_with(server, local):
    local.ones(SIZE, dtype="uint8", name="x")
    with dial(server) as line, ThreadPoolExecutor() as threads:
        line.sendall(head(server, "GET /v1/data/x", "Connection: close"))
        line.recv(1)
        filling = threads.submit(local["x"].fill_, 2)
        body = read_to_the_end(line).partition(b"\r\n\r\n")[2]
        assert filling.result().numpy()[-1] == 2
    assert body == b"\1" * SIZE


def test_answers_that_nobody_reads_are_dropped(hasty_server, hasty_local):
    hasty_local.ones(SIZE, dtype="uint8", name="x")
    hasty_local.put_group("g", {"a": hasty_local["x"]})
    batch = json.dumps({"operations": [{"op": "read", "tensor": "x"}]}).encode()
    with dial(hasty_server) as buffered, dial(hasty_server) as data, dial(hasty_server) as group:
        start_download(buffered, hasty_server, "POST /v1/batch", batch)
        start_download(data, hasty_server)
        start_download(group, hasty_server, "GET /v1/groups/g")
        hasty_local.delete("x")
        hasty_local.delete_group("g")
        eventually(lambda: hasty_local.usage().used == 0)
        eventually(lambda: was_dropped(buffered))
        assert all(len(read_to_the_end(line)) < SIZE for line in (buffered, data, group))


def test_an_abandoned_download_frees_its_tensor(server, local):
    local.ones(SIZE, dtype="uint8", name="x")
    with dial(server) as line:
        start_download(line, server)
        local.delete("x")
        assert local.usage().used >= SIZE
    eventually(lambda: local.usage().used == 0)


def test_a_request_may_follow_a_large_body_at_once(server, local):
    data = np.random.default_rng(0).bytes(3 * MiB + 1)
    put = head(
        server, f"PUT /v1/data/x?shape={len(data)}&dtype=uint8", f"Content-Length: {len(data)}"
    )
    with dial(server) as line:
        line.sendall(2 * (put + data) + head(server, "GET /v1/data/x", "Connection: close"))
        answers = read_to_the_end(line)
    assert answers.count(b"HTTP/1.1 200 OK\r\n") == 3
    assert answers.endswith(data)


def test_the_rest_of_a_refused_body_is_never_taken_for_a_request(server, local):
    local.ones(1, name="x")
    delete = head(server, "DELETE /v1/tensors/x")
    body = delete * (2 * MiB // len(delete))
    with dial(server) as line:
        line.sendall(head(server, "PUT /v1/data/y", f"Content-Length: {len(body)}") + body)
        assert answer(line)[0] == 400
        line.sendall(head(server, "GET /v1/tensors/x"))
        assert answer(line)[1]["name"] == "x"


def test_writes_that_wait_for_a_download_take_no_thread_and_delay_no_other(serve):
    server = serve("--stall-seconds", 600)
    threads = f"/proc/{server.process.pid}/task"
    with ExitStack() as stack, server.connect(shared_memory=False) as remote:
        remote.ones(SIZE, dtype="uint8", name="x")
        start_download(download := stack.enter_context(dial(server)), server)
        before, lines = len(os.listdir(threads)), []
        for _ in range(70):
            lines.append(stack.enter_context(dial(server)))
            lines[-1].sendall(head(server, "POST /v1/tensors/x:zero", "Content-Length: 0"))
        remote.put("small", np.ones(2))
        remote.put("large", np.ones(MiB))
        assert len(os.listdir(threads)) < before + 5
        assert select.select(lines, [], [], 0)[0] == []  # they still wait
        download.close()
        assert [answer(line)[0] for line in lines] == [200] * 70


@pytest.mark.parametrize("method", ["PUT", "PATCH", "POST"])
def test_an_upload_of_a_mebibyte_counts_while_it_arrives(server, local, method):
    local.ones(MiB, dtype="uint8", name="x")
    with dial(server) as line:
        request = f"{method} /v1/data/x?shape={MiB}&dtype=uint8"
        line.sendall(head(server, request, f"Content-Length: {MiB}") + bytes(9))
        eventually(lambda: local.usage().used == 2 * MiB)
