"""One method at one point of the grid: what is searched for it, and its trials."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pcode.build.plan import all_declared_flags, make_plan
from pcode.errors import InputError, log, require
from pcode.experiments.sweep.expand import MOST_RUNS, Entry, expand
from pcode.experiments.sweep.file import Flags, Method, Sweep, section
from pcode.experiments.sweep.notices import Notices, hushed
from pcode.experiments.sweep.tasks import Task, load_all_plugins, make_task
from pcode.experiments.tune.options import BUDGET, Options, is_tunable, read_space
from pcode.experiments.tune.search import Point, Search, Space
from pcode.experiments.tune.trials import Trial
from pcode.optim import algorithms
from pcode.optim.search import Range
from pcode.parameters import FLAGS, Settings
from pcode.parameters.reading import layered, validate

STEP_SIZES = Range(0.01, 3.0)  # unless the algorithm declares its own


@dataclass
class Study:
    entry: Entry
    search: Search
    settings: Settings  # at the centre of the space
    laplacian_norm: float
    sample: Task  # the run at that centre
    trials: list[Trial] = field(default_factory=list)

    @property
    def varied(self) -> dict[str, Any]:
        return {name: value for name, value in self.sample.varied.items() if name != "manual_seed"}

    def __str__(self) -> str:
        return str(replace(self.sample, varied=self.varied))

    def flags_at(self, point: Point) -> dict[str, Any]:
        return _in_flags(self.search.space, point, self.settings.lr, self.laplacian_norm)

    def ranked(self) -> list[Trial]:
        return sorted(self.trials, key=Trial.rank)


def make_studies(sweep: Sweep, overrides: Flags, options: Options, out: Path, notices: Notices) -> list[Study]:
    entries = expand(replace(sweep, seeds=[]), overrides)
    require(
        len(entries) * options.trials <= MOST_RUNS,
        f"This would take more than {MOST_RUNS:,} trials, which is the limit. Thin the grid, or lower `trials`.",
    )
    load_all_plugins(entries)
    shared = read_space(section(sweep.tune, "search"))
    studies: dict[tuple[str, Path], Study] = {}
    for entry in entries:
        method = sweep.methods.get(entry.label or "", Method())
        own = read_space(method.search)
        for name in own.keys() & {*method.flags, *method.grid}:
            raise InputError(f"{entry.label}: {name} is both set and searched. Keep one.")
        fixed = {*method.flags, *entry.swept, *overrides}
        asked = {name: span for name, span in (shared | own).items() if name not in fixed}
        study = _study(entry, asked, options, out, notices)
        sample = study.sample
        notices.count_flags(sample.label, [*entry.flags, *asked], entry.swept, sample.used, sample.varied)
        studies.setdefault((sample.label, sample.path), study)
    notices.announce_unused()
    _require_fair(list(studies.values()))
    return list(studies.values())


def _study(entry: Entry, asked: Space, options: Options, out: Path, notices: Notices) -> Study:
    try:
        given = validate(entry.flags, all_declared_flags(entry.flags))
        declared = {"lr": STEP_SIZES, **getattr(algorithms[given.optimizer], "search_space", {})}
        space = {name: span for name, span in declared.items() if name not in entry.flags and is_tunable(name)} | asked
        # A range for all methods may name a flag that this one refuses, such as local_step.
        needed = {name: span for name, span in space.items() if name in declared or name not in FLAGS}
        with hushed():
            plan = make_plan(layered(entry.flags, _in_flags(needed, Search(needed).centre(), given.lr, 1.0)))
    except InputError as error:
        raise InputError(f"{entry.label}: {error}" if entry.label else str(error)) from None
    search = Search({name: span for name, span in space.items() if name in plan.used}, options.extend)
    needs_norm = any("L" in span.unit for span in search.space.values() if isinstance(span, Range))
    norm = plan.topology.laplacian_norm if needs_norm else 1.0
    centre = layered(entry.flags, _in_flags(search.space, search.centre(), given.lr, norm))
    study = Study(entry, search, plan.settings, norm, make_task(replace(entry, flags=centre), out, notices))
    kept = [name for name in declared if name in plan.used and name not in search.space and name not in entry.swept]
    if kept:
        notices.pass_on(study.sample.label, {f"{entry.label} {kept}": f"not searched, but as set: {', '.join(kept)}."})
    return study


def _in_flags(space: Space, point: Point, lr: float, laplacian_norm: float) -> dict[str, Any]:
    """To three digits, which is what a paper would print. The step size comes first, as others may be its multiples."""
    flags: dict[str, Any] = {}
    for name in sorted(space, key=lambda name: name != "lr"):
        span, value = space[name], point[name]
        if isinstance(span, Range) and (isinstance(value, float) or span.unit != "1"):
            value = float(f"{value * span.scale(flags.get('lr', lr) or 1.0, laplacian_norm):.3g}")
        flags[name] = value
    return flags


def _require_fair(studies: list[Study]) -> None:
    budgets, objectives = defaultdict(set), defaultdict(set)
    for study in studies:
        settings, label = study.settings, study.sample.label
        require(settings.target_value is None, f"{label}: target_value would end trials unequally. Leave it out.")
        names = ["max_bits"] if settings.max_bits else [name for name in BUDGET[1:3] if name in study.sample.used]
        budgets[label].add(f"{names[0]} {getattr(settings, names[0]):g}")
        objectives[label].add((settings.weight_decay, settings.nonconvex_penalty))
    first = next(iter(budgets))
    for label, budget in budgets.items():
        require(
            budget == budgets[first],
            f"{first} has {', '.join(sorted(budgets[first]))} but {label} has {', '.join(sorted(budget))}. "
            "Every method is tuned on the same budget, so set it under `base` alone.",
        )
    if any(objective != objectives[first] for objective in objectives.values()):
        log.warning("The methods differ in weight_decay or nonconvex_penalty, so they minimise different objectives.")
