import asyncio
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import tensorwell as tw
from harness import eventually, suspend


@pytest.fixture
def run(request, store, path):
    """Runs `async def main(store)` on the test's store."""

    async def connected(main):
        if path == "embedded":
            return await main(tw.AsyncStore(store))
        server = request.getfixturevalue("server")
        async with await tw.aconnect(
            server.url, server.token, shared_memory=path != "http"
        ) as opened:
            assert opened.shared_memory == store.shared_memory
            return await main(opened)

    return lambda main: asyncio.run(connected(main))


@pytest.mark.parametrize(
    ("blocking", "awaited"),
    [
        (tw.Store, tw.AsyncStore),
        (tw.Tensor, tw.AsyncTensor),
        (tw.Group, tw.AsyncGroup),
        (tw.Batch, tw.AsyncBatch),
    ],
)
def test_the_surface_is_the_same(blocking, awaited):
    assert {name for name in dir(blocking) if not name.startswith("_")} <= set(dir(awaited))


def test_a_tour(run, tmp_path):
    async def main(store):
        x = await store.zeros(2, 2, name="x")
        assert await x.append_([1, 2]) is x
        await x.assign_(0, 5)
        assert await x.t()[0].tolist() == [5, 0, 1]
        assert (await store.read("x", [2])).tolist() == [[1, 2]]
        group = await store.put_group("g", {"a": x, "b": x[2]})
        await store.save("g", tmp_path / "g.npz")
        loaded = await store.load(tmp_path / "g.npz", "h")
        assert await loaded["a"].digest() == await group["a"].digest() == await x.digest()
        assert (await loaded.numpy())["b"].tolist() == [1, 2]
        async with store.batch() as batch:
            copied = batch.use(x).clone(name="y").fill_(3)
        assert await copied.result()[0, 0].item() == 3
        await store.delete("x")
        assert not await store.exists("x")
        with pytest.raises(tw.NotFound):
            await store["x"]

    run(main)


def test_nothing_reads_or_writes_without_await(run):
    async def main(store):
        x = await store.put("x", [1])
        for attempt in (lambda: np.asarray(x), lambda: "x" in store, lambda: float(x)):
            with pytest.raises(TypeError):
                attempt()
        with pytest.raises(TypeError):
            x[0] = 2

    run(main)


def test_many_tasks_share_a_store(run):
    async def main(store):
        x = await store.empty(0, dtype="int64", name="x")
        await asyncio.gather(*(x.append_(n) for n in range(50)))
        assert sorted(await store.read("x")) == list(range(50))

    run(main)


def test_once_with_an_async_loader_and_more_waiters_than_threads(run):
    async def main(store):
        loads = []

        async def load():
            loads.append(await store.ones(2))
            return {"a": loads[0]}

        groups = await asyncio.gather(*(store.once("g", load, timeout=60) for _ in range(40)))
        assert (len(loads), len({group.version for group in groups})) == (1, 1)

    run(main)


def test_the_loop_runs_while_an_operand_is_slow(run):
    async def main(store):
        reading, released = threading.Event(), threading.Event()

        class Slow:
            def __array__(self, dtype=None, copy=None):
                reading.set()
                assert released.wait(30), "the loop was blocked"
                return np.ones(2)

        put = asyncio.create_task(store.put("x", Slow()))
        await asyncio.to_thread(reading.wait, 30)
        put.cancel()
        released.set()
        await store.wait("x", timeout=60)  # a cancelled call still happens whole
        assert (await store.read("x")).tolist() == [1, 1]

    run(main)


def test_the_loop_runs_while_the_service_is_stopped(serve, tmp_path):
    server = serve()

    async def in_a_batch(store):
        async with store.batch() as batch:
            batch.ones(1)

    async def main():
        store = await tw.aconnect(server.url, server.token, shared_memory=False, timeout=30)
        x, dropped = await store.ones(2, name="x"), await store.ones(2)
        suspend(server.process)
        eventually(lambda: " T " in Path(f"/proc/{server.process.pid}/stat").read_text())
        del dropped
        calls = [
            tw.aconnect(server.url, server.token),
            store.put("y", [1]),
            store.read("x"),
            store.wait("x"),
            store.once("g", lambda: {"a": 1}),
            store.save("x", tmp_path / "x.npy"),
            store.list(),
            x[:1].fill_(2),
            x.numpy(),
            in_a_batch(store),
        ]
        tasks = list(map(asyncio.ensure_future, calls))
        done, _ = await asyncio.wait(tasks, timeout=0.2)
        server.process.send_signal(signal.SIGCONT)
        assert not done
        second, *_ = await asyncio.gather(*tasks)
        await asyncio.gather(second.close(), store.close())

    asyncio.run(main())


def test_the_truth_of_a_tensor_must_be_awaited(store):
    with pytest.raises(TypeError, match="await tensor.item"):
        bool(tw.AsyncTensor(store.zeros(1)))


def test_its_own_tensors_serve_as_indices_and_numbers(run):
    async def main(store):
        await store.arange(10, 15, name="x")
        positions = await store.tensor([3, 1])
        assert (await store.read("x", positions)).tolist() == [13, 11]
        assert await (await store.full((2,), positions[0])).tolist() == [3, 3]
        assert (await store.read("x", slice(positions[0], None))).tolist() == [13, 14]
        assert (await store.zeros(list(positions))).shape == (3, 1)

    run(main)


def test_a_loader_that_awaits_itself_is_refused(run):
    async def main(store):
        with pytest.raises(tw.InvalidArgument, match="would never end"):
            await store.once("g", lambda: store.once("g", dict, timeout=10))

    run(main)
