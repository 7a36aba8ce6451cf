"""A re-entrant lock for `with`, which Ctrl-C cannot leave locked."""

import sys
from _thread import RLock
from contextlib import suppress

if sys.version_info[:2] == (3, 14):  # only there can it land between `__enter__` and the block

    class Mutex(RLock):
        def __enter__(self) -> bool:
            try:
                return self.acquire()
            except BaseException:
                with suppress(RuntimeError):  # it was still waiting
                    self.release()
                raise

else:
    Mutex = RLock
