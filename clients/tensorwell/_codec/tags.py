"""The extension types, for what MessagePack lacks. Their numbers are stored, so they never change.

docs/formats.md gives each one's contents.
"""

from enum import IntEnum

import numpy as np


class Tag(IntEnum):
    TUPLE = 1
    PAIRS = 2
    ORDERED_DICT = 3
    COUNTER = 4
    INTEGER = 5
    TEXT = 6
    SCALAR = 7
    ARRAY = 8
    TORCH_TENSOR = 9
    TORCH_SIZE = 10
    TORCH_DTYPE = 11
    TORCH_DEVICE = 12
    TENSORDICT = 13
    NON_TENSOR = 14
    ARRAY_MEMBER = 16
    TORCH_MEMBER = 17
    MEMBER = 18


_VECTOR_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
VECTORS = {code: np.dtype(name) for code, name in enumerate(_VECTOR_DTYPES.split(), 32)}
"""An array of one dimension needs no header, so that a record of tokens is read in one step."""
