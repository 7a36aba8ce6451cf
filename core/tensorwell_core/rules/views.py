"""Views: other ways to read the same storage, with PyTorch's shapes, strides and offsets."""

import math

from tensorwell_core.dtypes import DType
from tensorwell_core.errors import InvalidArgument, InvalidIndex, quote
from tensorwell_core.layout import Layout, Shape, contiguous, count, strided


def wrap_dim(dim: int, ndim: int) -> int:
    """`dim` counted from the front. A scalar answers to 0 and -1, as if it had one dimension."""
    rank = ndim or 1
    if not -rank <= dim < rank:
        raise InvalidIndex(f"dimension {quote(dim)} is out of range [{-rank}, {rank - 1}]")
    return dim % rank


def wrap_index(index: int, dim: int, size: int) -> int:
    """`index` counted from the front of dimension `dim`, which has `size` entries."""
    if not -size <= index < size:
        raise InvalidIndex(f"index {quote(index)} is out of range for dim {dim} of size {size}")
    return index % size


def infer_shape(numel: int, shape: Shape) -> Shape:
    """`shape` with its -1, if it has one, replaced so that it holds `numel` elements."""
    if -1 not in shape:
        if count(shape) != numel:
            raise InvalidArgument(f"shape {shape} is invalid for {numel} elements")
        return shape
    unknown = shape.index(-1)
    before, after = shape[:unknown], shape[unknown + 1 :]
    if -1 in after:
        raise InvalidArgument("only one size in a shape can be -1")
    count((*before, 0, *after))
    known = math.prod(before + after)
    if not known and not numel:
        raise InvalidArgument(f"the -1 in shape {shape} is ambiguous: any size gives 0 elements")
    if not known or numel % known:
        raise InvalidArgument(f"shape {shape} is invalid for {numel} elements")
    return (*before, numel // known, *after)


def try_view(layout: Layout, shape: Shape) -> Layout | None:
    """The same elements in a new shape, or None if only a copy can have that shape."""
    shape = infer_shape(layout.numel, shape)
    if not layout.numel and shape == layout.shape:
        return layout
    if not layout.numel or not layout.shape:
        return contiguous(layout.dtype, shape, layout.offset)
    strides = [0] * len(shape)
    dim = len(shape) - 1
    for length, step in _runs(layout):
        placed = 1
        while dim >= 0 and (placed < length or shape[dim] == 1):
            strides[dim] = placed * step
            placed *= shape[dim]
            dim -= 1
        if placed != length:
            return None
    return strided(layout.dtype, shape, tuple(strides), layout.offset)


def view(layout: Layout, shape: Shape) -> Layout:
    viewed = try_view(layout, shape)
    if viewed is None:
        raise InvalidArgument(
            f"shape {layout.shape} with strides {layout.strides} cannot be viewed as {shape}; "
            "use reshape, which copies when it must"
        )
    return viewed


def view_dtype(layout: Layout, dtype: DType) -> Layout:
    """The same bytes as another dtype. The last dimension absorbs a change of item size."""
    old, new = layout.dtype.itemsize, dtype.itemsize
    if old == new:
        return layout._replace(dtype=dtype)
    action = f"viewing {layout.dtype} as {dtype}"
    if layout.strides[-1:] != (1,):
        raise InvalidArgument(f"{action} needs a last stride of 1; strides are {layout.strides}")

    def rescaled(elements: int, what: str) -> int:
        if elements * old % new:
            raise InvalidArgument(
                f"{action} needs {what} to span a multiple of {new} bytes, not {elements * old}"
            )
        return elements * old // new

    shape = (*layout.shape[:-1], rescaled(layout.shape[-1], "the last dimension"))
    outer = [rescaled(stride, "each outer stride") for stride in layout.strides[:-1]]
    return strided(dtype, shape, (*outer, 1), rescaled(layout.offset, "the storage offset"))


def flattened_shape(layout: Layout, start_dim: int, end_dim: int) -> Shape | None:
    """The shape that `flatten` reshapes to, or None if it returns the tensor itself."""
    shape = layout.shape
    first, last = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape))
    if first > last:
        raise InvalidArgument(f"flatten's start_dim {start_dim} comes after its end_dim {end_dim}")
    if shape and first == last:
        return None
    return (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


def unflatten(layout: Layout, dim: int, sizes: Shape) -> Layout:
    shape = layout.shape
    dim = wrap_dim(dim, len(shape))
    if not shape or not sizes:
        raise InvalidArgument("unflatten needs a dimension to split and at least one size")
    return view(layout, _spliced(shape, dim, *infer_shape(shape[dim], sizes)))


def squeeze(layout: Layout, dims: Shape | None) -> Layout:
    """Drop the dimensions of size 1, among `dims` if they are given."""
    chosen = range(layout.ndim) if dims is None else _distinct(dims, layout.ndim)
    kept = [dim for dim, size in enumerate(layout.shape) if size != 1 or dim not in chosen]
    return _rearranged(layout, kept)


def unsqueeze(layout: Layout, dim: int) -> Layout:
    dtype, shape, strides, offset, _, _ = layout
    dim = wrap_dim(dim, len(shape) + 1)
    stride = shape[dim] * strides[dim] if dim < len(shape) else 1
    shape = (*shape[:dim], 1, *shape[dim:])
    return strided(dtype, shape, (*strides[:dim], stride, *strides[dim:]), offset)


def permute(layout: Layout, dims: Shape) -> Layout:
    if len(dims) != layout.ndim:
        raise InvalidArgument(f"permute needs all {layout.ndim} dimensions, not {len(dims)}")
    return _rearranged(layout, _distinct(dims, layout.ndim))


def transpose(layout: Layout, dim0: int, dim1: int) -> Layout:
    ndim = len(layout.shape)
    dim0, dim1 = wrap_dim(dim0, ndim), wrap_dim(dim1, ndim)
    if dim0 == dim1:
        return layout
    order = list(range(ndim))
    order[dim0], order[dim1] = dim1, dim0
    return _rearranged(layout, order)


def t(layout: Layout) -> Layout:
    if layout.ndim > 2:
        raise InvalidArgument(f"t needs at most 2 dimensions, not {layout.ndim}; use transpose")
    return transpose(layout, 0, -1)


def movedim(layout: Layout, source: Shape, destination: Shape) -> Layout:
    if len(source) != len(destination):
        raise InvalidArgument(
            f"movedim has {len(source)} source dimensions and {len(destination)} destinations"
        )
    ndim = layout.ndim
    places = [wrap_dim(dim, ndim) for dim in destination]  # range errors come before repeats
    moved = _distinct(source, ndim)
    arriving = dict(zip(_distinct(tuple(places), ndim), moved, strict=True))
    staying = (dim for dim in range(ndim) if dim not in moved)
    order = [arriving[place] if place in arriving else next(staying) for place in range(ndim)]
    return _rearranged(layout, order)


def expand(layout: Layout, shape: Shape) -> Layout:
    """Repeat dimensions of size 1 and add leading ones. A size of -1 keeps a dimension as it is."""
    added = len(shape) - layout.ndim
    if added < 0:
        raise InvalidArgument(f"expand needs at least {layout.ndim} sizes, not {len(shape)}")
    if -1 in shape[:added]:
        raise InvalidArgument("expand cannot take -1 for a new leading dimension")
    old_shape = (1,) * added + layout.shape
    shape = tuple(old if new == -1 else new for old, new in zip(old_shape, shape, strict=True))
    count(shape)
    strides = [0] * added + list(layout.strides)
    for dim in reversed(range(len(shape))):
        if shape[dim] != old_shape[dim]:
            if old_shape[dim] != 1:
                raise InvalidArgument(f"cannot expand {layout.shape} to {shape}: only 1s can grow")
            strides[dim] = 0
        elif dim < added and layout.shape:
            strides[dim] = shape[dim + 1] * strides[dim + 1]
    return strided(layout.dtype, shape, tuple(strides), layout.offset)


def narrow(layout: Layout, dim: int, start: int, length: int) -> Layout:
    dtype, shape, strides, offset, _, _ = layout
    if not shape:
        raise InvalidArgument("narrow needs a tensor with at least one dimension")
    if length < 0:
        raise InvalidArgument(f"narrow's length is negative: {quote(length)}")
    dim = wrap_dim(dim, len(shape))
    size = shape[dim]
    if not -size <= start <= size:
        raise InvalidIndex(f"narrow's start {quote(start)} is out of range [{-size}, {size}]")
    if start < 0:
        start += size
    if start + length > size:
        raise InvalidArgument(f"start {start} plus length {quote(length)} exceeds size {size}")
    return strided(dtype, _spliced(shape, dim, length), strides, offset + start * strides[dim])


def select(layout: Layout, dim: int, index: int) -> Layout:
    dtype, shape, strides, offset, numel, end = layout
    if not shape:
        raise InvalidIndex("a tensor with no dimensions cannot be indexed; use item()")
    dim = wrap_dim(dim, len(shape))
    size, stride = shape[dim], strides[dim]
    index = wrap_index(index, dim, size)
    shape, strides = shape[:dim] + shape[dim + 1 :], strides[:dim] + strides[dim + 1 :]
    offset += index * stride
    if not numel:
        return strided(dtype, shape, strides, offset)
    # Some of a valid layout's elements are valid too, so `x[i]` is spared the validator.
    end -= (size - 1 - index) * stride * dtype.itemsize
    return Layout(dtype, shape, strides, offset, numel // size, end)


def row(layout: Layout, index: int) -> Layout:
    """`select` in the first dimension, which a dataset does for each item."""
    dtype, shape, strides, offset, numel, end = layout
    if not (numel and shape and 0 <= index < shape[0]):
        return select(layout, 0, index)
    size, stride = shape[0], strides[0]
    end -= (size - 1 - index) * stride * dtype.itemsize
    offset += index * stride
    return Layout._make((dtype, shape[1:], strides[1:], offset, numel // size, end))


def diagonal(layout: Layout, offset: int, dim1: int, dim2: int) -> Layout:
    dtype, shape, strides, start, _, _ = layout
    rows, columns = _distinct((dim1, dim2), len(shape))
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(shape[rows] - row, shape[columns] - column), 0)
    if length:
        start += row * strides[rows] + column * strides[columns]
    others = [dim for dim in range(len(shape)) if dim not in (rows, columns)]
    shape = (*(shape[dim] for dim in others), length)
    strides = (*(strides[dim] for dim in others), strides[rows] + strides[columns])
    return strided(dtype, shape, strides, start)


def unfold(layout: Layout, dimension: int, size: int, step: int) -> Layout:
    """Windows of `size` entries, `step` apart, along a new last dimension."""
    dtype, shape, strides, offset, _, _ = layout
    dim = wrap_dim(dimension, len(shape))
    length = shape[dim] if shape else 1
    if not 0 <= size <= length:
        raise InvalidArgument(f"unfold's size lies in [0, {length}], and {quote(size)} does not")
    if step <= 0:
        raise InvalidArgument(f"unfold's step must be positive, not {quote(step)}")
    if not shape:
        return strided(dtype, (size,), (1,), offset)
    shape = (*_spliced(shape, dim, (length - size) // step + 1), size)
    strides = (*_spliced(strides, dim, strides[dim] * step), strides[dim])
    return strided(dtype, shape, strides, offset)


def as_strided(
    layout: Layout, shape: Shape, strides: Shape, offset: int | None, capacity_bytes: int
) -> Layout:
    """Any layout that fits the storage. `offset` counts from the storage's start."""
    result = strided(layout.dtype, shape, strides, layout.offset if offset is None else offset)
    if result.end > capacity_bytes:
        raise InvalidArgument(
            f"shape {shape}, strides {strides} and offset {result.offset} are out of bounds: "
            f"they need {result.end} bytes, and the storage has {capacity_bytes}"
        )
    return result


def _runs(layout: Layout) -> list[tuple[int, int]]:
    """The length and step of each group of dimensions that reads as one, innermost first."""
    runs = []
    length, step = 1, layout.strides[-1]
    for size, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        if size != 1 and stride != length * step:
            runs.append((length, step))
            length, step = 1, stride
        length *= size
    runs.append((length, step))
    return runs


def _distinct(dims: Shape, ndim: int) -> list[int]:
    wrapped: list[int] = []
    for given in dims:
        dim = wrap_dim(given, ndim)
        if dim in wrapped:
            raise InvalidArgument(f"dimension {dim} is named more than once")
        wrapped.append(dim)
    return wrapped


def _rearranged(layout: Layout, dims: list[int]) -> Layout:
    """The same elements through the dimensions `dims`, which leave out only sizes of 1."""
    dtype, shape, strides, offset, numel, end = layout
    shape, strides = tuple([shape[dim] for dim in dims]), tuple([strides[dim] for dim in dims])
    return Layout(dtype, shape, strides, offset, numel, end)


def _spliced(values: Shape, dim: int, *replacement: int) -> Shape:
    return values[:dim] + replacement + values[dim + 1 :]
