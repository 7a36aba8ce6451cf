"""The FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI

from tensorwell_service import problems, schemas
from tensorwell_service.auth import Authentication
from tensorwell_service.context import Service
from tensorwell_service.housekeeping import keep_house
from tensorwell_service.routes import (
    batch,
    clients,
    data,
    groups,
    health,
    nodes,
    operations,
    tensors,
)
from tensorwell_service.settings import Settings

_DESCRIPTION = """
Tensors in shared memory, with PyTorch's semantics. Send `Authorization: Bearer TOKEN`. Errors are
problem documents. A write with an `Idempotency-Key` header is applied only once.
"""


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Tokens are checked before routing, so FastAPI does not know of them."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document


def create_app(settings: Settings) -> FastAPI:
    """It needs `Connection` as uvicorn's protocol; `server.serve` puts the two together."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Service]]:
        service = Service(settings)
        housekeeping = asyncio.create_task(keep_house(service))
        try:
            yield {"service": service}
        finally:
            housekeeping.cancel()
            service.close()

    app = _Api(
        title="Tensorwell",
        version="1",
        description=_DESCRIPTION,
        lifespan=lifespan,
        responses=schemas.PROBLEMS,
        redoc_url=None,
        redirect_slashes=False,
    )
    # Routes are tried in order, so the busiest come first.
    for routes in (tensors, batch, data, health, groups, clients, nodes, operations):
        app.include_router(routes.router)
    app.add_middleware(Authentication, settings=settings)
    problems.install(app)
    return app
