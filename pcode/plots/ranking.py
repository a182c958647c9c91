"""The ranking of the methods for each budget and problem: as a table, in sentences, and with its cautions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pcode.escaping import one_line
from pcode.parameters.settings import LIMITS
from pcode.plots.columns import (
    BUDGETS,
    LENGTHS,
    VERSIONS,
    Names,
    first_measured,
    higher_is_better,
    listed,
    poses_problem,
    title_of,
    with_derived,
)
from pcode.plots.selection import best_series, selection_metric
from pcode.plots.series import Series, describe, in_words, points, problem_settings, trouble, tuning_of
from pcode.plots.tables import spreads
from pcode.plots.wording import joined, labelled, sends
from pcode.plots.writers import print_table
from pcode.verdict import TAIL, Sample, Verdict

# A suboptimality below this share of the objective is rounding error, and so no better than any other.
_ROUNDING = {"float32": 1e-7, "float64": 1e-13}
_OPTIONAL = ("settings", "difference", "difference_low", "difference_high", "studies", "trials", "tuning")


def ranking(frame: pd.DataFrame, metric: str | None = None, per: Names | None = None) -> pd.DataFrame:
    """Rank the methods for each budget and point of a grid, by what was tuned or else by the nodes' objective.

    `rank` is 1 plus the number of methods that beat a method, and `worst_rank` is the number of methods less those
    that it beats. `ratio` compares it with the first. Controls have no rank, nor has a method with an unfinished seed.
    In a plain sweep each method takes its best settings, for each problem and each value of the settings `per`.
    """
    return Ranking(frame, metric, per).table()


def conclusions(frame: pd.DataFrame, metric: str | None = None, per: Names | None = None) -> list[str]:
    """Say who wins the `ranking` and by how much, for each budget and point of a grid."""
    return Ranking(frame, metric, per).conclusions()


def print_ranking(frame: pd.DataFrame, metric: str | None = None) -> None:
    """Print the main columns of the `ranking` for each budget and point of a grid, each with its conclusion."""
    ranking = Ranking(frame, metric)
    for contest in ranking.contests:
        print_table(ranking.brief([contest]), contest.opening())
        print(one_line(contest.conclusion()), end="\n\n")


class Ranking:
    def __init__(self, frame: pd.DataFrame, metric: str | None = None, per: Names | None = None) -> None:
        aim = {} if metric else tuning_of(frame)
        self.metric = metric or selection_metric(frame)
        self.frame = frame = with_derived(frame, [self.metric])
        self.series = best_series(frame, self.metric, listed(per))
        self.rises = higher_is_better(frame, self.metric)
        self.target = aim.get("target") if aim.get("metric") == self.metric else None
        # The optimum's own value would hide the gaps between methods, so it is taken off wherever it is known.
        gap = self.metric.replace("train_objective", "suboptimality")
        is_known = gap in frame and all(np.isfinite(each.finals(gap)).all() for each in self.series)
        self.shown = gap if is_known and first_measured(frame, gap) else self.metric
        names = dict.fromkeys([*problem_settings(frame, self.series), *listed(per)])
        self.grid = [name for name in names if name != "budget"]
        self.contests = [Contest(self, *each) for each in points(self.series, sorted(names, key="budget".__ne__))]

    def table(self, contests: Sequence["Contest"] = ()) -> pd.DataFrame:
        entries = [(contest, series) for contest in contests or self.contests for series in contest.in_order]
        table = pd.DataFrame(contest.row(series) for contest, series in entries)
        table = table.astype(dict.fromkeys(["rank", "worst_rank", "studies", "trials"], "Int64"))
        table = table.drop(columns=[name for name in _OPTIONAL if table[name].isna().all()])
        table.attrs["settings"] = self.grid
        scores = [name for contest, _ in entries for name in contest.columns]
        table.attrs["rises"] = dict.fromkeys(scores, self.rises and self.target is None)
        table.attrs["bold"] = {name: [] for name in scores}
        for index, (contest, series) in enumerate(entries):
            for name in contest.columns if series in contest.leaders else ():
                table.attrs["bold"][name].append(index)
        return table

    def brief(self, contests: Sequence["Contest"] = ()) -> pd.DataFrame:
        """Return the columns that a reader needs. The table of one contest leaves out what its heading says."""
        table, chosen = self.table(contests), contests or self.contests
        gaps = [name for name in table if name.startswith(("ratio", "difference"))]
        gaps = [name for name in gaps if table[name.partition("_")[0]].notna().any()]
        scores = [name + end for contest in chosen for name in contest.columns[-1:] for end in ("", "_std")]
        names = [*["budget", *self.grid] * (len(chosen) > 1), "method", "settings", "compressor", "rank", "worst_rank"]
        names += [*gaps, *scores, "bits_transmitted", "epsilon", "verdict", "tuning"]
        return table[[name for name in dict.fromkeys(names) if name in table]]

    def conclusions(self) -> list[str]:
        return [contest.conclusion() for contest in self.contests]

    def cautions(self) -> list[str]:
        """Return what a reader must know before trusting the order."""
        found: dict[str, list[Contest]] = {}
        for contest in self.contests:
            for caution in contest.cautions():
                found.setdefault(caution, []).append(contest)
        said = []
        for caution, contests in found.items():
            where = "; ".join(in_words(contest.point) for contest in contests)
            said.append(caution if len(contests) == len(self.contests) else f"{caution} This concerns: {where}.")
        if not self.metric.startswith(("mean_", "worst_")) and first_measured(self.frame, "consensus_error"):
            said.append(f"{self.metric} scores the average model, which no node has, and which may reward silence.")
        return said


class Contest:
    """The methods of one budget and problem. `rivals` leaves out the controls, and `ranked` those without a score."""

    def __init__(self, ranking: Ranking, point: dict[str, Any], group: list[Series]) -> None:
        self.ranking, self.point, self.group = ranking, point, group
        self.rivals = [series for series in group if not series.is_control]
        lead = (self.rivals or group)[0]
        self.budget = lead.runs[0].budget
        scores = list(dict.fromkeys([ranking.metric, ranking.shown]))
        self.columns = scores if ranking.target is None else [str(lead.tuned.get("cost") or self.budget)]
        rivals = [series for series in self.rivals if self._is_whole(series)]
        self.ranked = [rivals[place] for place in self._verdict(rivals).order]
        self.verdict = self._verdict(self.ranked)
        self.in_order = list(dict.fromkeys([*self.ranked, *self.rivals, *group]))
        # Tables set these in bold. Where none is beaten, bold type would claim a win that the test did not find.
        unbeaten = [series for series, rank in zip(self.ranked, self.verdict.rank, strict=True) if rank == 1]
        self.leaders = unbeaten if len(unbeaten) < len(self.rivals) else []

    def values(self, series: Series, column: str) -> np.ndarray:
        """Return each seed's score or, if there is a target, what it spent on that. It is NaN where it has none."""
        ranking = self.ranking
        if ranking.target is not None:
            aim = ranking.metric, ranking.target, ranking.rises
            return np.array([run.cost_of(*aim, column, for_good=True) for run in series.runs])
        tail = TAIL if column in self.columns else None
        return np.array([run.final(column, tail) if run.status == "finished" else np.nan for run in series.runs])

    def _is_whole(self, series: Series) -> bool:
        return bool(np.isfinite(self.values(series, self.columns[-1])).all())

    def _verdict(self, some: list[Series]) -> Verdict:
        column, floor = self.columns[-1], -np.inf
        if some and column.endswith("suboptimality"):
            share = max(_ROUNDING.get(series.settings.get("dtype") or "", 1e-7) for series in some)
            ends = np.concatenate([self.values(series, self.ranking.metric) for series in some])
            floor = share * max(np.abs(ends).min(), share)
        samples = [
            Sample(
                np.maximum(self.values(series, column), floor),
                [run.seed for run in series.runs],
                () if series.is_control else series.studies,
            )
            for series in some
        ]
        return Verdict(samples, self.ranking.rises and self.ranking.target is None)

    def gap(self, place: int) -> list[float]:
        """Return the ratio of a ranked method to the first, or its difference, and the two ends of its interval."""
        sign = -1 if self.ranking.rises and self.ranking.target is None else 1
        mean, *ends = (sign * each for each in self.verdict.gaps[place][0][:3])
        gaps = np.array([mean, *sorted(ends)] if place else [0.0, 0.0, 0.0])
        with np.errstate(over="ignore"):
            return list(np.exp(gaps) if self.verdict.is_ratio else gaps)

    def row(self, series: Series) -> dict[str, Any]:
        ranking, ends = self.ranking, ("", "_low", "_high")
        chosen = [name for name in series.varied if name not in self.point and name not in series.searched]
        row: dict[str, Any] = {
            "budget": self.budget,
            **{name: self.point.get(name) for name in ranking.grid},
            "method": series.method,
            "settings": describe({name: series.settings[name] for name in chosen if name != "budget"}) or None,
            "compressor": sends([series]),
            "rank": None,
            "worst_rank": None,
            **{kind + end: np.nan for kind in ("ratio", "difference") for end in ends},
        }
        missed = "no score" if ranking.target is None else "missed the target"
        said = "control" if series.is_control else trouble(series.runs) or missed
        if series in self.ranked:
            place, kind = self.ranked.index(series), "ratio" if self.verdict.is_ratio else "difference"
            row |= {"rank": self.verdict.rank[place], "worst_rank": self.verdict.worst_rank[place]}
            row |= {kind + end: value for end, value in zip(ends, self.gap(place), strict=True)}
            said = self.verdict.against(place, 0) if place else "first"
        costs = [name for name in ("iteration", "bits_transmitted", self.budget, "epsilon") if name in ranking.frame]
        for name in dict.fromkeys([*self.columns, *costs]):
            values = self.values(series, name)
            spread = spreads({name: values[~np.isnan(values)]})
            row |= spread if name in self.columns else {name: spread[name]}
        return row | {
            "seeds": len(series.runs),
            "studies": len(set(series.studies)) or None,
            "status": trouble(series.runs) or "finished",
            "verdict": said,
            "trials": series.tuned.get("trials"),
            "tuning": "; ".join(_remarks(series)) or None,
        }

    def spent(self, series: Series, axis: str) -> float:
        return series.final(axis) if axis in self.ranking.frame else np.nan

    def _limit(self) -> float | None:
        """Return the size of the budget, if all the methods had the same."""
        flag = next((flag for flag, axis in LIMITS.items() if axis == self.budget), None)
        runs = [run for series in self.rivals for run in series.finished if self.budget in self.ranking.frame]
        sizes = {run.values.get(flag) or run.tuned.get("limit") if flag else run.final(self.budget) for run in runs}
        return sizes.pop() if len(sizes) == 1 else None

    def opening(self) -> str:
        """Name the budget and the point of the grid, as in "For the same 1,500 iterations (nodes: 8)"."""
        limit, unit = self._limit(), BUDGETS[self.budget]
        where = in_words({name: value for name, value in self.point.items() if name != "budget"})
        if limit is None or not np.isfinite(limit):
            budget = f"For the same {unit}" if "budget" in self.point else "At the end of the runs"
        else:
            scale, word = next(each for each in ((1e9, " billion"), (1e6, " million"), (0, "")) if limit >= each[0])
            amount = f"{limit / scale:.4g}{word}" if scale else f"{limit:,.6g}"
            budget = f"For the same {amount} {unit}"
        return budget + f" ({where})" * bool(where)

    def conclusion(self) -> str:
        opening, ranked, verdict = self.opening(), self.ranked, self.verdict
        names = [labelled([series], series.method) for series in ranked]
        if len(ranked) == len(self.rivals) == 1:
            return f"{opening}, {names[0]} is the only method, so there is nothing to rank."
        if len(ranked) < 2:
            return f"{opening}, {f'only {names[0]}' if names else 'no method'} has a score on every seed."
        others = range(1, len(ranked))
        if np.isnan(verdict.gaps[1][0].low):
            why = "tuned only once" if any(series.studies for series in ranked) else "run on only one seed"
            said = f"the order is {joined(names)}. Methods were {why}, so that order may be chance."
        elif all(verdict.beats(0, place) for place in others):
            said = f"{names[0]} wins. Next is {names[1]}, {self._margin(1)}."
        else:
            said = f"there is no clear winner. {names[0]} comes first."
            standing = {place: verdict.against(place, 0) for place in others}
            for word in sorted(set(standing.values()), key=lambda word: (word not in ("worse", "undecided"), word)):
                places = [place for place in others if standing[place] == word]
                who, are = joined(names[place] for place in places), "are" if len(places) > 1 else "is"
                if word == "worse":
                    nearest = f"the nearest {self._margin(places[0])}" if len(places) > 1 else self._margin(places[0])
                    said += f" It beats {who}, {nearest}."
                else:
                    said += f" Its lead over {who} is undecided." if word == "undecided" else f" {who} {are} {word}."
        return f"{opening}, {said}{self._price()}"

    def _margin(self, place: int) -> str:
        mean, low, high = self.gap(place)
        name = BUDGETS.get(self.columns[-1]) or title_of(self.ranking.frame, self.columns[-1]).removesuffix(
            ", node mean"
        )
        name += " until the target" * (self.ranking.target is not None)
        digits = 4 if 0.9 < mean < 1.1 else 3
        interval = f"({low:.{digits}g} to {high:.{digits}g})"
        if self.verdict.is_ratio:
            return f"with {mean:.{digits}g} times the {name} {interval}"
        return f"with a difference of {mean:.3g} in {name} {interval}"

    def _price(self) -> str:
        """Say so if the first method sent more bits than another."""
        if "bits_transmitted" not in self.ranking.frame:
            return ""
        bits = {series: self.values(series, "bits_transmitted").mean() for series in self.ranked}
        first, thriftiest = self.ranked[0], min(bits, key=lambda series: bits[series] or np.inf)
        if self.budget == "bits_transmitted" or not bits[first] > 1.1 * bits[thriftiest] > 0:
            return ""
        share, until = bits[first] / bits[thriftiest], " until the target" * (self.ranking.target is not None)
        return f" {first.method} sends {share:.3g} times the bits of {thriftiest.method}{until}."

    def cautions(self) -> Iterator[str]:
        ranking, frame, rivals = self.ranking, self.ranking.frame, self.rivals
        if matched := [series for series in self.ranked if self._silence_matches(series)]:
            meaning = " So this problem cannot show which method communicates better." * (matched[0] is self.ranked[0])
            who = joined(each.method for each in rivals if each in matched)  # Budgets then share the sentence.
            yield f"Nodes that never communicate do as well as {who} on at least one seed.{meaning}"
        sign = -1 if ranking.rises and ranking.target is None else 1
        means = [sign * self.values(series, self.columns[-1]).mean() for series in self.ranked]
        best = int(np.argmin(means)) if means else 0
        if best and self.verdict.is_ratio and self.verdict.gaps[best][0].mean > 0:
            yield f"{self.ranked[best].method} has the best plain mean, but the order is by geometric means."
        if "epsilon" in frame:
            spent = {each.method: np.nan_to_num(each.final("epsilon"), nan=np.inf) for each in self.ranked}
            if spent and max(spent.values()) > 1.05 * min(spent.values()):
                figures = ", ".join(f"{label} {epsilon:.3g}" for label, epsilon in spent.items())
                yield f"The methods are not equally private. Their ε is: {figures}."
        for series in rivals:
            if series.has_failed_search:
                yield f"A search for {series.method} failed, so its place says little about the method."
            if series not in self.ranked:
                yield f"{series.method} has no rank: {self.row(series)['verdict']}."
            elif (limit := self._limit()) and (share := self.spent(series, self.budget) / limit) < 1 - TAIL:
                yield f"{series.method} ended with only {share:.0%} of the {BUDGETS[self.budget]} spent."
            elif limit and share > 1 + TAIL:
                yield f"{series.method} spent {share:.0%} of the {BUDGETS[self.budget]}: one step costs much."
        # Runs are given enough iterations to use up another budget, and enough noise for one ε.
        exempt = [*VERSIONS, *["dp_noise_multiplier"] * ("epsilon" in frame)]
        exempt += [] if self.budget == "iteration" else [name for name in LENGTHS if LIMITS.get(name) != self.budget]
        names = [name for name in self.group[0].settings if poses_problem(frame, name) and name not in exempt]
        if unequal := [name for name in names if len({each.settings[name] for each in rivals} - {None}) > 1]:
            yield f"The methods differ in {', '.join(unequal)}, so they did not have one problem and budget."
        if len(rivals) > 1 and any(len(series.runs) == 1 for series in rivals):
            yield "One seed cannot show whether a difference is chance. Run several, as with --seeds 1,2,3."
        elif len(rivals) > 1 and any(series.searched and not series.studies for series in rivals):
            yield "The seeds share one tuning, whose luck the test cannot see. The verdict is on these settings only."
        if ranking.target is not None and any(
            (self.values(series, "iteration") < series.runs[0]["iteration"][:2].max()).any() for series in self.ranked
        ):
            yield "The target was met before the first evaluation, so its cost is a guess. Raise --eval_n_points."

    def _silence_matches(self, series: Series) -> bool:
        """Return whether nodes that never communicate are not beaten, and are as good on some seed."""
        for silent in self.group:
            if silent is not series and silent.is_silent and self._is_whole(silent):
                verdict = self._verdict([series, silent])
                if not verdict.beats(0, 1) and verdict.gaps[1][0].least <= verdict.margin(0):
                    return True
        return False


def _remarks(series: Series) -> Iterator[str]:
    """Say how the tuning went, with the number of studies where a remark does not hold for all."""
    notes = {run.values.get("study"): run.tuned for run in series.runs}.values()
    counts: Counter[str] = Counter()
    for note in notes:
        if series.is_control and note.get("status") != "tuned":
            counts.update(["no learning rate helps"] * (note.get("status") == "search failed"))
        else:
            counts.update([note["status"]] if note.get("status") in ("search failed", "as set") else [])
            counts.update(map(str, note.get("edges", ())))
    for remark, count in counts.items():
        yield remark if count == len(notes) else f"{remark} in {count} of {len(notes)} studies"
