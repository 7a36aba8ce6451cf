"""The steps of a request that may have run before.

A step that left a receipt is not applied again. One that changed nothing left none, and runs
again: unless it would now see what later steps did, and so give another answer than the lost one.
"""

from typing import TYPE_CHECKING, Any

from tensorwell_core.errors import NotFound, Unavailable
from tensorwell_core.handle import Handle
from tensorwell_core.operations import Operation, entries, queries, views

if TYPE_CHECKING:
    from tensorwell_core.store.engine import Engine

_READ_NO_ELEMENTS = (views.ViewOperation, queries.Attach)


class Attempt:
    def __init__(self, engine: "Engine", done: dict[int, Handle]) -> None:
        """`done` has the receipts of earlier attempts, by step."""
        self._engine = engine
        self._done = done
        self._last_done = max(done, default=-1)
        self._last_change = {done[step].storage.id: step for step in sorted(done)}
        self._last_binding = {
            done[step].name: step for step in sorted(done) if done[step].version == done[step].bound
        }

    def run(self, step: int, operation: Operation[Any]) -> Any:
        if step > self._last_done:
            return self._engine.run(operation)
        receipt, target = self._done.get(step), operation.target
        if receipt and not (isinstance(target, Handle) and target.storage.id != receipt.storage.id):
            return operation.replay(self._engine, receipt)
        try:  # it changed nothing, or only a temporary that was made anew
            if not self._would_see_later_steps(step, operation):
                return self._engine.run(operation)
        except NotFound:
            pass
        raise Unavailable(
            f"this batch ran up to step {self._last_done}, but its answer was lost, and step "
            f"{step} cannot be repeated: later steps changed what it read"
        )

    def _would_see_later_steps(self, step: int, operation: Operation[Any]) -> bool:
        if isinstance(operation, entries.Get | entries.Find):
            return self._last_binding.get(operation.name, step) > step
        if isinstance(operation, _READ_NO_ELEMENTS):
            return False
        read = [
            getattr(operation, name)
            for name, operand in operation.operands.items()
            if operand in ("ref", "data") and getattr(operation, name) is not operation.target
        ]
        stored = [self._engine.resolve(ref) for ref in read if isinstance(ref, Handle | str)]
        return any(self._last_change.get(handle.storage.id, step) > step for handle in stored)
