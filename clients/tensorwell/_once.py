"""Loading a group in one process of many."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from tensorwell._group import Group, find_group, put_group
from tensorwell._session import Session
from tensorwell._types import Attrs, DataLike
from tensorwell_core.errors import Conflict, InvalidArgument, Timeout, quote
from tensorwell_core.operations import fields

# How soon a waiter notices that the loader has died.
_TAKEOVER_SECONDS = 0.2

_loading: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("loading", default=())


def once(
    session: Session,
    prefix: str,
    loader: Callable[[], Mapping[str, DataLike]],
    key: str | None,
    timeout: float | None,
    attrs: Attrs | None = None,
) -> Group:
    if not callable(loader):
        raise InvalidArgument("loader must be a function that gives the mapping, such as a lambda")
    key = None if key is None else fields.key(key)
    seconds = math.inf if timeout is None else fields.seconds(timeout)
    deadline, seen = time.monotonic() + seconds, 0
    while True:
        if (group := _usable(session, prefix, key)) is not None:
            return group
        with turn(session, prefix) as ours:
            if ours:
                group = _usable(session, prefix, key)
                return _load(session, prefix, loader(), key, attrs) if group is None else group
        left = deadline - time.monotonic()
        if left <= 0:
            raise Timeout(f"another process was still loading {prefix!r} after {seconds:g} s")
        with suppress(Timeout):
            seen = session.backend.wait(prefix, seen, min(left, _TAKEOVER_SECONDS))


@contextmanager
def turn(session: Session, prefix: str) -> Iterator[bool]:
    """Try to be the only one, in any process, who loads the group."""
    if (loading := (session.backend.store_id, prefix)) in _loading.get():
        raise InvalidArgument(f"what loads {prefix!r} asks for it again, and would never end")
    with session.backend.claim(prefix) as ours:
        token = _loading.set((*_loading.get(), loading))
        try:
            yield ours
        finally:
            _loading.reset(token)


def check_replaceable(group: Group, why: str) -> None:
    if not group._handle.by_once:
        raise Conflict(
            f"{group.prefix!r} {why}, and neither once nor share_module made it, so it is not "
            "replaced. Use another name, or take that group as it is, with get_group or "
            "follow_module"
        )


def replace(
    session: Session,
    prefix: str,
    members: Mapping[str, DataLike],
    key: str | None,
    version: int,
    attrs: Attrs | None = None,
) -> Group | None:
    """Publish in place of that version, or of none. None if someone else has published since."""
    options = {"key": key, "attrs": attrs, "if_version": version, "by_once": True}
    try:
        return put_group(session, prefix, members, **options)
    except Conflict:
        if version_of(find_group(session, prefix)) == version:  # so other names are in the way
            raise
        return None


def version_of(group: Group | None) -> int:
    return 0 if group is None else group.version


def _usable(session: Session, prefix: str, key: str | None) -> Group | None:
    group = find_group(session, prefix)
    return group if suits(group, key) else None


def suits(group: Group | None, key: str | None) -> bool:
    """If not, it is missing or may be replaced."""
    if group is None:
        return False
    if key is None or group.key == key:
        return True
    check_replaceable(group, f"does not have the key {quote(key)}")
    return False


def _load(
    session: Session,
    prefix: str,
    members: Mapping[str, DataLike],
    key: str | None,
    attrs: Attrs | None,
) -> Group:
    """Look again, since anyone may have put a group there while the loader ran."""
    while True:
        group = find_group(session, prefix)
        if not suits(group, key):
            group = replace(session, prefix, members, key, version_of(group), attrs)
        if group is not None:
            return group
