"""A group as what goes into a file."""

from collections.abc import Iterator
from functools import partial

from tensorwell_core import arrays, attributes
from tensorwell_core.backend import Backend
from tensorwell_core.formats.contents import Notes
from tensorwell_core.handle import GroupHandle
from tensorwell_core.prefetch import Prefetcher
from tensorwell_core.stream import Chunk, Stream


def group_contents(backend: Backend, group: GroupHandle) -> tuple[dict[str, Stream], Notes]:
    """Tied members get the same stream."""
    prefetcher = Prefetcher(group)

    def chunks(key: str) -> Iterator[Chunk]:
        member = group.member(key)
        if (array := prefetcher.array(member, backend)) is not None:
            yield arrays.as_bytes(array).data
        elif member.layout.nbytes:
            with backend.reading(member) as stream:
                yield from stream.chunks()

    streams = {
        member: Stream(member.layout, partial(chunks, key)) for key, member in group.members.items()
    }
    notes = Notes(attributes.from_text(group.whole.attrs), group.key)
    return {key: streams[member] for key, member in group.members.items()}, notes
