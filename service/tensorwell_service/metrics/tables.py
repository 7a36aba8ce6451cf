"""How full the tables are, all together: /metrics needs no token, so it gives no names."""

from contextlib import suppress
from dataclasses import dataclass

from tensorwell_core.errors import NotFound, Timeout
from tensorwell_core.limits import MAX_PAGE_LENGTH
from tensorwell_core.store.engine import Engine
from tensorwell_core.table.operations import Status


@dataclass(slots=True)
class TableTotals:
    tables: int = 0
    rows: int = 0
    greatest_lag: int = 0


@dataclass(frozen=True)
class Tables:
    engine: Engine

    def usage(self) -> TableTotals:
        totals, after = TableTotals(), ""
        local = Engine(self.engine.store)  # a cluster has no tables, and etcd may be away
        while page := local.page("", after, MAX_PAGE_LENGTH, "table"):
            for handle in page:
                totals.tables += 1
                with suppress(NotFound, Timeout):  # it is gone, or a stopped process has its lock
                    status = self.engine.run(Status(table=handle))
                    totals.rows += status.length
                    lags = (reader.lag for reader in status.readers.values())
                    totals.greatest_lag = max((totals.greatest_lag, *lags))
            after = str(page[-1].name)
        return totals
