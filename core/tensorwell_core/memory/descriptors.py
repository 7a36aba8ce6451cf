"""Descriptors that carry a lock. A forked child closes its copies, or the lock would outlive us."""

import os

_open: set[int] = set()


def open_file(path: str, flags: int = os.O_RDWR, mode: int = 0o600) -> int:
    fd = os.open(path, flags, mode)
    _open.add(fd)
    return fd


def close(fd: int) -> None:
    if fd in _open:
        _open.remove(fd)
        os.close(fd)


def _close_inherited() -> None:
    while _open:
        os.close(_open.pop())


os.register_at_fork(after_in_child=_close_inherited)
