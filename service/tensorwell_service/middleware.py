"""What happens around every request: it is admitted, given an id, counted and perhaps logged.

It is one plain ASGI layer, since each microsecond here is a percent of a small request.
"""

import asyncio
import json
import logging
import os
import re
from collections.abc import Iterable
from time import perf_counter
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from tensorwell import protocol
from tensorwell_core.errors import TensorwellError, Unavailable
from tensorwell_service import problems
from tensorwell_service.auth import Guard
from tensorwell_service.exchange import Header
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
        started, state = perf_counter(), scope["state"]
        exchange, headers = state["exchange"], state["headers"]
        request_id = headers.get(_REQUEST_ID)
        if not (request_id and _PLAIN_ID.fullmatch(request_id)):
            self._last_id += 1
            request_id = b"%016x" % self._last_id
        exchange.request_id = request_id

        try:
            await (self._guard.refusal(scope, headers) or self._app)(scope, receive, send)
            failure = exchange.problem and _failure_in(*exchange.problem)
        except asyncio.CancelledError:  # the time for draining is up, and the process is ending
            failure = _Failure(Unavailable.__name__, "the service stopped before it could finish")
            if not exchange.status:
                problem = protocol.to_problem(Unavailable(failure.detail))
                await problems.respond(problem)(scope, receive, send)
        except Exception as error:  # it is answered already
            failure = _Failure(TensorwellError.__name__, bug=error)

        seconds, status, sheet = perf_counter() - started, exchange.status, self._sheet
        sheet.cells[BYTES_IN] += exchange.bytes_in
        sheet.cells[BYTES_OUT] += exchange.bytes_out
        route = scope["route"].path_format if "route" in scope else "none"
        method = scope["method"] if scope["method"] in _METHODS else "other"
        sheet.count((route, method, str(status), failure[0] if failure else ""), seconds)
        if self._logs_all or (failure and _level(status, failure) > logging.INFO):
            _log(scope, request_id, status, seconds, failure)


def _failure_in(headers: Iterable[Header], body: bytes) -> _Failure:
    """From its problem document, which in a batch may have arrays after it."""
    try:
        length = dict(headers).get(protocol.JSON_LENGTH.encode(), len(body))
        problem = json.loads(body[: int(length)])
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
