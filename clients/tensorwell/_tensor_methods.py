"""A tensor's operations, written once for blocking, awaited and batched tensors."""

from types import EllipsisType
from typing import Any, Generic, SupportsIndex, TypeVar, Unpack

import numpy as np

from tensorwell._tensor_info import TensorInfo
from tensorwell._types import (
    DataLike,
    DeviceLike,
    DTypeLike,
    EmptyOptions,
    FormatLike,
    From,
    Number,
    Placement,
    Sizes,
    StridedOptions,
    spread,
)
from tensorwell_core import devices, dtypes
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.operations import copies, factories, in_place, queries, views
from tensorwell_core.operations.base import TensorOperation
from tensorwell_core.operations.views import ViewOperation
from tensorwell_core.rules import literals

V = TypeVar("V")
"""What a view is: it needs no I/O."""
R = TypeVar("R")
"""What a call that may need I/O gives: a tensor, or the promise of one."""


class TensorMethods(Generic[V, R]):
    __slots__ = ()

    def _view(self, operation: type[ViewOperation], /, **arguments: Any) -> V:
        raise NotImplementedError

    def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> R:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        """By identity. That would make `x[0] == 1` false whatever it holds, so numbers raise."""
        if isinstance(other, int | float | complex):
            raise TypeError("a tensor has no arithmetic: compare its item() or its numpy()")
        return True if other is self else NotImplemented

    def __hash__(self) -> int:
        return object.__hash__(self)

    # Views.

    def view(
        self, *shape: Sizes | DTypeLike, size: Sizes | None = None, dtype: DTypeLike = None
    ) -> V:
        """The same elements in another shape, or the same bytes as another dtype."""
        if len(shape) == 1 and _is_dtype(shape[0]):
            return self._view(views.View, dtype=shape[0])
        if dtype is not None and not shape:
            return self._view(views.View, dtype=dtype)
        return self._view(views.View, shape=spread(shape, size), dtype=dtype)

    def view_as(self, other: DataLike) -> V:
        return self.view(shape_of(other))

    def unflatten(self, dim: int, sizes: Sizes) -> V:
        return self._view(views.Unflatten, dim=dim, sizes=sizes)

    def squeeze(self, *dims: Sizes | None, dim: Sizes | None = None) -> V:
        return self._view(views.Squeeze, dim=spread(dims) if dims not in ((), (None,)) else dim)

    def unsqueeze(self, dim: int) -> V:
        return self._view(views.Unsqueeze, dim=dim)

    def permute(self, *order: Sizes, dims: Sizes | None = None) -> V:
        return self._view(views.Permute, dims=spread(order, dims))

    def transpose(self, dim0: int, dim1: int) -> V:
        return self._view(views.Transpose, dim0=dim0, dim1=dim1)

    def t(self) -> V:
        return self._view(views.T)

    def movedim(self, source: Sizes, destination: Sizes) -> V:
        return self._view(views.Movedim, source=source, destination=destination)

    def expand(self, *sizes: Sizes, size: Sizes | None = None) -> V:
        return self._view(views.Expand, shape=spread(sizes, size))

    def expand_as(self, other: DataLike) -> V:
        return self.expand(shape_of(other))

    def narrow(self, dim: int, start: SupportsIndex, length: int) -> V:
        return self._view(views.Narrow, dim=dim, start=start, length=length)

    def select(self, dim: int, index: SupportsIndex) -> V:
        return self._view(views.Select, dim=dim, index=index)

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> V:
        return self._view(views.Diagonal, offset=offset, dim1=dim1, dim2=dim2)

    def unfold(self, dimension: int, size: int, step: int) -> V:
        return self._view(views.Unfold, dimension=dimension, size=size, step=step)

    def as_strided(self, size: Sizes, stride: Sizes, storage_offset: int | None = None) -> V:
        return self._view(views.AsStrided, shape=size, strides=stride, offset=storage_offset)

    def __getitem__(self, index: Any) -> V:
        return self._view(views.Index, index=as_index(index))

    # Views where one exists, and otherwise copies.

    def reshape(self, *sizes: Sizes, shape: Sizes | None = None) -> R:
        return self._apply(copies.Reshape, shape=spread(sizes, shape))

    def reshape_as(self, other: DataLike) -> R:
        return self.reshape(shape_of(other))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> R:
        return self._apply(copies.Flatten, start_dim=start_dim, end_dim=end_dim)

    def contiguous(self, memory_format: FormatLike = None) -> R:
        return self._apply(copies.Contiguous, memory_format=memory_format)

    def to(
        self,
        *targets: DTypeLike | DeviceLike,
        dtype: DTypeLike = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: FormatLike = None,
        **placement: Unpack[Placement],
    ) -> R:
        """This tensor in another dtype or on another device, or in those of another tensor.

        `non_blocking` changes nothing, as on PyTorch's CPU.
        """
        flags = [target for target in targets if isinstance(target, bool)]
        copy = copy or any(flags[1:])  # non_blocking, and then copy
        for target in targets[: len(targets) - len(flags)]:
            if isinstance(target, TensorInfo):
                dtype, placement["device"] = target._handle.layout.dtype, target.device
            elif hasattr(target, "shape") and not _is_dtype(target):
                dtype = target.dtype
            elif str(target).lower().partition(":")[0] in (*devices.DEVICES, "cpu", "cuda"):
                placement["device"] = target
            else:
                dtype = target
        return self._apply(
            copies.To, dtype=dtype, copy=copy, memory_format=memory_format, **placement
        )

    # New tensors.

    def clone(self, *, memory_format: FormatLike = None, **placement: Unpack[Placement]) -> R:
        return self._apply(copies.Clone, memory_format=memory_format, **placement)

    def new_empty(
        self, *sizes: Sizes, size: Sizes | None = None, **options: Unpack[EmptyOptions]
    ) -> R:
        return self._apply(factories.NewEmpty, shape=spread(sizes, size), **options)

    def new_empty_strided(self, size: Sizes, stride: Sizes, **options: Unpack[StridedOptions]) -> R:
        return self._apply(factories.NewEmptyStrided, shape=size, strides=stride, **options)

    # In place.

    def resize_(
        self,
        *sizes: Sizes,
        size: Sizes | None = None,
        memory_format: FormatLike = None,
        deterministic: bool | None = None,
    ) -> R:
        """Read the storage in a new shape. If it grows, the new part is as `empty` leaves it."""
        shape = spread(sizes, size)
        return self._apply(
            in_place.Resize, shape=shape, memory_format=memory_format, deterministic=deterministic
        )

    def resize_as_(
        self,
        the_template: DataLike,
        *,
        memory_format: FormatLike = None,
        deterministic: bool | None = None,
    ) -> R:
        return self._apply(
            in_place.ResizeAs,
            template=the_template,
            memory_format=memory_format,
            deterministic=deterministic,
        )

    def append_(self, rows: DataLike) -> R:
        """Add one row, or several, after whatever any process has appended so far."""
        return self._apply(in_place.Append, source=_elements(self, rows))

    def reserve_(self, nbytes: int | str, *, deterministic: bool | None = None) -> R:
        """Allocate now, so that growing up to `nbytes` allocates nothing."""
        return self._apply(in_place.Reserve, nbytes=nbytes, deterministic=deterministic)

    def touch_(self) -> R:
        """Announce writes made through `numpy(writable=True)`: raise the version, wake waiters."""
        return self._apply(in_place.Touch)

    def fill_(self, value: Number | DataLike) -> R:
        value = _elements(self, value)
        if _is_number(value):
            return self._apply(in_place.Fill, value=value)
        if shape_of(value) != ():
            raise InvalidArgument("fill_ takes a number, or a tensor with no dimensions")
        return self._apply(in_place.Copy, source=value)

    def zero_(self) -> R:
        return self._apply(in_place.Zero)

    def copy_(self, src: DataLike, non_blocking: bool = False) -> R:
        return self._apply(in_place.Copy, source=_elements(self, src))

    def assign_(self, index: Any, value: Number | DataLike) -> R:
        """`self[index] = value`, in a form that can be awaited."""
        value = _elements(self, value)
        if _is_number(value):
            return self._apply(in_place.Fill, index=as_index(index), value=value)
        return self._apply(in_place.Copy, index=as_index(index), source=value)

    def uniform_(
        self, from_: float = 0.0, to: float = 1.0, *, seed: int | None = None, **low: Unpack[From]
    ) -> R:
        from_ = low.pop("from", from_)
        return self._apply(in_place.Uniform, low=from_, high=to, seed=seed, **low)

    def normal_(self, mean: float = 0.0, std: float = 1.0, *, seed: int | None = None) -> R:
        return self._apply(in_place.Normal, mean=mean, std=std, seed=seed)

    def random_(
        self,
        *bounds: int | None,
        to: int | EllipsisType | None = ...,
        seed: int | None = None,
        **first: Unpack[From],
    ) -> R:
        """Integers below `to`, or in [from, to); by default, all that the dtype holds exactly."""
        given = bounds if to is ... else (*bounds, to)
        if "from" in first:
            given = (first.pop("from"), *(given or [None]))
        if len(given) > 2:
            raise InvalidArgument("random_ takes at most two bounds")
        low, high = (None, None, *given)[-2:]
        return self._apply(in_place.Random, low=low, high=high, seed=seed, **first)

    def bernoulli_(self, p: float = 0.5, *, seed: int | None = None) -> R:
        return self._apply(in_place.Bernoulli, p=p, seed=seed)

    def refresh(self) -> R:
        """Catch up with other processes. If the name has moved on, the storage stays the same."""
        return self._apply(queries.Refresh)

    def flush(self) -> R:
        """Make in-place writes to a disk tensor durable."""
        return self._apply(queries.Flush)


def as_index(index: Any) -> tuple[Any, ...]:
    """A tuple, so that `x[None]` is not taken for no index, nor `x["0"]` for one in a URL."""
    return index if isinstance(index, tuple) else (index,)


def shape_of(other: DataLike) -> tuple[int, ...]:
    if not hasattr(other, "shape"):
        raise InvalidArgument(f"expected a tensor or an array, not {type(other).__name__}")
    return tuple(other.shape)


def _elements(tensor: object, value: Any) -> Any:
    """A date, a string or a structure as an array, where the tensor's dtype is opaque."""
    handle = getattr(tensor, "_handle", None)  # a batch's step has none
    if handle is None or handle.layout.dtype.kind != "opaque":
        return value
    is_array = hasattr(value, "shape") and not isinstance(value, np.generic)
    if is_array or isinstance(value, int | float):
        return value
    return literals.opaque_array(value, handle.layout.dtype)


def _is_number(value: object) -> bool:
    if isinstance(value, (np.void, np.datetime64, np.timedelta64)):
        return False
    return value is None or isinstance(value, (int, float, complex, np.generic, str))


def _is_dtype(value: object) -> bool:
    is_ours = isinstance(value, str | type | np.dtype | dtypes.DType)
    return is_ours or (type(value).__module__, type(value).__name__) == ("torch", "dtype")
