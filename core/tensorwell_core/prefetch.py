"""A group's small members in few reads, since each read may be a round trip."""

from bisect import bisect_right
from collections import Counter

from tensorwell_core import arrays
from tensorwell_core.backend import Backend
from tensorwell_core.dtypes import Array
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.lazy import cached_attribute
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.operations.records import OFFSETS, RECORDS

_SMALL_BYTES = 256 * KiB
_RUN_BYTES = 4 * MiB
# Members that are asked for out of order come back to a run, and are then better read alone.
_MOST_READS_OF_A_RUN = 3


class Prefetcher:
    """Reads a small member together with its small neighbours, and keeps the latest such run.

    A group of up to `whole_bytes` is one run. It does not keep the group alive.
    """

    def __init__(self, group: GroupHandle, whole_bytes: int = 0) -> None:
        self._whole, self._members = group.whole.detached(), group.members
        self._whole_bytes = whole_bytes
        self._reads = Counter[range]()
        self._latest: tuple[range, Array] | None = None

    def array(self, source: Handle, backend: Backend) -> Array | None:
        """The elements of a member or a view, read-only, unless they are better read alone."""
        layout, start = source.layout, source.storage.start - self._whole.storage.start
        first = start + layout.offset * layout.dtype.itemsize
        index = bisect_right(self._runs, first, key=lambda run: run.start) - 1
        if index < 0 or not layout.numel:
            return None
        run, latest = self._runs[index], self._latest
        if start + layout.end > run.stop or layout.nbytes > len(run):  # the latter, if expanded
            return None
        if latest is None or latest[0] != run:
            if self._reads[run] == _MOST_READS_OF_A_RUN:
                return None
            whole = self._whole.detached()
            whole.storage.keeper = source.storage.keeper
            memory = backend.read(whole.view(whole.layout), (slice(run.start, run.stop, 1),), None)
            self._reads[run] += 1
            self._latest = latest = run, arrays.read_only(memory)
        return arrays.view(latest[1], layout, start - run.start)

    @cached_attribute
    def _runs(self) -> list[range]:
        # Of records, only those that are asked for may move.
        alone = {it.start for key, it in self._members.items() if key.endswith((RECORDS, OFFSETS))}
        if (nbytes := self._whole.layout.nbytes) <= self._whole_bytes and not alone:
            return [range(nbytes)]
        runs: list[range] = []
        is_open = False
        spans = {(start, start + layout.nbytes) for layout, start in self._members.values()}
        for start, stop in sorted(spans):
            if stop - start > _SMALL_BYTES or start in alone:
                is_open = False
            elif is_open and stop - runs[-1].start <= _RUN_BYTES:
                runs[-1] = range(runs[-1].start, stop)
            else:
                runs.append(range(start, stop))
                is_open = True
        return runs
