"""Consuming a table's rows, in order."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any

from tensorwell._rows import Rows
from tensorwell._table_handle import TableHandle
from tensorwell_core.errors import InvalidArgument, NotFound
from tensorwell_core.operations import fields
from tensorwell_core.table.results import Holder
from tensorwell_core.table.values import parse_count
from tensorwell_core.table.waiting import Unready

_close = methodcaller("close")


@dataclass(frozen=True)
class Reader:
    """A cursor that the table keeps. Processes that use one name share its rows out."""

    table: TableHandle
    name: str

    def take(self, n: int = 1, timeout: float | None = None, copy: bool = True) -> "Taking":
        """For a `with` block: wait for a row, and give all that are ready, up to `n`.

        They are done when the block ends, and given out again if it raises or its process dies.
        `copy=False` lends the table's own memory, read-only, until then.
        """
        seconds = None if timeout is None else fields.seconds(timeout)
        borrows = copy is not True and not fields.flag(copy)
        if borrows and self.table.when_full != "wait":
            raise InvalidArgument(
                "copy=False needs a table with when_full='wait': others overwrite rows at any time"
            )
        return Taking(self, parse_count(n), seconds, borrows)

    def remove(self) -> None:
        """Make the table forget this reader, and no longer keep rows for it."""
        self.table._check_write()
        with suppress(NotFound):
            self.table._access.remove_reader(self.name)


class _Exit(partial[None]):
    """What a `with` statement calls at its end. Dropping it closes a seat that is still taken.

    Ctrl-C can raise on the way into that call, and a notebook then keeps all that its frame refers
    to. Only the statement refers to this: see Note [Interrupts].
    """

    close_seats: Callable[[], object]
    __del__ = property(attrgetter("close_seats"))


class _ExitProperty(property):
    def __call__(self, taking: "Taking", *error: Any) -> None:
        """`ExitStack` looks `__exit__` up on the class."""
        taking._leave(*error)


class Taking:
    """One `take`."""

    __slots__ = ("_borrows", "_count", "_reader", "_seats", "_timeout")

    def __init__(self, reader: Reader, count: int, timeout: float | None, borrows: bool) -> None:
        self._reader, self._count, self._timeout, self._borrows = reader, count, timeout, borrows
        self._seats: list[Any] = []

    def __enter__(self) -> Rows:
        if self._seats:
            raise InvalidArgument("this take is in progress already: call take() again")
        table, name = self._reader.table, self._reader.name
        table._check_write()
        access = table._access
        self._seats.append(seat := access.seat(name))
        holder = Holder(seat.number, seat.lease_seconds, self._borrows)
        take = partial(access.take, name, self._count, holder, self._timeout)
        try:
            try:
                picked = take()
            except Unready as unready:
                picked = unready.outlast(take, self._timeout, table._check_open)
            rows = table._rows_of(picked)
            rows.attempts, rows.missed = picked.attempts, picked.missed
        except BaseException:
            self.abandon()
            self._seats.clear()
            raise
        return rows

    def abandon(self) -> None:
        """Have the rows given out again, without waiting for anything."""
        for seat in self._seats:
            seat.close()

    def _leave(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        if not self._seats:
            return
        [seat], access = self._seats, self._reader.table._access
        try:
            if seat.closed:  # in a forked child, the rows are not ours
                return
            access.settle(self._reader.name, seat.number, kind is None)
        except BaseException:
            seat.close()
            raise
        finally:
            del self._seats[:]
        access.leave(seat)

    def _make_exit(self) -> Callable[..., None]:
        if self._seats:
            return self._leave
        leave = _Exit(self._leave)
        leave.close_seats = partial(list, map(_close, self._seats))
        return leave

    if TYPE_CHECKING:
        __exit__ = _leave
    else:
        __exit__ = _ExitProperty(_make_exit)
