"""Between layouts and NumPy arrays."""

import numpy as np

from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.layout import Layout, contiguous


def view(memory: Array, layout: Layout, start: int = 0) -> Array:
    """The bytes of a storage from `start` on, read as `layout` says."""
    dtype = layout.dtype
    if not layout.numel:
        array = private(layout)
        array.flags.writeable = memory.flags.writeable
        return array
    itemsize = dtype.itemsize
    # A stride that is never stepped along may be anything, even too large for NumPy in bytes.
    strides = [stride * itemsize if stride <= layout.end else 0 for stride in layout.strides]
    return np.ndarray(layout.shape, dtype.numpy, memory, start + layout.offset * itemsize, strides)


def private(layout: Layout) -> Array:
    """An uninitialised row-major array in this process's own memory."""
    try:
        return np.empty(layout.shape, layout.dtype.numpy)
    except ValueError as error:
        raise InvalidArgument(f"NumPy cannot represent the shape {layout.shape}") from error


def as_bytes(array: Array) -> Array:
    """A row-major array's own bytes."""
    return array.reshape(-1).view(np.uint8)


def layout_of(array: Array) -> Layout:
    """The layout of a row-major copy."""
    return contiguous(dtypes.of_numpy(array.dtype), array.shape)


def destination(layout: Layout, out: Array | None) -> Array:
    """Where a read goes: a new array, or the caller's if it fits exactly."""
    if out is None:
        return private(layout)
    if (out.shape, out.dtype) != (layout.shape, layout.dtype.numpy):
        raise InvalidArgument(
            f"out has shape {out.shape} and dtype {out.dtype}, but the result has shape "
            f"{layout.shape} and dtype {layout.dtype}"
        )
    if not out.flags.writeable:
        raise InvalidArgument("out is read-only")
    return out


def read_only(array: Array) -> Array:
    """A row-major array that nobody can make writable again."""
    return view(np.frombuffer(as_bytes(array).data.toreadonly(), np.uint8), layout_of(array))
