"""Running the command line: in this process, as the real executable, and at a real terminal."""

import fcntl
import io
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from tensorwell_service.cli import run

EXECUTABLE = Path(sys.executable).with_name("tensorwell")


class Result(NamedTuple):
    status: int
    data: bytes
    errors: str

    @property
    def text(self):
        assert self.status == 0, self.errors
        return self.data.decode()

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def rows(self):
        return [" ".join(line.split()) for line in self.text.splitlines()]

    def refusal(self, status=1):
        """The one line of a command that failed and printed no result."""
        assert (self.status, self.data) == (status, b""), self
        assert self.errors.startswith("tensorwell: ")
        assert self.errors.count("\n") == 1, self.errors
        return self.errors


def invoke(*arguments, stdin=b""):
    with (
        TemporaryFile("w+", encoding="utf-8") as output,
        redirect_stdout(output),
        redirect_stderr(io.StringIO()) as errors,
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
    ):
        status = run(list(map(str, arguments)))
        output.seek(0)
        return Result(status, output.buffer.read(), errors.getvalue())


@pytest.fixture(name="flags")
def flags_fixture(request, path, store, monkeypatch):
    """The flags that lead to the test's `store`, on each path."""
    if path == "embedded":
        return ["--dir", str(request.getfixturevalue("embedded_directory"))]
    server = request.getfixturevalue("server")
    if path == "http":  # as on another host, where no directory has the service's id
        monkeypatch.setattr("tensorwell_core.store.directory.read_note", lambda *_: None)
    return ["--url", server.url, "--token", server.token]


@pytest.fixture(name="cli")
def cli_fixture(flags):
    return lambda *arguments, **options: invoke(*flags, *arguments, **options)


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def start(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([EXECUTABLE, *map(str, arguments)], **pipes | options)


class Terminal:
    """A program in a session of its own, whose terminal is ours to type on and to read."""

    def __init__(self, *command, env=None, cwd=None):
        self._screen, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), device),
            env=os.environ | {"TERM": "xterm"} | (env or {}),
            cwd=cwd,
        )
        os.close(device)
        self._shown = b""

    @property
    def shown(self):
        with suppress(OSError):  # the program has ended
            while select.select([self._screen], [], [], 0)[0]:
                self._shown += os.read(self._screen, 65536)
        return self._shown.decode(errors="replace")

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
