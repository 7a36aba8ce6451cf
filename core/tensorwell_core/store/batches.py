"""Running many operations in order, each at most once."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorwell_core.backend import Outcome
from tensorwell_core.errors import InvalidArgument, TensorwellError
from tensorwell_core.handle import Handle
from tensorwell_core.memory import locks
from tensorwell_core.operations import Operation
from tensorwell_core.operations.fields import Earlier
from tensorwell_core.operations.queries import check_batch_read
from tensorwell_core.store import receipts
from tensorwell_core.store.retrying import Attempt

if TYPE_CHECKING:
    from tensorwell_core.store.engine import Engine


def run(engine: "Engine", operations: Iterable[Operation[Any]], request: str | None) -> Outcome:
    """Steps that an earlier attempt with the same `request` key applied are not applied again."""
    if request is None:
        return _run_steps(engine, operations, None, {})
    site = engine.site
    with site.key_lock() as lock:  # a retry may overtake the attempt that it replaces
        key, seconds = f"request {request}", site.catalog.lock_timeout
        locks.poll(lambda: lock.try_acquire(key), seconds, "this idempotency key")
        done = site.receipts.find(request)
        if done:
            site.settle()
        try:
            return _run_steps(engine, operations, request, done)
        finally:
            receipts.current_step.set(None)


def _run_steps(
    engine: "Engine",
    operations: Iterable[Operation[Any]],
    request: str | None,
    done: dict[int, Handle],
) -> Outcome:
    results: list[Any] = []

    def earlier_result(operand: Any) -> Any:
        if not isinstance(operand, Earlier):
            return operand
        result = results[operand.step] if 0 <= operand.step < len(results) else None
        if not isinstance(result, Handle):
            raise InvalidArgument(f"step {operand.step} is not an earlier step that gives a tensor")
        return result

    attempt, read_bytes = Attempt(engine, done), 0
    try:
        for step, operation in enumerate(operations):
            operation.replace_operands(earlier_result)
            if request is not None:
                receipts.current_step.set((request, step))
            result = attempt.run(step, operation)
            if isinstance(result, np.ndarray):
                check_batch_read(read_bytes := read_bytes + result.nbytes)
            results.append(result)
    except TensorwellError as error:
        return Outcome(results, error)
    return Outcome(results)
