"""One version of a table as streams of its own memory, read while others go on adding.

A file has one column after another, so every row must last until the last column is read. The
oldest rows are the next to be displaced, and those alone are copied, some way ahead of the writers.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tensorwell_core import arrays
from tensorwell_core.dtypes import Array
from tensorwell_core.kernels import copying
from tensorwell_core.limits import MiB
from tensorwell_core.stream import Chunk, Stream
from tensorwell_core.table.manifest import PRIORITIES, Manifest
from tensorwell_core.table.results import Overtaken
from tensorwell_core.table.ring import Ring

# How far the copy stays ahead: writers may add this much while one chunk is being written.
_LEAST_LEAD_BYTES = 32 * MiB
_LEAD_SHARE = 16


class Streaming:
    def __init__(
        self, ring: Ring, locked: Callable[..., Any], describe: Callable[[], Manifest], room: int
    ) -> None:
        """It copies at most `room` bytes of rows."""
        self._ring, self._locked = ring, locked
        row_bytes = max(ring.row_bytes, 1)
        self._lead = max(_LEAST_LEAD_BYTES // row_bytes, ring.rows // _LEAD_SHARE, 1)
        capacity = min(ring.rows + self._lead, room // row_bytes)
        # Their pages take no memory until they are written.
        self._copies = [np.empty((capacity, *c.shape[1:]), c.dtype) for c in ring.columns]

        # The first copy comes before the version, whose oldest row may be displaced at once.
        early: range = locked(ring.held)
        self._origin = self._copied_to = early.start
        self._copy_ahead(early, min(early.stop, early.start + capacity))
        self.manifest, self._priorities = locked(lambda: (describe(), ring.priorities(ring.held())))
        first = self.manifest.first_id
        self._ids = range(first, first + self.manifest.length)
        self._copied_to = max(self._copied_to, first)
        self._copy_limit = min(self._ids.stop, early.start + capacity)

    def streams(self) -> dict[str, Stream]:
        """As `Manifest.layouts` describes them. They may raise `Overtaken`."""
        layouts = self.manifest.layouts()
        found = {
            key: Stream(layouts[key], partial(self._chunks, column, copy))
            for key, column, copy in zip(
                self.manifest.spec.fields, self._ring.columns, self._copies, strict=True
            )
        }
        return found | {PRIORITIES: Stream.of(self._priorities)}

    def _chunks(self, column: Array, copy: Array) -> Iterator[Chunk]:
        step, start = max(MiB // max(column[:1].nbytes, 1), 1), self._ids.start
        while start < self._ids.stop:
            self._stay_ahead()
            if start < self._copied_to:
                stop = min(start + step, self._copied_to)
                yield from copying.chunks(copy[start - self._origin : stop - self._origin])
            else:
                stop = min(start + step, self._ids.stop)
                pieces = self._ring.pieces(range(start, stop))
                chunks = [bytes(arrays.as_bytes(column[slots])) for slots, _ in pieces]
                self._check_held(start)
                yield from chunks
            start = stop

    def _stay_ahead(self) -> None:
        start = self._copied_to
        self._copy_ahead(self._locked(self._ring.held), self._copy_limit)
        if self._copied_to > start:
            self._check_held(start)

    def _copy_ahead(self, held: range, limit: int) -> None:
        """The rows below `limit` that `_lead` more rows would displace."""
        ids = range(self._copied_to, min(held.stop + self._lead - self._ring.rows, limit))
        if ids:
            self._ring.copy_range(ids, [copy[ids.start - self._origin :] for copy in self._copies])
            self._copied_to = ids.stop

    def _check_held(self, row_id: int) -> None:
        """After it was copied: see Note [Order of memory in a table]."""
        if self._locked(self._ring.held).start > row_id:
            raise Overtaken(
                "a table dropped rows while it was being saved, and this process has no room to "
                "copy it first: pause its writers"
            )
