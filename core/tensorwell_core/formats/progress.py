"""A progress bar for streams, shown only to a person at a terminal."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeVar, cast

import numpy as np

from tensorwell_core.stream import Chunk, Stream

Streams = TypeVar("Streams", bound=Stream | Mapping[str, Stream])


@contextmanager
def with_progress(contents: Streams, label: str) -> Iterator[Streams]:
    """The same contents, ties included, which move a bar on stderr as they are read."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield contents
        return

    from rich import console, progress  # slow to import

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    members = cast(
        "Mapping[str, Stream]", {"": contents} if isinstance(contents, Stream) else contents
    )
    distinct = set(members.values())
    task = bar.add_task(label, total=sum(stream.layout.nbytes for stream in distinct))
    counted = {stream: _counted(stream, partial(bar.advance, task)) for stream in distinct}
    wrapped = {key: counted[stream] for key, stream in members.items()}
    with bar:
        yield cast("Streams", wrapped[""] if isinstance(contents, Stream) else wrapped)


def _counted(stream: Stream, advance: Callable[[int], None]) -> Stream:
    furthest = 0  # a stream that is read twice counts once

    def chunks() -> Iterator[Chunk]:
        nonlocal furthest
        position = 0
        for chunk in stream.chunks():
            position += len(chunk)
            if position > furthest:
                advance(position - furthest)
                furthest = position
            yield chunk

    def read_into(memory: memoryview) -> None:
        stream.pour(np.frombuffer(memory, np.uint8))
        advance(stream.layout.nbytes - furthest)

    return Stream(stream.layout, chunks, stream.position, read_into if stream.read_into else None)
