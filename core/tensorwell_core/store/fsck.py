"""Verifying a store, and taking back what has no owner. Others may use the store meanwhile."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from tensorwell_core.sizes import format_size
from tensorwell_core.store.index.database import DAMAGED
from tensorwell_core.store.local import LocalStore
from tensorwell_core.store.pins import needed_length


@dataclass(frozen=True)
class Report:
    tensors: int
    groups: int
    storages: int
    reclaimed_bytes: int
    """Given back to the host, the pool included."""
    repaired: list[str]
    """What was wrong and is now right. Nothing was lost."""
    damaged: list[str]
    """What is lost. A name whose file is lost stays until it is deleted or put again."""


def check(store: LocalStore) -> Report:
    """Leases stay, even overdue ones: only a running service knows that a client is gone."""
    audit, write = store.audit, store.writer.run
    if not audit.is_intact():  # repairs that trusted it could destroy what is left
        return Report(0, 0, 0, 0, [], [f"{DAMAGED.capitalize()}."])

    strays_before, pooled = store.recovered_bytes, store.header.pool_bytes
    orphans = write(audit.drop_names_without_storage)
    damaged = [_lost(name, kind, "its storage is not in the index") for name, kind in orphans]
    repaired = write(lambda: list(_repair(store)))
    if strays := store.recovered_bytes - strays_before:
        repaired.append(f"Removed {format_size(strays)} of files that belonged to no tensor.")

    loose = store.index.loose(1 << 62)
    store.make_room()
    freed = sum(storage.size for storage in loose if not store.index.storage(storage.id))

    damaged += _faulty_storages(store)
    usage, reclaimed = store.usage(), strays + pooled + freed
    return Report(usage.tensors, usage.groups, len(audit.storages()), reclaimed, repaired, damaged)


def _repair(store: LocalStore) -> Iterator[str]:
    header, audit = store.header, store.audit
    if audit.drop_stale_holds():
        yield "Released holds that had no lease or no storage."
    if miscounted := audit.recount_references():
        yield f"Recounted the names and holds of {miscounted} storages."
    yield from store.quotas.repair()
    charged = header.totals.charged
    store.recover()
    if header.totals.charged != charged:
        yield f"Corrected the memory in use from {charged} to {header.totals.charged} bytes."
    if header.counter < (highest := audit.highest_number()):
        header.start_from_the_clock(highest)
        yield "Moved the version counter past every version in use."
    for name in store.durability.unsettle_faulty_records():
        yield f"Wrote the disk directory's record of {name!r} again."


def _faulty_storages(store: LocalStore) -> Iterator[str]:
    sees_disk = store.disk.is_reachable
    if not sees_disk:
        yield "The disk directory is missing, or is mounted at another path."
    for name, kind, storage in store.audit.named_storages():
        if storage.file is not None and not sees_disk:
            continue
        try:
            is_short = os.stat(store.pins.path(storage)).st_size < needed_length(storage)
            fault = is_short and "cut short"
        except FileNotFoundError:
            fault = "removed"
        # While it has a row, nothing of ours removes or shortens the file.
        if fault and store.index.storage(storage.id):
            yield _lost(name, kind, f"its file was {fault} from outside Tensorwell")
        elif storage.torn or store.versions.abandoned(storage):
            yield (
                f"The {kind} {name!r} may be half written: a process died, or was interrupted, "
                "in the middle of a write. Write all of it again, or accept it with touch_()."
            )


def _lost(name: str, kind: str, cause: str) -> str:
    return f"The {kind} {name!r} is lost: {cause}."
