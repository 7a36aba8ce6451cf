"""The memory that a large HTTP transfer takes, beyond the tensor, in a new server and client."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from benchmarks import workers
from benchmarks.payloads import expect_same, payload
from benchmarks.processes import Place, proc_bytes, scratch
from benchmarks.systems.ours import Service, service
from benchmarks.trials import Probed, Trial
from tensorwell_core.limits import GiB

Transfer = Literal["put", "read", "copy_"]

_SAMPLE_SECONDS = 0.002


def memory_beyond_the_tensor(place: Place, transfer: Transfer, nbytes: int) -> Iterator[Trial]:
    """The larger of the server's peak and the client's. `copy_` may also stage its body."""

    def take() -> float:
        with (
            scratch(place) as fresh,
            service(fresh, "--capacity", 2 * nbytes + GiB) as started,
            started.connect(shared_memory=True) as store,
        ):
            if transfer == "read":
                store.put("x", payload(nbytes))
            elif transfer == "copy_":
                store.zeros(nbytes // 4, name="x")
            with workers.worker() as client:
                client.send(_transfer, started, transfer, nbytes)
                in_server = _watch(started, client, allowed=0 if transfer == "read" else nbytes)
                in_client: int = client.receive()
            if transfer != "read":
                expect_same(store.get("x").numpy(), payload(nbytes))
        return max(in_server, in_client)

    yield Probed(take)


def _watch(started: Service, client: workers.Worker, allowed: int) -> int:
    """The server's peak counts the store's pages that it maps, so its own memory is sampled."""

    def sample() -> tuple[int, int]:
        return proc_bytes(f"{started.pid}/status", "RssAnon"), _bytes_in(started.directory)

    samples = [sample()]
    while not client.has_answered(_SAMPLE_SECONDS):
        samples.append(sample())
    private, shared = (max(series) - series[0] for series in zip(*samples, strict=True))
    return int(private + max(shared - allowed, 0))


def _bytes_in(directory: Path) -> int:
    total = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def _transfer(started: Service, transfer: Transfer, nbytes: int) -> int:
    """Returns how far this process's peak rose, apart from the array that it was to receive."""
    with started.connect(shared_memory=False) as store:
        array = None if transfer == "read" else payload(nbytes)
        before = proc_bytes("self/status", "VmRSS")
        if transfer == "read":
            array = store.read("x")
            before += nbytes
        elif transfer == "put":
            store.put("x", array)
        else:
            store.get("x").copy_(array)
        peak = proc_bytes("self/status", "VmHWM")
    if transfer == "read":
        expect_same(array, payload(nbytes))
    return peak - before
