"""Forked children for tests that kill, stop, confine or impersonate a process."""

import ctypes
import gc
import inspect
import os
import pickle
import select
import signal
import sys
import traceback
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import tensorwell as tw
import tensorwell_core
from tensorwell_core.store.engine import Engine

_CORE = os.path.dirname(tensorwell_core.__file__)
_PROTOCOL = (f"{_CORE}/store/", f"{_CORE}/memory/", f"{_CORE}/table/", inspect.getfile(tw.Reader))
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
_libc = ctypes.CDLL(None, use_errno=True)


class Child:
    """Runs a function in a fork. Its result or its failure comes back through a pipe."""

    def __init__(self, function, *args):
        reader, writer = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if not self.pid:
            try:
                os.write(writer, pickle.dumps(_outcome(function, args)))
            finally:
                os._exit(0)
        os.close(writer)
        self._reader, self._status = reader, None

    def wait(self):
        """Until it stops or ends. Returns "stopped", "killed" or "done"."""
        _, status = os.waitpid(self.pid, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            return "stopped"
        self._status = os.waitstatus_to_exitcode(status)
        assert self._status in (0, -signal.SIGKILL), f"the child ended with {self._status}"
        return "killed" if self._status else "done"

    def result(self):
        if self._status is None:
            self.wait()
        assert select.select([self._reader], [], [], 0)[0]
        assert self._status == 0, "the child was killed"
        kind, value = pickle.loads(os.read(self._reader, 1 << 16))
        if kind == "skipped":
            pytest.skip(value)
        assert kind == "returned", value
        return value

    def send(self, number):
        os.kill(self.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._status is None:
            self.send(signal.SIGKILL)
            os.waitpid(self.pid, 0)
        os.close(self._reader)


def _outcome(function, args):
    try:
        return "returned", function(*args)
    except pytest.skip.Exception as skip:
        return "skipped", skip.msg
    except BaseException:
        return "failed", traceback.format_exc()[-10_000:]


def in_child(function, *args):
    with Child(function, *args) as child:
        return child.result()


def private_mounts(users=True):
    """What `unshare -Urm` does, for the calling child; without `users`, `unshare -m`."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call(_libc.unshare, _CLONE_NEWNS | _CLONE_NEWUSER * users)
        if users:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {user} 1")
            Path("/proc/self/gid_map").write_text(f"0 {group} 1")
        _call(_libc.mount, None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)
    except OSError as error:
        pytest.skip(f"this machine allows no mount namespace: {error}")


def mount_tmpfs(path, options):
    path.mkdir(exist_ok=True)
    try:
        _call(_libc.mount, b"tmpfs", bytes(path), b"tmpfs", ctypes.c_ulong(0), options.encode())
    except OSError as error:
        pytest.skip(f"this machine allows no tmpfs of our own: {error}")
    return path


def _call(function, *args):
    if function(*args):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def at_step(number, action):
    """Run `action` at that step of the store's code, and yield a list that counts the steps.

    A step is the entry to a function or the return from a built-in one, which is where Python
    runs signal handlers.
    """
    steps = []

    def count(frame, event, argument):
        code = frame.f_code
        is_entry = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        if (is_entry or event == "c_return") and code.co_filename.startswith(_PROTOCOL):
            steps.append(f"{code.co_qualname}:{frame.f_lineno}")
            if len(steps) == number:
                sys.setprofile(None)
                action()

    gc.disable()  # the finalizers of other code's garbage are no steps of this call
    sys.setprofile(count)
    try:
        yield steps
    finally:
        sys.setprofile(None)
        gc.enable()


@contextmanager
def insides_of(directory, **options):
    engine = Engine.open(directory, **options)
    try:
        yield engine.store
    finally:
        engine.close()


def storage_files(directory):
    return sorted(Path(directory).glob("store-*/storages/*"), key=lambda path: int(path.name))


def held_files(directory, pid="self"):
    """The storages of that store, or of its disk directory, that a process maps or has open."""
    paths = Path(f"/proc/{pid}/maps").read_text().splitlines()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            paths.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    ours = [path for path in paths if str(directory) in path]
    return [path for path in ours if "/storages/" in path or ".safetensors" in path]


def fingerprint(folder):
    """Differs once anything under the folder was made, removed, written or given away."""
    return {
        path: (path.lstat().st_ctime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }
