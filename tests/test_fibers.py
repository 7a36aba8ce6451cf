"""Blocking code on an event loop."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial

import pytest

from tensorwell_core import fibers


def test_outside_a_fiber_everything_blocks_in_place():
    assert not fibers.is_awaited()
    assert fibers.off_loop(threading.get_ident) == threading.get_ident()
    assert not fibers.wait_for(Future(), 0.001)


def test_a_call_runs_on_the_loop_with_its_context_and_leaves_it_only_when_asked():
    variable = ContextVar("variable")

    def work():
        return threading.get_ident(), fibers.off_loop(
            lambda: (threading.get_ident(), variable.get())
        )

    async def main():
        variable.set(7)
        here, (there, seen) = await fibers.call(work)
        assert here == threading.get_ident() != there
        assert seen == 7
        with pytest.raises(ZeroDivisionError):
            await fibers.call(lambda: fibers.off_loop(lambda: 1 / 0))

    asyncio.run(main())


def test_many_calls_wait_with_no_thread():
    async def main():
        future, threads = Future(), threading.active_count()
        waiting = asyncio.gather(
            *(fibers.call(partial(fibers.wait_for, future, None)) for _ in range(500))
        )
        assert not await fibers.call(partial(fibers.wait_for, future, 0.01))
        assert threading.active_count() <= threads
        future.set_result(None)
        assert all(await waiting)

    asyncio.run(main())


def test_a_cancelled_call_finishes_its_work_but_not_its_waits():
    released, ended, steps = threading.Event(), Future(), []

    def work():
        fibers.off_loop(released.wait)
        steps.append("worked")
        try:
            fibers.wait_for(Future(), None)
        except fibers.Interrupted:
            ended.set_result(None)

    async def main():
        task = asyncio.create_task(fibers.call(work))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert not steps
        released.set()
        await asyncio.wrap_future(ended)
        assert steps == ["worked"]

    asyncio.run(main())


def test_a_wait_ends_when_told_and_the_next_call_is_not_affected():
    async def main():
        until = asyncio.get_running_loop().create_future()
        until.get_loop().call_soon(until.set_result, None)
        with pytest.raises(fibers.Interrupted):
            await fibers.call(partial(fibers.wait_for, Future(), None), until)
        assert not await fibers.call(partial(fibers.wait_for, Future(), 0.001))

    asyncio.run(main())


def test_fibers_that_are_not_kept_are_freed():
    seen = []

    def work():
        seen.append(weakref.ref(fibers.getcurrent()))
        fibers.sleep(0.001)

    async def main():
        await asyncio.gather(*(fibers.call(work) for _ in range(100)))

    asyncio.run(main())
    gc.collect()
    assert sum(fiber() is not None for fiber in seen) <= 16


def test_calls_that_never_wait_still_let_other_tasks_run():
    async def main():
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(1000):
            await fibers.call(int)
        assert other.done()

    asyncio.run(main())


def test_each_wait_has_its_own_deadline_whatever_came_before():
    def wait(seconds, ended_after=None):
        future = Future()
        if ended_after is not None:
            asyncio.get_running_loop().call_later(ended_after, future.set_result, None)
        return fibers.wait_for(future, seconds)

    for _ in range(2):  # the same fiber, on another loop
        assert asyncio.run(fibers.call(partial(wait, 5, 0)))
        assert asyncio.run(
            fibers.call(lambda: [wait(600, 0), wait(0.01), wait(600, 0.03), wait(0.01)])
        ) == [True, False, True, False]
