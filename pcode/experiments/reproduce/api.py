"""One recipe, from its runs to its figures, its table of results and its verdicts."""

import runpy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from pcode import plots
from pcode.credentials import without_credentials
from pcode.errors import InputError, RunError, log, require
from pcode.escaping import for_markdown
from pcode.experiments.earlier_results import own_files_of_reproduction
from pcode.experiments.notices import Notices
from pcode.experiments.reproduce.claims import ClaimResult, check
from pcode.experiments.reproduce.figures import draw
from pcode.experiments.reproduce.published import Reading, readings, side_by_side, tally
from pcode.experiments.reproduce.recipe import Recipe, Scale
from pcode.experiments.run_cache.tasks import Task, make_tasks
from pcode.experiments.sweep import run_sweep
from pcode.experiments.sweep.expand import expand
from pcode.experiments.sweep.file import allowed, read_sweep
from pcode.parameters import FLAGS
from pcode.plots.columns import measured_name, with_derived
from pcode.plots.saving import render
from pcode.plots.series import describe, gather
from pcode.runs.folder import ENDED


@dataclass(frozen=True)
class Findings:
    summary: pd.DataFrame
    verdicts: list[ClaimResult]
    readings: list[Reading]  # none on a stand-in
    files: list[Path] = field(default_factory=list)

    def on_published(self) -> list[str]:
        sources = dict.fromkeys(each.published.source for each in self.readings)
        return [tally(self.readings), f"The column 'published' was not measured here. {' '.join(sources)}"]


class Reproduction:
    """Making one checks every run of the recipe, and writes nothing. `flags` override those of every run."""

    def __init__(self, recipe: Recipe, scale: Scale, out: Path, flags: Mapping[str, Any]) -> None:
        self._recipe, self._scale, self._out, self._flags = recipe, scale, out, allowed(flags)
        entries = expand(read_sweep(recipe.sweep(scale)), self._flags)
        self.tasks = make_tasks(entries, out / "runs", Notices(is_silent=True))
        for name in ("skip_eval", "train_fast"):
            require(not self.tasks[0].flags.get(name), f"A recipe needs scores to judge by. Leave out --{name}.")
        self.note = note_for(recipe, scale, flags)

    def run(self, jobs: int | None) -> pd.DataFrame:
        """Return the table of `pcode.load`, with the further columns that the recipe shows."""
        recipe, folder = self._recipe, self._out / "runs"
        table = run_sweep(recipe.sweep(self._scale), folder, jobs, **self._flags)
        if failed := list(table["run"][~table["status"].isin(ENDED)]):
            raise RunError(f"Some runs failed, so there is no verdict. See {folder / failed[0] / 'log.txt'}.")
        if recipe.derive:
            table = runpy.run_path(str(recipe.folder / recipe.derive))["derive"](table)
        return with_derived(table, [name for name in recipe.columns if measured_name(name) in table])

    def carry_out(self, jobs: int | None = None, form: str = "png") -> Findings:
        recipe = self._recipe
        own = own_files_of_reproduction(self._out, f"# {for_markdown(recipe.title)}\n", list(recipe.figures))
        own.require_free(self._out / name for name in ("results.md", *(f"{each}.{form}" for each in recipe.figures)))
        table = self.run(jobs)
        winners = plots.best(table, recipe.tuned_by, [name for name in recipe.per if name in table])
        claims = [claim for claim in recipe.claims if not claim.scales or self._scale in claim.scales]
        findings = Findings(
            summarize(recipe, winners, self.tasks),
            [check(claim, table, recipe.per, recipe.tuned_by) for claim in claims],
            [] if self._scale in recipe.stand_in else list(readings(recipe, winners)),
        )
        page = own.write(self._out / "results.md", as_markdown(recipe, self.note, findings))
        for name, picture in recipe.figures.items():
            try:
                figure = draw(picture, winners, self.note, findings.readings)
            except InputError as error:  # as when a flag fixes the setting along its axis
                log.warning("The figure %s is left out. %s", name, error)
                continue
            findings.files.append(own.write(self._out / f"{name}.{form}", render(figure, f".{form}")))
        findings.files.append(page)
        return findings


def note_for(recipe: Recipe, scale: Scale, flags: Mapping[str, Any]) -> str | None:
    """Say all that keeps the results from being the paper's."""
    parts = []
    if scale in recipe.stand_in:
        parts.append(f"Stand-in data, not the paper's numbers: {recipe.stand_in[scale]}")
    elif recipe.caveat:
        parts.append(recipe.caveat)
    flags = without_credentials(flags)
    changed = {name: value for name, value in flags.items() if name not in FLAGS or FLAGS[name].kind == "result"}
    if changed:
        parts.append(f"Changed from the recipe: {', '.join(f'{name}={value}' for name, value in changed.items())}.")
    return " ".join(parts) or None


def summarize(recipe: Recipe, table: pd.DataFrame, tasks: Sequence[Task]) -> pd.DataFrame:
    """Return a row for each method and problem, with what tuning chose, and the final values."""
    all_series, columns = gather(table), [name for name in recipe.columns if name in table]
    per = [name for name in recipe.per if name in table]
    finals = plots.summary(table, columns)
    about = pd.DataFrame(
        {
            "method": series.method,
            "problem": describe({name: series.settings[name] for name in per}),
            "chosen": describe({name: series.settings.get(name) for name in _tuned(series.method, tasks, per)}),
        }
        for series in all_series
    )
    return pd.concat([about.loc[:, (about != "").any()], finals.loc[:, "seeds":]], axis=1)


def as_markdown(recipe: Recipe, note: str | None, findings: Findings) -> str:
    claims = pd.DataFrame(
        {"claim": each.claim.says, "verdict": each.word, "measured": each.evidence} for each in findings.verdicts
    )
    parts = [f"# {for_markdown(recipe.title)}", *(for_markdown(text) for text in (recipe.source, note) if text)]
    parts += [plots.format_table(table).strip() for table in (claims, findings.summary)]
    if findings.readings:
        parts += [plots.format_table(side_by_side(findings.readings)).strip()]
        parts += map(for_markdown, findings.on_published())
    return "\n\n".join(parts) + "\n"


def _tuned(method: str, tasks: Sequence[Task], per: Collection[str]) -> list[str]:
    """Return the settings that differ among the method's runs on one problem."""
    values: dict[tuple, set[str]] = {}
    for task in tasks:
        if task.label == method:
            problem = repr([task.flags.get(name) for name in per])
            for name, value in task.varied.items():
                values.setdefault((name, problem), set()).add(repr(value))
    return list(dict.fromkeys(name for (name, _), found in values.items() if len(found) > 1))
