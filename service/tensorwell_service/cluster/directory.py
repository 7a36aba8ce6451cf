"""The cluster's names. Each call asks etcd, so none gives a version that has been replaced."""

import hashlib
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from tensorwell_core import binding as rules
from tensorwell_core.binding import Kind
from tensorwell_core.errors import InvalidArgument, Unavailable
from tensorwell_core.handle import Handle
from tensorwell_core.names import CLUSTER_PREFIX, Binding, ancestors
from tensorwell_core.store import receipts
from tensorwell_service.cluster import keys
from tensorwell_service.cluster.copies import Blob
from tensorwell_service.cluster.etcd import Clause, Entry, Etcd

# One transaction looks at all of a name's ancestors.
MAX_NAME_PARTS = 64

_RECEIPT_LEASE_SECONDS = 60


class Survey(NamedTuple):
    """What a write found, and the conditions under which that still holds."""

    receipt: Handle | None
    """The result, if an earlier attempt at this very write succeeded."""
    old: Handle | None
    unchanged: list[Clause]


class Directory:
    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd
        self._receipt_lease = (0, 0.0)

    def find(self, name: str) -> Handle | None:
        """The tensor or group of that name, or else the group that it would be a member of."""
        etcd = self._etcd
        found = etcd.read(*map(etcd.get, _keys_at_and_above(name)), *self._later_receipts())
        if receipts.current_step.get():
            changed = {handle.name for handle in _handles([found.pop()])}
            if not changed.isdisjoint((name, *ancestors(name))):
                raise Unavailable(
                    f"this batch ran, but its answer was lost, and its look at {name!r} cannot be "
                    "repeated: later steps changed what it read"
                )
        return next((h for h in _handles(found) if not rules.has_expired(h)), None)

    def page(self, prefix: str, after: str, length: int, kind: Kind) -> list[Handle]:
        """A length of zero means all."""
        handles: list[Handle] = []
        while True:
            clause = self._etcd.under(
                keys.name_key(prefix, kind), keys.name_key(after, kind), length
            )
            found = _handles(self._etcd.read(clause))
            handles += (handle for handle in found if not rules.has_expired(handle))
            if not length or len(found) < length or len(handles) >= length:
                return handles
            after = str(found[-1].name)

    def locate(self, blob_id: int) -> tuple[Blob | None, list[str]]:
        """A blob that is some name's current version, and the nodes that say they hold it."""
        [entries] = self._etcd.read(self._etcd.under(keys.blob_key(blob_id)))
        blob = keys.to_blob(entries[0]) if entries else None
        return blob, [entry.key.rpartition("/")[2] for entry in entries[1:]]

    def receipt(self) -> Handle | None:
        """What an earlier attempt at the running step published. Only a keyed request has one."""
        if not receipts.current_step.get():
            return None
        return next(iter(_handles(self._etcd.read(self._etcd.get(new_receipt_key())))), None)

    def survey(self, binding: Binding, kind: Kind, receipt_key: str) -> Survey:
        """Raise what binding the name would."""
        etcd, name = self._etcd, binding.name
        single = _keys_at_and_above(name)
        below = [f"tensors/{name}/", f"groups/{name}/"] if kind == "group" else []
        while True:
            receipt, *found = etcd.read(
                etcd.get(receipt_key),
                *map(etcd.get, single),
                *(etcd.under(prefix, limit=1) for prefix in below),
            )
            if receipt:
                return Survey(keys.to_handle(receipt[0]), None, [])
            present = _handles(found)
            if not any([self.expire(handle) for handle in present]):  # noqa: C419
                break
        for handle in present:
            if len(str(handle.name)) < len(name):
                raise rules.in_a_group(name)
        old = next((handle for handle in present if handle.name == name), None)
        rules.check_binding(binding, kind, old)
        for handle in present:
            if handle is not old:
                raise rules.in_the_way(handle.name, name)
        unchanged = [
            etcd.is_at(key, entries[0].revision if entries else 0)
            for key, entries in zip(single, found, strict=False)
        ]
        unchanged += [etcd.is_at(receipt_key, 0), *map(etcd.none_under, below)]
        return Survey(None, old, unchanged)

    def bind(
        self,
        binding: Binding,
        handle: Handle,
        blob: Blob,
        holders: Iterable[str],
        marker: str,
        receipt_key: str,
        survey: Survey,
    ) -> Handle:
        """Make a blob the name's version, if its `marker` has kept the holders from dropping it."""
        etcd, kind, blob_key = self._etcd, rules.kind_of(handle), keys.blob_key(blob.id)
        while survey.receipt is None:
            handle.expires = None if binding.ttl is None else time.time() + binding.ttl
            record = keys.of_handle(handle)
            steps = [
                etcd.put(keys.name_key(binding.name, kind), record),
                etcd.put(blob_key, keys.of_blob(blob)),
                *(etcd.put(keys.holder_key(blob.id, node), "replica") for node in holders),
                etcd.put(receipt_key, record, self._lease_for_receipts()),
            ]
            if survey.old:
                steps.append(etcd.delete_under(keys.blob_key(survey.old.storage.id)))
            conditions = [etcd.equals(blob_key, marker), *survey.unchanged]
            answer = etcd.transact(steps, conditions, [etcd.get(blob_key)])
            if answer.succeeded:
                handle.bound = answer.revision
                return handle
            survey = self.survey(binding, kind, receipt_key)
            if survey.receipt is None and not answer.found[0]:
                raise Unavailable("this node lost its membership during the put; nothing changed")
        return survey.receipt

    def unbind(self, name: str, kind: Kind, if_version: int | None, receipt_key: str) -> None:
        etcd = self._etcd
        while True:
            receipt, *found = etcd.read(
                etcd.get(receipt_key), *map(etcd.get, _keys_at_and_above(name))
            )
            if receipt:
                return
            old = next((h for h in _handles(found) if not rules.has_expired(h)), None)
            if old and old.name != name:
                raise rules.in_a_group(name)
            old = rules.expect(old, name, kind)
            rules.check_version(name, old.version, if_version)
            note = etcd.put(receipt_key, keys.of_handle(old), self._lease_for_receipts())
            if self._remove(old, note):
                return

    def expire(self, handle: Handle) -> bool:
        """Remove a name if its time is up. Says whether it was."""
        if has_expired := rules.has_expired(handle):
            self._remove(handle)
        return has_expired

    def _remove(self, handle: Handle, *more: Clause) -> bool:
        etcd, key = self._etcd, keys.name_key(handle.name, rules.kind_of(handle))
        steps = [etcd.delete(key), etcd.delete_under(keys.blob_key(handle.storage.id)), *more]
        return etcd.transact(steps, [etcd.is_at(key, handle.bound)]).succeeded

    def _later_receipts(self) -> list[Clause]:
        """Those of the steps after the running one, which only an earlier attempt can have left."""
        if not receipts.current_step.get():
            return []
        own = new_receipt_key()
        return [self._etcd.under(own[: own.rindex("/") + 1], after=own)]

    def _lease_for_receipts(self) -> int:
        """One lease serves a minute's receipts."""
        lease, until = self._receipt_lease
        if time.time() >= until:
            lease = self._etcd.grant(receipts.KEPT_SECONDS + _RECEIPT_LEASE_SECONDS)
            self._receipt_lease = (lease, time.time() + _RECEIPT_LEASE_SECONDS)
        return lease


def new_receipt_key() -> str:
    """The same for a client's retry. Without one, it still tells if etcd's answer was lost."""
    request, step = receipts.current_step.get() or (os.urandom(16).hex(), 0)
    digest = hashlib.sha256(request.encode(errors="backslashreplace")).hexdigest()
    return f"receipts/{digest[:32]}/{step:08}"


def _keys_at_and_above(name: str) -> list[str]:
    above = ancestors(name)[1:]
    if len(above) + 2 > MAX_NAME_PARTS:
        raise InvalidArgument(f"a name under {CLUSTER_PREFIX!r} has at most {MAX_NAME_PARTS} parts")
    groups = [keys.name_key(group, "group") for group in (name, *above)]
    return [keys.name_key(name, "tensor"), *groups]


def _handles(found: list[list[Entry]]) -> list[Handle]:
    return [keys.to_handle(entry) for entries in found for entry in entries]
