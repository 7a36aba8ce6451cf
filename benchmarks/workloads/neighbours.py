"""How long one client's small calls wait while another gives the service a great deal to do."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from time import perf_counter

import numpy as np

import tensorwell as tw
from benchmarks import workers
from benchmarks.cases import handing
from benchmarks.payloads import expect_same, payload, stamp
from benchmarks.systems.ours import Service, empty_out
from benchmarks.trials import Probed, Timed, Trial
from tensorwell_core.limits import KiB

WORK = ("fill_", "full", "put")

_LABEL = "neighbour"
_PAUSE_SECONDS = 0.001
_QUIET_CALLS = 50


def delay(service: Service, work: str, nbytes: int, shared_memory: bool) -> Iterator[Trial]:
    """A sample is the slowest small put or read during one large call, less a quiet one."""
    array = payload(KiB)
    with service.connect(shared_memory=shared_memory) as store, workers.worker() as neighbour:

        def small_calls() -> tuple[float, float]:
            stamp(array)
            time.sleep(_PAUSE_SECONDS)
            start = perf_counter()
            store.put("small", array)
            between = perf_counter()
            got = store.read("small")
            end = perf_counter()
            expect_same(got, array)
            return between - start, end - between

        def take() -> float:
            quiet = [small_calls() for _ in range(_QUIET_CALLS)]
            neighbour.send(workers.turn, _LABEL, 0, 1)
            busy = [small_calls()]
            while not neighbour.has_answered():
                busy.append(small_calls())
            neighbour.receive()
            by_call = zip(zip(*busy, strict=True), zip(*quiet, strict=True), strict=True)
            return float(max(0, *(max(now) - statistics.median(then) for now, then in by_call)))

        neighbour.call(workers.enter, _LABEL, handing(service), partial(_heavy, work, nbytes))
        yield Probed(take)
        neighbour.call(workers.verify, _LABEL)
        neighbour.call(workers.leave, _LABEL)
        empty_out(store)


def _heavy(work: str, nbytes: int, service: Service) -> Iterator[Trial]:
    count = nbytes // 4
    with service.connect(shared_memory=False) as store:
        array = payload(nbytes if work == "put" else KiB)
        target = store.zeros(count, name="large") if work == "fill_" else None

        def call() -> tw.Tensor:
            if work == "put":
                return store.put("large", array)
            value = float(array[0])
            return store.full(count, value) if target is None else target.fill_(value)

        def check(tensor: tw.Tensor) -> None:
            expect_same(tensor.numpy(), array if work == "put" else np.full(count, array[0]))

        yield Timed(call, check, lambda: stamp(array))
