"""A group's members as streams, in few reads: each may be a round trip."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from tensorwell_core import dtypes
from tensorwell_core.backend import Backend
from tensorwell_core.dtypes import Array
from tensorwell_core.formats.contents import Notes
from tensorwell_core.handle import GroupHandle, Member
from tensorwell_core.layout import strided
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.stream import Chunk, Stream

_SMALL_BYTES = 256 * KiB
_RUN_BYTES = 4 * MiB
# Members that are asked for out of order come back to a run, and are then better read alone.
_MOST_READS_OF_A_RUN = 3


def group_contents(backend: Backend, group: GroupHandle) -> tuple[dict[str, Stream], Notes]:
    """All of a group that goes into a file."""
    return member_streams(backend, group), Notes(key=group.key)


def member_streams(backend: Backend, group: GroupHandle) -> dict[str, Stream]:
    """Tied members get the same stream."""
    runs, reads = _runs(group), Counter[range]()
    latest: dict[range, Array] = {}

    def read(run: range) -> Array:
        reads[run] += 1
        window = strided(dtypes.UINT8, (len(run),), (1,), run.start)
        return backend.read(group.whole.view(window), None, None)

    def chunks(key: str) -> Iterator[Chunk]:
        member = group.members[key]
        run = runs.get(member)
        if run and run not in latest and reads[run] < _MOST_READS_OF_A_RUN:
            latest.clear()
            latest[run] = read(run)
        if run and run in latest:
            yield latest[run][member.start - run.start :][: member.layout.nbytes].data
        elif member.layout.nbytes:
            with backend.reading(group.member(key)) as stream:
                yield from stream.chunks()

    streams = {
        member: Stream(member.layout, partial(chunks, key)) for key, member in group.members.items()
    }
    return {key: streams[member] for key, member in group.members.items()}


def _runs(group: GroupHandle) -> dict[Member, range]:
    """For each small member, the bytes that it and its small neighbours span."""
    runs: list[list[Member]] = [[]]
    for member in sorted(set(group.members.values()), key=lambda member: member.start):
        nbytes = member.layout.nbytes
        if nbytes > _SMALL_BYTES or (runs[-1] and member.start - runs[-1][0].start > _RUN_BYTES):
            runs.append([])
        if 0 < nbytes <= _SMALL_BYTES:
            runs[-1].append(member)
    spans: dict[Member, range] = {}
    for run in filter(None, runs):
        spans |= dict.fromkeys(run, range(run[0].start, run[-1].start + run[-1].layout.nbytes))
    return spans
