"""A progress bar for streams, shown only to a person at a terminal."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar, cast

import numpy as np

from tensorwell_core.stream import Chunk, ReadAt, Stream

Streams = TypeVar("Streams", bound=Stream | Mapping[str, Stream])
Advance: TypeAlias = Callable[[int], None]


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Advance | None]:
    """What moves a bar on stderr by so many bytes, or None if nobody would see it."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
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
    task = bar.add_task(label, total=total)
    with bar:
        yield partial(bar.advance, task)


@contextmanager
def with_progress(contents: Streams, label: str) -> Iterator[Streams]:
    """The same contents, with a bar of their own."""
    distinct = {contents} if isinstance(contents, Stream) else set(contents.values())
    with progress_bar(label, sum(stream.layout.nbytes for stream in distinct)) as advance:
        yield counted(contents, advance)


def counted(contents: Streams, advance: Advance | None) -> Streams:
    """The same contents, ties included, which move a bar as they are read."""
    if advance is None:
        return contents
    if isinstance(contents, Stream):
        return cast("Streams", _counted(contents, advance))
    wrapped = {stream: _counted(stream, advance) for stream in set(contents.values())}
    return cast("Streams", {key: wrapped[stream] for key, stream in contents.items()})


def _counted(stream: Stream, advance: Advance) -> Stream:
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

    def read_at(read: ReadAt, memory: memoryview, position: int) -> None:
        read(memory, position)
        advance(len(memory))

    return replace(
        stream,
        chunks=chunks,
        read_into=stream.read_into and read_into,
        read_at=stream.read_at and partial(read_at, stream.read_at),
    )
