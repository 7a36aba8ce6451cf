"""What the allocator is asked for, and the ways to give a new storage its contents."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorwell_core import arrays
from tensorwell_core.devices import SHM, Device
from tensorwell_core.dtypes import Array
from tensorwell_core.kernels import copying
from tensorwell_core.kernels.copying import Writer
from tensorwell_core.layout import Layout
from tensorwell_core.rules.resizing import Dynamism
from tensorwell_core.stream import Stream

Painter: TypeAlias = Callable[[Array, bool], None]
"""Writes every byte of a new storage. Its second argument says whether they are zero already."""
Contents: TypeAlias = memoryview | Painter


class Blueprint(NamedTuple):
    layout: Layout
    device: Device = SHM
    dynamism: Dynamism = "unbounded"
    deterministic: bool = True
    deferred: bool = False
    seed: int | None = None
    frozen: bool = False
    label: str = "tensor"
    """What the file is called, on the disk device."""
    header: bytes = b""
    """What precedes the data in the file, on the disk device."""


def repeating(element: bytes) -> Painter:
    """The whole storage, gaps between strides included."""

    def paint(memory: Array, zeroed: bool) -> None:
        if not zeroed or any(element):
            fill_tail(memory, 0, element)

    return paint


def writing(layout: Layout, writer: Writer) -> Painter:
    """For a layout without gaps."""

    def paint(memory: Array, zeroed: bool) -> None:
        if layout.numel:
            writer(arrays.view(memory, layout))

    return paint


def copy_of(layout: Layout, source: Array) -> Contents:
    is_packed = source.flags.c_contiguous and source.dtype.isnative
    if is_packed and layout.numel and layout == arrays.layout_of(source):
        return arrays.as_bytes(source).data
    return writing(layout, lambda target: copying.copy(target, source))


def pouring(stream: Stream) -> Painter:
    return lambda memory, zeroed: stream.pour(memory)


def painted(contents: Contents, nbytes: int) -> memoryview:
    """The contents in private memory."""
    if isinstance(contents, memoryview):
        return contents
    memory = np.zeros(nbytes, np.uint8)
    contents(memory, True)
    return memory.data


def fill_tail(memory: Array, start: int, element: bytes) -> None:
    """Repeat `element` from byte `start` on, in step with elements counted from byte zero."""
    size, length = len(element), len(memory)
    first = min(start + -start % size, length)
    last = max(length - length % size, first)
    if start < first:
        memory[start:first] = list(element[start % size :][: first - start])
    copying.fill(memory[first:last].view(f"V{size}"), element)
    if last < length:
        memory[last:] = list(element[: length - last])
