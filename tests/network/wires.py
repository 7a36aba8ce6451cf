"""Raw connections to a test's server, and a loopback proxy that loses things on purpose."""

import json
import select
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import suppress
from http.client import HTTPResponse
from pathlib import Path

import pytest

from harness import KiB

# Of `hasty_server`: short enough to wait out, and longer than a busy machine keeps a process idle.
STALL_SECONDS, LEASE_SECONDS = 3, 5
_ESTABLISHED = "01"


def dial(server):
    """A socket with a small receive buffer, so that an unread download soon stalls."""
    line = socket.socket()
    line.settimeout(30)
    line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KiB)
    line.connect(("127.0.0.1", server.port))
    return line


def head(server, request, *headers):
    lines = [f"{request} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {server.token}"]
    return "\r\n".join([*lines, *headers, "", ""]).encode()


def answer(line):
    """The status and the JSON of the next response."""
    with HTTPResponse(line) as response:
        response.begin()
        return response.status, json.loads(response.read())


def read_to_the_end(line):
    """All that comes until the other side closes or resets the connection."""
    received = bytearray()
    with suppress(ConnectionResetError):
        while data := line.recv(1 << 20):
            received += data
    return bytes(received)


def was_dropped(line):
    """Whether the server has closed its end. Reading to find out would count as progress."""
    ends = [f":{port:04X}" for _, port in (line.getpeername(), line.getsockname())]
    for row in Path("/proc/net/tcp").read_text().splitlines():
        _, local, remote, state, *_ = row.split()
        if [local[-5:], remote[-5:]] == ends:
            return state != _ESTABLISHED
    return True


def make_certificate(folder, host="IP:127.0.0.1"):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = f"-subj /CN=test -addext subjectAltName={host} -keyout key.pem -out cert.pem"
    subprocess.run([*command.split(), *names.split()], cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


class Proxy(socketserver.ThreadingTCPServer):
    """Passes everything on to a server, except as `break_next` says."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.behind = server
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def break_next(self, marker, *, sent=None, answered=None, reply=b"", then=lambda: None):
        """Hang up on the next request that holds `marker`, after so many bytes either way.

        In place of the rest, the client gets `reply`. `then` runs before the client notices.
        """
        self.faults.append((marker, sent, answered, reply, then))

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), dial(self.server.behind) as upstream:
            self._relay(self.request, upstream)

    def _relay(self, client, upstream):
        faults, allowed = self.server.faults, {}
        while True:
            source = select.select([client, upstream], [], [])[0][0]
            if not (data := source.recv(1 << 20)):
                return
            if source is client and not allowed and faults and faults[0][0] in data:
                _, sent, answered, reply, then = faults.pop(0)
                allowed = {client: sent, upstream: answered}
            left = allowed.get(source)
            (upstream if source is client else client).sendall(data[:left])
            if left is not None:
                if left <= len(data):
                    then()
                    client.sendall(reply)
                    return
                allowed[source] -= len(data)
