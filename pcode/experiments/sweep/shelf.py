"""The folder of a sweep: which runs it shows, and under what labels. Nothing in it is ever deleted."""

import os
import secrets
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcode.durable import write_text
from pcode.errors import InputError, log, require
from pcode.experiments.sweep.perform import status_of
from pcode.experiments.sweep.tasks import Task
from pcode.runs import AXES, RunFolder, load
from pcode.runs.folder import ENDED

if TYPE_CHECKING:
    import pandas as pd

SUPERSEDED = ".superseded"  # hidden, so pcode.load passes over it


class Shelf:
    """Tasks with equal settings are done once, and each further label gets a copy of the run."""

    def __init__(self, out: Path, tasks: list[Task]) -> None:
        self.out = out
        self._places = {label: place for place, label in enumerate(dict.fromkeys(task.label for task in tasks))}
        twins: dict[Path, list[Task]] = defaultdict(list)
        for task in sorted(tasks, key=lambda task: (task.label, [task.flags[name] for name in task.files])):
            twins[task.path].append(task)
        self.shown: list[Task] = []  # in the order of the file, each with a folder of its own
        self._copies: list[tuple[Task, Task]] = []
        self.distinct: list[Task] = []
        for task in tasks:
            if place := twins[task.path].index(task):
                self.shown.append(replace(task, path=task.path.with_name(f"{task.path.name}-{place + 1}")))
                self._copies.append((task, self.shown[-1]))
            else:
                self.shown.append(task)
                self.distinct.append(task)

    def status(self, task: Task) -> str:
        """What it will be once the folder is opened."""
        stored = task if task.path.exists() else replace(task, path=self._hidden(task.path))
        return "missing" if _is_misfiled(stored) else status_of(stored)

    def open(self) -> None:
        """Put away the runs that an edit has superseded, and bring back those whose edit was undone."""
        require(not RunFolder(self.out).holds_run, f"{self.out} is the folder of one run. Choose another --out.")
        wanted, alike = {task.path for task in self.shown}, defaultdict(list)
        for task in self.distinct:
            alike[task.path.parent, task.path.name.partition("-")[0]].append(task)
        try:
            for parent in {task.path.parent for task in self.distinct}:
                parent.mkdir(parents=True, exist_ok=True)
            stored = [path for parent in {parent for parent, _ in alike} for path in parent.iterdir()]
        except OSError as error:
            raise InputError(f"Cannot write to {self.out}: {error.strerror}. Choose another --out.") from None
        old = [
            path
            for path in stored
            if path not in wanted and _is_superseded(path, alike.get((path.parent, path.name.partition("-")[0]), []))
        ]
        for task in self.distinct:
            if not task.path.exists() and self._hidden(task.path).exists():
                _move(self._hidden(task.path), task.path)
        misfiled = [task.path for task in self.shown if _is_misfiled(task)]
        for path in old + misfiled:
            hidden = self._hidden(path)
            keeps_name = path not in wanted and not hidden.exists()
            _move(path, hidden if keeps_name else hidden.with_name(f"{path.name}.{secrets.token_hex(4)}"))
        if count := len(old + misfiled):
            log.warning("Runs of other code or file contents were moved to %s: %d.", self.out / SUPERSEDED, count)
        for task in self.distinct:
            _relabel(task, self._places[task.label])

    def close(self) -> None:
        for task, copy in self._copies:
            if status_of(copy) not in ENDED and RunFolder(task.path).holds_run:
                _copy(task.path, copy.path)
        for task in self.shown:
            _relabel(task, self._places[task.label])

    def table(self) -> "pd.DataFrame":
        """That of pcode.load, for these runs alone and in their order."""
        import pandas as pd

        whole = load(self.out)
        settings = whole.attrs["settings"]
        labels = {task.path.relative_to(self.out).as_posix(): task.label for task in self.shown}
        if unreadable := sorted(labels.keys() - set(whole["run"])):
            whole = pd.concat([whole, pd.DataFrame({"run": unreadable, "status": "failed"})], ignore_index=True)
        places = whole["run"].map({run: place for place, run in enumerate(labels)}).dropna()
        table = whole.loc[places.sort_values(kind="stable").index].reset_index(drop=True)
        if len(table) < len(whole):
            others = [name for name in table if name not in (*AXES, "method") and table[name].isna().all()]
            table = table.drop(columns=others)
        table["method"] = table["run"].map(labels)  # a sweep that shares the folder may have its own
        table.attrs["settings"] = [name for name in settings if name in table]
        return table

    def _hidden(self, path: Path) -> Path:
        return self.out / SUPERSEDED / path.relative_to(self.out)


def _is_superseded(path: Path, alike: list[Task]) -> bool:
    """`alike` have the settings of the run at `path`, but for their files. A run on other files is another run."""
    folder = RunFolder(path)
    if not alike or folder.lease.holder():
        return False
    try:
        record = folder.read_record()
    except InputError:
        return False

    def names_same_file(task: Task, name: str) -> bool:
        stored = Path(record.get("directory", ""), str(record["settings"].get(name)))
        is_equal = record.get("files", {}).get(name) == task.files[name]
        return is_equal or os.path.realpath(stored) == os.path.realpath(task.flags[name])

    return any(all(names_same_file(task, name) for name in task.files) for task in alike)


def _is_misfiled(task: Task) -> bool:
    """Whether its code or files were edited between its being keyed and its start, as while it waited in a queue."""
    try:
        record = RunFolder(task.path).read_record()
    except InputError:
        return False
    return record["status"] != "running" and (record.get("code_version"), record.get("files")) != (
        task.code,
        task.files,
    )


def _relabel(task: Task, place: int) -> None:
    """Labels, their order and the paths of files are no part of a run's key, so a run takes on the present ones."""
    folder = RunFolder(task.path)
    names: dict[str, Any] = {name: task.flags[name] for name in ("method", *task.files)}
    with suppress(InputError):
        record = folder.read_record()
        is_current = names.items() <= record["settings"].items() and record.get("place") == place
        if record["status"] in (*ENDED, "failed") and not is_current:
            directory = {"directory": str(Path.cwd())} if task.files else {}
            folder.write_record({**record, **directory, "place": place, "settings": record["settings"] | names})


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):  # another sweep has just moved it
        source.rename(target)


def _copy(source: Path, target: Path) -> None:
    """Each file appears whole, and run.json last."""
    target.mkdir(exist_ok=True)
    stored, copy = RunFolder(source), RunFolder(target)
    if stored.metrics_path.exists():
        write_text(copy.metrics_path, stored.metrics_path.read_text(encoding="utf-8"))
    write_text(copy.log_path, f"A copy of the run in {source.name}, which has the same settings.\n")
    copy.write_record(stored.read_record())
