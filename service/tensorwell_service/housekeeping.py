"""What a running service does for its store, once a second."""

import asyncio
import itertools
import logging
import multiprocessing
import signal
import time

from tensorwell_core.errors import TensorwellError
from tensorwell_service.context import Service

_log = logging.getLogger("tensorwell")

_PERIOD_SECONDS = 1.0
_PRUNE_EVERY = 30


async def keep_house(service: Service) -> None:
    started, supervisor = time.monotonic(), multiprocessing.parent_process()
    for tick in itertools.count():
        if supervisor and not supervisor.is_alive():
            signal.raise_signal(signal.SIGTERM)  # or this worker would keep the port for ever
        # While no service ran, clients could not renew: they get a whole lease's time to do so.
        may_reap = time.monotonic() - started > service.settings.lease_seconds
        try:
            await asyncio.to_thread(_tidy, service, reap=may_reap, prune=tick % _PRUNE_EVERY == 0)
        except (TensorwellError, OSError) as error:
            _log.warning("housekeeping failed, and will try again: %s", type(error).__name__)
        await asyncio.sleep(_PERIOD_SECONDS)


def _tidy(service: Service, *, reap: bool, prune: bool) -> None:
    site = service.site
    if reap:
        site.leases.reap()
    if prune:
        site.receipts.prune()
    site.remind_if_untidy()
