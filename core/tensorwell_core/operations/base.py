"""What every operation shares."""

import dataclasses
import time
from collections.abc import Callable
from contextlib import suppress
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Generic,
    Self,
    TypeVar,
    dataclass_transform,
    get_args,
    get_origin,
)

from tensorwell_core import documents, fibers
from tensorwell_core.errors import InvalidArgument, Timeout, quote
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_BATCH_OPERATIONS
from tensorwell_core.names import Binding
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.context import Context
from tensorwell_core.rules import scalars

if TYPE_CHECKING:
    from concurrent.futures import Future


T = TypeVar("T")

_SECONDS = f.Kind(f.seconds, {"type": "number", "minimum": 0, "examples": [0]}, scalars.to_json)

OPERATIONS: dict[str, type["Operation[Any]"]] = {}


def _kind(annotation: Any) -> f.Kind:
    annotated = annotation if get_origin(annotation) is Annotated else get_args(annotation)[0]
    kind: f.Kind = annotated.__metadata__[0]
    return kind


@dataclass_transform(kw_only_default=True, eq_default=False)
class Operation(Generic[T]):
    """Subclasses are dataclasses. One that states `op=` is reachable under that name."""

    op: ClassVar[str]
    kinds: ClassVar[dict[str, f.Kind]]
    required: ClassVar[list[str]]
    operands: ClassVar[dict[str, f.Operand]]
    example: ClassVar[dict[str, Any]] = {}
    """Arguments for the API reference, where those of its kinds would not do."""
    has_route: ClassVar[bool] = True
    """Whether REST derives a `:verb` route for it. The others have routes of their own."""
    keeps_result: ClassVar[bool] = False
    """Whether its result is a new handle, which must keep its storage alive."""
    keeps_layout: ClassVar[bool] = False
    """Whether its target's layout comes back just as it was sent, and so may be stale."""
    only_looks: ClassVar[bool] = False
    """Whether it never changes anything, so that a retry has nothing to find."""
    shares_commit: ClassVar[bool] = False
    """Whether all that it changes is in one transaction, which other steps of a batch may join."""
    gives_arrays: ClassVar[bool] = False
    """Whether its encoded result has arrays, which `decode` then gets as private ones."""

    is_discarded = False
    """Set on a step of a batch whose result nobody will take, and that so needs no holding."""

    def __init__(self, **arguments: Any) -> None:
        """Defaults stay on the class. A generated method for each would double the import time."""
        self.__dict__ = arguments

    def __init_subclass__(cls, op: str | None = None) -> None:
        super().__init_subclass__()
        cls.__doc__ = cls.__doc__ or cls.__name__  # or dataclass takes its time to write one
        dataclasses.dataclass(init=False, eq=False, repr=False, match_args=False)(cls)
        if op:
            cls.op, OPERATIONS[op] = op, cls
            fields = dataclasses.fields(cls)  # type: ignore[arg-type]
            cls.kinds = {field.name: _kind(field.type) for field in fields}
            cls.required = [field.name for field in fields if field.default is dataclasses.MISSING]
            cls.operands = {name: kind.operand for name, kind in cls.kinds.items() if kind.operand}

    @classmethod
    def of(cls, /, **arguments: Any) -> Self:
        return cls.parse(arguments)

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> Self:
        """Build one from a caller's arguments, which it may change. None stands for none given."""
        kinds, parsed = cls.kinds, {}
        for name, value in arguments.items():
            if name not in kinds:
                raise InvalidArgument(f"{cls.op} takes no {quote(name)}, only {', '.join(kinds)}")
            if value is not None:
                try:
                    parsed[name] = kinds[name].parse(value)
                except InvalidArgument as error:
                    raise type(error)(f"{name}: {error}") from None
        for name in cls.required:
            if name not in parsed:
                missing = [name for name in cls.required if name not in parsed]
                raise InvalidArgument(f"{cls.op} needs {' and '.join(missing)}")
        return cls(**parsed)

    @property
    def target(self) -> f.Ref | None:
        """The tensor that this changes in place, and returns."""
        return None

    def locally(self) -> Handle | None:
        """The result, if it follows from the arguments alone."""
        return None

    def run(self, engine: Context) -> T:
        raise NotImplementedError

    def replay(self, engine: Context, receipt: Handle) -> T:
        """The result of a retry, from what the first attempt recorded."""
        return self.run(engine)

    def encode(self, result: T) -> Any:
        """The result as JSON, perhaps with arrays in it, unless `wire.Encoder` knows its type."""
        return result

    def decode(self, document: Any) -> T:
        """The result, from its JSON."""
        return document  # type: ignore[no-any-return]

    def replace_operands(self, replace: Callable[[Any], Any]) -> None:
        given = self.__dict__
        for name in self.operands:
            if name in given:
                given[name] = map_operand(replace, given[name])


class TensorOperation(Operation[Handle]):
    keeps_result: ClassVar[bool] = True

    def replay(self, engine: Context, receipt: Handle) -> Handle:
        if receipt.name and (now := engine.find(receipt.name)) and now.bound == receipt.bound:
            receipt.attrs = now.attrs
        if self.target is None:
            return engine.attach_if_present(receipt)
        if not isinstance(self.target, Handle):
            return receipt
        if self.target.storage.id != receipt.storage.id:  # a temporary that was made anew
            return self.run(engine)
        self.target.catch_up(receipt)
        return self.target

    def decode(self, document: Any) -> Handle:
        return documents.to_handle(document)


class Nameable(TensorOperation):
    """Gives a new handle, which is a temporary unless it has a name."""

    shares_commit: ClassVar[bool] = True

    name: f.Name | None = None
    ttl: f.Ttl | None = None
    attrs: f.Attrs | None = None

    def binding(self) -> Binding | None:
        if self.name is not None:
            return Binding(self.name, self.ttl, attrs=self.attrs)
        if self.ttl is not None:
            raise InvalidArgument("ttl needs a name: a temporary lives as long as its handle")
        if self.attrs is not None:
            raise InvalidArgument("attrs belong to a name, and a temporary has none")
        return None


class Waiting(Operation[T]):
    """Waits for other processes. `run` blocks, and at the timeout raises having changed nothing."""

    timeout: Annotated[float, _SECONDS] | None = None

    def ready(self, engine: Context) -> "Future[Any]":
        """After a try in vain: done once another may succeed. It is never cancelled."""
        raise NotImplementedError

    def timed_out(self) -> Timeout:
        return Timeout(f"{self.op} waited in vain for {self.timeout:g} s")

    def run_parking(self, engine: Context, attempt: Callable[[], T]) -> T:
        """For a fiber: `attempt` runs this with no time to wait, as often as it takes."""
        timeout, started = self.timeout, time.monotonic()
        while True:
            self.timeout = 0.0
            try:
                with suppress(Timeout):
                    return attempt()
            finally:
                self.timeout = timeout
            left = None if timeout is None else started + timeout - time.monotonic()
            if left is not None and left <= 0:
                raise self.timed_out()
            fibers.wait_for(self.ready(engine), left)


def check_batch_length(length: int) -> None:
    if length > MAX_BATCH_OPERATIONS:
        raise InvalidArgument(f"a batch has at most {MAX_BATCH_OPERATIONS} operations")


def map_operand(replace: Callable[[Any], Any], value: Any) -> Any:
    """An operand is one tensor, or a group's mapping of them."""
    if isinstance(value, dict):
        return {key: replace(member) for key, member in value.items()}
    return replace(value)
