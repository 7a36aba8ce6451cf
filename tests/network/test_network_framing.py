"""Where messages end, however their bytes are split, and heads that come again."""

import json

import pytest
from httptools import HttpParserError, HttpRequestParser
from wires import answer, dial, head, read_to_the_end

from harness import KiB
from tensorwell._http.framing import Chunks, split_head

CHUNKED = b"5\r\n\r\n\r\n0\r\n2;note=1\r\n\r\n\r\n0\r\n%b\r\n"
NEXT = b"GET / HTTP/1.1\r\n\r\n"


@pytest.mark.parametrize("trailer", [b"", b"A: b\r\n"])
def test_a_chunked_body_ends_at_its_last_byte_wherever_it_is_split(trailer):
    data = CHUNKED % trailer + NEXT
    for first in range(len(data)):
        for second in range(first, len(data)):
            chunks = Chunks()
            parts = [
                chunks.decode(part) for part in (data[:first], data[first:second], data[second:])
            ]
            assert [b"".join(side) for side in zip(*parts, strict=True)] == [b"\r\n\r\n0\r\n", NEXT]
            assert chunks.is_complete


@pytest.mark.parametrize(
    "body",
    [
        b"1\n",
        b"+1\r\n",
        b"0x1\r\n",
        b" 1\r\n",
        b"\r\n",
        b"1;a\rb\r\n",
        b"1\r\nab\r\n",
        b"0\r\nA\r\n",
    ],
)
def test_chunks_that_a_proxy_might_read_otherwise_are_refused(body):
    with pytest.raises(HttpParserError):
        Chunks().decode(body)


def test_endless_trailers_are_refused():
    chunks = Chunks()
    chunks.decode(b"0\r\n")
    with pytest.raises(HttpParserError):
        chunks.decode(b"A: b\r\n" * 11 * KiB)


def test_a_head_may_come_byte_by_byte():
    pieces = (bytes([byte]) for byte in NEXT + b"more")
    assert split_head(HttpRequestParser, next(pieces), pieces.__next__) == (b"GET / HTTP/1.1", b"")
    assert b"".join(pieces) == b"more"


def test_a_request_may_follow_a_chunked_body_at_once(server, local):
    put = head(server, "PUT /v1/data/x?shape=7&dtype=uint8", "Transfer-Encoding: chunked")
    with dial(server) as line:
        line.sendall(put + CHUNKED % b"" + head(server, "GET /v1/data/x", "Connection: close"))
        assert read_to_the_end(line).endswith(b"\r\n\r\n" + b"\r\n\r\n0\r\n")


def test_a_body_with_two_framings_is_refused(server, local):
    framings = "Content-Length: 1", "Transfer-Encoding: chunked"
    with dial(server) as line:
        line.sendall(head(server, "PUT /v1/data/x?shape=1&dtype=int8", *framings) + b"\5")
        assert answer(line)[0] == 400
        assert read_to_the_end(line) == b""
    assert "x" not in local


def test_a_head_that_comes_again_gets_a_new_answer(server, local):
    append = head(server, "POST /v1/data/x?shape=1&dtype=int8", "Content-Length: 1")
    with dial(server) as line:
        line.sendall(append + b"\1")
        assert answer(line)[0] == 404
        local.zeros(0, 1, dtype="int8", name="x")
        for length in (1, 2):
            line.sendall(append + bytes([length]))
            assert answer(line)[1]["shape"] == [length, 1]
    assert local["x"].tolist() == [[1], [2]]


def test_a_revoked_token_is_refused_in_a_head_that_was_admitted(server):
    with server.http() as http, dial(server) as line:
        made = http.post("/v1/tokens", json={"prefix": "framing/"}).json()
        request = head(server, "GET /v1/store").replace(
            server.token.encode(), made["token"].encode()
        )
        for _ in range(2):
            line.sendall(request)
            assert answer(line)[1]["prefix"] == "framing/"
        http.delete(f"/v1/tokens/{made['id']}").raise_for_status()
        line.sendall(request)
        assert answer(line)[0] == 401


def test_a_key_in_a_batch_is_its_idempotency_key(server, local):
    local.zeros(0, name="x")
    batch = {"operations": [{"op": "append", "tensor": "x", "source": [1]}], "key": "in the body"}
    with server.http() as http:
        assert (
            http.post("/v1/batch", json=batch).json() == http.post("/v1/batch", json=batch).json()
        )
        twice = json.dumps(batch, separators=(",", ":")).replace('"key"', '"key":"other","key"')
        assert http.post("/v1/batch", content=twice).status_code == 400
    assert local["x"].tolist() == [1]
