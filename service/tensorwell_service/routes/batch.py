"""Many operations in one request. The Python client sends all of its operations this way."""

import json
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from tensorwell import protocol
from tensorwell_core.backend import Outcome
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.limits import MAX_BATCH_LISTINGS, MAX_BATCH_OPERATIONS
from tensorwell_core.operations import OPERATIONS, Operation, entries, groups
from tensorwell_core.wire import Decoder, Encoder, attached_bytes
from tensorwell_service import problems, schemas
from tensorwell_service.context import engine_of, idempotency_key, service_of
from tensorwell_service.routes.clients import LeaseNews, Ticket, apply_news
from tensorwell_service.routes.paths import StrictRoute, if_version
from tensorwell_service.uploads import Body

router = APIRouter(tags=["batch"], route_class=StrictRoute)


class BatchLease(LeaseNews):
    id: Ticket


class Batch(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    operations: list[Any] = Field(max_length=MAX_BATCH_OPERATIONS)
    deterministic: bool | None = None
    lease: BatchLease | None = None


def _schema() -> dict[str, Any]:
    steps = [schemas.of_operation(operation) for operation in OPERATIONS.values()]
    for step, name in zip(steps, OPERATIONS, strict=True):
        step["properties"]["op"] = {"const": name}
        step["required"].append("op")
        del step["examples"]
    example = [
        {"op": "arange", "end": 6},
        {"op": "reshape", "tensor": {"result": 0}, "shape": [2, 3], "name": "grid"},
    ]
    return {
        "type": "object",
        "required": ["operations"],
        "properties": {
            "operations": {
                "type": "array",
                "items": {"oneOf": steps},
                "maxItems": MAX_BATCH_OPERATIONS,
            },
            "deterministic": {"type": "boolean"},
        },
        "examples": [{"operations": example}],
    }


@router.post(
    "/v1/batch",
    responses={200: {"description": "With reads, JSON and then bytes.", "content": schemas.BINARY}},
    openapi_extra=schemas.json_body(_schema()),
)
async def batch(request: Request) -> Response:
    """Operations run in order. At the first failure, the problem document has the earlier results.

    A step has its route's arguments, with `op` and `tensor`. Results without a name last until the
    batch ends.
    """
    body = Body(request)
    return await body.feed(lambda: _run(request, body))


def _run(request: Request, body: Body) -> Response:
    asked, key = _read(request, body), idempotency_key(request)
    engine, service, first = (
        engine_of(request, asked.deterministic),
        service_of(request),
        body.position,
    )
    if asked.lease:
        if key is None:
            raise InvalidArgument(
                "a batch with a lease needs an Idempotency-Key, to name its holds"
            )
        apply_news(service, asked.lease.id, asked.lease)
    decoder = Decoder(engine.attach, lambda layout, start: body.stream(layout, first + start))
    steps: list[Operation[Any]] = []

    def decoded() -> Iterator[Operation[Any]]:
        for document in asked.operations:
            steps.append(decoder.step(document))
            yield steps[-1]

    outcome = engine.run_batch(decoded(), key)
    if asked.lease:
        holds = {
            f"{key}/{position}": _storage_id(result)
            for position, result in enumerate(outcome.results)
            if steps[position].keeps_result and steps[position].target is None
        }
        if holds:
            service.site.leases.update(asked.lease.id, service.settings.lease_seconds, holds)
    return _answer(request, outcome)


def _read(request: Request, body: Body) -> Batch:
    """Whatever is wrong with the message as a whole is refused before any step runs."""
    if if_version(request) is not None:
        raise InvalidArgument("a batch takes no If-Match: give its steps an if_version")
    length = request.headers.get(protocol.JSON_LENGTH)
    if length is not None and not (length.isascii() and length.isdecimal() and len(length) < 19):
        raise InvalidArgument(
            f"{protocol.JSON_LENGTH} must be a number of bytes, not {quote(length)}"
        )
    asked = Batch.model_validate(body.json(None if length is None else int(length)))
    names = [step.get("op") for step in asked.operations if isinstance(step, dict)]
    if names.count(entries.List.op) + names.count(groups.GetGroup.op) > MAX_BATCH_LISTINGS:
        raise InvalidArgument(f"a batch has at most {MAX_BATCH_LISTINGS} list and get_group steps")
    body.expect(attached_bytes(asked.operations), "the data that is attached after the JSON")
    return asked


def _storage_id(result: Handle | GroupHandle) -> int:
    return (result.whole if isinstance(result, GroupHandle) else result).storage.id


def _answer(request: Request, outcome: Outcome) -> Response:
    encoder, error = Encoder(), outcome.error
    answer: dict[str, Any] = {"results": [encoder.result(result) for result in outcome.results]}
    if error:
        answer |= problems.document(request, error)
        error.__traceback__ = None  # its frames hold tensors, and a cycle would keep them
    text = json.dumps(answer, separators=(",", ":")).encode()
    plain = protocol.PROBLEM_JSON if error else "application/json"
    return Response(
        b"".join([text, *encoder.chunks()]),
        answer.get("status", 200),
        {protocol.JSON_LENGTH: str(len(text))},
        "application/octet-stream" if encoder.nbytes else plain,
    )
