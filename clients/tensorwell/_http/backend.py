"""Operations as requests."""

import copy
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np

from tensorwell import protocol
from tensorwell._http.batches import Batches, receive_array
from tensorwell._http.connection import Connection, checked, read_json
from tensorwell._http.greeting import greet
from tensorwell._http.lease import Hold, Lease
from tensorwell._http.response import Response
from tensorwell._http.transport import Request
from tensorwell_core import arrays, dtypes, fibers
from tensorwell_core.backend import Access, Outcome, waited_in_vain
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Conflict, InvalidArgument, Timeout, Unavailable
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous, strided
from tensorwell_core.limits import MiB
from tensorwell_core.operations import Operation, queries
from tensorwell_core.operations.base import Waiting
from tensorwell_core.rules.indexing import Index
from tensorwell_core.rules.memory_formats import is_dense
from tensorwell_core.store import directory
from tensorwell_core.stream import Stream
from tensorwell_core.wire import Encoder

T = TypeVar("T")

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
        try:
            self.hello = greet(connection, token)
        except BaseException:
            connection.close()
            raise
        self.token, self.ca = connection.token, connection.ca
        self.store_id: str = self.hello["id"]
        self._lease = Lease(connection, self.hello["lease_seconds"])
        self._batches = Batches(connection, self._lease, deterministic)
        self._end_lease = weakref.finalize(self, self._lease.close)

    def run(self, operation: Operation[T]) -> T:
        self._check_open()
        result: T
        if not isinstance(operation, Waiting):
            result = self._batches.send([operation]).only()
            return result
        deadline = time.monotonic() + (math.inf if operation.timeout is None else operation.timeout)
        left = math.inf if operation.timeout is None else operation.timeout
        while True:
            self._check_open()
            poll = copy.copy(operation)
            poll.timeout = min(left, _POLL_SECONDS)
            try:
                result = self._batches.send([poll], self._silence_in_a_poll(poll.timeout)).only()
            except Timeout:  # the last one says why the wait was in vain
                if left <= _POLL_SECONDS and time.monotonic() >= deadline:
                    raise
                left = max(deadline - time.monotonic(), 0)
            else:
                return result

    def run_batch(self, operations: Iterable[Operation[Any]]) -> Outcome:
        self._check_open()
        return self._batches.send(list(operations))

    def read(self, source: Handle | str, index: Index | None, out: Array | None) -> Array:
        if index is None and out is None and (prefetched := self._prefetched(source)) is not None:
            return np.array(prefetched, order="C")

        def receive(response: Response) -> Array:
            layout = layout_of(checked(response))
            if out is not None:
                arrays.destination(layout, out)
            array = receive_array(response, layout)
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
            yield Stream.of(array)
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


def _polls(timeout: float | None) -> Iterator[Callable[[], float]]:
    """For each request of a wait, a function that says how long it may wait if it is sent now."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        yield lambda: min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)
        if time.monotonic() >= deadline:
            return


def layout_of(response: Response) -> Layout:
    for name in (protocol.SHAPE, protocol.DTYPE):
        if name not in response.headers:
            raise Unavailable(f"the answer lacks {name}; does a proxy remove it?")
    shape = tuple(int(size) for size in response.headers[protocol.SHAPE].split(",") if size)
    return contiguous(dtypes.resolve(response.headers[protocol.DTYPE]), shape)
