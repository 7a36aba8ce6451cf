"""Which rows each reader has given out. Every method runs under the table's lock.

All readers are one small MessagePack record. A change is written beside it and then chosen by a
single store, so a kill leaves the old record or the new.
"""

import time
from collections.abc import Callable

import msgspec

from tensorwell_core.errors import InvalidArgument, NotFound, OutOfMemory
from tensorwell_core.table.limits import MAX_READERS
from tensorwell_core.table.manifest import Progress
from tensorwell_core.table.placement import READERS, RELEASED, Parts
from tensorwell_core.table.results import Holder, ReaderStatus

_NOBODY = 0


class Run(msgspec.Struct, array_like=True, gc=False):
    """Consecutive rows that were given out, and are not done."""

    start: int
    stop: int
    attempts: int
    holder: int = _NOBODY
    until: float = 0.0
    """When the holder's lease ends, on the host's monotonic clock; 0 if it has a seat."""
    borrowed: bool = False
    missed: int = 0
    """What the holder was told, in case it must be told again."""


class _Cursor(msgspec.Struct, array_like=True, gc=False):
    position: int
    runs: list[Run]
    """In the order of their ids."""
    missed: int = 0


_decode = msgspec.msgpack.Decoder(dict[str, _Cursor]).decode
_encode = msgspec.msgpack.Encoder().encode


class Readers:
    def __init__(self, parts: Parts, is_seat_taken: Callable[[int], bool]) -> None:
        self._words = parts.header.data.cast("B").cast("q")
        self._places = [place.data for place in parts.readers]
        self._is_seat_taken = is_seat_taken

    def create(self, name: str, held: range) -> None:
        cursors = self._load()
        if name not in cursors:
            if len(cursors) >= MAX_READERS:
                raise InvalidArgument(f"a table has at most {MAX_READERS} readers")
            cursors[name] = _Cursor(held.start, [])
            self._words[RELEASED] = 0
            self._save(cursors)

    def remove(self, name: str) -> bool:
        """False, with nothing changed, if a live process is reading its rows in place."""
        cursors = self._load()
        if any(run.borrowed and self._is_out(run) for run in _cursor(cursors, name).runs):
            return False
        del cursors[name]
        self._words[RELEASED] = 0
        self._save(cursors)
        return True

    def claim(self, name: str, count: int, holder: Holder, held: range) -> list[Run]:
        """Up to `count` rows, oldest first."""
        cursors = self._load()
        cursor = _cursor(cursors, name)
        if cursor.position < held.start:
            cursor.missed += held.start - cursor.position
            cursor.position = held.start
        given = self._take_returned(cursor, count, holder.number, held) if cursor.runs else []
        for run in given:
            count -= run.stop - run.start
        if count and cursor.position < held.stop:
            given.append(Run(cursor.position, min(cursor.position + count, held.stop), 0))
            cursor.runs.append(given[-1])
            cursor.position = given[-1].stop
        if given:
            until = holder.lease_seconds and time.monotonic() + holder.lease_seconds
            for run in given:
                run.attempts += 1
                run.holder, run.until, run.borrowed = holder.number, until, holder.borrows
            given[0].missed, cursor.missed = cursor.missed, 0
            self._save(cursors)
        return given

    def settle(self, name: str, holder: int, done: bool) -> bool:
        """End a take. Whether it still had its rows."""
        cursors = self._load()
        if (cursor := cursors.get(name)) is None:
            return False
        others = [run for run in cursor.runs if run.holder != holder]
        if len(others) == len(cursor.runs):
            return False
        if done:
            cursor.runs = others
        else:
            for run in cursor.runs:
                if run.holder == holder:
                    run.holder = _NOBODY
        self._save(cursors)
        return True

    def renew(self, name: str, holder: Holder) -> bool:
        """Whether the take still has its rows."""
        cursors = self._load()
        runs = [run for run in _cursor(cursors, name).runs if run.holder == holder.number]
        for run in runs:
            run.until = time.monotonic() + holder.lease_seconds
        self._save(cursors)
        return bool(runs)

    def release(self) -> int:
        """The id below which every reader has done every row; 0 while there is no reader."""
        cursors = self._load().values()
        ends = [cursor.runs[0].start if cursor.runs else cursor.position for cursor in cursors]
        released = self._words[RELEASED] = min(ends, default=0)
        return released

    def statuses(self, held: range) -> dict[str, ReaderStatus]:
        found = {}
        for name, cursor in sorted(self._load().items()):
            ready, taken = held.stop - max(cursor.position, held.start), 0
            for run in cursor.runs:
                if self._is_out(run):
                    taken += run.stop - run.start
                else:
                    ready += max(run.stop - max(run.start, held.start), 0)
            found[name] = ReaderStatus(cursor.position, ready, taken)
        return found

    def progress(self) -> dict[str, Progress]:
        return {
            name: Progress(c.position, [(r.start, r.stop, r.attempts) for r in c.runs], c.missed)
            for name, c in self._load().items()
        }

    def restore(self, readers: dict[str, Progress]) -> None:
        cursors = {
            name: _Cursor(saved.position, [Run(*run) for run in saved.returned], saved.missed)
            for name, saved in readers.items()
        }
        self._save(cursors)

    def _take_returned(self, cursor: _Cursor, count: int, holder: int, held: range) -> list[Run]:
        """Runs that nobody holds, cut to `count` rows. Overwritten ones become missed rows."""
        given, runs = [], []
        for run in cursor.runs:
            if run.holder == holder:  # a take that is sent again, since its answer was lost
                run.holder = _NOBODY
                run.attempts -= 1
                cursor.missed += run.missed
            if not count or self._is_out(run):
                runs.append(run)
                continue
            start = min(max(run.start, held.start), run.stop)
            stop = min(start + count, run.stop)
            cursor.missed += start - run.start
            if start < stop:
                given.append(Run(start, stop, run.attempts))
                runs.append(given[-1])
                count -= stop - start
            if stop < run.stop:
                runs.append(Run(stop, run.stop, run.attempts))
        cursor.runs = runs
        return given

    def _is_out(self, run: Run) -> bool:
        if run.holder == _NOBODY:
            return False
        return time.monotonic() < run.until if run.until else self._is_seat_taken(run.holder)

    def _load(self) -> dict[str, _Cursor]:
        length, side = divmod(self._words[READERS], 2)
        return _decode(self._places[side][:length]) if length else {}

    def _save(self, cursors: dict[str, _Cursor]) -> None:
        record, side = _encode(cursors), ~self._words[READERS] & 1
        if len(record) > len(self._places[side]):
            raise OutOfMemory("the table has no room to note another take until some have ended")
        self._places[side][: len(record)] = record
        self._words[READERS] = 2 * len(record) + side


def _cursor(cursors: dict[str, _Cursor], name: str) -> _Cursor:
    if name not in cursors:
        raise NotFound(f"the table has no reader {name!r}")
    return cursors[name]
