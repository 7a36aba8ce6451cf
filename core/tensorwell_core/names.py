"""What a name may be. Names are labels, never paths."""

from collections.abc import Iterable

from msgspec import Struct

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.limits import MAX_NAME_BYTES

CLUSTER_PREFIX = "cluster/"
"""On a node of a cluster, names under this are the same on every node."""
FIRST_BLOB_ID = 1 << 62
"""Storage ids from here on stand for a version in the cluster that this node does not hold."""

_FORBIDDEN_PARTS = frozenset(("", ".", ".."))


class Binding(Struct):
    """How one call wants a name bound."""

    name: str
    ttl: float | None = None
    replace: bool = False
    if_version: int | None = None
    attrs: str | None = None
    """A JSON object's text."""
    keep: int | None = None
    """How many versions a group's name keeps. None leaves that as it is."""
    key: str | None = None
    """A group's, like `by_once`."""
    by_once: bool = False


def check_name(name: object) -> str:
    text = check_prefix(name)
    if not _FORBIDDEN_PARTS.isdisjoint(text.split("/")):
        hint = "; this takes one whole name, not a prefix" if text.endswith("/") else ""
        raise InvalidArgument(f"name {quote(name)} has a part that is empty, '.' or '..'{hint}")
    return text


def check_member_names(prefix: str, keys: Iterable[str]) -> None:
    for key in keys:
        if 4 * (len(prefix) + len(key) + 1) > MAX_NAME_BYTES:
            check_name(f"{prefix}/{key}")


def check_prefix(prefix: object) -> str:
    """The start of a name, which may stop anywhere."""
    if type(prefix) is not str:
        if not isinstance(prefix, str):
            raise InvalidArgument(f"a name must be a string, not {quote(prefix)}")
        prefix = str.__str__(prefix)  # msgspec encodes no subclass, such as NumPy's
    if not prefix.isprintable():
        raise InvalidArgument(f"name {quote(prefix)} has a character that is not printable")
    if len(prefix.encode()) > MAX_NAME_BYTES:
        raise InvalidArgument(f"name {quote(prefix)} is longer than {MAX_NAME_BYTES} bytes")
    return prefix


def reaches_cluster(prefix: str) -> bool:
    """Whether some names with this prefix would be the cluster's."""
    return prefix.startswith(CLUSTER_PREFIX) or CLUSTER_PREFIX.startswith(prefix)


def beyond(prefix: str) -> str:
    """What follows every name that starts with `prefix`, since its end is not printable."""
    return prefix + "\U0010ffff"


def ancestors(name: str) -> list[str]:
    """`a` and `a/b`, for `a/b/c`."""
    return [name[:position] for position, character in enumerate(name) if character == "/"]
