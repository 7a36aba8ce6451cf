"""Reading a group's records. See Note [Records]."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, overload

import numpy as np

from tensorwell._tensor import Tensor
from tensorwell_core import arrays
from tensorwell_core.errors import InvalidIndex, quote
from tensorwell_core.limits import MAX_INDEX_ELEMENTS, MiB
from tensorwell_core.operations.records import RECORDS, ReadRecords, count_records
from tensorwell_core.rules import index_values

_PAGE_BYTES = MiB
_PAGE_RECORDS = 256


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
    def __getitem__(self, index: slice | list[int]) -> list[Any]: ...
    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and 0 <= index < self._mapped:
            starts = self._starts
            try:
                return self._decode(self._bytes[starts[index] : starts[index + 1]])
            except self._codec.MALFORMED as error:
                raise self._codec.explained(error, f"record {index} of {self.name!r}") from None
        if isinstance(index, slice):
            return self.__getitems__(range(self._length)[index])
        if is_many(index):
            return self.__getitems__(index)
        position = self._position(index)
        return self[position] if self._mapped else self._download([position])[0]

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Any]:
        """Many records, in one round trip. A DataLoader calls this for each batch."""
        if isinstance(indices, np.ndarray):
            indices = indices.tolist()
        if self._mapped:
            return [self[at if type(at) is int else self._position(at)] for at in indices]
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
        """All the records, a few at a time."""
        step = max(min(_PAGE_RECORDS, _PAGE_BYTES * self._length // self.nbytes), 1)
        return (slice(start, start + step) for start in range(0, self._length, step))

    def _position(self, index: Any) -> int:
        if not hasattr(index, "__index__") or index_values.is_array(index):
            raise InvalidIndex(f"a record's position is an integer, not {quote(index)}")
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
            values += some or [self._download_large(int(wanted[0]))]
        return values

    def _download_large(self, position: int) -> Any:
        start, end = self._offsets[position : position + 2].tolist()
        packed = self._data[start:end].numpy(copy=True)
        return self._codec.decode(packed.data, f"record {position} of {self.name!r}")


def is_many(index: object) -> bool:
    """A list or an array of positions. To NumPy, a tuple would index several dimensions."""
    return index_values.is_array(index) and not isinstance(index, tuple)
