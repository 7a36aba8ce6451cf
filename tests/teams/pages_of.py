"""Sizes in the unit that limits count in."""

from mmap import PAGESIZE as PAGE

import numpy as np

LARGE = (2 << 20) // PAGE
"""From so many pages on, a storage is filled before the transaction that names it."""


def pages(count, value=1):
    return np.full(count * PAGE, value, np.uint8)


def used(store, prefix):
    """In pages, once the limit's account is seen to agree with a count of the names."""
    usage = store.usage(prefix)
    assert {limit.prefix: limit.used for limit in store.limits()}[prefix] == usage.used
    return usage.used / PAGE


def names(store, prefix=""):
    found = (*store.list(prefix), *store.list_groups(prefix))
    groups = tuple(f"{group.name}/" for group in store.list_groups(prefix))
    return sorted(it.name.removeprefix(prefix) for it in found if not it.name.startswith(groups))


def insides_of(store):
    return store._backend.store


def token_of(server, prefix):
    with server.http() as http:
        return http.post("/v1/tokens", json={"prefix": prefix}).raise_for_status().json()["token"]
