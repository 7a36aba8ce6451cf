"""Groups, each as one safetensors stream."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import JSONResponse, Response

from tensorwell_core import documents
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.formats import safetensors
from tensorwell_core.formats.reading import json_object
from tensorwell_core.handle import GroupHandle
from tensorwell_core.members import group_contents
from tensorwell_core.operations import groups
from tensorwell_service import schemas
from tensorwell_service.context import apply_once, engine_of, in_thread, run
from tensorwell_service.downloads import Download, etag
from tensorwell_service.exchange import Request
from tensorwell_service.routes import tensors
from tensorwell_service.routes.conventions import Name, StrictRoute, if_version
from tensorwell_service.uploads import Body

router = APIRouter(tags=["groups"], route_class=StrictRoute)


class GetQuery(schemas.Parameters):
    format: Literal["safetensors", "json"] = Field("safetensors", description="json has no data.")
    version: int | None = Field(None, description="One that its history lists.")


class PutQuery(schemas.Parameters):
    ttl: float | None = Field(None, description="Seconds until the group expires.")
    key: str | None = Field(None, description="What `once` compares.")
    keep: int | None = Field(None, description="How many versions the name keeps from now on.")
    device: str | None = Field(None, examples=["shm"])
    attrs: str | None = Field(None, description="A JSON object, instead of the file's metadata.")


class LinkBody(schemas.Parameters):
    name: str = Field(description="The name to give it. Its own name makes this a rollback.")
    version: int | None = Field(None, description="One that the group's history lists.")
    keep: int | None = Field(None, description="How many versions `name` keeps from now on.")
    ttl: float | None = Field(None, description="Seconds until `name` expires.")


_LINK = schemas.json_body(LinkBody.model_json_schema())


@router.get("/v1/groups", response_model=schemas.Listing)
def list_groups(request: Request, query: Annotated[tensors.PageQuery, Query()]) -> Response:
    """One page. A group is described as the bytes of its storage."""
    return tensors.page(request, query, groups=True)


@router.get(
    "/v1/groups/{name:name}",
    response_class=Response,
    responses=schemas.DOWNLOAD,
)
def get_group(request: Request, name: Name, query: Annotated[GetQuery, Query()]) -> Response:
    """One version, as `save` writes it. What safetensors lacks is in its `__metadata__`."""
    group = run(request, groups.GetGroup, prefix=name, version=query.version)
    if query.format == "json":
        return in_thread(request, _metadata, group)

    def download() -> Response:
        members, notes = group_contents(engine_of(request), group)
        headers = {"content-type": "application/octet-stream", "etag": etag(group.whole.version)}
        return Download(request, *safetensors.write(members, notes), headers)

    return in_thread(request, download)


@router.put(
    "/v1/groups/{name:name}",
    response_model=schemas.Group,
    openapi_extra=schemas.binary_body("A safetensors file."),
)
def put_group(request: Request, name: Name, query: Annotated[PutQuery, Query()]) -> Response:
    """Create or replace a group, atomically."""
    body = Body(request)

    def apply() -> Response:
        arguments = read_file(body) | query.model_dump(exclude_none=True)
        if query.attrs is not None:
            arguments["attrs"] = json_object(query.attrs.encode(), "attrs")
        expected = if_version(request, name)
        operation = groups.PutGroup.of(prefix=name, if_version=expected, **arguments)
        return _metadata(apply_once(request, operation))

    return body.feed(apply)


@router.post("/v1/groups/{name:name}:link", response_model=schemas.Group, openapi_extra=_LINK)
def link_group(request: Request, name: Name) -> Response:
    """Give a group another name, with no copy. `If-Match` is about the name that is replaced."""
    body = Body(request)

    def apply() -> Response:
        arguments = body.json()
        if "name" not in arguments or arguments.keys() - LinkBody.model_fields.keys():
            raise InvalidArgument("link takes a name, and may take a version, keep and ttl")
        arguments |= {"prefix": arguments.pop("name"), "group": name}
        expected = if_version(request, arguments["prefix"])
        operation = groups.LinkGroup.of(if_version=expected, **arguments)
        return _metadata(apply_once(request, operation))

    return body.feed(apply)


@router.get("/v1/history/{name:name}", response_model=list[schemas.Metadata])
def history(request: Request, name: Name) -> Response:
    """The versions that a group keeps, newest first."""
    return JSONResponse([*map(documents.of_handle, run(request, groups.History, prefix=name))])


@router.delete("/v1/groups/{name:name}", status_code=204)
def delete_group(request: Request, name: Name) -> None:
    run(request, groups.DeleteGroup, prefix=name, if_version=if_version(request, name))


def _metadata(group: GroupHandle) -> Response:
    return JSONResponse(documents.of_group(group), headers={"etag": etag(group.whole.version)})


def read_file(body: Body) -> dict[str, Any]:
    """The arguments of `PutGroup` that the file gives."""
    header = safetensors.read_header(body.read)
    body.expect(header.nbytes, "the data of this safetensors header")
    first = body.position
    members = header.streams(lambda layout, begin: body.stream(layout, first + begin))
    return {"members": members, "key": header.notes.key, "attrs": header.notes.attrs or None}
