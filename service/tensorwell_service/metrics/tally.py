"""Counts of requests, in memory that all workers share.

Note [Tally]
    The tally is an anonymous file that workers inherit, so nothing outlasts the service. Each
    worker locks one sheet of it and alone writes there, so counting needs no lock and no flush.
    The lock ends with its process, and the next worker goes on where the dead one stopped: a
    total never falls, and the file does not grow with restarts.

    A sheet is rows of doubles. The first holds the number of the others, and the bytes moved.
    Each other row has one series' counts by duration, their sum, and then its labels as text.
"""

import ctypes
import fcntl
import itertools
import mmap
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)
"""The seconds at which the histogram's buckets end. One more bucket takes the rest."""

_MFD_CLOEXEC = 1
_ROWS_USED, BYTES_IN, BYTES_OUT = range(3)
_SECONDS = len(BOUNDS) + 1
_LABELS_START = 8 * (_SECONDS + 1)
_ROW_BYTES = 256
# Room for every route, method and outcome together. Only the pages in use take memory.
_SHEET_BYTES = 32_768 * _ROW_BYTES


class Series(NamedTuple):
    route: str
    method: str
    status: str
    error: str


class Totals(NamedTuple):
    bytes_in: float
    bytes_out: float
    requests: dict[Series, np.ndarray]
    """The requests in each bucket, and last the seconds that all of them took."""


class Tally:
    def __init__(self) -> None:
        # Builds of Python for an old glibc, such as conda-forge's, lack `os.memfd_create`.
        libc = ctypes.CDLL(None, use_errno=True)
        self._fd = libc.memfd_create(b"tensorwell-metrics", _MFD_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "cannot make the file for the metrics")

    def take_sheet(self) -> "Sheet":
        """Once in each worker."""
        for start in itertools.count(0, _SHEET_BYTES):
            with suppress(BlockingIOError):
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, start)
                break
        os.posix_fallocate(self._fd, start + _SHEET_BYTES - 1, 1)  # it extends, and never shrinks
        memory = mmap.mmap(self._fd, _SHEET_BYTES, offset=start)
        return Sheet(memory, [series for series, _ in self._rows(start)])

    def totals(self) -> Totals:
        bytes_in = bytes_out = 0.0
        requests: dict[Series, np.ndarray] = {}
        for start in range(0, os.fstat(self._fd).st_size, _SHEET_BYTES):
            head = self._head(start)
            bytes_in += head[BYTES_IN]
            bytes_out += head[BYTES_OUT]
            for series, numbers in self._rows(start):
                requests[series] = requests.get(series, 0) + numbers
        return Totals(bytes_in, bytes_out, requests)

    def _head(self, start: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._fd, _ROW_BYTES, start))

    def _rows(self, start: int) -> Iterator[tuple[Series, np.ndarray]]:
        for number in range(1, int(self._head(start)[_ROWS_USED]) + 1):
            row = os.pread(self._fd, _ROW_BYTES, start + number * _ROW_BYTES)
            labels = row[_LABELS_START:].rstrip(b"\0").decode().split("\t")
            yield Series(*labels), np.frombuffer(row[:_LABELS_START])


class Sheet:
    """One worker's part of the tally, for its event loop alone."""

    def __init__(self, memory: mmap.mmap, known: list[Series]) -> None:
        self._memory = memory
        self.cells = memoryview(memory).cast("d")
        """Add to it at `BYTES_IN` and `BYTES_OUT`."""
        self._rows: dict[tuple[str, ...], int] = {
            series: number * _ROW_BYTES // 8 for number, series in enumerate(known, 1)
        }

    def count(self, series: tuple[str, str, str, str], seconds: float) -> None:
        row = self._rows.get(series) or self._add_row(series)
        self.cells[row + bisect_left(BOUNDS, seconds)] += 1
        self.cells[row + _SECONDS] += seconds

    def _add_row(self, series: tuple[str, ...]) -> int:
        start = (len(self._rows) + 1) * _ROW_BYTES
        labels = "\t".join(series).encode().ljust(_ROW_BYTES - _LABELS_START, b"\0")
        self._memory[start + _LABELS_START : start + _ROW_BYTES] = labels
        self._rows[series] = start // 8
        self.cells[_ROWS_USED] = float(len(self._rows))  # last, so that readers see whole rows
        return start // 8
