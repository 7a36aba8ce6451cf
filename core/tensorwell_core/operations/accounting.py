"""Operations on who may take memory, and on who has it."""

from typing import Any, ClassVar

import msgspec

from tensorwell_core.handle import Holder, Limit
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Operation
from tensorwell_core.operations.context import Context


class SetLimit(Operation[int], op="set_limit"):
    """Limit the memory of the names that start with a prefix, and count the names this evicts."""

    example: ClassVar[dict[str, Any]] = {"prefix": "team/", "size": "8GiB"}
    has_route: ClassVar[bool] = False

    prefix: f.Prefix
    size: f.ByteCount | None = None
    """How much they may take. Null lifts the limit."""
    evict: f.Flag = False
    """Make room by deleting the least recently used of them, rather than refusing a call."""

    def run(self, engine: Context) -> int:
        return engine.set_limit(self.prefix, self.size, self.evict)


class ListLimits(Operation[list[Limit]], op="limits"):
    """The limits and their use, in the order of their prefixes."""

    has_route: ClassVar[bool] = False
    only_looks: ClassVar[bool] = True

    def run(self, engine: Context) -> list[Limit]:
        return engine.limits()

    def decode(self, document: Any) -> list[Limit]:
        return msgspec.convert(document, list[Limit])


class ListHolders(Operation[list[Holder]], op="holders"):
    """The processes and leases that keep memory: all of it, or that of one name."""

    has_route: ClassVar[bool] = False
    only_looks: ClassVar[bool] = True

    name: f.Name | None = None
    """Only those that keep this tensor, table, or a version of this group."""

    def run(self, engine: Context) -> list[Holder]:
        return engine.holders(self.name)

    def decode(self, document: Any) -> list[Holder]:
        return msgspec.convert(document, list[Holder])
