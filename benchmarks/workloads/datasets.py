"""Datasets: records of a string, a label and tokens, items of tensors, and scattered rows."""
# ruff: noqa: S301

import pickle
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any, TypeAlias

import numpy as np

import tensorwell as tw
from benchmarks.payloads import expect, expect_same, stamp
from benchmarks.processes import Place, proc_bytes
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Probed, Timed, Trial

Record: TypeAlias = dict[str, Any]

_DISTINCT = 5_000
_READS = 1_000


def read_records(client: Tensorwell, count: int) -> Iterator[Trial]:
    records: Any = client.store.put_group("data", {"r": tw.records(_records(count))})["r"]
    yield _random_reads(records.__getitem__, count)


def read_arrow(place: Place, count: int) -> Iterator[Trial]:
    """From its columns, which is faster than `slice(i, 1).to_pylist()`."""
    import pyarrow as pa

    texts, labels, tokens = pa.RecordBatch.from_pylist(list(_records(count))).columns

    def read(position: int) -> Record:
        return {
            "text": texts[position].as_py(),
            "label": labels[position].as_py(),
            "tokens": tokens[position].values.to_numpy(),
        }

    yield _random_reads(read, count)


def read_pickles(place: Place, count: int) -> Iterator[Trial]:
    pickles = [pickle.dumps(record) for record in _records(count)]
    yield _random_reads(lambda position: pickle.loads(pickles[position]), count)


def build_records(client: Tensorwell, count: int) -> Iterator[Trial]:
    store, distinct = client.store, _distinct()
    yield Timed(
        lambda: store.put_group("data", {"r": tw.records(islice(cycle(distinct), count))}),
        lambda group: _expect_record(group["r"][-1], distinct, count - 1),
    )


def build_pickles(place: Place, count: int) -> Iterator[Trial]:
    distinct = _distinct()
    yield Timed(
        lambda: list(map(pickle.dumps, islice(cycle(distinct), count))),
        lambda pickles: _expect_record(pickle.loads(pickles[-1]), distinct, count - 1),
    )


def memory_of_building(client: Tensorwell, count: int) -> Iterator[Trial]:
    distinct = _distinct()

    def take() -> float:
        seen = []

        def watched() -> Iterator[Record]:
            for position, record in enumerate(islice(cycle(distinct), count)):
                if position % 500 == 0:
                    seen.append(proc_bytes("self/status", "RssAnon"))
                yield record

        records: Any = client.store.put_group("data", {"r": tw.records(watched())})["r"]
        seen.append(proc_bytes("self/status", "RssAnon"))
        _expect_record(records[-1], distinct, count - 1)
        return max(seen) - seen[0]

    yield Probed(take)


def memory_of_a_worker(client: Tensorwell, count: int, reads: int, method: str) -> Iterator[Trial]:
    """After as many reads for any count, since collecting garbage copies a parent's pages."""
    from torch.utils.data import DataLoader

    records = client.store.put_group("data", {"r": tw.records(_records(count))})["r"]
    positions = (np.arange(reads) % count).reshape(-1, _READS)

    def take() -> float:
        options = {"num_workers": 1, "multiprocessing_context": method}
        batches = list(DataLoader(records, batch_sampler=positions, collate_fn=_weigh, **options))
        expect_same(sum(length for length, _ in batches), reads)
        return float(batches[-1][1])

    yield Probed(take)


def items(client: Tensorwell, *, mapped: bool) -> Iterator[Trial]:
    random = np.random.default_rng(0)
    data: dict[str, Any] = {
        "images": random.random((5_000, 28, 28), np.float32),
        "labels": np.arange(5_000),
    }
    group, picked = client.store.put_group("data", data), _picked(5_000)
    members: Any = group.numpy() if mapped else group
    images, labels = members.values()

    def read() -> list[Any]:
        if mapped:
            return [(images[at].copy(), labels[at].item()) for at in picked]
        return [(images[at].numpy(copy=True), labels[at].item()) for at in picked]

    def check(got: list[Any]) -> None:
        expect_same([label for _, label in got], picked)
        expect_same(np.stack([image for image, _ in got]), data["images"][picked])

    yield Timed(read, check)


def rows(client: Tensorwell, verb: str) -> Iterator[Trial]:
    store, random = client.store, np.random.default_rng(0)
    table = store.zeros(100_000, 128, name=verb)
    picked = random.choice(100_000, _READS, replace=False)
    table[picked] = values = random.random((_READS, 128), np.float32)
    if verb == "gather":
        yield Timed(lambda: store.read(verb, picked), lambda got: expect_same(got, values))
    else:
        yield Timed(
            lambda: table.assign_(picked, values),
            lambda _: expect_same(store.read(verb, picked), values),
            lambda: stamp(values),
        )


def _distinct() -> list[Record]:
    random = np.random.default_rng(0)
    return [
        {
            "text": f"{number} " + "word " * length,
            "label": number % 10,
            "tokens": random.integers(50_000, size=length, dtype=np.int32),
        }
        for number, length in enumerate(random.integers(4, 64, _DISTINCT).tolist())
    ]


def _records(count: int) -> Iterator[Record]:
    return islice(cycle(_distinct()), count)


def _picked(count: int) -> list[int]:
    picked: list[int] = np.random.default_rng(1).integers(count, size=_READS).tolist()
    return picked


def _random_reads(read: Callable[[int], Record], count: int) -> Trial:
    picked, distinct = _picked(count), _distinct()

    def check(got: list[Record]) -> None:
        for record, position in zip(got, picked, strict=True):
            _expect_record(record, distinct, position)

    return Timed(lambda: list(map(read, picked)), check)


def _expect_record(record: Record, distinct: list[Record], position: int) -> None:
    expected = distinct[position % _DISTINCT]
    expect(record["text"] == expected["text"], f"record {position} has another text")
    expect(record["label"] == expected["label"], f"record {position} has another label")
    expect_same(record["tokens"], expected["tokens"])


def _weigh(batch: list[Record]) -> tuple[int, int]:
    return len(batch), proc_bytes("self/smaps_rollup", "Pss_Anon")
