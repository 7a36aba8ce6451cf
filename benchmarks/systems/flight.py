"""Arrow Flight over TCP, sending a tensor as one record batch or as many."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from benchmarks.cases import Opener, System
from benchmarks.processes import LOOPBACK, Place, accepts, free_port, server
from tensorwell_core.dtypes import Array
from tensorwell_core.limits import MiB


class Flight:
    def __init__(self, location: str, max_chunksize: int | None) -> None:
        import pyarrow as pa
        from pyarrow import flight

        self._arrow = pa
        self._flight = flight
        self._connection = flight.connect(location)
        self._max_chunksize = max_chunksize

    def put(self, name: str, array: Array) -> None:
        table = self._arrow.table({"values": array})
        descriptor = self._flight.FlightDescriptor.for_command(name)
        writer, _ = self._connection.do_put(descriptor, table.schema)
        with writer:
            writer.write_table(table, max_chunksize=self._max_chunksize)

    def get(self, name: str) -> Array:
        """The server sends the batches that it was sent. Only several need joining."""
        table = self._connection.do_get(self._flight.Ticket(name)).read_all()
        array: Array = table.column(0).to_numpy()
        return array

    def close(self) -> None:
        list(self._connection.do_action("clear"))
        self._connection.close()


def _client(location: str, max_chunksize: int | None) -> closing[Flight]:
    return closing(Flight(location, max_chunksize))


@contextmanager
def _serve(place: Place, max_chunksize: int | None) -> Iterator[Opener[Flight]]:
    port = free_port()
    location = f"grpc://{LOOPBACK}:{port}"
    command = [sys.executable, "-m", "benchmarks.systems.flight_server", location]
    with server(command, place, partial(accepts, port)):
        yield partial(_client, location, max_chunksize)


FLIGHTS = (
    System("Flight (one batch)", partial(_serve, max_chunksize=None), ("pyarrow",)),
    System("Flight (1 MiB batches)", partial(_serve, max_chunksize=MiB // 4), ("pyarrow",)),
)
