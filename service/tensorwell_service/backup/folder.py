"""The folder that backups go into.

Each backup is a subfolder, `backup-000007`, which has that name only once it is whole and on the
disk. Until then it is `backup-000007.partial`. Its `stores` folder has an empty file for the store
that it was made of, and for each that it was restored into. Only their backups may remove it: any
other store may lack its data.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tensorwell_core.errors import Conflict
from tensorwell_core.formats.paths import sync, sync_directory

_WHOLE = re.compile(r"backup-(\d{6,18})", re.ASCII)
_PARTIAL = ".partial"
_STORES = "stores"
_SYNCS_AT_ONCE = 32


@contextmanager
def locked(folder: Path, *, to_write: bool) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if to_write else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"another backup or restore is using {folder}") from None
        yield
    finally:
        os.close(descriptor)


def is_backup(path: Path) -> bool:
    return _WHOLE.fullmatch(path.name) is not None and (path / _STORES).is_dir()


def whole_backups(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.iterdir() if _WHOLE.fullmatch(path.name)), key=_number)


def partial_backups(folder: Path) -> list[Path]:
    return [path for path in folder.glob(f"*{_PARTIAL}") if _WHOLE.fullmatch(path.stem)]


def was_in(backup: Path, store_id: str) -> bool:
    return (backup / _STORES / store_id).exists()


def note_store(backup: Path, store_id: str) -> None:
    (backup / _STORES).mkdir(exist_ok=True)
    (backup / _STORES / store_id).touch()


@contextmanager
def adding_backup(folder: Path, store_id: str) -> Iterator[tuple[Path, Path]]:
    """Where to write, and what that will be called if the block succeeds."""
    for leftover in partial_backups(folder):
        shutil.rmtree(leftover)
    whole = folder / f"backup-{max(map(_number, whole_backups(folder)), default=0) + 1:06}"
    partial = whole.with_suffix(_PARTIAL)
    partial.mkdir(0o700)  # it holds all of the store's data
    try:
        note_store(partial, store_id)
        yield partial, whole
        _sync(partial)
        partial.rename(whole)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    sync_directory(folder)
    sync_directory(folder.parent)


def remove(backup: Path) -> None:
    shutil.rmtree(backup.rename(backup.with_suffix(_PARTIAL)))


def _number(backup: Path) -> int:
    return int(backup.name.removeprefix("backup-"))


def _sync(backup: Path) -> None:
    """All at the end, and many at once, so that they share the file system's commits."""
    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
        list(threads.map(sync, [*backup.rglob("*"), backup]))
