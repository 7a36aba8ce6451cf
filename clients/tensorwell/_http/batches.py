"""Operations as one request to /v1/batch, and its answer as results that the lease holds."""

import itertools
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec

from tensorwell import protocol
from tensorwell._http.connection import Connection, checked
from tensorwell._http.lease import Hold, Lease
from tensorwell._http.response import Response
from tensorwell._http.retries import RETRY_SECONDS
from tensorwell._http.transport import Request
from tensorwell_core import arrays, wire
from tensorwell_core.backend import Outcome
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import Unavailable
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.layout import Layout
from tensorwell_core.limits import MiB
from tensorwell_core.operations import Operation
from tensorwell_core.operations.fields import Earlier
from tensorwell_core.prefetch import Prefetcher
from tensorwell_core.wire import Encoder

# A group up to this size is downloaded whole, rather than in a round trip per member.
_PREFETCHED_GROUP_BYTES = 16 * MiB


class Batches:
    def __init__(self, connection: Connection, lease: Lease, deterministic: bool) -> None:
        self._connection = connection
        self._lease = lease
        self._deterministic = deterministic

    def send(self, steps: list[Operation[Any]], poll_seconds: float | None = None) -> Outcome:
        """With `poll_seconds`, its step may wait for that long."""
        connection, lease = self._connection, self._lease
        encoder, key, news = Encoder(), lease.new_key(), lease.news()
        text = encoder.json(
            {
                "operations": [encoder.operation(step) for step in steps],
                "deterministic": self._deterministic,
                "lease": news,
                "key": key,
                "compact": True,
            }
        )
        headers, attempts = {protocol.JSON_LENGTH: str(len(text))}, 0

        def request() -> Request:
            nonlocal attempts
            attempts += 1
            body: bytes | Iterable[Any]
            if encoder.is_small:
                body = encoder.joined(text)
            else:
                body = itertools.chain([text], encoder.chunks())
                headers["content-length"] = str(len(text) + encoder.nbytes)
            waits = poll_seconds is not None
            return connection.request("POST", "/v1/batch", body, headers, poll_seconds, waits)

        retries = connection.retries(RETRY_SECONDS, math.inf) if poll_seconds else None
        try:
            answer = connection.exchange(request, partial(_read_batch, steps), retries)
        except BaseException:
            self._disown(steps, key, 0)
            raise
        documents = answer["results"]
        lease.delivered(news)
        if attempts > 1:
            self._disown(steps, key, len(documents))
        elif len(steps) != 1 or not steps[0].only_looks:  # or it has left no receipt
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


def _share_storage(base: Handle, result: Handle) -> None:
    """As on the host, a view and its base are on one `Storage`, so each sees the other's growth."""
    ours, theirs = base.storage, result.storage
    if (ours.id, ours.start) == (theirs.id, theirs.start) and isinstance(ours.keeper, Hold):
        base.take_answer(result, with_layout=False)
        result.storage = ours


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
            results[position] = wire.with_arrays(document, partial(receive_array, response))
    response.finish()
    return answer


def receive_array(response: Response, layout: Layout) -> Array:
    array = arrays.private(layout)
    response.read_into(arrays.as_bytes(array).data)
    return array
