"""The folder of a sweep: which runs it shows, and under what labels. Nothing in it is ever deleted."""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcode.durable import write_text
from pcode.errors import InputError, log, require, silenced
from pcode.experiments.run_cache.perform import status_of
from pcode.experiments.run_cache.tasks import Task
from pcode.runs import AXES, RunFolder, load
from pcode.runs.folder import ENDED, parse_metrics
from pcode.runs.provenance.differences import in_contents, in_settings, moved_reads
from pcode.runs.table import run_folders
from pcode.training.plan import make_plan
from pcode.training.resume import equals_unbroken_run

if TYPE_CHECKING:
    import pandas as pd

SUPERSEDED = ".superseded"  # hidden, so pcode.load passes over it
NEW_CODE = "its code has changed"
LENGTHS = ("num_iterations", "num_epochs")
_OUTPUTS = (
    *("save_model", "save_epoch_models", "save_all_models", "save_some_models", "keep_checkpoint"),
    *("log_steps", "tensorboard", "wandb"),
)
_TELLING = ("manual_seed", "lr", "n_nodes", "batch_size")  # enough to leave few runs to compare
_WHY = {"failed": "it failed", "running": "another sweep is running it", "missing": "its run.json cannot be read"}


@dataclass(eq=False)
class StoredRun:
    path: Path

    @cached_property
    def record(self) -> dict[str, Any]:
        """Its run.json, which is empty if it cannot be read."""
        try:
            return RunFolder(self.path).read_record()
        except InputError:
            return {}

    @property
    def is_hidden(self) -> bool:
        return self.path.parent.parent.name == SUPERSEDED

    @property
    def is_free(self) -> bool:
        return bool(self.record) and not RunFolder(self.path).lease.holder()

    def other_settings(self, task: Task) -> set[str]:
        return {each.name for each in in_settings(self.record, task.identity)}

    def why_stale(self, task: Task, keeps_old: bool) -> str:
        """Say why this run, which has the task's settings, cannot stand for it, or return "" if it can."""
        record, has_ended = self.record, self.record["status"] in ENDED
        for each in in_contents(record, task.identity):
            if not (each.kind == "code" and keeps_old and has_ended):
                return f"{each.name} {'is gone' if each.kind == 'gone' else 'has changed'}"
        if has_ended and not self._has_all_rows():
            return "its metrics.csv is cut or damaged"
        for name in _OUTPUTS if has_ended else ():
            wanted, had = task.flags.get(name), record["settings"].get(name)
            if wanted and not (set(wanted) <= set(had or ()) if isinstance(wanted, tuple | list) else had):
                return f"it ran without --{name}"
        return ""

    def can_grow_into(self, task: Task) -> bool:
        """Tell whether it is the start of the task's run, with a checkpoint at its end."""
        if self.record.get("status") != "finished" or not RunFolder(self.path).checkpoints_path.is_dir():
            return False
        names = self.other_settings(task)
        if len(names) != 1 or (name := names.pop()) not in LENGTHS or self.why_stale(task, keeps_old=False):
            return False
        with silenced():
            is_shorter = self.record["settings"][name] < task.identity.settings[name]
            return is_shorter and equals_unbroken_run(make_plan(task.flags | task.objects), RunFolder(self.path))

    def _has_all_rows(self) -> bool:
        folder = RunFolder(self.path)
        try:
            with silenced():
                return len(parse_metrics([folder.read_metrics_text()])) >= self.record.get("evaluations", 0)
        except (InputError, OSError):
            return False


@dataclass(frozen=True)
class _Finding:
    run: StoredRun | None  # the one that stands for the task
    outdated: list[StoredRun]
    why: str  # why the task is due, if it is


class RunCache:
    """Tasks with equal settings are done once, and each further label gets a copy of the run.

    With `keeps_old`, a run that has ended stands though the code has changed.
    """

    def __init__(self, out: Path, tasks: list[Task], keeps_old: bool = False) -> None:
        self.out, self._keeps_old = out, keeps_old
        labels = list(dict.fromkeys(task.label for task in tasks))
        tasks = [replace(task, place=labels.index(task.label)) for task in tasks]
        twins: dict[Path, list[Task]] = defaultdict(list)
        for task in sorted(tasks, key=lambda task: (task.label, [*task.files.values()])):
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

        self._wanted = {task.path for task in self.shown}
        self.look()

    def look(self) -> None:
        """Read the folder as it is now, the superseded runs included."""
        self._stored: dict[Path, StoredRun] = {}
        self._groups: dict[tuple, list[StoredRun]] = defaultdict(list)
        for optimizer in {task.path.parent.name for task in self.distinct}:
            for path in sorted([*(self.out / optimizer).glob("*-*"), *(self.out / SUPERSEDED / optimizer).glob("*-*")]):
                if re.match(r"[0-9a-f]{12}-[0-9a-f]{8}", path.name):
                    self._stored[path] = run = StoredRun(path)
                    self._groups[self._group(path, run.record.get("settings", {}))].append(run)
        self._found: dict[Path, _Finding] = {}
        taken: set[StoredRun | None] = set()  # An old run may fit both a flag's default and the value that it had.
        for task in self.distinct:
            self._found[task.path] = self._find(task, taken)
            taken.add(self._found[task.path].run)
        self._found |= {copy.path: self._found[task.path] for task, copy in self._copies}

    def status(self, task: Task) -> str:
        """Return the status that the task will have once the folder is opened."""
        run = self._found[task.path].run
        return status_of(replace(task, path=run.path)) if run else "missing"

    def why_due(self, task: Task) -> str:
        status = self.status(task)
        return "" if status in ENDED else self._found[task.path].why or _WHY.get(status, f"it was {status}")

    def due(self) -> list[Task]:
        tasks = [task for task in self.distinct if self.status(task) not in ENDED]
        return [replace(task, shorter=run.path) if (run := self._shorter(task)) else task for task in tasks]

    def open(self) -> None:
        """Put away the runs that an edit has superseded, and bring back those whose edit was undone."""
        make_folders(self.out, {task.path.parent for task in self.distinct})
        findings = [self._found[task.path] for task in self.distinct]
        outdated = {run.path for each in findings for run in each.outdated} - {
            each.run.path for each in findings if each.run
        }
        for path in outdated:
            self.put_away(path)
        if outdated:
            log.warning("Runs that are out of date were moved to %s: %d.", self.out / SUPERSEDED, len(outdated))
        for task, finding in zip(self.distinct, findings, strict=True):
            if finding.run and finding.run.path != task.path:
                _move(finding.run.path, task.path)
                finding.run.path = task.path
            _relabel(task)

    def put_away_other_winners(self) -> None:
        """Put away the runs of an earlier comparison in this folder. They come back if they are wanted again."""
        needed = self._wanted | {each.run.path for each in self._found.values() if each.run}
        for path in list(run_folders(self.out)):
            run = StoredRun(path)
            if path not in needed and path.parent.parent == self.out and run.record.get("tuned") and run.is_free:
                self.put_away(path)
        self.look()

    def put_away(self, path: Path) -> None:
        hidden = self.out / SUPERSEDED / path.relative_to(self.out)
        _move(path, hidden.with_name(f"{path.name}.{secrets.token_hex(4)}") if hidden.exists() else hidden)

    def close(self) -> None:
        for task, copy in self._copies:
            if RunFolder(task.path).holds_run and not _is_copy_of(task.path, copy.path):
                _copy(task.path, copy.path)
        for task in self.shown:
            _relabel(task)

    def table(self) -> "pd.DataFrame":
        """Return the table of pcode.load, for these runs alone and in their order."""
        import pandas as pd

        whole = load(self.out)
        attrs = whole.attrs
        labels = {task.path.relative_to(self.out).as_posix(): task.label for task in self.shown}
        if unreadable := sorted(labels.keys() - set(whole["run"])):
            whole = pd.concat([whole, pd.DataFrame({"run": unreadable, "status": "failed"})], ignore_index=True)
        places = whole["run"].map({run: place for place, run in enumerate(labels)}).dropna()
        table = whole.loc[places.sort_values(kind="stable").index].reset_index(drop=True)
        if len(table) < len(whole):
            others = [name for name in table if name not in (*AXES, "method") and table[name].isna().all()]
            table = table.drop(columns=others)
        table["method"] = table["run"].map(labels)  # a sweep that shares the folder may have its own
        table.attrs = attrs | {"settings": [name for name in attrs["settings"] if name in table]}
        return table

    def _find(self, task: Task, taken: set[StoredRun | None]) -> _Finding:
        own = self._stored.get(task.path)
        if own and not own.is_free:
            return _Finding(own, [], "")
        others = [
            run
            for run in self._like(task)
            if run.path not in self._wanted and run not in taken and not run.other_settings(task) and run.is_free
        ]
        runs = [own, *others] if own else others
        originals = [run for run in runs if not run.record.get("is_copy")]
        sound = (
            run for keeps_old in (False, self._keeps_old) for run in originals if not run.why_stale(task, keeps_old)
        )
        chosen, outdated = next(sound, None), [run for run in runs if not run.is_hidden]
        if chosen:
            return _Finding(chosen, [run for run in outdated if run is not chosen], "")
        if not outdated and (shorter := self._shorter(task)):
            return _Finding(None, [], f"it goes on from the shorter {shorter.path.name}")
        return _Finding(None, outdated, outdated[0].why_stale(task, self._keeps_old) if outdated else "it is new")

    def _like(self, task: Task) -> list[StoredRun]:
        """Return the readable runs that may have its settings, the latest first."""
        runs = [run for run in self._groups.get(self._group(task.path, task.identity.settings), ()) if run.record]
        return sorted(runs, key=lambda run: str(run.record.get("ended")), reverse=True)

    def _group(self, path: Path, settings: Mapping[str, Any]) -> tuple:
        """A key is quick to find, but a new release changes keys, and so do a longer budget and a moved --data_dir."""
        return path.parent.name, *(str(settings.get(name)) for name in _TELLING)

    def _shorter(self, task: Task) -> StoredRun | None:
        runs = [run for run in self._like(task) if not run.is_hidden and run.can_grow_into(task)]
        return max(runs, key=lambda run: [run.record["settings"][name] for name in LENGTHS], default=None)


def make_folders(out: Path, folders: Iterable[Path]) -> None:
    """Make folders within `out`, which is to hold many runs."""
    require(not RunFolder(out).holds_run, f"{out} is the folder of one run. Choose another --out.")
    try:
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None


def _relabel(task: Task) -> None:
    """Labels, their order and the paths of files are no part of a run's key, so a run takes on the present ones."""
    folder = RunFolder(task.path)
    with suppress(InputError):
        record = folder.read_record()
        new = record | task.notes
        new["settings"] = record["settings"] | {"method": task.label, **task.files}
        if not task.files.items() <= record["settings"].items():
            moved = moved_reads(record, task.identity)
            new["read"] = {str(moved.get(name, name)): digest for name, digest in record.get("read", {}).items()}
            new["directory"] = str(Path.cwd())
        if record["status"] in (*ENDED, "failed") and new != record:
            folder.write_record(new)


def _is_copy_of(source: Path, copy: Path) -> bool:
    try:
        one, other = (
            (each.read_record()["started"], each.metrics_path.read_bytes()) for each in map(RunFolder, (source, copy))
        )
    except (InputError, OSError, KeyError):
        return False
    return one == other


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
    copy.write_record(stored.read_record() | {"is_copy": True})
