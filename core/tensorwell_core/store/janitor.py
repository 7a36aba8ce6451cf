"""A thread that runs only while there is something to tidy, so that no server is needed."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from tensorwell_core.errors import OutOfMemory, TensorwellError, Timeout

_PERIOD_SECONDS = 1.0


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
            self._pid, self._stop = os.getpid(), threading.Event()
            thread = threading.Thread(
                None, self._work, "tensorwell-janitor", (self._stop,), daemon=True
            )
            with suppress(RuntimeError):  # the interpreter is exiting
                thread.start()

    def stop(self) -> None:
        if self._pid == os.getpid():
            self._stop.set()
        self._pid = None

    def _work(self, stop: threading.Event) -> None:
        while not stop.wait(_PERIOD_SECONDS):
            self._reminded = False
            try:
                needed = self._tidy()
            except (Timeout, OutOfMemory):
                continue
            except (TensorwellError, OSError):  # the directory is gone; the next call will say so
                needed = False
            if not needed:
                self._pid = None
                if self._reminded:
                    self.remind()
                return
