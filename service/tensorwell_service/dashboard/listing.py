"""A page of the names that contain some text."""

import heapq
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from tensorwell_core import documents
from tensorwell_core.binding import Kind
from tensorwell_core.errors import Timeout, Unavailable
from tensorwell_core.handle import Handle
from tensorwell_core.names import CLUSTER_PREFIX
from tensorwell_core.operations import entries
from tensorwell_core.store.engine import Engine
from tensorwell_core.store.search import matching

if TYPE_CHECKING:
    from tensorwell_service.cluster.member import Member


def page(
    engine: Engine, cluster: "Member | None", search: str, kind: Kind, cursor: str, limit: int
) -> dict[str, Any]:
    site = engine.site
    sources = [filter(None, map(site.names.find, matching(site.catalog, search, kind, cursor)))]
    if cluster and cluster.status().connected:
        wanted, shared = search.casefold(), _of_cluster(engine, kind, cursor)
        sources.append(filter(lambda handle: wanted in _name(handle).casefold(), shared))
    matches = heapq.merge(*sources, key=_name)
    found = list(islice(matches, limit))
    return {
        "items": [documents.of_handle(handle) for handle in found],
        "cursor": found[-1].name if next(matches, None) else None,
    }


def _of_cluster(engine: Engine, kind: Kind, cursor: str | None) -> Iterator[Handle]:
    """Losing etcd must not hide the local names. The page says so beside the members."""
    with suppress(Unavailable, Timeout):
        while cursor is not None:
            listing = entries.List.of(prefix=CLUSTER_PREFIX, cursor=cursor, groups=kind == "group")
            found, cursor = engine.run(listing)
            yield from found


def _name(handle: Handle) -> str:
    return str(handle.name)
