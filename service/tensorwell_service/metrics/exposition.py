"""The metrics in Prometheus's formats."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import choose_encoder
from prometheus_client.utils import floatToGoString

from tensorwell_core.errors import OutOfMemory, TensorwellError
from tensorwell_core.handle import Limit, Usage
from tensorwell_service.metrics.tables import TableTotals
from tensorwell_service.metrics.tally import BOUNDS, Totals

if TYPE_CHECKING:
    from tensorwell_service.cluster.member import Status

_BUCKETS = [floatToGoString(bound) for bound in (*BOUNDS, np.inf)]  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Scrape:
    usage: Usage
    limits: list[Limit]
    tables: TableTotals
    totals: Totals
    cluster: "Status | None"

    def encode(self, accept: str) -> tuple[bytes, str]:
        """The body and its content type."""
        encoder, content_type = choose_encoder(accept)
        return encoder(self), content_type

    def collect(self) -> Iterator[Metric]:
        yield from _of_store(self.usage)
        yield from _of_limits(self.limits)
        yield from _of_tables(self.tables)
        yield from _of_requests(self.totals)
        if self.cluster:
            yield from _of_cluster(self.cluster)


def _of_store(usage: Usage) -> Iterator[Metric]:
    memory = GaugeMetricFamily(
        "tensorwell_memory_bytes",
        "Shared memory by state. Pooled is part of free.",
        labels=["state"],
    )
    for state in ("named", "held", "pooled", "free"):
        memory.add_metric([state], getattr(usage, state))
    yield memory
    yield GaugeMetricFamily("tensorwell_capacity_bytes", "The store's limit.", usage.capacity)
    yield GaugeMetricFamily("tensorwell_disk_bytes", "Tensors on the disk device.", usage.disk)
    yield GaugeMetricFamily("tensorwell_tensors", "Names, with groups' members.", usage.tensors)
    yield GaugeMetricFamily("tensorwell_groups", "Groups.", usage.groups)


def _of_limits(limits: list[Limit]) -> Iterator[Metric]:
    labels = ["prefix", "evict"]
    size = GaugeMetricFamily("tensorwell_limit_bytes", "What a prefix may take.", labels=labels)
    used = GaugeMetricFamily("tensorwell_limit_used_bytes", "What it takes.", labels=labels)
    evictions = CounterMetricFamily(
        "tensorwell_evictions_total", "Names that its limit has evicted.", labels=["prefix"]
    )
    for limit in limits:
        values = [limit.prefix, str(limit.evict).lower()]
        size.add_metric(values, limit.size)
        used.add_metric(values, limit.used)
        evictions.add_metric([limit.prefix], limit.evictions)
    yield from (size, used, evictions)


def _of_tables(totals: TableTotals) -> Iterator[Metric]:
    for name, meaning, value in (
        ("tables", "Tables.", totals.tables),
        ("table_rows", "The rows that all tables hold.", totals.rows),
        ("table_greatest_lag_rows", "What the slowest reader has yet to do.", totals.greatest_lag),
    ):
        yield GaugeMetricFamily(f"tensorwell_{name}", meaning, value)


def _of_requests(totals: Totals) -> Iterator[Metric]:
    requests: Counter[tuple[str, ...]] = Counter()
    errors: Counter[tuple[str, ...]] = Counter()
    by_route: dict[str, np.ndarray] = {}
    for (route, method, status, error), numbers in sorted(totals.requests.items()):
        requests[route, method, status] += numbers[:-1].sum()
        if error:
            errors[route, error] += numbers[:-1].sum()
        for alarming in (OutOfMemory, TensorwellError):
            errors[route, alarming.__name__] += 0  # Prometheus sees no increase in a first sample
        by_route[route] = by_route.get(route, 0) + numbers
    moved = {("in",): totals.bytes_in, ("out",): totals.bytes_out}
    for name, meaning, labels, counts in (
        ("requests", "Requests that have ended.", ["route", "method", "status"], requests),
        ("errors", "Requests that failed, by exception.", ["route", "type"], errors),
        ("transferred_bytes", "The bodies of requests and responses.", ["direction"], moved),
    ):
        family = CounterMetricFamily(f"tensorwell_{name}_total", meaning, labels=labels)
        for values, count in counts.items():
            family.add_metric(values, count)
        yield family
    seconds = HistogramMetricFamily(
        "tensorwell_request_seconds", "From the headers to the last byte sent.", labels=["route"]
    )
    for route, numbers in by_route.items():
        seconds.add_metric(
            [route], list(zip(_BUCKETS, numbers[:-1].cumsum(), strict=True)), numbers[-1]
        )
    yield seconds


def _of_cluster(status: "Status") -> Iterator[Metric]:
    for name, meaning, value in (
        ("connected", "Whether this node reaches etcd.", status.connected),
        ("members", "Members that answer.", len(status.members)),
        ("silent", "Members that do not answer, and still count.", len(status.silent)),
        ("underreplicated", "Versions with fewer copies than wanted.", status.underreplicated),
    ):
        yield GaugeMetricFamily(f"tensorwell_cluster_{name}", meaning, value)
    members = GaugeMetricFamily("tensorwell_cluster_member", "One a node.", labels=["id", "url"])
    for member in status.members:
        members.add_metric([member.id, member.url], 1)
    yield members
