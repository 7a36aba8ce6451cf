"""How a call on a table waits for other processes."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tensorwell_core.errors import Timeout

if TYPE_CHECKING:
    from tensorwell_core.table.bell import Bell

T = TypeVar("T")


class Wish(NamedTuple):
    """What a call waits for."""

    reason: str
    bell: "Bell"
    value: int

    def timed_out(self) -> Timeout:
        return Timeout(f"the time ran out, and {self.reason}")


class Unready(Exception):
    """A call would have to wait, and has changed nothing.

    It is made under the table's lock, so that no change can come between looking and listening.
    """

    def __init__(self, reason: str, bell: "Bell") -> None:
        self.wish = Wish(reason, bell, bell.listen())

    def outlast(
        self, attempt: Callable[[], T], timeout: float | None, check_open: Callable[[], None]
    ) -> T:
        """Sleep, and try again, until the call succeeds or its time is up."""
        wish, deadline = self.wish, time.monotonic() + (math.inf if timeout is None else timeout)
        while (left := deadline - time.monotonic()) > 0:
            wish.bell.sleep(wish.value, left)
            check_open()
            try:
                return attempt()
            except Unready as again:
                wish = again.wish
        raise wish.timed_out() from None
