"""Elements of any dtype, as numbers to draw."""

import numpy as np

from tensorwell_core.dtypes import Array, DType


def is_unwritten(elements: Array, dtype: DType) -> Array:
    """The fill of bool is True, which says nothing."""
    mask: Array = elements.view((np.void, dtype.itemsize)) == np.void(dtype.fill)
    return mask & (dtype.kind != "bool")


def as_numbers(elements: Array, dtype: DType) -> Array:
    """As NumPy's own integers or floats. Complex ones give magnitudes."""
    if elements.dtype.kind in "iu":
        return elements
    with np.errstate(all="ignore"):
        if dtype.kind == "complex":
            return np.abs(elements.astype(np.complex128))
        return elements.astype(np.float64 if dtype.kind == "float" else np.int64)
