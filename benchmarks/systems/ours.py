"""Tensorwell, by each way to reach it. The service runs with its default settings."""

import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tensorwell as tw
from benchmarks.cases import Opener, System, handing
from benchmarks.processes import LOOPBACK, Place, answers, free_port, server
from tensorwell_core.dtypes import Array


@dataclass(frozen=True)
class Service:
    url: str
    token: str
    pid: int
    directory: Path

    def connect(self, *, shared_memory: bool) -> tw.Store:
        return tw.connect(self.url, self.token, shared_memory=shared_memory)


@contextmanager
def service(place: Place, *flags: object, port: int | None = None) -> Iterator[Service]:
    port, token, directory = port or free_port(), secrets.token_hex(24), place.memory / "store"
    command = [sys.executable, "-m", "tensorwell_service", "serve", "--dir", directory, *flags]
    command += ["--disk-dir", place.disk / "store", "--host", LOOPBACK, "--port", port]
    is_ready = partial(answers, port, "/readyz")
    with server(command, place, is_ready, {"TENSORWELL_TOKEN": token}) as process:
        yield Service(f"http://{LOOPBACK}:{port}", token, process.pid, directory)


@dataclass
class Tensorwell:
    store: tw.Store
    place: Place
    reopen: Opener["Tensorwell"]
    """For another process."""

    def put(self, name: str, array: Array) -> None:
        self.store.put(name, array)

    def get(self, name: str) -> Array:
        return self.store.get(name).numpy()

    def put_group(self, name: str, arrays: dict[str, Array]) -> None:
        self.store.put_group(name, arrays)

    def get_group(self, name: str) -> dict[str, Array]:
        return self.store.get_group(name).numpy()


class OverHttp(Tensorwell):
    def get(self, name: str) -> Array:
        return self.store.read(name)


def empty_out(store: tw.Store) -> None:
    for group in store.list_groups():
        store.delete_group(str(group.name))
    for name in [*store, *(table.name for table in store.list_tables())]:
        store.delete(name)


@contextmanager
def _client(reach: Callable[[], tw.Store], place: Place) -> Iterator[Tensorwell]:
    with reach() as store:
        kind = Tensorwell if store.shared_memory else OverHttp
        yield kind(store, place, partial(_client, reach, place))
        empty_out(store)


def _embedded(place: Place) -> AbstractContextManager[Opener[Tensorwell]]:
    reach = partial(tw.open, place.memory / "store", disk_dir=place.disk / "store")
    return nullcontext(partial(_client, reach, place))


@contextmanager
def _served(place: Place, *, shared_memory: bool) -> Iterator[Opener[Tensorwell]]:
    with service(place) as started:
        yield partial(_client, partial(started.connect, shared_memory=shared_memory), place)


@contextmanager
def _unconnected(place: Place) -> Iterator[Opener[Service]]:
    with service(place) as started:
        yield handing(started)


EMBEDDED = System("embedded", _embedded)
SHARED_MEMORY = System("shared memory", partial(_served, shared_memory=True))
HTTP = System("HTTP", partial(_served, shared_memory=False))
PATHS = (EMBEDDED, SHARED_MEMORY, HTTP)

SERVICE = System("Tensorwell", _unconnected)
"""For workloads that connect by themselves."""
