"""Running a request's operations in order, each at most once, in as few commits as can be.

A step that left a receipt is not applied again. One that changed nothing left none, and runs
again: unless it would now see what later steps did, and so give another answer than the lost one.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tensorwell_core import fibers
from tensorwell_core.backend import Outcome
from tensorwell_core.errors import (
    InvalidArgument,
    NotFound,
    OutOfMemory,
    TensorwellError,
    Unavailable,
    WouldBlock,
)
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.operations import Operation, entries, queries, views
from tensorwell_core.operations.fields import Earlier
from tensorwell_core.store.caller import Caller
from tensorwell_core.store.index import receipts
from tensorwell_core.store.leases import Lease
from tensorwell_core.store.lifetime import PROBES
from tensorwell_core.stream import Stream

__all__ = ["Lease", "Request"]

_STEPS_PER_COMMIT = PROBES  # steps that each replace a tensor could not go on for longer
_STEPS_PER_TURN = 256
_MOST_ANSWERED = 256
_ARRIVING = frozenset((Stream, dict))
_READ_NO_ELEMENTS = (views.ViewOperation, queries.Attach)


class Request:
    is_joined = False
    _is_news_due = False
    """Whether the lease has yet to be renewed, as part of the next commit."""
    _has_news = False
    """Whether it has holds or releases that are yet to be made, which are worth a commit."""
    _undecodable: TensorwellError | None = None

    def __init__(
        self,
        engine: Caller,
        steps: Iterable[Any],
        key: str | None = None,
        lease: Lease | None = None,
        decode: Callable[[Any], Operation[Any]] | None = None,
    ) -> None:
        """Steps that an earlier request with the same `key` applied are not applied again.

        With `decode`, they are documents, and each is decoded shortly before it runs.
        """
        self._steps = list(steps)
        self.operations: list[Operation[Any]] = [] if decode else self._steps
        """Those that have been decoded."""
        self._engine, self._store = engine, engine.store
        self._decode, self._length = decode, len(self._steps)
        self._key, self._lease, self._lease_id = key, lease, ""
        self._holds_results = bool(lease and key)
        self._digest: str | None = None
        self._results: list[Any] = []
        self._held: dict[int, int] = {}
        self._done: dict[int, Handle | int] = {}
        if lease:
            self._lease_id, self._is_news_due = engine.rights.scoped(lease.id), True
            self._has_news = bool(lease.release or lease.hold)
            for answered in lease.answered:
                self._store.receipts.answered.append(
                    receipts.digest(engine.rights.prefix, answered)
                )

    @property
    def retry_step(self) -> tuple[str, int] | None:
        return (self._digest, len(self._results)) if self._digest else None

    def run(self) -> Outcome:
        error = None
        try:
            self._decode_up_to(1)
            if self._key and (self._length > 1 or not self._only_looks()):
                self._run_at_most_once(self._key)
            else:
                self._run_steps()
        except TensorwellError as failure:
            error = failure
        if self._lease:
            self._keep_the_rest()
        try:
            return Outcome(self._results, error)
        finally:
            self._undecodable = error = None  # a cycle through the traceback would keep tensors

    def keeps_result(self, is_named: bool) -> bool:
        operation = self.operations[len(self._results)]
        is_safe = is_named if operation.is_discarded else self._holds_results
        return is_safe and operation.shares_commit

    def record(self, result: Handle | int, *, is_applied: bool) -> None:
        step = len(self._results)
        if self._is_news_due and not self.is_joined:
            self._apply_news()
        if is_applied and self._digest:
            self._store.receipts.add(self._digest, step, self._lease_id, receipts.encode(result))
        if isinstance(result, Handle) and self._is_kept(step):
            self._hold(step, result.storage.id)

    # Steps.

    def _only_looks(self) -> bool:
        return not self.operations or self.operations[0].only_looks

    def _decode_up_to(self, end: int) -> None:
        operations = self.operations
        try:
            while len(operations) < min(end, self._length) and self._decode:
                operations.append(self._decode(self._steps[len(operations)]))
        except TensorwellError as error:  # the steps before it run first
            self._undecodable, self._length = error, len(operations)

    def _run_at_most_once(self, key: str) -> None:
        store = self._store
        self._digest = digest = receipts.digest(self._engine.rights.prefix, key)
        store.attempts.begin(digest)  # a retry may overtake the attempt that it replaces
        try:
            if done := store.receipts.of(digest):
                self._done = {step: receipts.decode(text) for step, text in done.items()}
                self._engine.settle(None)
            self._run_steps()
        finally:
            store.attempts.end(digest)

    def _run_steps(self) -> None:
        results, operations, read_bytes = self._results, self.operations, 0
        alone_until, next_turn = max(self._done) + 1 if self._done else 0, _STEPS_PER_TURN
        engine = self._engine.within(self) if self._digest else self._engine
        while (step := len(results)) < self._length:
            if step == len(operations):
                self._decode_up_to(step + 1)
                continue
            if step >= next_turn and fibers.is_awaited():
                next_turn = step + _STEPS_PER_TURN
                fibers.sleep(0)
            operation = operations[step]
            if step >= alone_until and _can_join(operation):
                end = self._joinable_until(step + 1)
                # Releases go first, so that what a step replaces can be freed on the spot.
                if end > step + 1 or self._has_news:
                    alone_until = self._run_together(engine, end)
                    continue
            operation.replace_operands(self._earlier_result)
            result = self._run_alone(engine, step, operation)
            if operation.gives_arrays and (self._length > 1 or isinstance(result, np.ndarray)):
                queries.check_batch_read(read_bytes := read_bytes + result.nbytes)
            results.append(None if operation.is_discarded else result)
        if self._undecodable:
            raise self._undecodable

    def _joinable_until(self, step: int) -> int:
        for end in range(step, min(step + _STEPS_PER_COMMIT - 1, self._length)):
            self._decode_up_to(end + 1)
            if end == self._length or not _can_join(self.operations[end]):
                return end
        return min(step + _STEPS_PER_COMMIT - 1, self._length)

    def _run_together(self, engine: Caller, end: int) -> int:
        """In one transaction. Returns up to which step the next ones must then run alone."""
        start, self.is_joined = len(self._results), True
        try:
            joined = engine if engine.journal else engine.within(self)
            return self._store.writer.run(self._run_joined, joined, start, end)
        except BaseException as error:
            del self._results[start:]
            if isinstance(error, TensorwellError):
                return end
            raise
        finally:
            self.is_joined = False

    def _run_joined(self, engine: Caller, start: int, end: int) -> int:
        results, writer = self._results, self._store.writer
        del results[start:]
        if self._is_news_due:
            self._apply_news()
        for operation in self.operations[start:end]:
            step = operation
            if results:  # after a rollback, earlier results differ
                step = type(operation)(**vars(operation))
            step.replace_operands(self._earlier_result)
            try:
                result = engine.run(step)
            except WouldBlock:
                return len(results) + 1
            results.append(None if step.is_discarded else result)
            if len(writer.files) >= PROBES:
                break
        return 0

    def _run_alone(self, engine: Caller, step: int, operation: Operation[Any]) -> Any:
        if self._done and step <= max(self._done):
            return self._run_again(engine, step, operation)
        if self._has_news and not _can_carry_news(operation):
            self._store.writer.run(self._apply_news)
        try:
            try:
                return engine.run(operation)
            except OutOfMemory:
                if not self._has_news:
                    raise
            self._store.writer.run(self._apply_news)  # its releases may make the room
            return engine.run(operation)
        except (NotFound, InvalidArgument, OutOfMemory):
            # A retry may fail over its source before it gets to see that it has run already.
            if not (receipt := self._digest and engine.receipt_elsewhere(operation)):
                raise
            return fibers.off_loop(lambda: operation.replay(engine, receipt))

    def _earlier_result(self, operand: Any) -> Any:
        if not isinstance(operand, Earlier):
            return operand
        result = self._results[operand.step] if 0 <= operand.step < len(self._results) else None
        if not isinstance(result, Handle):
            raise InvalidArgument(f"step {operand.step} is not an earlier step that gives a tensor")
        if result.storage.keeper is None and self.operations[operand.step].shares_commit:
            result.storage.keeper = self._engine.attach(result).storage.keeper
        return result

    # Retries.

    def _run_again(self, engine: Caller, step: int, operation: Operation[Any]) -> Any:
        receipt, target = self._done.get(step), operation.target
        if isinstance(receipt, int):
            return receipt
        if receipt and not (isinstance(target, Handle) and target.storage.id != receipt.storage.id):
            return fibers.off_loop(lambda: operation.replay(engine, receipt))
        try:  # it changed nothing, or only a temporary that was made anew
            if not fibers.off_loop(lambda: self._would_see_later_steps(engine, step, operation)):
                return engine.run(operation)
        except NotFound:
            pass
        raise Unavailable(
            f"this batch ran up to step {max(self._done)}, but its answer was lost, and step "
            f"{step} cannot be repeated: later steps changed what it read"
        )

    def _would_see_later_steps(self, engine: Caller, step: int, operation: Operation[Any]) -> bool:
        later = [done for at, done in self._done.items() if at > step and isinstance(done, Handle)]
        if isinstance(operation, entries.Get | entries.Find):
            return any(done.name == operation.name and done.version == done.bound for done in later)
        if isinstance(operation, _READ_NO_ELEMENTS):
            return False
        read = [
            getattr(operation, name)
            for name, operand in operation.operands.items()
            if operand in ("ref", "data") and getattr(operation, name) is not operation.target
        ]
        stored = {engine.resolve(ref).storage.id for ref in read if isinstance(ref, Handle | str)}
        return bool(stored) and any(done.storage.id in stored for done in later)

    # The lease.

    def _apply_news(self) -> None:
        lease, store, engine = self._lease, self._store, self._engine
        if lease and self._is_news_due:
            hold = lease.hold and {
                ticket: held for ticket, held in lease.hold.items() if engine.may_reach(held)
            }
            store.leases.apply(self._lease_id, lease.seconds, hold, lease.release)
            store.writer.on_commit.append((self._note_news_applied,))

    def _note_news_applied(self) -> None:
        self._is_news_due = self._has_news = False

    def _is_kept(self, step: int) -> bool:
        operation = self.operations[step]
        is_new = operation.keeps_result and operation.target is None
        return is_new and self._holds_results and not operation.is_discarded

    def _hold(self, step: int, storage_id: int) -> None:
        self._store.leases.hold(self._lease_id, f"{self._key}/{step}", storage_id)
        self._store.writer.on_commit.append((self._held.__setitem__, step, storage_id))

    def _keep_the_rest(self) -> None:
        """What no step's own transaction has taken care of."""
        missing = {}
        for step, result in enumerate(self._results):
            handle = result.whole if type(result) is GroupHandle else result
            is_loose = type(handle) is Handle and self._held.get(step) != handle.storage.id
            if is_loose and self._is_kept(step):
                missing[step] = handle.storage.id
        has_many_answered = len(self._store.receipts.answered) >= _MOST_ANSWERED
        if missing or self._has_news or has_many_answered or not self._steps:
            self._store.writer.run(self._hold_each, missing)

    def _hold_each(self, storage_ids: dict[int, int]) -> None:
        self._apply_news()
        self._store.receipts.drop_answered()
        for step, storage_id in storage_ids.items():
            self._hold(step, storage_id)


def _can_join(operation: Operation[Any]) -> bool:
    return operation.shares_commit and operation.target is None and _has_its_data(operation)


def _can_carry_news(operation: Operation[Any]) -> bool:
    """Whether it ends in a commit, does not tell what is held, and can run twice if refused."""
    commits = operation.shares_commit or operation.keeps_result or operation.target is not None
    return commits and _has_its_data(operation)


def _has_its_data(operation: Operation[Any]) -> bool:
    return _ARRIVING.isdisjoint(map(type, vars(operation).values()))
