"""NumPy's arrays and scalars in a torch checkpoint, such as a random state or a best loss.

NumPy's own constructors would let a file make Python objects out of raw bytes. So torch's loader
gets these under NumPy's names, and they make nothing but numbers and strings.
"""

from typing import Any

import numpy as np

from tensorwell_core import numpy_names


class _DType:
    def __init__(self, code: str, align: bool = False, copy: bool = True) -> None:
        if not isinstance(code, str) or code[:1] not in tuple("biufcSU"):
            raise ValueError(f"only NumPy's numbers and strings are loaded, and not {code!r:.20}")
        self.numpy = numpy_names.from_description(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.numpy = self.numpy.newbyteorder(state[1])


class _Array(np.ndarray[Any, np.dtype[Any]]):
    def __new__(cls, *placeholders: object) -> "_Array":
        return super().__new__(cls, (0,), np.int8)

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, contents = state
        elements = _elements(dtype, contents).reshape(shape)  # it checks the length
        checked: Any = (1, elements.shape, elements.dtype, bool(is_fortran), contents)
        super().__setstate__(checked)


def _elements(dtype: object, contents: object) -> np.ndarray[Any, np.dtype[Any]]:
    if not (isinstance(dtype, _DType) and isinstance(contents, bytes)):
        raise ValueError("a NumPy value is a dtype and bytes")
    return np.frombuffer(contents, dtype.numpy)


def _scalar(dtype: object, contents: object) -> Any:
    return _elements(dtype, contents).reshape(())[()]


def _no_bytes() -> bytes:
    """The protocol that torch writes has a call for the contents of an empty array."""
    return b""


_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")  # before NumPy 2, and since
STAND_INS: dict[str, Any] = {
    "builtins.bytes": _no_bytes,
    "numpy.dtype": _DType,
    "numpy.ndarray": _Array,
    **{f"{module}._reconstruct": _Array for module in _MODULES},
    **{f"{module}.scalar": _scalar for module in _MODULES},
}
