"""Rows that show whether they are whole."""

import numpy as np


def fields(width=4):
    return {"key": "int64", "body": ("int64", (width,)), "check": "float64"}


def row(key, width=4):
    return {"key": key, "body": np.full(width, key), "check": -float(key)}


def rows(keys, width=4):
    keys = np.array(keys, np.int64)
    return {"key": keys, "body": np.repeat(keys[:, None], width, 1), "check": -keys.astype(float)}


def keys_of(found):
    """Raises unless every row is whole."""
    keys = found["key"]
    assert len(keys) == len(found.ids)
    assert (found["body"] == keys[:, None]).all()
    assert (found["check"] == -keys).all()
    return keys.tolist()


def held(table):
    """Id to key."""
    if not len(table):
        return {}
    found = table.latest(table.rows)
    return dict(zip(found.ids.tolist(), keys_of(found), strict=True))
