"""A recipe's figures."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from pcode import plots
from pcode.experiments.reproduce.published import Reading
from pcode.experiments.reproduce.recipe import Picture
from pcode.plots.columns import title_of
from pcode.plots.layout import PAGE, figure_layout, literal
from pcode.plots.series import Series, facets, gather, trouble
from pcode.plots.styles import COLORS, GREYS, styles_of

WIDE_COLUMN = 4.6  # inches: one panel, with room for the note


def draw(picture: Picture, table: pd.DataFrame, note: str | None, readings: Sequence[Reading] = ()) -> Figure:
    # A recipe's methods are known, so they can take the best colours, and keep them in all its figures.
    colors = dict(zip(sorted(set(table["method"]) - GREYS.keys()), COLORS, strict=False))
    if picture.method:
        table = table[table["method"].isin(picture.method)]
    if picture.kind == "table":
        return _table(picture, table, note)
    facet, is_trend = [name for name in picture.facet if name in table], picture.kind == "finals"
    all_series = gather(table, facet + picture.x * is_trend)
    cells = list(itertools.product(picture.y, picture.x, facets(all_series, facet)))
    marks = [list(_marks(picture, readings, axis, metric, group)) for metric, axis, (_, group) in cells]
    note = " ".join(filter(None, [note, "Stars mark published values." * any(marks)])) or None
    options: dict[str, Any] = {"facet": facet, "xscale": picture.xscale, "yscale": picture.yscale, "note": note}
    options |= {"title": picture.title, "width": WIDE_COLUMN if len(cells) == 1 else PAGE}
    options["colors"] = {each.method: colors[each.method] for each in all_series if each.method in colors}
    if is_trend:
        figure = plots.trend(table, *picture.x, *picture.y, tail=picture.tail, **options)
    else:
        figure = plots.curves(table, picture.x, picture.y, **options)
    styles = styles_of(all_series, options["colors"])
    for panel, own in zip(figure.axes, marks, strict=False):
        for series, x, ys in own:
            style = {"color": styles[series.label].color, "markersize": 8, "markeredgecolor": "black"}
            panel.plot([x] * len(ys), ys, "*:", markeredgewidth=0.4, zorder=5, **style)
        if picture.ceiling:
            panel.set_ylim(top=min(picture.ceiling, panel.get_ylim()[1]))
            for mark in (line for line in panel.lines if not line.get_clip_on()):  # the ends of diverged runs
                mark.set_ydata(np.minimum(mark.get_ydata(), picture.ceiling))
    return figure


def _marks(
    picture: Picture, readings: Sequence[Reading], axis: str, metric: str, shown: list[Series]
) -> Iterator[tuple[Series, float, Sequence[float]]]:
    """Yield the place of each published value on one panel. A range has a mark at each end."""
    by_run = {series.runs[0].name: series for series in shown}
    for reading in readings:
        published, series = reading.published, by_run.get(reading.series.runs[0].name)
        if series is None or np.isnan(reading.span[0]):
            continue
        if published.metric == metric and picture.kind == "finals":
            yield series, series.settings[axis], reading.span
        elif published.metric == metric:
            run = series.runs[0]
            yield series, np.interp(published.step or np.inf, run["iteration"], run[axis]), reading.span
        elif published.metric == axis and published.height:
            yield series, reading.span[0], [published.height]


def _table(picture: Picture, table: pd.DataFrame, note: str | None) -> Figure:
    """A method whose label names no column is a baseline, and is given below the table."""
    [metric], all_series = picture.y, gather(table)
    cells = {tuple(series.method.split(": ")): series for series in all_series if ": " in series.method}
    rows, columns = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))
    values = np.full((len(rows), len(columns)), np.nan)
    with figure_layout(1, picture.title, note, PAGE, aspect=0.05 * len(rows)) as layout:
        [panel] = layout.panels
        for (top, row), (left, column) in itertools.product(enumerate(rows), enumerate(columns)):
            if series := cells.get((row, column)):
                values[top, left] = np.nan if trouble(series.runs) else series.final(metric)
                panel.text(left, top, literal(_cell(series, metric), 0.45, 6.5), ha="center", va="center", size=6.5)
        shades = PowerNorm(8, vmin=0)  # steep, so that the best few points can be told apart
        panel.imshow(np.ma.masked_invalid(values), cmap="Greens", norm=shades, alpha=0.5, aspect="auto")
        panel.set_xticks(range(len(columns)), [literal(column, 0.4, 7) for column in columns])
        panel.set_yticks(range(len(rows)), map(literal, rows))
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
        baselines = [f" {each.method}: {_cell(each, metric)}." for each in all_series if ": " not in each.method]
        layout.footnote = f"Final {title_of(table, metric)}, with its deviation over seeds.{''.join(baselines)}"
    return layout.figure


def _cell(series: Series, metric: str) -> str:
    finals = series.finals(metric)
    return trouble(series.runs) or f"{finals.mean():.2f}" + (f" ±{finals.std(ddof=1):.2f}" if len(finals) > 1 else "")
