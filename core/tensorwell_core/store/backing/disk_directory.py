"""The disk directory's files: a safetensors file for each storage, and a record for each name."""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tensorwell_core import documents
from tensorwell_core.errors import Conflict, TensorwellError, Timeout
from tensorwell_core.formats import paths
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.limits import MiB
from tensorwell_core.memory import descriptors, locks, pages
from tensorwell_core.memory.region import Region
from tensorwell_core.store import permissions
from tensorwell_core.store.directory import Directory, Format, read_note

FORMAT = Format("disk directory", ".format", 2)

_STORAGE_FILE = re.compile(r"[\w.-]+\.tw-([0-9a-f]{6})[0-9a-f]{10}\.safetensors")
# Space set aside so that a tensor that fitted can also be named.
_BALLAST_BYTES = MiB
_HANDOVER_SECONDS = 0.25


class Record(NamedTuple):
    storage: Handle
    """The tensor that the file was made for."""
    entry: Handle | GroupHandle
    history: tuple["Record", ...] = ()
    """The versions before this one, newest first. Format 1 has none."""

    @property
    def named(self) -> Handle:
        return self.entry.whole if isinstance(self.entry, GroupHandle) else self.entry

    def to_document(self) -> documents.Document:
        if isinstance(self.entry, GroupHandle):
            entry = documents.of_group(self.entry)
        else:
            entry = documents.of_handle(self.entry)
        return {
            "storage": documents.of_handle(self.storage),
            "entry": entry,
            "history": [older.to_document() for older in self.history],
        }

    @staticmethod
    def of_document(document: documents.Document) -> "Record":
        storage, entry = documents.to_handle(document["storage"]), document["entry"]
        if not _STORAGE_FILE.fullmatch(document["storage"]["file"]):
            raise ValueError("not a storage's file")
        decode = documents.to_group if "members" in entry else documents.to_handle
        history = tuple(map(Record.of_document, document.get("history", ())))
        return Record(storage, decode(entry), history)


class Records:
    def __init__(self, root: Directory) -> None:
        self._root = root
        self._folder = Path(root / "names")

    def exist(self) -> bool:
        return os.path.isdir(self._folder)

    def create(self) -> None:
        self._root.make_folder("names").make_file("tag", os.urandom(3).hex().encode())
        self._root.make_file(".ballast")

    @property
    def owner(self) -> str | None:
        """The store that adopted them last."""
        return read_note(self._folder, "store")

    def hold(self, seconds: float) -> Region:
        """Keep other stores from adopting them, for as long as the result lives: Note [Pins]."""
        with descriptors.open_file(str(self._folder / "tag")) as file:
            locks.flock(file, fcntl.LOCK_SH, seconds, "the disk directory")
            return Region(file.fileno(), 0, shared=False)

    @contextmanager
    def passing_to(self, owner: str) -> Iterator[None]:
        """Two stores in one disk directory would remove each other's files."""
        with descriptors.open_file(str(self._folder / "tag")) as file:
            try:
                if self.owner != owner:
                    locks.flock(file, fcntl.LOCK_EX, _HANDOVER_SECONDS, "it")
            except Timeout:
                raise Conflict(
                    "another store that is open uses this disk directory: close that store and "
                    "stop its service, or give each store its own"
                ) from None
            yield
            FORMAT.mark(self._root)
            self._root.make_folder("names").make_file("store", owner.encode(), replace=True)

    def new_file(self, label: str) -> str:
        """A name with the tag of these records, since only such a file is ours to remove."""
        with (
            pages.reporting_full(self._root.path, _BALLAST_BYTES),
            descriptors.open_file(self._root.make_file(".ballast")) as ballast,
        ):
            os.posix_fallocate(ballast.fileno(), 0, _BALLAST_BYTES)
        readable = re.sub(r"[^A-Za-z0-9_.-]", "_", label)[:120].lstrip(".-") or "tensor"
        tag = read_note(self._folder, "tag") or os.urandom(3).hex()
        return f"{readable}.tw-{tag}{os.urandom(5).hex()}.safetensors"

    def find(self, name: str) -> Record | None:
        """None if it is missing or damaged."""
        with suppress(TensorwellError):
            return _read(self._path(name))
        return None

    def __iter__(self) -> Iterator[Record]:
        return filter(None, map(_read, sorted(self._folder.glob("*.json"))))

    def write(self, name: str, record: Record) -> None:
        """Its file reaches the disk first. `sync` makes the record itself durable."""
        path = self._root / str(record.storage.storage.file)
        with suppress(FileNotFoundError), descriptors.open_file(path) as file:
            os.fsync(file)
        FORMAT.mark(self._root)
        paths.sync(Path(self._root.path))
        contents = json.dumps(record.to_document()).encode()
        try:
            self._replace(self._path(name), contents)
        except OSError as error:
            if not pages.is_full(error):
                raise
            with suppress(FileNotFoundError):
                os.truncate(self._root / ".ballast", 0)
            self._replace(self._path(name), contents)

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def sync(self) -> None:
        paths.sync(self._folder)

    def remove_strays(self, known: set[str]) -> int:
        """Remove files of ours that are not `known`, recorded or held. Returns their bytes."""
        tag = read_note(self._folder, "tag")
        strays = {match[0] for match in self._storage_files() if match[1] == tag} - known
        try:
            for record in self if strays else ():
                strays -= {str(kept.storage.storage.file) for kept in (record, *record.history)}
        except TensorwellError:  # the damaged record may be the one that names it
            return 0
        return sum(_remove_unpinned(self._root / name) for name in strays)

    def open_to(self, group: int) -> None:
        permissions.open_directory_to(self._root.path, group)
        files = [match[0] for match in self._storage_files()]
        for name in (*files, "names", ".ballast", FORMAT.marker):
            permissions.open_tree_to(self._root / name, group)

    def _storage_files(self) -> Iterator[re.Match[str]]:
        return filter(None, map(_STORAGE_FILE.fullmatch, os.listdir(self._root.path)))

    def _path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()}.json"

    def _replace(self, path: Path, contents: bytes) -> None:
        draft = self._folder / "draft"  # one name will do, since writers take turns
        draft.unlink(missing_ok=True)
        try:
            with descriptors.open_file(str(draft), create=True) as file:
                self._root.ownership.refresh()
                self._root.ownership.give(file.fileno())
                pages.write(file.fileno(), contents)
                os.fsync(file)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _read(path: Path) -> Record | None:
    try:
        return Record.of_document(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError) as error:
        raise TensorwellError(
            f"names/{path.name} in the disk directory is damaged: restore it, or remove it and "
            "lose that name"
        ) from error


def _remove_unpinned(path: str) -> int:
    with suppress(FileNotFoundError, PermissionError), descriptors.open_file(path) as file:
        if locks.try_flock(file.fileno(), fcntl.LOCK_EX):
            os.unlink(path)
            return file.seek(0, os.SEEK_END)
    return 0
