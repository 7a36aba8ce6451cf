"""Folders and child processes that are gone when their block ends, however it ends."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
SHARED_MEMORY = Path("/dev/shm")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_START_SECONDS = 60
# Set for everything that we start. What those start in turn stays in their process group.
_STARTED_BY_US = "BENCHMARKS_CHILD"
# The user's own settings must not point a contestant at a real store, or through a proxy.
_FOREIGN_SETTINGS = ("TENSORWELL_", "VINEYARD_", "ETCD_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")


class Failure(Exception):
    """A server or a contestant did not do its part."""


@dataclass(frozen=True)
class Place:
    """Two private folders: one in shared memory, and one in the system's temporary directory."""

    memory: Path
    disk: Path


@contextmanager
def scratch(parent: Place | None = None) -> Iterator[Place]:
    within = (parent.memory, parent.disk) if parent else (SHARED_MEMORY, None)
    with _folder(within[0]) as memory, _folder(within[1]) as disk:
        yield Place(memory, disk)


@contextmanager
def _folder(parent: Path | None) -> Iterator[Path]:
    path = Path(tempfile.mkdtemp(prefix="tensorwell-bench-", dir=parent))
    try:
        yield path
    finally:
        # POSIX shared memory has no folders, so its segments lie beside the one they are named for.
        for segment in SHARED_MEMORY.glob(f"{path.name}.*"):
            segment.unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def running(
    command: Sequence[object], env: Mapping[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """A child that is killed afterwards, with whatever it has started. Ctrl-C reaches only us."""
    leads_group = _STARTED_BY_US not in os.environ
    inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith(_FOREIGN_SETTINGS)}
    with subprocess.Popen(
        [str(word) for word in command],
        env={**inherited, _STARTED_BY_US: "1", **(env or {})},
        stdin=subprocess.DEVNULL,
        start_new_session=leads_group,
        **options,
    ) as process:
        try:
            yield process
        finally:
            if leads_group:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()


@contextmanager
def server(
    command: Sequence[object],
    place: Place,
    is_ready: Callable[[], bool],
    env: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """`running`, from the moment that it is ready. Its output is shown only if it never is."""
    with (
        tempfile.TemporaryFile(dir=place.disk) as log,
        running(command, env, stdout=log, stderr=log) as process,
    ):
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                output = log.read().decode(errors="replace")[-2000:]
                raise Failure(f"{' '.join(map(str, command))} did not start:\n{output}")
            time.sleep(0.005)
        yield process


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and its like until the block is over."""
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in STOP_SIGNALS
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def accepts(address: int | Path) -> bool:
    """Whether something listens on this loopback port or Unix socket."""
    is_port = isinstance(address, int)
    with socket.socket(socket.AF_INET if is_port else socket.AF_UNIX) as probe:
        return probe.connect_ex((LOOPBACK, address) if is_port else str(address)) == 0


def answers(port: int, path: str) -> bool:
    """Whether a GET from this loopback port succeeds."""
    with suppress(OSError), socket.create_connection((LOOPBACK, port), _START_SECONDS) as probe:
        probe.sendall(f"GET {path} HTTP/1.1\r\nHost: {LOOPBACK}:{port}\r\n\r\n".encode())
        return probe.recv(4096).startswith(b"HTTP/1.1 200")
    return False


def proc_bytes(file: str, field: str) -> int:
    """A size from a file such as `meminfo` or `self/status` in /proc."""
    lines = Path("/proc", file).read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))
