"""`pcode.tune`."""

import importlib.util
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcode.durable import write_text
from pcode.errors import InputError, log, require
from pcode.experiments.sweep import disk
from pcode.experiments.sweep.api import folder_for
from pcode.experiments.sweep.crews.base import Crew
from pcode.experiments.sweep.crews.choose import with_crew
from pcode.experiments.sweep.file import Source, allowed, read_sweep
from pcode.experiments.sweep.notices import Notices
from pcode.experiments.tune import accounts
from pcode.experiments.tune.options import Options, read_options
from pcode.experiments.tune.study import Study, make_studies
from pcode.experiments.tune.tuner import Tuner
from pcode.experiments.tune.winners import as_sweep_file

if TYPE_CHECKING:
    import pandas as pd

TRIALS = ".trials"  # hidden, so that pcode.load never mixes them with the winners' runs
FIRST_TUNING_SEED = 1001
LEADERS_EXPECTED = 8  # trials of a search that are repeated, for the estimate of disk use


@dataclass(frozen=True)
class Tuning:
    """It can be passed to `pcode.sweep`, as the path of its file.

    file: the winners, as a sweep file.
    winners: a row for each method, and each point of its grid, with its settings and score.
    trials: a row for each trial.
    """

    file: Path
    winners: "pd.DataFrame" = field(repr=False)
    trials: "pd.DataFrame" = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.file)


def run_tuning(
    sweep: Source,
    out: str | os.PathLike | None = None,
    jobs: int | None = None,
    *,
    slurm: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    **flags: Any,
) -> Tuning:
    """Search each method's settings on the same budget, and write the winners to OUT/winners.yaml.

    The arguments are those of `pcode.sweep`. Called again, it repeats no trial. After a dry run, `winners` holds the
    ranges that would be searched.
    """
    folder = folder_for(sweep, out)
    require(importlib.util.find_spec("optuna"), "Tuning needs a package that is not installed: pip install optuna")

    def work(crew: Crew) -> Tuning:
        contents, file = read_sweep(sweep), folder / "winners.yaml"
        options = read_options(contents.tune)
        studies = make_studies(contents, allowed(flags), options, folder / TRIALS, Notices())
        _require_tunable(studies, options)
        needed = (options.trials + LEADERS_EXPECTED * (options.repeats - 1)) * disk.estimate(
            [study.sample for study in studies], 0, with_data=not dry_run
        )
        log.info(
            "%d searches of %d trials each, in about %s of %s.",
            len(studies),
            options.trials,
            disk.in_words(needed),
            folder,
        )
        disk.warn_if_short(folder, needed)
        if dry_run:
            return Tuning(file, accounts.ranges(studies), accounts.trials([], options.metric, 1))
        try:
            (folder / TRIALS).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
        fresh = contents.seeds or [1, 2, 3]
        seeds = list(
            itertools.islice((s for s in itertools.count(FIRST_TUNING_SEED) if s not in fresh), options.repeats)
        )
        tuner = Tuner(studies, options, seeds, folder / TRIALS, crew)
        winners = tuner.run()
        accounts.announce(tuner, studies, winners)
        heading = f"The best of {options.trials} trials each, by {options.metric!r} on the seeds {seeds}."
        write_text(file, as_sweep_file(winners, fresh, heading))
        trials = accounts.trials(tuner.history, options.metric, tuner.sign)
        accounts.save(trials, folder / "trials.csv")
        return Tuning(file, accounts.winners(studies, winners, options.metric), trials)

    return with_crew(work, folder, jobs, slurm)


def _require_tunable(studies: list[Study], options: Options) -> None:
    require(
        any(study.search.space for study in studies),
        "There is nothing to tune: every flag that would be searched is set. Leave some out, or add a `search`.",
    )
    for study in studies:
        require("manual_seed" not in study.entry.flags, "Tuning draws its own seeds. Give the winners' under `seeds`.")
        require(
            "validation" not in options.metric or options.validation_fraction or study.settings.validation_fraction,
            f"{options.metric} needs samples held out. Add validation_fraction under `tune`.",
        )
