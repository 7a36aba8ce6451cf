"""Tables, whose rows go in and out as JSON or as safetensors."""

import inspect
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import xxhash
from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from tensorwell_core import documents, fibers
from tensorwell_core.documents import Document
from tensorwell_core.errors import InvalidArgument, NotFound, quote
from tensorwell_core.formats import safetensors
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_JSON_ELEMENTS
from tensorwell_core.names import check_name
from tensorwell_core.operations import entries
from tensorwell_core.operations.context import Context
from tensorwell_core.rules import literals
from tensorwell_core.stream import Stream, in_reading_order
from tensorwell_core.table import consuming, operations
from tensorwell_core.table.manifest import PRIORITIES
from tensorwell_core.table.results import Picked, ReaderStatus
from tensorwell_core.table.spec import Spec, WhenFull
from tensorwell_core.wire import Decoder
from tensorwell_service import schemas
from tensorwell_service.context import apply_once, engine_of, run
from tensorwell_service.exchange import Request
from tensorwell_service.responses import BINARY, InPieces, etag_header, json_reply
from tensorwell_service.routes import groups, tensors
from tensorwell_service.routes.conventions import Name, StrictRoute, if_version
from tensorwell_service.uploads import Body

router = APIRouter(tags=["tables"], route_class=StrictRoute)

# The path names the table, and REST retries with an Idempotency-Key, not as a numbered writer.
_NOT_IN_A_BODY = ("table", "writer", "number")
_VERBS: dict[str, type[operations.OnTable[Any]]] = {
    "add": operations.Add,
    "extend": operations.Extend,
    "read": operations.ReadRows,
    "latest": operations.Latest,
    "sample": operations.Sample,
    "set_priorities": operations.SetPriorities,
    "create_reader": consuming.CreateReader,
    "remove_reader": consuming.RemoveReader,
    "take": consuming.Take,
    "finish": consuming.Finish,
    "give_back": consuming.GiveBack,
    "renew": consuming.Renew,
}


class FormatQuery(schemas.Parameters):
    format: Literal["json", "safetensors"] = Field(
        "json", description="Of the rows that go in or come out."
    )


class TableMetadata(schemas.Metadata):
    """A table, described as the bytes of its storage and by its spec."""

    fields: dict[str, Any] = Field(description="The dtype and the shape of each field.")
    rows: int = Field(description="How many it can hold.")
    when_full: WhenFull = Field(description="What a new row does in a full table.")


class TableListing(schemas.Listing):
    items: list[TableMetadata]  # type: ignore[assignment]


class TableDescription(TableMetadata):
    length: int = Field(description="The rows held.")
    next_id: int = Field(description="Also the number of rows ever added.")
    readers: dict[str, ReaderStatus] = Field(description="By their names.")


class RowsAsJson(BaseModel):
    columns: dict[str, list[Any]] = Field(description="For each field, the values of the rows.")
    ids: list[int] = Field(description="Those of the rows.")
    probabilities: list[float] = Field([], description="Of a sample: each row's chance in a draw.")
    attempts: list[int] = Field([], description="Of a take: how often each row was given out.")
    missed: int = Field(0, description="Of a take: the rows that the reader lost.")
    take: int = Field(0, description="Of a take: its number, for `finish`.")


@router.get("/v1/tables", response_model=TableListing)
def list_tables(request: Request, query: Annotated[tensors.PageQuery, Query()]) -> Response:
    """One page, in the order of names."""
    page = run(request, entries.List, tables=True, **query.model_dump())
    return json_reply({"items": list(map(_metadata, page.entries)), "cursor": page.cursor})


@router.get("/v1/tables/{name:name}", response_model=TableDescription)
def describe_table(request: Request, name: Name) -> Response:
    """Also how many rows it holds, and how far each reader has come."""
    handle = run(request, operations.Open, name=name)
    return _described(request, handle)


@router.put(
    "/v1/tables/{name:name}",
    name=operations.Open.op,
    operation_id="create_table",
    response_model=TableDescription,
    openapi_extra=schemas.json_body(schemas.of_operation(operations.Open, without="name")),
)
def create_table(request: Request, name: Name) -> Response:
    """Create a table, unless it exists with this spec."""
    body = Body(request)

    def apply() -> Handle:
        if request.head.is_conditional:
            raise InvalidArgument("a table is never replaced, so this takes no If-Match")
        return apply_once(request, operations.Open.of(**_with(body.json(), "name", name)))

    return _described(request, body.feed(apply))


@router.delete("/v1/tables/{name:name}", status_code=204)
def delete_table(request: Request, name: Name) -> Response:
    run(request, operations.Open, name=name)  # so that no tensor goes by mistake
    run(request, entries.Delete, name=name, if_version=if_version(request, name))
    return Response(status_code=204)


def _described(request: Request, handle: Handle) -> Response:
    status = msgspec.to_builtins(run(request, operations.Status, table=handle))
    return json_reply(_metadata(handle) | status, 200, etag_header(handle.version))


def _metadata(handle: Handle) -> Document:
    return documents.of_handle(handle) | Spec.of(handle).to_json()


def _check_keys(verb: str, arguments: Document) -> None:
    known = [key for key in _VERBS[verb].kinds if key not in _NOT_IN_A_BODY]
    for key in arguments:
        if key not in known and key != "table":
            raise InvalidArgument(f"{verb} takes no {quote(key)}, only {', '.join(known)}")


def _with(arguments: Document, key: str, value: Any) -> Document:
    if key in arguments:
        raise InvalidArgument(f"the path names the table, so the body takes no {key!r}")
    return arguments | {key: value}


def _serve(request: Request, verb: str, name: str, is_binary: bool) -> Response:
    body, engine, kind = Body(request), engine_of(request), _VERBS[verb]

    def receive() -> tuple[operations.OnTable[Any], Spec]:
        handle = engine.get(check_name(name), "table").detached()
        if kind is operations.Extend and is_binary:
            arguments = _read_file(body, engine)
        else:
            arguments = body.json()
            _check_keys(verb, arguments)
        if kind is consuming.Take:
            arguments.setdefault("take", _take_number(request))
        operation: Any = Decoder(engine.attach).operation(kind, _with(arguments, "table", handle))
        return operation, Spec.of(handle)

    operation, spec = body.feed(receive)
    if isinstance(operation, consuming.Take) and not is_binary:
        operation.n = min(operation.n, _json_rows(spec, 1))  # or it would take, and then refuse
    result = apply_once(request, operation)
    if not isinstance(result, Picked):
        return json_reply(operation.encode(result))
    extras = {key: value for key, value in result._asdict().items() if value is not None}
    if isinstance(operation, consuming.Take):
        extras["take"] = operation.take
    else:
        del extras["missed"]
    columns = dict(zip(spec.fields, extras.pop("columns"), strict=True))
    if is_binary:
        return _as_safetensors(columns, extras)
    _json_rows(spec, len(result.ids))
    return fibers.off_loop(partial(_as_json, columns, extras))


def _read_file(body: Body, engine: Context) -> Document:
    """The arguments of `Extend`. They are whole before it may have to wait."""
    streams = groups.read_file(body)["members"]
    columns = {key: engine.stage(stream) for key, stream in in_reading_order(streams).items()}
    for key in (*Picked._fields, "take"):  # as in a file that `sample` or `take` gave
        columns.pop(f"__{key}__", None)
    return {"priority": columns.pop(PRIORITIES, None), "columns": columns}


def _take_number(request: Request) -> int:
    """The same for a request that is sent again."""
    if key := request.head.idempotency_key:
        return (xxhash.xxh3_64_intdigest(key.encode()) >> 12) + 1
    return consuming.new_take()


def _json_rows(spec: Spec, least: int) -> int:
    """How many rows an answer in JSON may have."""
    most = MAX_JSON_ELEMENTS // sum(max(row.numel, 1) for row in spec.fields.values())
    if most < least:
        raise InvalidArgument(
            f"JSON is limited to {MAX_JSON_ELEMENTS} elements; ask for format=safetensors"
        )
    return most


def _as_json(columns: Document, extras: Document) -> Response:
    document = {key: literals.to_json(np.asarray(value)) for key, value in extras.items()}
    return json_reply(document | {"columns": {k: literals.to_json(v) for k, v in columns.items()}})


def _as_safetensors(columns: Document, extras: Document) -> Response:
    members = columns | {f"__{key}__": np.asarray(value) for key, value in extras.items()}
    streams = {key: Stream.of(array) for key, array in members.items()}
    nbytes, chunks = safetensors.write(streams)
    return InPieces(b"", chunks, nbytes, 200, BINARY)


def _add_route(verb: str, kind: type[operations.OnTable[Any]]) -> None:
    def plain(request: Request, name: Name) -> Response:
        return _serve(request, verb, name, is_binary=False)

    def with_rows(request: Request, name: Name, query: Annotated[FormatQuery, Query()]) -> Response:
        return _serve(request, verb, name, query.format == "safetensors")

    schema = schemas.of_operation(kind, without="table")
    for key in _NOT_IN_A_BODY:
        schema["properties"].pop(key, None)
    if kind is consuming.Take:
        schema["required"].remove("take")
        del schema["examples"][0]["take"]
    router.add_api_route(
        f"/v1/tables/{{name:name}}:{verb}",
        with_rows if kind.gives_arrays or kind is operations.Extend else plain,
        methods=["POST"],
        name=kind.op,
        operation_id=f"table_{verb}",
        description=inspect.getdoc(kind),
        response_model=RowsAsJson if kind.gives_arrays else None,
        responses={200: {"content": schemas.BINARY}} if kind.gives_arrays else None,
        openapi_extra=schemas.json_body(schema),
    )


for _verb, _kind in _VERBS.items():
    _add_route(_verb, _kind)


@router.post("/v1/tables/{name:name}:{verb:verb}", include_in_schema=False)
def unknown_table_operation(request: Request, verb: str) -> None:
    raise NotFound(f"a table has no operation {quote(verb)}; known: {', '.join(_VERBS)}")
