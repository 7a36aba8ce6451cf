"""Names and groups: looking them up, and binding them to storages."""

import sys
import time
from collections.abc import Callable

from tensorwell_core.binding import (
    Kind,
    check_binding,
    check_version,
    expect,
    has_expired,
    in_a_group,
    in_the_way,
    kind_of,
)
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.names import CLUSTER_PREFIX, Binding, ancestors
from tensorwell_core.store import tables
from tensorwell_core.store.catalog import Catalog
from tensorwell_core.store.pins import Pins
from tensorwell_core.store.receipts import Receipts
from tensorwell_core.store.reclaimer import SWEEP_LENGTH, Reclaimer
from tensorwell_core.store.schema import SELECT_HANDLE, Row, to_handle
from tensorwell_core.store.tables import UNDER_PREFIX

_MEMBERS_WITHIN_BALLAST = 200
_RECENT_NAMES = 1024

_SELECT_BY_NAME = SELECT_HANDLE + "WHERE name = ?"
_EXPIRING = "FROM names WHERE expires IS NOT NULL AND role != 'member'"


class Namespace:
    """Whatever changes a name runs inside a transaction."""

    def __init__(
        self,
        catalog: Catalog,
        pins: Pins,
        reclaimer: Reclaimer,
        receipts: Receipts,
        remind: Callable[[], None],
    ) -> None:
        self._catalog = catalog
        self._pins = pins
        self._reclaimer = reclaimer
        self._receipts = receipts
        self._remind = remind
        self._recent: dict[str, tuple[int, list[Row]]] = {}

    def find(self, name: str) -> Handle | None:
        """What a name means now, be it a tensor or a group. The handle keeps nothing alive."""
        handle = self._row(name)
        return None if handle is None or has_expired(handle) else handle

    def describe(self, name: str, kind: Kind = "tensor") -> Handle:
        handle = self.find(name)
        if handle is None:
            self._check_local(name)
        return expect(handle, name, kind)

    def get(self, name: str, kind: Kind = "tensor", *, shared: bool = False) -> Handle:
        """`shared` says which mapping the caller will want first."""
        while True:
            sequence = self._catalog.board.sequence
            handle = self.describe(name, kind)
            handle.check_dtype()
            if self._pins.pin(handle, sequence, shared=shared):
                return handle

    def get_group(self, prefix: str) -> GroupHandle:
        while True:
            if group := self.group_of(self.get(prefix, "group")):
                return group

    def group_of(self, whole: Handle) -> GroupHandle | None:
        """None if that version no longer has the name."""
        return tables.select_group(self._catalog, whole)

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        beyond = prefix + chr(sys.maxunicode)  # not printable, so it follows every name
        rows = self._catalog.rows(
            SELECT_HANDLE + "WHERE name >= max(?1, ?2 || char(1)) AND name < ?3 "
            "AND (role = 'group') = ?4 AND (expires IS NULL OR expires > ?5) "
            "ORDER BY name LIMIT ?6",
            (prefix, after, beyond, kind == "group", time.time(), length),
        )
        return [to_handle(row) for row in rows]

    def check(self, binding: Binding, kind: Kind = "tensor") -> None:
        """Raise what binding would, before any work is spent on the contents."""
        self._displaced(binding, kind)

    def bind(self, binding: Binding, handle: Handle, key: str | None = None) -> None:
        """Give `handle` the name. Its storage's count of names includes this one already."""
        self._catalog.keep_ballast()
        for old in self._displaced(binding, kind_of(handle)):
            self._unbind(old, keep_row=old.name == binding.name)  # the insert replaces it
        handle.name, handle.bound = binding.name, self._catalog.board.next_number()
        if binding.ttl is not None:
            handle.expires = time.time() + binding.ttl
            self._remind()
        tables.insert_name(self._catalog, handle, key)
        self._unsettle(handle)
        self._receipts.record(handle)

    def bind_group(self, binding: Binding, group: GroupHandle) -> None:
        self.bind(binding, group.whole, group.key)
        tables.insert_members(self._catalog, group)
        if len(group.members) > _MEMBERS_WITHIN_BALLAST:
            self._catalog.board.ballast_spent = True
            self._catalog.keep_ballast()

    def delete(self, name: str, kind: Kind, if_version: int | None) -> None:
        handle = self.describe(name, kind)
        check_version(name, handle.version, if_version)
        self._unbind(handle)
        self._receipts.record(handle)

    def _unbind(self, handle: Handle, *, keep_row: bool = False) -> None:
        if handle.role == "member":
            raise in_a_group(handle.name)
        if not keep_row:
            self._catalog.rows("DELETE FROM names WHERE name = ?", (handle.name,))
        if handle.role == "group":
            self._catalog.rows(f"DELETE FROM names WHERE {UNDER_PREFIX}", (handle.name,))
            if self._catalog.rows("SELECT changes()")[0][0] > _MEMBERS_WITHIN_BALLAST:
                self._catalog.board.ballast_spent = True  # so that it shrinks again
        self._unsettle(handle)
        self._reclaimer.release(handle.storage.id, "names")

    def expire(self) -> bool:
        """Unbind some of the names whose time is up. Says whether there may be more."""
        sql = f"SELECT name {_EXPIRING} AND expires <= ? LIMIT ?"
        due = self._catalog.rows(sql, (time.time(), SWEEP_LENGTH))
        for (name,) in due:
            if handle := self._row(name):
                self._unbind(handle)
        return len(due) == SWEEP_LENGTH

    def next_expiry(self) -> float | None:
        expires: float | None = self._catalog.rows(f"SELECT min(expires) {_EXPIRING}")[0][0]
        return expires

    def _row(self, name: str) -> Handle | None:
        """Until the next transaction of any process, a look-up's answer stays true."""
        sequence = self._catalog.board.sequence
        seen_at, rows = self._recent.get(name, (None, []))
        if seen_at != sequence:
            rows = self._catalog.rows(_SELECT_BY_NAME, (name,))
            if not sequence & 1:
                if len(self._recent) >= _RECENT_NAMES:
                    self._recent.clear()
                self._recent[name] = (sequence, rows)
        return to_handle(rows[0]) if rows else None

    def _displaced(self, binding: Binding, kind: Kind) -> list[Handle]:
        """The rows that must go for this binding: its predecessor, and expired ones in the way."""
        name = binding.name
        self._check_local(f"{name}/" if kind == "group" else name)
        displaced = self._expired_group_above(name) if "/" in name else []
        old = None if displaced else self._row(name)
        if old is not None:
            displaced.append(old)
        check_binding(binding, kind, None if old is None or has_expired(old) else old)
        if kind == "group" and not any(handle.role == "group" for handle in displaced):
            displaced += self._expired_under(name)
        return displaced

    def _check_local(self, name: str) -> None:
        if name.startswith(CLUSTER_PREFIX) and self._catalog.board.clustered:
            raise InvalidArgument(
                f"on this node, names under {CLUSTER_PREFIX!r} belong to the cluster: reach them "
                "with connect() to a service that has --etcd, and put groups below that prefix"
            )

    def _expired_group_above(self, name: str) -> list[Handle]:
        above = ancestors(name)
        sql = f"{SELECT_HANDLE} WHERE name IN (?{', ?' * (len(above) - 1)}) AND role = 'group'"
        groups = [to_handle(row) for row in self._catalog.rows(sql, above)]
        if groups and not has_expired(groups[0]):
            raise in_a_group(name)
        return groups

    def _expired_under(self, prefix: str) -> list[Handle]:
        sql = f"{SELECT_HANDLE} WHERE {UNDER_PREFIX} AND role != 'member'"
        alive = " AND (expires IS NULL OR expires > ?2) LIMIT 1"
        for row in self._catalog.rows(sql + alive, (prefix, time.time())):
            raise in_the_way(to_handle(row).name, prefix)
        return [to_handle(row) for row in self._catalog.rows(sql, (prefix,))]

    def _unsettle(self, handle: Handle) -> None:
        if handle.storage.file is not None:
            tables.unsettle(self._catalog, handle.name, handle.storage.id)
