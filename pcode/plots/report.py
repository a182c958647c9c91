"""The report: one HTML page that needs no other file, no network and no script."""

import base64
import html
import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import ROUND_FLOOR, Context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pcode.errors import log, require
from pcode.escaping import one_line
from pcode.plots.columns import (
    BUDGETS,
    SEED,
    first_measured,
    higher_is_better,
    main_score,
    require_measures,
    require_runs,
    title_of,
)
from pcode.plots.curves import curves
from pcode.plots.graph import draw_graph, draw_split
from pcode.plots.heatmap import MOST_VALUES, sensitivity
from pcode.plots.layout import fix_margins
from pcode.plots.pareto import pareto
from pcode.plots.ranking import Ranking
from pcode.plots.saving import PAGE_FORMATS, FilePath, render, suffix_of, write
from pcode.plots.search import MOST_PANELS, learning_rates, search_table
from pcode.plots.series import (
    TUNED,
    Series,
    by_method,
    facets,
    gather,
    in_words,
    mixed_versions,
    order,
    points,
    problem_settings,
    rows_of,
    spell,
)
from pcode.plots.tables import summary, time_to_target, usual_metrics
from pcode.plots.wording import problem_in_words, with_budget_in_words
from pcode.plots.writers import format_table

MOST_LINES = 10
HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 70em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word; }
h1 { margin-bottom: 0; }
h2 { margin: 1.8em 0 0.2em; border-bottom: 1px solid #ddd; }
p { color: #555; margin: 0.4em 0 0.8em; }
.answer { color: #222; font-size: 17px; border-left: 4px solid #0072b2; padding: 0.1em 0.8em; }
h3 { margin: 1em 0 0.2em; }
.note { color: #a33000; background: #fdf1ea; padding: 0.5em 0.8em; }
.table { overflow: auto; max-height: 45em; margin-bottom: 1em; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3em 0.7em; text-align: left; }
td { white-space: nowrap; }
td:last-child:not(.number) { white-space: normal; }
th { position: sticky; top: 0; vertical-align: bottom; background: white; box-shadow: inset 0 -1px #222; }
tbody tr:nth-child(even) { background: #f5f5f5; }
.number { text-align: right; }
dt { font-weight: bold; margin-top: 0.5em; }
dd { color: #555; margin-left: 1.5em; }
img { max-width: 100%; vertical-align: top; }
</style>
"""


def report(
    frame: pd.DataFrame,
    path: FilePath,
    *,
    metric: str | None = None,
    target: float | None = None,
    graph: Any = None,
    split: Any = None,
    title: str = "Report",
    note: str | None = None,
    trials: pd.DataFrame | None = None,
    ranges: pd.DataFrame | None = None,
) -> Path:
    """Write a page that states the problem and who won, and then shows the curves, ranking, costs and settings.

    `metric` and `target` define the table of costs. They default to the metric of the ranking, and to the target that
    was tuned for or else the best value that every method reaches. `trials` and `ranges` describe a search.
    """
    suffix_of(path, PAGE_FORMATS)
    require_runs(frame)
    if metric:
        require_measures(frame, [metric])
    is_scored = first_measured(
        frame, *(name for name in frame if name.endswith(("loss", "objective", "consensus_error")))
    )
    require(is_scored or (metric is None and target is None), "These runs have no scores, so no target applies.")
    with warned_once():
        page = Page(frame, Ranking(frame) if is_scored else None, title, note)
        return write(path, page.html(metric, target, graph, split, trials, ranges).encode())


class Page:
    def __init__(self, frame: pd.DataFrame, ranking: Ranking | None, title: str, note: str | None) -> None:
        self.frame, self.ranking, self.title, self.note = frame, ranking, title, note
        self.series = gather(frame)
        self.problems = problem_settings(frame, self.series)

    def html(
        self,
        metric: str | None = None,
        target: float | None = None,
        graph: Any = None,
        split: Any = None,
        trials: pd.DataFrame | None = None,
        ranges: pd.DataFrame | None = None,
    ) -> str:
        parts = [HEAD, tag("title", self.title), tag("h1", self.title), *self._opening()]
        if ranking := self.ranking:
            is_crowded = len(self.series) > max(MOST_LINES, len(ranking.series))
            shown = rows_of(self.frame, ranking.series) if is_crowded else self.frame
            choice = " Each method is at its best settings." * is_crowded
            target = ranking.target if target is None and not metric else target
            parts += [*self._curves(ranking, shown, choice), *_ranking(ranking)]
            parts += self._costs(shown, metric or ranking.metric, target, choice)
        parts += [tag("h2", "Final values"), tag("p", "These are means ± standard deviations over the finished seeds.")]
        parts.append(table_of(summary(self.frame, [ranking.metric, *usual_metrics(self.frame)] if ranking else None)))
        if ranking:
            parts += [*self._trade_off(ranking), *self._sensitivity(ranking, trials, ranges)]
        if graph is not None or split is not None:
            parts.append(tag("h2", "Graph and data"))
        if graph is not None:
            parts.append(image_of(draw_graph(graph, note=self.note), "The graph"))
        if split is not None:
            parts.append(image_of(draw_split(split, note=self.note), "Samples of each class on each node"))
        return "\n".join([*parts, *_unfinished(self.series), *_settings(self.series), "</html>\n"])

    def _opening(self) -> Iterator[str]:
        if problem := problem_in_words(self.series):
            yield tag("p", problem)
        notes = [self.note] if self.note else []
        if self.ranking:
            yield from (tag("p", sentence, "answer") for sentence in self.ranking.conclusions())
            notes += self.ranking.cautions()
        for method, own in by_method(self.series).items():
            for name in mixed_versions(self.frame, own):
                notes.append(f"{method} was run with several versions of its {name[:4]}, which are shown apart.")
        yield from (tag("p", note, "note") for note in notes)
        statuses = Counter(run.status for series in self.series for run in series.runs).most_common()
        yield tag("p", "Runs: " + ", ".join(f"{count} {status}" for status, count in statuses) + ".")

    def _curves(self, ranking: Ranking, shown: pd.DataFrame, choice: str) -> Iterator[str]:
        frame, score = self.frame, main_score(self.frame)
        names = [
            ranking.shown,
            first_measured(frame, f"worst_{score}", score),
            first_measured(frame, "consensus_error"),
        ]
        metrics = [name for name in dict.fromkeys(names) if name]
        beyond = " A triangle on an edge marks a control that ends beyond it." * any(s.is_control for s in self.series)
        yield tag("h2", "Curves")
        yield tag("p", f"A line is the mean of the finished seeds, and its band is their range.{beyond}{choice}")
        for values, group in points(self.series if shown is frame else ranking.series, self.problems):
            axes = [values["budget"]] if values.get("budget") in BUDGETS else spent_axes(frame)
            heading = in_words(values)
            title, across = heading[:1].upper() + heading[1:], 3 if len(axes) == 1 else len(axes)
            figure = curves(
                rows_of(frame, group), axes, metrics, title=title, note=self.note, width=8.2 if across > 2 else 7
            )
            words = [" and ".join(title_of(frame, name) for name in names) for names in (metrics, axes)]
            yield image_of(fix_margins(figure), " against ".join(words))

    def _costs(self, shown: pd.DataFrame, metric: str, target: float | None, choice: str) -> Iterator[str]:
        why = "This is the best value that every method reaches, of those that improve. " * (target is None)
        if target is None:
            rivals = [each for each in self.series if not (each.is_control or each.has_failed_search)]
            target = _common_target(self.frame, rivals, metric)
        if target is not None:
            yield tag("h2", f"Cost of reaching {target:g} in {title_of(self.frame, metric)}")
            how = "Costs are interpolated between evaluations, and averaged over the seeds that reached it."
            yield tag("p", why + how + choice)
            # A tuned run has only a share of its block's time, which depends on how many runs were beside it.
            left_out = ["status", *["wall_time", "wall_time_std"] * any(each.tuned for each in self.series)]
            yield table_of(time_to_target(shown, metric, target).drop(columns=left_out, errors="ignore"))

    def _trade_off(self, ranking: Ranking) -> Iterator[str]:
        """Show the result against the bits that were sent, where those were not the budget."""
        rivals = [each for each in self.series if not each.is_control and each.runs[0].budget != "bits_transmitted"]
        apart = [name for name in self.problems if len({each.settings[name] for each in rivals}) > 1]
        has_bits = "bits_transmitted" in spent_axes(self.frame) and any(each.finished for each in rivals)
        if has_bits and len(rivals) > 1 and len(points(rivals, apart)) <= MOST_PANELS:
            figure = pareto(
                rows_of(self.frame, rivals), y=ranking.shown, facet=apart, note=self.note, width=7 if apart else 5
            )
            yield tag("h2", "Result against bits")
            yield image_of(fix_margins(figure), "Pareto front")

    def _sensitivity(self, ranking: Ranking, trials: pd.DataFrame | None, ranges: pd.DataFrame | None) -> Iterator[str]:
        grids = [own for own in by_method(self.series).values() if not own[0].tuned and _is_grid(own, self.problems)]
        if 0 < len(grids) * len(ranking.contests) <= MOST_PANELS:
            rows = rows_of(self.frame, [series for own in grids for series in own])
            yield tag("h2", "Sensitivity")
            yield image_of(sensitivity(rows, facet=self.problems, note=self.note), "Final value by setting")
        if figure := learning_rates(ranking, trials, self.note):
            yield tag("h2", "Sensitivity to the learning rate")
            yield tag("p", "A point is the best trial near that rate, as the median over the studies that tried it.")
            yield image_of(fix_margins(figure), "Score against learning rate")
        if len(table := search_table(ranking, ranges)):
            yield tag("h2", "Search ranges and winners")
            yield tag("p", "Where there were several studies, a winner is their median, with their range in brackets.")
            yield table_of(table)


def spent_axes(frame: pd.DataFrame) -> list[str]:
    return [name for name in BUDGETS if name in frame and frame[name].any()] or ["iteration"]


def _ranking(ranking: Ranking) -> Iterator[str]:
    name = title_of(ranking.frame, ranking.metric)
    by = f"the {name}, averaged over the last tenth of the budget"
    by = by if ranking.target is None else f"the cost of bringing the {name} to {ranking.target:g}"
    yield tag("h2", "Ranking")
    yield tag(
        "p",
        f"Methods are ranked by {by}. One beats another if it is over 1% better and a paired t-test confirms the lead, "
        "with a 5% chance of any error among all the pairs. A rank is a range where that leaves the order open. "
        f"Ratios are of the {'cost' if ranking.target is not None else title_of(ranking.frame, ranking.shown)}, "
        "as geometric means over the seeds, and their intervals are in brackets. "
        "A value with ± is a plain mean and its standard deviation.",
    )
    for contest in ranking.contests:
        yield tag("h3", contest.opening())
        yield table_of(ranking.brief([contest]))


def _is_grid(own: list[Series], problems: list[str]) -> bool:
    """Return whether a method tried a few values of its settings on some problem, as a heat map needs."""
    tried = [
        len({series.settings[name] for series in group})
        for _, group in facets(own, problems)
        for name in set(own[0].varied) - {*problems, "code_version"}
    ]
    return 1 < max(tried, default=0) <= MOST_VALUES


def _common_target(frame: pd.DataFrame, all_series: list[Series], metric: str) -> float | None:
    sign = 1 if higher_is_better(frame, metric) else -1
    # A value is rounded to the easier side, so that the heading states it exactly. It must still be a gain then.
    digits = Context(prec=3, rounding=ROUND_FLOOR)
    reached: dict[str, float] = {}
    for series in all_series:
        seeds = [sign * run[metric][np.isfinite(run[metric])] for run in series.finished]
        if seeds and all(len(values) for values in seeds):
            by_all = float(digits.create_decimal(float(min(values.max() for values in seeds))))
            if by_all > min(values[0] for values in seeds) and all(values.max() > values[0] for values in seeds):
                reached[series.method] = max(by_all, reached.get(series.method, -math.inf))
    return sign * min(reached.values()) if reached else None


def _unfinished(all_series: list[Series]) -> Iterator[str]:
    rows = [
        (run.name, series.label, run.status, run["iteration"][-1] if "iteration" in run.numbers.frame else None)
        for series in all_series
        for run in series.runs
        if run.status != "finished"
    ]
    if rows:
        table = pd.DataFrame(rows, columns=["run", "method", "status", "last evaluation"])
        yield tag("h2", "Runs that did not finish")
        yield tag("p", "The log.txt in each folder says more.")
        yield table_of(table.round().astype({"last evaluation": "Int64"}))


def _settings(all_series: list[Series]) -> Iterator[str]:
    def values(own: list[Series], name: str) -> str:
        found = {run.seed for s in own for run in s.runs} if name == SEED else {_shown(s, name) for s in own}
        return " / ".join(map(spell, sorted(found - {None}, key=order)))

    methods = by_method(all_series)
    rows = {name: [values(own, name) for own in methods.values()] for name in [*all_series[0].settings, SEED]}
    shared = [name for name, cells in rows.items() if len(set(cells)) == 1]

    def entry(heading: str, names: list[str], column: int) -> str:
        pairs = [f"{name}={rows[name][column]}" for name in names if rows[name][column]]
        return tag("dt", heading) + tag("dd", ", ".join(pairs)) if pairs else ""

    own = [name for name in rows if name not in shared]
    entries = [entry(method, own, column) for column, method in enumerate(methods)]
    yield tag("h2", "Settings")
    yield f"<dl>{entry('All methods', shared, 0)}{''.join(entries)}</dl>"


def _shown(series: Series, name: str) -> Any:
    is_auto = name in series.worked_out and series.settings[name] != TUNED
    return f"{spell(series.worked_out[name])} (auto)" if is_auto else series.settings[name]


@contextmanager
def warned_once() -> Iterator[None]:
    """Drop repeated warnings, in work that gathers the same runs many times."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def tag(name: str, text: str, kind: str = "") -> str:
    opening = f'{name} class="{kind}"' if kind else name
    return f"<{opening}>{html.escape(one_line(text))}</{name}>"


def table_of(table: pd.DataFrame) -> str:
    return f'<div class="table">{format_table(with_budget_in_words(table), "html")}</div>'


def image_of(figure: Figure, description: str) -> str:
    drawing = render(figure, ".svg", {"svg.fonttype": "none"})  # The browser sets the text, which is quicker.
    source = "data:image/svg+xml;base64," + base64.b64encode(drawing).decode()
    return f'<img alt="{html.escape(description)}" width="{135 * figure.get_figwidth():.0f}" src="{source}">'
