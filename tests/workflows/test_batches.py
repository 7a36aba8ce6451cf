import numpy as np
import pytest

import tensorwell as tw
from harness import eventually
from tensorwell._http.transport import Transport


def test_later_steps_use_earlier_results(store):
    with store.batch() as batch:
        x = batch.arange(6, name="x")
        grid = x.view(2, 3)
        grid[0] = 9
        before = batch.read(x, [0, 5])
        y = batch.put("y", grid.t()).append_(x[4:])
        batch["z"] = y[-1]
        x.zero_()
        del batch["x"]
    assert before.result().tolist() == [9, 5]
    assert y.result().tolist() == store["y"].tolist() == [[9, 3], [9, 4], [9, 5], [4, 5]]
    assert (list(store), store["z"].tolist(), x.result().tolist()) == (["y", "z"], [4, 5], [0] * 6)


def test_a_handle_follows_what_the_batch_did(store):
    x = store.zeros(1, name="x")
    with store.batch() as batch:
        batch.use(x).resize_(2).fill_(1).append_(2)
    assert (x.tolist(), x.version) == ([1, 1, 2], store["x"].version)


def test_a_failure_stops_the_batch_and_keeps_earlier_steps(store):
    batch = store.batch()
    first, _, last = batch.ones(1, name="a"), batch.get("missing"), batch.ones(1, name="b")
    with pytest.raises(tw.NotFound, match="in step 1 of the batch"), batch:
        pass
    assert (list(store), first.result().tolist()) == (["a"], [1])
    with pytest.raises(tw.InvalidArgument, match="has not run"):
        last.result()


def test_nothing_runs_if_the_block_raises(store):
    batch = store.batch()
    batch.ones(1, name="a")
    with pytest.raises(tw.InvalidArgument, match="dtype"), batch:
        batch.ones(1, dtype="nonsense")
    assert list(store) == []


def test_a_batch_runs_once_and_its_steps_stay_in_it(store):
    with store.batch() as batch:
        step = batch.ones(1)
        with pytest.raises(tw.InvalidArgument, match="result()"):
            store.put("x", step)
        with pytest.raises(tw.InvalidArgument, match="result()"):
            store.batch().put("x", step)
    with pytest.raises(tw.InvalidArgument, match="has run"):
        step.fill_(2)
    with pytest.raises(tw.InvalidArgument, match="has run"), batch:
        pass
    assert step.result().tolist() == [1]


def test_an_array_is_stored_as_it_was_when_it_was_passed(store):
    row = np.zeros(2)
    with store.batch() as batch:
        for n in range(3):
            row[:] = n
            batch.put(f"x{n}", row)
    assert [store[name].tolist() for name in store] == [[0, 0], [1, 1], [2, 2]]


def test_an_index_is_read_as_it_was_when_it_was_passed(store):
    store.arange(4, name="x")
    rows = np.array([0, 1])
    with store.batch() as batch:
        read = batch.read("x", rows)
        rows += 2
    assert read.result().tolist() == [0, 1]


def test_an_empty_batch_and_one_past_the_limit(store):
    with store.batch():
        pass
    batch = store.batch()
    for _ in range(10_000):
        batch.get("x")
    with pytest.raises(tw.InvalidArgument, match="10000"):
        batch.get("x")


@pytest.mark.parametrize("path", ["http"])
def test_a_batch_is_one_round_trip(store, monkeypatch):
    requests, send = [], Transport.send

    def counting(transport, request):
        requests.append(request.target)
        return send(transport, request)

    monkeypatch.setattr(Transport, "send", counting)
    with store.batch() as batch:
        reads = [batch.read(batch.put(f"x{n}", np.full(3, n))[1:]) for n in range(50)]
    assert [read.result().tolist() for read in reads] == [[n, n] for n in range(50)]
    assert [path for path in requests if "leases" not in path] == ["/v1/batch"]


def test_a_view_sees_later_growth_of_its_base(store):
    outside = store.zeros(2, name="outside")
    with store.batch() as batch:
        base = batch.ones(2)
        views = [base[:1], batch.use(outside)[:1]]
        base.resize_(4).fill_(3)
    outside.resize_(4).fill_(3)
    for view in (step.result() for step in views):
        assert view.as_strided((4,), (1,)).tolist() == [3] * 4
    assert views[0].result().version == base.result().version
    assert views[1].result().version == outside.version


def test_a_link_sees_later_growth_of_its_source(store):
    x = store.zeros(2)
    linked = store.link("y", x)
    x.resize_(4).fill_(3)
    assert linked.as_strided((4,), (1,)).tolist() == [3] * 4


def test_only_the_results_that_are_kept_keep_their_memory(store):
    with store.batch() as batch:
        batch.put("dropped", [1])
        batch.ones(2)
        kept = batch.put("kept", [2])
        batch.put("copy", batch.full((1,), 3))
    assert store.read("dropped").tolist() + store.read("copy").tolist() == [1, 3]
    store.delete("dropped")
    store.delete("kept")
    eventually(lambda: store.usage().held == 2 * store.usage().named)  # `kept`, and the `full`
    assert kept.result().tolist() == [2]
