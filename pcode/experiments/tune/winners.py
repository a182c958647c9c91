"""The winners, as a sweep file."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from pcode.build.plan import RUNS_PROGRAMS, all_declared_flags
from pcode.experiments.sweep.file import VERSION
from pcode.experiments.tune.tuner import Winner
from pcode.parameters.reading import layered, validate

Values = dict[str, Any]


def as_sweep_file(winners: list[Winner], seeds: list[int], heading: str) -> str:
    """It stands alone, and its paths hold from any folder."""
    runs = [(winner.study.sample.label, _flags(winner)) for winner in winners]
    tuned = {name for winner in winners for name in winner.study.search.space}
    base = _common([flags for _, flags in runs], apart={"optimizer", *tuned})
    points = defaultdict(list)
    for label, flags in runs:
        points[label].append({name: value for name, value in flags.items() if name not in base})
    methods = {}
    for label, of_method in points.items():
        methods[label] = own = _common(of_method, apart=set())
        if len(of_method) > 1:
            own["grid"] = {"tuned": [{n: value for n, value in flags.items() if n not in own} for flags in of_method]}
    content = {"version": VERSION, "base": base, "methods": methods, "seeds": seeds}
    return f"# {heading}\n{yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=120)}"


def _flags(winner: Winner) -> Values:
    study = winner.study
    flags = layered(study.entry.flags, winner.trial.flags if winner.trial else {})
    ignored = {"manual_seed", *RUNS_PROGRAMS, *(name for name in study.entry.swept if name not in study.varied)}
    values = validate(flags, all_declared_flags(flags)).plain(flags.keys() - ignored)
    for name in values.keys() & {*study.sample.files, "data_dir", "hostfile"}:
        values[name] = values[name] and str(Path(values[name]).absolute())
    if "plugin" in values:
        values["plugin"] = [str(Path(path).absolute()) for path in values["plugin"]]
    return values


def _common(runs: list[Values], apart: set[str]) -> Values:
    return {
        name: list(value) if isinstance(value, list) else value
        for name, value in runs[0].items()
        if name not in apart and all(name in other and other[name] == value for other in runs)
    }
