"""The first contents of a table's storage, written before anyone else can see it."""

from collections.abc import Iterator, Mapping

import numpy as np

from tensorwell_core import arrays
from tensorwell_core.blueprint import Painter
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.kernels import copying
from tensorwell_core.stream import Chunk, Stream, in_reading_order
from tensorwell_core.table import placement
from tensorwell_core.table.manifest import Manifest
from tensorwell_core.table.readers import Readers
from tensorwell_core.table.ring import Ring
from tensorwell_core.table.spec import Spec
from tensorwell_core.table.values import Checker


def empty(spec: Spec) -> Painter:
    def paint(memory: Array, zeroed: bool) -> None:
        if not zeroed:
            copying.fill(memory, b"\0")
        placement.lay_out(memory, spec)

    return paint


def restored(manifest: Manifest, sources: Mapping[str, Array | Stream]) -> Painter:
    """`sources` are as `Manifest.layouts` describes them."""
    layouts = manifest.layouts()
    for key in layouts.keys() | sources.keys():
        source = sources.get(key)
        found = source.layout if isinstance(source, Stream) else None
        if isinstance(source, np.ndarray):
            found = arrays.layout_of(source)
        if found is None or found != layouts.get(key):
            raise InvalidArgument(f"{quote(key)} is not as the table's description has it")

    def paint(memory: Array, zeroed: bool) -> None:
        empty(manifest.spec)(memory, zeroed)
        parts = placement.Parts.of(memory)
        parts.header[placement.FLOOR] = manifest.first_id
        parts.header[placement.HEAD] = manifest.first_id + manifest.length
        parts.header.view("float64")[placement.HIGHEST_PRIORITY] = manifest.highest_priority
        # Each row gets the slot that it had, so that a seed draws the same rows as before.
        ring = Ring(parts)
        pieces = ring.pieces(ring.held())
        targets = dict(zip(layouts, [*parts.columns, parts.levels[0]], strict=True))
        for key, source in in_reading_order(sources).items():
            target = targets[key]
            if isinstance(source, Stream):
                _pour(source, [arrays.as_bytes(target[slots]) for slots, _ in pieces])
            else:
                copying.copy_many([(target[slots], source[rows]) for slots, rows in pieces])
        Checker(manifest.spec).priorities(parts.levels[0], len(parts.levels[0]))
        ring.repair()
        Readers(parts, lambda seat: False).restore(manifest.readers)

    return paint


def _pour(source: Stream, pieces: list[Array]) -> None:
    """Into one run of bytes, or into two where the rows wrap around."""
    if len(pieces) == 1:
        source.pour(pieces[0])
        return
    first, second = pieces

    def beyond_first() -> Iterator[Chunk]:
        room = first
        for chunk in source.chunks():
            data = np.frombuffer(chunk, np.uint8)
            fitting = min(len(data), len(room))
            copying.copy(room[:fitting], data[:fitting])
            room = room[fitting:]
            yield data[fitting:].data

    copying.pour(second, beyond_first())
