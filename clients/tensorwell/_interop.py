"""Between our operands and other libraries' arrays. Only `to_torch` ever imports torch."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorwell import _dlpack
from tensorwell._types import DataLike
from tensorwell_core import arrays, dtypes
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.layout import Layout, strided
from tensorwell_core.limits import MAX_RANK
from tensorwell_core.rules import literals

if TYPE_CHECKING:
    import torch

# NumPy and torch exchange only NumPy's own dtypes, so the others cross as integers.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_dtype_of_torch = cache(dtypes.resolve)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_wrapper(tensor: "torch.Tensor") -> bool:
    """Whether it only stands for other tensors, as a DTensor does, and has no memory of its own."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def without_torch(literal: Any, depth: int = MAX_RANK) -> Any:
    """Lists of torch tensors as lists of arrays. NumPy cannot read all of them by itself."""
    if not isinstance(literal, list | tuple):
        return _from_torch(literal) if is_torch(literal) else literal
    if not _first_row_has_torch(literal, depth):
        return literal
    return [without_torch(item, depth - 1) for item in literal]


def _first_row_has_torch(row: Any, depth: int) -> bool:
    """As in `[step, loss]`, the tensor need not come first."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    for _ in range(depth):
        if not (row and isinstance(row[0], list | tuple)):
            return any(issubclass(kind, torch.Tensor) for kind in set(map(type, row)))
        row = row[0]
    return False


def to_array(value: DataLike) -> Array:
    """The values of a foreign array, without a copy where it has them in this process's memory."""
    if is_torch(value):
        return _from_torch(value)
    if isinstance(value, Mapping):
        raise InvalidArgument(
            f"a {type(value).__name__} is not one tensor; store a flat mapping with put_group, "
            "and a nested one with put_state"
        )
    literals.check_unmasked(value)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return _dlpack.to_array(value)
    array = np.asarray(value)
    is_numpys = isinstance(value, np.ndarray | np.generic)
    if array.dtype.kind == "O" and not is_numpys and hasattr(value, "__array__"):
        raise InvalidArgument(
            f"this {type(value).__name__} holds Python objects, such as strings, and not numbers; "
            "give it a fixed-width dtype, or store it in a group with tw.records"
        )
    if not is_numpys and (array.dtype.kind == "O" or isinstance(value, str | bytes)):
        raise InvalidArgument(
            f"expected a tensor, an array or numbers, not {type(value).__name__}{_remedy(value)}"
        )
    if not _has_dtype(value, array.dtype) and literals.may_be_rounded(array):
        for column in _columns(value):
            literals.check_exact_as_floats(_unconverted(column))
    return array


def _has_dtype(value: object, dtype: np.dtype[Any]) -> bool:
    own = getattr(value, "dtype", None)
    return isinstance(own, np.dtype) and own == dtype


def _columns(value: Any) -> Iterable[Any]:
    """Those of a frame of pandas, Polars or Arrow, which each have a dtype of their own."""
    if not hasattr(type(value), "columns"):
        return [value]
    if hasattr(value, "items"):
        return (column for _, column in value.items())
    columns: Iterable[Any] = getattr(value, "get_columns", lambda: value.columns)()
    return columns


def _unconverted(column: Any) -> Iterable[Any]:
    """NumPy gets floats also from a column of integers, if one of them is missing."""
    if _has_dtype(column, np.dtype(np.float64)):
        return ()
    if to_list := getattr(column, "to_pylist", None) or getattr(column, "to_list", None):
        return list(to_list())
    return np.array(column, object).flat if isinstance(column, Sequence) else ()


def _remedy(value: object) -> str:
    if isinstance(value, date | timedelta):
        return "; a time is stored as NumPy's datetime64 or timedelta64"
    if isinstance(value, str | bytes):
        return "; text is stored from a NumPy array, in attrs, or with put_state"
    return ""


def destination(out: DataLike) -> Array | None:
    """The caller's own memory, for `read` to fill."""
    if out is None or isinstance(out, np.ndarray):
        return out
    if is_torch(out) and out.is_cpu and not (out.is_conj() or out.is_neg()):
        if any(size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)):
            raise InvalidArgument("out is expanded, so its elements share memory")
        return _from_torch(out)
    raise InvalidArgument(
        f"out must be a NumPy array or a CPU torch tensor, not {type(out).__name__}"
    )


def layout_of(value: DataLike) -> Layout:
    """A foreign array's shape, dtype and order of strides."""
    if is_torch(value):
        return strided(dtypes.resolve(value.dtype), tuple(value.shape), value.stride())
    array = to_array(value)
    strides = tuple(abs(stride) // array.itemsize for stride in array.strides)
    packed = arrays.layout_of(array)
    return strided(packed.dtype, array.shape, strides) if array.size else packed


def identity(value: DataLike) -> object:
    """Equal for tied tensors, also where converting them makes copies, as from a GPU."""
    if is_torch(value) and value.layout == sys.modules["torch"].strided and _is_plain(value):
        where = (value.device, value.data_ptr(), value.shape, value.stride())
        return (*where, value.dtype, value.is_conj(), value.is_neg())
    return id(value)


def to_torch(array: Array, layout: Layout) -> "torch.Tensor":
    """A tensor on the same memory, which must be writable."""
    import torch

    dtype = getattr(torch, layout.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidArgument(f"torch has no dtype {layout.dtype}")
    if _is_numpys_own(layout.dtype):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_CARRIERS[array.itemsize])).view(dtype)


def _is_numpys_own(dtype: DType) -> bool:
    return dtype.numpy.isbuiltin == 1  # 0 marks a structure, and 2 one that a package registered


def _is_plain(tensor: "torch.Tensor") -> bool:
    return not (tensor.is_nested or is_wrapper(tensor))


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if hasattr(tensor, "full_tensor"):
        raise InvalidArgument(
            "a DTensor has only this rank's shard; pass its full_tensor(), or save from every "
            "rank with tensorwell.dcp"
        )
    if tensor.is_meta or tensor.layout != torch.strided or not _is_plain(tensor):
        raise InvalidArgument("only a dense torch tensor with data can be stored")
    dtype = _dtype_of_torch(tensor.dtype)
    if tensor.requires_grad or not tensor.is_cpu:
        tensor = tensor.detach().cpu()
    if tensor.is_conj() or tensor.is_neg():
        return _resolved(tensor)
    if _is_numpys_own(dtype):
        array: Array = tensor.numpy()
        return array
    carried: Array = tensor.view(getattr(torch, _CARRIERS[dtype.itemsize])).numpy()
    return carried.view(dtype.numpy)


def _resolved(tensor: Any) -> Array:
    """The values of a lazily conjugated or negated tensor. See Note [Torch's threads]."""
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    plain = sys.modules["torch"].empty(0, dtype=tensor.dtype, device="cpu").set_(*place)
    array = _from_torch(plain).copy()
    if tensor.is_conj():
        np.conjugate(array, out=array)
    if tensor.is_neg():
        np.negative(array, out=array)
    return array
