"""Work that a service repeats for as long as it runs."""

import logging
import threading
from collections.abc import Callable

from tensorwell_core.errors import TensorwellError
from tensorwell_core.store.janitor import Janitor

_log = logging.getLogger("tensorwell")


def chore(
    name: str,
    task: Callable[[], object],
    period: float,
    wake: threading.Event | None = None,
    rest_per_work: float = 0,
) -> Janitor:
    """Start repeating a task. It outlives every failure, and logs one only when it is new."""
    problem = None

    def attempt() -> bool:
        nonlocal problem
        try:
            task()
            problem = None
        except Exception as error:
            if problem != (problem := str(error)) and janitor.is_running:
                is_bug = not isinstance(error, TensorwellError)
                _log.warning("%s: %s", name, error, exc_info=is_bug)
        return True

    janitor = Janitor(attempt, period, wake, rest_per_work)
    janitor.remind()
    return janitor
