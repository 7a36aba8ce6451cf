"""The client's transport, against answers that the service itself never gives but a proxy may."""

import socket
import threading
import time
from contextlib import closing, contextmanager, suppress

import pytest

from harness import KiB, MiB
from tensorwell._http import greeting
from tensorwell._http.address import Address
from tensorwell._http.connection import Connection
from tensorwell._http.sockets import TransportError
from tensorwell._http.transport import Request, Transport

OK = b"HTTP/1.1 200 OK\r\n"
DATA = bytes(range(251)) * 9000
GET = Request("GET", "/", {"host": "localhost"}, b"", 30)


def with_length(body, *headers):
    return OK + b"".join(headers) + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def chunked(body):
    pieces = [body[start : start + 70_001] for start in range(0, len(body), 70_001)] + [b""]
    framed = (b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return OK + b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(framed)


@contextmanager
def scripted(*connections):
    """Each connection answers its requests from its own list, and then closes."""
    hung_up = threading.Semaphore(0)

    def serve():
        for answers in connections:
            with suppress(OSError), listener.accept()[0] as line:
                for answer in answers:
                    line.recv(MiB)
                    line.sendall(answer)
            hung_up.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        thread = threading.Thread(target=serve)
        thread.start()
        with closing(Transport(Address("http", *listener.getsockname()), None)) as transport:
            yield transport, hung_up
        thread.join()


def read_in_two(response, nbytes):
    memory = memoryview(bytearray(nbytes))
    response.read_into(memory[:7])
    response.read_into(memory[7:])
    response.finish()
    return memory


@pytest.mark.parametrize("body", [b"", DATA[:100], DATA], ids=["empty", "small", "large"])
@pytest.mark.parametrize("framed", [with_length, chunked])
def test_one_connection_carries_many_answers(framed, body):
    interim = b"HTTP/1.1 103 Early Hints\r\nLink: </>\r\n\r\n"
    with scripted([framed(body), interim + framed(body), framed(body)]) as (transport, _):
        assert transport.send(GET).read() == body
        response = transport.send(GET)
        assert (response.status_code, "link" in response.headers) == (200, False)
        assert read_in_two(response, len(body)) == body
        assert b"".join(transport.send(GET).chunks()) == body


def test_an_answer_that_ends_with_its_connection():
    with scripted([OK + b"\r\n" + DATA], [with_length(b"next")]) as (transport, _):
        assert read_in_two(transport.send(GET), len(DATA)) == DATA
        assert transport.send(GET).read() == b"next"


def test_a_connection_that_was_closed_or_left_unread_is_not_used_again():
    connections = [with_length(b"first")], [with_length(DATA), b""], [with_length(b"third")]
    with scripted(*connections) as (transport, hung_up):
        assert transport.send(GET).read() == b"first"
        hung_up.acquire()
        time.sleep(0.01)  # one that was in use just now is not checked
        transport.send(GET).close()
        assert transport.send(GET).read() == b"third"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        pytest.param(b"", "closed", id="none"),
        pytest.param(OK + b"A: b", "closed", id="half a head"),
        pytest.param(with_length(DATA)[:-1], "closed", id="cut off"),
        pytest.param(chunked(DATA)[:-5], "closed", id="no last chunk"),
        pytest.param(with_length(DATA[:-1]), "shorter", id="short"),
        pytest.param(with_length(DATA + b"!"), "longer", id="long"),
        pytest.param(b"SSH-2.0\r\n", "not valid HTTP", id="not HTTP"),
        pytest.param(with_length(b"a") * 2, "not valid HTTP", id="two"),
        pytest.param(OK + b"A: " + b"b" * (256 * KiB), "too long", id="an endless head"),
    ],
)
def test_a_broken_answer_is_an_error(answer, cause):
    with (
        scripted([answer]) as (transport, _),
        pytest.raises(TransportError, match=cause),
        closing(transport.send(GET)) as response,
    ):
        read_in_two(response, len(DATA))


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"a": "b\r\nc: d"}, b""),
        ({"content-length": "2"}, [b"a"]),
        ({"content-length": "2"}, [b"abc"]),
    ],
)
def test_a_malformed_request_is_not_completed(headers, body):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        transport = Transport(Address("http", *listener.getsockname()), None)
        with pytest.raises((ValueError, TransportError), match="control character|declared"):
            transport.send(Request("PUT", "/", headers, body, 30))


@pytest.mark.parametrize(
    ("url", "variable", "is_sent"),
    [
        ("http://127.0.0.1:1", "", True),
        ("localhost:1", "", True),
        ("http://[::1]:1", "", True),
        ("unix:///nowhere", "", True),
        ("http://store.invalid:1", "store.invalid:1/", True),
        ("http://store.invalid:1", "", False),
        ("http://store.invalid:1", "https://store.invalid:1", False),
        ("http://store.invalid:1", "http://store.invalid:2", False),
        ("http://localhost.invalid:1", "http://localhost:1", False),
    ],
)
def test_the_owners_token_goes_only_to_a_trusted_address(
    server, monkeypatch, url, variable, is_sent
):
    """Whatever is at the address repeats the store's id. Nothing is dialled."""
    store_id = (server.directory / "id").read_text()
    monkeypatch.setenv("TENSORWELL_DIR", str(server.directory))
    monkeypatch.setenv("TENSORWELL_URL", variable)
    monkeypatch.setattr(greeting, "_ask", lambda *_: {"store": store_id})
    assert greeting._owners_token(Connection(url, 1)) == (server.token if is_sent else None)
