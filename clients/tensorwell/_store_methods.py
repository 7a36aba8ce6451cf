"""A store's calls that give a tensor, written once for blocking, awaited and batched stores."""

from typing import Any, Generic, TypeVar, Unpack

from tensorwell._types import (
    Attrs,
    DataLike,
    DeviceLike,
    DTypeLike,
    EmptyOptions,
    Number,
    Options,
    Placement,
    RandomOptions,
    ShapedOptions,
    Sizes,
    StridedOptions,
    spread,
)
from tensorwell_core.operations import copies, entries, factories
from tensorwell_core.operations.base import TensorOperation

R = TypeVar("R")
"""A tensor, or the promise of one."""


class StoreMethods(Generic[R]):
    def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> R:
        raise NotImplementedError

    # Names.

    def put(
        self,
        name: str,
        data: DataLike,
        *,
        ttl: float | None = None,
        if_version: int | None = None,
        device: DeviceLike = None,
        attrs: Attrs | None = None,
    ) -> R:
        """Store a row-major copy, replacing atomically. `if_version=0` means "must not exist"."""
        return self._apply(
            copies.Put,
            name=name,
            data=data,
            ttl=ttl,
            if_version=if_version,
            device=device,
            attrs=attrs,
        )

    def link(
        self, name: str, tensor: Any, *, ttl: float | None = None, attrs: Attrs | None = None
    ) -> R:
        """Give one of this store's tensors a name, without a copy."""
        return self._apply(entries.Link, name=name, tensor=tensor, ttl=ttl, attrs=attrs)

    def get(self, name: str) -> R:
        return self._apply(entries.Get, name=name)

    def __getitem__(self, name: str) -> R:
        return self.get(name)

    # Factories.

    def empty(self, *sizes: Sizes, size: Sizes | None = None, **options: Unpack[EmptyOptions]) -> R:
        """A tensor that holds NaN, or the largest integer, until it is written."""
        return self._apply(factories.Empty, shape=spread(sizes, size), **options)

    def empty_strided(self, size: Sizes, stride: Sizes, **options: Unpack[StridedOptions]) -> R:
        return self._apply(factories.EmptyStrided, shape=size, strides=stride, **options)

    def empty_permuted(
        self, size: Sizes, physical_layout: Sizes, **options: Unpack[StridedOptions]
    ) -> R:
        return self._apply(
            factories.EmptyPermuted, shape=size, physical_layout=physical_layout, **options
        )

    def zeros(
        self, *sizes: Sizes, size: Sizes | None = None, **options: Unpack[ShapedOptions]
    ) -> R:
        return self._apply(factories.Zeros, shape=spread(sizes, size), **options)

    def ones(self, *sizes: Sizes, size: Sizes | None = None, **options: Unpack[ShapedOptions]) -> R:
        return self._apply(factories.Ones, shape=spread(sizes, size), **options)

    def full(self, size: Sizes, fill_value: Number, **options: Unpack[ShapedOptions]) -> R:
        return self._apply(factories.Full, shape=size, fill_value=fill_value, **options)

    def empty_like(self, input: DataLike, **options: Unpack[EmptyOptions]) -> R:
        return self._apply(factories.EmptyLike, tensor=input, **options)

    def zeros_like(self, input: DataLike, **options: Unpack[ShapedOptions]) -> R:
        return self._apply(factories.ZerosLike, tensor=input, **options)

    def ones_like(self, input: DataLike, **options: Unpack[ShapedOptions]) -> R:
        return self._apply(factories.OnesLike, tensor=input, **options)

    def full_like(self, input: DataLike, fill_value: Number, **options: Unpack[ShapedOptions]) -> R:
        return self._apply(factories.FullLike, tensor=input, fill_value=fill_value, **options)

    def tensor(self, data: DataLike, dtype: DTypeLike = None, **placement: Unpack[Placement]) -> R:
        return self._apply(copies.FromData, data=data, dtype=dtype, **placement)

    def arange(
        self,
        start: Number | None = None,
        end: Number | None = None,
        step: Number = 1,
        **options: Unpack[Options],
    ) -> R:
        """`arange(end)`, `arange(start, end)` or `arange(start, end, step)`."""
        if end is None:
            start, end = None, start
        return self._apply(factories.Arange, start=start, end=end, step=step, **options)

    def linspace(self, start: Number, end: Number, steps: int, **options: Unpack[Options]) -> R:
        return self._apply(factories.Linspace, start=start, end=end, steps=steps, **options)

    def eye(self, n: int, m: int | None = None, **options: Unpack[Options]) -> R:
        return self._apply(factories.Eye, n=n, m=m, **options)

    def rand(self, *sizes: Sizes, size: Sizes | None = None, **options: Unpack[RandomOptions]) -> R:
        return self._apply(factories.Rand, shape=spread(sizes, size), **options)

    def randn(
        self, *sizes: Sizes, size: Sizes | None = None, **options: Unpack[RandomOptions]
    ) -> R:
        return self._apply(factories.Randn, shape=spread(sizes, size), **options)

    def randint(
        self,
        low: int | None = None,
        high: Sizes | None = None,
        size: Sizes | None = None,
        **options: Unpack[RandomOptions],
    ) -> R:
        """`randint(high, size)` or `randint(low, high, size)`."""
        if size is None and hasattr(high, "__len__"):
            high, size = None, high
        if high is None:
            low, high = None, low
        return self._apply(factories.Randint, low=low, high=high, shape=size, **options)

    def randperm(self, n: int, *, seed: int | None = None, **options: Unpack[Options]) -> R:
        return self._apply(factories.Randperm, n=n, seed=seed, **options)
