"""What a write needs of its target: distinct elements, and a source that broadcasts to it."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.layout import Layout, Shape, count, strided

# Self-overlap is a subset-sum problem in general, so both ways of deciding it have a budget.
_MAX_LISTED_ELEMENTS = 1 << 20
_MAX_SOLVER_STEPS = 100_000


def overlaps_itself(layout: Layout) -> bool:
    """Whether two indices share an element. A huge layout that defeats the solver is refused."""
    if not layout.numel:
        return False
    shape, strides = _interleaved(layout)
    if not shape:
        return False
    numel = math.prod(shape)
    if 0 in strides or numel > _reach(shape, strides) // math.gcd(*strides) + 1:
        return True
    if numel <= _MAX_LISTED_ELEMENTS:
        return _lists_a_repeat(shape, strides)
    try:
        return any(_meets_first_row(shape[dim:], strides[dim:]) for dim in range(len(shape) - 1))
    except (np.exceptions.TooHardError, OverflowError) as error:
        raise InvalidArgument(
            f"shape {layout.shape} with strides {layout.strides} is too intricate to check for "
            "overlap; write to it in smaller parts"
        ) from error


def without_repeats(layout: Layout) -> Layout:
    """The layout with each expanded dimension back at size 1."""
    if 0 not in layout.strides or not layout.numel:
        return layout
    dims = zip(layout.shape, layout.strides, strict=True)
    shape = tuple(size if stride else 1 for size, stride in dims)
    return strided(layout.dtype, shape, layout.strides, layout.offset)


def check_broadcast(source_shape: Shape, target_shape: Shape) -> None:
    """The rule of `copy_`: the source broadcasts to the target, never the reverse."""
    if source_shape == target_shape:
        return
    count(source_shape)
    sizes = zip(reversed(source_shape), reversed(target_shape), strict=False)
    if len(source_shape) > len(target_shape) or any(have not in (1, need) for have, need in sizes):
        raise InvalidArgument(f"shape {source_shape} does not broadcast to shape {target_shape}")


def assigned_shape(source_shape: Shape, target_shape: Shape) -> Shape:
    """The shape in which `x[i] = source` reads its source, which may have spare leading 1s."""
    spare = len(source_shape) - len(target_shape)
    if spare > 0 and source_shape[:spare] == (1,) * spare:
        source_shape = source_shape[spare:]
    check_broadcast(source_shape, target_shape)
    return source_shape


def _interleaved(layout: Layout) -> tuple[Shape, Shape]:
    """The sizes and strides that could collide, outermost first.

    An outer dimension that steps over everything inside it cannot, and usually all of them do.
    """
    dims = sorted(zip(layout.strides, layout.shape, strict=True))
    tangled = reach = 0
    for seen, (stride, size) in enumerate(dims, 1):
        if size > 1 and stride <= reach:
            tangled = seen
        reach += (size - 1) * stride
    if not tangled:
        return (), ()
    strides, shape = zip(*(dim for dim in reversed(dims[:tangled]) if dim[1] > 1), strict=True)
    return shape, strides


def _reach(shape: Shape, strides: Shape) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _lists_a_repeat(shape: Shape, strides: Shape) -> bool:
    offsets: Array = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    offsets.sort()
    return bool((offsets[1:] == offsets[:-1]).any())


def _meets_first_row(shape: Shape, strides: Shape) -> bool:
    """Whether a later row shares an element with row 0. If any two rows do, then one does."""
    # The solver only compares addresses. These arrays have no memory behind them, so they get no
    # names by which a debugger or a traceback might print them.
    origin = np.empty(1, np.uint8)
    budget: Any = _MAX_SOLVER_STEPS  # the stubs of some NumPy versions allow only -1 and 0
    return np.shares_memory(
        as_strided(origin, shape, strides)[:1],
        as_strided(origin, shape, strides)[1:],
        max_work=budget,
    )
