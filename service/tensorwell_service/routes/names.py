"""What works alike on the names of tensors, groups and tables."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.operations import entries
from tensorwell_core.wire import Decoder
from tensorwell_service import schemas
from tensorwell_service.context import apply_once, engine_of, run
from tensorwell_service.exchange import Request
from tensorwell_service.responses import etag_header, json_reply
from tensorwell_service.routes.conventions import Name, StrictRoute
from tensorwell_service.routes.tensors import Version
from tensorwell_service.uploads import Body

router = APIRouter(tags=["names"], route_class=StrictRoute)


class DoomedQuery(schemas.Parameters):
    prefix: str = Field(
        min_length=1,
        description="Not empty, so that an unset variable cannot delete everything.",
        examples=["runs/7/"],
    )


class Deleted(BaseModel):
    """What deleting a prefix did."""

    deleted: int = Field(description="How many names went. A group counts once.")


@router.post(
    "/v1/names/{name:name}:rename",
    response_model=Version,
    openapi_extra=schemas.json_body(schemas.of_operation(entries.Rename, without="name")),
)
def rename(request: Request, name: Name) -> Response:
    """Move a tensor, group or table to a name that is free. It gets a new version."""
    body = Body(request)
    _refuse_conditions(request)

    def apply() -> Response:
        arguments = body.json()
        if arguments.setdefault("name", name) != name:
            raise InvalidArgument("the path has the old name, so the body takes only 'to'")
        operation = Decoder(engine_of(request).attach).operation(entries.Rename, arguments)
        version = apply_once(request, operation).version
        return json_reply({"version": version}, 200, etag_header(version))

    return body.feed(apply)


@router.delete("/v1/names")
def delete_prefix(request: Request, query: Annotated[DoomedQuery, Query()]) -> Deleted:
    """Remove every name that starts with a prefix, at once."""
    _refuse_conditions(request)
    return Deleted(deleted=run(request, entries.DeletePrefix, prefix=query.prefix))


def _refuse_conditions(request: Request) -> None:
    if request.head.is_conditional:
        raise InvalidArgument("this route takes no If-Match or If-None-Match")
