"""When each storage was last used, and so the order in which a cache gives up its names.

A use writes the time to a shared array, with no lock and no transaction. A storage's id selects
the place. Two that share one count as used together, which can only keep a name for longer.

Each process that evicts sorts a cache's names once, and then works down that queue. It stays in
the right order, since whatever is used or put later is newer than all that remain in it.
"""

import os
from collections import deque
from itertools import islice
from mmap import PAGESIZE
from time import time_ns
from typing import TypeAlias

import numpy as np

from tensorwell_core.memory import descriptors, pages
from tensorwell_core.memory.pin import file_size
from tensorwell_core.memory.region import Region
from tensorwell_core.store.index.accounts import Quota
from tensorwell_core.store.index.database import Database
from tensorwell_core.store.index.entries import Index
from tensorwell_core.store.index.schema import Entry
from tensorwell_core.store.transaction import Writer

Candidate: TypeAlias = tuple[int, int, str]
"""The time of its last use, its storage and its name."""

_LENGTHS = (16_381, 131_071, 1_048_573)  # primes, since ids advance in even steps
_PLACES_PER_PAGE = 4
_QUEUE_LENGTH = 1 << 16
_READ_AHEAD = 15
_PASSED_OVER = 32
"""So many names that may not go keep their turn. Any others wait until the next sort."""


class Recency:
    def __init__(self, database: Database, index: Index, writer: Writer) -> None:
        self._directory, self._header = database.directory, database.header
        self._index = index
        self._accounts = index.accounts
        self._writer = writer
        self._seen = 0
        self._times: memoryview[int] | None = None
        self._queues: dict[str, deque[Candidate]] = {}

    def touch(self, storage_id: int) -> None:
        if self._seen != self._header.limits:
            self.catch_up()
        if (times := self._times) is not None:
            times[storage_id % len(times)] = time_ns()

    def catch_up(self) -> None:
        seen = self._header.limits
        if not any(quota.evict for quota in self._accounts.quotas().values()):
            self._times = None
        elif self._times is None:
            self._times = self._map()
        self._queues, self._seen = {}, seen

    def oldest(self, quota: Quota, needed: int, spared: int) -> tuple[list[Entry], int]:
        """In a transaction: names that free `needed` bytes, or all that free any, and the bytes."""
        prefix = quota.prefix
        if self._seen != self._header.limits:
            self.catch_up()
        self._writer.on_rollback.append((self._queues.pop, prefix, None))
        queue, length, is_whole = self._queues.get(prefix), _QUEUE_LENGTH, False
        while True:
            chosen, freed = self._take(queue, needed, quota.account, spared) if queue else ([], 0)
            if freed >= needed or is_whole:
                return chosen, freed
            queue = self._queues[prefix] = self._sort(prefix, length)
            is_whole, length = len(queue) < length, 4 * length

    def _take(
        self, queue: deque[Candidate], needed: int, account: int, spared: int
    ) -> tuple[list[Entry], int]:
        times = self._times or self._map()
        chosen, passed_over, freed = [], [], 0
        while queue and freed < needed:
            used, storage_id, name = candidate = queue.popleft()
            if times[storage_id % len(times)] != used:
                continue
            if not self._index.cached(name):
                self._index.preload([name, *(ahead[2] for ahead in islice(queue, _READ_AHEAD))])
            entry = self._index.name(name)
            if entry is None or entry.storage.id != storage_id:
                continue
            size, charges = entry.storage.size, entry.storage.charges
            frees = size and charges and charges.get(account) == 1
            if frees and entry.record.keep == 1 and storage_id != spared:
                chosen.append(entry)
                freed += size
            else:
                passed_over.append(candidate)
        if passed_over:
            queue.extendleft(reversed(passed_over[:_PASSED_OVER]))
        return chosen, freed

    def _sort(self, prefix: str, length: int) -> deque[Candidate]:
        storages, names = self._accounts.candidates(prefix)
        ids, times = np.array(storages, np.int64), np.asarray(self._times or self._map())
        used = times[ids % len(times)]
        order = np.lexsort((ids, used))[:length]
        in_order = map(names.__getitem__, order.tolist())
        return deque(zip(used[order].tolist(), ids[order].tolist(), in_order, strict=True))

    def _map(self) -> "memoryview[int]":
        """The first to come makes the file, for as many storages as the capacity has room for."""
        wanted = _PLACES_PER_PAGE * self._header.capacity // PAGESIZE
        size = 8 * next((length for length in _LENGTHS if length >= wanted), _LENGTHS[-1])
        with (
            pages.reporting_full(self._directory.path, size),
            descriptors.open_file(self._directory.make_file("recency")) as file,
        ):
            size = file_size(file.fileno()) or size
            os.posix_fallocate(file.fileno(), 0, size)
            region = Region(file.fileno(), size, shared=True)
        return region.bytes(0, size, writable=True).data.cast("q")
