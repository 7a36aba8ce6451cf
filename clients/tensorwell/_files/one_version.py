"""Reading one version of a named tensor at a disk's pace, without holding up its writers."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from tensorwell_core.backend import Backend
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import contiguous
from tensorwell_core.memory import host
from tensorwell_core.operations import entries
from tensorwell_core.stream import Chunk, Stream

# A download cannot tell whether a writer waits, so after this long it assumes that one does.
_PATIENCE_SECONDS = 0.25


@contextmanager
def reading_named(backend: Backend, handle: Handle) -> Iterator[tuple[Handle, Stream]]:
    """The elements, and a handle with the layout and attributes that go with them.

    A read by handle misses growth, and one by name may get a replacement, so it tries each in turn.
    """
    name = str(handle.name)
    by_name = handle.storage.keeper is None
    while True:
        with reading(backend, handle, by_name=by_name) as stream:
            now = backend.run(entries.Find(name=name))
            if now is None or now.bound != handle.bound:
                if not by_name:
                    yield handle, stream
                    return
            elif by_name or now.layout == handle.layout:
                if now.layout.shape != stream.layout.shape:
                    now.layout = contiguous(now.layout.dtype, stream.layout.shape)
                yield now, stream
                return
        if by_name:
            handle = backend.run(entries.Get(name=name))
        by_name = not by_name


@contextmanager
def reading(backend: Backend, handle: Handle, *, by_name: bool = False) -> Iterator[Stream]:
    """Writers go on after the last chunk, or once the rest has been copied to private memory."""
    with ExitStack() as opened:
        stream = opened.enter_context(backend.reading(str(handle.name) if by_name else handle))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        blocks_a_writer = stream.blocks_a_writer or (lambda: time.monotonic() > deadline)

        def chunks() -> Iterator[Chunk]:
            shared, left = stream.chunks(), stream.layout.nbytes
            for chunk in shared:
                yield chunk
                left -= len(chunk)
                if left and blocks_a_writer() and left <= host.memory_room().free:
                    copying.pour(rest := np.empty(left, np.uint8), shared)
                    opened.close()
                    yield from copying.chunks(rest)
            opened.close()

        yield stream if handle.storage.frozen else Stream(stream.layout, chunks)
