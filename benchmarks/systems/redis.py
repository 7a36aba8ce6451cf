"""Redis without persistence, through hiredis on one connection, with no pool and no timeouts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Opener, System
from benchmarks.processes import LOOPBACK, Place, accepts, free_port, server
from tensorwell_core.dtypes import Array
from tensorwell_core.limits import MiB

_LIMITS = ("--proto-max-bulk-len", "4gb", "--client-query-buffer-limit", "4gb")


@dataclass
class Redis:
    connection: Any

    def put(self, name: str, array: Array) -> None:
        self.connection.set(name, array.data.cast("B"))  # a memoryview is sent without a copy

    def get(self, name: str) -> Array:
        return np.frombuffer(self.connection.get(name), np.float32)


@contextmanager
def _client(address: int | Path) -> Iterator[Redis]:
    import redis

    where: dict[str, Any] = {"unix_socket_path": str(address)}
    if isinstance(address, int):
        where = {"host": LOOPBACK, "port": address}
    tuning = {"single_connection_client": True, "socket_timeout": None, "socket_read_size": MiB}
    with redis.Redis(**where, **tuning) as connection:
        yield Redis(connection)
        connection.flushall()


@contextmanager
def _serve(place: Place, *, tcp: bool) -> Iterator[Opener[Redis]]:
    address = free_port() if tcp else place.memory / "redis.sock"
    listen = ["--port", address] if tcp else ["--port", 0, "--unixsocket", address]
    command = ["redis-server", "--bind", LOOPBACK, *listen, "--dir", place.disk, "--save", ""]
    with server([*command, *_LIMITS], place, partial(accepts, address)):
        yield partial(_client, address)


_NEEDS = ("redis", "hiredis"), ("redis-server",)
REDIS_TCP = System("Redis (TCP)", partial(_serve, tcp=True), *_NEEDS)
REDIS_ON_HOST = (System("Redis (Unix socket)", partial(_serve, tcp=False), *_NEEDS), REDIS_TCP)
