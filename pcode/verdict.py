"""Who won: the score of a run, the paired test over seeds, and the profile over tasks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

TAIL = 0.1  # A score is a mean over this closing share of the budget, since one evaluation is noisy.
SIGNIFICANCE = 0.05
MARGIN = 0.01  # A smaller relative gap is no win, however certain it is.
LARGEST_RATIO = 100  # A performance profile ends at this factor on the best cost.


def is_in_tail(spent: Any, end: Any, steps: float, tail: float) -> Any:
    """Return whether an evaluation lies in the closing share `tail` of a run that spends `end` in so many steps.

    That share starts at the last whole step before or at its edge, where the evaluation that is due there falls.
    Otherwise rounding would decide whether that evaluation counts, and differently for runs of different lengths.

    >>> is_in_tail(np.array([43, 44, 45]), 49, 49, 0.1), is_in_tail(np.array([43, 44, 45]), 50, 50, 0.1)
    (array([False,  True,  True]), array([False, False,  True]))
    """
    return spent >= (1 - tail - (1 - 1e-6) / max(steps, 1)) * end


def score(spent: np.ndarray, values: np.ndarray, steps: float, tail: float = TAIL, rounds: float = 0) -> Any:
    """Return the mean of `values` over the closing share `tail` of what was spent. The last axis is the evaluations.

    Bits and time are spent in `rounds`, which may be fewer than the steps. The evaluation that is due at the edge can
    then fall short of it by up to a round, and it still counts.

    >>> score(np.array([0, 50, 90, 100]), np.array([[9, 5, 3, 1], [9, 9, 8, 8]]), steps=100)
    array([2., 8.])
    """
    end = spent[..., -1:]
    counts = is_in_tail(spent, end, steps, tail)
    if 0 < rounds < steps:
        nearest = np.take_along_axis(spent, np.abs(spent - (1 - tail) * end).argmin(axis=-1, keepdims=True), axis=-1)
        counts |= (spent >= nearest) & is_in_tail(spent, end, rounds, tail)
    counts = counts & ((spent > 0) | (end == 0)) & ~np.isnan(values)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(counts, values, 0).sum(axis=-1) / counts.sum(axis=-1)


def cost_of_target(costs: np.ndarray, values: np.ndarray, target: float, for_good: bool = False) -> float:
    """Return the cost at which `values` first fell to `target`, or last did if `for_good`. It is NaN if they did not.

    Between two evaluations, positive values are taken to fall geometrically, and others linearly.

    >>> cost_of_target(np.array([0, 10, 20]), np.array([8, 4, 1]), 2)
    15.0
    """
    costs, values = costs[~np.isnan(values)], values[~np.isnan(values)]
    is_met = np.maximum.accumulate(values[::-1])[::-1] <= target if for_good else values <= target
    if not is_met.any():
        return math.nan
    if (after := int(is_met.argmax())) == 0 or np.isinf(values[after - 1]):
        return float(costs[after])
    heights = np.array([values[after - 1], target, values[after]], float)
    high, level, low = np.log(heights) if heights[2] > 0 else heights
    return float(costs[after] - (costs[after] - costs[after - 1]) * (level - low) / (high - low))


def performance_ratios(costs: np.ndarray) -> np.ndarray:
    """Divide each cost by the least on its task (Dolan and Moré, 2002). Rows are entrants, and columns are tasks.

    A miss is infinite, and so is a task that the entrant does not support, whose cost is NaN.

    >>> performance_ratios(np.array([[10, np.inf, 0], [20, np.nan, 5]])).tolist()
    [[1.0, inf, 1.0], [2.0, inf, inf]]
    """
    is_solved = np.isfinite(costs)
    least = np.where(is_solved, costs, np.inf).min(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(is_solved, np.where(costs == least, 1.0, costs / least), np.inf)


def profile_area(ratios: np.ndarray) -> np.ndarray:
    """Return the area under each entrant's profile over log τ, from 1 to `LARGEST_RATIO`, as a share of the most.

    >>> profile_area(np.array([[1, 1], [1, 10], [10, np.inf]])).tolist()
    [1.0, 0.75, 0.25]
    """
    return np.maximum(0, 1 - np.log10(ratios) / np.log10(LARGEST_RATIO)).mean(axis=1)


class Sample(NamedTuple):
    """A method's value on each seed. Seeds with the same study share one tuning, and so are not independent."""

    values: np.ndarray
    seeds: Sequence[Any] = ()
    studies: Sequence[Any] = ()


class Gap(NamedTuple):
    """A mean difference and its interval, whose ends are NaN if there was only one seed or study."""

    mean: float
    low: float
    high: float
    least: float  # The smallest difference on any seed.


def paired_gap(one: Sample, other: Sample, significance: float = SIGNIFICANCE) -> Gap:
    """Return the paired t interval of `one` minus `other`, in which each study counts once.

    Equal seeds are paired, and the rest in their order, which is valid because they are independent.
    """
    from scipy.special import stdtrit

    shared, size = set(one.seeds) & set(other.seeds) - {None}, min(len(one.values), len(other.values))
    values, groupings = [], [np.arange(size)]
    for side in (one, other):
        keys = [(0, seed) if seed in shared else (1, 0) for seed in side.seeds]
        rows = np.array(sorted(range(len(keys)), key=keys.__getitem__) or range(size))[:size]
        values.append(side.values[rows])
        groupings += [np.unique(np.array(side.studies)[rows], return_inverse=True)[1]] if len(side.studies) else []
    differences, groups = values[0] - values[1], min(groupings, key=lambda groups: groups.max())
    means = np.bincount(groups, differences) / np.bincount(groups)
    mean, count = float(means.mean()), len(means)
    half = stdtrit(count - 1, 1 - significance / 2) * means.std(ddof=1) / math.sqrt(count) if count > 1 else math.nan
    return Gap(mean, mean - half, mean + half, float(differences.min()))


class Verdict:
    """This says which methods beat which, with a 5% chance of any false win among all the pairs (Bonferroni).

    `gaps[i][j]` is by how much i is worse than j: in logarithms if every value is positive, and else as a difference.
    """

    def __init__(self, samples: Sequence[Sample], rises: bool = False) -> None:
        self.is_ratio = all((each.values > 0).all() for each in samples)
        sign, scale = -1 if rises else 1, np.log if self.is_ratio else np.asarray
        losses = [each._replace(values=sign * scale(each.values)) for each in samples]
        level, methods = SIGNIFICANCE / max(1, math.comb(len(samples), 2)), range(len(samples))
        self.gaps = [[paired_gap(one, other, level) for other in losses] for one in losses]
        self._means = [float(each.values.mean()) for each in losses]
        self.rank = [1 + sum(self.beats(j, i) for j in methods) for i in methods]
        self.worst_rank = [len(samples) - sum(self.beats(i, j) for j in methods) for i in methods]
        self.order = sorted(methods, key=self._means.__getitem__)

    def margin(self, i: int) -> float:
        return math.log1p(MARGIN) if self.is_ratio else MARGIN * abs(self._means[i])

    def beats(self, i: int, j: int) -> bool:
        return bool(self.gaps[j][i].low > 0 and self.gaps[j][i].mean > self.margin(i))

    def against(self, i: int, j: int) -> str:
        """Say how i stands against j, which is ahead of it. Only a narrow interval shows that they are alike."""
        _, low, high, _ = self.gaps[i][j]
        if self.beats(j, i):
            return "worse"
        if -self.margin(j) <= low and high <= self.margin(j):
            return f"within {MARGIN:.0%}"
        return f"worse by under {MARGIN:.0%}" if low > 0 else "undecided"
