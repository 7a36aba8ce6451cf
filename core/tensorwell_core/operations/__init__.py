"""Every operation, each a dataclass with its rule. Routes and batches are derived from them."""

from tensorwell_core.operations import (
    accounting,
    copies,
    entries,
    factories,
    groups,
    in_place,
    queries,
    records,
    tree,
    views,
)
from tensorwell_core.operations.base import OPERATIONS, Operation

__all__ = [
    "OPERATIONS",
    "Operation",
    "accounting",
    "copies",
    "entries",
    "factories",
    "groups",
    "in_place",
    "queries",
    "records",
    "tree",
    "views",
]
