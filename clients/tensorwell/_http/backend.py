"""Operations as requests."""

import itertools
import json
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import numpy as np

from tensorwell import protocol
from tensorwell._http.connection import Connection, checked
from tensorwell._http.lease import Hold, Lease
from tensorwell._http.transport import Request, Response
from tensorwell._http.waiting import Waits
from tensorwell_core import arrays, dtypes
from tensorwell_core.backend import Access, Outcome
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Conflict, InvalidArgument, Unavailable
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous, strided
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.operations import Operation, queries
from tensorwell_core.rules.indexing import Index
from tensorwell_core.rules.memory_formats import is_dense
from tensorwell_core.store import directory
from tensorwell_core.stream import Stream
from tensorwell_core.wire import Encoder

T = TypeVar("T")

# A body up to this size goes out with its headers, in one write.
_JOINED_BODY_BYTES = 64 * KiB
# A group up to this size is downloaded whole, rather than in a round trip per member.
_PREFETCHED_GROUP_BYTES = 16 * MiB
# Enough to reach another worker if one dies, yet a wrong address fails at once.
_GREETING_SECONDS = 0.1


class HttpBackend:
    maps_memory = False

    def __init__(
        self,
        url: str,
        token: str | None,
        deterministic: bool,
        timeout: float,
        ca: directory.StrPath | None = None,
    ) -> None:
        self._connection = connection = Connection(url, timeout, ca)
        self._deterministic = deterministic
        try:
            if token := token or os.environ.get("TENSORWELL_TOKEN") or _owners_token(connection):
                connection.token = protocol.check_token(token)
            self.hello = _greet(connection, "/v1/store", "lease_seconds")
        except BaseException:
            connection.close()
            raise
        self.token, self.ca = connection.token, connection.ca
        self.store_id: str = self.hello["id"]
        connection.store_id = self.store_id
        self._lease = Lease(connection, self.hello["lease_seconds"])
        self._waits = Waits(connection)
        self._end_lease = weakref.finalize(self, self._lease.close)

    def run(self, operation: Operation[T]) -> T:
        result: T = self.run_batch([operation]).only()
        return result

    def run_batch(self, operations: Iterable[Operation[Any]]) -> Outcome:
        self._check_open()
        steps, encoder, key = list(operations), Encoder(), os.urandom(12).hex()
        news = self._lease.news()
        document = {
            "operations": [encoder.operation(step) for step in steps],
            "deterministic": self._deterministic,
            "lease": news,
        }
        retries = self._connection.retries()
        try:
            answer, attached = self._connection.exchange(
                lambda: self._batch_request(document, encoder, key), _read_batch, retries
            )
        except BaseException:
            self._disown(steps, key, 0)
            raise
        self._lease.delivered(news)
        if retries.count:
            self._disown(steps, key, len(answer["results"]))
        else:
            self._lease.note_answer(key)
        results = [
            self._decode(steps[position], result, attached, f"{key}/{position}")
            for position, result in enumerate(answer["results"])
        ]
        return Outcome(results, protocol.from_problem(answer) if "type" in answer else None)

    def read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        if index is None and out is None and (prefetched := self._prefetched(source)) is not None:
            return np.array(prefetched, order="C")

        def receive(response: Response) -> Array:
            layout = layout_of(checked(response))
            destination = arrays.destination(layout, out)
            # A download can break off, and a call that raises must leave `out` as it was.
            received = destination if out is None else arrays.private(layout)
            response.read_into(arrays.as_bytes(received).data)
            response.finish()
            if received is not destination:
                copying.copy(destination, received)
            return destination

        return self._connection.exchange(lambda: self._read_request(source, index), receive)

    @contextmanager
    def reading(self, source: Handle | str) -> Iterator[Stream]:
        if (array := self._prefetched(source)) is not None:
            yield Stream(arrays.layout_of(array), lambda: copying.chunks(array))
            return
        with self._connection.stream(lambda: self._read_request(source, None)) as response:
            yield Stream(layout_of(response), response.chunks)

    def array(self, handle: Handle, access: Access) -> Array:
        if access == "write":
            handle.check_mutable()
            raise InvalidArgument(
                "writable=True needs shared memory, and this store is reached over HTTP; write "
                "with copy_ or x[index] = value"
            )
        layout = handle.layout
        if layout.numel and is_dense(layout):  # as it lies, so that it has a mapping's strides
            handle = handle.view(strided(layout.dtype, (layout.numel,), (1,), layout.offset))
            layout = layout._replace(offset=0)
        else:
            layout = contiguous(layout.dtype, layout.shape)
        array = self.read(handle, None, None)
        memory = arrays.as_bytes(arrays.read_only(array) if access == "read" else array)
        return arrays.view(memory, layout)

    def wait(self, name: str, newer_than: int, timeout: float | None) -> int:
        self._check_open()
        return self._waits.wait(name, newer_than, timeout)

    async def wait_async(self, name: str, newer_than: int, timeout: float | None) -> int:
        self._check_open()
        return await self._waits.wait_async(name, newer_than, timeout)

    @contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """The service keeps a claim for as long as the connection that asked for it is open."""
        self._check_open()
        request = self._connection.request("POST", f"/v1/claims/{quote(name)}")
        try:
            response = self._connection.exchange(lambda: request, checked)
        except Conflict:
            response = None
        if response is None:
            yield False
            return
        try:
            yield True
        finally:
            response.close()

    def close(self) -> None:
        self._waits.dismiss()  # not at exit, where a daemon thread would print the error
        self._end_lease()

    def _check_open(self) -> None:
        if not self._end_lease.alive:
            raise Unavailable("this store is closed")
        self._lease.adopt_after_fork()

    def _disown(self, steps: list[Operation[Any]], key: str, first: int) -> None:
        """An attempt whose answer was lost may have held results that we never got."""
        for position in range(first, len(steps)):
            if steps[position].keeps_result:
                self._lease.disown(f"{key}/{position}")

    def _batch_request(self, document: Document, encoder: Encoder, key: str) -> Request:
        text = json.dumps(document).encode()
        headers = {
            protocol.IDEMPOTENCY_KEY: key,
            protocol.JSON_LENGTH: str(len(text)),
            "content-length": str(len(text) + encoder.nbytes),
        }
        chunks = itertools.chain([text], encoder.chunks())
        body = b"".join(map(bytes, chunks)) if encoder.nbytes <= _JOINED_BODY_BYTES else chunks
        return self._connection.request("POST", "/v1/batch", body, headers)

    def _read_request(self, source: Handle | str, index: Index | None) -> Request:
        self._check_open()
        document = Encoder().operation(queries.Read(tensor=source, index=index))
        del document["op"]
        return self._connection.request("POST", "/v1/read", json.dumps(document).encode())

    def _decode(
        self, step: Operation[Any], document: Any, attached: memoryview, ticket: str
    ) -> Any:
        if isinstance(step, queries.Read):
            place = document["attached"]
            layout = contiguous(dtypes.resolve(place["dtype"]), tuple(place["shape"]))
            memory = np.frombuffer(attached, np.uint8, layout.nbytes, place["start"])
            return arrays.view(memory.copy(), layout)
        result = step.decode(document)
        if step.keeps_result and step.target is None:
            handle = result.whole if isinstance(result, GroupHandle) else result
            hold = handle.storage.keeper = self._lease.hold(ticket, handle.storage.id)
            if handle.role == "group" and handle.storage.capacity <= _PREFETCHED_GROUP_BYTES:
                hold.whole = handle.detached()
        return result

    def _prefetched(self, source: Handle | str) -> Array | None:
        hold = None if isinstance(source, str) else source.storage.keeper
        if isinstance(source, str) or not isinstance(hold, Hold) or hold.whole is None:
            return None
        if source.layout.nbytes > hold.whole.storage.capacity:
            return None  # an expanded view, which only the service can say is not too large
        if hold.contents is None:
            hold.contents = arrays.read_only(self.read(hold.whole, None, None))
        return arrays.view(
            hold.contents, source.layout, source.storage.start - hold.whole.storage.start
        )


def _greet(connection: Connection, path: str, field: str) -> Document:
    """A first request is not retried, so that a wrong address is reported at once."""
    try:
        answer = connection.json("GET", path, seconds=_GREETING_SECONDS)
    except Unavailable as error:
        hung_up = isinstance(error.__cause__, httpx.ReadError | httpx.RemoteProtocolError)
        if hung_up and connection.url.startswith("http:"):
            raise Unavailable(f"{error} (if it speaks TLS, use https://)") from error
        raise
    if not isinstance(answer, dict) or field not in answer:
        raise Unavailable(f"what answers at {connection.url} is not Tensorwell")
    return answer


def _read_batch(response: Response) -> tuple[Document, memoryview]:
    """A batch that stopped is a problem document that also has the earlier results."""
    if protocol.JSON_LENGTH not in response.headers:
        checked(response)
        raise Unavailable(f"the answer lacks {protocol.JSON_LENGTH}; does a proxy remove it?")
    body = response.read()
    length = int(response.headers[protocol.JSON_LENGTH])
    return json.loads(body[:length]), memoryview(body)[length:]


def layout_of(response: Response) -> Layout:
    shape = tuple(int(size) for size in response.headers[protocol.SHAPE].split(",") if size)
    return contiguous(dtypes.resolve(response.headers[protocol.DTYPE]), shape)


def _owners_token(connection: Connection) -> str | None:
    """The token in our own store's directory, which goes only to the service of that store.

    Anyone can learn the store's id and repeat it, so the address must be trusted as well.
    """
    if not (connection.is_local or connection.is_at(os.environ.get("TENSORWELL_URL", ""))):
        return None
    path = directory.locate()
    token = directory.read_note(path, "token")
    if token and _greet(connection, "/healthz", "store")["store"] == directory.read_note(
        path, "id"
    ):
        return token
    return None
