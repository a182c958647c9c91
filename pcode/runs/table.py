"""Every run below a folder, as one DataFrame."""

import json
import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcode.errors import InputError, log, require
from pcode.runs.folder import AXES, MetricsText, Row, RunFolder, parse_metrics
from pcode.runs.provenance.reads import digest

if TYPE_CHECKING:
    import pandas as pd

_ALWAYS = ("graph_topology", "partition_data", "comm_op")


def load(folder: str | os.PathLike, *others: str | os.PathLike) -> "pd.DataFrame":
    """Return a row for each evaluation of each run: `run`, `method`, `status`, the axes, the metrics and the settings.

    A setting that a run does not use is NaN there. A run that has no evaluation yet has one row without metrics.
    `attrs["settings"]` lists the columns that are settings. No plugin is loaded. With several folders, each `run`
    starts with its own.
    """
    import pandas as pd

    found: dict[Path, tuple[dict[str, Any], MetricsText]] = {}
    problem_flags: set[str] = set()
    for root in (Path(each).expanduser() for each in (folder, *others)):
        for path, record, text in _runs_below(root):
            name = path.as_posix() if others else path.relative_to(root).as_posix() if path != root else root.name
            found.setdefault(path.resolve(), (_description(name, record), text))
            problem_flags.update(record.get("problem_flags", ()))
    try:
        metrics = _metrics([text for _, text in found.values()])
    except InputError:
        if len(found) == 1:
            raise
        found = {path: run for path, run in found.items() if _is_sound(run[1])}
        require(found, f"There is no run below {folder} whose metrics.csv can be read.")
        metrics = _metrics([text for _, text in found.values()])
    runs, counts = pd.DataFrame(each for each, _ in found.values()), [text.n_rows or 1 for _, text in found.values()]
    found.clear()  # The files' text is larger than the table.
    runs = runs.rename(columns={name: f"{name}_setting" for name in runs if name in metrics})
    runs = runs.take(runs.index.repeat(counts)).reset_index(drop=True)
    table = pd.concat([runs.iloc[:, :4], metrics, runs.iloc[:, 4:]], axis=1)
    about = [name for name in runs if name.startswith(" ")]  # these are no settings, and yield to a flag of their name
    table = table.drop(columns=about).assign(**{name[1:]: table[name] for name in about if name[1:] not in table})
    table.attrs["settings"] = [name for name in runs.columns[4:] if name not in about]
    table.attrs["problem_flags"] = sorted(problem_flags)
    return table


def _metrics(texts: list[MetricsText]) -> "pd.DataFrame":
    """Return the evaluations of these runs, with an empty row for a run that has none."""
    import pandas as pd

    parts = []
    for header, group in groupby(texts, lambda text: text.header if text.n_rows else None):
        alike = list(group)
        parts.append(pd.DataFrame(index=range(len(alike))) if header is None else parse_metrics(alike))
    table = pd.concat(parts, ignore_index=True).copy()  # The copy joins the columns, or pandas warns of their number.
    return table.reindex(columns=list(dict.fromkeys([*AXES, *table])))


def _is_sound(text: MetricsText) -> bool:
    try:
        parse_metrics([text])
    except InputError as error:
        log.warning("%s That run is left out.", error)
        return False
    return True


def as_frame(rows: list[Row]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows, columns=list(dict.fromkeys([*AXES, *(name for row in rows for name in row)])))


def run_folders(root: Path) -> Iterator[Path]:
    """Find the run folders, passing over hidden ones."""
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if "run.json" in files:
            subfolders[:] = [name for name in subfolders if name != "checkpoint"]
            yield Path(folder)


def _runs_below(root: Path) -> list[tuple[Path, dict[str, Any], MetricsText]]:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the --out of a run or a sweep.")
    paths, found = list(run_folders(root)), []
    for path in paths:
        try:
            record, text = (run := RunFolder(path)).read_record(), run.read_metrics_text()
        except InputError as error:
            if len(paths) == 1:
                raise
            log.warning("%s That run is left out.", error)
            continue
        if text.n_rows < record.get("evaluations", 0):
            log.warning("%s has lost rows of its metrics.csv. Its sweep, or --resume, restores them.", path)
        found.append((path, record, text))
    if not found:
        raise InputError(f"There is no run below {root}: no readable run.json was found.")
    return sorted(found, key=lambda run: _position(*run[:2]))


def _data_version(record: dict[str, Any]) -> str | None:
    """Digest the files and the objects that a run had, apart from its starting rows and models."""
    digests = {str(value) for kind in ("read", "in_memory") for value in record.get(kind, {}).values()}
    for kind in ("files", "objects"):
        digests |= {str(value) for name, value in record.get(kind, {}).items() if name not in ("model_dir", "initial")}
    return digest(sorted(each.encode() for each in digests))[:8] if digests else None


def _position(path: Path, record: dict[str, Any]) -> tuple[tuple[str, ...], int]:
    """Order runs by folder, but those of a sweep, at OUT/OPTIMIZER/KEY, in the order of its methods."""
    place = record.get("place")
    return (path.parts[:-2], place) if isinstance(place, int) else (path.parts, 0)


def _description(name: str, record: dict[str, Any]) -> dict[str, Any]:
    settings = record["settings"]
    head = {
        "run": name,
        "method": settings.get("method") or settings.get("optimizer"),
        "status": record["status"],
        "code_version": record.get("code_version"),
    }
    used = record.get("used", settings)
    names = [name for name in dict.fromkeys([*used, *record.get("given", ()), *_ALWAYS]) if name != "method"]
    cells = {name: _cell(settings.get(name)) if name in used else None for name in names}
    about = {
        "data_version": _data_version(record),
        "spectral_gap": record.get("spectral_gap"),
        "judged_by": record.get("judged_by"),
        "auto": ",".join(record.get("auto", ())) or None,
        "tuned": json.dumps(record["tuned"]) if record.get("tuned") else None,
        "budget": (record.get("tuned") or {}).get("axis"),
        "study": (record.get("tuned") or {}).get("study"),
    }
    own = {f"{name}_setting" if name in head else name: cell for name, cell in cells.items()}
    return head | own | {f" {name}": value for name, value in about.items() if value is not None}


def _cell(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else value
