"""Several processes at once, each calling as fast as it can on names of its own."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Literal

from benchmarks import workers
from benchmarks.cases import Opener, Workload
from benchmarks.systems.client import Client
from benchmarks.trials import Probed, Trial
from benchmarks.workloads import storing

Verb = Literal["get", "put"]

_LABEL = "member"
_WINDOW_SECONDS = 0.2


def crowd(
    opener: Opener[Client], size: int, verb: Verb, nbytes: int, prefix: str = ""
) -> Iterator[Trial]:
    """A sample is a window of time, divided by all the calls that were made in it."""
    with ExitStack() as stack:
        members = [stack.enter_context(workers.worker()) for _ in range(size)]
        for number, member in enumerate(members):
            workload = _workload(verb, nbytes, f"{prefix}{number}/")
            member.call(workers.enter, _LABEL, opener, workload)
            member.call(workers.warm_up, _LABEL, _WINDOW_SECONDS, 10)

        def take() -> float:
            start = perf_counter()
            for member in members:
                member.send(_count_calls)
            calls: int = sum(member.receive() for member in members)
            seconds = perf_counter() - start
            for member in members:
                member.call(workers.verify, _LABEL)
            return seconds / calls

        yield Probed(take)
        for member in members:
            member.call(workers.leave, _LABEL)


def _workload(verb: Verb, nbytes: int, prefix: str) -> Workload:
    if verb == "get":
        return partial(storing.get, nbytes=nbytes, names=100, prefix=prefix)
    return partial(storing.put, nbytes=nbytes, name=f"{prefix}x")


def _count_calls() -> int:
    return len(workers.turn(_LABEL, _WINDOW_SECONDS, sys.maxsize))
