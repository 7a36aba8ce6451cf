"""Many operations in one round trip."""

from contextvars import ContextVar
from types import TracebackType
from typing import Any, Generic, Self, TypeVar
from weakref import ref

from tensorwell import _operands
from tensorwell._operands import Reference
from tensorwell._session import Session
from tensorwell._store_methods import StoreMethods
from tensorwell._tensor import Tensor
from tensorwell._tensor_info import TensorInfo
from tensorwell._tensor_methods import TensorMethods, as_index
from tensorwell._types import Attrs, DataLike, Number
from tensorwell_core.backend import Backend
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.operations import Operation, entries, queries
from tensorwell_core.operations.base import TensorOperation, check_batch_length
from tensorwell_core.operations.fields import Earlier
from tensorwell_core.operations.views import ViewOperation

T = TypeVar("T")


class Step(Generic[T]):
    """One operation of a batch."""

    def __init__(self, batch: "Steps[Any]", position: int) -> None:
        self._batch = batch
        self._position = position

    def result(self) -> T:
        """What the operation gave, once the batch has run that far."""
        if self._position >= len(self._batch._results):
            raise InvalidArgument(
                "this step has not run: the batch is still open, or stopped earlier"
            )
        result: T = self._batch._results[self._position]
        return result


class _Describing(Step[TensorInfo]):
    """Its result keeps nothing alive, and may be a table's."""

    def result(self) -> TensorInfo:
        return TensorInfo(super().result()._handle)


class Pending(Step[T], Reference, TensorMethods["Pending[T]", "Pending[T]"]):
    """A tensor that a step will give. Later steps of the same batch can use it."""

    __iter__ = None  # its length is not known yet

    def __setitem__(self, index: Any, value: Number | DataLike) -> None:
        self.assign_(index, value)

    def _locate(self) -> tuple[Backend, Earlier]:
        if self._batch is not _building.get():
            raise InvalidArgument("outside its own batch, use a step's result()")
        self._batch._droppable.pop(self._position, None)
        return self._batch._session.backend, Earlier(self._position)

    def _view(self, operation: type[ViewOperation], /, **arguments: Any) -> "Pending[T]":
        return self._apply(operation, **arguments)

    def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> "Pending[T]":
        return self._batch._apply(operation, tensor=self, **arguments)


class Steps(StoreMethods[Pending[T]]):
    """Operations that run in order, and stop at the first failure. Earlier ones stay applied.

    Arrays are copied when they are passed, so a loop may reuse its buffer.
    """

    def __init__(self, session: Session) -> None:
        self._results: list[Any] = []
        self._session = session
        self._operations: list[Operation[Any]] = []
        self._droppable: dict[int, ref[Pending[T]]] = {}
        """The steps that no later one uses."""
        self._has_run = False

    def use(self, tensor: Any) -> Pending[T]:
        """Bring an existing tensor into the batch, so that calls on it become steps."""
        return self._apply(queries.Refresh, tensor=tensor)

    def read(self, source: str | Pending[T], index: Any = None) -> Step[Array]:
        selection = None if index is None else as_index(index)
        return Step(self, self._add(queries.Read, {"tensor": source, "index": selection}))

    def delete(self, name: str) -> Step[None]:
        return Step(self, self._add(entries.Delete, {"name": name}))

    def set_attrs(self, name: str, attrs: Attrs) -> Step[TensorInfo]:
        return _Describing(self, self._add(entries.SetAttrs, {"tensor": name, "attrs": attrs}))

    def __setitem__(self, name: str, data: DataLike) -> None:
        self.put(name, data)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> Pending[T]:
        position = self._add(operation, arguments)
        step: Pending[T] = Pending(self, position)
        self._droppable[position] = ref(step)
        return step

    def _add(self, operation: type[Operation[Any]], arguments: dict[str, Any]) -> int:
        self._check_open()
        check_batch_length(len(self._operations) + 1)
        token = _building.set(self)
        try:
            built = _operands.build(self._session.backend, operation, arguments, copy=True)
        finally:
            _building.reset(token)
        self._operations.append(built)
        return len(self._operations) - 1

    def _check_open(self) -> None:
        if self._has_run:
            raise InvalidArgument("this batch has run; start another")

    def _wrap(self, tensor: Tensor) -> T:
        raise NotImplementedError

    def _run(self) -> None:
        self._check_open()
        operations, self._operations, self._has_run = self._operations, [], True
        targets = [operation.target for operation in operations]
        for position, pending in self._droppable.items():
            if pending() is None and targets[position] is None:
                operations[position].is_discarded = True
        outcome = self._session.backend.run_batch(operations)
        results = outcome.results
        for step, result in enumerate(results):
            target = targets[step]
            handle = results[target.step] if isinstance(target, Earlier) else target
            if isinstance(handle, Handle):
                handle.take_answer(result, with_layout=not operations[step].keeps_layout)
                results[step] = handle
        self._results = [
            self._wrap(Tensor(self._session, result)) if isinstance(result, Handle) else result
            for result in results
        ]
        if outcome.error:
            outcome.error.add_note(
                f"in step {len(results)} of the batch; the steps before it were applied"
            )
        outcome.raise_error()


class Batch(Steps[Tensor]):
    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self._run()

    def _wrap(self, tensor: Tensor) -> Tensor:
        return tensor


_building: ContextVar[Steps[Any] | None] = ContextVar("building", default=None)
