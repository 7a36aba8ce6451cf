"""The layout that a tensor takes when it is resized, appended to or passed as `out=`."""

from typing import Literal, TypeAlias

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.layout import Layout, Shape, contiguous, count, packed_strides, strided
from tensorwell_core.limits import MAX_ELEMENTS, MAX_INT64
from tensorwell_core.rules.memory_formats import MemoryFormat, formatted, is_contiguous

Dynamism: TypeAlias = Literal["unbounded", "bounded", "static"]


def resized(
    layout: Layout, shape: Shape, fmt: MemoryFormat | None, dynamism: Dynamism, bound_bytes: int
) -> Layout:
    """The layout after `resize_`. A bounded tensor may hold up to `bound_bytes`."""
    if fmt is None and shape == layout.shape:
        return layout
    if dynamism != "unbounded":
        _check_dynamism(layout, shape, dynamism, bound_bytes)
        if fmt is None:
            strides = packed_strides(shape, _dim_order(layout))
            return strided(layout.dtype, shape, strides, layout.offset)
    return formatted(layout.dtype, shape, fmt, layout.offset)


def appended(layout: Layout, rows_shape: Shape) -> tuple[Layout, Layout]:
    """The layout after one row or several join dimension 0, and the layout of those rows."""
    dtype, shape, strides, offset, numel, _ = layout
    if not shape:
        raise InvalidArgument("append_ needs a tensor with at least one dimension")
    row = shape[1:]
    packed = contiguous(dtype, (1, *row)).strides
    if strides != packed and not is_contiguous(layout):
        raise InvalidArgument(
            f"append_ needs a contiguous tensor, not shape {shape}, strides {strides}"
        )
    _, _, rows_strides, _, added, _ = contiguous(dtype, rows_shape)
    if row != rows_shape and row != rows_shape[1:]:
        raise InvalidArgument(
            f"append_ takes a row of shape {row} or a stack of such rows, not shape {rows_shape}"
        )
    shape = (shape[0] + (1 if rows_shape == row else rows_shape[0]), *row)
    start = offset + numel
    end = (start + added) * dtype.itemsize
    if not (added and numel + added <= MAX_ELEMENTS and end <= MAX_INT64):
        return contiguous(dtype, shape, offset), contiguous(dtype, rows_shape, start)
    # Each append gives new layouts, which no cache has, and these are valid as they stand.
    grown = Layout(dtype, shape, packed, offset, numel + added, end)
    return grown, Layout(dtype, rows_shape, rows_strides, start, added, end)


def for_out(out: Layout, wanted: Layout, dynamism: Dynamism, bound_bytes: int) -> Layout:
    """The layout of `out` once it holds a result: as it is, or resized if it had no elements."""
    if out.dtype.name != wanted.dtype.name:
        raise InvalidArgument(f"out has dtype {out.dtype}, but the result has {wanted.dtype}")
    if out.shape == wanted.shape:
        return out
    if out.numel:
        raise InvalidArgument(
            f"out has shape {out.shape}, but the result has {wanted.shape}; "
            "call resize_(0) on it first to have it resized"
        )
    if dynamism == "unbounded":
        return strided(out.dtype, wanted.shape, wanted.strides, out.offset)
    return resized(out, wanted.shape, None, dynamism, bound_bytes)


def _check_dynamism(layout: Layout, shape: Shape, dynamism: Dynamism, bound_bytes: int) -> None:
    nbytes = count(shape) * layout.dtype.itemsize
    if dynamism == "static":
        if shape != layout.shape:
            raise InvalidArgument(f"a static tensor keeps shape {layout.shape}, not {shape}")
    elif len(shape) != layout.ndim:
        raise InvalidArgument(
            f"a bounded tensor keeps its rank of {layout.ndim}, and shape {shape} has {len(shape)}"
        )
    elif nbytes > bound_bytes:
        raise InvalidArgument(
            f"this bounded tensor holds up to {bound_bytes} bytes, and shape {shape} needs {nbytes}"
        )


def _dim_order(layout: Layout) -> list[int]:
    """The dimensions, innermost first, and row-major wherever the strides do not tell."""
    row_major = list(reversed(range(layout.ndim)))
    if 0 in layout.strides:
        return row_major
    # Of two packed dimensions with one stride, the inner one has a size of 0 or 1.
    return sorted(row_major, key=lambda dim: (layout.strides[dim], layout.shape[dim] > 1))
