"""Operations on names."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from tensorwell_core import documents
from tensorwell_core.binding import Kind
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_PAGE_LENGTH
from tensorwell_core.names import Binding, check_member_names
from tensorwell_core.operations import fields as f
from tensorwell_core.operations.base import Operation, TensorOperation
from tensorwell_core.operations.context import Context


class Get(TensorOperation, op="get"):
    """The tensor of that name."""

    has_route: ClassVar[bool] = False
    only_looks: ClassVar[bool] = True

    name: f.Name

    def run(self, engine: Context) -> Handle:
        return engine.get(self.name)


class Find(Operation[Handle | None], op="find"):
    """The metadata of the tensor or group of that name, or null."""

    has_route: ClassVar[bool] = False
    only_looks: ClassVar[bool] = True

    name: f.Name

    def run(self, engine: Context) -> Handle | None:
        return engine.find(self.name)

    def decode(self, document: Any) -> Handle | None:
        return None if document is None else documents.to_handle(document)


class Link(TensorOperation, op="link"):
    """Give a tensor another name, without a copy."""

    example: ClassVar[dict[str, Any]] = {"name": "alias"}
    shares_commit: ClassVar[bool] = True

    tensor: f.Ref
    name: f.Name
    ttl: f.Ttl | None = None
    attrs: f.Attrs | None = None

    def run(self, engine: Context) -> Handle:
        binding = Binding(self.name, self.ttl, attrs=self.attrs)
        return engine.alias(engine.resolve(self.tensor), binding)


class SetAttrs(TensorOperation, op="set_attrs"):
    """Replace the attributes of a tensor's or a table's name, which gets a new version."""

    keeps_result: ClassVar[bool] = False

    tensor: f.Name
    attrs: f.Attrs
    if_version: f.Version | None = None

    @property
    def target(self) -> str:
        return self.tensor

    def run(self, engine: Context) -> Handle:
        return engine.set_attrs(self.tensor, self.attrs, self.if_version)


class Delete(Operation[None], op="delete"):
    """Remove a name. The memory comes back once nobody holds it."""

    has_route: ClassVar[bool] = False
    shares_commit: ClassVar[bool] = True

    name: f.Name
    if_version: f.Version | None = None

    def run(self, engine: Context) -> None:
        engine.delete(self.name, "tensor", self.if_version)

    def replay(self, engine: Context, receipt: Handle) -> None:
        return None


class DeletePrefix(Operation[int], op="delete_prefix"):
    """Remove every name that starts with a prefix, at once, and count them. A group is one."""

    has_route: ClassVar[bool] = False

    prefix: f.Prefix

    def run(self, engine: Context) -> int:
        return engine.delete_prefix(self.prefix)


class Rename(TensorOperation, op="rename"):
    """Move a tensor, group or table to a name that is free, with a new version and all else."""

    example: ClassVar[dict[str, Any]] = {"to": "renamed"}
    has_route: ClassVar[bool] = False
    keeps_result: ClassVar[bool] = False

    name: f.Name
    to: f.Name
    """The new name."""

    def run(self, engine: Context) -> Handle:
        if (found := engine.find(self.name)) and found.role == "group":
            check_member_names(self.to, engine.get_group(self.name).members)
        return engine.rename(self.name, self.to)

    def replay(self, engine: Context, receipt: Handle) -> Handle:
        return receipt


class Page(NamedTuple):
    entries: list[Handle]
    cursor: str | None
    """Where the next page starts, if there is one."""


class List(Operation[Page], op="list"):
    """One page of the tensors, the groups or the tables whose names start with a prefix."""

    has_route: ClassVar[bool] = False
    only_looks: ClassVar[bool] = True

    prefix: f.Prefix = ""
    cursor: f.Prefix = ""
    limit: f.Integer = 1000
    groups: f.Flag = False
    tables: f.Flag = False
    """List the tables instead."""

    def run(self, engine: Context) -> Page:
        if not 1 <= self.limit <= MAX_PAGE_LENGTH:
            raise InvalidArgument(f"a page's limit is 1 to {MAX_PAGE_LENGTH}, not {self.limit}")
        kind: Kind = "table" if self.tables else "group" if self.groups else "tensor"
        found = engine.page(self.prefix, self.cursor, self.limit + 1, kind)
        entries = found[: self.limit]
        return Page(entries, entries[-1].name if len(found) > self.limit else None)

    def decode(self, document: Any) -> Page:
        return Page([documents.to_handle(entry) for entry in document["items"]], document["cursor"])


def listing(
    run: Callable[[List], Page], first_length: int = MAX_PAGE_LENGTH, **arguments: Any
) -> Iterator[Handle]:
    """All that `List` gives for these arguments, a page at a time."""
    cursor: str | None = ""
    limit = first_length
    while cursor is not None:
        handles, cursor = run(List.of(cursor=cursor, limit=limit, **arguments))
        yield from handles
        limit = MAX_PAGE_LENGTH
