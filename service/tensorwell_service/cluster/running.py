"""A member with the threads that keep it one: its lease, its watch and its repairs."""

import time
from contextlib import suppress

from tensorwell_core.errors import Unavailable
from tensorwell_core.store.local import LocalStore
from tensorwell_service.chores import chore
from tensorwell_service.cluster import roster
from tensorwell_service.cluster.member import Member
from tensorwell_service.cluster.repair import Repairer
from tensorwell_service.settings import Settings

_PERIOD_SECONDS = 0.25
_START_SECONDS = 2.0


class RunningMember(Member):
    def __init__(self, store: LocalStore, settings: Settings) -> None:
        super().__init__(store, settings)
        self._repairer = Repairer(self)
        self._chores = [
            chore("cluster lease", self.presence.maintain, _PERIOD_SECONDS, self.presence.wake),
            chore("cluster watch", self.mirror.follow, _PERIOD_SECONDS, self.mirror.wake),
            chore(
                "cluster repair",
                self._repairer.work,
                _PERIOD_SECONDS,
                self.mirror.changed,
                rest_per_work=4,
            ),
        ]
        # A node that answers should count as a member, but local names must not wait for etcd.
        deadline = time.monotonic() + _START_SECONDS
        while self.id not in self.mirror.state.nodes and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        for janitor in self._chores:
            janitor.stop()
        if current := self.presence.current:
            with suppress(Unavailable):  # then the lease runs out by itself
                self.etcd.revoke(current.lease)
                roster.say_goodbye(self.etcd, self.itself, self.settings.replicas)
        self._repairer.resign()
        super().close()
