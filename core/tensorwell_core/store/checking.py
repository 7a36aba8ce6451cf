"""Verifying a store, and taking back what has no owner. Others may use the store meanwhile."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from tensorwell_core.errors import TensorwellError
from tensorwell_core.sizes import format_size
from tensorwell_core.store.catalog import DAMAGED, Catalog
from tensorwell_core.store.site import Site

_RECOUNT = """
SELECT id, ifnull(n.total, 0), ifnull(h.total, 0) FROM storages
LEFT JOIN (SELECT storage, count(*) AS total FROM names WHERE role != 'member' GROUP BY storage) n
    ON n.storage = id
LEFT JOIN (SELECT storage, count(*) AS total FROM holds GROUP BY storage) h ON h.storage = id
WHERE names != ifnull(n.total, 0) OR holds != ifnull(h.total, 0)
"""
_NAMED_FILES = """
SELECT name, role, id, file, (start + capacity) * (allocated AND device != 'meta')
FROM names JOIN storages ON id = storage WHERE role != 'member'
"""
_WITHOUT_STORAGE = "storage NOT IN (SELECT id FROM storages)"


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


def check(site: Site) -> Report:
    """Leases stay, even overdue ones: only a running service knows that a client is gone."""
    catalog = site.catalog
    if not _is_intact(catalog):  # repairs that trusted it could destroy what is left
        return Report(0, 0, 0, 0, [], [f"{DAMAGED.capitalize()}."])

    strays_before = catalog.recovered_bytes
    damaged = catalog.write(_drop_names_without_storage, catalog)
    repaired = catalog.write(lambda: list(_repair(site)))
    if strays := catalog.recovered_bytes - strays_before:
        repaired.append(f"Removed {format_size(strays)} of files that belonged to no tensor.")

    loose = catalog.rows("SELECT id, size FROM storages WHERE names = 0 AND holds = 0")
    site.make_room()
    remaining = {number for (number,) in catalog.rows("SELECT id FROM storages")}
    reclaimed = strays + sum(size for number, size in loose if number not in remaining)

    damaged += _lost_files(site)
    usage = site.usage()
    return Report(usage.tensors, usage.groups, len(remaining), reclaimed, repaired, damaged)


def _is_intact(catalog: Catalog) -> bool:
    try:
        return catalog.rows("PRAGMA integrity_check(1)") == [("ok",)]
    except TensorwellError as error:
        if str(error) == DAMAGED:
            return False
        raise


def _drop_names_without_storage(catalog: Catalog) -> list[str]:
    """No look-up finds such a name, so nobody else could delete it."""
    orphans = f"FROM names WHERE {_WITHOUT_STORAGE}"
    lost = catalog.rows(f"SELECT name, role {orphans} AND role != 'member'")
    catalog.rows(f"DELETE {orphans}")
    return [_lost(name, role, "its storage is not in the catalog") for name, role in lost]


def _repair(site: Site) -> Iterator[str]:
    catalog, board = site.catalog, site.catalog.board
    stale = f"FROM holds WHERE {_WITHOUT_STORAGE} OR lease NOT IN (SELECT id FROM leases)"
    if catalog.rows(f"SELECT 1 {stale} LIMIT 1"):
        catalog.rows(f"DELETE {stale}")
        yield "Released holds that had no lease or no storage."
    if miscounted := catalog.rows(_RECOUNT):
        sql = "UPDATE storages SET names = ?2, holds = ?3 WHERE id = ?1"
        catalog.execute_many(sql, miscounted)
        yield f"Recounted the names and holds of {len(miscounted)} storages."
    charged, counter = board.charged, board.counter
    catalog.recover()
    catalog.raise_counter()
    if board.charged != charged:
        yield f"Corrected the memory in use from {charged} to {board.charged} bytes."
    if board.counter != counter:
        yield "Moved the version counter past every version in use."
    for name in site.disk.unsettle_faulty_records():
        yield f"Wrote the disk directory's record of {name!r} again."


def _lost_files(site: Site) -> Iterator[str]:
    catalog, sees_disk = site.catalog, site.disk.is_reachable
    if not sees_disk:
        yield "The disk directory is missing, or is mounted at another path."
    for name, role, number, file, needed in catalog.rows(_NAMED_FILES):
        if file is not None and not sees_disk:
            continue
        try:
            fault = os.stat(site.pins.path(number, file)).st_size < needed and "cut short"
        except FileNotFoundError:
            fault = "removed"
        # While it has this name, nothing of ours removes or shortens the file.
        still_named = "SELECT 1 FROM names WHERE name = ? AND storage = ?"
        if fault and catalog.rows(still_named, (name, number)):
            yield _lost(name, role, f"its file was {fault} from outside Tensorwell")


def _lost(name: str, role: str, cause: str) -> str:
    kind = "group" if role == "group" else "tensor"
    return f"The {kind} {name!r} is lost: {cause}."
