"""What several routes read from a request: its name, its query and its conditions."""

import inspect
import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import Path
from fastapi.routing import APIRoute
from starlette.convertors import PathConvertor, StringConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response

from tensorwell import protocol
from tensorwell_core.errors import InvalidArgument, Unavailable, quote
from tensorwell_service.context import service_of


class _NameConvertor(PathConvertor):
    regex = r"[\s\S]*"  # "." would stop at a newline, and so take "x\n" for "x"


class _VerbConvertor(StringConvertor):
    regex = "[^/:]*"


register_url_convertor("name", _NameConvertor())
register_url_convertor("verb", _VerbConvertor())

Name = Annotated[str, Path(description="It may contain slashes.", examples=["x"])]


class StrictRoute(APIRoute):
    """Refuses what FastAPI would pass over, and so do something else than was asked."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = self._call_directly if self.is_plain() else super().get_route_handler()
        takes_query = bool(self.dependant.query_params)

        async def checked(request: Request) -> Response:
            _check_store(request)
            if request.scope["query_string"]:
                _check_query(request, takes_query)
            return await handle(request)

        return checked

    def is_plain(self) -> bool:
        """FastAPI's search for parameters is a quarter of a small request, and these have none."""
        signature = inspect.signature(self.endpoint)
        takes_little = set(signature.parameters) <= {"request", "name"}
        return takes_little and signature.return_annotation is Response

    async def _call_directly(self, request: Request) -> Response:
        response: Response = await self.endpoint(request, **request.path_params)
        return response


def _check_store(request: Request) -> None:
    ours = service_of(request).site.id
    if request.headers.get(protocol.STORE, ours) != ours:
        raise Unavailable(
            "the store that this client connected to is gone, and the service has another; "
            "connect again"
        )


def _check_query(request: Request, takes_query: bool) -> None:
    seen = set()
    for name, _ in request.query_params.multi_items():
        if not takes_query:
            raise InvalidArgument(
                f"this route takes no query, so not {quote(name)}: arguments go in a JSON body, "
                "and a version in If-Match"
            )
        if name in seen:
            raise InvalidArgument(f"the query has {quote(name)} twice; join values with commas")
        seen.add(name)


def if_version(request: Request) -> int | None:
    """`If-Match: "7"` asks for that version, and `If-None-Match: *` for none at all."""
    if (unless := request.headers.get("if-none-match")) is not None:
        if unless != "*" or "if-match" in request.headers:
            raise InvalidArgument("a write takes If-None-Match only as *, and without If-Match")
        return 0
    if (tag := request.headers.get("if-match")) is None:
        return None
    if not re.fullmatch(r'"?\d{1,18}"?', tag, re.ASCII):
        raise InvalidArgument(f'If-Match takes one version, such as "7", not {quote(tag)}')
    return int(tag.strip('"'))
