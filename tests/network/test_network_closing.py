"""The last answer on a connection reaches its client, whole."""

import json
import socket
import ssl
import time
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest
from wires import STALL_SECONDS, answer, dial, head, make_certificate, read_to_the_end

import tensorwell as tw
from harness import KiB, MiB

PUT = "PUT /v1/data/x?shape=1&dtype=int8"
MORE_THAN_BUFFERS = 8 * MiB


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        pytest.param(
            [f"Content-Length: {MORE_THAN_BUFFERS}", "Connection: close"], "length", id="urllib"
        ),
        pytest.param(["Transfer-Encoding: chunked"], "chunks", id="bad chunks"),
        pytest.param(["Content-Length: many"], "Content-Length", id="a bad head"),
    ],
)
def test_a_refusal_reaches_a_client_that_first_sends_everything(server, local, headers, cause):
    with dial(server) as line:
        line.sendall(head(server, PUT, *headers) + b"\n" * MORE_THAN_BUFFERS)
        status, problem = answer(line)
        assert status == 400
        assert cause in problem["detail"]
        assert line.recv(1) == b""


def test_a_refusal_before_100_continue_says_that_it_closes(server, local):
    """The client may leave the body out, and its next request must not be taken for that."""
    with dial(server) as line:
        line.sendall(head(server, PUT, f"Content-Length: {MiB}", "Expect: 100-continue"))
        text = read_to_the_end(line)
    assert text.startswith(b"HTTP/1.1 400")
    assert b"\r\nconnection: close\r\n" in text


def test_http_1_0_gets_no_interim_answer(server, local):
    start = head(server, PUT, "Content-Length: 1", "Expect: 100-continue")
    with dial(server) as line:
        line.sendall(start.replace(b"HTTP/1.1", b"HTTP/1.0"))
        line.shutdown(socket.SHUT_WR)
        assert read_to_the_end(line).startswith(b"HTTP/1.1 400")


def test_a_client_that_shuts_its_half_gets_every_answer(server, local):
    """As `nc -N` and socat do."""
    local.ones(MiB, dtype="int8", name="large")
    put = head(server, PUT, "Transfer-Encoding: chunked") + b"1\r\n\5\r\n0\r\n\r\n"
    with dial(server) as line:
        line.sendall(head(server, "GET /readyz") + put + head(server, "GET /v1/data/large"))
        line.shutdown(socket.SHUT_WR)
        answers = read_to_the_end(line)
    assert answers.count(b"HTTP/1.1 200 OK\r\n") == 3
    assert answers.endswith(b"\r\n\r\n" + b"\1" * MiB)
    assert local["x"].tolist() == [5]


def test_a_wait_ends_with_the_clients_input(server, local):
    with dial(server) as line:
        line.sendall(head(server, "GET /v1/wait/x?timeout=3600"))
        line.shutdown(socket.SHUT_WR)
        assert answer(line)[0] == 408


@pytest.mark.slow
def test_a_reader_that_is_slow_to_empty_the_kernels_buffer_has_not_stalled(
    hasty_server, hasty_local
):
    hasty_local.ones(MORE_THAN_BUFFERS, dtype="int8", name="x")
    with dial(hasty_server) as line, HTTPResponse(line) as response:
        line.sendall(head(hasty_server, "GET /v1/data/x"))
        response.begin()
        nbytes = 0
        for _ in range(STALL_SECONDS * 25):
            nbytes += len(response.read(16 * KiB))
            time.sleep(0.1)
        assert nbytes + len(response.read()) == MORE_THAN_BUFFERS


@pytest.mark.slow
def test_closing_tls_waits_for_what_the_kernel_has_not_taken(serve, tmp_path):
    """Some of these answers end just past the kernel's buffer, where TLS counts nothing unsent."""
    certificate = make_certificate(tmp_path)
    server = serve("--tls-cert", certificate, "--tls-key", certificate.with_name("key.pem"))
    context, responses = ssl.create_default_context(cafile=certificate), {}
    with tw.open(server.directory) as local, ExitStack() as stack:
        local.ones(5 * MiB, dtype="int8", name="x")
        for size in range(3 * MiB, 5 * MiB, 64 * KiB):
            steps = [{"op": "read", "tensor": "x", "index": f":{size}"}]
            body = json.dumps({"operations": steps}).encode()
            headers = f"Content-Length: {len(body)}", "Connection: close"
            line = context.wrap_socket(dial(server), server_hostname="127.0.0.1")
            stack.enter_context(line).sendall(head(server, "POST /v1/batch", *headers) + body)
            responses[size] = stack.enter_context(HTTPResponse(line))
        time.sleep(3)
        for size, response in responses.items():
            response.begin()
            assert response.read().endswith(b"\1" * size)
