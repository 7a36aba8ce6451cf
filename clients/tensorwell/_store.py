"""The blocking store, and the two ways to get one."""

import builtins
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from tensorwell import _interop, _once, _transit
from tensorwell._batch import Batch
from tensorwell._draft import Draft
from tensorwell._group import Group, get_group, link_group, put_group
from tensorwell._modules.live import LiveModule
from tensorwell._session import Session
from tensorwell._store_methods import StoreMethods
from tensorwell._table import Table, list_tables, open_table
from tensorwell._table_handle import TableInfo
from tensorwell._tensor import Tensor, apply
from tensorwell._tensor_info import TensorInfo
from tensorwell._types import Attrs, DataLike, DeviceLike, GroupOptions, LinkOptions, Spec
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument
from tensorwell_core.handle import Holder, Limit, Usage
from tensorwell_core.names import check_name
from tensorwell_core.operations import accounting, entries, fields, groups, queries, tree
from tensorwell_core.operations.base import TensorOperation
from tensorwell_core.rules import indexing
from tensorwell_core.store.directory import StrPath
from tensorwell_core.table.spec import WhenFull

if TYPE_CHECKING:
    import torch

Module = TypeVar("Module", bound="torch.nn.Module")

_FIRST_PAGE_LENGTH = 200


class Store(StoreMethods[Tensor]):
    """A dict of tensors that other processes see too. Threads and forks may share one."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._backend = session.backend
        _transit.register()

    @property
    def shared_memory(self) -> bool:
        """Whether this process maps the tensors, rather than copying them over HTTP."""
        return self._backend.maps_memory

    def read(self, name: str, index: Any = None, out: Any = None) -> Array:
        """A private, writable copy of one version. `index` may also hold integer arrays."""
        selection = None if index is None else indexing.normalize(index)
        return self._backend.read(check_name(name), selection, _interop.destination(out))

    def delete(self, name: str, *, if_version: int | None = None) -> None:
        """Remove the name. Handles and arrays that exist stay valid."""
        self._backend.run(entries.Delete.of(name=name, if_version=if_version))

    def set_attrs(self, name: str, attrs: Attrs, *, if_version: int | None = None) -> TensorInfo:
        """Replace the attributes of a tensor or a table, which gets a new version."""
        operation = entries.SetAttrs.of(tensor=name, attrs=attrs, if_version=if_version)
        return TensorInfo(self._backend.run(operation))

    def delete_prefix(self, prefix: str) -> int:
        """Remove every name that starts with `prefix` at once, and count them. A group is one."""
        return self._backend.run(entries.DeletePrefix.of(prefix=prefix))

    def rename(self, old: str, new: str) -> None:
        """Move a tensor, group or table to a name that is free, atomically and with no copy."""
        self._backend.run(entries.Rename.of(name=old, to=new))

    def exists(self, name: str) -> bool:
        """Whether anything has the name: a tensor, a group or one of its members."""
        return self._backend.run(entries.Find.of(name=name)) is not None

    def list(self, prefix: str = "") -> builtins.list[TensorInfo]:
        """The tensors, members of groups included, in the order of their names."""
        return [*self._entries(prefix, groups=False)]

    def list_groups(self, prefix: str = "") -> builtins.list[TensorInfo]:
        """The groups, each described as the bytes of its storage."""
        return [*self._entries(prefix, groups=True)]

    def list_tables(self, prefix: str = "") -> builtins.list[TableInfo]:
        return list_tables(self._session, prefix)

    def usage(self, prefix: str = "") -> Usage:
        """The store's memory, or that of the names that start with `prefix`."""
        return self._backend.run(queries.Measure.of(prefix=prefix))

    def du(self, prefix: str = "") -> tree.Tree:
        """What each name and prefix one step below `prefix` takes, the largest first."""
        return self._backend.run(tree.Survey.of(prefix=prefix))

    def holders(self, name: str | None = None) -> builtins.list[Holder]:
        """The processes and leases that keep memory: all of it, or that of one name."""
        return self._backend.run(accounting.ListHolders.of(name=name))

    def set_limit(self, prefix: str, size: int | str | None, evict: bool = False) -> None:
        """Let the names that start with `prefix` take `size` bytes, or with None any amount.

        Past it a call raises `OutOfMemory`, or with `evict` the least recently used of them go.
        """
        self._backend.run(accounting.SetLimit.of(prefix=prefix, size=size, evict=evict))

    def limits(self) -> builtins.list[Limit]:
        """The limits and their use, in the order of their prefixes."""
        return self._backend.run(accounting.ListLimits())

    def put_group(
        self, prefix: str, mapping: Mapping[str, DataLike], **options: Unpack[GroupOptions]
    ) -> Group:
        """Publish tensors as `prefix/key`, replacing the group atomically. Ties stay tied."""
        return put_group(self._session, prefix, mapping, **options)

    def draft(
        self,
        name: str,
        specs: Mapping[str, Spec],
        *,
        device: DeviceLike = None,
        deterministic: bool | None = None,
    ) -> Draft:
        """A group to fill in place, which nobody sees until it is published. It starts `empty`."""
        operation = groups.Draft.of(
            prefix=name, specs=specs, device=device, deterministic=deterministic
        )
        return Draft(self._session, name, self._backend.run(operation))

    def get_group(self, prefix: str, version: int | None = None) -> Group:
        """The current version, or one that the name keeps."""
        return get_group(self._session, prefix, version)

    def history(self, name: str) -> builtins.list[TensorInfo]:
        """The versions that a group keeps, newest first, each described as in `list_groups`."""
        return [*map(TensorInfo, self._backend.run(groups.History.of(prefix=name)))]

    @overload
    def link(
        self, name: str, tensor: Tensor, *, ttl: float | None = None, attrs: Attrs | None = None
    ) -> Tensor: ...
    @overload
    def link(self, name: str, tensor: Group, **options: Unpack[LinkOptions]) -> Group: ...
    def link(self, name: str, tensor: Any, **options: Any) -> Tensor | Group:
        """Give one of this store's tensors or groups a name, without a copy.

        A group replaces what had the name, atomically. Onto its own name, that is a rollback.
        """
        if isinstance(tensor, Group):
            return link_group(self._session, name, tensor, options)
        return self._apply(entries.Link, name=name, tensor=tensor, **options)

    def delete_group(self, prefix: str, *, if_version: int | None = None) -> None:
        self._backend.run(groups.DeleteGroup.of(prefix=prefix, if_version=if_version))

    def put_state(self, name: str, value: Any, **options: Unpack[GroupOptions]) -> Group:
        """Publish nested dicts and lists of arrays and plain values, as a group. No pickle."""
        from tensorwell import _state

        return self.put_group(name, _state.to_members(name, value), **options)

    def get_state(self, name: str, version: int | None = None) -> Any:
        """What `put_state` stored, with its types. Arrays are as `numpy` and `torch` give them."""
        from tensorwell import _state

        return _state.from_group(self.get_group(name, version))

    def table(
        self,
        name: str,
        fields: Mapping[str, Any] | None = None,
        rows: int | None = None,
        when_full: WhenFull = "overwrite",
        *,
        ttl: float | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Table:
        """Open a table, creating it if `fields` gives a dtype or `(dtype, shape)` for each key.

        Racing creators get the same one, and another spec raises `Conflict`.
        """
        return open_table(self._session, name, fields, rows, when_full, ttl=ttl, attrs=attrs)

    def once(
        self,
        prefix: str,
        loader: Callable[[], Mapping[str, DataLike]],
        key: str | None = None,
        timeout: float | None = None,
        *,
        attrs: Attrs | None = None,
    ) -> Group:
        """The group, which one process loads while the others wait, unless it has this `key`.

        If the loading process raises or dies, one of the waiting takes over. With no `key` any
        group will do, and a group that was put by other means is never replaced.
        """
        return _once.once(self._session, prefix, loader, key, timeout, attrs)

    def share_module(
        self, prefix: str, build: Callable[[], Module], key: str | None = None
    ) -> Module:
        """The module that `build` makes, with the one shared copy of its parameters and buffers."""
        from tensorwell._modules.sharing import share_module

        return share_module(self._session, prefix, build, key)

    def publish_module(
        self, name: str, module: "torch.nn.Module", **options: Unpack[GroupOptions]
    ) -> Group:
        """Put the module's weights and buffers as a group, for `follow_module` to serve."""
        from tensorwell._modules.weights import weights_of

        return self.put_group(name, weights_of(module), **options)

    def follow_module(self, name: str, build: Callable[[], Module]) -> LiveModule[Module]:
        """The module that `build` makes, on whatever weights are newest at each `current()`.

        If the name is free, those that `build` makes are published.
        """
        return LiveModule(self._session, name, build)

    def wait(
        self, name_or_prefix: str, newer_than: int | None = 0, timeout: float | None = None
    ) -> int:
        """Sleep until the tensor or group of this very name is newer, and return its version."""
        seconds = None if timeout is None else fields.seconds(timeout)
        name, version = check_name(name_or_prefix), fields.version(newer_than or 0)
        return self._backend.wait(name, version, seconds)

    def load(
        self,
        path: StrPath,
        name_or_prefix: str,
        *,
        ttl: float | None = None,
        device: DeviceLike = None,
        attrs: Attrs | None = None,
    ) -> Tensor | Group | Table:
        """Stream an `.npy` into a tensor, or an `.npz`, a checkpoint or its folder into a group.

        It gets the file's attributes or metadata, unless `attrs` is given.
        """
        from tensorwell._files.load import load  # the formats are slow to import

        return load(self._session, path, name_or_prefix, ttl=ttl, device=device, attrs=attrs)

    def save(self, name_or_prefix: str, path: StrPath, *, shard_size: int | str = "5GB") -> None:
        """Write one version of a tensor or group, atomically, in the format of the suffix.

        The path of a `.safetensors.index.json` asks for shards of up to `shard_size`.
        """
        from tensorwell._files.save import save

        save(self._session, name_or_prefix, path, shard_size)

    def batch(self) -> Batch:
        """Collect operations in a `with` block, and send them in one round trip at its end."""
        return Batch(self._session)

    def close(self) -> None:
        """Named tensors stay in the store, and arrays already handed out stay valid."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __contains__(self, name: object) -> bool:
        try:
            return self.exists(check_name(name))
        except InvalidArgument:
            return False

    def __setitem__(self, name: str, data: DataLike) -> None:
        self.put(name, data)

    def __delitem__(self, name: str) -> None:
        self.delete(name)

    def __iter__(self) -> Iterator[str]:
        return (str(entry.name) for entry in self._entries("", groups=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (_transit.Referral(self._session),)

    def __repr__(self) -> str:
        address = self._session.address
        return f"Store({address.url or address.directory!r}, shared_memory={self.shared_memory})"

    def _apply(self, operation: type[TensorOperation], /, **arguments: Any) -> Tensor:
        return apply(self._session, operation, arguments)

    def _entries(self, prefix: str, *, groups: bool) -> Iterator[TensorInfo]:
        """A page at a time, starting with a short one."""
        handles = entries.listing(
            self._backend.run, _FIRST_PAGE_LENGTH, prefix=prefix, groups=groups
        )
        return map(TensorInfo, handles)


def open(
    dir: StrPath | None = None,
    *,
    capacity: int | str | None = None,
    deterministic: bool = True,
    disk_dir: StrPath | None = None,
    group: str | int | None = None,
) -> Store:
    """Open the store in a directory on a tmpfs, creating it if need be. It needs no server.

    The default is `TENSORWELL_DIR`, or else a private folder in `/dev/shm`. The store remembers
    its `capacity` and `disk_dir`, and the Unix `group` to which it is opened.
    """
    return Store(Session.open(dir, capacity, disk_dir, fields.flag(deterministic), group))


def connect(
    url: str | None = None,
    token: str | None = None,
    *,
    shared_memory: bool | None = None,
    deterministic: bool = True,
    timeout: float = 120.0,
    ca: StrPath | None = None,
) -> Store:
    """Connect to a service, at `http://host:port`, `https://host:port` or `unix:///path`.

    The store's memory is mapped if this process can see its directory; `shared_memory=False`
    forbids that and `True` demands it. `timeout` bounds each silence of the service.
    `ca`, or else `TENSORWELL_CA`, is a PEM file of the authorities to trust for `https`.
    """
    if not (seconds := fields.seconds(timeout)):
        raise InvalidArgument("timeout must be more than 0 seconds")
    session = Session.connect(url, token, shared_memory, fields.flag(deterministic), seconds, ca)
    return Store(session)


def _revive(referral: _transit.Referral) -> Store:
    return Store(referral.session)
