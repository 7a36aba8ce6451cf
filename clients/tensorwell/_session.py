"""Reaching a store, and reaching it again from a pickle."""

import os
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple

from tensorwell_core.backend import Backend
from tensorwell_core.errors import NotFound, TensorwellError, Unavailable
from tensorwell_core.store import directory
from tensorwell_core.store.directory import StrPath

DEFAULT_URL = "http://127.0.0.1:8470"


@dataclass(frozen=True)
class Address:
    """All that another process needs to reach the same store, with the same rights."""

    store_id: str
    directory: str | None
    url: str | None = None
    deterministic: bool = True
    read_only: bool = False
    timeout: float = 120.0
    ca: str | None = None
    token: str | None = field(default=None, repr=False, compare=False)
    prefix: str = ""
    """Of the names that the token reaches."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may end up anywhere, so it has no token."""
        return _with_token(replace(self, token=None))


def _with_token(address: Address) -> tuple[Any, ...]:
    return Address, tuple(getattr(address, item.name) for item in fields(address))


_tokens: dict[Address, str] = {}
_shared: dict[Address, "Session"] = {}


class Session(NamedTuple):
    backend: Backend
    address: Address

    @staticmethod
    def open(
        path: StrPath | None,
        capacity: int | str | None,
        disk_dir: StrPath | None,
        deterministic: bool,
        group: str | int | None = None,
    ) -> "Session":
        from tensorwell_core.store.engine import Engine  # it needs Linux, and HTTP clients do not

        disk_dir = disk_dir or os.environ.get("TENSORWELL_DISK_DIR")
        engine = Engine.open(
            path, capacity=capacity, disk_dir=disk_dir, group=group, deterministic=deterministic
        )
        return Session(
            engine, Address(engine.store_id, engine.store.directory.path, None, deterministic)
        )

    @staticmethod
    def connect(
        url: str | None,
        token: str | None,
        shared_memory: bool | None,
        deterministic: bool,
        timeout: float,
        ca: StrPath | None,
    ) -> "Session":
        from multiprocessing.reduction import ForkingPickler

        from tensorwell._http.backend import HttpBackend

        url = url or os.environ.get("TENSORWELL_URL") or DEFAULT_URL
        remote = HttpBackend(url, token, deterministic, timeout, ca)
        hello = remote.hello
        address = Address(
            remote.store_id,
            None,
            url,
            deterministic,
            hello["read_only"],
            timeout,
            remote.ca,
            remote.token,
            hello.get("prefix", ""),
        )
        session = Session(remote, address)
        # Only the service holds a token to its prefix, so such a client maps nothing unasked.
        if shared_memory or (shared_memory is None and not address.prefix):
            try:
                session = Session._map(address, hello["directory"])
            except (TensorwellError, OSError) as error:
                if shared_memory:
                    remote.close()
                    raise Unavailable(f"cannot map the service's memory: {error}") from error
            else:
                remote.close()
        if address.token:
            _tokens[session.address] = address.token
            ForkingPickler.register(Address, _with_token)  # it talks only to our own children
        return session

    @staticmethod
    def reopen(address: Address) -> "Session":
        address = replace(address, token=address.token or _tokens.get(address))
        if address.directory is not None:
            try:
                return Session._map(address, address.directory)
            except NotFound:
                if address.url is None:
                    raise
        session = Session.connect(
            address.url, address.token, False, address.deterministic, address.timeout, address.ca
        )
        if session.address.store_id != address.store_id:
            session.backend.close()
            raise NotFound(f"the store that {address.url} served when this was pickled is gone")
        return session

    @staticmethod
    def shared(address: Address) -> "Session":
        """One session for all the handles that this process unpickles."""
        if address not in _shared:
            _shared.setdefault(address, Session.reopen(address))
        return _shared[address]

    @staticmethod
    def _map(address: Address, named: str) -> "Session":
        """Containers mount one directory at different paths, so the id says which it is."""
        candidates = (named, directory.locate())
        found = [path for path in candidates if directory.read_note(path, "id") == address.store_id]
        if not found:
            raise NotFound(
                f"this process does not see the store at {named}; share that directory with it, "
                "and set TENSORWELL_DIR if it is mounted elsewhere"
            )
        from tensorwell_core.store.engine import Engine

        engine = Engine.open(
            found[0],
            deterministic=address.deterministic,
            read_only=address.read_only,
            prefix=address.prefix,
        )
        if address.url and not engine.store.disk.is_reachable:
            engine.close()
            raise NotFound("this process does not see the store's disk directory at the same path")
        address = replace(address, directory=found[0])
        if address.url and engine.store.clustered:
            from tensorwell._cluster import ServiceMount

            engine.mounts = (ServiceMount(engine.store_id, partial(_service_at, address)),)
        return Session(engine, address)


def _service_at(address: Address) -> Backend:
    from tensorwell._http.backend import HttpBackend

    url = str(address.url)
    return HttpBackend(url, address.token, address.deterministic, address.timeout, address.ca)
