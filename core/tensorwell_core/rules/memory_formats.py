"""Memory formats: the order in which a new tensor's dimensions lie in its storage."""

from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

from tensorwell_core.dtypes import DType
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.layout import Layout, Shape, contiguous, count, packed_strides, strided

MemoryFormat: TypeAlias = Literal[
    "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"
]

_BY_NAME: dict[str, MemoryFormat] = {
    name.removesuffix("_format"): name for name in get_args(MemoryFormat)
} | {name: name for name in get_args(MemoryFormat)}

_INNERMOST_FIRST: dict[MemoryFormat, Shape] = {
    "channels_last": (1, 3, 2, 0),
    "channels_last_3d": (1, 4, 3, 2, 0),
}


def parse(spec: object) -> MemoryFormat:
    """The format for a name or for one of torch's objects."""
    named = isinstance(spec, str) or type(spec).__name__ == "memory_format"
    if named and (fmt := _BY_NAME.get(str(spec).strip().lower().removeprefix("torch."))):
        return fmt
    known = ", ".join(get_args(MemoryFormat))
    raise InvalidArgument(f"unknown memory format {quote(spec)}. Known: {known}")


def formatted(dtype: DType, shape: Shape, fmt: MemoryFormat | None, offset: int = 0) -> Layout:
    """A packed layout in the given format, row-major by default."""
    if fmt is None or fmt == "contiguous_format":
        return contiguous(dtype, shape, offset)
    if fmt == "preserve_format":
        raise InvalidArgument("preserve_format needs a tensor to take the format from")
    order = _INNERMOST_FIRST[fmt]
    if len(shape) != len(order):
        raise InvalidArgument(f"{fmt} needs {len(order)} dimensions, not {len(shape)}")
    count(shape)
    strides = [0] * len(shape)
    step = 1
    for dim in order:
        strides[dim] = step
        step *= shape[dim]  # unlike in every other packing, PyTorch lets a zero through here
    return strided(dtype, shape, tuple(strides), offset)


def permuted(dtype: DType, shape: Shape, order: Shape) -> Layout:
    """A packed layout whose dimensions lie in `order`, outermost first."""
    count(shape)
    if sorted(order) != list(range(len(shape))):
        raise InvalidArgument(
            f"the physical layout must list each of the {len(shape)} dimensions once, from 0 up"
        )
    return strided(dtype, shape, packed_strides(shape, reversed(order)))


def is_contiguous(layout: Layout, fmt: MemoryFormat = "contiguous_format") -> bool:
    if order := _INNERMOST_FIRST.get(fmt):
        return layout.ndim == len(order) and _is_packed(layout, order)
    return not layout.numel or _is_packed(layout, range(len(layout.shape) - 1, -1, -1))


def is_dense(layout: Layout) -> bool:
    """Whether the elements cover a range of the storage with no gap and no repeat."""
    by_stride = sorted(range(layout.ndim), key=layout.strides.__getitem__)
    return not layout.numel or _is_packed(layout, by_stride)


def suggested(layout: Layout) -> MemoryFormat:
    """The format that the strides resemble, gaps or not."""
    for fmt, order in _INNERMOST_FIRST.items():
        if layout.ndim == len(order) and _resembles_channels_last(layout, order):
            return fmt
    return "contiguous_format"


def like(layout: Layout, dtype: DType, fmt: MemoryFormat | None, supports_strides: bool) -> Layout:
    """The layout that `empty_like`, `clone` and `to` allocate. They preserve by default."""
    shape = layout.shape
    if not supports_strides:
        if fmt in _INNERMOST_FIRST:
            raise InvalidArgument(f"this device keeps only row-major tensors, not {fmt}")
        return contiguous(dtype, shape)
    if fmt is not None and fmt != "preserve_format":
        return formatted(dtype, shape, fmt)
    if is_dense(layout):
        return strided(dtype, shape, layout.strides)
    return strided(dtype, shape, packed_strides(shape, _preserved_order(layout)))


def _is_packed(layout: Layout, innermost_first: Iterable[int]) -> bool:
    shape, strides = layout.shape, layout.strides
    step = 1
    for dim in innermost_first:
        if shape[dim] != 1 and strides[dim] != step:
            return False
        step *= shape[dim]
    return True


def _resembles_channels_last(layout: Layout, innermost_first: Shape) -> bool:
    shape, strides = layout.shape, layout.strides
    # When one channel spans a whole image the two orders look alike, and row-major wins.
    if not layout.numel or strides[1] in (0, strides[2] * shape[2]):
        return False
    spanned = 0
    for dim in innermost_first:
        if strides[dim] < spanned:
            return False
        spanned = strides[dim] * shape[dim]
    return True


def _preserved_order(layout: Layout) -> list[int]:
    """The dimensions, innermost first.

    A zero stride compares with nothing, so the outcome depends on the way of sorting: it has to be
    an insertion sort from row-major order to agree with PyTorch.
    """
    shape, strides = layout.shape, layout.strides
    order = list(reversed(range(layout.ndim)))
    for start in range(1, len(order)):
        place, dim = start, order[start]
        for inner in reversed(range(start)):
            other = order[inner]
            if not strides[dim] or not strides[other]:
                continue
            if strides[other] < strides[dim]:
                break
            if (strides[other], shape[other]) > (strides[dim], shape[dim]):
                order[inner], order[place] = dim, other
                place = inner
    return order
