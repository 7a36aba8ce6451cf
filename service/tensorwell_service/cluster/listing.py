"""The members of the cluster's groups, in the order of their names."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain

from tensorwell_core.errors import NotFound
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.names import CLUSTER_PREFIX, beyond
from tensorwell_service.cluster.records import Record
from tensorwell_service.cluster.registry import Registry

_GROUPS_PER_READ = 100


def members(
    registry: Registry, open_group: Callable[[Record], GroupHandle], prefix: str, after: str
) -> Iterator[Handle]:
    """Their order is not quite that of their groups: `g-2/a` precedes `g/a`."""
    start = max(prefix, after)
    # Of the groups that sort before the start, only these can have members after it.
    earlier = [start[:end] for end, sign in enumerate(f"{start}/") if sign <= "/"]
    records = chain(
        registry.groups(name for name in earlier if name.startswith(CLUSTER_PREFIX)),
        registry.scan(prefix, start, "group", _GROUPS_PER_READ),
    )
    first, end = max(prefix, f"{after}\0"), beyond(prefix)
    heads: list[tuple[str, int, int, GroupHandle]] = []

    def queue(group: GroupHandle, position: int) -> None:
        names = _sorted_names(group)
        if position < len(names) and names[position] < end:
            heapq.heappush(heads, (names[position], id(group), position, group))

    def flush(before: str) -> Iterator[Handle]:
        while heads and heads[0][0] < before:
            name, _, position, group = heapq.heappop(heads)
            yield group.member(name.removeprefix(f"{group.whole.name}/"))
            queue(group, position + 1)

    for record in records:
        yield from flush(record.name)
        with suppress(NotFound):  # it was deleted meanwhile
            group = open_group(record)
            queue(group, bisect_left(_sorted_names(group), first))
    yield from flush(end)


@lru_cache(maxsize=64)
def _sorted_names(group: GroupHandle) -> list[str]:
    """Kept, since each page of a large group starts anew."""
    return sorted(f"{group.whole.name}/{key}" for key in group.members)
