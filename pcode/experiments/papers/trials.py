"""The runs of a recipe: the whole grid on the first seed, then each winner on the other seeds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pcode import plots
from pcode.errors import RunError, log, require
from pcode.experiments.papers.recipe import Recipe, Scale
from pcode.experiments.sweep import run_sweep
from pcode.experiments.sweep.expand import expand
from pcode.experiments.sweep.file import allowed, read_sweep
from pcode.experiments.sweep.notices import Notices
from pcode.experiments.sweep.shelf import Shelf
from pcode.experiments.sweep.tasks import make_tasks
from pcode.runs.folder import ENDED


class Trials:
    """Making one checks every run, as far as that needs no data."""

    def __init__(self, recipe: Recipe, scale: Scale, folder: Path, flags: Mapping[str, Any]) -> None:
        self.recipe, self._file, self._folder, self._flags = recipe, recipe.sweep(scale), folder, allowed(flags)
        sweep = read_sweep(self._file)
        self.seeds = [self._flags.pop("manual_seed")] if "manual_seed" in self._flags else sweep.seeds
        entries = expand(sweep, allowed({**self._flags, "manual_seed": self.seeds[0]}))
        self._shelf = Shelf(folder, make_tasks(entries, folder, Notices(is_silent=True)))
        self.tasks = self._shelf.shown
        for name in ("skip_eval", "train_fast"):
            require(
                not self.tasks[0].flags.get(name), f"A recipe needs scores to tune and judge by. Leave out --{name}."
            )

    def is_tuned(self) -> bool:
        return all(self._shelf.status(task) in ENDED for task in self._shelf.distinct)

    def run(self, jobs: int | None) -> pd.DataFrame:
        """The table of `pcode.load` for the winners, with all their seeds."""
        log.info("Every setting, on seed %s:", self.seeds[0])
        tried = self._ended(run_sweep(self._file, self._folder, jobs, **self._flags, manual_seed=self.seeds[0]))
        winners = plots.best(tried, self.recipe.tuned_by, [name for name in self.recipe.per if name in tried])
        if len(self.seeds) == 1:
            return winners
        log.info("The best settings, on every seed:")
        return self._ended(run_sweep(self._sweep_of(set(winners["run"])), self._folder, jobs, **self._flags))

    def _sweep_of(self, runs: set[str]) -> dict[str, Any]:
        apart = {"method", "manual_seed", "keep_checkpoint", *self._flags}  # the sweep sets these
        chosen: dict[str, list[dict[str, Any]]] = {}
        for task in self.tasks:
            if task.path.relative_to(self._folder).as_posix() in runs:
                flags = {name: task.flags[name] for name in task.flags if name in task.used and name not in apart}
                chosen.setdefault(task.label, []).append(flags)
        return {"methods": {label: _method_of(points) for label, points in chosen.items()}, "seeds": self.seeds}

    def _ended(self, table: pd.DataFrame) -> pd.DataFrame:
        if failed := list(table["run"][~table["status"].isin(ENDED)]):
            raise RunError(f"Some runs failed, so there is no verdict. See {self._folder / failed[0] / 'log.txt'}.")
        return table


def _method_of(points: list[dict[str, Any]]) -> dict[str, Any]:
    """An entry of a sweep file with exactly these runs.

    >>> _method_of([{"data": "digits", "lr": 1}, {"data": "digits", "lr": 2}])
    {'data': 'digits', 'grid': {'winner': [{'lr': 1}, {'lr': 2}]}}
    """
    shared = {name: value for name, value in points[0].items() if all((name, value) in p.items() for p in points)}
    return shared | {"grid": {"winner": [{name: p[name] for name in p if name not in shared} for p in points]}}
