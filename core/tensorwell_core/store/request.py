"""Running a request's operations in order, each at most once, in as few commits as can be.

A step that left a receipt is not applied again. One that changed nothing left none, and runs
again: unless it would now see what later steps did, and so give another answer than the lost one.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from tensorwell_core import fibers
from tensorwell_core.backend import Outcome
from tensorwell_core.errors import (
    InvalidArgument,
    NotFound,
    OutOfMemory,
    TensorwellError,
    Timeout,
    Unavailable,
    WouldBlock,
)
from tensorwell_core.handle import Handle
from tensorwell_core.operations import Operation, entries, queries, views
from tensorwell_core.operations.fields import Earlier
from tensorwell_core.store.caller import Caller
from tensorwell_core.store.index import receipts
from tensorwell_core.store.journal import BEGUN, Journal
from tensorwell_core.store.leases import Lease
from tensorwell_core.store.lifetime import PROBES
from tensorwell_core.stream import Stream

_STEPS_PER_COMMIT = PROBES  # steps that each replace a tensor could not go on for longer
_STEPS_PER_TURN = 256
_ARRIVING = frozenset((Stream, dict))
_READ_NO_ELEMENTS = (views.ViewOperation, queries.Attach)


class Request:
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
        if lease and lease.hold:
            in_reach = {ticket: it for ticket, it in lease.hold.items() if engine.may_reach(it)}
            lease = lease._replace(hold=in_reach)
        self._engine, self._key, self._lease, self._decode = engine, key, lease, decode
        self._journal = journal = Journal(engine.store, engine.rights, key, lease)
        self._results, self.operations = journal.results, journal.operations
        """Those that have been decoded."""
        self._to_come = list(steps)[::-1]
        self._is_batch = len(self._to_come) > 1

    def run(self) -> Outcome:
        error = None
        try:
            may_change = self._take_next() and (self._is_batch or not self.operations[0].only_looks)
            if self._key and may_change:
                self._run_at_most_once(self._key)
            else:
                self._run_steps(self._engine, {})
        except TensorwellError as failure:
            error = failure
        if self._lease:
            self._journal.close()
        try:
            return Outcome(self._results, error)
        finally:
            self._undecodable = error = None  # a cycle through the traceback would keep tensors

    def _take_next(self) -> bool:
        """Add a step to `operations`, if there is one."""
        if not self._to_come:
            return False
        try:
            step = self._to_come.pop()
            self.operations.append(self._decode(step) if self._decode else step)
        except TensorwellError as error:  # the steps before it run first
            self._undecodable, self._to_come = error, []
            return False
        return True

    def _run_at_most_once(self, key: str) -> None:
        engine, store = self._engine.within(self._journal), self._engine.store
        self._journal.digest = digest = receipts.digest(engine.rights.prefix, key)
        store.attempts.begin(digest)  # a retry may overtake the attempt that it replaces
        try:
            if done := store.receipts.of(digest):
                engine.settle(None)
            self._run_steps(engine, done)
        finally:
            store.attempts.end(digest)

    def _run_steps(self, engine: Caller, done: dict[int, Handle | int]) -> None:
        """`done` has the receipts of an earlier attempt."""
        results, operations, read_bytes = self._results, self.operations, 0
        alone_until = first_new = max(done) + 1 if done else 0
        next_turn = _STEPS_PER_TURN
        while (step := len(results)) < len(operations) or self._take_next():
            if step >= next_turn and fibers.is_awaited():
                next_turn = step + _STEPS_PER_TURN
                fibers.sleep(0)
            operation = operations[step]
            if step >= alone_until and _can_join(operation):
                end = self._joinable_until(step) if self._is_batch else 1
                # Releases go first, so that what a step replaces can be freed on the spot.
                if end > step + 1 or self._journal.has_news:
                    alone_until = self._run_together(engine, step, end)
                    continue
            if step:
                operation.replace_operands(self._earlier_result)
            if step < first_new:
                result = _run_again(engine, operation, step, done)
            else:
                result = self._run_alone(engine, operation)
            if operation.gives_arrays and (self._is_batch or isinstance(result, np.ndarray)):
                queries.check_batch_read(read_bytes := read_bytes + result.nbytes)
            results.append(None if operation.is_discarded else result)
        if self._undecodable:
            raise self._undecodable

    def _joinable_until(self, start: int) -> int:
        operations = self.operations
        for step in range(start + 1, start + _STEPS_PER_COMMIT):
            if not ((step < len(operations) or self._take_next()) and _can_join(operations[step])):
                return step
        return start + _STEPS_PER_COMMIT

    def _run_together(self, engine: Caller, start: int, end: int) -> int:
        """In one transaction. Returns up to which step the next ones must then run alone."""
        journal = self._journal
        try:
            joined = engine if engine.journal else engine.within(journal)
            return engine.store.writer.run(self._run_joined, joined, start, end)
        except BaseException as error:
            del self._results[start:]
            is_locked_out = isinstance(error, Timeout) and not journal.is_joined
            if isinstance(error, TensorwellError) and not is_locked_out:
                return end
            raise
        finally:
            journal.is_joined = False

    def _run_joined(self, engine: Caller, start: int, end: int) -> int:
        results, writer = self._results, engine.store.writer
        del results[start:]
        self._journal.is_joined = True
        self._journal.update_lease()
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

    def _run_alone(self, engine: Caller, operation: Operation[Any]) -> Any:
        try:
            if self._journal.has_news:
                if _can_carry_news(operation):
                    try:
                        return engine.run(operation)
                    except OutOfMemory:
                        pass  # the lease's releases may make the room
                engine.store.writer.run(self._journal.update_lease)
            return engine.run(operation)
        except (NotFound, InvalidArgument, OutOfMemory):
            # A retry may fail over its source before it gets to see that it has run already.
            if not (receipt := self._journal.digest and engine.receipt_elsewhere(operation)):
                raise
            return fibers.off_loop(lambda: operation.replay(engine, receipt))

    def _earlier_result(self, operand: Any) -> Any:
        if not isinstance(operand, Earlier):
            return operand
        result = self._results[operand.step] if 0 <= operand.step < len(self._results) else None
        if not isinstance(result, Handle):
            return operand  # which the engine refuses
        if result.storage.keeper is None and self.operations[operand.step].shares_commit:
            result.storage.keeper = self._engine.attach(result).storage.keeper
        return result


def _run_again(
    engine: Caller, operation: Operation[Any], step: int, done: dict[int, Handle | int]
) -> Any:
    receipt, target = done.get(step), operation.target
    if receipt == BEGUN:
        raise Unavailable(
            "an earlier attempt at this write was cut off, and may have overwritten its own "
            "source, so it cannot be repeated"
        )
    if isinstance(receipt, int):
        return receipt
    if receipt and not (isinstance(target, Handle) and target.storage.id != receipt.storage.id):
        return fibers.off_loop(lambda: operation.replay(engine, receipt))
    later = (result for at, result in done.items() if at > step and isinstance(result, Handle))
    with suppress(NotFound):  # it changed nothing, or only a temporary that was made anew
        if not fibers.off_loop(lambda: _would_see(engine, operation, later)):
            return engine.run(operation)
    raise Unavailable(
        f"this batch ran up to step {max(done)}, but its answer was lost, and step "
        f"{step} cannot be repeated: later steps changed what it read"
    )


def _would_see(engine: Caller, operation: Operation[Any], later: Iterable[Handle]) -> bool:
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


def _can_join(operation: Operation[Any]) -> bool:
    return operation.shares_commit and operation.target is None and _has_its_data(operation)


def _can_carry_news(operation: Operation[Any]) -> bool:
    """Whether it ends in a commit, does not tell what is held, and can run twice if refused."""
    commits = operation.shares_commit or operation.keeps_result or operation.target is not None
    return commits and _has_its_data(operation)


def _has_its_data(operation: Operation[Any]) -> bool:
    return _ARRIVING.isdisjoint(map(type, vars(operation).values()))
