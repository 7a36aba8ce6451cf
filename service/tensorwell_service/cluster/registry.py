"""The cluster's names. Each call asks etcd, so none gives a version that has been replaced.

Note [Cluster versions]
A version is etcd's clock in microseconds, and not its revision, which goes back when etcd is
restored from a snapshot. Whatever the clock does, it is above the name's last version, and above
`floor`, which remembers the versions of removed names.
"""

import os
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from tensorwell_core import binding as rules
from tensorwell_core.binding import Kind
from tensorwell_core.errors import InvalidArgument, Unavailable
from tensorwell_core.limits import RECEIPT_SECONDS
from tensorwell_core.names import CLUSTER_PREFIX, Binding, ancestors
from tensorwell_service.cluster import keys
from tensorwell_service.cluster.blobs import Blob
from tensorwell_service.cluster.etcd import MAX_CLAUSES, Clause, Entry, Etcd
from tensorwell_service.cluster.mirror import Mirror
from tensorwell_service.cluster.name_records import Record
from tensorwell_service.cluster.presence import Presence

# One transaction looks at all of a name's ancestors.
MAX_NAME_PARTS = 64

_RECEIPT_LEASE_SECONDS = 60


class Survey(NamedTuple):
    """What a write found, and the conditions under which that still holds."""

    binding: Binding
    receipt_key: str
    receipt: Record | None
    """The result, if an earlier attempt at this very write succeeded."""
    old: Record | None
    floor: int
    unchanged: list[Clause]


class Registry:
    def __init__(self, etcd: Etcd, presence: Presence, mirror: Mirror) -> None:
        self._etcd = etcd
        self._presence = presence
        self._mirror = mirror
        self._receipt_lease = (0, 0.0, 0)

    def find(self, name: str, retry_step: tuple[str, int] | None) -> Record | None:
        """The tensor or group of that name, or else the group that it would be a member of."""
        steps = [*map(self._etcd.get, _keys_at_and_above(name))]
        if retry_step:  # only an earlier attempt can have left receipts of later steps
            steps.append(self._etcd.under(f"receipts/{retry_step[0]}/", receipt_key(retry_step)))
        found = self._presence.read(steps)
        if retry_step:
            changed = {record.name for record in _records([found.pop()])}
            if not changed.isdisjoint((name, *ancestors(name))):
                raise Unavailable(
                    f"this batch ran, but its answer was lost, and its look at {name!r} cannot be "
                    "repeated: later steps changed what it read"
                )
        return next(self._current(found), None)

    def scan(self, prefix: str, after: str, kind: Kind, page_length: int) -> Iterator[Record]:
        """In the order of their names."""
        start = keys.name_key(prefix, kind)
        while True:
            clause = self._etcd.under(start, keys.name_key(after, kind), page_length)
            [entries] = self._presence.read([clause])
            yield from self._current([entries])
            if len(entries) < page_length:
                return
            after = entries[-1].key.partition("/")[2]

    def groups(self, names: Iterable[str]) -> Iterator[Record]:
        """Those of these names that are groups."""
        steps = (self._etcd.get(keys.name_key(name, "group")) for name in names)
        while some := list(islice(steps, MAX_CLAUSES)):
            yield from self._current(self._presence.read(some))

    def locate(self, blob_id: int) -> tuple[Blob | None, list[str]]:
        """A blob that is some name's current version, and the nodes that say they hold it."""
        [entries] = self._presence.read([self._etcd.under(keys.blob_key(blob_id))])
        blob = Blob.decode(entries[0].value) if entries else None
        return blob, [entry.key.rpartition("/")[2] for entry in entries[1:]]

    def receipt(self, receipt_key: str) -> Record | None:
        return next(_records(self._presence.read([self._etcd.get(receipt_key)])), None)

    def survey(self, binding: Binding, kind: Kind, receipt_key: str) -> Survey:
        """Raise what binding the name would."""
        etcd, name = self._etcd, binding.name
        single = _keys_at_and_above(name)
        below = [f"tensors/{name}/", f"groups/{name}/"] if kind == "group" else []
        steps = [*map(etcd.get, [receipt_key, "floor", *single])]
        steps += [etcd.under(prefix, limit=1) for prefix in below]
        while True:
            receipt, [floor], *found = self._presence.read(steps)
            if receipt:
                return Survey(binding, receipt_key, Record.decode(receipt[0]), None, 0, [])
            present = list(_records(found))
            if not (expired := list(filter(self.has_expired, present))):
                break
            self.expire(expired[0])
        if any(len(record.name) < len(name) for record in present):
            raise rules.in_a_group(name)
        old = next((record for record in present if record.name == name), None)
        rules.check_binding(binding, kind, old.handle() if old else None)
        for record in present:
            if record is not old:
                raise rules.in_the_way(record.name, name)
        unchanged = [
            etcd.is_at(key, entries[0].revision if entries else 0)
            for key, entries in zip(single, found, strict=False)
        ]
        unchanged += [etcd.is_at(receipt_key, 0), *map(etcd.none_under, below)]
        return Survey(binding, receipt_key, None, old, int(str(floor.value)), unchanged)

    def bind(
        self, survey: Survey, record: Record, blob: Blob, holders: Iterable[str], marker: str
    ) -> Record:
        """Make a blob the name's version, if its `marker` has kept the holders from dropping it."""
        etcd, blob_key = self._etcd, keys.blob_key(blob.id)
        binding, receipt_key = survey.binding, survey.receipt_key
        while survey.receipt is None:
            now, old = etcd.now(), survey.old
            last = max(old.version if old else 0, survey.floor, self._mirror.highest_version)
            version = max(int(now * 1e6), last + 1)  # See Note [Cluster versions].
            record = replace(record, version=version, expires=binding.ttl and now + binding.ttl)
            steps = [
                etcd.put(keys.name_key(record.name, record.kind), record.encode()),
                etcd.put(blob_key, blob.encode()),
                *(etcd.put(keys.holder_key(blob.id, node), "replica") for node in holders),
                self._note(receipt_key, record),
                *([etcd.delete_under(keys.blob_key(old.blob))] if old else []),
            ]
            conditions = [etcd.equals(blob_key, marker), *survey.unchanged]
            conditions.append(etcd.is_below("floor", keys.of_version(version)))
            answer = etcd.transact(steps, conditions, [etcd.get(blob_key)])
            if answer.succeeded:
                return record
            survey = self.survey(binding, record.kind, receipt_key)
            if survey.receipt is None and not answer.found[0]:
                raise Unavailable("this node lost its membership during the put; nothing changed")
        return survey.receipt

    def unbind(self, name: str, kind: Kind, if_version: int | None, receipt_key: str) -> None:
        steps = [*map(self._etcd.get, [receipt_key, *_keys_at_and_above(name)])]
        while True:
            receipt, *found = self._presence.read(steps)
            if receipt:
                return
            old = next(self._current(found), None)
            if old and old.name != name:
                raise rules.in_a_group(name)
            rules.expect(old.handle() if old else None, name, kind)
            if old:
                rules.check_version(name, old.version, if_version)
                if self._remove(old, self._note(receipt_key, old)):
                    return

    def unbind_all(self, prefix: str) -> int:
        """One at a time. A name that is put again meanwhile stays."""
        if any(self.groups(ancestors(prefix))):
            raise rules.in_a_group(prefix)
        kinds: tuple[Kind, ...] = ("tensor", "group")
        found = (record for kind in kinds for record in self.scan(prefix, "", kind, MAX_CLAUSES))
        return sum(map(self._remove, found))

    def has_expired(self, record: Record) -> bool:
        return record.expires is not None and record.expires <= self._etcd.now()

    def expire(self, record: Record) -> None:
        self._remove(record)

    def _remove(self, record: Record, *more: Clause) -> bool:
        """Unless it has been replaced: its blob's key goes with it."""
        etcd, version = self._etcd, keys.of_version(record.version)
        steps = [
            etcd.delete(keys.name_key(record.name, record.kind)),
            etcd.delete_under(keys.blob_key(record.blob)),
            etcd.only_if(etcd.is_below("floor", version), etcd.put("floor", version)),
        ]
        return etcd.transact([*steps, *more], [etcd.exists(keys.blob_key(record.blob))]).succeeded

    def _current(self, found: list[list[Entry]]) -> Iterator[Record]:
        return (record for record in _records(found) if not self.has_expired(record))

    def _note(self, receipt_key: str, record: Record) -> Clause:
        """One lease serves a minute's receipts, unless etcd may have been restored without it."""
        etcd = self._etcd
        lease, until, interruptions = self._receipt_lease
        if time.monotonic() >= until or interruptions != etcd.interruptions:
            until, interruptions = time.monotonic() + _RECEIPT_LEASE_SECONDS, etcd.interruptions
            lease = etcd.grant(RECEIPT_SECONDS + _RECEIPT_LEASE_SECONDS)
            self._receipt_lease = (lease, until, interruptions)
        return etcd.put(receipt_key, record.encode(), lease)


def receipt_key(retry_step: tuple[str, int] | None) -> str:
    """Even a request that nobody retries needs one, to tell if etcd's answer was lost."""
    request, step = retry_step or (os.urandom(16).hex(), 0)
    return f"receipts/{request}/{step:08}"


def _keys_at_and_above(name: str) -> list[str]:
    above = ancestors(name)[1:]
    if len(above) + 2 > MAX_NAME_PARTS:
        raise InvalidArgument(f"a name under {CLUSTER_PREFIX!r} has at most {MAX_NAME_PARTS} parts")
    groups = [keys.name_key(group, "group") for group in (name, *above)]
    return [keys.name_key(name, "tensor"), *groups]


def _records(found: list[list[Entry]]) -> Iterator[Record]:
    return (Record.decode(entry) for entries in found for entry in entries)
