"""Making a client fail on a live chunk that is not of the array that it opened.

Note [Stale clients]
    A client keeps the metadata that it opened, and asks for a chunk by its position alone. Zarr
    gives it no way to say what it expects, and no codec that all clients know takes a key. But it
    does undo the codecs that it was told of, and checks the length of what is left. So a live
    chunk's codecs spell out its dtype and its shape, as a list of numbers: for each, one `gzip`
    that compresses nothing, and then that many `crc32c`. A client that expects another number finds
    a wrong checksum, or bytes after the end of the gzip stream.

    That is also why `Range` is ignored: these checks need the whole chunk.
"""

import math
import zlib
from functools import lru_cache
from typing import TypeAlias

import google_crc32c

from tensorwell_core.documents import Document
from tensorwell_core.dtypes import BUILT_IN, DType
from tensorwell_core.layout import Shape

Seal: TypeAlias = tuple[int, ...]
"""From the innermost number to the one that a client meets first."""

_GZIP: Document = {"name": "gzip", "configuration": {"level": 0}}
_CRC32C: Document = {"name": "crc32c"}
_WITH_GZIP_HEADER = 16 + zlib.MAX_WBITS
_COMMON = ["float32", "float64", "uint8", "int64", "float16", "int32"]
_NUMBERED = _COMMON + [dtype.name for dtype in BUILT_IN if dtype.name not in _COMMON]


@lru_cache(maxsize=1024)
def of_chunk(dtype: DType, chunk: Shape) -> Seal:
    """Each codec takes time, so the numbers are few and small.

    A key has the rank, and the length gives the count of elements. An extent is then known by its
    place among that count's divisors, and the first follows from the others.
    """
    count = math.prod(chunk)
    places = [sum(count % smaller == 0 for smaller in range(1, extent)) for extent in chunk[1:]]
    # The last is never 0: tensorstore overlooks bytes after a stream that no checksum encloses.
    if dtype.name in _NUMBERED:
        return (*places, 1 + _NUMBERED.index(dtype.name))
    digits = [int(digit, 16) for digit in f"{zlib.crc32(dtype.name.encode()):08x}"]
    return (*places, *digits, 1 + len(_NUMBERED))


def codecs(seal: Seal) -> list[Document]:
    return [codec for number in seal for codec in (_GZIP, *[_CRC32C] * number)]


def sealed(data: bytes | memoryview, seal: Seal) -> bytes | memoryview:
    for number in seal:
        stream = zlib.compress(data, 0, _WITH_GZIP_HEADER)
        parts, checksum = [stream], 0
        for _ in range(number):  # each covers the stream and the checksums before it
            checksum = google_crc32c.extend(checksum, parts[-1])
            parts.append(checksum.to_bytes(4, "little"))
        data = b"".join(parts)
    return data
