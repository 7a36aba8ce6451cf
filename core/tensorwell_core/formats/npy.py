"""NumPy's `.npy` format: one array, after a header that is a Python literal."""

import ast
import errno
import io
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as numpy_format

from tensorwell_core.dtypes import BUILT_IN, DType
from tensorwell_core.errors import InvalidArgument, OutOfMemory, quote
from tensorwell_core.formats.reading import Read, exactly, read_exactly
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, Shape, contiguous
from tensorwell_core.limits import MAX_NPY_HEADER_BYTES
from tensorwell_core.stream import Chunk, Stream

MAGIC = b"\x93NUMPY"

# For each version, the bytes that give the header's length, and the header's encoding.
_VERSIONS = {(1, 0): (2, "latin1"), (2, 0): (4, "latin1"), (3, 0): (4, "utf8")}

# NumPy writes the types of ml_dtypes as nameless bytes, or under codes that it cannot read back.
_BY_CODE = {row.numpy.str[1:]: row for row in BUILT_IN if row.numpy.isbuiltin == 1}


class Header(NamedTuple):
    layout: Layout
    """Contiguous in the logical shape, whatever the order of the stored bytes."""
    fortran_order: bool
    big_endian: bool


def header(dtype: DType, shape: Shape) -> bytes:
    """What goes before row-major little-endian elements."""
    if dtype not in _BY_CODE.values():
        raise InvalidArgument(
            f".npy and .npz cannot hold dtype {dtype.name}: "
            f"use {'safetensors' if dtype.safetensors else 'raw bytes'}, or convert the tensor"
        )
    descr = dtype.numpy.newbyteorder("<").str
    text = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": tuple(shape)}
    numpy_format.write_array_header_1_0(text, fields)
    return text.getvalue()


def read_header(read: Read) -> Header:
    """Consume exactly the header.

    NumPy's own reader is not used: it has no public form for version 3, reads a header before it
    checks the length, and builds whatever dtype the text describes.
    """
    if read(len(MAGIC)) != MAGIC:
        raise InvalidArgument(f"the data is not in .npy format: it does not start with {MAGIC!r}")
    major, minor = read_exactly(read, 2, "the .npy version")
    if (major, minor) not in _VERSIONS:
        raise InvalidArgument(f".npy version {major}.{minor} is unknown; 1.0 to 3.0 are read")
    width, encoding = _VERSIONS[major, minor]
    length = int.from_bytes(read_exactly(read, width, "the .npy header's length"), "little")
    if length > MAX_NPY_HEADER_BYTES:
        raise InvalidArgument(
            f"a .npy header of {length} bytes is past the limit of {MAX_NPY_HEADER_BYTES}"
        )
    fields = _fields(read_exactly(read, length, "the .npy header"), encoding)
    descr, fortran_order, shape = fields["descr"], fields["fortran_order"], fields["shape"]
    dtype = _dtype(descr)
    if not isinstance(fortran_order, bool):
        raise InvalidArgument(f"fortran_order must be True or False, not {quote(fortran_order)}")
    if not isinstance(shape, tuple) or any(type(size) is not int for size in shape):
        raise InvalidArgument(f"a .npy shape must be a tuple of integers, not {quote(shape)}")
    big_endian = descr.startswith(">") and dtype.itemsize > 1
    return Header(contiguous(dtype, shape), fortran_order, big_endian)


def _fields(raw: bytes, encoding: str) -> dict[str, Any]:
    try:
        text = re.sub(r"(?<=\d)L\b", "", raw.decode(encoding))  # Python 2 wrote sizes as 3L
        fields = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        raise InvalidArgument(f"the .npy header is not a Python literal: {quote(raw)}") from None
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise InvalidArgument(
            f"a .npy header is a dict of descr, fortran_order and shape, not {quote(raw)}"
        )
    return fields


def _dtype(descr: object) -> DType:
    if not isinstance(descr, str):
        raise InvalidArgument(f"a tensor holds numbers, not the structured dtype {quote(descr)}")
    code = descr[1:] if descr.startswith(("<", ">", "|", "=")) else descr
    if code in _BY_CODE:
        return _BY_CODE[code]
    if code.startswith("O"):
        raise InvalidArgument("the .npy data holds pickled Python objects, which are never loaded")
    if code.startswith("V"):
        raise InvalidArgument(
            f"dtype {quote(descr)} is nameless bytes. NumPy saves bfloat16 and float8 that way, "
            "losing their type: use safetensors for them"
        )
    raise InvalidArgument(f"dtype {quote(descr)} cannot be stored; known: {', '.join(_BY_CODE)}")


def stream(header: Header, chunks: Callable[[], Iterator[Chunk]]) -> Stream:
    """The array whose body, as stored, `chunks()` yields."""
    layout = header.layout
    order_matters = layout.numel > 0 and sum(size > 1 for size in layout.shape) > 1

    def row_major() -> Iterator[Chunk]:
        body = exactly(chunks(), layout.nbytes, "the .npy data")
        if header.big_endian:
            body = _swapped(body, layout.dtype)
        if header.fortran_order and order_matters:
            body = _transposed(body, layout)
        return body

    return Stream(layout, row_major)


def _swapped(body: Iterator[Chunk], dtype: DType) -> Iterator[Chunk]:
    partial = b""
    for chunk in body:
        data = partial + chunk if partial else chunk
        whole = len(data) // dtype.itemsize
        partial = bytes(data[whole * dtype.itemsize :])
        if whole:
            yield np.frombuffer(data, dtype.numpy, whole).byteswap().view(np.uint8).data


def _transposed(body: Iterator[Chunk], layout: Layout) -> Iterator[Chunk]:
    """The first row ends with the last column, so the whole body waits in a temporary file."""
    import tempfile  # slow to import, and rarely needed

    try:
        with tempfile.TemporaryFile() as spool:
            spool.writelines(body)
            spool.flush()
            array = np.memmap(spool, layout.dtype.numpy, "r", shape=layout.shape, order="F")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OutOfMemory(
            f"reordering a Fortran-order array takes {layout.nbytes} bytes in the temporary "
            "directory (TMPDIR), which is full",
            layout.nbytes,
        ) from error
    yield from copying.chunks(np.asarray(array))
