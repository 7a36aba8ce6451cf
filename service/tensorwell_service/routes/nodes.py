"""The cluster's members, and what they ask of each other. cluster/peers.py does the asking."""

from functools import partial
from hmac import compare_digest
from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from tensorwell_core.errors import InvalidArgument, NotFound, Unauthorized
from tensorwell_core.handle import Handle
from tensorwell_core.rights import Rights
from tensorwell_core.rules import indexing
from tensorwell_service.cluster import PEER_PATH
from tensorwell_service.cluster.blobs import Blob, Verifier
from tensorwell_service.cluster.roster import Node, Silent
from tensorwell_service.context import check_owner, in_thread
from tensorwell_service.downloads import Download, etag
from tensorwell_service.exchange import Request
from tensorwell_service.routes import data
from tensorwell_service.routes.conventions import StrictRoute
from tensorwell_service.uploads import Body

if TYPE_CHECKING:
    from tensorwell_service.cluster.member import Member

router = APIRouter(tags=["cluster"], route_class=StrictRoute)

_BLOB = PEER_PATH + "{node}/blobs/{blob:int}"

Count = Annotated[int, Query(ge=0, lt=1 << 63)]


class Nodes(BaseModel):
    items: list[Node] = Field(description="The members that answer.")
    silent: list[Silent] = Field(description="Members that do not, and still count.")


@router.get("/v1/nodes")
def list_nodes(request: Request) -> Nodes:
    """The members of the cluster; 404 if this service is not in one."""
    roster = in_thread(request, _member(request).roster)
    return Nodes(items=roster.answering(), silent=roster.silent())


@router.delete("/v1/nodes/{id}", status_code=204)
def remove_node(request: Request, id: Annotated[str, Path(description="The member's id.")]) -> None:
    """Stop counting a silent member that is gone for good; 409 if it is running."""
    check_owner(request, "remove a node")
    in_thread(request, _member(request).remove, id)


@router.post(_BLOB + "/offer", include_in_schema=False)
def offer(request: Request, blob: int, size: Count) -> dict[str, bool]:
    member = _admit(request)
    return {"held": in_thread(request, member.accept, Blob(blob, size))}


@router.put(_BLOB, include_in_schema=False)
def receive(request: Request, blob: int, digest: str | None = None) -> dict[str, str | None]:
    member, body = _admit(request), Body(request)
    if body.length is None:
        raise InvalidArgument("a blob needs a Content-Length")
    verifier = Verifier(Blob(blob, body.length, digest))
    contents = verifier.receiving(body.read_into)
    store = partial(member.receive, verifier.blob, contents, "replica")
    body.feed(lambda: in_thread(request, store))
    return {"digest": verifier.blob.digest}


@router.get(_BLOB, include_in_schema=False)
def send(request: Request, blob: int, start: Count = 0) -> Response:
    member = _admit(request)
    whole, rest = _open(request, member, blob), indexing.normalize(slice(start, None))
    snapshot = member.engine.snapshot(whole, rest, member.engine.lock_timeout)
    headers = {"etag": etag(blob)}
    return Download(request, snapshot.layout.nbytes, snapshot.stream().chunks(), headers, snapshot)


@router.post(_BLOB + "/read", include_in_schema=False)
def read(request: Request, blob: int) -> Response:
    _open(request, _admit(request), blob)  # or two full nodes could ask each other
    asked = data.parse_read(request)
    if not (isinstance(asked.tensor, Handle) and asked.tensor.storage.id == blob):
        raise Unauthorized("the cluster's token reads only the cluster's tensors")
    return data.download(request, asked, "raw")


@router.post(_BLOB + "/audit", status_code=204, include_in_schema=False)
def audit(request: Request, blob: int) -> None:
    in_thread(request, _admit(request).audit, blob)


def _member(request: Request) -> "Member":
    if (member := request.service.cluster) is None:
        raise NotFound("this service is not in a cluster: it was started without --etcd")
    return member


def _admit(request: Request) -> "Member":
    member = _member(request)
    admission = member.presence.current or in_thread(request, member.presence.admission)
    given = request.head.fields.get(b"authorization", b"")
    if not compare_digest(given, f"Bearer {admission.token}".encode()):
        raise Unauthorized("this needs the cluster's token; do all nodes have one --cluster-token?")
    if not request.head.path.startswith(f"{PEER_PATH}{member.id}/"):
        raise NotFound("another node has this address now")
    request.rights = Rights(read_only=True)
    return member


def _open(request: Request, member: "Member", blob: int) -> Handle:
    if (whole := in_thread(request, member.copies.open, blob)) is None:
        raise NotFound("this node has no copy")
    return whole
