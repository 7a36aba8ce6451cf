"""Other processes on the test's store. As forks of one clean interpreter, they start at once."""

import multiprocessing
import os
import re
import traceback
from pathlib import Path

import pytest

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "tensorwell._http.backend", "tensorwell_core.store.engine"]
)
Barrier, Event = _context.Barrier, _context.Event


class Peer:
    def __init__(self, function, *args):
        self._answers, theirs = _context.Pipe(duplex=False)
        self.process = _context.Process(target=_answer, args=(theirs, function, args))
        self.process.start()
        theirs.close()

    def result(self):
        assert self._answers.poll(100), "no answer"
        succeeded, value = self._answers.recv()
        assert succeeded, value
        self.process.join()
        return value

    def kill(self):
        self.process.kill()
        self.process.join()
        self._answers.close()


def _answer(pipe, function, args):
    try:
        pipe.send((True, function(*args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


@pytest.fixture
def peer(store):
    """`peer(function, *args)` runs `function(store, *args)` in another process."""
    started = []

    def start(function, *args):
        started.append(Peer(function, store, *args))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def status(field, pid="self"):
    """A number from the kernel's status of a process; sizes are in KiB."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def storage_mappings():
    return sum("/storages/" in line for line in Path("/proc/self/maps").read_text().splitlines())


def is_in_a_store(tensor):
    """Whether a torch tensor's memory is a mapping of some store's."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
        if low <= tensor.data_ptr() < high:
            return "/storages/" in line
    return False


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))
