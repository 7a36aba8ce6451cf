"""One worker process's state. All that matters is in the store's directory."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

from tensorwell_core.handle import Handle
from tensorwell_core.rights import Rights
from tensorwell_core.store.engine import Engine
from tensorwell_service.metrics.meter import Meter
from tensorwell_service.metrics.tables import Tables
from tensorwell_service.metrics.tally import Tally
from tensorwell_service.settings import Settings
from tensorwell_service.tokens import Tokens

if TYPE_CHECKING:
    from tensorwell_service.cluster.member import Member

_THREADS = 64
_MAPPED_SECONDS = 0.005


class Service:
    def __init__(self, settings: Settings, tally: Tally) -> None:
        self.settings = settings
        self.tally = tally
        self.engine = Engine.open(settings.dir, deterministic=settings.deterministic)
        self.store = self.engine.store
        self.tokens = Tokens(self.store)
        self.meter, self.table_meter = Meter(self.store), Meter(Tables(self.engine))
        self.engine_for = lru_cache(maxsize=256)(self._new_engine)
        self.mapped: dict[int, object] = {}
        """Pins by storage id. See `keep_mapped`."""
        self.cluster: Member | None = None
        if settings.etcd:
            self._join_cluster()
        self.calls = ThreadPoolExecutor(_THREADS, "tensorwell-call")
        # Or two nodes whose threads all wait for each other could not answer each other.
        self.peer_calls = ThreadPoolExecutor(_THREADS, "tensorwell-peer")

    def keep_mapped(self, handle: Handle) -> None:
        """For a moment, since a storage that was just written is often written again.

        Nobody may notice: so only while its writer's lease holds it anyway. Whatever could free a
        storage first clears `mapped`.
        """
        if not self.mapped:
            asyncio.get_running_loop().call_later(_MAPPED_SECONDS, self.mapped.clear)
        self.mapped[handle.storage.id] = handle.storage.keeper

    def close(self) -> None:
        for threads in (self.calls, self.peer_calls):
            threads.shutdown(wait=False, cancel_futures=True)
        self.engine.close()

    def _new_engine(self, rights: Rights, deterministic: bool | None) -> Engine:
        deterministic, mounts = self.engine.is_deterministic(deterministic), self.engine.mounts
        return Engine(self.store, deterministic=deterministic, rights=rights, mounts=mounts)

    def _join_cluster(self) -> None:
        """A service on its own starts sooner without these imports."""
        from tensorwell_service.cluster import namespace, running

        self.cluster = running.RunningMember(self.store, self.settings)
        self.engine.mounts = (namespace.ClusterNamespace(self.cluster),)
