"""Which values to try next. It depends only on the trials so far, so a search that starts again repeats itself."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pcode.optim.search import Range

ROUND = 4  # trials proposed together, however many can run at once
STRIDE = math.log(2)  # of a first probe
FINEST = 0.015  # a stride that has shrunk to this starts again, since flags have three digits
EDGE = 0.07  # the share of a range, at each end, that counts as its edge
WIDENING, MOST_WIDENINGS = 4, 4

Point = dict[str, Any]  # in the units of the ranges
Space = dict[str, Range | tuple]  # a tuple lists choices


class _Probe(NamedTuple):
    """A point that differs from the best in one setting."""

    name: str
    length: float
    sign: int
    point: Point


@dataclass
class _Stride:
    """How one setting is probed next."""

    length: float  # on a log scale
    sign: int = 1
    hits: int = 0  # in a row, in that direction
    missed: set[int] = field(default_factory=set)  # the directions that have failed at this length

    def hit(self, sign: int, length: float) -> None:
        self.hits, self.sign, self.missed = self.hits + 1 if sign == self.sign else 1, sign, set()
        self.length = min(2 * length, 2 * STRIDE) if self.hits > 1 else length

    def miss(self, sign: int) -> None:
        self.hits, self.sign, self.missed = 0, -sign, self.missed | {sign}
        if len(self.missed) == 2:
            self.sign, self.missed = 1, set()
            self.shorten(2)

    def shorten(self, divisor: float) -> None:
        self.length = self.length / divisor if self.length > FINEST else 1.3 * STRIDE


@dataclass
class Search:
    """A compass search from the method's own settings, which may carry a range past its ends.

    It moves one setting at a time, and halves a stride that fails both ways. The best step usually lies just short of
    divergence, and bisection nears such a cliff in fewer trials than a model of a smooth surface does.
    """

    space: Space
    extends: bool = True
    start: Point = field(default_factory=dict)  # "auto" for each setting that the method can work out
    rounds: int = 0
    widenings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._first, self.space = self.space, dict(self.space)
        self._strides = {name: _Stride(_first_stride(span)) for name, span in self.space.items()}
        self._turns = list(self.space)  # the setting that has waited longest is first
        self._origin: Point = {}
        self._probes: list[_Probe] = []  # of the last round

    def propose(self, ranked: list[Point], has_best: bool) -> list[Point]:
        """`ranked` holds every trial so far, the best first. Without a best, none has improved on step 0."""
        self.rounds += 1
        if self.rounds == 1:
            return self._ladder()
        if not has_best:
            return self._retreat(ranked[0])
        for name, side in self.edges(ranked[0]):
            self._widen(name, side)
        gains = self._learn(ranked)
        together = [ranked[0] | gains] if len(gains) > 1 and ranked[0] | gains not in ranked else []
        return self._around(ranked, together)

    def include(self, point: Point) -> None:
        """Stretch the ranges to a point that the method has worked out for itself."""
        for name, span in self.space.items():
            if isinstance(span, Range) and not span.low <= (value := point[name]) <= span.high:
                kind = int if _is_whole(span) else float
                self.space[name] = replace(span, low=kind(min(span.low, value)), high=kind(max(span.high, value)))

    def centre(self) -> Point:
        return {name: _at(span, 0.5) for name, span in self.space.items()}

    def raised(self, point: Point, factor: float) -> Point:
        """Its steps and weights times `factor`, but within their ranges."""
        return point | {name: min(point[name] * factor, span.high) for name, span in self._reals().items()}

    def edges(self, point: Point) -> list[tuple[str, str]]:
        """The ends at which it lies, but for those that cannot be passed."""
        found = []
        for name, span in self.space.items():
            if isinstance(span, Range):
                margin = _ratio(self._first[name]) ** EDGE
                if point[name] <= span.low * margin and not (_is_whole(span) and span.low == 1):
                    found.append((name, "low"))
                if point[name] >= span.high / margin and span.high < (span.most or math.inf):
                    found.append((name, "high"))
        return found

    def _ladder(self) -> list[Point]:
        """Step sizes from end to end, each with the method's own settings. Any others cover their ranges evenly."""
        rng = np.random.default_rng(0)
        shares = {name: (rng.permutation(ROUND) + 0.5) / ROUND for name in self.space}
        points = [{name: _at(span, shares[name][k]) for name, span in self.space.items()} for k in range(ROUND)]
        return [point | self.start for point in points] if "lr" in self.space else [points[0] | self.start, *points[1:]]

    def _retreat(self, least_bad: Point) -> list[Point]:
        """Smaller steps and weights are the stable ones."""
        self._probes, rng = [], np.random.default_rng(self.rounds)
        for name in self._reals():
            self._widen(name, "low")
        reals = self._reals()
        points = [
            {name: _at(span, rng.random() / (2 if name in reals else 1)) for name, span in self.space.items()}
            for _ in range(ROUND)
        ]
        if "lr" in reals:
            points[0] = least_bad | {"lr": reals["lr"].low} | self.start
        return points

    def _learn(self, ranked: list[Point]) -> Point:
        """From the last round's probes. It gives each setting's best value among those that gained."""
        gains: Point = {}
        tried = [probe for probe in self._probes if probe.point in ranked]
        for probe in sorted(tried, key=lambda probe: ranked.index(probe.point)):
            if probe.name not in gains and ranked.index(probe.point) < ranked.index(self._origin):
                gains[probe.name] = probe.point[probe.name]
                self._strides[probe.name].hit(probe.sign, probe.length)
        for probe in tried:
            if probe.name not in gains:
                self._strides[probe.name].miss(probe.sign)
        return gains

    def _around(self, ranked: list[Point], points: list[Point]) -> list[Point]:
        """`points`, filled up with new probes around the best. A small space of choices may run out of them."""
        self._origin, self._probes = ranked[0], []
        for _ in range(50 * len(self.space)):
            if len(points) == ROUND:
                break
            self._turns.append(name := self._turns.pop(0))
            stride, signs = self._strides[name], [probe.sign for probe in self._probes if probe.name == name]
            first, length = -signs[-1] if signs else stride.sign, stride.length / 2 ** (len(signs) // 2)
            tries = ((sign, ranked[0] | {name: value}) for sign, value in self._moves(name, first, length))
            if new := next(((sign, point) for sign, point in tries if point not in (*ranked, *points)), None):
                self._probes.append(_Probe(name, length, *new))
                points.append(new[1])
            else:
                stride.shorten(1.5)
        return points

    def _moves(self, name: str, sign: int, length: float) -> list[tuple[int, Any]]:
        """The directions and values to try for one setting, the preferred first."""
        span, now = self.space[name], self._origin[name]
        if not isinstance(span, Range):
            return [(sign, choice) for choice in span]
        moves = []
        for way in (sign, -sign):
            value = now * math.exp(way * length)
            if _is_whole(span):
                value = now + way if round(value) == now else round(value)
            moves.append((way, min(max(value, span.low), span.high)))
        return moves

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

    def _reals(self) -> dict[str, Range]:
        return {name: span for name, span in self.space.items() if isinstance(span, Range) and not _is_whole(span)}


def _first_stride(span: Range | tuple) -> float:
    width = math.log(_ratio(span)) if isinstance(span, Range) else 1.0
    return min(width / 3, max(STRIDE, width / 10))


def _at(span: Range | tuple, share: float) -> Any:
    if not isinstance(span, Range):
        return span[int(share * len(span))]
    value = float(span.low * _ratio(span) ** share)
    return round(value) if _is_whole(span) else value


def _ratio(span: Any) -> float:
    return span.high / span.low


def _is_whole(span: Range) -> bool:
    return isinstance(span.low, int) and isinstance(span.high, int)
