"""The system calls that Python lacks. Its `mmap` cannot align, and keeps a descriptor open."""

import ctypes
import errno
import mmap
import os
import platform
from ctypes import c_int, c_long, c_size_t, c_void_p

from tensorwell_core.errors import OutOfMemory

PROT_NONE = 0
MAP_FIXED = 0x10
MAP_NORESERVE = 0x4000
MADV_POPULATE_READ = 22
MADV_COLLAPSE = 25

_MAP_FAILED = c_void_p(-1).value
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_SYS_FUTEX = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221}[platform.machine()]

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.mmap.restype = c_void_p
_libc.munmap.argtypes = (c_void_p, c_size_t)
_libc.madvise.argtypes = (c_void_p, c_size_t, c_int)
_libc.syscall.argtypes = (c_long, c_void_p, c_long, c_long, c_void_p)

unmap = _libc.munmap
advise = _libc.madvise


def map_pages(
    length: int,
    flags: int,
    fd: int = -1,
    offset: int = 0,
    address: int | None = None,
    protection: int = mmap.PROT_READ | mmap.PROT_WRITE,
) -> int:
    mapped: int = _libc.mmap(address, length, protection, flags | MAP_NORESERVE, fd, offset)
    if mapped != _MAP_FAILED:
        return mapped
    code = ctypes.get_errno()
    if code == errno.ENOMEM:
        raise OutOfMemory(
            f"the kernel refuses this process another mapping ({length} bytes): hold fewer "
            "tensors at once, put them in a group, or raise vm.max_map_count or `ulimit -v`"
        )
    raise OSError(code, os.strerror(code))


def futex_wait(address: int, expected: int, seconds: float) -> None:
    """Sleep until woken, unless the 32 bits at `address` no longer equal `expected`."""
    timespec = (c_long * 2)(int(seconds), int(seconds % 1 * 1e9))
    _libc.syscall(_SYS_FUTEX, address, _FUTEX_WAIT, expected, timespec)


def futex_wake(address: int) -> None:
    _libc.syscall(_SYS_FUTEX, address, _FUTEX_WAKE, 0x7FFF_FFFF, None)
