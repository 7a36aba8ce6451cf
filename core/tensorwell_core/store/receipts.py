"""Applying a retried request once.

A change commits its receipt in its own transaction, so whatever is killed, a retry finds either
both or neither.
"""

import json
import time
from collections.abc import Iterable
from contextvars import ContextVar

from tensorwell_core import documents
from tensorwell_core.handle import Handle
from tensorwell_core.store.catalog import Catalog

KEPT_SECONDS = 600

current_step: ContextVar[tuple[str, int] | None] = ContextVar("current_step", default=None)
"""The idempotency key of the request being served, and the position of its running operation."""


class Receipts:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def record(self, result: Handle) -> None:
        """Inside the transaction that makes the change."""
        if step := current_step.get():
            row = (*step, json.dumps(documents.of_handle(result)), time.time() + KEPT_SECONDS)
            self._catalog.rows("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?)", row)

    def find(self, request: str) -> dict[int, Handle]:
        rows = self._catalog.rows("SELECT step, result FROM receipts WHERE request = ?", (request,))
        return {step: documents.to_handle(json.loads(result)) for step, result in rows}

    def discard(self, requests: Iterable[str]) -> None:
        """For requests whose answer is known to have arrived."""
        rows = [(request,) for request in requests]
        self._catalog.write(
            self._catalog.execute_many, "DELETE FROM receipts WHERE request = ?", rows
        )

    def prune(self) -> None:
        old = "FROM receipts WHERE expires <= ?"
        if self._catalog.rows(f"SELECT 1 {old} LIMIT 1", (time.time(),)):
            self._catalog.write(self._catalog.rows, f"DELETE {old}", (time.time(),))
