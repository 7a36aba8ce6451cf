"""uvicorn's HTTP protocol, with what long requests need to know about their connection."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorwell_core.errors import Unavailable

T = TypeVar("T")


class Connection(HttpToolsProtocol):
    closed: asyncio.Future[None]
    ending: asyncio.Future[None]
    """Done once the client has gone, or the service drains: requests that only wait then stop."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.closed, self.ending = self.loop.create_future(), self.loop.create_future()
        # uvicorn times only the silence after a response, not that before the first request.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["connection"] = self

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.closed.set_result(None)
        self._end()

    def shutdown(self) -> None:
        super().shutdown()
        self._end()

    async def while_open(self, waiting: Awaitable[T]) -> T:
        task: asyncio.Future[Any] = asyncio.ensure_future(waiting)
        try:
            await asyncio.wait([task, self.ending], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                result: T = task.result()
                return result
            raise Draining("the service is stopping; ask again")
        finally:
            task.cancel()

    def _end(self) -> None:
        if not self.ending.done():
            self.ending.set_result(None)


class Draining(Unavailable):
    """The client should repeat the request, which another worker or a restart will answer."""


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["state"]["connection"]
    return connection
