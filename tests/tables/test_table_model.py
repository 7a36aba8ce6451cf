"""Random histories, on a table and on a few lists."""

import random
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import pytest

import tensorwell as tw
from tabular import fields, held, keys_of, row, rows


@dataclass
class ModelReader:
    position: int
    attempts: dict = field(default_factory=dict)
    """Of the rows that were given out, and are not done."""
    out: set = field(default_factory=set)


class History:
    """Each step does one thing to the table and to the model, and compares."""

    def __init__(self, store, seed, when_full, width):
        self.random = random.Random(seed)
        self.capacity, self.waits = self.random.choice([1, 2, 5, 9]), when_full == "wait"
        self.width = width
        self.table = store.table(f"t{seed}", fields(width), self.capacity, when_full)
        self.keys, self.priorities, self.highest = [], [], 1.0
        self.readers, self.takes = {}, []

    @property
    def ids(self):
        return range(max(len(self.keys) - self.capacity, 0), len(self.keys))

    def step(self):
        steps = [self.add, self.add, self.extend, self.read, self.latest, self.prioritize]
        steps += [self.sample, self.join, self.take, self.take, self.end, self.end, self.look]
        self.random.choice(steps * 3 + [self.remove])()

    def has_room(self, count):
        dropped = range(self.ids.start, len(self.keys) + count - self.capacity)
        if not (self.waits and dropped):
            return True
        readers = self.readers.values()
        return readers and all(
            i < it.position and i not in it.attempts for it in readers for i in dropped
        )

    def add(self):
        self._append(1, lambda keys, p: [self.table.add(row(keys[0], self.width), p and p[0], 0)])

    def extend(self):
        count = self.random.randint(0, self.capacity)
        self._append(count, lambda keys, p: self.table.extend(rows(keys, self.width), p, 0))

    def _append(self, count, call):
        keys = [self.random.getrandbits(40) for _ in range(count)]
        given = self.random.choice([None, [self.random.choice([0, 0.5, 3, 7.0]) for _ in keys]])
        if not self.has_room(count):
            with pytest.raises(tw.Timeout):
                call(keys, given)
            return
        assert list(call(keys, given)) == list(range(len(self.keys), len(self.keys) + count))
        self.keys += keys
        self.priorities += given or [self.highest] * count
        self.highest = max([self.highest, *self.priorities])

    def read(self):
        ids = [self.random.randint(self.ids.start - 1, self.ids.stop) for _ in range(2)]
        if all(i in self.ids for i in ids):
            self._expect(self.table.read(ids), ids)
        else:
            with pytest.raises(tw.NotFound):
                self.table.read(ids)

    def latest(self):
        count, seen = self.random.randint(1, 12), len(self.keys) - self.random.randint(1, 2)
        if self.ids and self.ids[-1] > seen:
            self._expect(self.table.latest(count, seen, 0), self.ids[-count:])
        else:
            with pytest.raises(tw.Timeout):
                self.table.latest(count, seen, 0)

    def prioritize(self):
        ids = self.random.choices(range(len(self.keys))[-12:], k=3) if self.keys else []
        values = [self.random.choice([0, 0, 0.25, 2, 11]) for _ in ids]
        self.table.set_priorities(ids, values)
        for i, value in dict(zip(ids, values, strict=True)).items():
            if i in self.ids:
                self.priorities[i], self.highest = value, max(self.highest, value)

    def sample(self):
        prioritized = self.random.random() < 0.7
        weights = {i: self.priorities[i] if prioritized else 1 for i in self.ids}
        if not (total := sum(weights.values())):
            with pytest.raises(tw.NotFound):
                self.table.sample(1, prioritized=prioritized)
            return
        found = self.table.sample(8, self.random.getrandbits(64), prioritized)
        self._expect(found, found.ids)
        assert found.probabilities.tolist() == [weights[i] / total for i in found.ids]
        assert found.probabilities.all()

    def join(self):
        name = self.random.choice("ab")
        self.table.reader(name)
        self.readers.setdefault(name, ModelReader(self.ids.start))

    def remove(self):
        if self.readers and not self.takes:
            name = self.random.choice(sorted(self.readers))
            self.table.reader(name).remove()
            del self.readers[name]

    def _free(self, reader):
        returned = sorted(reader.attempts.keys() - reader.out)
        return [*returned, *range(reader.position, len(self.keys))]

    def take(self):
        if not self.readers:
            return
        name, count = self.random.choice(sorted(self.readers)), self.random.randint(1, 4)
        copy, reader = not self.waits or self.random.random() < 0.5, self.readers[name]
        free, stack = self._free(reader), ExitStack()
        ids = [i for i in free if i in self.ids][:count]
        if not ids:
            with pytest.raises(tw.Timeout), self.table.reader(name).take(count, 0, copy):
                pass
            return
        found = stack.enter_context(self.table.reader(name).take(count, 0, copy))
        self.takes.append((stack, reader, ids, found))
        self._expect(found, ids)
        missed = [i for i in free if i not in self.ids]
        assert found.missed == len(missed)
        for i in missed:
            reader.attempts.pop(i, None)
        reader.attempts |= {i: reader.attempts.get(i, 0) + 1 for i in ids}
        assert found.attempts.tolist() == [reader.attempts[i] for i in ids]
        assert found["body"].flags.writeable == copy
        reader.out.update(ids)
        reader.position = max(reader.position, ids[-1] + 1)

    def end(self):
        if not self.takes:
            return
        stack, reader, ids, found = self.takes.pop(self.random.randrange(len(self.takes)))
        self._expect(found, ids)  # lent rows have not been overwritten
        reader.out.difference_update(ids)
        if self.random.random() < 0.6:
            stack.close()
            for i in ids:
                del reader.attempts[i]
        else:
            with pytest.raises(ZeroDivisionError), stack:
                raise ZeroDivisionError

    def look(self):
        assert held(self.table) == {i: self.keys[i] for i in self.ids}
        assert {name: (it.ready, it.taken) for name, it in self.table.readers().items()} == {
            name: (len([i for i in self._free(it) if i in self.ids]), len(it.out))
            for name, it in self.readers.items()
        }

    def _expect(self, found, ids):
        assert found.ids.dtype == np.int64
        assert found.ids.tolist() == list(ids)
        assert keys_of(found) == [self.keys[i] for i in ids]


@pytest.mark.parametrize("when_full", ["overwrite", "wait"])
@pytest.mark.parametrize("seeds", [4, pytest.param(100, marks=pytest.mark.slow)])
def test_random_histories(store, when_full, seeds):
    for seed in range(seeds):
        # Wide rows are copied outside the lock.
        history = History(store, seed, when_full, width=10_000 if seed % 4 == 3 else 4)
        for _ in range(600 if store.shared_memory else 150):
            history.step()
        while history.takes:
            history.end()
        history.look()
