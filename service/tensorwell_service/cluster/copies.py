"""The versions that this node holds."""

from tensorwell_core.errors import Conflict
from tensorwell_core.names import CLUSTER_PREFIX
from tensorwell_core.store.site import Site


def set_clustered(site: Site, clustered: bool) -> None:
    if clustered and site.names.page(CLUSTER_PREFIX, "", 1, "tensor"):
        raise Conflict(f"this store has local names under {CLUSTER_PREFIX!r}; delete them first")
    site.catalog.board.clustered = clustered
