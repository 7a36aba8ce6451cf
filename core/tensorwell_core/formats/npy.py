"""NumPy's `.npy` format: one array, after a header that is a Python literal.

NumPy allows no other fields in the header, so attributes follow it as a Python comment.
"""

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorwell_core import arrays, dtypes, numpy_names
from tensorwell_core.dtypes import DType
from tensorwell_core.errors import InvalidArgument, OutOfMemory, quote
from tensorwell_core.formats.contents import NO_NOTES, Notes, as_comment, from_comment
from tensorwell_core.formats.reading import Read, exactly, read_exactly, runs
from tensorwell_core.kernels import copying
from tensorwell_core.kernels.blocks import pair_up
from tensorwell_core.layout import Layout, Shape, contiguous
from tensorwell_core.limits import MAX_NPY_HEADER_BYTES, MiB
from tensorwell_core.memory import host
from tensorwell_core.stream import Chunk, ReadAt, Stream

MAGIC = b"\x93NUMPY"

# For each version, the bytes that give the header's length, and the header's encoding.
_VERSIONS = {(1, 0): (2, "latin1"), (2, 0): (4, "latin1"), (3, 0): (4, "utf8")}

_ALIGNMENT = 64
# `numpy.load` refuses a longer header, unless it is told otherwise.
_NUMPYS_HEADER_BYTES = 10_000
# Of columns that are put into place together, so that each row gets whole cache lines.
_COLUMNS_BYTES = 16 * MiB


class Header(NamedTuple):
    layout: Layout
    """Contiguous in the logical shape, whatever the order of the stored bytes."""
    fortran_order: bool
    stored: np.dtype[Any]
    """With the file's byte order."""
    notes: Notes


def header(dtype: DType, shape: Shape, notes: Notes = NO_NOTES) -> bytes:
    """What goes before row-major little-endian elements."""
    if dtype.numpy.isbuiltin == 2:  # NumPy would write a type of ml_dtypes as nameless bytes
        raise InvalidArgument(
            f".npy and .npz cannot hold dtype {dtype.name}: "
            f"use {'safetensors' if dtype.safetensors else 'raw bytes'}, or convert the tensor"
        )
    description = numpy_names.description_of(dtype.numpy)
    text = f"{{'descr': {description!a}, 'fortran_order': False, 'shape': {tuple(shape)}, }}"
    if comment := as_comment(notes):
        text += f"  # {comment}"
        if len(text) + 2 * _ALIGNMENT > _NUMPYS_HEADER_BYTES:
            raise InvalidArgument(
                f"NumPy reads {_NUMPYS_HEADER_BYTES} bytes of header, and the attributes take "
                f"{len(comment)}: use safetensors"
            )
    start = MAGIC + b"\1\0"
    text += " " * (-(len(start) + 2 + len(text) + 1) % _ALIGNMENT) + "\n"
    return start + len(text).to_bytes(2, "little") + text.encode()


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
    text = read_exactly(read, length, "the .npy header")
    fields = _fields(text, encoding)
    descr, fortran_order, shape = fields["descr"], fields["fortran_order"], fields["shape"]
    stored = _stored_dtype(descr)
    if not isinstance(fortran_order, bool):
        raise InvalidArgument(f"fortran_order must be True or False, not {quote(fortran_order)}")
    if not isinstance(shape, tuple) or any(type(size) is not int for size in shape):
        raise InvalidArgument(f"a .npy shape must be a tuple of integers, not {quote(shape)}")
    notes = from_comment(text.partition(b"}  # ")[2])
    return Header(contiguous(dtypes.of_numpy(stored), shape), fortran_order, stored, notes)


def _fields(raw: bytes, encoding: str) -> dict[str, Any]:
    try:
        # Python 2 wrote sizes as 3L. A field's name, which is in quotes, may look the same.
        text = re.sub(r"""('[^']*'|"[^"]*")|(?<=\d)L\b""", r"\1", raw.decode(encoding))
        fields = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        raise InvalidArgument(f"the .npy header is not a Python literal: {quote(raw)}") from None
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise InvalidArgument(
            f"a .npy header is a dict of descr, fortran_order and shape, not {quote(raw)}"
        )
    return fields


def _stored_dtype(descr: object) -> np.dtype[Any]:
    if isinstance(descr, str) and re.fullmatch(r"<V[124]|<f1", descr):  # plain bytes are |V2
        raise InvalidArgument(
            f"dtype {quote(descr)} is nameless bytes. NumPy saves bfloat16 and float8 that way, "
            "losing their type: use safetensors for them"
        )
    return numpy_names.from_description(descr)


def stream(
    header: Header, chunks: Callable[[], Iterator[Chunk]], read_at: ReadAt | None = None
) -> Stream:
    """The array whose body, as stored, `chunks()` yields."""
    layout = header.layout

    def body() -> Iterator[Chunk]:
        return exactly(chunks(), layout.nbytes, "the .npy data")

    def swapped() -> Iterator[Chunk]:
        for run in runs(body(), header.stored, MiB):
            yield from copying.chunks(run)

    def transpose_into(memory: memoryview) -> None:
        columns, done = arrays.view(np.frombuffer(memory, np.uint8), layout).T, 0
        for run in runs(body(), header.stored, min(_COLUMNS_BYTES, layout.nbytes)):
            for target, source in pair_up(columns, done, run):
                copying.copy(target, source)
            done += run.size

    def transposed() -> Iterator[Chunk]:
        """The first row ends with the last column, so in pieces it needs a whole copy."""
        if layout.nbytes > (room := host.memory_room()).free:
            raise OutOfMemory(
                f"reordering a Fortran-order array takes {layout.nbytes} bytes of this process's "
                f"memory, and {room.free} are free",
                layout.nbytes,
            )
        memory = np.empty(layout.nbytes, np.uint8)
        transpose_into(memory.data)
        yield from copying.chunks(memory)

    if header.fortran_order and layout.numel and sum(size > 1 for size in layout.shape) > 1:
        return Stream(layout, transposed, read_into=transpose_into)
    if header.stored != layout.dtype.numpy:
        return Stream(layout, swapped)
    return Stream(layout, body, read_at=read_at)
