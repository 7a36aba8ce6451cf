"""The store as a whole."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from tensorwell_core.store import fsck
from tensorwell_service.context import check_owner, engine_of, in_thread
from tensorwell_service.exchange import Request
from tensorwell_service.routes.conventions import StrictRoute

router = APIRouter(tags=["store"], route_class=StrictRoute)


class StoreInfo(BaseModel):
    id: str = Field(description="Also in the directory's `id` file: who sees both can map it.")
    directory: str
    read_only: bool = Field(description="Whether the caller's token is.")
    prefix: str = Field(description="What the names that the caller's token reaches start with.")
    lease_seconds: float


@router.get("/v1/store")
def describe_store(request: Request) -> StoreInfo:
    service = request.service
    return StoreInfo(
        id=service.store.id,
        directory=service.store.directory.path,
        read_only=engine_of(request).rights.read_only,
        prefix=engine_of(request).rights.prefix,
        lease_seconds=service.settings.lease_seconds,
    )


@router.post("/v1/check")
def check(request: Request) -> fsck.Report:
    """Verify the store, repair its records, and take back memory that has no owner."""
    check_owner(request, "check the store")
    return in_thread(request, fsck.check, request.service.store)
