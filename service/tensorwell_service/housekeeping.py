"""What a running service does for its store, once a second."""

import asyncio
import time

from tensorwell_core.store.janitor import Janitor
from tensorwell_service.chores import chore
from tensorwell_service.connection import Connection
from tensorwell_service.service import Service

_PERIOD_SECONDS = 1.0


def keep_house(
    service: Service, connections: set[Connection], loop: asyncio.AbstractEventLoop
) -> Janitor:
    lease_seconds = service.settings.lease_seconds
    serving_since = last_round = time.time()  # the clock of leases

    def note_that_the_loop_runs(now: float) -> None:
        nonlocal last_round
        last_round = now

    def tidy() -> None:
        nonlocal serving_since
        # While no service ran, or this one was frozen, clients could not renew. They get a whole
        # lease's time to do so.
        now = time.time()
        if abs(now - last_round) > _PERIOD_SECONDS + max(lease_seconds / 2, _PERIOD_SECONDS):
            serving_since = now
        loop.call_soon_threadsafe(note_that_the_loop_runs, now)
        for connection in connections.copy():
            if (serving := connection.serving) and serving.has_lapsed:
                loop.call_soon_threadsafe(connection.break_off, serving)
        if now - serving_since > lease_seconds:
            service.store.leases.reap()
        service.store.remind_if_untidy()

    return chore("housekeeping", tidy, _PERIOD_SECONDS)
