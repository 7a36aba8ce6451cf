"""The disk device's directory, which outlives the store.

Each storage is a safetensors file there, and each name a small JSON record under `names/`. The
catalog notes which records are behind, and `settle` writes them outside the catalog's lock, since
syncing is slow. Whoever comes next finishes what a killed process left. A new store adopts the
records that it finds.
"""

import fcntl
import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorwell_core import documents
from tensorwell_core.errors import Conflict, InvalidArgument, TensorwellError
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.limits import MiB
from tensorwell_core.memory import descriptors, locks, pages
from tensorwell_core.names import Binding
from tensorwell_core.store import tables
from tensorwell_core.store.catalog import Catalog
from tensorwell_core.store.directory import Directory, StrPath
from tensorwell_core.store.namespace import Namespace
from tensorwell_core.store.pins import pin_of
from tensorwell_core.store.schema import SELECT_UNNAMED, to_handle

FORMAT_VERSION = 1

_OUR_FILE = re.compile(r"[\w.-]+\.tw-[0-9a-f]{16}\.safetensors")
# Space set aside so that a tensor that fitted can also be named.
_BALLAST_BYTES = MiB


class Disk:
    def __init__(self, catalog: Catalog, namespace: Namespace) -> None:
        self._catalog = catalog
        self._namespace = namespace
        self._root = Path(catalog.directory / "disk")  # a link, so that every process finds it
        self._records = self._root / "names"
        catalog.recoveries.append(self.remove_strays)

    @property
    def is_used(self) -> bool:
        return bool(self._catalog.board.disk_adopted)

    @property
    def is_reachable(self) -> bool:
        return not self.is_used or self._records.is_dir()

    def use(self, path: StrPath) -> None:
        directory = Directory(os.path.realpath(os.path.expanduser(path)))
        directory.make_folder("names")
        if not (self.is_used and self._root.exists() and self._root.samefile(directory.path)):
            self._catalog.write(self._adopt, directory)

    def new_file(self, label: str) -> str:
        if not self.is_used:
            raise InvalidArgument(
                "the disk device needs a directory: disk_dir=, --disk-dir or TENSORWELL_DISK_DIR"
            )
        if not self.is_reachable:
            raise TensorwellError("the disk directory is missing: is it mounted at the same path?")
        with pages.reporting_full(str(self._root), _BALLAST_BYTES):
            Directory(str(self._root)).make_file(".ballast", bytes(_BALLAST_BYTES))
        readable = re.sub(r"[^A-Za-z0-9_.-]", "_", label)[:120].lstrip(".-") or "tensor"
        return f"{readable}.tw-{os.urandom(8).hex()}.safetensors"

    def flush(self, handle: Handle) -> None:
        with pin_of(handle).opened() as fd, pages.reporting_full(str(self._root), 0):
            os.fsync(fd)  # this also writes the pages that were changed through mappings

    def settle(self) -> bool:
        """Make the records durable and equal to the catalog. Says whether any were behind."""
        if not (self.is_used and self._catalog.rows("SELECT 1 FROM unsettled LIMIT 1")):
            return False
        with locks.KeyLock(descriptors.open_file(self._catalog.directory / "claims")) as lock:
            locks.poll(lambda: lock.try_acquire("disk"), self._catalog.lock_timeout, "the disk")
            changes = self._catalog.rows("SELECT change, name FROM unsettled ORDER BY change")
            for name in {name for _, name in changes}:
                self._write_record(name)
            _sync(self._records)
            if changes:
                sql = "DELETE FROM unsettled WHERE change <= ?"
                self._catalog.write(self._catalog.rows, sql, (changes[-1][0],))
        return True

    def remove_strays(self) -> int:
        """Remove files of ours that no row, record or process has."""
        if not (self.is_used and self.is_reachable):
            return 0
        rows = self._catalog.rows("SELECT file FROM storages WHERE file IS NOT NULL")
        strays = set(filter(_OUR_FILE.fullmatch, os.listdir(self._root))) - {f for (f,) in rows}
        if strays:
            strays -= {record["storage"]["file"] for record in self._read_records()}
        return sum(_remove_unpinned(self._root / name) for name in strays)

    def _write_record(self, name: str) -> None:
        path = self._records / f"{hashlib.sha256(name.encode()).hexdigest()}.json"
        record = self._describe(name)
        if record is None:
            path.unlink(missing_ok=True)
            return
        _sync(self._root / record["storage"]["file"])
        _sync(self._root)
        try:
            self._replace(path, json.dumps(record))
        except OSError as error:
            if not pages.is_full(error):
                raise
            (self._root / ".ballast").unlink(missing_ok=True)
            with pages.reporting_full(str(self._root), _BALLAST_BYTES):
                self._replace(path, json.dumps(record))

    def _replace(self, path: Path, text: str) -> None:
        draft = self._records / "draft"
        draft.unlink(missing_ok=True)
        draft.write_text(text, encoding="utf-8")
        self._catalog.directory.share(str(draft))
        _sync(draft)
        draft.replace(path)

    def _describe(self, name: str) -> dict[str, Any] | None:
        while (handle := self._namespace.find(name)) and handle.storage.file is not None:
            rows = self._catalog.rows(SELECT_UNNAMED + "WHERE id = ?", (handle.storage.id,))
            group = tables.select_group(self._catalog, handle) if handle.role == "group" else None
            if not rows or (handle.role == "group" and group is None):
                continue  # replaced meanwhile
            entry = documents.of_group(group) if group else documents.of_handle(handle)
            storage = documents.of_handle(to_handle(rows[0]))
            return {"format": FORMAT_VERSION, "storage": storage, "entry": entry}
        return None

    def _read_records(self) -> list[dict[str, Any]]:
        records = []
        for path in self._records.glob("*.json"):
            try:
                record = json.loads(path.read_bytes())
            except FileNotFoundError:
                continue
            except ValueError as error:
                raise TensorwellError(
                    f"names/{path.name} in the disk directory is damaged"
                ) from error
            if record["format"] != FORMAT_VERSION:
                raise TensorwellError("a newer Tensorwell wrote this disk directory: upgrade")
            records.append(record)
        return records

    def _adopt(self, directory: Directory) -> None:
        catalog = self._catalog
        if catalog.rows("SELECT 1 FROM storages WHERE file IS NOT NULL LIMIT 1"):
            if self._root.exists() and self._root.samefile(directory.path):
                catalog.board.disk_adopted = True  # its adopter was killed, or has just finished
                return
            raise Conflict("this store has tensors in another disk directory; delete them first")
        catalog.board.disk_adopted = False
        self._root.unlink(missing_ok=True)
        self._root.symlink_to(directory.path)
        records = self._read_records()
        versions = [record["entry"]["version"] for record in records]
        catalog.board.counter = max([catalog.board.counter, *versions])
        ids: dict[str, int] = {}
        for record in records:
            root = documents.to_handle(record["storage"])
            file = record["storage"]["file"]
            if file not in ids:
                ids[file] = root.storage.id = catalog.board.next_number()
                size = root.storage.start + root.storage.capacity
                tables.insert_storage(
                    catalog, root.storage, root.layout, size, 0, deterministic=True
                )
            self._adopt_name(record["entry"], ids[file])
        catalog.rows("DELETE FROM unsettled")
        catalog.effects.on_commit.append(self._finish_adoption)

    def _adopt_name(self, entry: dict[str, Any], storage_id: int) -> None:
        found = documents.to_group(entry) if "members" in entry else documents.to_handle(entry)
        handle = found.whole if isinstance(found, GroupHandle) else found
        handle.storage.id = storage_id
        tables.add_name(self._catalog, storage_id)
        try:
            if isinstance(found, GroupHandle):
                self._namespace.bind_group(Binding(entry["name"]), found)
            else:
                self._namespace.bind(Binding(entry["name"]), found)
        except TensorwellError as error:
            raise Conflict(f"the disk directory also has {entry['name']!r}: {error}") from error

    def _finish_adoption(self) -> None:
        self._catalog.board.disk_adopted = True
        self.remove_strays()


def _sync(path: Path) -> None:
    with suppress(FileNotFoundError):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)


def _remove_unpinned(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if locks.try_flock(file.fileno(), fcntl.LOCK_EX):
            path.unlink()
            return True
    return False
