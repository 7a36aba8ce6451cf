"""Running cases: contestants take turns, in an order that changes every round."""

import random
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

from benchmarks import workers
from benchmarks.cases import Case, Contestant, Opener, Pace, System
from benchmarks.processes import SHARED_MEMORY, Failure, proc_bytes, scratch, uninterrupted
from benchmarks.results import Result
from tensorwell_core.sizes import format_size


class Seat(NamedTuple):
    """A system that has been started."""

    worker: workers.Worker
    opener: Opener[Any]


class Runner:
    """Starts each system when a case first needs it, and keeps it until it is closed."""

    def __init__(self, *, quick: bool = False) -> None:
        self._quick = quick
        self._stack = ExitStack()
        self._seats: dict[System[Any], Seat] = {}

    def run(self, case: Case) -> Result:
        result = Result(case.name, case.unit, list(case.comparisons))
        for contestant in case.contestants:
            if reason := _obstacle(case, contestant):
                result.absent[contestant.label] = reason
        present = [each for each in case.contestants if each.label not in result.absent]
        pace = case.pace.hurried() if self._quick else case.pace
        try:
            result.samples = self._measure(present, pace)
        except Failure as failure:
            result.error = str(failure)
            self.close()  # whatever it left behind must not touch the next case
        return result

    def close(self) -> None:
        with uninterrupted():
            self._seats.clear()
            self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _measure(self, contestants: list[Contestant], pace: Pace) -> dict[str, list[float]]:
        samples: dict[str, list[float]] = {each.label: [] for each in contestants}
        for each in contestants:
            with self._seat_of(each) as (worker, opener):
                worker.call(workers.enter, each.label, opener, each.workload)
        for each in contestants:
            with self._seat_of(each) as (worker, _):
                worker.call(workers.warm_up, each.label, pace.seconds, pace.calls)
        for each in schedule(contestants, pace.rounds):
            with self._seat_of(each) as (worker, _):
                taken = worker.call(workers.turn, each.label, pace.seconds, pace.calls)
            samples[each.label] += taken
        for step in (workers.verify, workers.leave):
            for each in contestants:
                with self._seat_of(each) as (worker, _):
                    worker.call(step, each.label)
        return samples

    @contextmanager
    def _seat_of(self, contestant: Contestant) -> Iterator[Seat]:
        system = contestant.system
        try:
            if system not in self._seats:
                place = self._stack.enter_context(scratch())
                opener = self._stack.enter_context(system.serve(place))
                self._seats[system] = Seat(self._stack.enter_context(workers.worker()), opener)
            yield self._seats[system]
        except (Failure, OSError) as error:
            raise Failure(f"{contestant.label}: {error}") from error
        time.sleep(system.spin_seconds)


def schedule(contestants: list[Contestant], rounds: int) -> Iterator[Contestant]:
    """Shuffled, so that neither a drift of the machine nor a predecessor favours anyone."""
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(contestants, len(contestants))


def _obstacle(case: Case, contestant: Contestant) -> str | None:
    if missing := contestant.system.missing():
        return f"needs {', '.join(missing)}"
    room = min(proc_bytes("meminfo", "MemAvailable"), shutil.disk_usage(SHARED_MEMORY).free)
    if case.memory > room:
        return f"needs {format_size(case.memory)} of free memory"
    return None
