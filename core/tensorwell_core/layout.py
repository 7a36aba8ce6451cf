"""How a tensor reads its storage, and the one validator that every layout passes."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from tensorwell_core.dtypes import DType
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.limits import MAX_ELEMENTS, MAX_INT64, MAX_RANK

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """Strides and offset count elements. Build one with `strided` or `contiguous`."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    numel: int
    end: int
    """The bytes that a storage needs to hold this layout."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


def strided(dtype: DType, shape: Shape, strides: Shape, offset: int = 0) -> Layout:
    numel = count(shape)
    if len(strides) != len(shape):
        raise InvalidArgument(f"shape {shape} needs {len(shape)} strides, not {len(strides)}")
    if type(offset) is not int or not 0 <= offset <= MAX_INT64:
        raise InvalidArgument(f"the storage offset {_fault(offset)}")
    last = offset
    for size, stride in zip(shape, strides, strict=True):
        if type(stride) is not int or not 0 <= stride <= MAX_INT64:
            raise InvalidArgument(f"shape {shape} has a stride that {_fault(stride)}")
        last += (size - 1) * stride
    end = (last + 1) * dtype.itemsize if numel else 0
    if end > MAX_INT64:
        raise InvalidArgument(f"the storage size of shape {shape}, strides {strides} overflows")
    return Layout(dtype, shape, strides, offset, numel, end)


def contiguous(dtype: DType, shape: Shape, offset: int = 0) -> Layout:
    return _contiguous(dtype, offset, *shape)


# The sizes go one by one, since only so does the cache tell True and 1.0 from 1.
@lru_cache(maxsize=1024, typed=True)
def _contiguous(dtype: DType, offset: int, *shape: int) -> Layout:
    count(shape)
    return strided(dtype, shape, packed_strides(shape, reversed(range(len(shape)))), offset)


def with_length(layout: Layout, length: int) -> Layout:
    """With another size in the first dimension."""
    return strided(layout.dtype, (length, *layout.shape[1:]), layout.strides, layout.offset)


def differ_only_in_length(one: Layout, other: Layout) -> bool:
    is_alike = one.strides == other.strides and one.offset == other.offset
    return is_alike and one.shape[1:] == other.shape[1:] and bool(one.shape)


def packed_strides(shape: Shape, innermost_first: Iterable[int]) -> Shape:
    """Strides with no gaps, for dimensions in the given order. A size of zero counts as one."""
    strides = [0] * len(shape)
    step = 1
    for dim in innermost_first:
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def count(shape: Shape) -> int:
    """The number of elements, once the shape is known to be within every limit."""
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"a shape has at most {MAX_RANK} dimensions, not {len(shape)}")
    for size in shape:
        if type(size) is not int or not 0 <= size <= MAX_INT64:
            raise InvalidArgument(f"a size in the shape {_fault(size)}")
    numel = math.prod(shape)
    if numel > MAX_ELEMENTS:
        raise InvalidArgument(f"shape {shape} overflows the limit of 2**56 elements")
    # PyTorch multiplies from the left in unsigned 64 bits, so a late zero does not save a shape.
    if not numel and math.prod(shape[: shape.index(0)]) >= 1 << 64:
        raise InvalidArgument(f"the element count of shape {shape} overflows 64 bits")
    return numel


def _fault(number: object) -> str:
    if type(number) is not int:
        return f"is not an integer: {quote(number)}"
    return f"{'is negative' if number < 0 else 'overflows 64 bits'}: {quote(number)}"
