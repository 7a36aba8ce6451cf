"""Many operations in one request. The Python client sends all of its operations this way."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter
from starlette.responses import Response

from tensorwell_core import fibers
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_BATCH_LISTINGS, MAX_BATCH_OPERATIONS
from tensorwell_core.operations import OPERATIONS, Operation, entries, groups
from tensorwell_core.operations.base import Waiting
from tensorwell_core.store.request import Request as Steps
from tensorwell_core.stream import Stream
from tensorwell_core.table.operations import OnTable
from tensorwell_core.wire import Decoder, Encoder, attached_bytes
from tensorwell_service import problems, schemas
from tensorwell_service.context import bound_wait, check_token_again, engine_of
from tensorwell_service.exchange import Request
from tensorwell_service.heads import MAX_KEY_LENGTH
from tensorwell_service.responses import PROBLEM, with_arrays
from tensorwell_service.routes.conventions import StrictRoute
from tensorwell_service.routes.leases import LeaseNews, Ticket, lease_of
from tensorwell_service.uploads import Body

router = APIRouter(tags=["batch"], route_class=StrictRoute)

_DISCARD = {"type": "boolean", "description": "Answer null for this step, and hold nothing."}

_Answer = tuple[Response, list[Handle]]
"""With the tensors that were written and the tables that were used, which may soon be again."""


class BatchLease(LeaseNews):
    id: Ticket


class Batch(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    operations: Annotated[list[Any], msgspec.Meta(max_length=MAX_BATCH_OPERATIONS)]
    deterministic: bool | None = None
    lease: BatchLease | None = None
    key: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_KEY_LENGTH)] | None = None
    """Instead of an Idempotency-Key, so that the head repeats. See Note [Repeated heads]."""
    compact: bool = False
    """Whether a result that is one tensor comes as `documents.as_row` writes it."""


def _schema() -> dict[str, Any]:
    steps = [schemas.of_operation(operation) for operation in OPERATIONS.values()]
    for step, name in zip(steps, OPERATIONS, strict=True):
        step["properties"]["op"] = {"const": name}
        step["properties"]["discard"] = _DISCARD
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
def batch(request: Request) -> Response:
    """Operations run in order. At the first failure, the problem document has the earlier results.

    A step has its route's arguments, with `op` and `tensor`. Results without a name last until the
    batch ends.
    """
    body = Body(request)
    begun = body.feed(partial(_begin, request, body), request.head.json_length)
    reply, visited = begun() if callable(begun) else begun
    for handle in visited:
        request.service.keep_mapped(handle)
    return reply


def _begin(request: Request, body: Body) -> _Answer | Callable[[], _Answer]:
    """The answer, or what is left to do on the event loop: a step that waits takes no thread."""
    asked = _read(request, body)
    key, news = asked.key or request.head.idempotency_key, asked.lease
    if news and key is None:
        raise InvalidArgument("a batch with a lease needs an Idempotency-Key, to name its holds")
    engine = engine_of(request, asked.deterministic)
    lease = lease_of(request, news.id, news) if news else None
    decode = partial(_decode, Decoder(engine.attach, body.data, body.position))
    if fibers.is_awaited() or not _is_one_that_waits(asked):
        return _run(request, Steps(engine, asked.operations, key, lease, decode), asked)
    step = decode(asked.operations[0])
    step.replace_operands(lambda data: engine.stage(data) if isinstance(data, Stream) else data)
    return partial(_run, request, Steps(engine, [step], key, lease), asked)


def _decode(decoder: Decoder, document: object) -> Operation[Any]:
    step = decoder.step(document)
    if isinstance(step, Waiting):
        bound_wait(step)
    return step


def _is_one_that_waits(asked: Batch) -> bool:
    match asked.operations:
        case [{"op": str(name)}]:
            return issubclass(OPERATIONS.get(name, Operation), Waiting)
    return False


def _run(request: Request, steps: Steps, asked: Batch) -> _Answer:
    outcome, results, visited = steps.run(), [], []
    for position, result in enumerate(outcome.results):
        step = steps.operations[position]
        encoded = None if step.is_discarded else step.encode(result)
        results.append(Encoder.result(encoded, asked.compact))
        if isinstance(step, Waiting):
            check_token_again(request)
        elif type(step.target) is Handle and not step.is_discarded:
            visited.append(result)
        if isinstance(step, OnTable) and type(step.table) is Handle:
            visited.append(step.table)
    if asked.lease:
        request.leftovers = outcome.results
    else:  # nothing holds them past this batch, and the next may need their room
        visited.clear()
    answer = {"results": results}
    if not outcome.error:
        return with_arrays(answer), visited
    problem = problems.document(request, outcome.error)
    problems.drop_frames(outcome.error)
    return with_arrays(answer | problem, problem["status"], PROBLEM), visited


def _read(request: Request, body: Body) -> Batch:
    """Whatever is wrong with the message as a whole is refused before any step runs."""
    if request.head.is_conditional:
        raise InvalidArgument("a batch takes no If-Match: give its steps an if_version")
    asked = body.parse(Batch, request.head.json_length)
    if len(asked.operations) > MAX_BATCH_LISTINGS:
        names = [step.get("op") for step in asked.operations if isinstance(step, dict)]
        if names.count(entries.List.op) + names.count(groups.GetGroup.op) > MAX_BATCH_LISTINGS:
            raise InvalidArgument(
                f"a batch has at most {MAX_BATCH_LISTINGS} list and get_group steps"
            )
    body.expect(attached_bytes(asked.operations), "the data that is attached after the JSON")
    return asked
