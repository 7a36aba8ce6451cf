"""Sequences of values in a group. See Note [Records]."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, overload

import numpy as np

from tensorwell._session import Session
from tensorwell._tensor import Tensor, apply
from tensorwell_core import arrays
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, InvalidIndex, quote
from tensorwell_core.limits import MAX_INDEX_ELEMENTS, MiB
from tensorwell_core.operations import copies, in_place
from tensorwell_core.operations.records import OFFSETS, RECORDS, ReadRecords, count_records
from tensorwell_core.rules import index_values

_CHUNK_BYTES = MiB
_CHUNK_RECORDS = 1 << 14
_PAGE_RECORDS = 256


class RecordSource:
    """What `records` gives: values that are packed when their group is put."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values: Iterable[Any] | None = values

    def take(self) -> Iterable[Any]:
        if (values := self._values) is None:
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
    return RecordSource(values)


class Records(Sequence[Any]):
    """A group's records: a torch dataset that pickles by reference. Each value read is private."""

    def __init__(self, data: Tensor, offsets: Tensor) -> None:
        from tensorwell._codec import decoder  # msgspec takes a while to import

        self._codec, self._decode = decoder, decoder.decode_quickly
        self._data, self._offsets = data, offsets
        self._length = count_records(data._handle.layout, offsets._handle.layout)
        self._mapped = self._length if data._session.backend.maps_memory else 0
        if self._mapped:
            self._bytes = data.numpy().data
            self._starts = arrays.as_bytes(offsets.numpy()).data.cast("q")

    @property
    def name(self) -> str:
        return str(self._data.name).removesuffix(RECORDS)

    @property
    def version(self) -> int:
        return self._data.version

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._offsets.nbytes

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and 0 <= index < self._mapped:
            starts = self._starts
            try:
                return self._decode(self._bytes[starts[index] : starts[index + 1]])
            except self._codec.MALFORMED as error:
                raise self._codec.explained(error, f"record {index} of {self.name!r}") from None
        if isinstance(index, slice):
            return self.__getitems__(range(self._length)[index])
        position = self._position(index)
        return self[position] if self._mapped else self._download([position])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """Many records, in one round trip. A DataLoader calls this for each batch."""
        if isinstance(indices, np.ndarray):
            indices = indices.tolist()
        if self._mapped:
            return [self[index] for index in indices]
        return self._download([self._position(index) for index in indices])

    def __iter__(self) -> Iterator[Any]:
        if self._mapped:
            return map(self.__getitem__, range(self._length))
        return (value for page in self._pages() for value in self[page])

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self._data, self._offsets)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Records":
        """They never change, so a copy would only take memory."""
        return self

    def __repr__(self) -> str:
        return f"Records({self.name!r}, {self._length} records)"

    def _pages(self) -> Iterator[slice]:
        """All the records, about a chunk at a time."""
        step = max(min(_PAGE_RECORDS, _CHUNK_BYTES * self._length // self.nbytes), 1)
        return (slice(start, start + step) for start in range(0, self._length, step))

    def _position(self, index: Any) -> int:
        position = index_values.position(index)
        if not -self._length <= position < self._length:
            raise InvalidIndex(f"index {position} is out of range for {self._length} records")
        return position % self._length

    def _download(self, positions: list[int]) -> list[Any]:
        backend, values = self._data._session.backend, list[Any]()
        while len(values) < len(positions):
            wanted = np.array(positions[len(values) : len(values) + MAX_INDEX_ELEMENTS])
            packed = backend.run(
                ReadRecords(
                    tensor=self._data._handle, offsets=self._offsets._handle, index=(wanted,)
                )
            )
            some = self._codec.decode(packed.data, f"a record of {self.name!r}")
            values += some or [self._download_large(operator.index(wanted[0]))]
        return values

    def _download_large(self, position: int) -> Any:
        start, end = self._offsets[position : position + 2].tolist()
        packed = self._data[start:end].numpy(copy=True)
        return self._codec.decode(packed.data, f"record {position} of {self.name!r}")


def is_records(value: Any) -> bool:
    """Awaited ones too, which lie a layer above."""
    return type(value) in (RecordSource, Records) or type(getattr(value, "blocking", 0)) is Records


def with_records_packed(session: Session, mapping: Any) -> Any:
    """A group's members, with each sequence of records as its two tensors."""
    if not isinstance(mapping, Mapping):
        return mapping
    members: dict[Any, Any] = {}
    packed: dict[int, tuple[Any, Any]] = {}
    for key, value in dict(mapping).items():
        if not is_records(value):
            members[key] = value
            continue
        if not isinstance(key, str) or key + RECORDS in mapping or key + OFFSETS in mapping:
            raise InvalidArgument(f"{quote(key)} cannot be the key of records in this group")
        if id(value) not in packed:
            packed[id(value)] = _pack(session, getattr(value, "blocking", value), key)
        members[key + RECORDS], members[key + OFFSETS] = packed[id(value)]
    return members


def _pack(session: Session, source: RecordSource | Records, key: str) -> tuple[Any, Any]:
    if isinstance(source, Records):
        return source._data, source._offsets
    data, offsets = _Spool(session), _Spool(session)
    offsets.add(np.zeros(1, np.int64))
    end = 0
    for chunk in _chunks(source.take(), key):
        ends = end + np.cumsum(np.fromiter(map(len, chunk), np.int64, len(chunk)))
        end = ends[-1] if chunk else end
        data.add(np.frombuffer(b"".join(chunk), np.uint8))
        offsets.add(ends)
    return data.whole(), offsets.whole()


def _chunks(values: Iterable[Any], key: str) -> Iterator[list[bytes]]:
    from tensorwell._codec import Encoder

    encode, chunk, nbytes = Encoder().encode, list[bytes](), 0
    for position, value in enumerate(values):
        record = encode(value, (key, position))
        chunk.append(record)
        nbytes += len(record) + _CHUNK_BYTES // _CHUNK_RECORDS
        if nbytes >= _CHUNK_BYTES:
            yield chunk
            chunk, nbytes = [], 0
    yield chunk


class _Spool:
    """A vector of unknown length. Once it is large, it grows in a temporary of the store."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._parts: list[Array] = []
        self._tensor: Tensor | None = None

    def add(self, part: Array) -> None:
        self._parts.append(part)
        if sum(part.nbytes for part in self._parts) >= _CHUNK_BYTES:
            self._flush()

    def whole(self) -> Array | Tensor:
        if self._tensor is None:
            return np.concatenate(self._parts)
        if self._parts:
            self._flush()
        return self._tensor

    def _flush(self) -> None:
        rows, self._parts = np.concatenate(self._parts), []
        if self._tensor is None:
            self._tensor = apply(self._session, copies.FromData, {"data": rows})
        else:
            self._tensor._apply(in_place.Append, source=rows, deterministic=False)
