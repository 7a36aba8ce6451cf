"""DLPack for every dtype. NumPy exchanges only its own, so the others cross relabelled."""

import ctypes
from typing import Any

import numpy as np

from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import InvalidArgument

CPU = (1, 0)

# DLDataTypeCode and bits, from dlpack.h.
_UNSIGNED = 1
_LABELS = {
    "bfloat16": (4, 16),
    "complex32": (5, 32),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_NAMES = {label: name for name, label in _LABELS.items()}
# Where `dtype` lies in a DLManagedTensor, and in a DLManagedTensorVersioned.
_LABEL_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_capsule(array: Array, dtype: DType, options: dict[str, Any]) -> Any:
    if dtype.name not in _LABELS:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{dtype.itemsize}").__dlpack__(**options)
    _label(capsule)[:] = list(_LABELS[dtype.name])
    return capsule


def to_array(producer: Any) -> Array:
    relabelled = _Relabelled(producer)
    try:
        array = np.from_dlpack(relabelled)
    except (BufferError, RuntimeError) as error:
        raise InvalidArgument(f"cannot read this DLPack tensor on the CPU: {error}") from error
    return array.view(dtypes.resolve(relabelled.name).numpy) if relabelled.name else array


class _Relabelled:
    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.name: str | None = None

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        label = _label(capsule)
        self.name = _NAMES.get((label[0], label[1]))
        if self.name:
            label[0] = _UNSIGNED
        return capsule


def _label(capsule: object) -> "ctypes.Array[ctypes.c_uint8]":
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name) + _LABEL_OFFSETS[name]
    return (ctypes.c_uint8 * 2).from_address(address)
