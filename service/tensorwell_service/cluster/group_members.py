"""The members of the cluster's groups, in the order of their names."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import itemgetter

from tensorwell_core.errors import NotFound
from tensorwell_core.handle import GroupHandle, Handle
from tensorwell_core.names import CLUSTER_PREFIX, beyond
from tensorwell_service.cluster.name_records import Record
from tensorwell_service.cluster.registry import Registry

_GROUPS_PER_READ = 100


def page(
    registry: Registry,
    open_group: Callable[[Record], GroupHandle],
    prefix: str,
    after: str,
    length: int,
) -> list[Handle]:
    """The first `length`. Their order is not quite that of their groups: `g-2/a` precedes `g/a`."""
    start = max(prefix, after)
    # Of the groups that sort before the start, only these can have members after it.
    earlier = [start[:end] for end, sign in enumerate(f"{start}/") if sign <= "/"]
    records = chain(
        registry.groups(name for name in earlier if name.startswith(CLUSTER_PREFIX)),
        registry.scan(prefix, start, "group", _GROUPS_PER_READ),
    )
    first, end = max(prefix, f"{after}\0"), beyond(prefix)
    found: list[tuple[str, GroupHandle]] = []
    for record in records:
        if len(found) >= length:
            found = sorted(found, key=itemgetter(0))[:length]
            if found[-1][0] < record.name:
                break
        with suppress(NotFound):  # it was deleted meanwhile
            names = _sorted_names(group := open_group(record))
            at = bisect_left(names, first)
            found += ((name, group) for name in names[at : at + length] if name < end)
    page = sorted(found, key=itemgetter(0))[:length]
    return [group.member(name.removeprefix(f"{group.whole.name}/")) for name, group in page]


@lru_cache(maxsize=64)
def _sorted_names(group: GroupHandle) -> list[str]:
    """Kept, since each page of a large group starts anew."""
    return sorted(f"{group.whole.name}/{key}" for key in group.members)
