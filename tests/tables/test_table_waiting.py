"""Calls that wait for other processes, blocking and awaited, and takes that end badly."""

import asyncio
import gc
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorwell as tw
from harness import eventually
from tabular import fields, keys_of, row, rows

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def queue(store):
    table = store.table("queue", fields(), 2, "wait")
    yield table
    vars(table).clear()  # pytest keeps it for longer than the store may stay in use


def take(reader, count=1, timeout=30):
    with reader.take(count, timeout) as taken:
        return keys_of(taken)


def test_each_kind_of_wait_is_woken(queue):
    def woken(call, waking):
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(call)
            time.sleep(0.03)
            assert not waiting.done()
            waking()
            return waiting.result()

    reader = queue.reader("r")
    assert woken(lambda: take(reader), lambda: queue.add(row(0))) == [0]
    assert keys_of(woken(lambda: queue.latest(2, 0), lambda: queue.add(row(1)))) == [0, 1]
    assert woken(lambda: queue.extend(rows([2, 3])), lambda: take(reader)).tolist() == [2, 3]
    take(queue.reader("quick"), 2)
    assert woken(lambda: queue.add(row(4)), reader.remove) == 4
    with pytest.raises(tw.NotFound, match="no reader 'r'"):
        take(reader)


def test_a_timeout_says_what_was_awaited(queue):
    with pytest.raises(tw.Timeout, match="the time ran out, and the table had no row"):
        queue.latest(timeout=0.01)
    queue.extend(rows([0, 1]))
    with pytest.raises(tw.Timeout, match="it has no reader"):
        queue.add(row(2), timeout=0)
    queue.reader("slow")
    with pytest.raises(tw.Timeout, match="the reader 'slow' is behind"):
        queue.add(row(2), timeout=0.01)


@pytest.mark.parametrize("path", ["embedded"])
def test_a_waiting_call_sleeps(queue):
    calls, reader = [], queue.reader("r")
    with pytest.raises(tw.Timeout):
        take(reader, timeout=0.01)  # the first one imports what it needs
    gc.collect()  # or the finalizers of earlier tests' garbage might count
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        with pytest.raises(tw.Timeout):
            take(reader, timeout=0.3)
    finally:
        sys.setprofile(None)
    assert calls.count("call") < 300


def test_closing_the_store_ends_its_waits(store, queue):
    reader = queue.reader("r")
    threading.Timer(0.05, store.close).start()
    with pytest.raises(tw.Unavailable):
        take(reader, timeout=None)
    with pytest.raises(tw.Unavailable):
        queue.add(row(0))


def test_forked_workers_share_the_rows_out_and_each_name_sees_all(store, queue):
    def work():
        while take(workers, 1) != [-1]:
            done.add(row(0))

    done, workers, audit = store.table("done", fields(), 99), *map(queue.reader, "wa")
    children = [FORK.Process(target=work) for _ in range(2)]
    for child in children:
        child.start()
    for key in [*range(30), -1, -1]:
        queue.add(row(key), timeout=30)
        assert take(audit) == [key]
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]
    assert len(done) == 30


def test_a_child_forked_in_the_block_does_not_finish_the_rows(queue):
    queue.add(row(0))
    reader, parent = queue.reader("r"), os.getpid()
    try:
        with reader.take():
            if child := os.fork():
                os.waitpid(child, 0)
                assert queue.readers()["r"].taken == 1
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert queue.readers()["r"].lag == 0


@pytest.mark.parametrize("path", ["embedded"])
def test_a_child_forked_in_the_block_does_not_hold_the_rows(queue):
    def take_fork_and_die():
        with queue.reader("r").take():
            if not os.fork():
                os.close(writer)
                os.read(ending, 1)
            os._exit(0)

    queue.add(row(0))
    ending, writer = os.pipe()
    (process := FORK.Process(target=take_fork_and_die)).start()
    process.join()
    try:
        assert take(queue.reader("r")) == [0]
    finally:
        os.close(writer)
        os.close(ending)


@pytest.mark.parametrize("path", ["embedded"])
def test_lent_rows_are_the_tables_own_and_keep_it_and_their_reader(store, queue):
    queue.extend(rows([0, 1]))
    reader = queue.reader("r")
    with reader.take(2, copy=False) as lent:
        with pytest.raises(ValueError, match="WRITEABLE"):
            lent["body"].flags.writeable = True
        with pytest.raises(tw.Conflict, match="copy=False"):
            reader.remove()
    queue.extend(rows([2, 3]))
    assert lent["key"].tolist() == [3, 1]


def test_awaited_calls_wait_on_the_loop(store):
    async def main():
        awaited = tw.AsyncStore(store)
        table = await awaited.table("t", fields(40_000), 4, "wait")
        reader = await table.reader("r")

        async def work():
            async with reader.take(timeout=30) as taken:
                return keys_of(taken)[0]

        workers = [asyncio.create_task(work()) for _ in range(40)]  # more than there are threads
        for key in range(0, 40, 4):
            await table.add(row(key, 40_000))
            await table.extend(rows(range(key + 1, key + 4), 40_000))
        assert sorted(await asyncio.gather(*workers)) == list(range(40))
        await table.set_priorities([36, 37, 38], 0)
        assert keys_of(await table.sample(9, prioritized=True)) == [39] * 9
        assert keys_of(await table.latest()) == keys_of(await table.read([39]))
        assert ((await table.readers())["r"].lag, await table.length()) == (0, 4)
        await reader.remove()
        assert [each.name for each in await awaited.list_tables()] == [table.name]

    asyncio.run(main())


def test_a_cancelled_take_holds_nothing(store, queue):
    async def main():
        reader = await (await tw.AsyncStore(store).table("queue")).reader("r")
        entered = asyncio.Event()

        async def work():
            async with reader.take():
                entered.set()
                await asyncio.Event().wait()

        for is_in_the_block in (False, True):
            task = asyncio.create_task(work())
            await asyncio.sleep(0.03)
            if is_in_the_block:
                queue.add(row(0))
                await entered.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.sleep(0.03)

    asyncio.run(main())
    eventually(lambda: queue.readers()["r"].ready == 1)
