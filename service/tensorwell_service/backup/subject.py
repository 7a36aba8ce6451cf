"""The store that is backed up or restored, with what only its owner can ask of it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

import tensorwell as tw
from tensorwell_core.errors import NotFound
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_NAME_BYTES
from tensorwell_core.names import CLUSTER_PREFIX, ancestors
from tensorwell_core.operations import entries
from tensorwell_core.store.local import LocalStore
from tensorwell_service.tokens import Grant, Tokens

if TYPE_CHECKING:
    from tensorwell._http.connection import Connection

UNFINISHED = "~restore"
"""The name of a tensor that marks a restore which has not ended. Its work lies under that name."""

_PAGE_LENGTH = 1000
_LAST_CHARACTER = "\U000e01ef"  # that is printable


class Subject:
    store: tw.Store
    is_node: bool

    def token_hashes(self) -> dict[str, Grant]:
        raise NotImplementedError

    def add_token_hashes(self, grants: dict[str, Grant]) -> None:
        raise NotImplementedError

    def names(self) -> Iterator[Handle]:
        """Groups, tables and then tensors, but no members, nor the names that a cluster keeps."""
        groups: set[str] = set()
        for kind in ({"groups": True}, {"tables": True}, {}):
            cursor: str | None = ""
            while cursor is not None:
                listing = entries.List.of(cursor=cursor, limit=_PAGE_LENGTH, **kind)
                page, cursor = self.store._backend.run(listing)
                for handle in page:
                    if handle.role == "group":
                        groups.add(str(handle.name))
                    is_shared = self.is_node and str(handle.name).startswith(CLUSTER_PREFIX)
                    if handle.role != "member" and not is_shared:
                        yield handle
                cursor = cursor and _past_members(cursor, groups)


class LocalSubject(Subject):
    def __init__(self, store: tw.Store, insides: LocalStore) -> None:
        self.store, self.is_node = store, bool(insides.clustered)
        self._tokens = Tokens(insides)

    def token_hashes(self) -> dict[str, Grant]:
        return self._tokens.hashes()

    def add_token_hashes(self, grants: dict[str, Grant]) -> None:
        self._tokens.add_hashes(grants)


class ServedSubject(Subject):
    def __init__(self, store: tw.Store, service: "Connection") -> None:
        self.store, self.is_node = store, False
        self._service = service
        self.token_hashes()  # any token but the owner's is refused here, before anything changes
        with suppress(NotFound):
            self.is_node = bool(service.json("GET", "/v1/nodes"))

    def token_hashes(self) -> dict[str, Grant]:
        hashes = self._service.json("GET", "/v1/tokens:hashes")["hashes"]
        return msgspec.convert(hashes, dict[str, Grant])

    def add_token_hashes(self, grants: dict[str, Grant]) -> None:
        self._service.json("POST", "/v1/tokens:hashes", {"hashes": msgspec.to_builtins(grants)})


def _past_members(cursor: str, groups: set[str]) -> str:
    ends = (f"{group}/{_LAST_CHARACTER}" for group in groups.intersection(ancestors(cursor)))
    return max([cursor, *(end for end in ends if len(end.encode()) <= MAX_NAME_BYTES)])
