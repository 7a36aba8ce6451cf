"""Real stores, servers and processes for the tests."""

import gc
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

import tensorwell as tw

ROOT = Path(__file__).parent.parent
KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30


@contextmanager
def shared_folder():
    """A folder on the host's tmpfs, removed afterwards."""
    path = Path(tempfile.mkdtemp(prefix="tensorwell-test-", dir="/dev/shm"))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def eventually(condition, seconds=15):
    """The first true result of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def python(code, *args, **options):
    """Start `code` in a new interpreter that has imported `tw`, `np` and `sys`."""
    program = "import sys, numpy as np, tensorwell as tw\n" + textwrap.dedent(code)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", program, *map(str, args)], **pipes | options)


def run_python(code, *args, **options):
    """What `code` prints. It must succeed."""
    with python(code, *args, **options) as process:
        try:
            output, _ = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output.strip()


def suspend(process):
    """SIGSTOP, and wait for it: until then, some of the process's threads may still answer."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


# Below the range from which the kernel serves any other socket, and apart for each pytest worker.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.count(20_000 + 500 * (_WORKER % 24))


def free_port():
    """One that stays free until a server binds it, and while that server restarts."""
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


def empty_out(store, check=True):
    """Delete everything, lift every limit, and see that all memory comes back."""
    for limit in store.limits():
        store.set_limit(limit.prefix, None)
    for group in store.list_groups():
        with suppress(tw.NotFound):  # it has just expired
            store.delete_group(group.name)
    for name in [*store, *(table.name for table in store.list_tables())]:
        with suppress(tw.NotFound):
            store.delete(name)

    def is_empty():
        usage = store.usage()
        if usage.used or usage.disk:
            gc.collect()
        return not (usage.used or usage.disk)

    if check:
        eventually(is_empty)


class Server:
    """`tensorwell serve` in a process of its own, on a free loopback port that a restart keeps."""

    def __init__(self, directory, *flags, port=0, env=None, command=None, stderr=None):
        self.directory = Path(directory)
        self.flags = [str(flag) for flag in flags]
        self.port = port
        self._command = command or [sys.executable, "-m", "tensorwell_service"]
        self._options = {"env": os.environ | (env or {}), "stderr": stderr}
        self.process = None
        self.start()

    def start(self):
        arguments = ["serve", "--dir", str(self.directory), "--port", str(self.port), *self.flags]
        self.process = subprocess.Popen(
            [*self._command, *arguments], stdout=subprocess.PIPE, text=True, **self._options
        )
        with self.process.stdout as lines:
            self.banner = ""
            while "curl" not in self.banner:
                line = lines.readline()
                assert line, f"the server exited with {self.process.wait()}"
                self.banner += line
        self.url = self.banner.splitlines()[0].split()[-1]
        if self.url.startswith("http"):
            self.port = int(self.url.rpartition(":")[2])
        token = self.directory / "token"
        self.token = token.read_text() if token.exists() else None

    def connect(self, **options):
        return tw.connect(self.url, **{"token": self.token} | options)

    def http(self, **options):
        """A plain HTTP client that sends the token."""
        headers = {"authorization": f"Bearer {self.token}"}
        defaults = {"base_url": self.url, "headers": headers, "timeout": 60, "trust_env": False}
        return httpx.Client(**defaults | options)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            return self.process.wait(40)
        finally:
            self.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
