"""Loading a group in one process of many."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

from tensorwell._group import Group
from tensorwell._types import DataLike
from tensorwell_core.errors import InvalidArgument, NotFound, Timeout
from tensorwell_core.operations import fields

if TYPE_CHECKING:
    from tensorwell._store import Store

# How soon a waiter notices that the loader has died.
_TAKEOVER_SECONDS = 0.2

_loading: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("loading", default=())


def once(
    store: "Store",
    prefix: str,
    loader: Callable[[], Mapping[str, DataLike]],
    key: str | None,
    timeout: float | None,
) -> Group:
    if not callable(loader):
        raise InvalidArgument("loader must be a function that gives the mapping, such as a lambda")
    if (loading := (store._backend.store_id, prefix)) in _loading.get():
        raise InvalidArgument(f"the loader of {prefix!r} calls once() for it, and would never end")
    key = None if key is None else fields.key(key)
    seconds = math.inf if timeout is None else fields.seconds(timeout)
    deadline, seen = time.monotonic() + seconds, 0
    while True:
        group = _current(store, prefix)
        if group is not None and group.key == key:
            return group
        seen, group = seen if group is None else group.version, None  # let an old version go
        with store._backend.claim(prefix) as ours:
            if ours:
                group = _current(store, prefix)
                if group is not None and group.key == key:
                    return group
                group = None
                token = _loading.set((*_loading.get(), loading))
                try:
                    return store.put_group(prefix, loader(), key=key)
                finally:
                    _loading.reset(token)
        left = deadline - time.monotonic()
        if left <= 0:
            raise Timeout(f"another process was still loading {prefix!r} after {seconds:g} s")
        with suppress(Timeout):
            seen = store.wait(prefix, seen, min(left, _TAKEOVER_SECONDS))


def _current(store: "Store", prefix: str) -> Group | None:
    try:
        return store.get_group(prefix)
    except NotFound:
        return None
