"""Samples, what they say about the targets, and their JSON form."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.cases import Comparison, Unit

Status = Literal["met", "missed", "absent", "failed", ""]


class Figures(NamedTuple):
    label: str
    median: float
    p99: float
    """By nearest rank, so with fewer than 100 samples it is the worst."""
    worst: float


@dataclass
class Result:
    name: str
    unit: Unit
    comparisons: list[Comparison]
    samples: dict[str, list[float]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    """Why each contestant that did not take part could not."""
    error: str | None = None

    def figures(self, label: str) -> Figures | None:
        if label not in self.samples:
            return None
        ordered = sorted(self.samples[label])
        p99 = ordered[math.ceil(len(ordered) * 99 / 100) - 1]
        return Figures(label, statistics.median(ordered), p99, ordered[-1])

    def verdicts(self) -> list["Verdict"]:
        return [self._judge(comparison) for comparison in self.comparisons]

    def _judge(self, comparison: Comparison) -> "Verdict":
        rivals = filter(None, map(self.figures, comparison.rivals))
        fastest = min(rivals, key=lambda rival: rival.median, default=None)
        return Verdict(self, comparison, self.figures(comparison.subject), fastest)


@dataclass(frozen=True)
class Verdict:
    result: Result
    comparison: Comparison
    subject: Figures | None
    rival: Figures | None

    @property
    def ratio(self) -> float | None:
        """How many times as fast as its fastest rival the subject is."""
        return self.rival.median / self.subject.median if self.subject and self.rival else None

    @property
    def amount(self) -> float | None:
        """What a limit is held against."""
        if not self.subject or (self.comparison.rivals and not self.rival):
            return None
        figure = self.subject.worst if self.comparison.worst else self.subject.median
        return figure - (self.rival.median if self.rival else 0)

    @property
    def absent(self) -> list[str]:
        everyone = (self.comparison.subject, *self.comparison.rivals)
        return [label for label in everyone if label in self.result.absent]

    @property
    def status(self) -> Status:
        """A target can be missed with a rival absent, but not met."""
        speedup, limit = self.comparison.speedup, self.comparison.limit
        if self.result.error:
            return "failed"
        if speedup is not None and self.ratio is not None and self.ratio < speedup:
            return "missed"
        if limit is not None and self.amount is not None and self.amount > limit:
            return "missed"
        if self.absent:
            return "absent"
        return "met" if self.comparison.has_target else ""


@dataclass
class Run:
    hardware: dict[str, str]
    partial: bool
    """Whether it was a quick run, or left some of a suite's cases out."""
    suites: dict[str, list[Result]] = field(default_factory=dict)

    @property
    def failures(self) -> list[Result]:
        return [result for results in self.suites.values() for result in results if result.error]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)), "utf-8")

    @staticmethod
    def load(path: Path) -> "Run":
        document = json.loads(path.read_text("utf-8"))
        run = Run(document["hardware"], document["partial"])
        for suite, results in document["suites"].items():
            for result in results:
                result["comparisons"] = [
                    Comparison(**each | {"rivals": tuple(each["rivals"])})
                    for each in result["comparisons"]
                ]
            run.suites[suite] = [Result(**result) for result in results]
        return run
