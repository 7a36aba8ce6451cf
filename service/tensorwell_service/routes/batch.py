"""Many operations in one request. The Python client sends all of its operations this way."""

import json
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from tensorwell import protocol
from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.handle import GroupHandle
from tensorwell_core.limits import MAX_BATCH_OPERATIONS
from tensorwell_core.operations import OPERATIONS, Operation
from tensorwell_core.wire import Decoder, Encoder
from tensorwell_service import problems, schemas
from tensorwell_service.context import engine_of, idempotency_key, service_of
from tensorwell_service.routes.clients import LeaseNews, Ticket, apply_news
from tensorwell_service.uploads import Body

router = APIRouter(tags=["batch"])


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
                "items": {"anyOf": steps},
                "maxItems": MAX_BATCH_OPERATIONS,
            },
            "deterministic": {"type": "boolean"},
        },
        "examples": [{"operations": example}],
    }


@router.post("/v1/batch", openapi_extra=schemas.json_body(_schema()))
async def batch(request: Request) -> Response:
    """Operations run in order. At the first failure, the problem document has the earlier results.

    A step has its route's arguments, with `op` and `tensor`. Results without a name last until the
    batch ends.
    """
    body = Body(request)
    return await body.feed(lambda: _run(request, body))


def _run(request: Request, body: Body) -> Response:
    length = request.headers.get(protocol.JSON_LENGTH)
    if length is not None and not (length.isascii() and length.isdecimal() and len(length) < 19):
        raise InvalidArgument(
            f"{protocol.JSON_LENGTH} must be a number of bytes, not {quote(length)}"
        )
    asked = Batch.model_validate(body.json(None if length is None else int(length)))
    engine, key, first = (
        engine_of(request, asked.deterministic),
        idempotency_key(request),
        body.position,
    )
    if asked.lease:
        if key is None:
            raise InvalidArgument(
                "a batch with a lease needs an Idempotency-Key, to name its holds"
            )
        apply_news(service_of(request), asked.lease.id, asked.lease)
    decoder = Decoder(engine.attach, lambda start, nbytes: body.span(first + start, nbytes))
    steps: list[Operation[Any]] = []

    def decoded() -> Iterator[Operation[Any]]:
        for document in asked.operations:
            steps.append(decoder.step(document))
            yield steps[-1]

    outcome = engine.run_batch(decoded(), key)
    results, error = outcome.results, outcome.error
    if asked.lease:
        holds = {
            f"{key}/{position}": (
                result.whole if isinstance(result, GroupHandle) else result
            ).storage.id
            for position, result in enumerate(results)
            if steps[position].keeps_result and steps[position].target is None
        }
        if holds:
            service = service_of(request)
            service.site.leases.update(asked.lease.id, service.settings.lease_seconds, holds)
    encoder = Encoder()
    answer: dict[str, Any] = {"results": [encoder.result(result) for result in results]}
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
