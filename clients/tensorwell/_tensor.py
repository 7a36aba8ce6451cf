"""The blocking tensor."""

from collections.abc import Iterator
from copy import copy as shallow_copy
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorwell import _dlpack, _interop, _operands
from tensorwell._operands import Reference
from tensorwell._session import Session
from tensorwell._tensor_info import TensorInfo
from tensorwell._tensor_methods import TensorMethods
from tensorwell._transit import Parcel
from tensorwell._types import DataLike, Number
from tensorwell_core.backend import Access, Backend
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.kernels.summary import Stats
from tensorwell_core.layout import contiguous
from tensorwell_core.limits import MAX_LIST_ITEMS, KiB
from tensorwell_core.operations import queries
from tensorwell_core.operations.base import TensorOperation
from tensorwell_core.operations.views import ViewOperation
from tensorwell_core.rules import literals
from tensorwell_core.rules.views import row

if TYPE_CHECKING:
    import torch

_COPIED_BYTES = 256 * KiB


class Tensor(TensorInfo, Reference, TensorMethods["Tensor", "Tensor"]):
    """A handle: it keeps its storage alive, and reads it with the layout that it last saw."""

    __slots__ = ("__weakref__", "_session")

    def __init__(self, session: Session, handle: Handle) -> None:
        handle.check_dtype()
        self._session = session
        self._handle = handle

    def numpy(self, *, writable: bool = False, copy: bool = False) -> Array:
        """Read-only: live where the store is mapped, and a snapshot over HTTP.

        `writable=True` is the shared memory itself, and `copy=True` a private copy of one version.
        """
        return self._array("write" if writable else "read", copy=copy)

    def torch(self, *, writable: bool = False, copy: bool = False) -> "torch.Tensor":
        """Like `numpy`, but copy-on-write: without `writable=True`, writes are never stored."""
        array = self._array("write" if writable else "copy_on_write", copy=copy)
        tensor = _interop.to_torch(array, self._handle.layout)
        if writable:
            from tensorwell import _torch_storage

            origin = Tensor(self._session, self._handle.view(self._handle.layout))
            _torch_storage.tie(tensor, partial(origin.torch, writable=True))
        return tensor

    def tobytes(self) -> bytes:
        """Row-major and little-endian."""
        with self._session.backend.reading(self._handle) as stream:
            return b"".join(list(stream.chunks()))

    def tolist(self) -> Any:
        literals.check_list_size(self._handle.layout, MAX_LIST_ITEMS)
        return self.numpy(copy=True).tolist()

    def item(self) -> Any:
        if self._handle.layout.numel != 1:
            raise InvalidArgument(f"item() needs exactly one element, not {self.numel()}")
        return self._session.backend.read(self._handle, None, None).item()

    def digest(self) -> str:
        """A hash of dtype, shape and values, computed where the tensor lives."""
        return self._session.backend.run(queries.Digest(tensor=self._handle))

    def stats(self) -> Stats:
        """Minimum, maximum, mean and the count of never-written elements."""
        return self._session.backend.run(queries.Summarize(tensor=self._handle))

    def __getitem__(self, index: Any) -> "Tensor":
        """A dataset comes here for each item, so one integer takes the shortest way."""
        if type(index) is not int:
            if not isinstance(index, np.integer):
                return super().__getitem__(index)
            index = int(index)
        handle, view = self._handle, Tensor.__new__(Tensor)
        view._session, view._handle = self._session, handle.view(row(handle.layout, index))
        return view

    def __setitem__(self, index: Any, value: Number | DataLike) -> None:
        self.assign_(index, value)

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.numel() != 1 or self._handle.layout.dtype.kind not in ("bool", "int", "uint"):
            raise TypeError("only a tensor of one integer can be an index")
        return int(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and not self._session.backend.maps_memory:
            raise InvalidArgument("over HTTP, an array is always a copy")
        return np.asarray(self.numpy(copy=bool(copy)), dtype, copy=None if copy else copy)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Copy-on-write, as `torch()` is, since a consumer may write whatever it is told."""
        if copy is False and not self._session.backend.maps_memory:
            raise BufferError("over HTTP, an array is always a copy")
        array = self._array("copy_on_write", copy=bool(copy))
        return _dlpack.to_capsule(array, self._handle.layout.dtype, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (Parcel(self._session, shallow_copy(self._handle)),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        """Or it would go by `__reduce__`, and a write to the copy would change this tensor."""
        return self.clone()

    def _array(self, access: Access, *, copy: bool) -> Array:
        if not (copy or (access == "copy_on_write" and _is_small_part_of_a_member(self._handle))):
            return self._session.backend.array(self._handle, access)
        if access == "write":
            raise InvalidArgument("choose writable=True, the shared memory, or copy=True, not both")
        return self._session.backend.read(self._handle, None, None)

    def _locate(self) -> tuple[Backend, Handle]:
        return self._session.backend, self._handle

    def _view(self, operation: type[ViewOperation], /, **arguments: Any) -> "Tensor":
        handle = self._handle
        layout = operation.of(tensor=handle, **arguments).layout(handle)
        return Tensor(self._session, handle.view(layout))

    def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> "Tensor":
        arguments["tensor"] = self
        return apply(self._session, operation, arguments)


def _is_small_part_of_a_member(handle: Handle) -> bool:
    """Nobody can tell a copy of it from a private mapping, which takes far longer to make."""
    layout = handle.layout
    is_small = handle.storage.frozen and handle.role == "view" and layout.nbytes < _COPIED_BYTES
    return is_small and layout.strides == contiguous(layout.dtype, layout.shape).strides


def apply(session: Session, operation: type[TensorOperation], arguments: dict[str, Any]) -> Tensor:
    """Run an operation. One that returns a tensor it was given returns that very object."""
    given = arguments.get("out", arguments.get("tensor"))
    built = _operands.build(session.backend, operation, arguments)
    result = built.locally() or session.backend.run(built)
    target = built.target
    if isinstance(target, Handle) and result is not target:
        target.take_answer(result, with_layout=not built.keeps_layout)
        result = target
    if isinstance(given, Tensor) and result is given._handle:
        return given
    return Tensor(session, result)


def _revive(parcel: Parcel) -> Tensor:
    tensor = Tensor.__new__(Tensor)  # the parcel has checked the dtype. See Note [Transit]
    tensor._session, tensor._handle = parcel
    return tensor
