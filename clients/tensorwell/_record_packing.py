"""From an iterable to the two members that hold its records. See Note [Records].

A group's size must be known before it is written, so the packed records wait in temporary files,
which take neither private memory nor the store's.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from inspect import GEN_CLOSED, getgeneratorstate, isgenerator
from typing import IO, Any

import numpy as np

from tensorwell._records import Records
from tensorwell_core import dtypes
from tensorwell_core.dtypes import DType
from tensorwell_core.errors import InvalidArgument, OutOfMemory, quote
from tensorwell_core.layout import contiguous
from tensorwell_core.limits import MiB
from tensorwell_core.operations.records import OFFSETS, RECORDS
from tensorwell_core.stream import Stream

_CHUNK_BYTES = MiB
_OBJECT_BYTES = 64  # what each record of a chunk takes besides its own bytes


class RecordSource:
    """What `records` gives: values that are packed when their group is put."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values: Iterable[Any] | None = values

    def take(self) -> Iterable[Any]:
        values = self._values
        if values is None or (isgenerator(values) and getgeneratorstate(values) == GEN_CLOSED):
            raise InvalidArgument(
                "these records came from an iterator, which an earlier call has used up; make "
                "them anew"
            )
        if isinstance(values, Iterator):
            self._values = None
        return values


def records(values: Iterable[Any]) -> RecordSource:
    """Values to store as one member of a group, or inside a state. They are read one at a time."""
    can_iterate = hasattr(values, "__iter__") or hasattr(values, "__getitem__")
    if not can_iterate or isinstance(values, str | bytes | Mapping):
        raise InvalidArgument(
            f"records takes an iterable of values, such as a list, not {quote(values)}"
        )
    if hasattr(type(values), "columns"):  # of pandas, Polars or Arrow
        raise InvalidArgument(
            f"iterating over a {type(values).__name__} gives its columns; pass its rows, as "
            "to_dict('records') or to_pylist() gives them"
        )
    return RecordSource(values)


def is_records(value: Any) -> bool:
    """Awaited ones too, which lie a layer above."""
    return type(value) in (RecordSource, Records) or type(getattr(value, "blocking", 0)) is Records


@contextmanager
def with_records_packed(mapping: Any) -> Iterator[Any]:
    """A group's members, with each sequence of records as its two tensors."""
    given = dict(mapping) if isinstance(mapping, Mapping) else mapping
    if not (isinstance(given, dict) and any(map(is_records, given.values()))):
        yield given
        return
    members: dict[Any, Any] = {}
    packed: dict[int, tuple[Any, Any]] = {}
    with _spool() as data, _spool() as offsets:
        for key, value in given.items():
            if not is_records(value):
                members[key] = value
                continue
            if not isinstance(key, str) or key + RECORDS in given or key + OFFSETS in given:
                raise InvalidArgument(f"{quote(key)} cannot be the key of records in this group")
            if id(value) not in packed:
                packed[id(value)] = _pack(getattr(value, "blocking", value), key, data, offsets)
            members[key + RECORDS], members[key + OFFSETS] = packed[id(value)]
        yield members


@contextmanager
def _spool() -> Iterator[IO[bytes]]:
    from tempfile import SpooledTemporaryFile

    file = SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # closing tries again what a full disk refused
            file.close()


def _pack(
    source: RecordSource | Records, key: str, data: IO[bytes], offsets: IO[bytes]
) -> tuple[Any, Any]:
    if isinstance(source, Records):
        return source._data, source._offsets
    first_byte, first_offset = data.tell(), offsets.tell()
    _write(offsets, bytes(dtypes.INT64.itemsize))
    for chunk in _chunks(source.take(), key):
        lengths = np.fromiter(map(len, chunk), np.int64, len(chunk))
        _write(offsets, (data.tell() - first_byte + lengths.cumsum()).tobytes())
        _write(data, b"".join(chunk))
    return _rest(data, first_byte, dtypes.UINT8), _rest(offsets, first_offset, dtypes.INT64)


def _chunks(values: Iterable[Any], key: str) -> Iterator[list[bytes]]:
    from tensorwell._codec import Encoder  # msgspec takes a while to import

    encode, chunk, nbytes = Encoder().encode, list[bytes](), 0
    for position, value in enumerate(values):
        record = encode(value, (key, position))
        chunk.append(record)
        nbytes += len(record) + _OBJECT_BYTES
        if nbytes >= _CHUNK_BYTES:
            yield chunk
            chunk, nbytes = [], 0
    yield chunk


def _write(file: IO[bytes], contents: bytes) -> None:
    try:
        file.write(contents)
        file.flush()
    except OSError as error:
        raise OutOfMemory(
            f"records wait in a temporary file until their group is put, and it cannot be "
            f"written: {error}; set TMPDIR to a folder with room for them"
        ) from error


def _rest(file: IO[bytes], start: int, dtype: DType) -> Stream:
    """What has been written since `start`, as a vector."""
    end = file.tell()

    def chunks() -> Iterator[bytes]:
        for at in range(start, end, _CHUNK_BYTES):
            file.seek(at)
            yield file.read(min(_CHUNK_BYTES, end - at))

    return Stream(contiguous(dtype, ((end - start) // dtype.itemsize,)), chunks)
