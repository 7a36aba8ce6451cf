"""What a tensor holds, in a few bytes. Neither strides nor the thread count change a result."""

import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tensorwell_core.dtypes import BUILT_IN, Array, DType
from tensorwell_core.kernels import parallel
from tensorwell_core.kernels.blocks import pieces, scratch
from tensorwell_core.kernels.casting import cast
from tensorwell_core.kernels.copying import read
from tensorwell_core.limits import MiB

_LEAF_BYTES = MiB
_BLOCK = 1 << 18
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def digest(array: Array, dtype: DType) -> str:
    """A SHA-256 of the dtype, the shape and the contents, in hex.

    The row-major little-endian bytes are cut into leaves of 1 MiB, the last one shorter. The result
    is the SHA-256 of a UTF-8 line such as "float32[2,3]" with its newline, followed by each leaf's
    32-byte SHA-256. Zero elements make no leaves.
    """

    def hash_leaf(index: int) -> bytes:
        start, skipped = divmod(index * _LEAF_BYTES, array.itemsize)
        elements = read(array, start, start + pieces(skipped + _LEAF_BYTES, array.itemsize))
        return hashlib.sha256(
            elements.view(np.uint8)[skipped : skipped + _LEAF_BYTES].data
        ).digest()

    root = hashlib.sha256(f"{dtype.name}[{','.join(map(str, array.shape))}]\n".encode())
    for leaf in parallel.results(hash_leaf, pieces(array.nbytes, _LEAF_BYTES)):
        root.update(leaf)
    return root.hexdigest()


@dataclass(frozen=True, slots=True)
class Stats:
    """`min`, `max` and `mean` leave out NaNs, and are None if nothing else is left.

    An integer's fill counts like any value, since it may be data: 255 is a white pixel. Complex
    elements count by magnitude. An opaque dtype gets only `numel` and `unwritten`.
    """

    numel: int
    min: int | float | None
    max: int | float | None
    mean: float | None
    unwritten: int
    """Elements whose bits are those of the deterministic fill."""
    nans: int


class _Part(NamedTuple):
    unwritten: int = 0
    nans: int = 0
    counted: int = 0
    low: float = math.inf
    high: float = -math.inf
    total: int | Fraction = 0
    """The sum, if `low` and `high` are finite. No float could hold every sum of float64s."""


def stats(array: Array, dtype: DType) -> Stats:
    widest = 16 if dtype.kind == "complex" else max(array.itemsize, 4)  # once widened
    step = max(4 * _BLOCK // widest, 1)

    def summarise(index: int) -> _Part:
        with np.errstate(all="ignore"):
            return _summarise(read(array, index * step, (index + 1) * step), dtype)

    parts = parallel.results(summarise, pieces(array.size, step))
    unwritten, nans, counted, low, high, total = next(parts, _Part())
    for part in parts:
        unwritten += part.unwritten
        nans += part.nans
        counted += part.counted
        low, high = min(low, part.low), max(high, part.high)
        total += part.total
    if not counted:
        return Stats(array.size, None, None, None, unwritten, nans)
    mean = low + high if math.isinf(low) or math.isinf(high) else float(total / counted)
    return Stats(array.size, low, high, mean, unwritten, nans)


def _summarise(block: Array, dtype: DType) -> _Part:
    if dtype.kind == "opaque":
        return _Part(_count(_holds_fill(block, dtype)))
    if dtype.kind == "bool":
        ones = _count(block)
        unwritten = _count(_holds_fill(block, dtype))
        return _Part(unwritten, 0, block.size, int(ones == block.size), int(ones > 0), ones)

    values = _comparable(block, dtype)
    high = values.max().item()
    unwritten = nans = 0
    # A built-in fill is NaN or the largest integer, so the maximum tells whether to look for it.
    if math.isnan(high) or high == _integer_fill(dtype) or dtype not in BUILT_IN:
        unwritten = _count(_holds_fill(block, dtype))
    if math.isnan(high):
        values = values[~np.isnan(values)]
        nans = block.size - values.size
        if not values.size:
            return _Part(unwritten, nans)
        high = values.max().item()
    low = values.min().item()
    # Adding zero makes -0.0 plain, since which of two zeros is the extreme depends on the CPU.
    return _Part(unwritten, nans, values.size, low + 0, high + 0, _total(values, low, high))


def _integer_fill(dtype: DType) -> int | None:
    return int.from_bytes(dtype.fill, "little") if dtype.kind in ("int", "uint") else None


def _count(mask: Array) -> int:
    return int(np.count_nonzero(mask))


def _holds_fill(block: Array, dtype: DType) -> Array:
    width = math.gcd(dtype.itemsize, 8)
    fill = np.frombuffer(dtype.fill, f"u{width}")
    columns = block.view(fill.dtype).reshape(block.size, -1).T
    mask: Array = columns[0] == fill[0]
    for column, word in zip(columns[1:], fill[1:], strict=True):
        mask &= column == word
    return mask


def _comparable(block: Array, dtype: DType) -> Array:
    """The values in a type that NumPy reduces quickly; magnitudes, if they are complex."""
    if dtype.kind == "complex":
        wide = scratch("block", np.dtype(np.complex128), block.size)
        cast(wide, block)
        magnitudes: Array = np.abs(wide, out=scratch("magnitudes", _FLOAT64, block.size))
        if not math.isfinite(magnitudes.max()):
            magnitudes[np.isnan(wide)] = np.nan  # an infinite part would hide the other's NaN
        return magnitudes
    if block.dtype.kind in "iu" or block.dtype in (_FLOAT32, _FLOAT64):
        return block
    values = scratch("block", _FLOAT32 if dtype.kind == "float" else np.dtype("i8"), block.size)
    cast(values, block)
    return values


def _total(values: Array, low: float, high: float) -> int | Fraction:
    largest = max(-low, high)
    if values.dtype.kind != "f":
        if largest * values.size < 1 << 31:
            return int(values.sum(dtype=np.int32))
        if largest * values.size < 1 << 63:
            return int(values.sum(dtype=np.int64))
        # The wrapped sum is right modulo 2**64, and the upper halves say which multiple is missing.
        upper = int((values >> 32).sum()) << 32
        return upper + (int(values.sum()) - upper) % (1 << 64)
    if math.isinf(largest):
        return 0
    if largest > 1e300:
        return Fraction((values / _BLOCK).sum()) * _BLOCK
    return Fraction(values.sum(dtype=np.float64))
