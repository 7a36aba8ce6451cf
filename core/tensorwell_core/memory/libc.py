"""The system calls that Python lacks. Its `mmap` cannot align, and keeps a descriptor open."""

import ctypes
import errno
import mmap
import os
import platform
from ctypes import c_int, c_long, c_size_t, c_void_p
from functools import partial
from itertools import starmap
from operator import attrgetter

from tensorwell_core.errors import OutOfMemory

MADV_POPULATE_READ = 22
MADV_COLLAPSE = 25

_PROT_NONE, _READ_WRITE = 0, mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MAP_FAILED = c_void_p(-1).value
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_SYS_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221}[platform.machine()]

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = (c_void_p, c_size_t)
_libc.madvise.argtypes = (c_void_p, c_size_t, c_int)
_libc.syscall.argtypes = (c_long, c_void_p, c_long, c_long, c_void_p)

advise = _libc.madvise


class Mapping:
    """Addresses that are unmapped when the last reference to this goes.

    No Python code runs between `mmap` and noting its result, nor in `__del__`: see Note
    [Interrupts].
    """

    __slots__ = ("_unmap",)
    __del__ = property(attrgetter("_unmap"))

    def _map(
        self, length: int, flags: int, fd: int, offset: int, protection: int = _READ_WRITE
    ) -> int:
        address = c_void_p(_MAP_FAILED)
        self._unmap = partial(_libc.munmap, address, length)
        arguments = (None, length, protection, flags | _MAP_NORESERVE, fd, offset)
        [address.value] = starmap(_libc.mmap, [arguments])
        return _checked(address.value, length)

    def _map_aligned(self, length: int, flags: int, fd: int, offset: int, unit: int) -> int:
        """At an address that agrees with `offset` modulo `unit`."""
        start = self._map(length + unit, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0, _PROT_NONE)
        aligned = start + (offset - start) % unit
        flags |= _MAP_FIXED | _MAP_NORESERVE
        return _checked(_libc.mmap(aligned, length, _READ_WRITE, flags, fd, offset), length)


def _checked(address: int | None, length: int) -> int:
    if address and address != _MAP_FAILED:
        return address
    code = ctypes.get_errno()
    if code == errno.ENOMEM:
        raise OutOfMemory(
            f"the kernel refuses this process another mapping ({length} bytes): hold fewer "
            "tensors at once, put them in a group, or raise vm.max_map_count or `ulimit -v`"
        )
    raise OSError(code, os.strerror(code))


def futex_wait(address: int, expected: int, seconds: float) -> bool:
    """Sleep until woken. False if the 32 bits at `address` no longer equal `expected`."""
    timespec = (c_long * 2)(int(seconds), int(seconds % 1 * 1e9))
    failed = _libc.syscall(_SYS_FUTEX, address, _FUTEX_WAIT, expected, timespec)
    return not (failed and ctypes.get_errno() == errno.EAGAIN)


def futex_wake(address: int, sleepers: int = 0x7FFF_FFFF) -> int:
    """Returns how many were woken."""
    return int(_libc.syscall(_SYS_FUTEX, address, _FUTEX_WAKE, sleepers, None))
