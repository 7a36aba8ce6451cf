"""The first contents of a table's storage, written before anyone else can see it."""

from collections.abc import Mapping

import numpy as np

from tensorwell_core import arrays
from tensorwell_core.blueprint import Painter
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.kernels import copying
from tensorwell_core.stream import Stream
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
        parts.header[[placement.BASE, placement.FLOOR]] = manifest.first_id
        parts.header[placement.HEAD] = manifest.first_id + manifest.length
        parts.header.view("float64")[placement.HIGHEST_PRIORITY] = manifest.highest_priority
        targets = dict(zip(layouts, [*parts.columns, parts.levels[0]], strict=True))
        for key in sorted(sources, key=lambda key: getattr(sources[key], "position", 0)):
            source, target = sources[key], targets[key][: manifest.length]
            if isinstance(source, Stream):
                source.pour(arrays.as_bytes(target))
            else:
                copying.copy(target, source)
        Checker(manifest.spec).priorities(parts.levels[0], len(parts.levels[0]))
        Ring(parts).repair()
        Readers(parts, lambda seat: False).restore(manifest.readers)

    return paint
