"""The statements that more than one part of the store needs."""

from tensorwell_core.handle import GroupHandle, Handle, Member, Storage
from tensorwell_core.layout import Layout
from tensorwell_core.store.catalog import Catalog
from tensorwell_core.store.schema import decode_layout, encode_layout, encode_seed

# "0" follows "/", so this range is everything under a prefix.
UNDER_PREFIX = "name > ?1 || '/' AND name < ?1 || '0'"
_INSERT_NAME = "INSERT OR REPLACE INTO names VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"


def insert_storage(
    catalog: Catalog,
    storage: Storage,
    layout: Layout,
    size: int,
    names: int,
    *,
    deterministic: bool,
) -> None:
    catalog.rows(
        "INSERT INTO storages VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?, ?, ?, ?, 0, 0)",
        (
            storage.id,
            storage.device.name,
            storage.dynamism,
            storage.capacity,
            int(storage.allocated),
            int(storage.frozen),
            storage.start,
            encode_seed(storage.seed),
            storage.file,
            encode_layout(layout),
            layout.nbytes,
            int(deterministic),
            size,
            names,
        ),
    )


def add_name(catalog: Catalog, storage_id: int) -> None:
    catalog.rows("UPDATE storages SET names = names + 1 WHERE id = ?", (storage_id,))


def unsettle(catalog: Catalog, name: str | None, storage_id: int) -> None:
    """Note that the name's record in the disk directory is behind."""
    row = (catalog.board.next_number(), name, storage_id)
    catalog.rows("INSERT INTO unsettled VALUES (?, ?, ?)", row)


def raise_version(catalog: Catalog, storage_id: int) -> None:
    sql = "UPDATE storages SET written = ? WHERE id = ?"
    catalog.rows(sql, (catalog.board.next_number(), storage_id))


def insert_name(catalog: Catalog, handle: Handle, key: str | None = None) -> None:
    storage = handle.storage
    window = (storage.start, storage.capacity) if storage.frozen else (None, None)
    layout = encode_layout(handle.layout)
    row = (handle.name, storage.id, layout, handle.bound, handle.role, handle.expires, *window, key)
    catalog.rows(_INSERT_NAME, row)


def insert_members(catalog: Catalog, group: GroupHandle) -> None:
    whole, storage = group.whole, group.whole.storage
    binding = (whole.bound, "member", whole.expires)
    rows = [
        (
            f"{whole.name}/{key}",
            storage.id,
            encode_layout(layout),
            *binding,
            storage.start + start,
            layout.end,
            position,
        )
        for position, (key, (layout, start)) in enumerate(group.members.items())
    ]
    catalog.execute_many(_INSERT_NAME, rows)


def select_group(catalog: Catalog, whole: Handle) -> GroupHandle | None:
    """The members of the version that `whole` names, or None if it has been replaced."""
    rows = catalog.rows(
        "SELECT substr(name, length(?1) + 2), layout, window_start - ?3, detail, role FROM names "
        f"WHERE (name = ?1 OR {UNDER_PREFIX}) AND bound = ?2 ORDER BY role, detail",
        (whole.name, whole.bound, whole.storage.start),
    )
    if not rows:
        return None
    members = {row[0]: Member(decode_layout(row[1]), row[2]) for row in rows[1:]}
    return GroupHandle(whole, members, key=rows[0][3])
