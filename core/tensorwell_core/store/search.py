"""Finding names by any part of them."""

import time
from collections.abc import Iterator

from tensorwell_core.binding import Kind
from tensorwell_core.store.catalog import Catalog

# Few enough that this process's other threads hardly wait for the catalog.
_NAMES_AT_A_TIME = 1000


def matching(catalog: Catalog, text: str, kind: Kind, after: str = "") -> Iterator[str]:
    """The names that contain `text` in any letter case, in order. SQLite folds only ASCII."""
    wanted = text.casefold()
    while rows := catalog.rows(
        "SELECT name FROM names WHERE name > ? AND (role = 'group') = ? "
        "AND (expires IS NULL OR expires > ?) ORDER BY name LIMIT ?",
        (after, kind == "group", time.time(), _NAMES_AT_A_TIME),
    ):
        yield from (name for (name,) in rows if wanted in name.casefold())
        (after,) = rows[-1]
