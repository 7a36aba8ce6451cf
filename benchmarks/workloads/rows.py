"""Adding and sampling transitions, and passing messages between two processes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from benchmarks.payloads import expect, expect_same
from benchmarks.systems.ours import Tensorwell
from benchmarks.systems.tables import FORK, Batch, Buffer, Channel, Fields, TableBuffer
from benchmarks.trials import Probed, Timed, Trial
from tensorwell_core.dtypes import Array

MakeBuffer: TypeAlias = Callable[[Any, Fields, int, bool], Buffer]
MakeChannel: TypeAlias = Callable[[Any, int], Channel]

BATCH = 256
_FALL_ASLEEP_SECONDS = 0.002


def _transition(observation: tuple[str, tuple[int, ...]]) -> Fields:
    numbers = {"action": ("int64", ()), "reward": ("float32", ()), "done": ("bool", ())}
    return {"obs": observation, "next_obs": observation, **numbers}


SMALL = _transition(("float32", (8,)))
FRAMES = _transition(("uint8", (84, 84, 4)))


def _columns(fields: Fields, actions: Array) -> dict[str, Array]:
    """Every value of a row follows from its action."""
    columns = {}
    for key, (dtype, shape) in fields.items():
        columns[key] = np.empty((len(actions), *shape), dtype)
        columns[key].T[...] = actions.astype(dtype)
    return columns


def _expect_whole(fields: Fields, batch: Batch) -> None:
    expect(len(batch["action"]) == BATCH, "the batch is short")
    for key, column in _columns(fields, batch["action"].reshape(-1)).items():
        expect_same(batch[key].reshape(column.shape), column)


def _filled(buffer: Buffer, fields: Fields, rows: int) -> Buffer:
    for start in range(0, rows, 1000):
        buffer.extend(_columns(fields, np.arange(start, min(start + 1000, rows)) % 251))
    return buffer


def add(client: Any, make: MakeBuffer, fields: Fields, rows: int) -> Iterator[Trial]:
    """To a full buffer, from arrays and Python's numbers, as an environment gives them."""
    buffer = _filled(make(client, fields, rows, False), fields, rows)
    row: dict[str, Any] = {key: one[0] for key, one in _columns(fields, np.array([255])).items()}
    row |= {key: value.item() for key, value in row.items() if not value.ndim}

    def check(_: object) -> None:
        for _ in range(rows):
            buffer.add(row)
        batch = buffer.sample(BATCH)
        _expect_whole(fields, batch)
        expect((batch["action"] == row["action"]).all(), "a row was not added")

    yield Timed(lambda: buffer.add(row), check)


def sample(client: Any, make: MakeBuffer, fields: Fields, rows: int) -> Iterator[Trial]:
    buffer = _filled(make(client, fields, rows, False), fields, rows)
    yield Timed(lambda: buffer.sample(BATCH), lambda batch: _expect_whole(fields, batch))


def sample_and_update(client: Any, make: MakeBuffer, fields: Fields, rows: int) -> Iterator[Trial]:
    buffer = _filled(make(client, fields, rows, True), fields, rows)
    errors = np.random.default_rng(0).random(BATCH) + 0.01
    yield Timed(
        lambda: buffer.sample_and_update(errors), lambda batch: _expect_whole(fields, batch)
    )


def extend(client: Tensorwell, fields: Fields, rows: int) -> Iterator[Trial]:
    table = TableBuffer(client, fields, rows, False).table
    columns = _columns(fields, np.arange(BATCH))
    yield Timed(lambda: table.extend(columns), lambda ids: expect_same(table.read(ids), columns))


def batch_bytes(fields: Fields) -> int:
    return sum(column.nbytes for column in _columns(fields, np.arange(BATCH)).values())


@contextmanager
def _beside(other: Callable[[Any], None]) -> Iterator[Any]:
    """Runs `other` in a fork, and yields a pipe to it once it says that it is ready."""
    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=other, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def there_and_back(client: Any, make: MakeChannel, nbytes: int) -> Iterator[Trial]:
    there, back = make(client, nbytes), make(client, nbytes)
    message = np.random.default_rng(0).integers(256, size=nbytes, dtype=np.uint8)

    def echo(pipe: Any) -> None:
        receive, send = there.receiver(), back.sender()
        pipe.send(None)
        while True:
            with receive() as arrived:
                send(arrived["data"][0])

    def round_trip() -> Array:
        send(message)
        with receive() as arrived:
            answer: Array = arrived["data"][0]
            return answer

    def stamp() -> None:
        message[[0, -1]] += 1

    with _beside(echo):
        send, receive = there.sender(), back.receiver()
        yield Timed(round_trip, lambda answer: expect_same(answer, message), stamp)


def one_way(client: Any, make: MakeChannel, nbytes: int) -> Iterator[Trial]:
    """From the start of sending until a consumer that was asleep has the array."""
    channel = make(client, nbytes)
    message = np.random.default_rng(0).integers(256, size=nbytes, dtype=np.uint8)
    probes = slice(None, None, nbytes // 64)

    def consume(pipe: Any) -> None:
        receive = channel.receiver()
        pipe.send(None)
        while True:
            with receive() as arrived:
                now, some = time.monotonic(), arrived["data"][0, probes].copy()
            pipe.send((now, some))

    def take() -> float:
        message[probes] += 1
        time.sleep(_FALL_ASLEEP_SECONDS)
        start = time.monotonic()
        send(message)
        end, some = pipe.recv()
        expect_same(some, message[probes])
        return float(end - start)

    with _beside(consume) as pipe:
        send = channel.sender()
        for _ in range(20):  # until all its slots have been used
            take()
        yield Probed(take)
