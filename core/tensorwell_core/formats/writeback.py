"""New files that are going to be synced."""

import ctypes
import io
import os
import sys
from mmap import PAGESIZE
from pathlib import Path
from typing import Any, BinaryIO

from tensorwell_core.limits import MiB

_STEP_BYTES = 4 * MiB
_SYNC_FILE_RANGE_WRITE = 2  # starts writing and waits for nothing, so `fsync` still gets any error
_WHOLE = ctypes.c_int64(0)

if sys.platform == "linux":
    _libc = ctypes.CDLL(None)


def create(path: Path, mode: int = 0o666) -> BinaryIO:
    """The disk works while the file is being written, which leaves little for its `fsync`."""
    raw = _EagerFile(path, "x", opener=lambda name, flags: os.open(name, flags, mode))
    return io.BufferedWriter(raw)


def eager(file: io.FileIO) -> BinaryIO:
    """Like `create`, for a file that is open already, and stays so."""
    return io.BufferedWriter(_EagerFile(file.fileno(), "w", closefd=False))


class _EagerFile(io.FileIO):
    _waiting_bytes = 0

    def write(self, data: Any, /) -> int:
        """The buffer above passes bytes, and calls again with those that were not taken."""
        # A page fault within a write makes the kernel go on in smaller, slower pieces.
        bytes(data[:_STEP_BYTES:PAGESIZE])
        written = super().write(data[:_STEP_BYTES])
        self._waiting_bytes += written
        if self._waiting_bytes >= _STEP_BYTES:
            self._waiting_bytes = 0
            if sys.platform == "linux":
                _libc.sync_file_range(self.fileno(), _WHOLE, _WHOLE, _SYNC_FILE_RANGE_WRITE)
        return written
