"""What is kept of a step, so that a retry of its request can answer without applying it again.

A change commits its receipt in its own transaction, so whatever is killed, a retry finds either
both or neither.
"""

import hashlib
import time

import msgspec

from tensorwell_core import documents
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_RECEIPTS, RECEIPT_SECONDS
from tensorwell_core.store.index.database import Database, Queries

_RECEIPT_BYTES = 256
_PRUNED_AT_ONCE = 512


class Receipts(Queries):
    """The results of steps that changed something, within a fixed budget."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.answered: list[str] = []
        """Requests that will not come again. Dropping their receipts is worth no transaction."""

    def of(self, request: str) -> dict[int, Handle | int]:
        sql = "SELECT step, result FROM receipts WHERE request = ? AND expires > ?"
        return {step: _decode(text) for step, text in self._rows(sql, (request, time.time()))}

    def add(self, request: str, step: int, lease: str, result: Handle | int) -> None:
        header, text = self._header, encode(result)
        self.drop_answered()
        before, end = header.receipts, int(time.time()) + RECEIPT_SECONDS + 1
        number = header.receipts = before + 1 + (len(text) + len(lease)) // _RECEIPT_BYTES
        header.receipts_end = end
        if before // _PRUNED_AT_ONCE != number // _PRUNED_AT_ONCE:
            self.prune()
        sql = "INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?, ?)"
        self._change(sql, (request, step, number, end, lease, text))

    def drop_answered(self) -> None:
        while self.answered:
            self._change("DELETE FROM receipts WHERE request = ?", (self.answered.pop(),))

    def prune(self) -> None:
        """A request keeps all its steps or none, since a retry would apply the others again."""
        sql = """DELETE FROM receipts WHERE request IN (
                     SELECT request FROM receipts GROUP BY request HAVING max(expires) <= ?
                     OR max(number) <= ? AND max(lease) NOT IN (SELECT id FROM leases))"""
        self._change(sql, (now := time.time(), self._header.receipts - MAX_RECEIPTS))
        if self._header.receipts_end <= now:
            self._header.receipts_end = 0


def digest(scope: str, key: str) -> str:
    """Callers with different prefixes cannot reach each other's receipts."""
    return hashlib.blake2b(f"{scope}\t{key}".encode(), digest_size=12).hexdigest()


def encode(result: Handle | int) -> str:
    """Attributes and a table's spec are left out, since they have no bound."""
    if isinstance(result, int):
        return str(result)
    return msgspec.json.encode(documents.as_row(result)[:-2]).decode()


def _decode(text: str) -> Handle | int:
    row = msgspec.json.decode(text)
    return row if isinstance(row, int) else documents.to_handle([*row, None, None])
