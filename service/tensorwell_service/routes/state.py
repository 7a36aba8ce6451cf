"""State and records, for languages that have no Tensorwell client."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import Response

from tensorwell import protocol
from tensorwell_core.errors import NotFound
from tensorwell_core.handle import Handle
from tensorwell_core.operations import entries, groups
from tensorwell_core.operations.records import OFFSETS, RECORDS
from tensorwell_service import schemas, state_json
from tensorwell_service.context import engine_of, in_thread, run
from tensorwell_service.downloads import etag
from tensorwell_service.exchange import Request
from tensorwell_service.routes.conventions import Name, StrictRoute

router = APIRouter(tags=["state"], route_class=StrictRoute)

_MEDIA_TYPES = {"json": "application/json", "msgpack": "application/vnd.msgpack"}
_JSON_TYPES = ["object", "array", "string", "number", "boolean", "null"]
_CONTENT = {
    _MEDIA_TYPES["json"]: {"schema": {"type": _JSON_TYPES}},
    _MEDIA_TYPES["msgpack"]: {"schema": {"type": "string", "format": "binary"}},
}
_VALUE: dict[int | str, dict[str, Any]] = {
    200: {"description": "One version.", "content": _CONTENT}
}


class ValueQuery(schemas.Parameters):
    format: Literal["json", "msgpack"] = Field("json", description="msgpack keeps every type.")


class StateQuery(ValueQuery):
    version: int | None = Field(None, description="One that its history lists.")


class RecordsQuery(ValueQuery):
    index: str | None = Field(None, description="An integer, slice or list.", examples=["0:10"])


@router.get("/v1/state/{name:name}", response_class=Response, responses=_VALUE)
def get_state(request: Request, name: Name, query: Annotated[StateQuery, Query()]) -> Response:
    """What `put_state` stored, with the name of a tensor in place of each array."""
    group = run(request, groups.GetGroup, prefix=name, version=query.version)

    def render() -> bytes:
        data = state_json.packed_state(engine_of(request), group)
        return data if query.format == "msgpack" else state_json.to_json(data, name, group)

    return _response(in_thread(request, render), query, group.whole)


@router.get("/v1/records/{name:name}", response_class=Response, responses=_VALUE)
def get_records(request: Request, name: Name, query: Annotated[RecordsQuery, Query()]) -> Response:
    """A list of the records at `index`, or of all. The name is their group's and their key."""
    data, offsets = _members(request, name)

    def render() -> bytes:
        packed = state_json.packed_records(engine_of(request), data, offsets, query.index)
        return packed if query.format == "msgpack" else state_json.to_json(packed, name)

    response = _response(in_thread(request, render), query, data)
    response.headers[protocol.SHAPE] = str(offsets.layout.numel - 1)
    return response


def _members(request: Request, name: str) -> tuple[Handle, Handle]:
    """Both of one version, also while the group is being replaced."""
    while True:
        try:
            data = run(request, entries.Get, name=name + RECORDS)
            offsets = run(request, entries.Get, name=name + OFFSETS)
        except NotFound:
            raise NotFound(f"there are no records named {name!r}") from None
        if data.bound == offsets.bound or not (data.role == offsets.role == "member"):
            return data, offsets


def _response(body: bytes, query: ValueQuery, source: Handle) -> Response:
    headers = {"etag": etag(source.version)}
    return Response(body, headers=headers, media_type=_MEDIA_TYPES[query.format])
