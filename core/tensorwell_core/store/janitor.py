"""A thread that runs only while there is something to tidy, so that no server is needed."""

import os
import threading
import time
from collections.abc import Callable

from tensorwell_core.errors import OutOfMemory, TensorwellError, Timeout

_PERIOD_SECONDS = 1.0
# A round probes every temporary, so where there are thousands it comes less often.
_LONGEST_PERIOD_SECONDS = 10.0
_REST_PER_WORK = 20


class Janitor:
    def __init__(self, tidy: Callable[[], bool]) -> None:
        """`tidy` says whether it will be needed again."""
        self._tidy = tidy
        self._pid: int | None = None  # where the thread runs: a forked child has none
        self._reminded = False
        self._stop = threading.Event()

    def remind(self) -> None:
        self._reminded = True
        if self._pid != os.getpid():
            try:
                self._pid, self._stop = os.getpid(), threading.Event()
                threading.Thread(
                    None, self._work, "tensorwell-janitor", (self._stop,), daemon=True
                ).start()
            except BaseException as error:
                self._pid = None
                if not isinstance(error, RuntimeError):  # no thread is to be had now
                    raise

    def stop(self) -> None:
        if self._pid == os.getpid():
            self._stop.set()
        self._pid = None

    def _work(self, stop: threading.Event) -> None:
        period = _PERIOD_SECONDS
        while not stop.wait(period):
            self._reminded = False
            started = time.thread_time()
            try:
                needed = self._tidy()
            except (Timeout, OutOfMemory):
                needed = True
            except (TensorwellError, OSError):  # the directory is gone; the next call will say so
                needed = False
            rest = (time.thread_time() - started) * _REST_PER_WORK
            period = min(max(rest, _PERIOD_SECONDS), _LONGEST_PERIOD_SECONDS)
            if not (needed or stop.is_set()):
                self._pid = None
                if self._reminded:
                    self.remind()
                return
