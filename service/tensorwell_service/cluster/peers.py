"""Requests to other nodes. routes/nodes.py answers them."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress

import msgspec

from tensorwell._http.connection import Connection, checked, read_json
from tensorwell._http.response import Response
from tensorwell_core.errors import TensorwellError, Timeout, Unauthorized, Unavailable
from tensorwell_core.limits import MiB
from tensorwell_core.stream import Chunk
from tensorwell_service.cluster import PEER_PATH
from tensorwell_service.cluster.blobs import Blob, Corrupt
from tensorwell_service.cluster.presence import Presence
from tensorwell_service.cluster.roster import Node

# Just enough to replace a stale connection: another node is a better second try.
_RETRY_SECONDS = 0.01
_AVOIDED_SECONDS = 30.0
# A receiver reserves all of a blob's pages before it reads, at no less than this rate.
_RESERVED_PER_SECOND = 512 * MiB


class Peers:
    def __init__(self, presence: Presence, timeout: float) -> None:
        self._presence = presence
        self._timeout = timeout
        self._connections: dict[str, Connection] = {}
        self._failed: dict[str, float] = {}

    def failed_lately(self, node: Node) -> bool:
        """Only a reason to ask it last: etcd alone says who is a member."""
        return self._failed.get(node.id, 0) > time.monotonic()

    def offer(self, node: Node, blob: Blob) -> bool:
        """Ask a node to be a replica. True if it now is, and False if it needs the bytes first."""
        with self._talking_to(node) as connection:
            path = f"{_path(node, blob.id)}/offer?size={blob.size}"
            return bool(connection.json("POST", path, seconds=_RETRY_SECONDS)["held"])

    def ask_for_audit(self, node: Node, blob_id: int) -> None:
        with suppress(TensorwellError), self._talking_to(node) as connection:
            connection.json("POST", f"{_path(node, blob_id)}/audit", seconds=_RETRY_SECONDS)

    def push(self, node: Node, blob: Blob, chunks: Iterable[Chunk]) -> str:
        """Returns the digest of what the node has stored."""
        with self._talking_to(node) as connection:
            path = _path(node, blob.id) + (f"?digest={blob.digest}" if blob.digest else "")
            timeout = self._timeout + blob.size / _RESERVED_PER_SECOND
            headers = {"content-length": str(blob.size)}
            request = connection.request("PUT", path, chunks, headers, timeout)
            answer = connection.exchange(lambda: request, read_json, connection.retries(0))
            return str(answer["digest"])

    def fetch(self, node: Node, blob_id: int, start: int = 0) -> AbstractContextManager[Response]:
        return self._download(node, "GET", f"{_path(node, blob_id)}?start={start}")

    def read(self, node: Node, blob_id: int, request: object) -> AbstractContextManager[Response]:
        """What POST /v1/read gives, for a tensor in that blob."""
        body = msgspec.json.encode(request)
        return self._download(node, "POST", f"{_path(node, blob_id)}/read", body)

    def close(self) -> None:
        for connection in self._connections.copy().values():
            connection.close()

    @contextmanager
    def _download(
        self, node: Node, method: str, path: str, body: bytes = b""
    ) -> Iterator[Response]:
        with self._talking_to(node) as connection:
            retries = connection.retries(_RETRY_SECONDS)
            response = connection.exchange(
                lambda: connection.request(method, path, body), checked, retries
            )
            with closing(response):
                yield response

    @contextmanager
    def _talking_to(self, node: Node) -> Iterator[Connection]:
        if node.url not in self._connections:
            opened = Connection(node.url, self._timeout, direct=True)
            self._connections.setdefault(node.url, opened)
        connection = self._connections[node.url]
        connection.token = self._presence.admission().token
        try:
            yield connection
        except Corrupt:
            raise
        except (Unavailable, Unauthorized, Timeout) as error:
            self._failed[node.id] = time.monotonic() + _AVOIDED_SECONDS
            raise Unavailable(f"the node at {node.url} failed: {error}") from None


def _path(node: Node, blob_id: int) -> str:
    """With the node's id, since another node may have taken over its address."""
    return f"{PEER_PATH}{node.id}/blobs/{blob_id}"
