"""Several processes on one socket.

They are forked, so they start at once, share the memory of the imports and inherit the tally.
"""

import ctypes
import multiprocessing
import os
import signal
import socket
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from tensorwell_core.errors import Unavailable
from tensorwell_service.logs import fields, log
from tensorwell_service.worker import STARTUP_FAILURE, Worker

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 3
_RESTART_PAUSE_SECONDS = 0.1


def supervise(server: Worker, count: int, listener: socket.socket, drain_seconds: float) -> None:
    """Keep `count` copies of `server` running, until a signal tells ours to exit."""
    workers: list[BaseProcess] = []
    signalled, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(alarm)
    try:
        while not server.should_exit:
            for dead in [worker for worker in workers if not worker.is_alive()]:
                workers.remove(dead)
                if dead.exitcode == STARTUP_FAILURE:
                    raise Unavailable("a worker could not start; the log says why")
                log.error("replacing a worker", extra=fields(worker=dead.pid, exit=dead.exitcode))
            while len(workers) < count:
                workers.append(_fork(server, listener))
            wait([signalled, *(worker.sentinel for worker in workers)])
            wait([signalled], _RESTART_PAUSE_SECONDS)
    finally:
        listener.close()  # or new connections would queue for nobody
        _stop(workers, time.monotonic() + drain_seconds + _GRACE_SECONDS)


def _fork(server: Worker, listener: socket.socket) -> BaseProcess:
    supervisor = os.getpid()

    def run() -> None:
        signal.set_wakeup_fd(-1)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # an orphan would keep the port
        if os.getppid() == supervisor:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            server.run(listener)

    worker = multiprocessing.get_context("fork").Process(target=run)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Python drops a new child's signals
    worker.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return worker


def _stop(workers: list[BaseProcess], deadline: float) -> None:
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
        worker.kill()
        worker.join()
