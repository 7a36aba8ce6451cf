"""Keeping what a forked child inherited until it has a lease of its own.

Note [Heirs]
    A child inherits handles, and may first use them long after its parent has dropped them. So
    each fork makes a pipe. The parent puts off releasing what it held at the fork until the
    child's end closes: when the child has its own lease, or ends, or runs another program.
"""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress


class Heirs:
    def __init__(self) -> None:
        self._tickets_by_pipe: dict[int, frozenset[str]] = {}
        self._offered: dict[int, int] = {}
        """By thread, the child's end of the pipe of a fork that is under way."""
        self._owed: list[int] = []
        """This process's ends of its ancestors' pipes."""

    def before_fork(self, tickets: Iterable[str]) -> None:
        watched, self._offered[threading.get_ident()] = os.pipe()
        os.set_blocking(watched, False)
        self._tickets_by_pipe[watched] = frozenset(tickets)

    def after_fork_in_parent(self) -> None:
        with suppress(KeyError):
            os.close(self._offered.pop(threading.get_ident()))

    def after_fork_in_child(self) -> None:
        self._owed += self._offered.values()
        self._offered.clear()
        self.forget()

    def stand_alone(self) -> None:
        """Tell the ancestors that this process needs their holds no longer."""
        while self._owed:
            os.close(self._owed.pop())

    def look_in(self) -> bool:
        """Forget those who stand alone. Says whether any are left."""
        for pipe in list(self._tickets_by_pipe):
            with suppress(BlockingIOError):
                os.read(pipe, 1)
                del self._tickets_by_pipe[pipe]
                os.close(pipe)
        return bool(self._tickets_by_pipe)

    def unneeded(self, tickets: list[str]) -> list[str]:
        for needed in list(self._tickets_by_pipe.values()):
            tickets = [ticket for ticket in tickets if ticket not in needed]
        return tickets

    def forget(self) -> None:
        while self._tickets_by_pipe:
            os.close(self._tickets_by_pipe.popitem()[0])
