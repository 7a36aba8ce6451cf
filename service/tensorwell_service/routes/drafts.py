"""Drafts, for clients that hold no handles. Each request keeps a draft for five more minutes."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query
from pydantic import Field
from starlette.responses import Response

from tensorwell_core import documents, dtypes
from tensorwell_core.devices import SHM
from tensorwell_core.errors import InvalidArgument, NotFound, quote
from tensorwell_core.handle import GroupHandle, Handle, Storage
from tensorwell_core.layout import contiguous
from tensorwell_core.operations import groups, in_place, queries
from tensorwell_service import schemas
from tensorwell_service.context import apply_once, engine_of
from tensorwell_service.exchange import Request
from tensorwell_service.responses import etag_header, json_reply
from tensorwell_service.routes import data
from tensorwell_service.routes.conventions import Name, StrictRoute, if_version, location
from tensorwell_service.uploads import Body

router = APIRouter(tags=["drafts"], route_class=StrictRoute)

Id = Annotated[str, Path(description="The `id` that making it gave.", examples=["7-0-64"])]

# The storage's id, start and length: all that its handle needs, so the service keeps nothing.
_ID = re.compile(r"(\d{1,18})-(\d{1,16})-(\d{1,16})", re.ASCII)


class Draft(schemas.Group):
    """A group that has no name yet."""

    id: str = Field(description="What the other routes of drafts take.", examples=["7-0-64"])


def _json_body(operation: Any, *without: str) -> dict[str, Any]:
    schema = schemas.of_operation(operation, without="draft")
    schema["examples"][0]["prefix"] = "scan"
    for name in without:
        del schema["properties"][name]
    return schemas.json_body(schema)


@router.post(
    "/v1/drafts", status_code=201, response_model=Draft, openapi_extra=_json_body(groups.Draft)
)
def draft(request: Request) -> Response:
    """Reserve a group that nobody sees until it is published."""
    body = Body(request)

    def apply() -> Response:
        described = _kept(request, apply_once(request, groups.Draft.of(**body.json())))
        return json_reply(described, 201, location(request, f"/v1/drafts/{described['id']}"))

    return body.feed(apply)


@router.post(
    "/v1/drafts/{draft}:publish",
    response_model=schemas.Group,
    openapi_extra=_json_body(groups.Publish, "members"),
)
def publish(request: Request, draft: Id) -> Response:
    """Make it the current version of the group `prefix`."""
    body = Body(request)

    def apply() -> Response:
        whole = _find(request, draft).whole
        arguments = body.json() | {"draft": whole}
        arguments.setdefault("if_version", if_version(request, arguments.get("prefix")))
        group = apply_once(request, groups.Publish.of(**arguments))
        engine_of(request).run(queries.Attach(tensor=whole, ticket=draft))
        return json_reply(documents.of_group(group), 200, etag_header(group.whole.version))

    return body.feed(apply)


@router.get("/v1/drafts/{draft}", response_model=Draft)
def get_draft(request: Request, draft: Id) -> Response:
    """Its members."""
    return json_reply(_kept(request, _find(request, draft)))


@router.patch("/v1/drafts/{draft}/{name:name}", status_code=204, openapi_extra=data.UPLOAD)
def write_member(
    request: Request, draft: Id, name: Name, query: Annotated[data.PatchQuery, Query()]
) -> None:
    """Write a member, or a region of it, once the whole body has arrived."""
    body = Body(request)

    def apply() -> None:
        found = _find(request, draft)
        if name not in found.members:
            raise NotFound(f"the draft has no member {quote(name)}")
        source = data.contents(body, query)[0]
        write = in_place.Copy.of(tensor=found.member(name), index=query.index, source=source)
        apply_once(request, write)
        _keep(request, found)

    body.feed(apply, json_bytes=0)


@router.delete("/v1/drafts/{draft}", status_code=204)
def abandon_draft(request: Request, draft: Id) -> None:
    """Free it now."""
    engine = engine_of(request)
    engine.rights.check_write()
    engine.run(queries.Attach(tensor=_find(request, draft).whole, ticket=draft))


def _find(request: Request, draft: str) -> GroupHandle:
    if not (match := _ID.fullmatch(draft)):
        raise InvalidArgument(f"{quote(draft)} is not the id of a draft")
    storage_id, start, nbytes = map(int, match.groups())
    storage = Storage(storage_id, SHM, "static", nbytes, start=start)
    engine = engine_of(request)
    try:
        found = engine.group_of(engine.attach(Handle(storage, contiguous(dtypes.UINT8, (nbytes,)))))
    except (NotFound, InvalidArgument):
        found = None
    if found is None:
        raise NotFound(f"there is no draft {draft}: one is freed five minutes after its last use")
    return found


def _keep(request: Request, draft: GroupHandle) -> str:
    storage = draft.whole.storage
    ticket = f"{storage.id}-{storage.start}-{storage.capacity}"
    if not storage.frozen:
        engine_of(request).run(queries.Lend(tensor=draft.whole, ticket=ticket))
    return ticket


def _kept(request: Request, draft: GroupHandle) -> dict[str, Any]:
    return {"id": _keep(request, draft)} | documents.of_group(draft)
