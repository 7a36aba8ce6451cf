"""Open files that carry a lock, and so must not outlive their use.

Note [Interrupts]
    Ctrl-C can raise on entry to any Python function and after any call, which includes the
    `__exit__` or `__del__` that was about to let go of a lock. So files and mappings belong to
    objects whose clean-up runs no Python code, and the engine clears the frames of an
    interrupted call, which drops them even if the traceback is kept.
"""

import errno
import os
from functools import partial
from io import FileIO
from weakref import ref

from tensorwell_core.errors import OutOfMemory
from tensorwell_core.mutex import Mutex

_private = partial(os.open, mode=0o600)
_files: set[ref[FileIO]] = set()
_opening = Mutex()


class File(FileIO):
    """It is meant to be closed by being dropped, so that gives no warning."""

    __slots__ = ()
    __del__ = FileIO.close


def open_file(path: str, *, create: bool = False, mode: str = "r+") -> FileIO:
    """A forked child closes its copy, or our locks would last as long as the child."""
    try:
        with _opening:
            file = File(path, "x+", opener=_private) if create else File(path, mode)
            _files.add(ref(file, _files.discard))
    except OSError as error:
        check_exhaustion(error)
        raise
    return file


def bequeath(file: FileIO) -> None:
    """Let a forked child keep its copy after all: it inherits the handle that this pins."""
    _files.discard(ref(file))


def check_exhaustion(error: OSError) -> None:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise OutOfMemory(
            "this process cannot open another file: close some, or raise `ulimit -n`"
        ) from None


def _close_inherited() -> None:
    _opening.release()
    for reference in list(_files):
        if file := reference():
            file.close()


os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_close_inherited
)
