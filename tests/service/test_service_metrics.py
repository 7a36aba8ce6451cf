"""/metrics, read with Prometheus's own parser. test_service_lifecycle.py has several workers."""

import asyncio
import re
import shutil
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
from watched import Metrics

import tensorwell as tw
from harness import ROOT, MiB, eventually
from tensorwell_core import fibers
from tensorwell_service.metrics.meter import Meter


@pytest.fixture
def client(guarded):
    """One connection, on which a request is counted before the next is served."""
    with guarded.http() as http:
        yield http


def test_the_gauges_are_the_stores_usage(client, owner):
    def shows(state, nbytes):
        """Not at once: a measurement that happened to be slow is kept for a while."""
        return Metrics(client)("memory_bytes", state=state) >= nbytes

    owner.zeros(3 * MiB, dtype="uint8", name="named")
    owner.zeros(5, name="far", device="disk")
    owner.put_group("group", {"a": np.ones(1), "b": np.ones(1)})
    held = owner.zeros(MiB, dtype="uint8")
    eventually(lambda: shows("held", held.nbytes))
    metrics, usage = Metrics(client), owner.usage()
    assert metrics("memory_bytes", state="named") == usage.named > 3 * MiB
    assert metrics("memory_bytes", state="held") == usage.held >= held.nbytes
    assert metrics("memory_bytes", state="free") == 256 * MiB - usage.used
    assert metrics("capacity_bytes") == 256 * MiB
    assert metrics("disk_bytes") == usage.disk > 0
    assert (metrics("tensors"), metrics("groups")) == (4, 1)
    owner.delete("named")
    eventually(lambda: shows("pooled", 3 * MiB))


def test_requests_are_counted_by_route_method_and_status(client, owner):
    owner.zeros(1, name="a/b")
    before = Metrics(client)
    for name in ("a/b", "a/b", "missing"):
        client.get(f"/v1/tensors/{name}")
    client.delete("/v1/tensors/a/b")
    after, route = Metrics(client), "/v1/tensors/{name}"

    def more(name, **labels):
        return after(name, route=route, **labels) - before(name, route=route, **labels)

    assert more("requests_total", method="GET", status="200") == 2
    assert more("requests_total", method="GET", status="404") == 1
    assert more("requests_total", method="DELETE", status="204") == 1
    assert more("errors_total") == more("errors_total", type="NotFound") == 1
    assert more("request_seconds_count") == more("request_seconds_bucket", le="+Inf") == 4


def test_durations_fall_into_their_buckets(client):
    before = Metrics(client)
    assert client.get("/v1/wait/never?timeout=0.15").status_code == 408
    after, route = Metrics(client), "/v1/wait/{name}"

    def more(name, **labels):
        return after(name, route=route, **labels) - before(name, route=route, **labels)

    assert more("request_seconds_bucket", le="0.1") == 0
    assert more("request_seconds_bucket", le="60.0") == 1
    assert 0.14 < more("request_seconds_sum") < 60


def test_a_batchs_error_is_counted_by_type_even_with_arrays_after_it(guarded, client, owner):
    owner.zeros(2, name="taken")
    before = Metrics(client)
    steps = [{"op": "read", "tensor": "taken"}, {"op": "zeros", "shape": [1], "name": "taken"}]
    assert client.post("/v1/batch", json={"operations": steps}).status_code == 409
    with guarded.connect(shared_memory=False) as store, pytest.raises(tw.OutOfMemory):
        store.empty(1 << 30)
    after = Metrics(client)
    for kind in ("AlreadyExists", "OutOfMemory"):
        labels = {"route": "/v1/batch", "type": kind}
        assert after("errors_total", **labels) - before("errors_total", **labels) == 1


def test_errors_worth_an_alert_start_at_zero(client):
    client.get("/healthz")
    [sample] = Metrics(client).of("errors_total", route="/healthz", type="OutOfMemory")
    assert sample.value == 0


def test_bodies_are_counted_to_the_byte(client, owner):
    before = Metrics(client)
    put = client.put(f"/v1/data/x?shape={3 * MiB}&dtype=uint8", content=bytes(3 * MiB))
    assert len(client.get("/v1/data/x").content) == 3 * MiB
    assert client.head("/v1/tensors/x").is_success
    after, name = Metrics(client), "transferred_bytes_total"
    assert after(name, direction="in") - before(name, direction="in") == 3 * MiB
    sent = len(before.text) + len(put.content) + 3 * MiB
    assert after(name, direction="out") - before(name, direction="out") == sent


def test_callers_cannot_make_up_labels(client):
    def roam(word, method):
        for path in (f"/{word}", f"/v1/tensors/{word}", f"/static/{word}"):
            client.get(path)
            client.get(path, headers={"authorization": word})
            client.request(method, path)
        client.post(f"/v1/tensors/x:{word}")
        Metrics(client)  # a series too
        return Metrics(client)

    first, second = roam("apples", "PROPFIND"), roam("pears", "PURGE")
    assert len(first.samples) == len(second.samples)
    assert not re.search("apples|pears|PROPFIND|PURGE", second.text)


def test_the_manual_lists_exactly_the_metrics(client):
    served = set(re.findall(r"^# TYPE (\w+)", Metrics(client).text, re.MULTILINE))
    page = (ROOT / "docs/service.md").read_text()
    listed = set(re.findall(r"^\| `(tensorwell_\w+)", page, re.MULTILINE))
    assert served == {name for name in listed if "cluster" not in name}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_has_no_complaint(client):
    client.get("/missing")
    text = Metrics(client).text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_openmetrics_is_served_on_request(client):
    response = client.get("/metrics", headers={"accept": "application/openmetrics-text"})
    assert response.headers["content-type"].startswith("application/openmetrics-text")
    assert response.text.endswith("# EOF\n")


def test_a_costly_measurement_is_shared_and_kept():
    measurements = []

    def usage():
        started = time.thread_time()
        while time.thread_time() < started + 0.1:
            pass
        measurements.append(object())
        return measurements[-1]

    async def ask():
        meter = Meter(SimpleNamespace(usage=usage))
        together = asyncio.gather(fibers.call(meter.usage), fibers.call(meter.usage))
        return [*await together, await fibers.call(meter.usage)]

    assert asyncio.run(ask()) == measurements * 3
