"""What happens around every request: it is admitted, given an id, counted and perhaps logged.

It is one plain ASGI layer, since each microsecond here is a percent of a small request.
"""

from __future__ import annotations  # or those of the closures are evaluated for each request

import asyncio
import json
import logging
import os
import re
from collections.abc import Awaitable
from time import perf_counter
from typing import NamedTuple

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorwell import protocol
from tensorwell_core.errors import TensorwellError, Unavailable
from tensorwell_service import problems
from tensorwell_service.auth import Guard
from tensorwell_service.logs import fields, log
from tensorwell_service.metrics.tally import BYTES_IN, BYTES_OUT, Sheet
from tensorwell_service.settings import Settings

_REQUEST_ID = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:=-]{1,128}")
_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_ERRORS = {protocol.problem_type(kind): kind.__name__ for kind in protocol.STATUSES}
_LOGGED_PATH_BYTES = 2000


class _Failure(NamedTuple):
    name: str
    detail: str | None = None
    bug: Exception | None = None


class Reception:
    def __init__(self, app: ASGIApp, settings: Settings, sheet: Sheet) -> None:
        self._app = app
        self._guard = Guard(settings)
        self._logs_all = settings.access_log
        self._sheet = sheet
        self._last_id = int.from_bytes(os.urandom(8))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, headers, cells = perf_counter(), dict(scope["headers"]), self._sheet.cells
        scope["state"]["headers"] = headers
        request_id = headers.get(_REQUEST_ID)
        if not (request_id and _PLAIN_ID.fullmatch(request_id)):
            self._last_id += 1
            request_id = b"%016x" % self._last_id
        method, status = scope["method"], 0
        error_response: list[Message] = []

        async def counting_receive() -> Message:
            message = await receive()
            cells[BYTES_IN] += len(message.get("body", b""))
            return message

        def counting_send(message: Message) -> Awaitable[None]:
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_REQUEST_ID, request_id)]
            elif method != "HEAD":
                cells[BYTES_OUT] += len(message.get("body", b""))
            if status >= 400:
                error_response.append(message)
            return send(message)

        try:
            app = self._guard.refusal(scope, headers) or self._app
            await app(scope, counting_receive, counting_send)
            failure = _failure_in(error_response) if error_response else None
        except asyncio.CancelledError:  # the time for draining is up, and the process is ending
            failure = _Failure(Unavailable.__name__, "the service stopped before it could finish")
            if not status:
                problem = protocol.to_problem(Unavailable(failure.detail))
                await problems.respond(problem)(scope, receive, counting_send)
        except Exception as error:  # answered already; uvicorn would log it without the id
            failure = _Failure(TensorwellError.__name__, bug=error)

        seconds = perf_counter() - started
        cells[BYTES_IN] += scope["state"].get("bypassed_bytes", 0)
        route = scope["route"].path_format if "route" in scope else "none"
        known_method = method if method in _METHODS else "other"
        self._sheet.count(
            (route, known_method, str(status), failure[0] if failure else ""), seconds
        )
        if self._logs_all or (failure and _level(status, failure) > logging.INFO):
            _log(scope, request_id, status, seconds, failure)


def _failure_in(response: list[Message]) -> _Failure:
    """From its problem document, which in a batch may have arrays after it."""
    try:
        start, first, *_ = response
        length = dict(start["headers"]).get(protocol.JSON_LENGTH.encode())
        problem = json.loads(first["body"][: length and int(length)])
        return _Failure(_ERRORS[problem["type"]], problem["detail"])
    except (ValueError, LookupError, TypeError):
        return _Failure("other")


def _level(status: int, failure: _Failure | None) -> int:
    if status == 500 or (failure and failure.bug):
        return logging.ERROR
    return logging.WARNING if status > 500 or status in (401, 403) else logging.INFO


def _log(
    scope: Scope, request_id: bytes, status: int, seconds: float, failure: _Failure | None
) -> None:
    """No headers and no query. Nor the detail of a caller's mistake, which may quote its data."""
    level = _level(status, failure)
    facts = fields(
        request_id=request_id.decode(),
        client=scope["client"] and scope["client"][0],
        method=scope["method"],
        path=scope["raw_path"][:_LOGGED_PATH_BYTES].decode(),
        status=status,
        ms=round(seconds * 1000, 2),
        error=failure and failure.name,
        detail=failure.detail if failure and level > logging.INFO else None,
    )
    log.log(level, "request", extra=facts, exc_info=failure and failure.bug)
