"""From the moment that one process starts to announce something until another has woken."""

import asyncio
import time
from collections.abc import Iterator

from benchmarks import workers
from benchmarks.cases import Opener
from benchmarks.payloads import expect_same
from benchmarks.processes import Place
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Probed, Trial
from tensorwell import AsyncStore

_FALL_ASLEEP_SECONDS = 0.005
_TIMEOUT_SECONDS = 60


def wait_for_a_put(client: Tensorwell, *, awaited: bool) -> Iterator[Trial]:
    store = client.store

    async def wait_on_the_loop(seen: int) -> tuple[int, float]:
        return await AsyncStore(store).wait("x", seen, _TIMEOUT_SECONDS), time.monotonic()

    def wait(seen: int) -> tuple[int, float]:
        return store.wait("x", seen, _TIMEOUT_SECONDS), time.monotonic()

    def take() -> float:
        seen = store.put("x", [0.0]).version
        writer.send(_put_soon)
        version, woken = loop.run(wait_on_the_loop(seen)) if awaited else wait(seen)
        written, start = writer.receive()
        expect_same(version, written)
        return float(woken - start)

    with workers.worker() as writer, asyncio.Runner() as loop:
        writer.call(_connect, client.reopen)
        take()
        yield Probed(take)


def wait_on_a_socket(place: Place) -> Iterator[Trial]:
    def take() -> float:
        start = writer.call(_answer_soon)
        return time.monotonic() - start

    with workers.worker() as writer:
        take()
        yield Probed(take)


# The rest runs in the writer. The monotonic clock is the same in every process.

_clients: list[Tensorwell] = []


def _connect(opener: Opener[Tensorwell]) -> None:
    _clients.append(workers.open_as_guest(opener))


def _put_soon() -> tuple[int, float]:
    start = _answer_soon()
    return _clients[0].store.put("x", [1.0]).version, start


def _answer_soon() -> float:
    time.sleep(_FALL_ASLEEP_SECONDS)
    return time.monotonic()
