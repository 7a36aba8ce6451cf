"""Getting pages from the kernel before they are used, so that using them cannot raise SIGBUS."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import PAGESIZE

from tensorwell_core.errors import OutOfMemory
from tensorwell_core.kernels import parallel
from tensorwell_core.limits import MiB
from tensorwell_core.memory import host, libc
from tensorwell_core.memory.region import HUGE_PAGE, Region
from tensorwell_core.sizes import format_size

# Others allocate meanwhile, so a long reservation asks again after each step, and takes only a
# share of what is left in one.
_STEP = 64 * MiB
_STEPS_IN_FREE_MEMORY = 16
_HUGE_PAGES_PER_TASK = 2


def round_up(nbytes: int, unit: int = PAGESIZE) -> int:
    return -(-nbytes // unit) * unit


def out_of_memory(requested: int, free: int, remedy: str) -> OutOfMemory:
    free = max(free, 0)
    return OutOfMemory(
        f"out of memory: asked for {requested} bytes ({format_size(requested)}) with {free} "
        f"({format_size(free)}) free; delete tensors, or raise {remedy}",
        requested,
        free,
    )


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG)


def filesystem_full(directory: str, requested: int, cause: OSError | None = None) -> OutOfMemory:
    if cause and cause.errno == errno.EFBIG:
        return OutOfMemory(
            f"a file may not grow by {format_size(requested)} here: raise `ulimit -f`, or use "
            "a filesystem that takes larger files",
            requested,
        )
    while not os.path.exists(directory):  # there was no room to make it
        directory = os.path.dirname(directory)
    room = host.filesystem_room(directory)
    return out_of_memory(requested, room.free, room.remedy)


def check_room(directory: str, requested: int) -> None:
    """A reservation that cannot succeed would first take all the room that others have."""
    if requested > host.filesystem_room(directory).free:
        raise filesystem_full(directory, requested)


@contextmanager
def reporting_full(directory: str, requested: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_full(error):
            raise filesystem_full(directory, requested, error) from None
        raise


def write(fd: int, data: memoryview | bytes, offset: int = 0) -> None:
    """A filesystem that fills up writes a part, and says why only when asked for the rest."""
    while (written := os.pwrite(fd, data, offset)) < len(data):
        data, offset = data[written:], offset + written


class Memory:
    """The host's memory behind one tmpfs directory."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._unchecked = MiB
        self._step = HUGE_PAGE

    def expect(self, nbytes: int) -> None:
        """Refuse what would wake the OOM killer: past a cgroup's limit, tmpfs reports no error."""
        self._unchecked += max(nbytes, PAGESIZE)  # even an empty storage has an inode and rows
        if self._unchecked >= MiB:
            room = host.memory_room()
            if nbytes > room.free:
                raise out_of_memory(nbytes, room.free, room.remedy)
            self._unchecked = 0
            self._step = min(round_up(room.free // _STEPS_IN_FREE_MEMORY + 1, HUGE_PAGE), _STEP)

    def reserve(self, fd: int, region: Region, start: int, end: int) -> None:
        """Extend the file from `start` to `end` bytes, with huge pages where the kernel agrees."""
        if end - start > _STEP:
            check_room(self._directory, end - start)
        with reporting_full(self._directory, end - start):
            while start < end:
                self.expect(end - start)
                stop = min(end, start - start % HUGE_PAGE + self._step)
                os.ftruncate(fd, stop)
                _collapse(fd, region, range(round_up(start, HUGE_PAGE), stop, HUGE_PAGE), stop)
                os.posix_fallocate(fd, start, stop - start)
                start = stop


def _collapse(fd: int, region: Region, starts: range, end: int) -> None:
    def collapse(task: int) -> None:
        for start in starts[task * _HUGE_PAGES_PER_TASK :][:_HUGE_PAGES_PER_TASK]:
            if start + HUGE_PAGE <= end:
                os.pwrite(fd, b"\0", start)  # the kernel collapses only where a page exists
                libc.advise(region.address + start, HUGE_PAGE, libc.MADV_COLLAPSE)

    parallel.run(collapse, -(-len(starts) // _HUGE_PAGES_PER_TASK))
