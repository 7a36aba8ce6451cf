"""What each Zarr key holds: a tensor is an array, and a group or a prefix is a group."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorwell_core import arrays, attributes
from tensorwell_core.documents import Document
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, InvalidIndex, NotFound, quote
from tensorwell_core.handle import Handle
from tensorwell_core.layout import Shape
from tensorwell_core.limits import MAX_PAGE_LENGTH
from tensorwell_core.names import ancestors
from tensorwell_core.operations import entries
from tensorwell_core.operations.records import encoded_by
from tensorwell_core.store.engine import Engine
from tensorwell_service.zarr import chunks, metadata, seals


class Gone(NotFound):
    """What a client has opened is no more. It must not hear 404, for which it makes up values."""


@dataclass(frozen=True)
class Hierarchy:
    engine: Engine
    version: int | None
    """The one version that is shown, or None for whichever is current."""

    def describe(self, name: str) -> Document:
        """The `zarr.json` of a name or a prefix. The empty name is the root."""
        found = self._find(name) if name else None
        if found and found.role == "table":
            raise InvalidArgument(
                f"{quote(name)} is a table, whose rows move too fast to be read in chunks: read "
                "them from /v1/tables"
            )
        if found and found.role != "group":
            self._check_version(found)
            return self._array(found, self._group_above(name) if found.role == "member" else None)
        return self._group(name, found)

    def chunk(self, name: str, position: Shape) -> Array:
        try:
            return self._chunk(self.engine.describe(name), position)
        except (NotFound, InvalidIndex) as error:
            raise Gone(str(error)) from error

    def _chunk(self, tensor: Handle, position: Shape) -> Array:
        self._check_version(tensor)
        cut = self._cut(tensor, position)
        _, shape, region = cut
        with self.engine.snapshot(str(tensor.name), region) as snapshot:
            self._check_version(snapshot.handle)
            if self._cut(snapshot.handle, position) != cut:
                raise Gone(f"{quote(tensor.name)} has just changed its shape: open it again")
            whole = chunks.blank(tensor.layout.dtype, shape, snapshot.layout.shape)
            covered: tuple[Any, ...] = (*map(slice, snapshot.layout.shape), ...)
            snapshot.copy_to(whole[covered])
        seal = self._seal(tensor, shape)
        return np.frombuffer(seals.sealed(arrays.as_bytes(whole).data, seal), np.uint8)

    def _cut(self, tensor: Handle, position: Shape) -> tuple[str, Shape, tuple[slice, ...]]:
        """All that decides the bytes of a chunk, but for the values."""
        shape = self._chunk_shape(tensor)
        region = chunks.region(tensor.layout.shape, shape, position)
        if region is None:
            raise Gone(f"{quote(tensor.name)} has no chunk {position} now: open it again")
        return tensor.layout.dtype.name, shape, region

    def _group(self, name: str, group: Handle | None) -> Document:
        prefix = f"{name}/" if name else ""
        tensors, tables = self._below(prefix), self._below(prefix, tables=True)
        if name and not (tensors or tables or group):
            absent = NotFound if self.version is None else Gone
            raise absent(f"no tensor, group or prefix is named {quote(name)}")
        groups = self._below(prefix, groups=True)
        outer = group or self._group_above(name)
        by_name = {str(each.name): each for each in (*groups, *filter(None, [outer]))}
        for entry in (*tensors, *by_name.values()):
            self._check_version(entry)

        nodes = {_path(each, prefix): metadata.of_group(_attributes(each)) for each in groups}
        omitted = {_path(table, prefix) for table in tables}
        for tensor in tensors:
            if tensor.role == "member" and (encoded := encoded_by(str(tensor.name))):
                whole = encoded.name if encoded.kind == "records" else str(tensor.name)
                if whole == name:
                    raise InvalidArgument(f"{quote(name)} are records: read them from /v1/records")
                omitted.add(whole.removeprefix(prefix))
                continue
            owners = (by_name[above] for above in ancestors(str(tensor.name)) if above in by_name)
            if node := self._array_for_anyone(tensor, next(owners, None)):
                nodes[_path(tensor, prefix)] = node
            else:
                omitted.add(_path(tensor, prefix))
        return metadata.consolidated(_attributes(group) if group else {}, nodes, omitted)

    def _array(self, tensor: Handle, group: Handle | None) -> Document:
        if group is None:
            own = _attributes(tensor)
            dims = own.get("dims")
        else:
            own, key = {}, _path(tensor, f"{group.name}/")
            dims = metadata.dims_of_member(_attributes(group), key, tensor.layout.ndim)
        shape = self._chunk_shape(tensor)
        return metadata.of_array(tensor, shape, own, dims, self._seal(tensor, shape))

    def _array_for_anyone(self, tensor: Handle, group: Handle | None) -> Document | None:
        """None if it has no data, or a dtype that not every client knows."""
        if metadata.is_extension(tensor.layout.dtype):
            return None
        try:
            return self._array(tensor, group)
        except InvalidArgument:
            return None

    def _chunk_shape(self, tensor: Handle) -> Shape:
        may_grow = self.version is None and not tensor.storage.frozen
        cut = chunks.growing_shape if may_grow else chunks.fixed_shape
        return cut(tensor.layout.shape, tensor.layout.dtype.itemsize)

    def _seal(self, tensor: Handle, chunk: Shape) -> seals.Seal:
        """See Note [Stale clients]. At the address of one version there are none."""
        return seals.of_chunk(tensor.layout.dtype, chunk) if self.version is None else ()

    def _check_version(self, entry: Handle) -> None:
        if self.version not in (None, entry.version):
            raise Gone(f"{quote(entry.name)} is at version {entry.version}, not {self.version}")

    def _find(self, name: str) -> Handle | None:
        """To a token of `team/`, `team` is that prefix, whatever else has the name."""
        if self.engine.rights.prefix.startswith(f"{name}/"):
            return None
        return self.engine.run(entries.Find.of(name=name))

    def _group_above(self, name: str) -> Handle | None:
        above = map(self._find, reversed(ancestors(name)))
        return next((entry for entry in above if entry and entry.role == "group"), None)

    def _below(self, prefix: str, **kind: bool) -> list[Handle]:
        page = self.engine.run(entries.List.of(prefix=prefix, limit=MAX_PAGE_LENGTH, **kind))
        if page.cursor is not None:
            raise InvalidArgument(
                f"a Zarr group holds at most {MAX_PAGE_LENGTH} names, and {quote(prefix)} has "
                "more: open a longer prefix, or one tensor"
            )
        return page.entries


def _path(entry: Handle, prefix: str) -> str:
    return str(entry.name).removeprefix(prefix)


def _attributes(entry: Handle) -> metadata.Attributes:
    return attributes.from_text(entry.attrs) or {}
