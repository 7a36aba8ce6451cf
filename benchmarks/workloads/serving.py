"""The service as a program: how it starts, and how many requests it answers."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from time import perf_counter

import httpx

from benchmarks.payloads import expect, expect_same
from benchmarks.processes import LOOPBACK, Place, answers, free_port, proc_bytes, scratch, server
from benchmarks.systems.ours import service
from benchmarks.trials import Probed, Timed, Trial

_WRK = ("wrk", "--threads", "1", "--connections", "16", "--duration", "1s")
_SETTLE_SECONDS = 1.0


def start_python(place: Place, module: str) -> Iterator[Trial]:
    """A new interpreter that imports `module` and exits."""
    command = [sys.executable, "-c", f"import {module}; print({module}.__name__)"]
    yield Timed(
        lambda: subprocess.check_output(command, text=True),
        lambda said: expect_same(said.strip(), module),
    )


def start_service(place: Place) -> Iterator[Trial]:
    """From starting the process until /readyz answers."""

    def take() -> float:
        with scratch(place) as fresh:
            start = perf_counter()
            with service(fresh):
                return perf_counter() - start

    yield Probed(take)


def idle_memory(place: Place) -> Iterator[Trial]:
    def take() -> float:
        with scratch(place) as fresh, service(fresh) as started:
            time.sleep(_SETTLE_SECONDS)
            return proc_bytes(f"{started.pid}/status", "VmRSS")

    yield Probed(take)


def bare_route_under_load(place: Place) -> Iterator[Trial]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.systems.bare_route", port]
    with server(command, place, partial(answers, port, "/")):
        url = f"http://{LOOPBACK}:{port}/"
        expect_same(httpx.get(url, trust_env=False).json(), {"status": "ok"})
        yield Probed(partial(seconds_per_request, place, "GET", url, {}, b""))


def seconds_per_request(
    place: Place, method: str, url: str, headers: dict[str, str], body: bytes
) -> float:
    script, escaped = place.disk / "request.lua", "".join(f"\\{byte:03}" for byte in body)
    script.write_text(f'wrk.method = "{method}"\n' + (f'wrk.body = "{escaped}"\n' if body else ""))
    options = [f"--script={script}", *(f"--header={key}: {headers[key]}" for key in headers)]
    return 1 / requests_per_second(subprocess.check_output([*_WRK, *options, url], text=True))


def requests_per_second(report: str) -> float:
    """From wrk's report, which counts refusals as requests too."""
    expect("Non-2xx" not in report and "Socket errors" not in report, f"wrk saw errors:\n{report}")
    [rate] = re.findall(r"Requests/sec:\s*([\d.]+)", report)
    return float(rate)
