"""What a running service does for its store, once a second."""

import asyncio
import itertools
import time

from tensorwell_core.store.site import Site
from tensorwell_service.context import Service
from tensorwell_service.logs import log

_PERIOD_SECONDS = 1.0
_PRUNE_EVERY = 30


async def keep_house(service: Service) -> None:
    lease_seconds = service.settings.lease_seconds
    serving_since = last_round = time.time()  # the clock of leases
    is_failing = False
    for round_number in itertools.count():
        # While no service ran, or this one was frozen, clients could not renew. They get a whole
        # lease's time to do so.
        now = time.time()
        if abs(now - last_round) > _PERIOD_SECONDS + max(lease_seconds / 2, _PERIOD_SECONDS):
            serving_since = now
        last_round = now
        reap, prune = now - serving_since > lease_seconds, round_number % _PRUNE_EVERY == 0
        try:
            await asyncio.to_thread(_tidy, service.site, reap=reap, prune=prune)
            is_failing = False
        except Exception:
            if not is_failing:
                log.warning("housekeeping failed, and will keep trying", exc_info=True)
            is_failing = True
        await asyncio.sleep(_PERIOD_SECONDS)


def _tidy(site: Site, *, reap: bool, prune: bool) -> None:
    if reap:
        site.leases.reap()
    if prune:
        site.receipts.prune()
    site.remind_if_untidy()
