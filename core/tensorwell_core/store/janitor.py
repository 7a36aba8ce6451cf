"""A thread that runs only while there is something to tidy, so that no server is needed."""

import os
import threading
import time
from collections.abc import Callable

from tensorwell_core.errors import OutOfMemory, TensorwellError, Timeout

_PERIOD_SECONDS = 1.0
# A round probes every temporary, so where there are thousands it comes less often.
_LONGEST_REST_SECONDS = 10.0
_REST_PER_WORK = 20


class Janitor:
    def __init__(
        self,
        tidy: Callable[[], bool],
        period: float | None = None,
        wake: threading.Event | None = None,
        rest_per_work: float = _REST_PER_WORK,
    ) -> None:
        """`tidy` says whether it will be needed again. Setting `wake` cuts a period short."""
        self._tidy, self._period, self._wake = tidy, period, wake
        self._rest_per_work = rest_per_work
        self._pid: int | None = None  # where the thread runs: a forked child has none
        self._reminded = False
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._pid == os.getpid()

    def remind(self) -> None:
        self._reminded = True
        if not self.is_running:
            try:
                self._pid, self._stop = os.getpid(), threading.Event()
                thread = threading.Thread(
                    None, self._work, "tensorwell-janitor", (self._stop,), daemon=True
                )
                thread.start()
                self._thread = thread
            except BaseException as error:
                self._pid = None
                if not isinstance(error, RuntimeError):  # no thread is to be had now
                    raise

    def stop(self, seconds: float = 0) -> None:
        """It waits that long for a round in progress."""
        if self.is_running:
            self._stop.set()
            if self._thread and self._thread is not threading.current_thread():
                self._thread.join(seconds)
        self._pid = None

    def _work(self, stop: threading.Event) -> None:
        rest = 0.0
        while not self._pause(stop, rest):
            self._reminded = False
            started = time.thread_time()
            try:
                needed = self._tidy()
            except (Timeout, OutOfMemory):
                needed = True
            except (TensorwellError, OSError):  # the directory is gone; the next call will say so
                needed = False
            rest = min((time.thread_time() - started) * self._rest_per_work, _LONGEST_REST_SECONDS)
            if not (needed or stop.is_set()):
                self._pid = None
                if self._reminded:
                    self.remind()
                return

    def _pause(self, stop: threading.Event, rest: float) -> bool:
        """Says whether it was stopped."""
        period = self._period or _PERIOD_SECONDS
        if self._wake is None:
            return stop.wait(max(rest, period))
        if not stop.wait(rest):
            self._wake.wait(period)
            self._wake.clear()
        return stop.is_set()
