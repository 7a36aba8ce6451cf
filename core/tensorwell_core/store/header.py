"""What every process of a store maps: counters, the pool, and a slot for each busy storage.

Only the holder of the writers' lock changes any of it, except where a field says otherwise.

Note [Slots]
    A storage's id selects one of a fixed number of slots, which serves twice.

    `changed` is the sequence at which the last transaction on any of the slot's storages ends, and
    is set before that commits. So a look-up stays true until `changed` passes the sequence at
    which it was made, and one write does not end all that other processes remember.

    The other words give one `owner` a new version, and a new size in its first dimension, without
    a transaction. The two must change together, so a slot has two cells for them. A writer fills
    the older cell, its version last, and the cell with the higher version counts, if that is also
    higher than the index's. The index takes over what a slot says before it gets another owner.

    A writer of existing elements sets `pending` before it touches one, and moves that to its cell
    afterwards. So a small read can check instead of lock, and a `pending` whose writer is dead is
    both a new version and a mark of half a write.

    Nobody waits for a slot. While its owner is being written, other storages use transactions, and
    their `pending` is in their row.
"""

import ctypes
import operator
import os
import time
from ctypes import c_double, c_int64, c_uint32
from typing import Self

from tensorwell_core.limits import MAX_LIMITS
from tensorwell_core.memory import descriptors, libc
from tensorwell_core.memory.region import Region
from tensorwell_core.store.directory import Directory

POOL_LENGTH = 64
ACCOUNT_WORDS = 5
SLOTS = 2039  # a prime, since ids advance in even steps
SLOT_WORDS = 7


def slot_of(storage_id: int) -> int:
    """Where its words begin in `Header.slots`."""
    return storage_id % SLOTS * SLOT_WORDS


class Totals(ctypes.Structure):
    """Sums over the index, so that nothing has to count. A rollback restores them."""

    charged: int
    """Bytes of shared memory in all storages."""
    disk: int
    tensors: int
    groups: int

    _fields_ = tuple((name, c_int64) for name in ("charged", "disk", "tensors", "groups"))

    def fell_since(self, earlier: bytes) -> bool:
        """Whether a name or a storage has gone."""
        return any(
            map(operator.lt, memoryview(bytes(self)).cast("q"), memoryview(earlier).cast("q"))
        )


class PooledFile(ctypes.Structure):
    number: int
    size: int
    since: float

    _fields_ = (("number", c_int64), ("size", c_int64), ("since", c_double))


class Header(ctypes.Structure):
    bell: int
    """Waiters sleep on this word, and whoever has made a change sets it."""
    queue: int
    """Writers that wait their turn sleep on this word, and the one at their head moves it."""
    turn_is_over: int
    """The head of the queue sets this, and the writer that then gives way clears it."""
    ballast_spent: int
    sequence: int
    """Odd during a transaction, so also after one was killed."""
    counter: int
    """The source of versions and storage ids. Neither ever repeats."""
    capacity: int
    index_bytes: int
    """As last measured."""
    disk_adopted: int
    """The counter when the store took its disk directory, or zero if it has none."""
    disk_behind: int
    """Whether a record in the disk directory may be out of date."""
    clustered: int
    """Whether it is a node of a cluster."""
    awaited_until: float
    """Any waiter moves this ahead. Past it, a change saves the system call that wakes them."""
    group_changes: int
    """Tells processes that have the store open to read its permissions again."""
    receipts: int
    """How much room for receipts has ever been taken."""
    receipts_end: float
    """When the newest expires, or zero if there is none."""
    leases_ended: int
    """Tells processes that a lease which they have renewed may be gone."""
    limits: int
    """Changes whenever they do, and is zero while there are none."""
    pool_length: int
    pool_bytes: int

    _fields_ = (
        ("bell", c_uint32),
        ("queue", c_uint32),
        ("ballast_spent", c_uint32),
        ("turn_is_over", c_uint32),
        ("sequence", c_int64),
        ("counter", c_int64),
        ("capacity", c_int64),
        ("index_bytes", c_int64),
        ("disk_adopted", c_int64),
        ("disk_behind", c_int64),
        ("clustered", c_int64),
        ("awaited_until", c_double),
        ("group_changes", c_int64),
        ("receipts", c_int64),
        ("receipts_end", c_double),
        ("limits", c_int64),
        ("pool_length", c_int64),
        ("pool_bytes", c_int64),
        ("_totals", Totals),
        ("leases_ended", c_int64),
        ("_pool", PooledFile * POOL_LENGTH),
        ("_accounts", c_int64 * (ACCOUNT_WORDS * MAX_LIMITS)),
        ("_slots", c_int64 * (SLOT_WORDS * SLOTS)),
    )

    QUEUE_OFFSET = 4

    totals: Totals
    pool: list[PooledFile]
    accounts: "memoryview[int]"
    slots: "memoryview[int]"
    changed: "memoryview[int]"
    """This and what follows have one word of each slot, at `storage_id % SLOTS`."""
    owner: "memoryview[int]"
    pending: "memoryview[int]"
    versions: "list[memoryview[int]]"
    """One for each cell, like `lengths`."""
    lengths: "list[memoryview[int]]"
    inode: int

    @classmethod
    def of(cls, directory: Directory) -> Self:
        size = ctypes.sizeof(cls)
        with descriptors.open_file(directory.make_file("header")) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            memory = Region(file.fileno(), size, shared=True).bytes(0, size, writable=True).data
            header = cls.from_buffer(memory)
            header.inode = os.fstat(file.fileno()).st_ino
        # ctypes would make a new object at each use of a nested field.
        header.totals = Totals.from_buffer(memory, cls._totals.offset)
        header.pool = list((PooledFile * POOL_LENGTH).from_buffer(memory, cls._pool.offset))
        header.accounts = memory[cls._accounts.offset : cls._slots.offset].cast("q")
        header.slots = memory[cls._slots.offset :].cast("q")
        words = [header.slots[word::SLOT_WORDS] for word in range(SLOT_WORDS)]
        header.changed, header.owner, header.pending = words[:3]
        header.versions, header.lengths = words[3:5], words[5:]
        return header

    def next_number(self) -> int:
        self.counter = number = self.counter + 1
        return number

    def start_from_the_clock(self, *taken: int) -> None:
        """An earlier store gave out versions that nothing records, though fewer than one a µs."""
        self.counter = max(self.counter, time.time_ns() // 1000, *taken)

    def ring(self, number: int) -> None:
        """Wake the waiters, after a change that no other has this number for."""
        if time.time() < self.awaited_until:
            self.bell = number
            libc.futex_wake(ctypes.addressof(self))

    def listen(self) -> int:
        """Call this before looking at the store, and `sleep` on its result."""
        self.awaited_until = time.time() + 5.0
        return self.bell

    def sleep(self, bell: int) -> None:
        """A writer may die before it wakes us, hence the second."""
        libc.futex_wait(ctypes.addressof(self), bell, 1.0)
