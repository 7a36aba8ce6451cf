"""The description of a benchmark. Nothing here starts or measures anything."""

import importlib.util
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeAlias, TypeVar

from benchmarks.processes import Place
from benchmarks.trials import Trial

Client_co = TypeVar("Client_co", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")

Unit: TypeAlias = Literal["seconds", "bytes"]
Opener: TypeAlias = Callable[[], AbstractContextManager[T]]
"""Opens a client. It is pickled, and called in the contestant's process."""
Workload: TypeAlias = Callable[..., Iterator[Trial]]


@dataclass(frozen=True)
class System(Generic[Client_co]):
    """Something to measure. `serve` runs its servers, if it has any, for as long as it is open."""

    label: str
    serve: Callable[[Place], AbstractContextManager[Opener[Client_co]]]
    modules: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    spin_seconds: float = 0.0
    """How long its threads stay busy after a call, which the next contestant must not pay for."""

    def missing(self) -> list[str]:
        """What it needs that is not installed."""
        modules = [name for name in self.modules if importlib.util.find_spec(name) is None]
        return modules + [name for name in self.programs if shutil.which(name) is None]

    def doing(
        self,
        workload: Callable[Concatenate[Client_co, P], Iterator[Trial]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> "Contestant":
        return Contestant(self.label, self, partial(_with_client, workload, args, kwargs))

    def unstarted(self) -> "System[Place]":
        """For a workload that starts the system itself: its client is just a place to do so."""
        return System(self.label, no_server, self.modules, self.programs, self.spin_seconds)

    def opened_by_workload(self) -> "System[Opener[Client_co]]":
        """For a workload that opens clients itself, in processes that it starts."""
        return System(self.label, _OpenerOf(self), self.modules, self.programs, self.spin_seconds)


@dataclass(frozen=True)
class _OpenerOf(Generic[T]):
    """A value rather than a closure, so that equal systems share their server."""

    system: System[T]

    @contextmanager
    def __call__(self, place: Place) -> Iterator[Opener[Opener[T]]]:
        with self.system.serve(place) as opener:
            yield handing(opener)


def handing(value: T) -> Opener[T]:
    """For a client that needs no opening."""
    return partial(_as_it_is, value)


def _as_it_is(value: T) -> AbstractContextManager[T]:
    return nullcontext(value)


def no_server(place: Place) -> AbstractContextManager[Opener[Place]]:
    return nullcontext(handing(place))


def _with_client(
    workload: Workload, args: tuple[Any, ...], kwargs: dict[str, Any], client: object
) -> Iterator[Trial]:
    return workload(client, *args, **kwargs)


@dataclass(frozen=True)
class Contestant:
    label: str
    system: System[Any]
    workload: Workload

    def called(self, label: str) -> "Contestant":
        return replace(self, label=label)


@dataclass(frozen=True)
class Comparison:
    """One contestant against the fastest of its rivals. Without a target, it only informs."""

    subject: str
    rivals: tuple[str, ...] = ()
    speedup: float | None = None
    """The target: the least that the rival's median divided by the subject's may be."""
    limit: float | None = None
    """The target: the most that the subject's figure may be, beyond the rival's if it has one."""
    worst: bool = False
    """Whether the limit holds for every sample, rather than for the median."""

    @property
    def has_target(self) -> bool:
        return self.speedup is not None or self.limit is not None


@dataclass(frozen=True)
class Pace:
    """In each round every contestant has one turn: at least one call, and more within bounds."""

    rounds: int = 11
    seconds: float = 0.04
    calls: int = 500

    def hurried(self) -> "Pace":
        return Pace(min(self.rounds, 2), self.seconds / 4, self.calls)


@dataclass(frozen=True)
class Case:
    name: str
    contestants: Sequence[Contestant]
    comparisons: Sequence[Comparison]
    pace: Pace = Pace()
    unit: Unit = "seconds"
    memory: int = 0
    """The free memory without which it is skipped."""

    def __post_init__(self) -> None:
        if len(set(labels(self.contestants))) < len(self.contestants):
            raise ValueError(f"two contestants of {self.name!r} have the same label")


def labels(contestants: Sequence[Contestant]) -> tuple[str, ...]:
    return tuple(contestant.label for contestant in contestants)


def race(
    name: str, ours: Contestant, rivals: Sequence[Contestant], speedup: float | None, **options: Any
) -> Case:
    """A case in which `ours` should be `speedup` times as fast as the fastest rival."""
    comparison = Comparison(ours.label, labels(rivals), speedup)
    return Case(name, [ours, *rivals], [comparison], **options)


def bounded(
    name: str, ours: Contestant, limit: float, *, worst: bool = False, **options: Any
) -> Case:
    """A case in which `ours`, alone, should stay within `limit`."""
    return Case(name, [ours], [Comparison(ours.label, limit=limit, worst=worst)], **options)
