"""Finding a request's route, and calling the simple ones directly.

FastAPI declares and documents every route. But its search for the route and for the route's
parameters takes longer than a small operation, so a `StrictRoute` that takes only the request, a
name and a model of its query is served here. Everything else goes on to FastAPI.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorwell_service import problems
from tensorwell_service.responses import Reply
from tensorwell_service.routes.conventions import StrictRoute


class Dispatcher:
    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        self._find = lru_cache(maxsize=256)(self._search)
        ours = [route for route in routes if isinstance(route, APIRoute)]
        self._verbs = {_verb(route.path_format) for route in ours}
        self._candidates: dict[tuple[str, str, str], list[APIRoute]] = defaultdict(list)
        """In the order of their precedence, by method, area and verb."""
        for route in ours:
            area, verb = _area(route.path_format), _verb(route.path_format)
            for method in route.methods or ():
                for ending in [verb] if verb else self._verbs:
                    self._candidates[method, area, ending].append(route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = self._find(scope["method"], scope["path"])
        if found is None:
            await self._app(scope, receive, send)
            return
        route, scope["path_params"] = found
        scope["route"], request = route, Request(scope, receive)
        try:
            response, exchange = await route.call_directly(request), scope["state"]["exchange"]
            if type(response) is Reply and response.status_code < 400 and send == exchange.send:
                exchange.reply(response.status_code, response.raw_headers, response.body)
            else:
                await response(scope, receive, send)
        except Exception as error:
            await (await problems.answer(request, error))(scope, receive, send)
            if not isinstance(error, problems.EXPECTED):
                raise

    def _search(self, method: str, path: str) -> tuple[StrictRoute, dict[str, str]] | None:
        """The route and its path's parameters, if it is a simple one."""
        verb = path.rpartition(":")[2]
        key = (method, _area(path), verb if verb in self._verbs else "")
        for route in self._candidates.get(key, ()):
            if match := route.path_regex.match(path):
                if isinstance(route, StrictRoute) and route.is_simple:
                    return route, match.groupdict()
                break
        return None


def _area(path: str) -> str:
    """`tensors`, for `/v1/tensors/x` and `/v1/tensors:zeros`. Nothing for a path outside /v1."""
    return path[4:].partition("/")[0].partition(":")[0] if path.startswith("/v1/") else ""


def _verb(template: str) -> str:
    """`fill`, for `/v1/tensors/{name}:fill`."""
    verb = template.rpartition(":")[2]
    return verb if verb.isidentifier() else ""
