"""What the allocator is asked for, and the ways to give a new storage its contents."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from msgspec import Struct

from tensorwell_core import arrays
from tensorwell_core.devices import SHM, Device
from tensorwell_core.dtypes import Array
from tensorwell_core.handle import Handle, Member, Role
from tensorwell_core.kernels import copying
from tensorwell_core.kernels.copying import Writer
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.rules.resizing import Dynamism
from tensorwell_core.stream import Stream

Painter: TypeAlias = Callable[[Array, bool], None]
"""Writes every byte of a new storage. Its second argument says whether they are zero already."""
Contents: TypeAlias = memoryview | Stream | Painter

# A cache line, which is also what vector instructions like.
MEMBER_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)


class Blueprint(Struct):
    """It serves one call, whose store fills in what is missing."""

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
    spec: str | None = None
    """A table's."""
    manifest: tuple[int, bytes] | None = None
    """A group's: the number of its members, and their encoding."""
    role: Role = "tensor"
    path: str | None = None
    """Where limits will count it, if it is to get a name."""
    scope: str = ""
    """The prefix to which its maker's rights are limited."""
    staged: bool = False
    """Whether it lasts only for a call."""


class GroupPlan(NamedTuple):
    storage: Blueprint
    contents: Painter
    sources: dict[str, Array | Stream | Handle]
    """What `contents` writes: one for each set of tied members, in the order of reading."""
    members: dict[str, Member]
    key: str | None = None
    by_once: bool = False


@dataclass(slots=True)
class Copy:
    """A painter that tells its source, for whoever would rather pass that on in pieces."""

    layout: Layout
    source: Array

    def __call__(self, memory: Array, zeroed: bool) -> None:
        if self.layout.numel:
            copying.copy(arrays.view(memory, self.layout), self.source)


class Repeating(Struct):
    """A painter of the whole storage, gaps between strides included."""

    element: bytes

    def __call__(self, memory: Array, zeroed: bool) -> None:
        if not zeroed or any(self.element):
            fill_tail(memory, 0, self.element)


def writing(layout: Layout, writer: Writer) -> Painter:
    """For a layout without gaps."""

    def painter(memory: Array, zeroed: bool) -> None:
        if layout.numel:
            writer(arrays.view(memory, layout))

    return painter


def copy_of(layout: Layout, source: Array) -> Contents:
    is_packed = source.flags.c_contiguous and source.dtype == layout.dtype.numpy
    if is_packed and layout.numel and layout == contiguous(layout.dtype, source.shape):
        return np.frombuffer(source, _BYTE).data
    return Copy(layout, source)


def paint(contents: Contents, memory: Array, zeroed: bool) -> None:
    if isinstance(contents, memoryview):
        copying.copy(memory, np.frombuffer(contents, np.uint8))
    elif isinstance(contents, Stream):
        contents.pour(memory)
    else:
        contents(memory, zeroed)


def painted(contents: Contents, nbytes: int) -> memoryview:
    """The contents in private memory."""
    if isinstance(contents, memoryview):
        return contents
    if isinstance(contents, Repeating):
        return memoryview(contents.element * (nbytes // len(contents.element) + 1))[:nbytes]
    memory = np.zeros(nbytes, np.uint8)
    paint(contents, memory, True)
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
