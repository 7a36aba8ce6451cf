"""Building a module without its weights.

Note [Hollow tensors]
    A later worker must run `build` for the module's structure, and for nothing else. Libraries
    refuse the meta device or behave differently on it, so its tensors are ordinary CPU tensors
    whose pages are never touched, and so cost nothing. A storage is *hollow* if it is large, or
    comes from `torch.load`, from random numbers or from another hollow one. Operators that would
    write to it are skipped.

    Where `build` looks at such values after all, as with `.item()`, it must see the true ones.
    So the first worker, which computes everything, tracks the same storages and takes a *note*
    of each look. The notes are stored with the weights, and later workers read them in order.

    A storage that another library shares is *exposed*. Its reads go unseen, so it is never hollow:
    each write to it is made, or noted.
"""

import gc
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, filterfalse, takewhile
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorwell import _loading, _saving
from tensorwell._exports import Exports
from tensorwell._prediction import (
    Arguments,
    by_name,
    bytes_of,
    call,
    is_dense,
    is_large,
    predict,
    tensors_in,
)
from tensorwell._saving import Refused
from tensorwell_core.errors import InvalidArgument

NOTE = "#"
"""How the keys of notes begin."""

_NO_LOADING_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"

_aten = torch.ops.aten
_LOOKS = (_aten._local_scalar_dense.default, _aten.any.default, _aten.all.default)

_abandoned: WeakSet[torch.UntypedStorage] = WeakSet()
_turns: dict[int, threading.Lock] = {}  # by process: a forked child must not wait for its parent


class MissingNote(Exception):
    """This build looks at something that the first worker's did not."""


class Hollowing(TorchDispatchMode):  # type: ignore[misc]
    """One run of `build`: the first worker's, or with its `notes` a later one's."""

    def __init__(self, notes: Mapping[str, torch.Tensor] | None = None) -> None:
        super().__init__()
        self.is_first = notes is None
        self.notes: dict[str, torch.Tensor] = {}
        """Those that were taken, or read, so far."""
        self.saves_are_looks = False
        self._given = notes or {}
        self._looks = 0
        self._hollow: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()
        """With whether a later worker skips an operator on it."""
        self._exposed: WeakSet[torch.UntypedStorage] = WeakSet()

    def run(self, build: Callable[[], Any]) -> Any:
        with _alone_on_this_thread(), _saving.watching(self), Exports(self), self:
            return build()

    def is_hollow(self, tensor: torch.Tensor) -> bool:
        return is_dense(tensor) and tensor.untyped_storage() in self._hollow

    def fill(self, storage: torch.UntypedStorage) -> None:
        """Give a hollow storage the first worker's bytes, in private memory."""
        if storage not in self._hollow:
            return
        with _disable_current_modes():
            memory = bytes_of(storage)
            (values,) = self._note(f"{storage.nbytes()} bytes", lambda: [memory])
            memory.copy_(values)
        del self._hollow[storage]

    def expose(self, storage: torch.UntypedStorage) -> None:
        self.fill(storage)
        self._exposed.add(storage)

    def fill_the_rest(self) -> None:
        """A closure, a cache or a helper object may hold tensors that the module does not show."""
        if self._hollow:
            gc.collect()  # slow beside torch, but workers must agree on what is left
        for storage in list(self._hollow):
            self.fill(storage)

    def abandon(self) -> None:
        """After a later worker's failure, what a cache still holds must not pass for weights."""
        for storage, was_skipped in list(self._hollow.items()):
            if was_skipped or storage in _loading.blanks:
                _abandoned.add(storage)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, only to tell it to keep out

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # then `to` and `reshape` arrive posing as views
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if operator is _aten.set_.source_Storage_storage_offset:  # how torch.load makes tensors
            self._mark([operator(*args, **kwargs)], skipped=False)
            return args[0]
        if operator is _aten.lift_fresh.default and not args[0].untyped_storage().resizable():
            self.expose(args[0].untyped_storage())  # torch.from_numpy
        arguments = by_name(operator, args, kwargs)
        check_not_abandoned(inputs := tensors_in(arguments))
        for tensor in inputs:
            if tensor.is_quantized:  # whatever is done with one counts as a look
                self.fill(tensor.untyped_storage())
        if _touches_no_values(operator) or not _is_for_cpu(arguments):
            return operator(*args, **kwargs)
        differs = torch.Tag.nondeterministic_seeded in operator.tags or any(
            map(self.is_hollow, inputs)
        )
        if operator._schema.is_mutable:
            return self._write(operator, arguments, differs)
        return self._compute(operator, arguments, differs)

    def _write(self, operator: Any, arguments: Arguments, differs: bool) -> Any:
        schema = operator._schema
        names = [argument.name for argument in schema.arguments if argument.is_write]
        targets = tensors_in([arguments.get(name) for name in names])
        exposed = list(filter(self._is_exposed, targets))
        if not differs and (exposed or not any(map(is_large, targets))):
            return call(operator, arguments)
        expected = None
        if (
            schema.returns
            and names != ["self"]
            and (expected := predict(operator, arguments)) is None
        ):
            raise InvalidArgument(f"build calls {operator} on weights; use its form without out=")
        if self.is_first:
            result = call(operator, arguments)
        elif expected is None:
            result = arguments["self"] if schema.returns else None
        else:
            result = _outputs(operator, expected, targets)
        self._mark(targets + tensors_in(result))
        if exposed:
            notes = self._note(f"what {operator} wrote", lambda: exposed)
            for target, values in zip(exposed, notes, strict=True):
                target.copy_(values)
        return result

    def _compute(self, operator: Any, arguments: Arguments, differs: bool) -> Any:
        if not (differs or "size" in arguments or any(map(is_large, tensors_in(arguments)))):
            return call(operator, arguments)
        expected = None if operator in _LOOKS else predict(operator, arguments)
        if expected is None:
            return self._look(operator, arguments) if differs else call(operator, arguments)
        if not (differs or any(map(is_large, tensors_in(expected)))):
            return call(operator, arguments)
        if self.is_first:
            result = call(operator, arguments)
            if not all(map(is_dense, tensors_in(result))):  # quantizing looks dense on meta
                raise _not_dense(operator)
        else:
            result = tree_map_only(torch.Tensor, _untouched, expected)
        self._mark(tensors_in(result))
        return result

    def _look(self, operator: Any, arguments: Arguments) -> Any:
        def compute() -> list[torch.Tensor]:
            return [_as_note(operator, leaf) for leaf in tree_leaves(call(operator, arguments))]

        kinds = [str(returned.type) for returned in operator._schema.returns]
        if not kinds:  # an assertion
            return call(operator, arguments) if self.is_first else None
        shapes = [tuple(tensor.shape) for tensor in tensors_in(arguments)[:3]]
        values = self._note(f"{operator} of {shapes}", compute)
        if kinds == ["List[Tensor]"]:
            return values
        results = [
            value if "Tensor" in kind else value.item()
            for kind, value in zip(kinds, values, strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def _note(self, what: str, compute: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
        label = f"{NOTE}{self._looks} {what}"
        self._looks += 1
        if self.is_first:
            values = compute()
            self.notes |= {f"{label} {n}": value.clone() for n, value in enumerate(values)}
            return values
        keys = list(takewhile(self._given.__contains__, (f"{label} {n}" for n in count())))
        if not keys:
            raise MissingNote(what)
        self.notes |= {key: self._given[key] for key in keys}
        return [self._given[key].clone() for key in keys]

    def _is_exposed(self, tensor: torch.Tensor) -> bool:
        return is_dense(tensor) and tensor.untyped_storage() in self._exposed

    def _mark(self, tensors: list[torch.Tensor], *, skipped: bool = True) -> None:
        for tensor in filterfalse(self._is_exposed, tensors):
            has_bytes = (is_dense(tensor) or tensor.is_quantized) and tensor.is_cpu
            if has_bytes and (storage := tensor.untyped_storage()).nbytes():
                self._hollow[storage] = skipped or self._hollow.get(storage, False)


def check_not_abandoned(tensors: list[torch.Tensor]) -> None:
    if _abandoned and any(t.untyped_storage() in _abandoned for t in filter(is_dense, tensors)):
        raise Refused(
            "build uses tensors that a failed share_module left without values: clear the cache "
            "that keeps them, or restart the process"
        )


def _untouched(like: torch.Tensor) -> torch.Tensor:
    """Unlike `torch.empty`, which fills its memory when algorithms are deterministic."""
    storage = torch.UntypedStorage(like.untyped_storage().nbytes())
    _loading.blank(storage)
    return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())


def _outputs(operator: Any, expected: Any, targets: list[torch.Tensor]) -> Any:
    """For `out=`, which may resize, and for operators that both write and return new tensors."""
    outputs = tensors_in(expected)
    if not all(returned.alias_info for returned in operator._schema.returns):
        return tree_map_only(torch.Tensor, _untouched, expected)
    for target, output in zip(targets, outputs, strict=False):
        if target.shape != output.shape:
            target.resize_(output.shape)
    return targets[0] if len(outputs) == 1 else tuple(targets)


def _as_note(operator: Any, value: object) -> torch.Tensor:
    if is_dense(value):
        return value
    if isinstance(value, int | float | complex):
        widest = {float: torch.float64, complex: torch.complex128}.get(type(value))
        return torch.tensor(value, dtype=widest)
    raise _not_dense(operator)


def _not_dense(source: object) -> Refused:
    return Refused(
        f"build gets quantized or sparse weights from {source}, and only dense ones can be shared"
    )


def _touches_no_values(operator: Any) -> bool:
    return bool(operator.is_view or torch.Tag.inplace_view in operator.tags)


def _is_for_cpu(arguments: Arguments) -> bool:
    if arguments.get("device") is not None:
        return bool(arguments["device"].type == "cpu")
    return all(tensor.is_cpu for tensor in tensors_in(arguments))


@contextmanager
def _alone_on_this_thread() -> Iterator[None]:
    """Transformers converts weights on a pool of threads, and a mode governs only its own.

    Two builds at once would put back neither this variable nor torch's own flags.
    """
    with _turns.setdefault(os.getpid(), threading.Lock()):
        before = os.environ.get(_NO_LOADING_THREADS)
        os.environ[_NO_LOADING_THREADS] = "1"
        try:
            yield
        finally:
            if before is None:
                os.environ.pop(_NO_LOADING_THREADS, None)
            else:
                os.environ[_NO_LOADING_THREADS] = before
