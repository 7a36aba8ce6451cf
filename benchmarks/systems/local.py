"""Yardsticks that need no server: NumPy, torch and the standard library's shared memory."""

import itertools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from multiprocessing.shared_memory import SharedMemory

import numpy as np

from benchmarks.cases import Opener, System, no_server
from benchmarks.processes import Place
from tensorwell_core.dtypes import Array


class _Attached(np.ndarray[tuple[int], np.dtype[np.float32]]):
    """An array that keeps its segment mapped."""

    segment: SharedMemory


class Segments:
    """`multiprocessing.shared_memory`, with a new segment for each tensor."""

    def __init__(self, place: Place) -> None:
        self._unique = (f"{place.memory.name}.{number}" for number in itertools.count())
        self._names: dict[str, SharedMemory] = {}

    def put(self, name: str, array: Array) -> None:
        segment = SharedMemory(next(self._unique), create=True, size=array.nbytes)
        np.copyto(np.ndarray(array.shape, array.dtype, segment.buf), array)
        segment.close()
        old, self._names[name] = self._names.get(name), segment
        if old is not None:
            old.unlink()

    def get(self, name: str) -> Array:
        return _attach(SharedMemory(self._names[name].name))

    def empty(self, count: int) -> Array:
        """A temporary, filled with NaN as Tensorwell's is."""
        segment = SharedMemory(next(self._unique), create=True, size=4 * count)
        segment.unlink()
        array = _attach(segment)
        array.fill(np.nan)
        return array

    def close(self) -> None:
        for segment in self._names.values():
            segment.unlink()


def _attach(segment: SharedMemory) -> Array:
    array = _Attached((segment.size // 4,), np.float32, segment.buf)
    array.segment = segment
    return array


def _segments(place: Place) -> closing[Segments]:
    return closing(Segments(place))


@contextmanager
def _tuned_torch(place: Place) -> Iterator[Place]:
    import torch

    torch.use_deterministic_algorithms(True)  # so that its `empty` fills too
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    yield place


def _serve_segments(place: Place) -> AbstractContextManager[Opener[Segments]]:
    return nullcontext(partial(_segments, place))


def _serve_torch(place: Place) -> AbstractContextManager[Opener[Place]]:
    return nullcontext(partial(_tuned_torch, place))


NUMPY = System("NumPy", no_server)
TORCH = System("torch", _serve_torch, ("torch",), spin_seconds=0.02)
SEGMENTS = System("multiprocessing.shared_memory", _serve_segments)
