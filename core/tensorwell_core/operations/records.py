"""Reading some of a group's records.

Note [Records]
    Records under KEY are two plain members, so that whatever carries a group carries them.
    `KEY/~records` is their MessagePack, one after the other, and `KEY/~offsets` says where each
    starts and where the last ends. Likewise a state is its arrays and the member `~state`.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from tensorwell_core import dtypes
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, OutOfMemory
from tensorwell_core.handle import Handle
from tensorwell_core.layout import Layout, strided
from tensorwell_core.limits import MAX_BATCH_READ_BYTES, MAX_INDEX_ELEMENTS
from tensorwell_core.operations import fields as f
from tensorwell_core.operations import queries
from tensorwell_core.operations.context import Context
from tensorwell_core.rules import indexing

STATE = "~state"
RECORDS = "/~records"
OFFSETS = "/~offsets"

_ARRAY_32 = b"\xdd"  # in MessagePack, followed by the length
_WORK_OF_A_RECORD = 512  # as much as copying this many bytes


class Encoded(NamedTuple):
    name: str
    kind: Literal["state", "records"]


def encoded_by(member: str) -> Encoded | None:
    """The state or the records that a member of this name is a part of. None for a plain one."""
    name, slash, last = member.rpartition("/")
    if slash + last in (RECORDS, OFFSETS):
        return Encoded(name, "records")
    return Encoded(name, "state") if last == STATE else None


class ReadRecords(queries.Read, op="read_records"):
    """The records of an index as one MessagePack array: as many of them as a batch may read."""

    has_route: ClassVar[bool] = False

    offsets: f.Ref
    """Where each record starts in `tensor`, and where the last ends."""

    def run(self, engine: Context) -> Array:
        data, offsets = engine.resolve(self.tensor), engine.resolve(self.offsets)
        if not (data.storage.frozen and offsets.storage.frozen):
            raise InvalidArgument("records are members of a group")
        picked = positions(self.index, count_records(data.layout, offsets.layout))
        engine.expect_work(len(picked) * data.layout.nbytes // offsets.layout.numel)
        read: Callable[[slice], memoryview]
        engine.expect_work(len(picked) * _WORK_OF_A_RECORD)
        try:
            bounds, memory = engine.array(offsets, "read"), engine.array(data, "read").data
            starts, ends, read = bounds[picked], bounds[picked + 1], memory.__getitem__
        except OutOfMemory:  # a cluster's node with no room for the group asks one that has it
            starts, ends = engine.read(offsets, (np.stack([picked, picked + 1]),), None)
            read = partial(_read_span, engine, data)
        if np.any((starts < 0) | (starts >= ends) | (ends > data.layout.numel)):
            raise InvalidArgument("a record cannot be decoded: its offsets are wrong")
        engine.expect_work(int((ends - starts).sum()))
        count = int(np.cumsum(ends - starts).searchsorted(MAX_BATCH_READ_BYTES - 5, "right"))
        spans = map(slice, starts[:count].tolist(), ends[:count].tolist())
        head = _ARRAY_32 + count.to_bytes(4, "big")
        return np.frombuffer(b"".join([head, *map(read, spans)]), np.uint8)


def _read_span(engine: Context, data: Handle, span: slice) -> memoryview:
    return engine.read(data, (span,), None).data


def count_records(data: Layout, offsets: Layout) -> int:
    kinds = (data.dtype, data.strides, offsets.dtype, offsets.strides)
    if kinds != (dtypes.UINT8, (1,), dtypes.INT64, (1,)) or not offsets.numel:
        raise InvalidArgument("records are a vector of uint8, with offsets in a vector of int64")
    return offsets.numel - 1


def positions(index: indexing.Index | None, length: int) -> Array:
    """Those that one integer, slice or list picks, or else all of them."""
    [item, *more] = index or [slice(None)]
    if more or item is None or item is ... or getattr(item, "ndim", 0) > 1:
        raise InvalidArgument("an index of records is one integer, slice or list of integers")
    [count] = indexing.select(strided(dtypes.UINT8, (length,), (0,)), (item,)).shape or [1]
    if count > MAX_INDEX_ELEMENTS:
        raise InvalidArgument(f"one call reads at most {MAX_INDEX_ELEMENTS} records, not {count}")
    if isinstance(item, slice):
        return np.arange(*item.indices(length))
    wrapped: Array = np.atleast_1d(item) % max(length, 1)
    return wrapped
