"""Requests that never get as far as a route, and connections that only wait."""

import os
import select
from contextlib import ExitStack, suppress

import pytest
from wires import answer, dial, head, read_to_the_end

from harness import KiB, eventually


@pytest.mark.parametrize("after_a_request", [False, True])
def test_a_head_that_stalls_is_dropped(hasty_server, after_a_request):
    with dial(hasty_server) as line:
        if after_a_request:
            line.sendall(head(hasty_server, "GET /v1/usage"))
            assert answer(line)[0] == 200
        line.sendall(b"G")
        assert read_to_the_end(line) == b""


def test_a_head_that_trickles_is_dropped(hasty_server):
    with dial(hasty_server) as line:
        line.sendall(b"GET /healthz HTTP/1.1\r\nPadding: ")

        def is_closed():
            with suppress(ConnectionError):
                line.sendall(b"x")
            return select.select([line], [], [], 0)[0]

        eventually(is_closed)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        pytest.param(b"hello\r\n\r\n", "not valid HTTP", id="not HTTP"),
        pytest.param("GET /v1/tensors?prefix=é HTTP/1.1\r\n".encode(), "percent", id="not ASCII"),
        pytest.param(
            b"PUT / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "Content-Length", id="length"
        ),
        pytest.param(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "another protocol", id="HTTP/2"),
        pytest.param(b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", "not a proxy", id="CONNECT"),
        pytest.param(b"GET /" + b"x" * (64 * KiB), "65536 bytes", id="an endless URL"),
        pytest.param(b"GET / HTTP/1.1\r\nA: " + b"x" * (64 * KiB), "65536", id="an endless header"),
        pytest.param(b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 11_000, "65536", id="endless headers"),
    ],
)
def test_what_cannot_be_parsed_gets_a_problem_document(server, start, cause):
    with dial(server) as line:
        line.sendall(start)
        status, problem = answer(line)
        assert (status, problem["title"]) == (400, "InvalidArgument")
        assert cause in problem["detail"]
        assert read_to_the_end(line) == b""


@pytest.mark.parametrize(
    ("encoding", "body", "cause"),
    [
        pytest.param("chunked", b"1\r\n\1\r\nzz\r\n", "not valid HTTP", id="a bad chunk"),
        pytest.param("gzip, chunked", b"1\r\n\1\r\n0\r\n\r\n", "Transfer-Encoding", id="gzip"),
    ],
)
def test_a_body_in_a_wrong_encoding_stores_nothing(server, local, encoding, body, cause):
    with dial(server) as line:
        request = "PUT /v1/data/x?shape=1&dtype=int8"
        line.sendall(head(server, request, f"Transfer-Encoding: {encoding}") + body)
        status, problem = answer(line)
    assert status == 400
    assert cause in problem["detail"]
    assert "x" not in local


def test_a_trailer_is_not_a_header(server, local):
    with dial(server) as line:
        start = head(server, "PUT /v1/data/x?shape=1&dtype=int8", "Transfer-Encoding: chunked")
        line.sendall(start + b"1\r\n\5\r\n0\r\nIf-Match: 1\r\n\r\n")
        assert answer(line)[0] == 200
    assert local["x"].tolist() == [5]


def test_pipelined_requests_run_in_order(server, local):
    put = head(server, "PUT /v1/data/x?shape=1&dtype=int8", "Content-Length: 1") + b"\5"
    read = head(server, "GET /v1/data/x?format=json", "Connection: close")
    with dial(server) as line:
        line.sendall(put + read)
        assert read_to_the_end(line).endswith(b"\r\n\r\n[5]\n")


@pytest.mark.parametrize(("header", "status"), [("If-Match", 200), ("If-None-Match", 304)])
def test_a_list_of_versions_may_come_in_several_lines(server, local, header, status):
    versions = 1, local.ones(1, name="x").version, 2
    with server.http() as http:
        lines = [(header, f'"{version}"') for version in versions]
        assert http.get("/v1/data/x", headers=lines).status_code == status


def count(server, kind):
    return len(os.listdir(f"/proc/{server.process.pid}/{kind}"))


def test_many_waiters_hold_no_threads(server, local):
    threads, descriptors = count(server, "task"), count(server, "fd")
    with ExitStack() as stack:
        lines = [stack.enter_context(dial(server)) for _ in range(900)]  # below the usual ulimit
        for line in lines:
            line.sendall(head(server, "GET /v1/wait/x?timeout=100"))
        eventually(lambda: count(server, "fd") >= 900)
        with server.http() as http:
            assert http.get("/v1/wait/x?timeout=0").status_code == 408
        assert count(server, "task") < threads + 10
        for line in lines[:100]:
            line.close()
        version = local.ones(1, name="x").version
        assert all(answer(line) == (200, {"version": version}) for line in lines[100:])
    eventually(lambda: count(server, "fd") < descriptors + 10)
