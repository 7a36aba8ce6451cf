"""The targets for small calls over HTTP, and for awaited ones."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.cases import Case, Comparison, Pace, race
from benchmarks.systems.flight import FLIGHTS
from benchmarks.systems.ours import EMBEDDED, HTTP
from benchmarks.workloads import bundling, serving, small_calls, storing
from tensorwell_core.limits import KiB

_FEW = Pace(rounds=5)
_FLIGHT = FLIGHTS[0]  # a small tensor is one batch either way


def cases(quick: bool) -> Iterator[Case]:
    yield from _typed_client()
    yield from _batches(100 if quick else 1000)
    yield from _plain_rest()
    yield from _awaited()


def _typed_client() -> Iterator[Case]:
    for verb in small_calls.VERBS:
        theirs, speedup = (storing.get, 2) if verb in ("get", "read") else (storing.put, 1.5)
        ours = HTTP.doing(small_calls.blocking, verb)
        yield race(f"HTTP {verb} 1 KiB", ours, [_FLIGHT.doing(theirs, KiB)], speedup)


def _batches(count: int) -> Iterator[Case]:
    ways: tuple[bundling.Way, ...] = ("group", "batch")
    for verb, workload, one_by_one in (
        ("put", bundling.put_many, bundling.put_one_by_one),
        ("read", bundling.read_many, bundling.read_one_by_one),
    ):
        flight = _FLIGHT.doing(one_by_one, count).called("Flight, one by one")
        contestants = [*(HTTP.doing(workload, way, count).called(way) for way in ways), flight]
        comparisons = [Comparison(way, (flight.label,), 5) for way in ways]
        yield Case(f"HTTP {verb} {count:,} small tensors", contestants, comparisons, _FEW)


def _plain_rest() -> Iterator[Case]:
    loaded = replace(HTTP.unstarted(), programs=("wrk",))
    bare = loaded.doing(serving.bare_route_under_load).called("bare FastAPI route")
    for verb in small_calls.VERBS:
        ours, speedup = loaded.doing(small_calls.under_load, verb), 0.7 if verb == "get" else 0.5
        yield race(f"REST {verb} under wrk, per request", ours, [bare], speedup, pace=Pace(3))


def _awaited() -> Iterator[Case]:
    for system in (HTTP, EMBEDDED):
        for verb in small_calls.VERBS:
            ours = system.doing(small_calls.awaited, verb).called("awaited")
            blocking = system.doing(small_calls.blocking, verb).called("blocking")
            yield race(f"awaited {verb} 1 KiB, {system.label}", ours, [blocking], 1 / 1.5)
