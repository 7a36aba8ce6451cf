"""What a file holds, whatever its format."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from tensorwell_core.errors import InvalidArgument, quote
from tensorwell_core.formats.reading import json_object
from tensorwell_core.stream import Stream

T = TypeVar("T")

COMMENT_MARK = "tensorwell: "


class Notes(NamedTuple):
    """What a name has besides its data."""

    attrs: Mapping[str, Any] = MappingProxyType({})
    key: str | None = None
    """A group's."""


NO_NOTES = Notes()


class Contents(NamedTuple):
    data: Stream | Mapping[str, Stream]
    """A tensor, or the members of a group."""
    notes: Notes = NO_NOTES


def as_comment(notes: Notes) -> str:
    """One line of ASCII, for a format that has a place for comments and none for metadata."""
    if notes == NO_NOTES:
        return ""
    fields = {"attrs": dict(notes.attrs), "key": notes.key}
    return COMMENT_MARK + json.dumps(fields, separators=(",", ":"))


def from_comment(comment: bytes) -> Notes:
    """Other people's comments are no notes."""
    if not comment.startswith(COMMENT_MARK.encode() + b"{"):
        return NO_NOTES
    match json_object(comment[len(COMMENT_MARK) :], "the comment with the attributes"):
        case {"attrs": dict(attrs), "key": str() | None as key}:
            return Notes(attrs, key)
    raise InvalidArgument(f"the comment has no attrs and key: {quote(comment)}")


def with_valid_keys(members: Mapping[str, T]) -> dict[str, T]:
    """A name has no empty or `.` parts, so `/a//b` and `./a/b` become `a/b`."""
    originals: dict[str, str] = {}
    for key in members:
        valid = key
        if "/" in key:
            valid = "/".join(part for part in key.split("/") if part not in ("", ".")) or key
        if originals.setdefault(valid, key) != key:
            raise InvalidArgument(
                f"the keys {quote(originals[valid])} and {quote(key)} would both be {quote(valid)}"
            )
    return {valid: members[key] for valid, key in originals.items()}
