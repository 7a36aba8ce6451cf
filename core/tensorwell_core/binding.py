"""What may happen to a name, given what it means now: the same in a store and in a cluster."""

from typing import Literal

from tensorwell_core.errors import AlreadyExists, Conflict, NotFound
from tensorwell_core.handle import Handle, Role
from tensorwell_core.limits import MAX_INT64
from tensorwell_core.names import Binding

Kind = Literal["tensor", "group", "table"]

ANY_VERSION = MAX_INT64
"""As an expected version, which no name ever has: the name must exist."""


def kind_of_role(role: Role) -> Kind:
    return "group" if role == "group" else "table" if role == "table" else "tensor"


def kind_of(handle: Handle) -> Kind:
    return kind_of_role(handle.role)


def expect(found: Handle | None, name: str, kind: Kind) -> Handle:
    if found is None:
        raise NotFound(f"no {kind} is named {name!r}")
    if found.role != kind and (actual := kind_of(found)) != kind:
        advice = "" if actual == "tensor" else f": use the calls for {actual}s"
        raise NotFound(f"{name!r} is a {actual}, not a {kind}{advice}")
    return found


def check_binding(binding: Binding, kind: Kind, old: Handle | None) -> None:
    name = binding.name
    if old is not None and kind_of(old) != kind:
        raise Conflict(f"{name!r} is a {kind_of(old)}; delete it to use the name for a {kind}")
    if old is not None and not binding.replace:
        raise AlreadyExists(f"a {kind} is already named {name!r}")
    check_version(name, old.version if old else 0, binding.if_version)


def check_version(name: str | None, version: int, expected: int | None) -> None:
    if expected == ANY_VERSION:
        if not version:
            raise Conflict(f"{name!r} does not exist, but was expected to")
    elif expected not in (None, version):
        now = f"has version {version}" if version else "does not exist"
        raise Conflict(f"{name!r} {now}, but version {expected} was expected")


def in_a_group(name: str | None) -> Conflict:
    return Conflict(f"{name!r} lies in a group, and a group is only replaced or deleted whole")


def in_the_way(name: str | None, prefix: str) -> Conflict:
    return Conflict(f"{name!r} is in the way of a group at {prefix!r}")
