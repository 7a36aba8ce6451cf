"""The operations of readers. A take that comes as an operation holds its rows under a lease."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, TypedDict, TypeVar

from tensorwell_core.documents import Document
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.context import Context
from tensorwell_core.table import arguments as a
from tensorwell_core.table.operations import GivesRows, OnTable, WaitsOnTable
from tensorwell_core.table.results import Holder, Picked

if TYPE_CHECKING:
    from tensorwell_core.table.mapped import MappedTable

T = TypeVar("T")

_LEASE_SECONDS = 60.0


def new_take() -> int:
    """A fresh number, small enough for every JSON parser."""
    return (int.from_bytes(os.urandom(8)) >> 12) + 1


class _OnReader(OnTable[T]):
    writes: ClassVar[bool] = True

    reader: a.ReaderName
    """The reader's name."""


class CreateReader(_OnReader[None], op="create_reader"):
    """Make a reader that starts at the oldest row, unless there is one of this name."""

    def apply(self, engine: Context, table: "MappedTable") -> None:
        table.create_reader(self.reader)


class RemoveReader(_OnReader[None], op="remove_reader"):
    """Forget a reader, and no longer keep rows for it."""

    def apply(self, engine: Context, table: "MappedTable") -> None:
        table.remove_reader(self.reader)


class Take(_OnReader[Picked], GivesRows, WaitsOnTable[Picked], op="take"):
    """Wait for a row, and give all that are ready, up to `n`, oldest first.

    They are given out again unless `finish` or `renew` names this `take` within `lease` seconds.
    """

    take: a.TakeNumber
    """A number drawn at random. A take that is sent again with it gets the same rows."""
    n: a.Count = 1
    """The most rows to give."""
    lease: f.Ttl = _LEASE_SECONDS
    """Seconds for which the rows are kept."""

    def attempt(self, engine: Context, table: "MappedTable") -> Callable[[], Picked]:
        return partial(table.take, self.reader, self.n, Holder(self.take, self.lease), self.timeout)


class Held(TypedDict):
    """What became of a take."""

    held: bool
    """Whether it still had its rows."""


class _OnTake(_OnReader[bool]):
    take: a.TakeNumber
    """The take's number."""

    def encode(self, result: bool) -> Held:
        return {"held": result}

    def decode(self, document: Document) -> bool:
        return bool(document["held"])


class Finish(_OnTake, op="finish"):
    """Mark a take's rows as done."""

    def apply(self, engine: Context, table: "MappedTable") -> bool:
        return table.settle(self.reader, self.take, done=True)


class GiveBack(_OnTake, op="give_back"):
    """Have a take's rows given out again."""

    def apply(self, engine: Context, table: "MappedTable") -> bool:
        return table.settle(self.reader, self.take, done=False)


class Renew(_OnTake, op="renew"):
    """Keep a take's rows for `lease` seconds from now."""

    lease: f.Ttl = _LEASE_SECONDS
    """Seconds for which the rows are kept."""

    def apply(self, engine: Context, table: "MappedTable") -> bool:
        return table.renew(self.reader, Holder(self.take, self.lease))
