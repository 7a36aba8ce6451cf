"""Paths on the caller's disk, and files that are replaced whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_IMODE
from typing import BinaryIO

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats import writeback


def check_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidArgument(f"expected the path of a file, not {quote(path)}")
    return Path(os.path.expanduser(os.fsdecode(path)))


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Say which file was wrong."""
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from error.__cause__


def mode_of(path: Path) -> int | None:
    try:
        return S_IMODE(path.stat().st_mode)
    except FileNotFoundError:
        return None


@contextmanager
def replacing(path: Path, mode: int | None) -> Iterator[BinaryIO]:
    """A file that takes the path, durably, if the block succeeds. With no mode, the umask rules."""
    temporary = path.with_name(f".{path.name[:40]}.{os.urandom(8).hex()}.tmp")
    try:
        with writeback.create(temporary, 0o666 if mode is None else mode) as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        sync_directory(path.parent)
    except OSError as error:
        if error.filename and Path(error.filename) == temporary:  # the caller never heard of it
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_directory(directory: Path) -> None:
    if os.access(directory, os.R_OK):  # a drop box can be written to, but not opened
        sync(directory)
