"""What all routes share: how they are called, and their names, queries and conditions."""

import inspect
import re
from collections.abc import Callable, Coroutine
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any, get_type_hints
from urllib.parse import parse_qsl
from urllib.parse import quote as quote_url

from fastapi import Path
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.convertors import PathConvertor, StringConvertor, register_url_convertor
from starlette.requests import Request as AsgiRequest
from starlette.responses import Response

from tensorwell import protocol
from tensorwell_core import fibers
from tensorwell_core.binding import ANY_VERSION
from tensorwell_core.errors import InvalidArgument, Unavailable, quote
from tensorwell_core.names import check_name
from tensorwell_service.context import engine_of
from tensorwell_service.exchange import Request, request_of

_TAG = re.compile(r'"?\d{1,18}"?', re.ASCII)
_PREFIX = re.compile(r"(/[\w.~%-]+)+/?", re.ASCII)


class _NameConvertor(PathConvertor):
    regex = r"[\s\S]*"  # "." would stop at a newline, and so take "x\n" for "x"


class _VerbConvertor(StringConvertor):
    regex = "[^/:]*"


register_url_convertor("name", _NameConvertor())
register_url_convertor("verb", _VerbConvertor())

Name = Annotated[str, Path(description="It may contain slashes.", examples=["x"])]


class Route(APIRoute):
    """Its function blocks, and takes our `Request` first. FastAPI awaits it in a fiber."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        async def awaited(request: AsgiRequest, **arguments: Any) -> Any:
            ours = request_of(request.scope)
            return await fibers.call(partial(endpoint, ours, **arguments), ours.channel.ending)

        signature = inspect.signature(endpoint)
        first, *others = signature.parameters.values()
        parameters = [first.replace(annotation=AsgiRequest), *others]
        vars(awaited)["__signature__"] = signature.replace(parameters=parameters)
        awaited.__name__, awaited.__doc__ = endpoint.__name__, endpoint.__doc__
        self.function = endpoint
        super().__init__(path, awaited, **options)


class StrictRoute(Route):
    """Refuses what FastAPI would pass over, and so do something else than was asked."""

    def get_route_handler(self) -> Callable[[AsgiRequest], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(request: AsgiRequest) -> Response:
            _check_store(request_of(request.scope))
            self._checked_query(request.scope["query_string"])
            return await handle(request)

        return checked

    @cached_property
    def is_simple(self) -> bool:
        """Whether `bound` can serve it."""
        signature = inspect.signature(self.function)
        simple = {"request", "name", *(["query"] if self._query_model else [])}
        return signature.parameters.keys() <= simple and signature.return_annotation is Response

    def bound(self, request: Request, arguments: dict[str, Any]) -> Callable[[Request], Response]:
        """Its function, with the `arguments` of the path and with the query."""
        _check_store(request)
        if self._query_model:
            arguments = {**arguments, "query": self._parsed_query(request.head.query)}
        else:
            self._checked_query(request.head.query)
        return partial(self.function, **arguments)

    @cached_property
    def _query_model(self) -> type[BaseModel] | None:
        model = get_type_hints(self.function).get("query")
        return model if isinstance(model, type) and issubclass(model, BaseModel) else None

    @cached_property
    def _parsed_query(self) -> Callable[[bytes], BaseModel | None]:
        """Most clients send the same few again and again. Routes leave the model as it is."""

        def parse(text: bytes) -> BaseModel | None:
            model = self._query_model
            try:
                return model.model_validate(self._checked_query(text)) if model else None
            except ValidationError as error:
                causes = [item | {"loc": ("query", *item["loc"])} for item in error.errors()]
                raise RequestValidationError(causes) from None

        return lru_cache(maxsize=32)(parse)

    def _checked_query(self, text: bytes) -> dict[str, str]:
        query: dict[str, str] = {}
        if text:
            for name, value in parse_qsl(text.decode(), keep_blank_values=True):
                if not self.dependant.query_params:
                    raise InvalidArgument(
                        f"this route takes no query, so not {quote(name)}: arguments go in a JSON "
                        "body, and a version in If-Match"
                    )
                if name in query:
                    raise InvalidArgument(
                        f"the query has {quote(name)} twice; join values with commas"
                    )
                query[name] = value
        return query


def _check_store(request: Request) -> None:
    if request.head.get(protocol.STORE) not in (None, request.service.engine.store_id):
        raise Unavailable(
            "the store that this client connected to is gone, and the service has another; "
            "connect again"
        )


def location(request: Request, path: str) -> tuple[bytes, bytes]:
    """Relative to the request's URL, so that it keeps whatever prefix a proxy serves us under.

    A proxy that decodes `%2F` hides how deep that URL was, so we believe one that names a prefix.
    """
    if (prefix := request.head.get("x-forwarded-prefix")) and _PREFIX.fullmatch(prefix):
        to_root = prefix.removesuffix("/") + "/"
    else:
        to_root = "../" * (request.head.raw_path.count(b"/") - 1)
    return b"location", (to_root + quote_url(path.removeprefix("/"))).encode()


def if_version(request: Request, name: object) -> int | None:
    """`If-Match: "7"` asks for that version, `*` for any, and `If-None-Match: *` for none.

    Of several versions it gives the one that `name` has now, and so may block. The write checks
    that again, and a name that has moved on never returns to a version that a client has seen.
    """
    if not (head := request.head).is_conditional:
        return None
    if (unless := head.get("if-none-match")) is not None:
        if unless != "*" or head.get("if-match") is not None:
            raise InvalidArgument("a write takes If-None-Match only as *, and without If-Match")
        return 0
    if (tags := head.listed("if-match")) == "*":
        return ANY_VERSION
    versions = _versions_in(tags)
    if len(versions) > 1 and isinstance(name, str):
        found = engine_of(request).find(check_name(name))
        if found and found.version in versions:
            return found.version
    return max(versions)


def _versions_in(tags: str) -> list[int]:
    items = [item for tag in tags.split(",") if (item := tag.strip(" \t"))]
    if not items or not all(map(_TAG.fullmatch, items)):
        raise InvalidArgument(f'If-Match takes versions, such as "7", or *, not {quote(tags)}')
    return [int(item.strip('"')) for item in items]
