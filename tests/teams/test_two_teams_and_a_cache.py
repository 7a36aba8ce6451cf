"""One service for two teams and a cache, through a restart and a restore into a new store."""

import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import tensorwell as tw
from harness import MiB, Server, eventually, shared_folder

SHARE = 8
"""The MiB of each of the three. The store has hardly any more."""
TEAMS = ("vision/", "speech/")
CAPACITY = f"{3 * SHARE + 2}MiB"


def tensorwell(*arguments):
    command = [sys.executable, "-m", "tensorwell_service", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def mebibyte(value):
    return np.full(MiB, value, np.uint8)


def until_refused(call):
    results = []
    with suppress(tw.OutOfMemory):
        while len(results) < 4 * SHARE:
            results.append(call(len(results)))
    return results


def exercise(server, tokens):
    """Each team in turn takes all that it can, and the others still get their whole share."""
    stores = {prefix: server.connect(token=token) for prefix, token in tokens.items()}
    cache = stores["cache/"]
    for greedy, other in (TEAMS, TEAMS[::-1]):
        mine, theirs = stores[greedy], stores[other]
        for attempt, *arguments in [
            (mine.read, f"{other}model/w"),
            (mine.get_group, f"{other}model"),
            (mine.read, "cache/hot"),
            (mine.put, "cache/flood", mebibyte(0)),
            (mine.rename, f"{greedy}model", "cache/flood"),
            (mine.delete_prefix, other),
            (mine.set_limit, other, 0, True),
            (mine.set_limit, greedy, None),
            (cache.read, f"{other}model/w"),
        ]:
            with pytest.raises(tw.Unauthorized):
                attempt(*arguments)
        assert list(mine) == [f"{greedy}model/w"]

        hoard = [mine.put(f"{greedy}tmp/{number}", mebibyte(1)) for number in range(3)]
        mine.delete_prefix(f"{greedy}tmp/")
        hoard += until_refused(lambda _, mine=mine: mine.zeros(MiB, dtype="uint8"))
        assert len(hoard) == SHARE - 1

        for number in range(3 * SHARE):
            cache.put(f"cache/{number}", mebibyte(number))
            assert cache.read("cache/hot")[0] == 42
        assert len(cache.list()) == SHARE

        def put(number, theirs=theirs, other=other):
            theirs.put(f"{other}tmp/{number}", mebibyte(2))

        assert len(until_refused(put)) == theirs.delete_prefix(f"{other}tmp/") == SHARE - 1
        hoard.clear()
        for number, team in enumerate(TEAMS):
            assert (stores[team].read(f"{team}model/w") == number).all()
            eventually(lambda team=team: stores[team].usage().used == MiB)
    for store in stores.values():
        store.close()


def test_neither_team_can_read_starve_or_evict_the_other(serve, tmp_path):
    server = serve("--capacity", CAPACITY, "--workers", 2)
    tokens = {}
    with server.connect() as owner, server.http() as http:
        for prefix in (*TEAMS, "cache/"):
            owner.set_limit(prefix, SHARE * MiB, evict=prefix == "cache/")
            tokens[prefix] = http.post("/v1/tokens", json={"prefix": prefix}).json()["token"]
    for number, (prefix, token) in enumerate(tokens.items()):
        with server.connect(token=token) as store:
            if prefix in TEAMS:
                store.put_group(f"{prefix}model", {"w": mebibyte(number)})
            else:
                store.put("cache/hot", mebibyte(42))
    exercise(server, tokens)

    server.stop()
    server.start()
    exercise(server, tokens)

    tensorwell("backup", tmp_path, "--url", server.url, "--token", server.token)
    server.stop()
    with shared_folder() as folder:
        tensorwell("restore", tmp_path, "--dir", folder / "new", "--capacity", CAPACITY)
        with Server(folder / "new") as restored:
            exercise(restored, tokens)
