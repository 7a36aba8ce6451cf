"""A way around FastAPI's layers and its search for a route: a fifth of a small request."""

from collections.abc import Iterable

from starlette.requests import Request
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorwell_service import problems
from tensorwell_service.routes.paths import StrictRoute


class Shortcut:
    """Serves the routes that have a fixed path and take nothing but the request."""

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        self._routes = {
            (method, route.path): (route, route.get_route_handler())
            for route in routes
            if isinstance(route, StrictRoute) and not route.param_convertors and route.is_plain()
            for method in route.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        found = scope["type"] == "http" and self._routes.get((scope["method"], scope["path"]))
        if not found:
            await self._app(scope, receive, send)
            return
        scope["route"], handle = found
        request = Request(scope, receive)
        try:
            await (await handle(request))(scope, receive, send)
        except Exception as error:
            await (await problems.answer(request, error))(scope, receive, send)
            if not isinstance(error, problems.EXPECTED):
                raise
