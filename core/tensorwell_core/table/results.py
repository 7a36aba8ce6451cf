"""What a table's calls take and give back: plain values, the same on every path."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Conflict


class Picked(NamedTuple):
    """Some rows."""

    columns: list[Array]
    """An array for each field, in the order of the spec."""
    ids: Array
    """Those of the rows."""
    probabilities: Array | None = None
    """Of a sample: the chance that one draw had of giving each row."""
    attempts: Array | None = None
    """Of a take: how often each row has been given out."""
    missed: int = 0
    """Of a take: the rows that were overwritten before the reader had them."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.columns, self.ids))


@dataclass(frozen=True, slots=True)
class ReaderStatus:
    """How far a reader has come, in rows."""

    position: int
    """The id of the first row that was never given out."""
    ready: int
    """Waiting to be taken, returned ones included."""
    taken: int
    """Given out, and not yet done."""

    @property
    def lag(self) -> int:
        return self.ready + self.taken


@dataclass(frozen=True, slots=True)
class TableStatus:
    """A table at one moment."""

    length: int
    """The rows held."""
    next_id: int
    """Also the number of rows ever added."""
    readers: dict[str, ReaderStatus]
    """By their names."""


class Ticket(NamedTuple):
    """Names one call, however often it is sent.

    A writer that numbers its calls from 1, and makes one at a time, needs a single receipt. Calls
    that are numbered 0 have a writer each, and are kept apart so that they crowd out no others.
    """

    writer: str
    number: int = 0


class Holder(NamedTuple):
    """One take: in a process that maps the table and has this seat, or else under a lease."""

    number: int
    lease_seconds: float = 0.0
    borrows: bool = False
    """Whether it reads the table's own memory."""


class Overtaken(Conflict):
    """Writers displaced a row of a table before it was saved."""
