"""Who keeps storages alive: processes by their pins, and leases and the cluster by their holds."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import TypeAlias

from tensorwell_core.errors import NotFound
from tensorwell_core.handle import Holder
from tensorwell_core.memory import holders as processes
from tensorwell_core.rights import Rights
from tensorwell_core.store.index.schema import StorageRecord
from tensorwell_core.store.leases import LOAN
from tensorwell_core.store.local import LocalStore

Storages: TypeAlias = dict[int, StorageRecord]

_UNSEEN = Holder("unseen")


def holders(store: LocalStore, rights: Rights, name: str | None) -> list[Holder]:
    """Those that keep the most without a name come first."""
    store.tidy()
    storages = _of_name(store, name) if name else _within_reach(store, rights.prefix)
    kept: dict[Holder, set[int]] = defaultdict(set)
    for lease, storage_id in store.holds.all():
        if storage_id in storages:
            kept[_of_lease(lease, rights)].add(storage_id)
    for process, ids in _pins(store, storages, probes_named=name is not None).items():
        kept[_UNSEEN if rights.prefix else process] |= ids
    found = []
    for holder, ids in kept.items():
        its = [storages[storage_id] for storage_id in ids]
        nbytes = sum(storage.size for storage in its)
        unnamed = sum(storage.size for storage in its if not storage.names)
        found.append(replace(holder, storages=len(its), nbytes=nbytes, unnamed=unnamed))
    return sorted(found, key=lambda holder: (-holder.unnamed, -holder.nbytes, repr(holder)))


def _of_name(store: LocalStore, name: str) -> Storages:
    entry = store.lookup.entry(name)
    if entry is None:
        raise NotFound(f"nothing is named {name!r}; leave the name out to see what is held")
    return {kept.storage.id: kept.storage for kept in (entry, *store.index.history(name))}


def _within_reach(store: LocalStore, prefix: str) -> Storages:
    accounts = store.index.accounts
    if not prefix:
        return {storage.id: storage for storage in store.audit.storages(on_disk=False)}
    named = (storage for storage, _ in accounts.references(prefix))
    return {storage.id: storage for storage in (*named, *accounts.temporaries(prefix))}


def _of_lease(lease: str | None, rights: Rights) -> Holder:
    """Whoever knows a lease's id can end it, so a reader is not told its last, random part."""
    if lease is None:
        return _UNSEEN if rights.prefix else Holder("cluster")
    prefix, _, lease_id = lease.removeprefix(LOAN).rpartition("\t")
    if rights.prefix not in ("", prefix):
        return _UNSEEN
    if lease.startswith(LOAN):
        return Holder("transit", prefix=prefix)
    shown = lease_id.rpartition(":")[0] if rights.read_only else lease_id
    return Holder("lease", lease=shown, prefix=prefix)


def _pins(store: LocalStore, storages: Storages, *, probes_named: bool) -> dict[Holder, set[int]]:
    """The kernel tells that a file is pinned even where /proc does not tell by whom."""
    found = _seen_pins(store, storages)
    seen = set().union(*found.values())
    unseen = {
        storage.id
        for storage in storages.values()
        if storage.id not in seen
        and (probes_named or not storage.names)
        and store.pins.is_pinned(storage)
    }
    if unseen:  # it may have been pinned only after the first look, or only for a moment
        found = _seen_pins(store, storages)
        unseen.difference_update(*found.values())
        if still := {key for key in unseen if _is_still_pinned(store, storages[key])}:
            found[_UNSEEN] = still
    return found


def _is_still_pinned(store: LocalStore, storage: StorageRecord) -> bool:
    return store.index.storage(storage.id) is not None and store.pins.is_pinned(storage)


def _seen_pins(store: LocalStore, storages: Storages) -> dict[Holder, set[int]]:
    """Containers mount the store at different paths, but those all end alike."""
    folder = f"/store-{store.id}/storages"
    by_file = {storage.file or str(storage.number): key for key, storage in storages.items()}
    found = {}
    for process, paths in processes.files_in_use():
        files = (os.path.split(path) for path in paths)
        ours = (file for parent, file in files if parent.endswith(folder) or not file.isdecimal())
        used = {by_file[file] for file in ours if file in by_file}
        # A mapping that pins nothing can outlast its storage, whose file another then gets.
        if ids := {key for key in used if store.pins.is_pinned(storages[key])}:
            found[Holder("process", pid=process.pid, command=process.command)] = ids
    return found
