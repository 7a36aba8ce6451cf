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

_STEPS_PER_COMMIT = 64
_STEPS_PER_TURN = 256
_READ_NO_ELEMENTS = (views.ViewOperation, queries.Attach)


class Request:
    def __init__(
        self,
        engine: Caller,
        steps: Iterable[Any],
        key: str | None = None,
        lease: Lease | None = None,
        decode: Callable[[Any], Operation[Any]] | None = None,
    ) -> None:
        """Steps that an earlier request with the same `key` applied are not applied again."""
        self.operations: list[Operation[Any]] = []
        """Those that have been decoded."""
        self.is_joined = False
        self._engine, self._store = engine, engine.store
        self._steps = iter(map(decode, steps) if decode else steps)
        self._key, self._lease = key, lease
        self._digest = key and receipts.digest(engine.rights.prefix, key)
        self._lease_id = engine.rights.scoped(lease.id) if lease else ""
        self._is_news_due = lease is not None
        self._results: list[Any] = []
        self._held: dict[int, int] = {}
        self._done: dict[int, Handle | int] = {}
        self._undecodable: TensorwellError | None = None

    @property
    def retry_step(self) -> tuple[str, int] | None:
        return (self._digest, len(self._results)) if self._digest else None

    def run(self) -> Outcome:
        engine, store, error = self._engine, self._store, None
        try:
            if self._digest and self._may_change():
                with store.key_lock() as lock:  # a retry may overtake the attempt that it replaces
                    lock.acquire(self._digest, store.lock_timeout, "this idempotency key")
                    for step, text in store.receipts.of(self._digest).items():
                        self._done[step] = receipts.decode(text)
                    if self._done:
                        engine.settle(None)
                    self._run_steps(engine.within(self))
            else:
                self._run_steps(engine.within(self) if self._digest or self._lease else engine)
        except TensorwellError as failure:
            error = failure
        self._keep_the_rest()
        try:
            return Outcome(self._results, error)
        finally:
            self._undecodable = error = None  # a cycle through the traceback would keep tensors

    def record(self, result: Handle | int, *, is_applied: bool) -> None:
        step = len(self._results)
        if not self.is_joined:
            self._apply_news()
        if is_applied and self._digest:
            self._store.receipts.add(self._digest, step, self._lease_id, receipts.encode(result))
        if isinstance(result, Handle) and self._is_kept(step):
            self._hold(step, result.storage.id)

    # Steps.

    def _operation(self, step: int) -> Operation[Any] | None:
        if step == len(self.operations) and not self._undecodable:
            try:
                self.operations.append(next(self._steps))
            except StopIteration:
                return None
            except TensorwellError as error:  # the steps before it run first
                self._undecodable = error
        return self.operations[step] if step < len(self.operations) else None

    def _may_change(self) -> bool:
        first = self._operation(0)
        return first is not None and not (first.only_looks and self._operation(1) is None)

    def _run_steps(self, engine: Caller) -> None:
        results, read_bytes = self._results, 0
        alone_until, next_turn = max(self._done, default=-1) + 1, _STEPS_PER_TURN
        while operation := self._operation(step := len(results)):
            if step >= next_turn and fibers.is_awaited():
                next_turn = step + _STEPS_PER_TURN
                fibers.sleep(0)
            if step >= alone_until and (end := self._joinable_until(step)) > step + 1:
                alone_until = self._run_together(engine if engine.journal else None, end)
                continue
            operation.replace_operands(self._earlier_result)
            result = self._run_alone(engine, step, operation)
            if isinstance(result, np.ndarray):
                queries.check_batch_read(read_bytes := read_bytes + result.nbytes)
            results.append(result)
        if self._undecodable:
            raise self._undecodable

    def _joinable_until(self, step: int) -> int:
        for end in range(step, step + _STEPS_PER_COMMIT):
            operation = self._operation(end)
            if operation is None or not operation.shares_commit or operation.target is not None:
                return end
        return step + _STEPS_PER_COMMIT

    def _run_together(self, engine: Caller | None, end: int) -> int:
        """In one transaction. Returns up to which step the next ones must then run alone."""
        results, writer, start = self._results, self._store.writer, len(self._results)
        joined = engine or self._engine.within(self)

        def steps() -> int:
            del results[start:]
            self._apply_news()
            for given in self.operations[start:end]:
                operation = type(given)(**vars(given))  # after a rollback, earlier results differ
                operation.replace_operands(self._earlier_result)
                try:
                    results.append(joined.run(operation))
                except WouldBlock:
                    return len(results) + 1
                if len(writer.files) >= PROBES:
                    break
            return 0

        try:
            self.is_joined = True
            return writer.run(steps)
        except BaseException as error:
            del results[start:]
            if isinstance(error, TensorwellError):
                return end
            raise
        finally:
            self.is_joined = False

    def _run_alone(self, engine: Caller, step: int, operation: Operation[Any]) -> Any:
        if self._done and step <= max(self._done):
            return self._run_again(engine, step, operation)
        if self._has_news() and not _can_carry_news(operation):
            self._store.writer.run(self._apply_news)
        try:
            try:
                return engine.run(operation)
            except OutOfMemory:
                if not self._has_news():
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

    def _has_news(self) -> bool:
        lease = self._lease
        return bool(self._is_news_due and lease and (lease.hold or lease.release or lease.answered))

    def _apply_news(self) -> None:
        lease, store, engine = self._lease, self._store, self._engine
        if lease and self._is_news_due:
            hold = {ticket: held for ticket, held in lease.hold.items() if engine.may_reach(held)}
            store.leases.apply(self._lease_id, lease.seconds, hold, lease.release)
            for key in lease.answered:
                store.receipts.drop(receipts.digest(engine.rights.prefix, key))
            store.writer.on_commit.append((setattr, self, "_is_news_due", False))

    def _is_kept(self, step: int) -> bool:
        operation, keep = self.operations[step], self._lease and self._lease.keep
        is_wanted = keep is True or (keep and step in keep)
        return bool(is_wanted and self._key and operation.keeps_result and operation.target is None)

    def _hold(self, step: int, storage_id: int) -> None:
        self._store.leases.hold(self._lease_id, f"{self._key}/{step}", storage_id)
        self._store.writer.on_commit.append((self._held.__setitem__, step, storage_id))

    def _keep_the_rest(self) -> None:
        """What no step's own transaction has taken care of."""
        if self._lease is None:
            return
        missing = {}
        for step, result in enumerate(self._results):
            handle = result.whole if isinstance(result, GroupHandle) else result
            is_loose = isinstance(handle, Handle) and self._held.get(step) != handle.storage.id
            if is_loose and self._is_kept(step):
                missing[step] = handle.storage.id

        def change() -> None:
            self._apply_news()
            for step, storage_id in missing.items():
                self._hold(step, storage_id)

        if missing or self._has_news() or not self.operations:
            self._store.writer.run(change)


def _can_carry_news(operation: Operation[Any]) -> bool:
    """Whether it ends in a commit, does not tell what is held, and can run twice if refused."""
    commits = operation.shares_commit or operation.keeps_result or operation.target is not None
    operands = (getattr(operation, name) for name in operation.operands)
    return commits and not any(isinstance(operand, Stream | dict) for operand in operands)
