"""Which values to try next. It depends only on the trials so far, so a search that starts again repeats itself."""

import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pcode.optim.search import Range

ROUND = 4  # trials proposed together, however many can run at once
OPENING = 2  # rounds before the leader is first repeated
FIRST_RADIUS = 0.3  # of the box around the best trial, as a share of each range
NARROWING = 0.78  # of that box, each round
CYCLE = 12  # rounds after which the box is wide again
EDGE = 0.07  # the share of a range, at each end, that counts as its edge
WIDENING, MOST_WIDENINGS = 4, 4

Point = dict[str, Any]  # in the units of the ranges
Space = dict[str, Range | tuple]  # a tuple lists choices


@dataclass
class Search:
    """Optuna's TPE within a shrinking box around the best trial, which may carry a range past its ends."""

    space: Space
    extends: bool = True
    start: Point = field(default_factory=dict)  # what the method would take by itself: "auto", or a default
    rounds: int = 0
    widenings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._first, self.space = self.space, dict(self.space)

    def propose(self, ranked: list[Point], has_best: bool) -> list[Point]:
        """`ranked` holds every trial so far, the best first. Without a best, none has improved on step 0."""
        self.rounds += 1
        if self.rounds == 1:
            return self._ladder()
        if not has_best:
            return self._retreat(ranked[0])
        for name, side in self.edges(ranked[0]):
            self._widen(name, side)
        radius = FIRST_RADIUS * NARROWING ** ((self.rounds - 2) % CYCLE)
        box = {name: self._near(name, ranked[0][name], radius) for name in self.space}
        return _spread_over(box) if self.rounds == 2 else self._ask(box, ranked)

    def include(self, point: Point) -> None:
        """Stretch the ranges to a point that the method has worked out for itself."""
        for name, span in self.space.items():
            if isinstance(span, Range) and not _holds(span, value := point[name]):
                kind = int if _is_whole(span) else float
                self.space[name] = replace(span, low=kind(min(span.low, value)), high=kind(max(span.high, value)))

    def centre(self) -> Point:
        return {name: _at(span, 0.5) for name, span in self.space.items()}

    def raised(self, point: Point, factor: float) -> Point:
        """Its steps and weights times `factor`, but within their ranges."""
        reals = {name: span for name, span in self.space.items() if isinstance(span, Range) and not _is_whole(span)}
        return point | {name: min(point[name] * factor, span.high) for name, span in reals.items()}

    def edges(self, point: Point) -> list[tuple[str, str]]:
        """The ends at which it lies, but for those that cannot be passed."""
        found = []
        for name, span in self.space.items():
            if isinstance(span, Range):
                margin = _ratio(self._first[name]) ** EDGE
                if point[name] <= span.low * margin and not (_is_whole(span) and span.low == 1):
                    found.append((name, "low"))
                if point[name] >= span.high / margin and span.high != span.most:
                    found.append((name, "high"))
        return found

    def _ladder(self) -> list[Point]:
        """Step sizes from end to end, each with the method's own settings."""
        points = _spread_over(self.space)
        return [point | self.start for point in points] if "lr" in self.space else [points[0] | self.start, *points[1:]]

    def _retreat(self, least_bad: Point) -> list[Point]:
        """Smaller steps and weights are the stable ones."""
        reals = [name for name, span in self.space.items() if isinstance(span, Range) and not _is_whole(span)]
        for name in reals:
            self._widen(name, "low")
        rng = np.random.default_rng(self.rounds)
        points = [
            {name: _at(span, rng.random() / (2 if name in reals else 1)) for name, span in self.space.items()}
            for _ in range(ROUND)
        ]
        if "lr" in reals:
            points[0] = least_bad | {"lr": self.space["lr"].low} | self.start  # type: ignore[union-attr]
        return points

    def _widen(self, name: str, side: str) -> None:
        span = self.space[name]
        if not self.extends or self.widenings.count(name) >= MOST_WIDENINGS or not isinstance(span, Range):
            return
        self.widenings.append(name)
        if side == "low":
            low = max(1, span.low // WIDENING) if _is_whole(span) else span.low / WIDENING
            self.space[name] = replace(span, low=low)
        else:
            high = min(span.high * WIDENING, span.most or math.inf)
            self.space[name] = replace(span, high=int(high) if _is_whole(span) else float(high))

    def _near(self, name: str, value: Any, radius: float) -> Range | tuple:
        span = self.space[name]
        if not isinstance(span, Range):
            return span
        factor = _ratio(self._first[name]) ** radius
        low, high = value / factor, value * factor
        if _is_whole(span):
            return Range(max(span.low, round(low)), min(span.high, round(high)))
        return Range(float(max(span.low, low)), float(min(span.high, high)))

    def _ask(self, box: Space, ranked: list[Point]) -> list[Point]:
        import optuna

        distributions = {name: _distribution(span) for name, span in box.items()}
        level = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                sampler = optuna.samplers.TPESampler(
                    n_startup_trials=2, multivariate=True, constant_liar=True, seed=self.rounds
                )
            study = optuna.create_study(sampler=sampler)
            for rank, point in enumerate(ranked):
                if all(_holds(span, point[name]) for name, span in box.items()):
                    study.add_trial(optuna.trial.create_trial(params=point, distributions=distributions, value=rank))
            return [study.ask(distributions).params for _ in range(ROUND)]
        finally:
            optuna.logging.set_verbosity(level)


def _spread_over(box: Space) -> list[Point]:
    """A Latin hypercube: each range is covered evenly."""
    rng = np.random.default_rng(0)
    shares = {name: (rng.permutation(ROUND) + 0.5) / ROUND for name in box}
    return [{name: _at(span, shares[name][k]) for name, span in box.items()} for k in range(ROUND)]


def _distribution(span: Range | tuple) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if not isinstance(span, Range):
        return CategoricalDistribution(span)
    if _is_whole(span):
        return IntDistribution(int(span.low), int(span.high), log=True)
    return FloatDistribution(span.low, span.high, log=True)


def _at(span: Range | tuple, share: float) -> Any:
    if not isinstance(span, Range):
        return span[int(share * len(span))]
    value = float(span.low * _ratio(span) ** share)
    return round(value) if _is_whole(span) else value


def _holds(span: Range | tuple, value: Any) -> bool:
    return span.low <= value <= span.high if isinstance(span, Range) else value in span


def _ratio(span: Any) -> float:
    return span.high / span.low


def _is_whole(span: Range) -> bool:
    return isinstance(span.low, int) and isinstance(span.high, int)
