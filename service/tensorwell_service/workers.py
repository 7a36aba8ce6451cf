"""Several processes on one socket.

They are forked, so they start at once, share the memory of the imports and inherit the tally.
"""

import ctypes
import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from uvicorn.config import STARTUP_FAILURE

from tensorwell_core.errors import Unavailable
from tensorwell_service.logs import fields, log

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 3
_RESTART_PAUSE_SECONDS = 0.1


def supervise(
    work: Callable[[], None], count: int, listener: socket.socket, drain_seconds: float
) -> None:
    """Keep `count` processes at `work`, until a signal's handler raises."""
    workers: list[BaseProcess] = []
    try:
        while True:
            # A signal between a fork and the append would leave a worker that nobody stops.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            while len(workers) < count:
                workers.append(_fork(work))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            wait([worker.sentinel for worker in workers])
            time.sleep(_RESTART_PAUSE_SECONDS)
            for dead in [worker for worker in workers if not worker.is_alive()]:
                workers.remove(dead)
                if dead.exitcode == STARTUP_FAILURE:
                    raise Unavailable("a worker could not start; the log says why")
                log.error("replacing a worker", extra=fields(worker=dead.pid, exit=dead.exitcode))
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        listener.close()  # or new connections would queue for nobody
        _stop(workers, time.monotonic() + drain_seconds + _GRACE_SECONDS)


def _fork(work: Callable[[], None]) -> BaseProcess:
    supervisor = os.getpid()

    def run() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # an orphan would keep the port
        if os.getppid() == supervisor:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            work()

    worker = multiprocessing.get_context("fork").Process(target=run)
    worker.start()
    return worker


def _stop(workers: list[BaseProcess], deadline: float) -> None:
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
        worker.kill()
        worker.join()
