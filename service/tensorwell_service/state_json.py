"""A state or records for REST and the command line: as stored, or as JSON, with no torch."""

import base64
import json
import math
from itertools import takewhile
from typing import Any

import numpy as np

from tensorwell._codec import Decoder, Tag
from tensorwell._codec.decoder import MALFORMED, explained
from tensorwell_core.backend import Backend
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.limits import MAX_BATCH_READ_BYTES, MAX_JSON_BYTES, MAX_JSON_ELEMENTS
from tensorwell_core.operations.records import OFFSETS, STATE, ReadRecords, count_records, positions
from tensorwell_core.rules import literals, scalars


def packed_state(backend: Backend, group: GroupHandle) -> bytes:
    if STATE not in group.members:
        raise InvalidArgument(f"{group.whole.name!r} is a plain group, not a state")
    return backend.read(group.member(STATE), None, None).tobytes()


def packed_records(backend: Backend, data: Handle, offsets: Handle, index: str | None) -> bytes:
    """All that the index picks, as one MessagePack array."""
    read = ReadRecords.of(tensor=data, offsets=offsets, index=index)
    packed = backend.run(read).tobytes()
    wanted = positions(read.index, count_records(data.layout, offsets.layout))
    if int.from_bytes(packed[1:5]) < len(wanted):
        raise InvalidArgument(
            f"one call reads at most {MAX_BATCH_READ_BYTES} bytes of records; ask for fewer with "
            f"an index, or read the bytes of the tensor {data.name!r}"
        )
    return packed


def to_json(data: bytes, name: str, group: GroupHandle | None = None) -> bytes:
    if len(data) > MAX_JSON_BYTES:
        raise InvalidArgument(
            f"JSON is limited to {MAX_JSON_BYTES} bytes, and this has {len(data)}; ask for "
            "less, or in REST for format=msgpack"
        )
    decoder = _JsonDecoder(group)
    value = decoder.decode(data, repr(name))
    try:
        return json.dumps(decoder.plain(value), separators=(",", ":")).encode() + b"\n"
    except InvalidArgument:
        raise
    except MALFORMED as error:
        raise explained(error, f"as JSON, {name!r}") from None


class _JsonDecoder(Decoder):
    def __init__(self, group: GroupHandle | None) -> None:
        self._group = group
        self._room = MAX_JSON_ELEMENTS

    def member(self, tag: Tag, key: str) -> Any:
        if self._group is None:
            return super().member(tag, key)
        members, name = self._group.members, f"{self._group.whole.name}/{key}"
        if key not in members:
            return {"records": name, "length": members[key + OFFSETS].layout.numel - 1}
        layout = members[key].layout
        return {"tensor": name, "dtype": layout.dtype.name, "shape": layout.shape}

    def tensor(self, array: Array) -> Any:
        return array

    def of_torch(self, tag: Tag, contents: Any) -> Any:
        return contents[0] if tag in (Tag.TENSORDICT, Tag.NON_TENSOR) else contents

    def plain(self, value: Any) -> Any:
        match value:
            case dict():
                return {key: self.plain(item) for key, item in value.items()}
            case list() | tuple():
                return [self.plain(item) for item in value]
            case np.ndarray() | np.generic():
                return self._nested_lists(np.asarray(value))
            case bytes():
                return base64.b64encode(value).decode()
            case float():
                return scalars.to_json(value)
        return value

    def _nested_lists(self, array: Array) -> Any:
        self._room -= math.prod(takewhile(bool, array.shape))  # empty lists count too
        if self._room < 0:
            raise InvalidArgument(
                f"JSON holds at most {MAX_JSON_ELEMENTS} elements of arrays; ask for fewer "
                "records, or in REST for format=msgpack"
            )
        return literals.to_json(array)
