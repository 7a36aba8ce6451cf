"""Finding a request's route, and calling the simple ones directly.

FastAPI declares and documents every route. But its search for the route and for the route's
parameters takes longer than a small operation, so a `StrictRoute` that takes only the request, a
name and a model of its query is served here. Everything else goes on to FastAPI.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

from fastapi.routing import APIRoute
from starlette.routing import BaseRoute
from starlette.types import ASGIApp

from tensorwell_service.exchange import Request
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

    def find(self, request: Request) -> Callable[[Request], ASGIApp]:
        """What gives the response to any request with this one's head."""
        if (found := self._find(request.head.method, request.head.path)) is None:
            return lambda _: self._app
        route, arguments = found
        request.route = route.path_format
        return route.bound(request, arguments)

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
