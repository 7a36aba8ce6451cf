"""What lets a retried `add` add once. A receipt counts from the moment that its rows do."""

import hashlib

from tensorwell_core.dtypes import Array
from tensorwell_core.table.results import Ticket


class Receipts:
    def __init__(self, memory: Array) -> None:
        self._pools = memory

    def find(self, ticket: Ticket) -> int | None:
        """The first id that the writer's latest call got, unless this call is later still."""
        writers, numbers, heads = self._pools[int(ticket.number > 0)]
        writer = _hash(ticket.writer)
        place = (writers == writer).argmax()
        if writers[place] == writer and ticket.number <= numbers[place]:
            return int(heads[place]) - 1
        return None

    def write(self, ticket: Ticket, first_id: int) -> None:
        """Before the rows are added. A new writer takes the place of the one idle for longest."""
        writers, numbers, heads = self._pools[int(ticket.number > 0)]
        writer = _hash(ticket.writer)
        place = (writers == writer).argmax()
        if writers[place] != writer:
            place = heads.argmin()
        heads[place] = first_id + 1  # the least that the head will be; 0 marks a free place
        writers[place], numbers[place] = writer, ticket.number

    def void_unfulfilled(self, head: int) -> None:
        for writers, _, heads in self._pools:
            unfulfilled = heads > head
            writers[unfulfilled] = 0
            heads[unfulfilled] = 0


def _hash(writer: str) -> int:
    digest = hashlib.blake2b(writer.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True) or 1
