"""Operations on names."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tensorwell_core import documents
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_PAGE_LENGTH
from tensorwell_core.names import Binding
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Operation, TensorOperation

if TYPE_CHECKING:
    from tensorwell_core.store.engine import Engine


class Get(TensorOperation, op="get"):
    """The tensor of that name."""

    has_route: ClassVar[bool] = False

    name: f.Name

    def run(self, engine: "Engine") -> Handle:
        return engine.site.names.get(self.name)


class Find(Operation[Handle | None], op="find"):
    """The metadata of the tensor or group of that name, or null."""

    has_route: ClassVar[bool] = False

    name: f.Name

    def run(self, engine: "Engine") -> Handle | None:
        return engine.site.names.find(self.name)

    def decode(self, document: Any) -> Handle | None:
        return None if document is None else documents.to_handle(document)


class Link(TensorOperation, op="link"):
    """Give a tensor another name, without a copy."""

    example: ClassVar[dict[str, Any]] = {"name": "alias"}

    tensor: f.Ref
    name: f.Name
    ttl: f.Ttl | None = None

    def run(self, engine: "Engine") -> Handle:
        return engine.alias(engine.resolve(self.tensor), Binding(self.name, self.ttl))


class Delete(Operation[None], op="delete"):
    """Remove a name. The memory comes back once nobody holds it."""

    has_route: ClassVar[bool] = False

    name: f.Name
    if_version: f.Version | None = None

    def run(self, engine: "Engine") -> None:
        engine.delete(self.name, "tensor", self.if_version)

    def replay(self, engine: "Engine", receipt: Handle) -> None:
        return None


class Page(NamedTuple):
    entries: list[Handle]
    cursor: str | None
    """Where the next page starts, if there is one."""


class List(Operation[Page], op="list"):
    """One page of the tensors, or of the groups, whose names start with a prefix."""

    has_route: ClassVar[bool] = False

    prefix: f.Prefix = ""
    cursor: f.Prefix = ""
    limit: f.Integer = 1000
    groups: f.Flag = False

    def run(self, engine: "Engine") -> Page:
        if not 1 <= self.limit <= MAX_PAGE_LENGTH:
            raise InvalidArgument(f"a page's limit is 1 to {MAX_PAGE_LENGTH}, not {self.limit}")
        names = engine.site.names
        found = names.page(
            self.prefix, self.cursor, self.limit + 1, "group" if self.groups else "tensor"
        )
        entries = found[: self.limit]
        return Page(entries, entries[-1].name if len(found) > self.limit else None)

    def decode(self, document: Any) -> Page:
        return Page([documents.to_handle(entry) for entry in document["items"]], document["cursor"])
