import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwell_core.errors import InvalidArgument
from tensorwell_core.kernels import parallel

PRELUDE = """
import atexit, os, threading
from tensorwell_core.kernels import parallel

def meet():
    barrier = threading.Barrier(3, timeout=30)
    parallel.run(lambda index: barrier.wait(), 3)
"""


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setenv("TENSORWELL_THREADS", "3")


def output_of(script):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    return done.stdout + done.stderr


def test_thread_count(monkeypatch):
    assert parallel.thread_count() == 3
    monkeypatch.delenv("TENSORWELL_THREADS")
    assert 1 <= parallel.thread_count() <= os.cpu_count()


@pytest.mark.parametrize("setting", ["0", "-1", "many", "100000"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("TENSORWELL_THREADS", setting)
    with pytest.raises(InvalidArgument, match="TENSORWELL_THREADS"):
        parallel.thread_count()


@pytest.mark.parametrize("count", [0, 1, 2, 2500])
def test_each_task_runs_once(count):
    seen = []
    parallel.run(seen.append, count)
    assert sorted(seen) == list(range(count))
    assert list(parallel.results(str, count)) == list(map(str, range(count)))


def test_nested_jobs_from_many_threads():
    def total(_):
        return sum(parallel.results(lambda row: sum(parallel.results(int, row)), 20))

    with ThreadPoolExecutor(6) as callers:
        assert set(callers.map(total, range(30))) == {sum(sum(range(row)) for row in range(20))}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_waits_for_running_tasks(error, in_caller):
    barrier, caller = threading.Barrier(3, timeout=30), threading.get_ident()
    finished = []

    def task(index):
        barrier.wait()
        if (threading.get_ident() == caller) == in_caller:
            raise error
        time.sleep(0.05)
        finished.append(index)

    with pytest.raises(error):
        parallel.run(task, 3)
    assert len(finished) == (2 if in_caller else 1)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_an_interrupt_while_waiting_waits_on():
    script = """
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
barrier, finished = threading.Barrier(2, timeout=30), []

def task(index):
    barrier.wait()
    if threading.current_thread() is not threading.main_thread():
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        finished.append(index)

try:
    parallel.run(task, 2)
except KeyboardInterrupt:
    print(len(finished))
"""
    assert output_of(script) == "1\n"


def test_the_pool_lets_go_of_a_finished_task():
    def task(index):
        pass

    reference = weakref.ref(task)
    parallel.run(task, 3)
    del task
    assert reference() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_helpers_of_its_own():
    script = "meet()\nif os.fork():\n    os.wait()\nelse:\n    meet()\n    print('met')"
    assert output_of(script) == "met\n"


@pytest.mark.parametrize("before", ["", "meet()"])
def test_jobs_finish_at_exit(before):
    script = f"""
{before}
class Late:
    def __del__(self, results=parallel.results):
        print(sum(results(int, 5)))

atexit.register(Late.__del__, None)
late = Late()
"""
    assert output_of(script).split() == ["10"] * 2
