"""One route for each operation, derived from its dataclass."""

import inspect
import random
import time
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from tensorwell_core import documents
from tensorwell_core.errors import InvalidArgument, NotFound, quote
from tensorwell_core.handle import Handle
from tensorwell_core.operations import OPERATIONS, Operation
from tensorwell_core.operations.base import Nameable, TensorOperation
from tensorwell_core.operations.factories import Empty
from tensorwell_core.wire import Decoder, Encoder
from tensorwell_service import schemas
from tensorwell_service.context import apply_once, engine_of
from tensorwell_service.exchange import Request
from tensorwell_service.responses import etag_header, json_reply, with_arrays
from tensorwell_service.routes.conventions import Name, StrictRoute, if_version, location
from tensorwell_service.uploads import Body

router = APIRouter(route_class=StrictRoute)

_ROUTED = {name: operation for name, operation in OPERATIONS.items() if operation.has_route}
_INTO_OUT: dict[int | str, dict[str, Any]] = {
    200: {"description": "It wrote into `out`.", "model": schemas.Metadata}
}


def _serve(request: Request, operation: type[Operation[Any]], tensor: str | None) -> Response:
    body, engine = Body(request), engine_of(request)

    def apply() -> Response:
        arguments = body.json()
        if tensor is not None and arguments.setdefault("tensor", tensor) != tensor:
            raise InvalidArgument("the path names the tensor, so the body takes no 'tensor'")
        expected = if_version(request, arguments.get("name", tensor))
        if expected is not None and arguments.setdefault("if_version", expected) != expected:
            raise InvalidArgument("If-Match and if_version name different versions")
        if (
            issubclass(operation, Nameable)
            and arguments.get("name") is arguments.get("out") is None
        ):
            # REST has no handles to keep it. Names that come in order are quicker to index.
            unique = f"{time.time_ns():x}{random.getrandbits(32):08x}"
            arguments["name"] = f"{engine.rights.prefix}tensor-{unique}"
        built = Decoder(engine.attach).operation(operation, arguments)
        result = apply_once(request, built)
        if not isinstance(result, Handle):
            return with_arrays(Encoder.result(built.encode(result)))
        if built.target is not None:
            return metadata(result)
        return metadata(result, 201, location(request, f"/v1/tensors/{result.name}"))

    return body.feed(apply)


def metadata(handle: Handle, status: int = 200, *headers: tuple[bytes, bytes]) -> Response:
    return json_reply(documents.of_handle(handle), status, etag_header(handle.version), *headers)


def _add_route(path: str, operation: type[Operation[Any]]) -> None:
    def on_store(request: Request) -> Response:
        return _serve(request, operation, None)

    def on_tensor(request: Request, name: Name) -> Response:
        return _serve(request, operation, name)

    gives_tensor = issubclass(operation, TensorOperation)
    router.add_api_route(
        path,
        on_tensor if "tensor" in operation.kinds else on_store,
        methods=["POST"],
        name=operation.op,
        operation_id=operation.op if ":" in path else "create_tensor",
        description=inspect.getdoc(operation),
        tags=[operation.__module__.rpartition(".")[2].replace("_", " ")],
        status_code=201 if operation.keeps_result else 200,
        response_model=schemas.Metadata if gives_tensor else None,
        responses=_INTO_OUT if "out" in operation.kinds else None,
        openapi_extra=schemas.json_body(schemas.of_operation(operation, without="tensor")),
    )


_add_route("/v1/tensors", Empty)
for _verb, _operation in _ROUTED.items():
    _subject = "/{name:name}" if "tensor" in _operation.kinds else ""
    _add_route(f"/v1/tensors{_subject}:{_verb}", _operation)


@router.post("/v1/tensors:{verb:verb}", include_in_schema=False)
@router.post("/v1/tensors/{name:name}:{verb:verb}", include_in_schema=False)
def unknown_operation(request: Request, verb: str) -> None:
    on_tensor = request.head.path.startswith("/v1/tensors/")
    known = [name for name, known in _ROUTED.items() if ("tensor" in known.kinds) == on_tensor]
    raise NotFound(f"there is no operation {quote(verb)} here; known: {', '.join(known)}")
