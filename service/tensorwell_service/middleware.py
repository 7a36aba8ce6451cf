"""What happens around every request: it is admitted, given an id, counted and perhaps logged."""

import json
import logging
import os
import re
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from starlette.types import ASGIApp

from tensorwell import protocol
from tensorwell_core import fibers
from tensorwell_core.errors import TensorwellError
from tensorwell_core.rights import Rights
from tensorwell_service import problems
from tensorwell_service.auth import Guard
from tensorwell_service.dispatch import Dispatcher
from tensorwell_service.exchange import Request
from tensorwell_service.logs import fields, log
from tensorwell_service.metrics.tally import BYTES_IN, BYTES_OUT, Sheet
from tensorwell_service.settings import Settings
from tensorwell_service.zarr.cors import Viewers

_PLAIN_ID = re.compile(rb"[\w.:=-]{1,128}")
_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_ERRORS = {protocol.problem_type(kind): kind.__name__ for kind in protocol.STATUSES}
_LOGGED_PATH_BYTES = 2000


class _Verdict(NamedTuple):
    """See Note [Repeated heads]."""

    rights: Rights | None
    """Unless each request must be admitted anew."""
    route: str
    answer: Callable[[Request], ASGIApp]


class _Failure(NamedTuple):
    name: str
    detail: str | None = None
    bug: BaseException | None = None


class Reception:
    def __init__(self, dispatcher: Dispatcher, settings: Settings, sheet: Sheet) -> None:
        self._dispatcher = dispatcher
        self._viewers = Viewers(settings.cors_origins.split(",")) if settings.cors_origins else None
        self._guard = Guard(settings, self._viewers)
        self._logs_all = settings.access_log
        self._sheet = sheet
        self._last_id = int.from_bytes(os.urandom(8))

    def serve(self, request: Request) -> None:
        started, head, failure = perf_counter(), request.head, None
        request_id = head.fields.get(b"x-request-id")
        if not (request_id and _PLAIN_ID.fullmatch(request_id)):
            self._last_id += 1
            request_id = b"%016x" % self._last_id
        request.id = request_id

        try:
            self._respond(request, self._answer(request))
        except (Exception, fibers.Interrupted) as error:
            if not isinstance(error, problems.EXPECTED):
                failure = _Failure(TensorwellError.__name__, bug=error)
            if not request.status:
                self._respond(request, problems.answer(request, error))
        if request.problem is not None:
            failure = failure or _failure_in(request.problem)

        seconds, status, sheet = perf_counter() - started, request.status, self._sheet
        sheet.cells[BYTES_IN] += request.bytes_in
        sheet.cells[BYTES_OUT] += request.bytes_out
        method = head.method if head.method in _METHODS else "other"
        sheet.count((request.route, method, str(status), failure[0] if failure else ""), seconds)
        if self._logs_all or (failure and _level(status, failure) > logging.INFO):
            _log(request, seconds, failure)

    def _answer(self, request: Request) -> ASGIApp:
        verdict: _Verdict | None = request.head.verdict
        if verdict and verdict.rights:
            request.rights = verdict.rights
        else:
            self._guard.admit(request)
        if verdict is None:
            answer = self._dispatcher.find(request)
            lasting = None if request.token else request.rights
            verdict = request.head.verdict = _Verdict(lasting, request.route, answer)
        request.route = verdict.route
        return verdict.answer(request)

    def _respond(self, request: Request, response: ASGIApp) -> None:
        request.respond(self._viewers.open(request.head, response) if self._viewers else response)


def _failure_in(body: bytes) -> _Failure:
    """From its problem document, which in a batch may have arrays after it."""
    try:
        problem, _ = json.JSONDecoder().raw_decode(body.decode(errors="replace"))
        return _Failure(_ERRORS[problem["type"]], problem["detail"])
    except (ValueError, LookupError, TypeError):
        return _Failure("other")


def _level(status: int, failure: _Failure | None) -> int:
    if status == 500 or (failure and failure.bug):
        return logging.ERROR
    return logging.WARNING if status > 500 or status in (401, 403) else logging.INFO


def _log(request: Request, seconds: float, failure: _Failure | None) -> None:
    """No headers and no query. Nor the detail of a caller's mistake, which may quote its data."""
    level, client = _level(request.status, failure), request.channel.client
    facts = fields(
        request_id=request.id.decode(),
        client=client and client[0],
        method=request.head.method,
        path=request.head.raw_path[:_LOGGED_PATH_BYTES].decode(),
        status=request.status,
        ms=round(seconds * 1000, 2),
        error=failure and failure.name,
        detail=failure.detail if failure and level > logging.INFO else None,
    )
    log.log(level, "request", extra=facts, exc_info=failure and failure.bug)
