"""What a running service does for its store, once a second."""

import asyncio
import time

from tensorwell_core.store.local import LocalStore
from tensorwell_service.context import Service
from tensorwell_service.logs import log

_PERIOD_SECONDS = 1.0


async def keep_house(service: Service) -> None:
    lease_seconds = service.settings.lease_seconds
    serving_since = last_round = time.time()  # the clock of leases
    is_failing = False
    while True:
        # While no service ran, or this one was frozen, clients could not renew. They get a whole
        # lease's time to do so.
        now = time.time()
        if abs(now - last_round) > _PERIOD_SECONDS + max(lease_seconds / 2, _PERIOD_SECONDS):
            serving_since = now
        last_round = now
        reap = now - serving_since > lease_seconds
        try:
            _end_revoked(service)
            await asyncio.to_thread(_tidy, service.store, reap=reap)
            is_failing = False
        except Exception:
            if not is_failing:
                log.warning("housekeeping failed, and will keep trying", exc_info=True)
            is_failing = True
        await asyncio.sleep(_PERIOD_SECONDS)


def _end_revoked(service: Service) -> None:
    for connection in list(service.connections):
        if connection.serving and service.has_ended(connection.serving.scope):
            connection.transport.abort()


def _tidy(store: LocalStore, *, reap: bool) -> None:
    if reap:
        store.leases.reap()
    store.remind_if_untidy()
