"""Making a backup's tensors, groups and tables again, each under the name that it is given."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tensorwell as tw
from tensorwell._files import tables
from tensorwell_core import arrays
from tensorwell_core.devices import DISK
from tensorwell_core.dtypes import Array
from tensorwell_core.formats.contents import Contents
from tensorwell_core.formats.loading import open_file
from tensorwell_core.formats.progress import Advance, counted
from tensorwell_core.formats.reading import runs
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.kernels.blocks import boxes, pieces
from tensorwell_core.layout import count
from tensorwell_core.limits import MiB
from tensorwell_core.operations import copies, entries, factories, groups, in_place, queries
from tensorwell_core.rules import indexing
from tensorwell_core.stream import Stream
from tensorwell_service.backup import manifest as m
from tensorwell_service.backup.whole_store import UNFINISHED

_SLAB_BYTES = 4 * MiB


class Builder:
    def __init__(
        self,
        store: tw.Store,
        backup: Path,
        manifest: m.Manifest,
        names: Mapping[str, str],
        advance: Advance | None,
    ) -> None:
        self._store, self._run = store, store._backend.run
        self._backup, self._manifest = backup, manifest
        self._names = names
        self._advance = advance
        versions = [version for group in manifest.groups for version in group.versions]
        self._versions = {version.files[0]: version for version in versions}
        self._uses = Counter(version.files[0] for version in versions)
        self._uses.update(link.group for link in manifest.member_links)
        self._shared: dict[str, GroupHandle] = {}
        """The versions that have several names, by their first file."""

    def build(self, *, skip_disk: bool) -> None:
        manifest, skipped = self._manifest, DISK.name if skip_disk else None
        for group in manifest.groups:
            if group.versions[-1].device != skipped:
                self._add_group(group)
        for link in manifest.member_links:
            if link.device != skipped:
                self._add_member_link(link)
        for table in manifest.tables:
            if lifetime := _lifetime(table.expires):
                with self._opened([table.file]) as contents:
                    name = self._names[table.name]
                    tables.fill(self._store._session, name, contents, **lifetime)
        by_file: dict[str | None, list[m.Tensors]] = defaultdict(list)
        for tensors in manifest.tensors:
            if tensors.device != skipped:
                by_file[tensors.values.file if tensors.values else None].append(tensors)
        for file, storages in by_file.items():
            with self._opened([file] if file else []) as (streams, _):
                for tensors in storages:
                    self._add_tensors(tensors, streams)

    @contextmanager
    def _opened(self, files: list[str]) -> Iterator[Any]:
        with ExitStack() as stack:
            parts: list[Any] = [stack.enter_context(open_file(self._backup / it)) for it in files]
            members = {key: stream for part in parts for key, stream in part.data.items()}
            yield Contents(counted(members, self._advance), *(part.notes for part in parts[:1]))

    def _add_group(self, group: m.Group) -> None:
        name = self._names[group.name]
        if name == group.name and name in self._store:
            return
        for version in group.versions:
            if lifetime := _lifetime(group.expires):
                self._add_version(version, prefix=name, keep=group.keep, **lifetime)

    def _add_version(self, version: m.Version, **naming: Any) -> GroupHandle:
        first = version.files[0]
        naming |= {"attrs": version.attrs, "key": version.key, "by_once": version.by_once}
        if first in self._shared:
            naming["attrs"] = version.attrs or {}  # with none, a link would inherit them
            return self._run(groups.LinkGroup.of(group=self._shared[first].whole, **naming))
        with self._opened(version.files) as (members, _):
            group = self._run(groups.PutGroup.of(members=members, device=version.device, **naming))
        if self._uses[first] > 1:
            self._shared[first] = group
        return group

    def _add_member_link(self, link: m.MemberLink) -> None:
        if link.group not in self._shared:  # its group has expired, and it keeps the storage
            self._add_version(self._versions[link.group], prefix=f"{UNFINISHED}/expired")
        self._link(self._shared[link.group].member(link.key), link.name)

    def _add_tensors(self, tensors: m.Tensors, streams: Mapping[str, Stream]) -> None:
        placement = {"device": tensors.device, "dynamism": tensors.dynamism}
        layouts = [name.geometry.layout() for name in tensors.names]
        # What lies beyond the names is only room to grow, unless it is the bound on their size.
        is_bound = tensors.dynamism == "bounded" or not tensors.values
        nbytes = tensors.capacity if is_bound else max(layout.end for layout in layouts)
        if tensors.values:
            layout, stream = tensors.values.geometry.layout(), streams[tensors.values.key]
            if layout == stream.layout and layout.nbytes == nbytes:
                self._add_row_major(tensors.names, stream, placement)
                return
        dtype = layout.dtype if tensors.values else layouts[0].dtype
        empty = factories.Empty.of(
            shape=pieces(nbytes, dtype.itemsize),
            dtype=dtype,
            deferred=tensors.deferred,
            **placement,
        )
        storage = self._run(empty)
        if tensors.values:
            self._fill(storage.view(layout), stream)
        for name in tensors.names:
            self._link(storage, name)

    def _add_row_major(
        self, names: list[m.TensorName], stream: Stream, placement: dict[str, str]
    ) -> None:
        first, *others = names
        is_plain = first.role == "tensor" and first.geometry.layout() == stream.layout
        naming = self._naming(first) if is_plain else {}
        data: Array | Stream = stream
        if stream.layout.nbytes < MiB:  # an array takes one transaction, and a stream several
            stream.pour(arrays.as_bytes(data := arrays.private(stream.layout)))
        storage = self._run(copies.FromData.of(data=data, **placement, **naming))
        for name in others if is_plain else names:
            self._link(storage, name)

    def _fill(self, target: Handle, stream: Stream) -> None:
        """A slab at a time: one `copy_` would first take as much of the store again."""
        layout, done = target.layout, 0
        for run in runs(stream.chunks(), layout.dtype.numpy, _SLAB_BYTES):
            rest = run
            for box in boxes(layout.shape, done, done + run.size) if layout.ndim else [()]:
                shape = indexing.select(layout, box).shape
                part, rest = rest[: count(shape)].reshape(shape), rest[count(shape) :]
                self._run(in_place.Copy.of(tensor=target, index=box, source=part))
            done += run.size
        if target.storage.device.durable:
            self._run(queries.Flush.of(tensor=target))

    def _link(self, storage: Handle, name: m.TensorName) -> None:
        if naming := self._naming(name):
            handle = Handle(storage.storage, name.geometry.layout(), role=name.role)
            self._run(entries.Link.of(tensor=handle, **naming))

    def _naming(self, name: m.TensorName) -> dict[str, Any]:
        """Nothing for one that has expired."""
        lifetime = _lifetime(name.expires)
        return lifetime and {"name": self._names[name.name], "attrs": name.attrs, **lifetime}


def _lifetime(expires: float | None) -> dict[str, Any]:
    """The `ttl` that is left, as a keyword, or nothing if it has run out."""
    ttl = None if expires is None else expires - time.time()
    return {"ttl": ttl} if ttl is None or ttl > 0 else {}
