"""Tables under lost answers, restarts, dead clients and read-only tokens."""

import httpx
import pytest
from wires import LEASE_SECONDS

import tensorwell as tw
from harness import Server, python
from tabular import fields, held, keys_of, row, rows
from tensorwell_core.table.limits import MAX_RECEIPTS
from tensorwell_core.table.results import Ticket

BATCH = b"POST /v1/batch"
LOSSES = {"a cut request": {"sent": 300}, "a lost answer": {"answered": 0}}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("width", [4, 50_000], ids=["small", "large"])
def test_a_retried_add_adds_once(remote, proxy, local, loss, width):
    table = remote.table("t", fields(width), 9)
    table.add(row(10, width))
    proxy.break_next(BATCH, **LOSSES[loss], then=lambda: local.table("t").add(row(11, width)))
    mine = table.add(row(12, width))
    proxy.break_next(BATCH, **LOSSES[loss])
    assert table.extend(rows([13, 14], width)).tolist() == [3, 4]
    assert held(table) == {0: 10, mine: 12, 3 - mine: 11, 3: 13, 4: 14}


def test_a_retry_is_known_after_any_number_of_other_keyed_adds(remote, proxy, local):
    def crowd():
        others, columns = local.table("t")._access, list(rows([0]).values())
        for number in range(MAX_RECEIPTS + 1):
            others.extend(columns, None, None, Ticket(f"key {number}"))
            others.extend(columns, None, None, Ticket("another client", number + 1))

    table = remote.table("t", fields(), 9)
    proxy.break_next(BATCH, answered=0, then=crowd)
    assert table.add(row(1)) == 0
    assert table.status().next_id == 2 * MAX_RECEIPTS + 3


def test_a_retried_take_gets_the_same_rows(remote, proxy):
    table = remote.table("t", fields(), 2)
    reader = table.reader("r")
    for key in range(3):
        table.add(row(key))
    proxy.break_next(BATCH, answered=0)
    with reader.take() as taken:
        assert (keys_of(taken), taken.attempts.tolist(), taken.missed) == ([1], [1], 1)
        proxy.break_next(BATCH, answered=0)
    assert table.readers()["r"] == tw.ReaderStatus(position=2, ready=1, taken=0)


def test_rows_are_kept_while_their_client_lives_and_given_out_once_it_is_dead(
    hasty_server, hasty_local
):
    code = """
        table = tw.connect(sys.argv[1], sys.argv[2], shared_memory=False).table("t")
        with table.reader("r").take():
            print(flush=True)
            input()
    """
    table = hasty_local.table("t", fields(), 2, "wait")
    table.add(row(7))
    with python(code, hasty_server.url, hasty_server.token) as client:
        client.stdout.readline()
        with pytest.raises(tw.Timeout), table.reader("r").take(timeout=LEASE_SECONDS + 0.5):
            pass
        client.kill()
    with table.reader("r").take(timeout=30) as taken:
        assert (keys_of(taken), taken.attempts.tolist()) == ([7], [2])


def test_a_take_outlasts_the_service(serve):
    server = serve()
    with server.connect(shared_memory=False) as store:
        table = store.table("t", fields(), 2, "wait")
        table.add(row(7))
        with table.reader("r").take():
            server.kill()
            server.start()
        assert table.readers()["r"].lag == 0


@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_read_only_token_reads_and_samples_but_changes_nothing(serve, shared_memory):
    secret = "r" * 32
    server = serve(env={"TENSORWELL_READ_TOKEN": secret})
    with server.connect() as owner:
        owner.table("t", fields(), 2).add(row(7))
    with server.connect(token=secret, shared_memory=shared_memory) as store:
        table = store.table("t")
        assert keys_of(table.sample(1, prioritized=True)) == keys_of(table.latest()) == [7]
        for call in (
            lambda: store.table("new", fields(), 2),
            lambda: table.add(row(8)),
            lambda: table.extend(rows([8])),
            lambda: table.set_priorities([0], 0),
            lambda: table.reader("r"),
            tw.Reader(table, "r").take().__enter__,
            tw.Reader(table, "r").remove,
        ):
            with pytest.raises(tw.Unauthorized):
                call()


def test_a_consumer_that_stops_waiting_is_no_cause_for_a_warning(directory, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as stderr, Server(directory, stderr=stderr) as server, server.http() as http:
        http.put("/v1/tables/t", json={"fields": {"n": "int64"}, "rows": 1})
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/tables/t:latest", timeout=0.2)
        assert http.get("/v1/tables/t").is_success
    assert "WARNING" not in log.read_text()
