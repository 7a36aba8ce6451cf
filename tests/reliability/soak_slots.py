"""What the soak writes. Each name's contents follow from one number, its state, so any reader can
tell a whole version from a torn one, and its own bytes from another tensor's.
"""

from contextlib import suppress

import numpy as np

import tensorwell as tw

ABSENT = 0
UNWRITTEN = np.iinfo(np.int64).max
_STATE_BITS = 40


class Slot:
    """A name with one writer. `plan` gives an operation's name, its outcome and the call."""

    counts_up = False

    def __init__(self, name, key, device="shm"):
        self.name, self.device = name, device
        self.weight = 1 if device == "disk" else 3
        self.base = key << _STATE_BITS

    def observe(self, store, *, mapped=False):
        """The state, once the contents prove whole, and the arrays that showed it."""
        try:
            arrays = self.fetch(store, mapped)
        except tw.NotFound:
            return ABSENT, []
        return self.state_of(arrays), arrays

    def fetch(self, store, mapped):
        return [store[self.name].numpy() if mapped else store.read(self.name)]

    def delete(self, store):
        store.delete(self.name)

    def step(self, store, state, serial, rng):
        if state != ABSENT and rng.random() < 0.15:
            return "delete", ABSENT, lambda: self.delete(store)
        return self.plan(store, state, serial, rng)


class Replaced(Slot):
    """The state is the serial number of the last put."""

    counts_up = True

    def __init__(self, name, key, lengths, device="shm"):
        super().__init__(name, key, device)
        self.lengths = lengths

    def contents(self, serial, part=0):
        length = self.lengths[(serial + part) * 7919 % len(self.lengths)]
        return np.full(length, self.base + serial)

    def plan(self, store, state, serial, rng):
        data = self.contents(serial)
        kind = "put on disk" if self.device == "disk" else "put"
        return kind, serial, lambda: store.put(self.name, data, device=self.device)

    def state_of(self, arrays):
        serial = int(arrays[0][0]) - self.base
        assert 0 < serial < 1 << _STATE_BITS, f"{self.name} shows foreign bytes"
        for part, array in enumerate(arrays):
            assert np.array_equal(array, self.contents(serial, part)), f"{self.name} is torn"
        return serial


class Published(Replaced):
    def plan(self, store, state, serial, rng):
        members = {f"part{part}": self.contents(serial, part) for part in range(4)}
        kind = "publish on disk" if self.device == "disk" else "publish"
        return kind, serial, lambda: store.put_group(self.name, members, device=self.device)

    def fetch(self, store, mapped):
        group = store.get_group(self.name)
        assert len(group) == 4, f"{self.name} is torn"
        return [member.numpy(copy=not mapped) for member in group.values()]

    def delete(self, store):
        store.delete_group(self.name)


class Appended(Slot):
    """The state is the number of rows, each of which holds its position."""

    def rows(self, start, stop):
        return np.repeat(self.base + np.arange(start, stop)[:, None], 500, axis=1)

    def plan(self, store, state, serial, rng):
        added = rng.choice([1, 3, 40, 200])
        if state == ABSENT or state > 1200:
            first = self.rows(0, added)
            return "put", added, lambda: store.put(self.name, first)
        rows = self.rows(state, state + added)
        return "append", state + added, lambda: store[self.name].append_(rows)

    def state_of(self, arrays):
        [array] = arrays
        assert np.array_equal(array, self.rows(0, len(array))), f"{self.name} has wrong rows"
        return len(array)


class Resized(Slot):
    """The state is the length. The first elements were written, and the rest never were."""

    written = 20_001

    def plan(self, store, state, serial, rng):
        if state == ABSENT or rng.random() < 0.3:
            data = np.full(self.written, self.base)
            return "put", self.written, lambda: store.put(self.name, data)
        length = rng.randrange(1, 700_000)
        return "resize", length, lambda: store[self.name].resize_(length)

    def state_of(self, arrays):
        [array] = arrays
        assert (array[: self.written] == self.base).all(), f"{self.name} lost its contents"
        assert (array[self.written :] == UNWRITTEN).all(), f"{self.name} shows foreign bytes"
        return len(array)


class Queued(Slot):
    """A table. The state is one more than the rows ever added, each of which holds its id."""

    length = 40

    def rows(self, ids):
        keys = self.base + np.array(ids)
        return {"key": keys, "body": np.repeat(keys[:, None], 3000, axis=1)}

    def plan(self, store, state, serial, rng):
        if state == ABSENT:
            fields = {"key": "int64", "body": ("int64", 3000)}
            return "put", 1, lambda: store.table(self.name, fields, self.length)
        added = rng.choice([1, 1, 3, self.length // 2])
        columns = self.rows(range(state - 1, state - 1 + added))
        if added > 1:
            return "add rows", state + added, lambda: store.table(self.name).extend(columns)
        row = {key: column[0] for key, column in columns.items()}
        return "add rows", state + 1, lambda: store.table(self.name).add(row, 1 + serial % 5)

    def fetch(self, store, mapped):
        table = store.table(self.name)
        if not len(table):
            return [np.empty(0, np.int64)] * 3
        found = [table.sample(8, prioritized=True)]
        with suppress(tw.Timeout), table.reader("readers").take(5, timeout=0) as taken:
            table.set_priorities(taken.ids, 0.5)
            found.append(taken)
        found.append(table.latest(self.length))
        for rows in found:
            self.state_of(arrays := [rows.ids, rows["key"], rows["body"]])
        return arrays

    def state_of(self, arrays):
        ids, *columns = arrays
        if not len(ids):
            return 1
        for column, expected in zip(columns, self.rows(ids).values(), strict=True):
            assert np.array_equal(column, expected), f"{self.name} has wrong rows"
        return int(ids[-1]) + 2


def slots_of(writer, generation):
    """Lengths are in 8-byte elements. From 128 KiB on, files are recycled."""
    prefix, key = f"writer{writer}/{generation}", 100 * (writer + 1)
    return [
        Replaced(f"{prefix}/small", key, range(1, 3000)),
        Replaced(f"{prefix}/large", key + 1, range(17_000, 400_000)),
        Replaced(f"{prefix}/file", key + 2, range(1, 30_000), "disk"),
        Published(f"{prefix}/group", key + 3, range(1, 60_000)),
        Published(f"{prefix}/files", key + 4, range(1, 8000), "disk"),
        Appended(f"{prefix}/log", key + 5),
        Resized(f"{prefix}/resized", key + 6),
        Queued(f"{prefix}/table", key + 7),
    ]
