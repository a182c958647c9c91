"""Runs, gathered into series: the seeds of one method at one choice of settings. Nothing else is ever averaged."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pcode import verdict
from pcode.errors import log
from pcode.parameters import FLAGS, result_settings
from pcode.parameters.settings import LIMITS
from pcode.plots.columns import (
    ABOUT_THE_RUN,
    BUDGETS,
    LENGTHS,
    SEED,
    VERSIONS,
    is_measure,
    measures,
    poses_problem,
    require_runs,
    require_settings,
    setting_title,
)

TUNED = "tuned"  # It stands for the value of a setting that each study chose for itself.


class _Numbers(dict):
    """The columns as arrays, made on first use, because pandas is slow to cut thousands of small pieces."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame

    def __missing__(self, name: str) -> np.ndarray:
        return self.setdefault(name, self.frame[name].to_numpy(float, na_value=np.nan))


@dataclass(eq=False)
class RunMetrics:
    name: str
    status: str
    seed: int | None
    rows: np.ndarray  # positions in the frame, in the order of the iterations
    numbers: _Numbers
    values: dict[str, Any]  # its settings as they were recorded
    tuned: dict[str, Any]  # the tuner's note on it, if any

    @property
    def budget(self) -> str:
        """The axis on which the run's length was measured."""
        if self.values.get("budget") in BUDGETS:
            return self.values["budget"]
        return next((axis for flag, axis in LIMITS.items() if self.values.get(flag)), "iteration")

    def __getitem__(self, column: str) -> np.ndarray:
        return self.numbers[column][self.rows]

    def final(self, column: str, tail: float | None = None) -> float:
        """Return the last value, or the mean over the closing share `tail` of the run's budget."""
        if not tail or "iteration" not in self.numbers.frame:
            return self[column][-1]
        spends = self.budget in self.numbers.frame and self[self.budget][-1] > 0
        axis = self.budget if spends else "iteration"
        rounds = self["rounds"][-1] if axis != "iteration" and "rounds" in self.numbers.frame else 0
        return verdict.score(self[axis], self[column], self["iteration"][-1], tail, rounds)

    def cost_of(self, metric: str, target: float, rising: bool, axis: str, for_good: bool = False) -> float:
        """Return what the run had spent on `axis` when it reached the target, or NaN if it missed it or diverged."""
        sign = -1 if rising else 1
        cost = verdict.cost_of_target(self[axis], sign * self[metric], sign * target, for_good)
        return np.nan if self.status == "diverged" else cost


@dataclass(eq=False)
class Series:
    method: str
    settings: dict[str, Any]  # None where unused
    runs: list[RunMetrics] = field(default_factory=list)
    varied: list[str] = field(default_factory=list)  # the settings that tell it from its method's other series
    worked_out: dict[str, Any] = field(default_factory=dict)  # the first seed's values of those that are "auto"
    point: dict[str, Any] = field(default_factory=dict)  # the point of a grid that it was tuned for

    @property
    def tuned(self) -> dict[str, Any]:
        return next((run.tuned for run in self.runs if run.tuned), {})

    @property
    def searched(self) -> list[str]:
        """The settings that a search chose."""
        return [name for name in self.tuned.get("searched", self.tuned.get("settings", ())) if name not in self.point]

    @property
    def studies(self) -> list[Any]:
        """The study of each run. The list is empty if none were recorded, or if nothing was tuned."""
        studies = [run.values.get("study") for run in self.runs]
        return studies if self.searched and None not in studies else []

    @property
    def finished(self) -> list[RunMetrics]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def label(self) -> str:
        values = describe({name: self.settings[name] for name in self.varied})
        return f"{self.method}, {values}" if values else self.method

    @property
    def is_control(self) -> bool:
        return bool(self.tuned.get("is_control"))

    @property
    def has_failed_search(self) -> bool:
        return any(run.tuned.get("status") == "search failed" for run in self.runs)

    @property
    def is_silent(self) -> bool:
        """Whether the nodes never communicate."""
        runs = self.finished
        counts_bits = runs and (self.settings.get("n_nodes") or 1) > 1 and "bits_transmitted" in runs[0].numbers.frame
        return bool(counts_bits) and not any(run["bits_transmitted"][-1] for run in runs)

    def finals(self, column: str, tail: float | None = None) -> np.ndarray:
        return np.array([run.final(column, tail) for run in self.finished])

    def final(self, column: str, tail: float | None = None) -> float:
        return float(self.finals(column, tail).mean()) if self.finished else np.nan


def gather(frame: pd.DataFrame, apart: Sequence[str] = (), also: Sequence[str] = ()) -> list[Series]:
    """Group the runs into series, with methods in the order of the frame and their series sorted by value.

    Labels leave out the settings in `apart`, which panels show. `also` names further columns that count as settings.
    """
    require_runs(frame)
    require_settings(frame, apart)
    names = list(dict.fromkeys([*apart, *also, *setting_columns(frame), *(name for name in VERSIONS if name in frame)]))
    names.sort(key=LENGTHS.__contains__)  # Lengths follow from a budget and a grid, so they sort last.
    found: dict[str, dict[tuple, Series]] = defaultdict(dict)
    for run in _runs(frame, names):
        values = run.values
        method = str(next((values[name] for name in ("method", "optimizer") if values.get(name) is not None), "run"))
        # What is worked out from a random graph, or chosen by a study, differs between seeds and yet is one choice.
        free = set(names) - {*apart, *also}
        auto = {name: values[name] for name in str(values.get("auto")).split(",") if name in free}
        point = {name: _as_cell(value) for name, value in run.tuned.get("point", {}).items() if name in names}
        searched = dict.fromkeys(free.intersection(run.tuned.get("searched", ())), TUNED)
        settings = {name: values[name] for name in names} | dict.fromkeys(auto, "auto") | searched | point
        series = Series(method, settings, worked_out=auto, point=point)
        found[method].setdefault(tuple(settings.values()), series).runs.append(run)
    for method, by_settings in found.items():
        own = list(by_settings.values())
        mixed = mixed_versions(frame, own)
        if all(series.tuned and "point" not in series.tuned for series in own):
            _infer_points(own)
        _tell_apart(own, [name for name in names if name not in VERSIONS or name in mixed], apart)
        for series in own:
            series.runs = sorted(_without_repeats(series.runs), key=lambda run: order(run.seed))
        for name in mixed:
            log.warning(
                "%s was run with several versions of its %s. They are shown apart, by %s.", method, name[:4], name
            )
    return [group[key] for group in found.values() for key in sorted(group, key=lambda key: [*map(_place, names, key)])]


def _runs(frame: pd.DataFrame, settings: list[str]) -> Iterator[RunMetrics]:
    identity = [name for name in ("run", "method", SEED) if name in frame]
    numbers, rows_of_runs = _Numbers(frame), _rows_by(frame, identity)
    steps = numbers["iteration"] if "iteration" in frame else np.zeros(len(frame))
    if "run" not in frame or any(len(np.unique(steps[rows])) < len(rows) for rows in rows_of_runs):
        rows_of_runs = _rows_by(
            frame, list(dict.fromkeys([*identity, *settings]))
        )  # Tables that share names were joined.
    cells = frame.take([rows[0] for rows in rows_of_runs]).to_numpy(object)
    for rows, first in zip(rows_of_runs, np.where(pd.isna(cells), np.array(None), cells), strict=True):
        values = dict(zip(frame.columns, first, strict=True))
        name, status = str(values.get("run", "")), values.get("status") or "finished"
        rows = rows[np.argsort(steps[rows], kind="stable")]
        yield RunMetrics(name, status, values.get(SEED), rows, numbers, values, _read_tuned(values.get("tuned")))


def _infer_points(of_method: list[Series]) -> None:
    """Find the grid of winners whose notes do not name it. Its settings come first there, and tell them apart."""
    names: list[str] = []

    def count(names: list[str]) -> int:
        return len({tuple(map(series.settings.get, ["budget", *names])) for series in of_method})

    for name in dict.fromkeys(name for series in of_method for name in series.tuned.get("settings", ())):
        names += [name] if count([*names, name]) > count(names) else []
    for series in of_method:
        series.point = {name: series.settings[name] for name in names}


def setting_columns(frame: pd.DataFrame) -> list[str]:
    """Return the columns in which two runs differ only if they are different experiments."""
    declared = [name for name in frame.attrs.get("settings", ()) if name in frame and name not in FLAGS]
    same = (SEED, "study") if "tuned" in frame else (SEED,)
    names = [
        name for name in ["budget", *result_settings(frame.columns), *declared] if name in frame and name not in same
    ]
    if "settings" in frame.attrs or "run" not in frame:
        return names
    # pandas has dropped the list. If runs then look alike, a flag of the user's own must be what parts them.
    keys = [name for name in ("method", SEED, *names) if name in frame]
    if keys and not frame.drop_duplicates(["run", *keys]).duplicated(keys).any():
        return names
    others = [name for name in frame if name not in (*FLAGS, *ABOUT_THE_RUN, *same) and not is_measure(name)]
    counts = frame.groupby("run", observed=True)[others].nunique(dropna=False)
    return names + [name for name in others if counts[name].max() == 1]


def _rows_by(frame: pd.DataFrame, keys: list[str]) -> list[np.ndarray]:
    if not keys:
        return [np.arange(len(frame))]
    groups = frame.groupby(keys, sort=False, dropna=False, observed=True).ngroup().to_numpy()
    positions = np.argsort(groups, kind="stable")
    return sorted(np.split(positions, np.flatnonzero(np.diff(groups[positions])) + 1), key=lambda rows: rows[0])


def _without_repeats(runs: list[RunMetrics]) -> list[RunMetrics]:
    """Drop the copies of a run that was made twice, which would weigh double in the mean and shrink the spread."""
    seeds = [run.seed for run in runs if run.seed is not None]
    if len(seeds) == len(set(seeds)):
        return runs
    ends = {run: _last_values(run) for run in runs}
    kept: list[RunMetrics] = []
    for run in sorted(runs, key=lambda run: -len(ends[run])):  # of two, the one that measured more stays
        twins = [twin for twin in kept if run.seed is not None and twin.seed == run.seed]
        alike = [twin for twin in twins if twin.status == run.status and _agree(ends[twin], ends[run])]
        if alike:
            log.warning("%s repeats %s, seed and all, and is counted once.", run.name, alike[0].name)
            continue
        if twins:
            log.warning("%s and %s share their settings and seed, yet differ. Both count.", twins[0].name, run.name)
        kept.append(run)
    return [run for run in runs if run in kept]


def _last_values(run: RunMetrics) -> dict[str, float]:
    """Return the last value of each measure but the times and `epoch`, in which even equal runs can differ."""
    names = measures(run.numbers.frame.iloc[run.rows[-1:]])
    return {name: run[name][-1] for name in names if "time" not in name and name != "epoch"}


def _agree(one: dict[str, float], other: dict[str, float]) -> bool:
    return all(one[name] == other[name] for name in one.keys() & other.keys())


def _tell_apart(of_method: list[Series], names: list[str], apart: Sequence[str]) -> None:
    def varies(name: str, beside: Sequence[str]) -> bool:
        if len({series.settings[name] for series in of_method}) == 1:
            return False
        panels = grouped(of_method, lambda series: tuple(map(series.settings.get, beside)))
        return any(len({series.settings[name] for series in panel}) > 1 for panel in panels.values())

    # A comparison sets the length of its runs for each budget and point of its grid, so those name it well enough.
    contest = [*apart, "budget", *(name for name in of_method[0].point if name not in LENGTHS)]
    derived = {name for series in of_method for name in series.tuned.get("derived", ())} - of_method[0].point.keys()
    varied = [name for name in names if name not in derived and varies(name, contest if name in LENGTHS else apart)]
    for series in of_method:
        series.varied = varied


def mixed_versions(frame: pd.DataFrame, of_method: Iterable[Series]) -> list[str]:
    """Return the versions, of code or data, that differ although no setting such as the optimizer explains it."""
    all_settings, mixed = [series.settings for series in of_method], []
    of_problem = [name for name in all_settings[0] if poses_problem(frame, name) and name not in VERSIONS]
    own = [name for name in all_settings[0] if name not in FLAGS and name not in VERSIONS]
    causes = {
        "code_version": ["optimizer"],
        "data_version": [name for name in of_problem if name not in (*LENGTHS, "budget")] + own,
    }
    for version, names in causes.items():
        pairs = {(tuple(map(each.get, names)), each.get(version)) for each in all_settings}
        known = [cause for cause, value in pairs if value is not None or version == "data_version"]
        mixed += [version] * (len(known) > len(set(known)))
    return mixed


def problem_settings(frame: pd.DataFrame, all_series: Iterable[Series]) -> list[str]:
    """Return the settings that set contests apart: those of the problem or of a tuned grid that some method varies."""
    pairs = ((name, series) for series in all_series for name in series.varied if name != "code_version")
    return list(dict.fromkeys(name for name, series in pairs if name in series.point or poses_problem(frame, name)))


def with_budget(frame: pd.DataFrame, facet: Sequence[str]) -> list[str]:
    """Add the budget to the settings of a figure's panels, if the runs were tuned for several."""
    has_several = "budget" in frame and "tuned" in frame and frame["budget"].nunique() > 1
    return list(dict.fromkeys([*["budget"] * has_several, *facet]))


def tuning_of(frame: pd.DataFrame) -> dict[str, Any]:
    """Return the metric and target that the runs were tuned for, if they all agree on them."""
    notes = map(_read_tuned, frame["tuned"].dropna().unique() if "tuned" in frame else ())
    aims = [{name: note.get(name) for name in ("metric", "target")} for note in notes]
    return aims[0] if aims and all(aim == aims[0] for aim in aims) else {}


def _read_tuned(cell: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(cell))
    except (TypeError, ValueError):
        return {}


def _as_cell(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def rows_of(frame: pd.DataFrame, some: Iterable[Series]) -> pd.DataFrame:
    return frame.iloc[np.sort(np.concatenate([run.rows for series in some for run in series.runs]))]


def grouped(all_series: Iterable[Series], key: Callable[[Series], Any]) -> dict[Any, list[Series]]:
    groups: dict[Any, list[Series]] = {}
    for series in all_series:
        groups.setdefault(key(series), []).append(series)
    return groups


def rivals_among(all_series: list[Series]) -> list[Series]:
    """Leave out the controls, unless there is nothing else."""
    return [series for series in all_series if not series.is_control] or all_series


def by_method(all_series: Iterable[Series]) -> dict[str, list[Series]]:
    return grouped(all_series, lambda series: series.method)


def points(all_series: list[Series], names: Sequence[str]) -> list[tuple[dict[str, Any], list[Series]]]:
    """Split the series by the settings `names`. A method that a setting does not concern joins each value of it."""
    own: dict[Series, dict[str, Any]] = {}
    for group in by_method(all_series).values():
        bound = [name for name in names if not _serves_every_value(group, name)]
        own |= {series: {name: series.settings[name] for name in bound} for series in group}
    found: list[dict[str, Any]] = []
    for values in sorted(own.values(), key=len, reverse=True):
        found += [] if any(values.items() <= other.items() for other in found) else [values]
    found.sort(key=lambda values: [_place(name, values.get(name)) for name in names])
    return [(values, [each for each in all_series if own[each].items() <= values.items()]) for values in found]


def _serves_every_value(of_method: list[Series], name: str) -> bool:
    values, first = {series.settings[name] for series in of_method}, of_method[0]
    is_off_grid = (
        "point" in first.tuned and name not in first.point and not poses_problem(first.runs[0].numbers.frame, name)
    )
    return values == {None} or (len(values) == 1 and name != "budget" and (first.is_control or is_off_grid))


def _place(name: str, value: Any) -> tuple:
    """Return a key that sorts the values of a setting, with budgets in their usual order."""
    return order(list(BUDGETS).index(value) if name == "budget" and value in BUDGETS else value)


def facets(all_series: list[Series], names: Sequence[str]) -> list[tuple[str, list[Series]]]:
    """Return the heading and series of each panel. The headings of a comparison are in words."""
    name = in_words if any(series.tuned for series in all_series) else describe
    return [
        (name(values) or f"no {', '.join(values)}" * bool(values), group) for values, group in points(all_series, names)
    ]


def trouble(runs: Iterable[RunMetrics]) -> str:
    """Count the runs that did not finish, as in "1 of 3 diverged". The text is empty if all finished."""
    counts = Counter(run.status for run in runs)
    total = counts.total()
    del counts["finished"]
    return ", ".join(status if total == 1 else f"{count} of {total} {status}" for status, count in counts.items())


def with_trouble(label: str, runs: Iterable[RunMetrics]) -> str:
    return f"{label} ({words})" if (words := trouble(runs)) else label


def order(value: Any) -> tuple:
    """Return a key that sorts the values of a setting, whatever their types."""
    return (0, 0) if value is None else (1, value) if isinstance(value, Real) else (2, str(value))


def spell(value: Any) -> str:
    """
    >>> spell(8.0), spell(0.1 + 0.2), spell(1e-5), spell(2e6), spell(True)
    ('8', '0.3', '1e-05', '2000000', 'True')
    """
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e10 else f"{value:.6g}"
    return str(value)


def describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={spell(value)}" for name, value in settings.items() if value is not None)


def in_words(settings: dict[str, Any]) -> str:
    """
    >>> in_words({"budget": "bits_transmitted", "n_nodes": 8, "comm_op": None})
    'same bits, nodes: 8'
    """
    return ", ".join(
        f"same {BUDGETS[value]}" if name == "budget" and value in BUDGETS else f"{setting_title(name)}: {spell(value)}"
        for name, value in settings.items()
        if value is not None
    )
