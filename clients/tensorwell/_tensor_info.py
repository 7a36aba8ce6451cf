"""What is known of a tensor without any I/O."""

from typing import Any, overload

import numpy as np

from tensorwell._types import FormatLike
from tensorwell_core import attributes
from tensorwell_core.errors import InvalidIndex
from tensorwell_core.handle import Handle, State
from tensorwell_core.operations.fields import integer
from tensorwell_core.rules import memory_formats, views
from tensorwell_core.rules.resizing import Dynamism


class TensorInfo:
    """A tensor's metadata as last seen. By itself, it keeps nothing alive."""

    __slots__ = ("_handle",)

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def name(self) -> str | None:
        """None for a temporary or a view."""
        return self._handle.name

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of its name's attributes. `Store.set_attrs` changes them."""
        return attributes.from_text(self._handle.attrs)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._handle.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._handle.layout.dtype.numpy

    @property
    def device(self) -> str:
        return self._handle.storage.device.name

    @property
    def ndim(self) -> int:
        return self._handle.layout.ndim

    @property
    def nbytes(self) -> int:
        return self._handle.layout.nbytes

    @property
    def capacity(self) -> int:
        """The bytes of its storage."""
        return self._handle.storage.capacity

    @property
    def state(self) -> State:
        return self._handle.state

    @property
    def dynamism(self) -> Dynamism:
        return self._handle.storage.dynamism

    @property
    def version(self) -> int:
        return self._handle.version

    @property
    def seed(self) -> int | None:
        """The seed of its storage's last random fill."""
        return self._handle.storage.seed

    @property
    def expires(self) -> float | None:
        """When its name ends, in seconds since the epoch."""
        return self._handle.expires

    @property
    def file(self) -> str | None:
        """On the disk device, the name of its safetensors file in the disk directory."""
        return self._handle.storage.file

    @overload
    def size(self, dim: None = None) -> tuple[int, ...]: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> tuple[int, ...] | int:
        return _pick(self._handle.layout.shape, dim)

    @overload
    def stride(self, dim: None = None) -> tuple[int, ...]: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> tuple[int, ...] | int:
        return _pick(self._handle.layout.strides, dim)

    def storage_offset(self) -> int:
        return self._handle.layout.offset

    def numel(self) -> int:
        return self._handle.layout.numel

    def dim(self) -> int:
        return self.ndim

    def element_size(self) -> int:
        return self._handle.layout.dtype.itemsize

    def is_contiguous(self, memory_format: FormatLike = "contiguous_format") -> bool:
        return memory_formats.is_contiguous(
            self._handle.layout, memory_formats.parse(memory_format)
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no dimensions has no len()")
        return self.shape[0]

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        device = "" if self.device == "shm" else f", device={self.device!r}"
        if self._handle.role == "group":  # whose shape and dtype are only those of its bytes
            described = f"version={self.version}, nbytes={self.nbytes}"
            return f"{type(self).__name__}({name}a group, {described}{device})"
        dtype = self._handle.layout.dtype
        return f"{type(self).__name__}({name}shape={self.shape}, dtype={dtype}{device})"


def _pick(values: tuple[int, ...], dim: int | None) -> tuple[int, ...] | int:
    if dim is None:
        return values
    if not values:
        raise InvalidIndex("a tensor with no dimensions has no size or stride to give")
    return values[views.wrap_dim(integer(dim), len(values))]
