"""Operations that answer a question and change nothing."""

from typing import Any, ClassVar

from tensorwell_core import arrays
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle, Usage
from tensorwell_core.kernels import summary
from tensorwell_core.kernels.summary import Stats
from tensorwell_core.limits import MAX_BATCH_READ_BYTES
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Operation, TensorOperation
from tensorwell_core.operations.context import Context
from tensorwell_core.rules import scalars

TRANSIT_SECONDS = 300.0


class Attach(TensorOperation, op="attach"):
    """Take up a handle that another process made."""

    has_route: ClassVar[bool] = False

    tensor: f.Ref
    ticket: f.Key | None = None
    """Of the `lend` that has kept its storage until now."""

    def run(self, engine: Context) -> Handle:
        handle = engine.resolve(self.tensor)
        if self.ticket is not None:
            engine.end_loan(self.ticket)
        return handle


class Lend(Operation[None], op="lend"):
    """Keep a storage until `attach` gives the ticket, or for five minutes."""

    has_route: ClassVar[bool] = False

    tensor: f.Ref
    ticket: f.Key

    def run(self, engine: Context) -> None:
        engine.lend(engine.resolve(self.tensor), self.ticket, TRANSIT_SECONDS)


class _OnHandle(TensorOperation):
    only_looks: ClassVar[bool] = True
    keeps_result: ClassVar[bool] = False

    tensor: f.Ref

    @property
    def target(self) -> f.Ref:
        return self.tensor


class Refresh(_OnHandle, op="refresh"):
    """Catch up with what other processes did to the tensor."""

    has_route: ClassVar[bool] = False

    def run(self, engine: Context) -> Handle:
        return engine.refresh(engine.resolve(self.tensor))


class Flush(_OnHandle, op="flush"):
    """Make in-place writes to a disk tensor durable. Other devices have nothing to flush."""

    keeps_layout: ClassVar[bool] = True

    def run(self, engine: Context) -> Handle:
        handle = engine.resolve(self.tensor)
        engine.flush(handle)
        return handle


class Read(Operation[Array], op="read"):
    """A copy of the elements, as a step of a batch."""

    has_route: ClassVar[bool] = False
    only_looks: ClassVar[bool] = True
    gives_arrays: ClassVar[bool] = True

    tensor: f.Ref
    index: f.Index | None = None

    def run(self, engine: Context) -> Array:
        if small := engine.read_small(self.tensor, self.index):
            return small[1]
        with engine.snapshot(self.tensor, self.index) as snapshot:
            check_batch_read(snapshot.layout.nbytes)
            return snapshot.copy_to(arrays.private(snapshot.layout))


def check_batch_read(nbytes: int) -> None:
    if nbytes > MAX_BATCH_READ_BYTES:
        raise InvalidArgument(
            f"a batch reads at most {MAX_BATCH_READ_BYTES} bytes, not {nbytes}; read large "
            "tensors one by one"
        )


class Digest(Operation[str], op="digest"):
    """A hash of the dtype, the shape and the elements in row-major order."""

    tensor: f.Ref

    def run(self, engine: Context) -> str:
        with engine.snapshot(self.tensor) as snapshot:
            return summary.digest(snapshot.array, snapshot.layout.dtype)

    def decode(self, document: Any) -> str:
        return str(document["digest"])


class Summarize(Operation[Stats], op="stats"):
    """Minimum, maximum, mean, and how many elements still hold the fill of `empty`."""

    tensor: f.Ref

    def run(self, engine: Context) -> Stats:
        with engine.snapshot(self.tensor) as snapshot:
            return summary.stats(snapshot.array, snapshot.layout.dtype)

    def decode(self, document: Any) -> Stats:
        numbers: dict[str, Any] = {
            name: None if value is None else scalars.parse(value)
            for name, value in document.items()
        }
        return Stats(**numbers)


class Measure(Operation[Usage], op="usage"):
    """How much memory the store uses, or the names that start with a prefix."""

    has_route: ClassVar[bool] = False

    prefix: f.Prefix = ""

    def run(self, engine: Context) -> Usage:
        return engine.usage(self.prefix)

    def decode(self, document: Any) -> Usage:
        return Usage(**document)
