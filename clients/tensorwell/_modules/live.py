"""A torch module that follows the weights that are published under a name."""

import gc
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from tensorwell._group import Group, find_group, get_group, put_group
from tensorwell._session import Session
from tensorwell_core.errors import Conflict, InvalidArgument, NotFound, TensorwellError
from tensorwell_core.mutex import Mutex
from tensorwell_core.names import CLUSTER_PREFIX
from tensorwell_core.operations import entries, groups

if TYPE_CHECKING:
    import torch

Module = TypeVar("Module", bound="torch.nn.Module")

# Once catching up has failed, a thread tries this often, and no request waits for it.
_RETRY_SECONDS = 1.0
_MISFITS = (Conflict, InvalidArgument)

_innermost: ContextVar["Use[Any] | None"] = ContextVar("innermost", default=None)


class _Loaded(NamedTuple):
    module: Any
    version: int
    attrs: dict[str, Any]


class LiveModule(Generic[Module]):
    """What `Store.follow_module` gives. Threads, tasks and forked children may share one."""

    def __init__(self, session: Session, name: str, build: Callable[[], Module]) -> None:
        from tensorwell._modules import weights
        from tensorwell._modules.template import Template

        weights.check_build(build)
        self.name = name
        self._session = session
        self._find = entries.Find.of(name=name)
        self._is_near = session.backend.maps_memory and not name.startswith(CLUSTER_PREFIX)
        self._swapping: dict[int, Mutex] = {}
        """By process, since a fork copies a lock that another thread holds."""
        self._misfit: TensorwellError | None = None
        self._outage: Exception | None = None
        self._retry_at = 0.0
        self._retrying = threading.Thread()

        module = weights.run_build(build)
        self._template: Template[Module] = Template(module, build)
        group = find_group(session, name)
        group = _publish_first(session, name, module) if group is None else group
        del module
        self._seen = group.version
        try:
            self._loaded = self._load(group)
        except _MISFITS as error:
            if (loaded := self._last_that_fits()) is None:
                raise
            self._loaded = loaded
            self._keep_last_good(error)
        weights.return_freed_memory(session)

    def current(self) -> "Use[Module]":
        """For `with` or `async with`: the module on the newest version, until the block ends."""
        return Use(self)

    @property
    def version(self) -> int:
        """Inside a block, that block's. Outside, that of the latest block."""
        return self._in_use().version

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that were published with `version`."""
        return self._in_use().attrs

    @property
    def error(self) -> Exception | None:
        """Why it is not on the newest version, if it is not."""
        return self._outage or self._misfit

    def __repr__(self) -> str:
        return f"LiveModule({self.name!r}, version={self.version})"

    def _in_use(self) -> "Use[Module] | _Loaded":
        use = _innermost.get()
        while use is not None and use._live is not self:
            use = use._outer
        return use or self._loaded

    def _newest_version(self) -> int:
        found = self._session.backend.run(self._find)
        return 0 if found is None else found.version

    def _is_known_up_to_date(self) -> bool:
        """As far as can be told without waiting for anything."""
        try:
            return self._is_near and self._newest_version() <= self._seen
        except TensorwellError:
            return False

    def _catch_up(self) -> None:
        if self._outage is None:
            self._try_to_catch_up()
        elif time.monotonic() > self._retry_at and not self._retrying.is_alive():
            self._retrying = thread = threading.Thread(target=self._try_to_catch_up, daemon=True)
            thread.start()

    def _try_to_catch_up(self) -> None:
        try:
            if (version := self._newest_version()) > self._seen:
                with self._swapping.setdefault(os.getpid(), Mutex()):
                    self._swap(version)
        except Exception as error:  # the store is out of reach, or `build` has failed
            if self._outage is None:
                self._report(error)
            self._outage = error.with_traceback(None)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        else:
            self._outage = None

    def _swap(self, version: int) -> None:
        if version <= self._seen:  # another thread has been here
            return
        if self._template.has_cycles:
            gc.collect()  # or old versions would fill the store until it happened to run
        group = find_group(self._session, self.name)
        if group is not None:
            version = group.version
            try:
                self._loaded, self._misfit = self._load(group), None
            except _MISFITS as error:
                self._keep_last_good(error)
        self._seen = version

    def _load(self, group: Group) -> _Loaded:
        return _Loaded(self._template.module_of(group), group.version, group.attrs)

    def _last_that_fits(self) -> _Loaded | None:
        """So that a worker that restarts serves what the others do."""
        if self.name.startswith(CLUSTER_PREFIX):  # it has no history
            return None
        for entry in self._session.backend.run(groups.History(prefix=self.name)):
            if entry.version < self._seen:
                with suppress(*_MISFITS, NotFound):
                    return self._load(get_group(self._session, self.name, entry.version))
        return None

    def _keep_last_good(self, misfit: TensorwellError) -> None:
        self._misfit = type(misfit)(*misfit.args)  # its traceback would keep the group
        self._report(misfit)

    def _report(self, error: Exception) -> None:
        import logging

        message = "%r stays on version %d: %s"
        logging.getLogger("tensorwell").warning(
            message, self.name, self._loaded.version, str(error)
        )


class Use(Generic[Module]):
    """One block's hold on one version."""

    __slots__ = ("_live", "_outer", "attrs", "version")

    def __init__(self, live: LiveModule[Module]) -> None:
        self._live: LiveModule[Module] | None = live
        """None once the block has ended."""

    def __enter__(self) -> Module:
        live = self._unused()
        live._catch_up()
        return self._begin(live)

    async def __aenter__(self) -> Module:
        import asyncio

        live = self._unused()
        if live._outage or not live._is_known_up_to_date():
            await asyncio.to_thread(live._catch_up)
        return self._begin(live)

    def __exit__(self, *error: object) -> None:
        # The context is left as it is, since a framework may end a block in another one.
        self._live = None

    async def __aexit__(self, *error: object) -> None:
        self._live = None

    def _unused(self) -> LiveModule[Module]:
        if self._live is None or hasattr(self, "version"):
            raise InvalidArgument("each block needs its own call of current()")
        return self._live

    def _begin(self, live: LiveModule[Module]) -> Module:
        module: Module
        module, self.version, self.attrs = live._loaded
        outer = _innermost.get()
        while outer is not None and outer._live is None:
            outer = outer._outer
        self._outer: Use[Any] | None = outer
        _innermost.set(self)
        return module


def _publish_first(session: Session, name: str, module: "torch.nn.Module") -> Group:
    from tensorwell._modules.weights import weights_of

    weights = weights_of(module)
    if any(tensor.is_meta for tensor in weights.values()):
        raise NotFound(
            f"nothing is published as {name!r}, and build has left weights on meta; publish "
            "first, or wait for the name"
        )
    try:
        return put_group(session, name, weights, if_version=0)
    except Conflict:
        if (group := find_group(session, name)) is None:  # so other names are in the way
            raise
        return group
