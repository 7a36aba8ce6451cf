"""The store that is backed up or restored, with what only its owner can ask of it."""

from collections.abc import Iterator
from typing import NamedTuple

import tensorwell as tw
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MAX_NAME_BYTES
from tensorwell_core.names import CLUSTER_PREFIX, ancestors
from tensorwell_core.operations import entries
from tensorwell_service.tokens import ServedTokens, Tokens

UNFINISHED = "~restore"
"""The name of a tensor that marks a restore which has not ended. Its work lies under that name."""

_PAGE_LENGTH = 1000
_LAST_CHARACTER = "\U000e01ef"  # that is printable


class WholeStore(NamedTuple):
    store: tw.Store
    tokens: Tokens | ServedTokens
    is_node: bool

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


def _past_members(cursor: str, groups: set[str]) -> str:
    ends = (f"{group}/{_LAST_CHARACTER}" for group in groups.intersection(ancestors(cursor)))
    return max([cursor, *(end for end in ends if len(end.encode()) <= MAX_NAME_BYTES)])
