"""Restoring a backup.

Note [Two steps]

A restore first builds every name under `~restore/`, where nobody looks, and then renames each. So
no name is ever seen with an old version of its history, or with part of its data, and one that
somebody has taken meanwhile is kept. The tensor `~restore` exists from before the first step until
after the second, and says which backup this is and how far it came. While it is there, `backup`
refuses the store, and the next `restore` starts again or finishes the renaming.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import tensorwell as tw
from tensorwell_core.errors import AlreadyExists, Conflict, NotFound, OutOfMemory
from tensorwell_core.formats.progress import progress_bar
from tensorwell_core.limits import MAX_NAME_BYTES
from tensorwell_core.operations import entries
from tensorwell_service.backup import files
from tensorwell_service.backup import folder as folders
from tensorwell_service.backup import manifest as m
from tensorwell_service.backup.builder import Builder
from tensorwell_service.backup.whole_store import UNFINISHED, WholeStore


class Restored(NamedTuple):
    backup: Path
    names: int
    kept: int
    """Names for which the store had something newer."""
    manifest: m.Manifest


def is_in_use(whole: WholeStore) -> bool:
    """Whether it has names in memory, other than after a restore that did not finish.

    Those on the disk device do not count, since a new store has them after a reboot.
    """
    in_memory = (not found.storage.device.durable for found in whole.names())
    return UNFINISHED not in whole.store and any(in_memory)


def restore(whole: WholeStore, backup: Path) -> Restored:
    """See Note [Two steps]."""
    store, backend = whole.store, whole.store._backend
    manifest = m.Manifest.read(backup)
    with backend.claim(UNFINISHED) as is_ours:
        if not is_ours:
            raise Conflict("another restore into this store is running")
        progress = store[UNFINISHED].attrs if UNFINISHED in store else {}
        if "is_built" in progress and progress["created"] != manifest.created:
            raise Conflict(
                f"the restore of {progress['backup']} has not finished: restore that one, or "
                "remove the store"
            )
        if "is_built" not in progress:
            progress = {"backup": str(backup.absolute()), "created": manifest.created}
            _build(whole, backup, manifest, progress)
            store.set_attrs(UNFINISHED, progress | {"is_built": True})
        for limit in manifest.limits:
            store.set_limit(limit.prefix, limit.size, evict=limit.evict)
        restored, kept = _publish(store, manifest)
        whole.tokens.add_hashes(manifest.tokens)
        with suppress(OSError):  # a folder that is read-only gets no later backup either
            folders.note_store(backup, backend.store_id)
        store.delete(UNFINISHED)
    return Restored(backup, restored, kept, manifest)


def _build(whole: WholeStore, backup: Path, manifest: m.Manifest, progress: dict[str, Any]) -> None:
    store, backend = whole.store, whole.store._backend
    store.put(UNFINISHED, [], attrs=progress)  # with no elements, so that a full store fits again
    try:
        backend.run(entries.DeletePrefix(prefix=f"{UNFINISHED}/"))
        with progress_bar("checking", manifest.nbytes) as advance:
            files.verify(backup, manifest.files, advance)
        # A disk directory that has names has outlived the store, and is newer than any backup.
        has_disk = any(it.storage.device.durable for it in whole.names())
        with progress_bar("restoring", manifest.nbytes) as advance:
            builder = Builder(store, backup, manifest, _staged_names(manifest), advance)
            builder.build(skip_disk=has_disk)
    except BaseException:
        with suppress(tw.TensorwellError):  # the marker then stays, as after a kill
            backend.run(entries.DeletePrefix(prefix=f"{UNFINISHED}/"))
            store.delete(UNFINISHED)
        raise


def _publish(store: tw.Store, manifest: m.Manifest) -> tuple[int, int]:
    """Returns how many names it gave, and how many were taken."""
    restored = kept = 0
    for name, staged in _staged_names(manifest).items():
        try:
            if staged != name:
                _rename(store, staged, name)
            restored += 1
        except NotFound:  # it has expired, was left out, or was renamed by an earlier attempt
            pass
        except (AlreadyExists, Conflict):
            kept += 1
    store._backend.run(entries.DeletePrefix(prefix=f"{UNFINISHED}/"))
    return restored, kept


def _rename(store: tw.Store, staged: str, name: str) -> None:
    """A prefix may have been past its limit. That then gives way to this one name, and no more."""
    with suppress(OutOfMemory):
        return store.rename(staged, name)
    nbytes = store.usage(staged).named
    covering = [limit for limit in store.limits() if f"{name}/".startswith(limit.prefix)]
    try:
        for limit in covering:
            store.set_limit(limit.prefix, max(limit.size, limit.used + nbytes), limit.evict)
        store.rename(staged, name)
    finally:
        for limit in covering:
            store.set_limit(limit.prefix, limit.size, limit.evict)


def _staged_names(manifest: m.Manifest) -> dict[str, str]:
    """All are as long, so that none is the prefix of another."""
    names = manifest.names
    digits = len(str(len(names)))
    staged = {name: f"{UNFINISHED}/{number:0{digits}}" for number, name in enumerate(names)}
    for group in manifest.groups:
        if len(staged[group.name]) + 1 + group.longest_key_bytes > MAX_NAME_BYTES:
            staged[group.name] = group.name  # its members' names leave no room for a longer one
    return staged
