"""A program: a dict of Arrow tables behind Flight, at the location that it is given."""

import sys
from typing import Any

from pyarrow import flight


class Tables(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._tables: dict[bytes, Any] = {}

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        self._tables[descriptor.command] = reader.read_all()

    def do_get(self, context: Any, ticket: Any) -> Any:
        return flight.RecordBatchStream(self._tables[ticket.ticket])

    def do_action(self, context: Any, action: Any) -> list[bytes]:
        self._tables.clear()
        return []


if __name__ == "__main__":
    Tables(sys.argv[1]).serve()
