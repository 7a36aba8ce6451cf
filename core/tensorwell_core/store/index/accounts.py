"""The limits on prefixes, and what counts against each. Changes run in a transaction.

Note [Accounts]
    Each limit has an account in the header. A storage's record says how many of its names each
    account covers, so what it is charged follows from that record alone: the index posts every
    change of one here, and recovery adds them all up again. A storage with no name is charged to
    the accounts that cover its `scope`, if a scoped token made it.
"""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.limits import MAX_INT64, MAX_LIMITS
from tensorwell_core.names import beyond
from tensorwell_core.store.header import ACCOUNT_WORDS
from tensorwell_core.store.index.database import Database, Queries, Transaction
from tensorwell_core.store.index.schema import Charges, NameRecord, StorageRecord, read_storage

NAMED, HELD, PASSING, EVICTIONS, FIRST_EXPIRY = range(ACCOUNT_WORDS)
"""Three sums of bytes, a count, and a second before which none of its names expires."""

_ROW_BYTES = 128
_BOUND = NameRecord.__struct_fields__.index("bound")

# The members of a group lie under its name and a slash, so the group itself counts there.
_UNDER = "(name >= ?1 AND name < ?2 OR name = ?3 AND {is_group})"
_NAMES = "names WHERE " + _UNDER.format(is_group="kind = 'group'")
_HISTORY = "history WHERE " + _UNDER.format(is_group="1")
_REFERENCES = f"SELECT storage FROM {_NAMES} UNION ALL SELECT storage FROM {_HISTORY}"


class Quota(NamedTuple):
    prefix: str
    size: int
    evict: bool
    account: int
    """Where its words begin in `Header.accounts`."""


def path_of(name: str, role: str) -> str:
    """What a limit's prefix must begin, to cover the name."""
    return f"{name}/" if role == "group" else name


class Accounts(Queries):
    def __init__(self, database: Database, writer: Transaction) -> None:
        super().__init__(database)
        self._writer = writer
        self.words = database.header.accounts
        self._loaded = 0
        self._by_prefix: dict[str, Quota] = {}
        self._by_account: dict[int, Quota] = {}
        self._lengths: list[int] = []
        self._extent = 0
        self._sequence = -1
        self._before: dict[int, int] = {}
        self._outgoing: dict[int, int] = {}

    def quotas(self) -> dict[str, Quota]:
        if self._loaded != self._header.limits:
            with self._database.mutex:  # or a reader could put older ones under a writer's feet
                self._load()
        return self._by_prefix

    def covering(self, path: str) -> list[Quota]:
        """The innermost first."""
        quotas, found = self.quotas(), []
        for length in self._lengths:
            if length <= len(path) and (quota := quotas.get(path[:length])):
                found.append(quota)
        return found

    def used(self, quota: Quota) -> int:
        return self.words[quota.account + NAMED] + self.words[quota.account + HELD]

    def charges(self, charges: Charges | None, path: str, names: int) -> Charges | None:
        """Those of a storage, once it has gained or lost a name."""
        changed = dict(charges) if charges else {}
        for quota in self.covering(path):
            if count := changed.pop(quota.account, 0) + names:
                changed[quota.account] = count
        return changed or None

    # One step of a transaction.

    def post(self, old: StorageRecord | None, new: StorageRecord | None) -> None:
        if self._sequence != self._header.sequence:
            self._begin()
        if old:
            self._add(old, -old.size)
        if new:
            self._add(new, new.size)
            if old and old.names and not new.names and new.scope and new.file is None:
                for quota in self.covering(new.scope):
                    self._outgoing[quota.account] = self._outgoing.get(quota.account, 0) + new.size

    def grown(self) -> list[Quota]:
        """Those that this step has added to, the innermost first."""
        words, found = self.words, []
        for account, before in self._before.items():
            if words[account + NAMED] + words[account + HELD] > before:
                found.append(self._by_account[account])
        found.sort(reverse=True)
        return found if self._sequence == self._header.sequence else []

    def growth(self, quota: Quota) -> int:
        return self.used(quota) - self._before[quota.account]

    def excess(self, quota: Quota) -> int:
        """What lost its name in this step and is still held counts only from the next step on."""
        words, account = self.words, quota.account
        used = words[account + NAMED] + words[account + HELD]
        return used - self._outgoing.get(account, 0) - quota.size

    def end_step(self) -> None:
        self._before.clear()
        self._outgoing.clear()

    # The limits themselves.

    def put(self, prefix: str, size: int, evict: bool) -> Quota:
        """A new one begins with its temporaries, and the caller charges it its names."""
        self._begin()
        known = self.quotas().get(prefix)
        quota = Quota(prefix, size, evict, known.account if known else self._vacant_account())
        self._change("INSERT OR REPLACE INTO limits VALUES (?, ?, ?, ?)", quota)
        self._announce()
        if not known:
            for word in range(ACCOUNT_WORDS):
                self.words[quota.account + word] = 0
            for storage in self.temporaries(prefix):
                self.words[quota.account + (PASSING if storage.passing else HELD)] += storage.size
        return quota

    def drop(self, quota: Quota) -> None:
        self._change("DELETE FROM limits WHERE prefix = ?", (quota.prefix,))
        self._announce()

    def add_up(self) -> None:
        """From the records, after a kill."""
        self._announce_outcome()
        if self.quotas():
            for account in self._by_account:
                for word in (NAMED, HELD, PASSING, FIRST_EXPIRY):
                    self.words[account + word] = 0
            for storage in self._storages("WHERE NOT on_disk"):
                self._add(storage, storage.size)
            self.end_step()

    # Queries.

    def temporaries(self, prefix: str) -> Iterator[StorageRecord]:
        unnamed = self._storages("INDEXED BY unnamed WHERE names = 0 AND NOT on_disk")
        return (found for found in unnamed if found.scope and found.scope.startswith(prefix))

    def references(self, prefix: str) -> Iterator[tuple[StorageRecord, int]]:
        """Each storage in memory that is named under the prefix, and how many times."""
        sql = f"""SELECT names, facts, count(*) FROM ({_REFERENCES}) JOIN storages ON id = storage
                  WHERE NOT on_disk GROUP BY id"""
        rows = self._rows(sql, _range(prefix))
        return ((read_storage(names, facts), count) for names, facts, count in rows)

    def sizes(self, prefix: str) -> tuple[int, int]:
        """Of the storages that are named under the prefix: in memory, and on disk."""
        sql = f"SELECT on_disk, sum(size) FROM storages WHERE id IN ({_REFERENCES}) GROUP BY 1"
        sizes: dict[int, int] = dict(self._rows(sql, _range(prefix)))
        return sizes.get(0, 0), sizes.get(1, 0)

    def counts(self, prefix: str) -> Counter[str]:
        """Names by kind. The members of groups are tensors too."""
        sql = f"SELECT kind, count(*) FROM {_NAMES} GROUP BY kind"
        counts = Counter[str](dict(self._rows(sql, _range(prefix))))
        groups = f"JOIN (SELECT storage FROM {_NAMES} AND kind = 'group') ON id = storage"
        counts["tensor"] += sum(it.members or 0 for it in self._storages(groups, *_range(prefix)))
        return counts

    def described_bytes(self, prefix: str) -> int:
        """Roughly what the index takes for the prefix's names, attributes and temporaries."""
        sql = f"""
            WITH kept AS (SELECT name, storage, facts FROM {_NAMES}
                          UNION ALL SELECT name, storage, facts FROM {_HISTORY})
            SELECT (SELECT total({_ROW_BYTES} + length(name) + length(facts)) FROM kept)
                 + (SELECT total(length(CAST(attrs AS BLOB))) FROM attributes
                    WHERE bound IN (SELECT json_extract(facts, '$[{_BOUND}]') FROM kept))
                 + (SELECT total(length(manifest)) FROM members
                    WHERE storage IN (SELECT storage FROM kept))"""
        unnamed = sum(_ROW_BYTES + 32 * (it.members or 0) for it in self.temporaries(prefix))
        return int(self._rows(sql, _range(prefix))[0][0]) + unnamed

    def candidates(self, prefix: str) -> tuple[list[int], list[str]]:
        """The storages and the names of the tensors and groups. Rows would take much longer."""
        sql = """SELECT json_group_array(storage), json_group_array(name) FROM names
                 WHERE name >= ? AND name < ? AND kind != 'table'"""
        [(storages, names)] = self._rows(sql, (prefix, beyond(prefix)))
        return msgspec.json.decode(storages), msgspec.json.decode(names)

    def expired(self, quota: Quota) -> list[str]:
        """In a transaction, since it notes when to look again."""
        rows = "FROM names INDEXED BY expiring WHERE name >= ? AND name < ? AND expires > 0"
        bounds = (quota.prefix, beyond(quota.prefix))
        first = self._rows(f"SELECT expires {rows} ORDER BY expires LIMIT 1", bounds)
        self.words[quota.account + FIRST_EXPIRY] = _second(first[0][0]) if first else MAX_INT64
        due = self._rows(f"SELECT name {rows} AND expires <= ?", (*bounds, time.time()))
        return [name for (name,) in due]

    def note_expiry(self, path: str, expires: float) -> None:
        for quota in self.covering(path):
            word = quota.account + FIRST_EXPIRY
            self.words[word] = min(self.words[word], _second(expires))

    def _add(self, storage: StorageRecord, nbytes: int) -> None:
        words = self.words
        if storage.names:
            accounts, word = storage.charges or (), NAMED
        elif storage.scope and storage.file is None:
            accounts = {quota.account: 0 for quota in self.covering(storage.scope)}
            word = PASSING if storage.passing else HELD
        else:
            return
        for account in accounts:
            if account not in self._before:
                if account not in self._by_account:  # only in a damaged index
                    continue
                self._before[account] = words[account + NAMED] + words[account + HELD]
            words[account + word] += nbytes

    def _begin(self) -> None:
        """Before a transaction's first change."""
        self.quotas()
        self._sequence = self._header.sequence
        self._writer.on_rollback.append((self._restore, self.words[: self._extent].tobytes()))
        self.end_step()

    def _restore(self, saved: bytes) -> None:
        self.words.cast("B")[: len(saved)] = saved

    def _vacant_account(self) -> int:
        for account in range(0, ACCOUNT_WORDS * MAX_LIMITS, ACCOUNT_WORDS):
            if account not in self._by_account:
                return account
        raise InvalidArgument(f"a store has at most {MAX_LIMITS} limits")

    def _announce(self) -> None:
        """Have every process read the limits again: now, and once the outcome is known."""
        self._header.limits = time.time_ns()
        self._load()
        self._writer.on_commit.append((self._announce_outcome,))
        self._writer.on_rollback.append((self._announce_outcome,))

    def _announce_outcome(self) -> None:
        has_any = self._rows("SELECT 1 FROM limits LIMIT 1")
        self._header.limits = time.time_ns() if has_any else 0

    def _load(self) -> None:
        loaded = self._header.limits
        rows = self._rows("SELECT prefix, size, evict, account FROM limits ORDER BY prefix")
        quotas = [Quota(prefix, size, bool(evict), at) for prefix, size, evict, at in rows]
        self._by_prefix = {quota.prefix: quota for quota in quotas}
        self._by_account = {quota.account: quota for quota in quotas}
        self._lengths = sorted({len(quota.prefix) for quota in quotas}, reverse=True)
        self._extent = max(self._by_account, default=-ACCOUNT_WORDS) + ACCOUNT_WORDS
        self._loaded = loaded


def _second(moment: float) -> int:
    return min(int(moment), MAX_INT64)


def _range(prefix: str) -> tuple[str, str, str | None]:
    return prefix, beyond(prefix), prefix[:-1] if prefix.endswith("/") else None
