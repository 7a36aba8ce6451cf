"""Making a backup, and removing those that it supersedes."""

from pathlib import Path
from typing import NamedTuple

from tensorwell_core.errors import Conflict, InvalidArgument
from tensorwell_core.formats.progress import progress_bar
from tensorwell_core.handle import Handle
from tensorwell_service.backup import folder as folders
from tensorwell_service.backup import manifest as m
from tensorwell_service.backup.collector import Collector
from tensorwell_service.backup.files import Writer
from tensorwell_service.backup.whole_store import UNFINISHED, WholeStore


class Made(NamedTuple):
    backup: Path
    manifest: m.Manifest
    kept: dict[Path, str]
    """The earlier backups that remain, and why."""


def back_up(whole: WholeStore, folder: Path, *, skip_disk: bool) -> Made:
    """Add a backup to the folder, and then remove the one that it supersedes."""
    store, backend = whole.store, whole.store._backend

    def is_wanted(found: Handle) -> bool:
        return not (skip_disk and found.storage.device.durable)

    folder.mkdir(parents=True, exist_ok=True)
    with folders.locked(folder, to_write=True):
        listed, earlier = list(whole.names()), folders.whole_backups(folder)
        _check_worth(listed, earlier, backend.store_id)
        listed = list(filter(is_wanted, listed))
        sizes = {found.storage.id: found.layout.nbytes for found in listed}
        with (
            folders.adding_backup(folder, backend.store_id) as (partial, backup),
            progress_bar("backing up", sum(sizes.values())) as advance,
        ):
            collector = Collector(store, Writer(partial, advance))
            manifest = collector.take(listed, lambda: filter(is_wanted, whole.names()))
            manifest.tokens = whole.tokens.hashes()
            manifest.limits = [m.Limit(it.prefix, it.size, it.evict) for it in store.limits()]
            manifest.write(partial)
        kept = _remove_superseded(earlier, backend.store_id, set(manifest.left_out))
    return Made(backup, manifest, kept)


def _remove_superseded(earlier: list[Path], store_id: str, lacking: set[str]) -> dict[Path, str]:
    kept = {}
    for backup in reversed(earlier):
        if not folders.was_in(backup, store_id):
            kept[backup] = "is of a store that this one was not restored from"
        elif lacking and (saved := lacking & _whole_names(backup)):
            kept[backup] = f"has {min(saved)!r}"
            lacking = lacking - saved
        else:
            folders.remove(backup)
    return kept


def _whole_names(backup: Path) -> set[str]:
    try:
        manifest = m.Manifest.read(backup)
    except InvalidArgument:  # it cannot be restored
        return set()
    return set(manifest.names) - set(manifest.left_out)


def _check_worth(listed: list[Handle], earlier: list[Path], store_id: str) -> None:
    if any(found.name == UNFINISHED for found in listed):
        raise Conflict(
            "a restore into this store has not finished: restore again, or give it up with "
            f"`tensorwell rm -r '{UNFINISHED}'`"
        )
    is_empty = all(found.storage.device.durable for found in listed)
    if is_empty and earlier and not folders.was_in(earlier[-1], store_id):
        raise Conflict(
            f"this store has nothing in memory, and was not restored from {earlier[-1]}: restore "
            "that, or back up into another folder"
        )
