"""How samples are taken. A sample is seconds or bytes, and less is always better."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol


class Trial(Protocol):
    def warm_up(self, seconds: float, calls: int) -> None: ...

    def turn(self, seconds: float, calls: int) -> list[float]:
        """At least one sample, and more until the seconds or the calls are used up."""

    def verify(self) -> None:
        """Raise `WrongBytes` unless the work gives the right result."""


@dataclass
class Timed:
    """A call under the clock. Letting go of its result is timed too; `prepare` is not."""

    call: Callable[[], Any]
    check: Callable[[Any], object]
    prepare: Callable[[], object] = lambda: None

    def warm_up(self, seconds: float, calls: int) -> None:
        self.verify()
        self.turn(seconds, calls)

    def turn(self, seconds: float, calls: int) -> list[float]:
        call, samples, deadline = self.call, [], perf_counter() + seconds
        while True:
            self.prepare()
            start = perf_counter()
            call()
            end = perf_counter()
            samples.append(end - start)
            if end >= deadline or len(samples) >= calls:
                return samples

    def verify(self) -> None:
        self.prepare()
        self.check(self.call())


@dataclass
class Awaited(Timed):
    """`Timed` on a running event loop, for a call whose result may have to be awaited."""

    loop: asyncio.Runner = field(kw_only=True)

    def turn(self, seconds: float, calls: int) -> list[float]:
        return self.loop.run(self._turn(seconds, calls))

    def verify(self) -> None:
        self.prepare()
        self.check(self.loop.run(self._call()))

    async def _call(self) -> Any:
        result = self.call()
        return await result if inspect.iscoroutine(result) else result

    async def _turn(self, seconds: float, calls: int) -> list[float]:
        samples, deadline = [], perf_counter() + seconds
        while True:
            self.prepare()
            start = perf_counter()
            await self._call()
            end = perf_counter()
            samples.append(end - start)
            if end >= deadline or len(samples) >= calls:
                return samples


@dataclass
class Probed:
    """A figure that no clock around a call can give. `take` checks its own bytes every time."""

    take: Callable[[], float]

    def warm_up(self, seconds: float, calls: int) -> None:
        pass

    def turn(self, seconds: float, calls: int) -> list[float]:
        deadline = perf_counter() + seconds
        samples = [self.take()]
        while perf_counter() < deadline and len(samples) < calls:
            samples.append(self.take())
        return samples

    def verify(self) -> None:
        pass
