"""Scoring trials, and the bounds at which later ones are pruned."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from pcode.experiments.sweep.tasks import Cutoff
from pcode.experiments.tune.search import Point
from pcode.runs.folder import Row

TAIL = 0.1  # the closing share of a trial over which its score is averaged, since one evaluation is noisy
LOOKS = (0.1, 0.2, 0.4, 0.6)  # shares of the budget from which a new bound holds
LAST_LOOK = 0.8
LEADERS = 4  # a trial is pruned when it is behind all of the best few


@dataclass(frozen=True)
class Criterion:
    axis: str  # that of the budget
    metric: str
    sign: int = 1  # −1 if higher is better


@dataclass
class Trial:
    """Values are of sign·metric, so lower is better."""

    point: Point
    flags: dict[str, Any]  # the point, as values of flags
    seed: int
    status: str = "failed"  # or finished, pruned or diverged
    error: str = ""
    spent: np.ndarray = field(default_factory=lambda: np.zeros(1))  # at each evaluation
    values: np.ndarray = field(default_factory=lambda: np.full(1, math.inf))
    repeats: list["Trial"] = field(default_factory=list)  # on other seeds

    def record(self, status: str, rows: list[Row], criterion: Criterion, cutoff: Cutoff | None) -> None:
        self.spent = np.array([row[criterion.axis] for row in rows], float)
        self.values = np.array([criterion.sign * row[criterion.metric] for row in rows])
        is_pruned = cutoff is not None and cutoff.cuts(rows[-1])
        has_diverged = status == "diverged" or not np.isfinite(self.values[-1])
        self.status = "diverged" if has_diverged else "pruned" if is_pruned else "finished"

    @property
    def score(self) -> float:
        """The mean over its seeds; infinite unless it finished on all."""
        return fmean(trial.own_score for trial in (self, *self.repeats))

    @property
    def is_sound(self) -> bool:
        return math.isfinite(self.score)

    @property
    def own_score(self) -> float:
        if self.status != "finished":
            return math.inf
        return float(self.values[self.spent >= (1 - TAIL) * self.spent[-1]].mean())

    def rank(self) -> tuple[float, bool, float, float]:
        """Of those that did not finish, the longer a trial lasted the better."""
        return self.score, self.status != "pruned", -self.spent[-1], float(np.nan_to_num(self.values[-1], nan=math.inf))


def cutoff_after(trials: list[Trial], criterion: Criterion) -> Cutoff | None:
    leaders = sorted((trial for trial in trials if trial.is_sound), key=Trial.rank)[:LEADERS]
    if len(leaders) < 2:
        return None
    budget = max(float(trial.spent[-1]) for trial in leaders)
    bounds = [
        (share * budget, max(_worst(trial, share * budget, until * budget) for trial in leaders))
        for share, until in zip(LOOKS, (*LOOKS[1:], LAST_LOOK), strict=True)
    ]
    return Cutoff(criterion.axis, criterion.metric, criterion.sign, (*bounds, (LAST_LOOK * budget, math.inf)))


def _worst(trial: Trial, start: float, end: float) -> float:
    first, last = np.searchsorted(trial.spent, [start, end], side="right")
    return float(trial.values[max(0, first - 1) : last].max())
