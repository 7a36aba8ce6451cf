"""Operations as requests."""

import copy
import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
import numpy as np

from tensorwell import protocol
from tensorwell._http.connection import Connection, checked, read_json
from tensorwell._http.greeting import greet
from tensorwell._http.lease import Hold, Lease
from tensorwell._http.response import Response
from tensorwell._http.retries import RETRY_SECONDS
from tensorwell._http.transport import Request
from tensorwell_core import arrays, dtypes, fibers, wire
from tensorwell_core.backend import Access, Outcome, waited_in_vain
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Conflict, InvalidArgument, Timeout, Unavailable
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous, strided
from tensorwell_core.limits import MiB
from tensorwell_core.operations import Operation, queries
from tensorwell_core.operations.base import Waiting
from tensorwell_core.operations.fields import Earlier
from tensorwell_core.prefetch import Prefetcher
from tensorwell_core.rules.indexing import Index
from tensorwell_core.rules.memory_formats import is_dense
from tensorwell_core.store import directory
from tensorwell_core.stream import Stream
from tensorwell_core.wire import Encoder

T = TypeVar("T")

# A group up to this size is downloaded whole, rather than in a round trip per member.
_PREFETCHED_GROUP_BYTES = 16 * MiB
# A wait is a series of requests, each shorter than proxies allow.
_POLL_SECONDS = 30.0
_POLL_GRACE_SECONDS = 10.0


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
            self.hello = greet(connection, token)
        except BaseException:
            connection.close()
            raise
        self.token, self.ca = connection.token, connection.ca
        self.store_id: str = self.hello["id"]
        self._lease = Lease(connection, self.hello["lease_seconds"])
        self._end_lease = weakref.finalize(self, self._lease.close)

    def run(self, operation: Operation[T]) -> T:
        result: T
        if not isinstance(operation, Waiting):
            result = self._send([operation]).only()
            return result
        deadline = time.monotonic() + (math.inf if operation.timeout is None else operation.timeout)
        left = math.inf if operation.timeout is None else operation.timeout
        while True:
            poll = copy.copy(operation)
            poll.timeout = min(left, _POLL_SECONDS)
            try:
                result = self._send([poll], self._silence_in_a_poll(poll.timeout)).only()
            except Timeout:  # the last one says why the wait was in vain
                if left <= _POLL_SECONDS and time.monotonic() >= deadline:
                    raise
                left = max(deadline - time.monotonic(), 0)
            else:
                return result

    def run_batch(self, operations: Iterable[Operation[Any]]) -> Outcome:
        return self._send(list(operations))

    def read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        if index is None and out is None and (prefetched := self._prefetched(source)) is not None:
            return np.array(prefetched, order="C")

        def receive(response: Response) -> Array:
            layout = layout_of(checked(response))
            if out is not None:
                arrays.destination(layout, out)
            array = _receive_array(response, layout)
            response.finish()
            return array

        received = self._connection.exchange(lambda: self._read_request(source, index), receive)
        if out is None:
            return received
        # A download can break off, and a call that raises must leave `out` as it was.
        place = partial(copying.copy, out, received)
        fibers.off_loop(place) if out.nbytes > MiB else place()
        return out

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
        connection = self._connection

        def poll(left: Callable[[], float]) -> Request:
            self._check_open()
            seconds = left()
            path = f"/v1/wait/{quote(name)}?newer_than={newer_than}&timeout={seconds:f}"
            silence = self._silence_in_a_poll(seconds)
            return connection.request("GET", path, timeout=silence, waits=True)

        for left in _polls(timeout):
            with suppress(Timeout):
                retries = connection.retries(outages=math.inf)
                return int(connection.exchange(partial(poll, left), read_json, retries)["version"])
        raise waited_in_vain(name, newer_than, timeout)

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
        self._connection.transport().dismiss()  # not at exit, where a daemon thread would complain
        self._end_lease()

    def _check_open(self) -> None:
        if not self._end_lease.alive:
            raise Unavailable("this store is closed")
        self._lease.adopt_after_fork()

    def _send(self, steps: list[Operation[Any]], poll_seconds: float | None = None) -> Outcome:
        """One request to /v1/batch. With `poll_seconds`, its step may wait for that long."""
        self._check_open()
        connection, lease = self._connection, self._lease
        encoder, key, news = Encoder(), lease.new_key(), lease.news()
        text = encoder.json(
            {
                "operations": [encoder.operation(step) for step in steps],
                "deterministic": self._deterministic,
                "lease": news,
            }
        )
        headers = {protocol.IDEMPOTENCY_KEY: key, protocol.JSON_LENGTH: str(len(text))}

        def request() -> Request:
            body: bytes | Iterable[Any]
            if encoder.is_small:
                body = encoder.joined(text)
            else:
                body = itertools.chain([text], encoder.chunks())
                headers["content-length"] = str(len(text) + encoder.nbytes)
            waits = poll_seconds is not None
            return connection.request("POST", "/v1/batch", body, headers, poll_seconds, waits)

        retries = (
            connection.retries(RETRY_SECONDS, math.inf) if poll_seconds else connection.retries()
        )
        try:
            answer = connection.exchange(request, partial(_read_batch, steps), retries)
        except BaseException:
            self._disown(steps, key, 0)
            raise
        documents = answer["results"]
        lease.delivered(news)
        if retries.count:
            self._disown(steps, key, len(documents))
        else:
            lease.note_answer(key)
        results = self._results(steps, documents, key)
        return Outcome(results, protocol.from_problem(answer) if "type" in answer else None)

    def _results(self, steps: list[Operation[Any]], documents: list[Any], key: str) -> list[Any]:
        results: list[Any] = []
        origins: list[Any] = []  # as `results`, but the target itself where a step was in place
        for position, document in enumerate(documents):
            step = steps[position]
            if step.is_discarded:
                results.append(None)
                origins.append(None)
                continue
            result, target = step.decode(document), step.target
            given = getattr(step, "tensor", None) if target is None else target
            given = origins[given.step] if type(given) is Earlier else given
            if step.keeps_result and target is None:
                self._keep(result, f"{key}/{position}")
                if type(given) is Handle and type(result) is Handle:
                    _share_storage(given, result)
            results.append(result)
            origins.append(given if target is not None and type(given) is Handle else result)
        return results

    def _keep(self, result: Handle | GroupHandle, ticket: str) -> None:
        handle = result.whole if isinstance(result, GroupHandle) else result
        hold = handle.storage.keeper = self._lease.hold(ticket, handle.storage.id)
        if isinstance(result, GroupHandle) and result.whole.storage.frozen:
            hold.prefetcher = Prefetcher(result, _PREFETCHED_GROUP_BYTES)

    def _disown(self, steps: list[Operation[Any]], key: str, first: int) -> None:
        """An attempt whose answer was lost may have held results that we never got."""
        for position in range(first, len(steps)):
            if steps[position].keeps_result and not steps[position].is_discarded:
                self._lease.disown(f"{key}/{position}")

    def _silence_in_a_poll(self, seconds: float) -> float:
        return seconds + min(self._connection.timeout, _POLL_GRACE_SECONDS)

    def _read_request(self, source: Handle | str, index: Index | None) -> Request:
        self._check_open()
        encoder = Encoder()
        document = encoder.operation(queries.Read(tensor=source, index=index))
        del document["op"]
        return self._connection.request("POST", "/v1/read", encoder.json(document))

    def _prefetched(self, source: Handle | str) -> Array | None:
        hold = None if isinstance(source, str) else source.storage.keeper
        if isinstance(source, str) or not (isinstance(hold, Hold) and hold.prefetcher):
            return None
        self._check_open()
        return hold.prefetcher.array(source, self)


def _share_storage(base: Handle, result: Handle) -> None:
    """As on the host, a view and its base are on one `Storage`, so each sees the other's growth."""
    ours, theirs = base.storage, result.storage
    if (ours.id, ours.start) == (theirs.id, theirs.start) and isinstance(ours.keeper, Hold):
        base.take_answer(result, with_layout=False)
        result.storage = ours


def _polls(timeout: float | None) -> Iterator[Callable[[], float]]:
    """For each request of a wait, a function that says how long it may wait if it is sent now."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        yield lambda: min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)
        if time.monotonic() >= deadline:
            return


def _read_batch(steps: list[Operation[Any]], response: Response) -> Document:
    """A batch that stopped is a problem document that also has the earlier results."""
    if protocol.JSON_LENGTH not in response.headers:
        checked(response)
        raise Unavailable(f"the answer lacks {protocol.JSON_LENGTH}; does a proxy remove it?")
    answer: Document = msgspec.json.decode(
        response.take(int(response.headers[protocol.JSON_LENGTH]))
    )
    results = answer["results"]
    for position, document in enumerate(results):
        if steps[position].gives_arrays:
            results[position] = wire.with_arrays(document, partial(_receive_array, response))
    response.finish()
    return answer


def _receive_array(response: Response, layout: Layout) -> Array:
    array = arrays.private(layout)
    response.read_into(arrays.as_bytes(array).data)
    return array


def layout_of(response: Response) -> Layout:
    shape = tuple(int(size) for size in response.headers[protocol.SHAPE].split(",") if size)
    return contiguous(dtypes.resolve(response.headers[protocol.DTYPE]), shape)
