"""Metadata, listing, deleting and waiting."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from tensorwell_core import documents
from tensorwell_core.limits import MAX_INT64, MAX_PAGE_LENGTH
from tensorwell_core.names import check_name
from tensorwell_core.operations import entries
from tensorwell_core.wire import Encoder
from tensorwell_service import schemas
from tensorwell_service.context import check_token_again, engine_of, in_thread, run
from tensorwell_service.exchange import Request
from tensorwell_service.responses import etag_header, json_reply
from tensorwell_service.routes.conventions import Name, StrictRoute, if_version

router = APIRouter(tags=["tensors"], route_class=StrictRoute)


class PageQuery(schemas.Parameters):
    prefix: str = ""
    cursor: str = ""
    limit: int = Field(1000, ge=1, le=MAX_PAGE_LENGTH)


class WaitQuery(schemas.Parameters):
    newer_than: int = Field(0, ge=0, le=MAX_INT64)
    timeout: float = Field(30, ge=0, le=3600, description="Seconds until the answer is 408.")


class Version(BaseModel):
    version: int


@router.get("/v1/tensors/{name:name}", response_model=schemas.Metadata)
def describe_tensor(request: Request, name: Name) -> Response:
    engine = engine_of(request)
    if engine.is_local(check_name(name)):
        handle = engine.describe(name)
    else:
        handle = in_thread(request, engine.describe, name)
    return json_reply(documents.of_handle(handle), 200, etag_header(handle.version))


@router.get("/v1/tensors", response_model=schemas.Listing)
def list_tensors(request: Request, query: Annotated[PageQuery, Query()]) -> Response:
    """One page, in the order of names. Members of groups are included."""
    return page(request, query, groups=False)


@router.delete("/v1/tensors/{name:name}", status_code=204)
def delete_tensor(request: Request, name: Name) -> Response:
    run(request, entries.Delete, name=name, if_version=if_version(request, name))
    return Response(status_code=204)


@router.get("/v1/wait/{name:name}")
def wait(request: Request, name: Name, query: Annotated[WaitQuery, Query()]) -> Version:
    """A long poll until the tensor or group exists with a newer version."""
    version = engine_of(request).wait(check_name(name), query.newer_than, query.timeout)
    check_token_again(request)
    return Version(version=version)


def page(request: Request, query: PageQuery, *, groups: bool) -> Response:
    found = run(request, entries.List, groups=groups, **query.model_dump())
    return in_thread(request, lambda: json_reply(Encoder.result(found)))
