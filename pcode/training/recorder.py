"""A run's hold on its folder: choosing it, taking it, and keeping run.json and log.txt."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pcode.errors import InputError, log, require
from pcode.runs import RunFolder
from pcode.runs.folder import ENDED
from pcode.runs.provenance.identity import Dependencies, file_digests, provenance
from pcode.training.method import declared_flags, uses_graph
from pcode.training.plan import Plan

QUICK_SPECTRUM = 1024  # nodes, up to which the spectral gap is recorded
NEEDS_FOLDER = ("checkpoint_every", "save_all_models", "save_some_models", "log_steps", "tensorboard", "max_restarts")


def choose_folder(plan: Plan, always: bool) -> Path | None:
    """Choose the run's folder. The command line always writes one, and `pcode.run` only when it is given one."""
    settings = plan.settings
    if named := settings.out or settings.checkpoint_dir:
        return Path(named)
    if settings.resume and settings.checkpoint_index is None:
        return Path(settings.resume)
    if not (always or "checkpoint" in plan.given):
        asked = [name for name in NEEDS_FOLDER if getattr(settings, name)]
        asked += [
            name for name in ("save_model", "save_epoch_models") if getattr(settings, name) and not settings.model_dir
        ]
        require(not asked, f"{' and '.join(asked)} would write to the run folder, but there is none. Set out.")
        return None
    names = ["problem"] if "problem" in plan.objects else [Path(settings.data).name, settings.arch]
    parent = Path(settings.checkpoint, *map(_plain, [*names, *filter(None, [settings.experiment])]))
    if settings.timestamp:
        return parent / _plain(settings.timestamp)
    return parent / f"{datetime.now():%Y-%m-%d_%H-%M-%S.%f}_{_plain(settings.optimizer)}"


class Recorder:
    """Only rank 0 has a recorder. `claim` takes the folder, and nothing in it changes until `begin`."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        self._record: dict[str, Any] = {}
        self._made: list[Path] = []

    def claim(self) -> None:
        folder = self.folder
        self._made = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            # The ranks of a job that was just killed may need a moment to go.
            is_ours = folder.lease.acquire(timeout=5 if folder.holds_run else 0)
        except OSError as error:
            raise InputError(f"Cannot write to {folder.path}: {error.strerror}. Choose another --out.") from None
        require(is_ours, f"{folder.path} is in use by {folder.lease.holder() or 'another run'}. Choose another --out.")

    def begin(
        self, plan: Plan, dependencies: Dependencies, before: Mapping[str, Any] | None = None, device: Any = None
    ) -> None:
        """Write run.json. `before` is the record of the run whose checkpoint this one goes on from."""
        self._made, self._dependencies, before, version = [], dependencies, before or {}, dependencies.version
        in_memory = {
            name: _joined(before.get("in_memory", {}).get(name), now) for name, now in version["in_memory"].items()
        }
        self._record = {
            "status": "running",
            "error": None,
            "started": _now(),
            **provenance(),
            "device": device or before.get("device"),
            "code_version": _joined(before.get("code_version"), version["code_version"]),
            "has_ledger": True,  # whether own_files.py lists all that the run has saved
            "directory": str(Path.cwd()),
            "files": file_digests(plan),
            "objects": version["objects"] | before.get("objects", {}),
            "in_memory": in_memory,
            "start": version["start"],
            "read": dependencies.files_read() or before.get("read", {}),
            "spectral_gap": _spectral_gap(plan),
            "problem_flags": _problem_flags(plan),
            "judged_by": plan.problem_class.judged_by,
            **plan.notes,
            "given": sorted(plan.given),
            "auto": sorted(plan.auto | plan.open),
            "used": list(plan.settings.plain(plan.used)),
            "settings": plan.settings.plain(),
        }
        self.folder.write_record(self._record)

    def end(self, status: str, error: str | None = None, evaluations: int = 0, **further: Any) -> None:
        if not self._record or not self.folder.lease.is_ours:
            return
        length = len(self.folder.metrics_path.read_text(encoding="utf-8")) if status in ENDED else None
        ending = {"ended": _now(), "evaluations": evaluations, "metrics_length": length, **further}
        read = (
            self._dependencies.files_read() | self._record["read"]
        )  # as each was first, should it change during the run
        self.folder.write_record({**self._record, "status": status, "error": error, "read": read, **ending})
        self._record = {}  # whatever goes wrong after this, the outcome stands

    def release(self) -> None:
        self.folder.lease.release()
        for path in self._made:  # a run that was refused leaves nothing behind
            with suppress(OSError):
                path.rmdir()


class LogFile:
    """It writes a run's log.txt, and holds lines back until the folder is the run's own.

    While it is entered, the lines that are logged go to this run alone, and not to all runs of the block.
    """

    def __init__(self, logs: "Logs") -> None:
        self._logs = logs
        self.warned: dict[str, str] = {}  # The run's first warning of each kind, by its template.
        self._held: list[str] = []
        self._path: Path | None = None

    def __enter__(self) -> None:
        self._logs.only = self

    def __exit__(self, *error: object) -> None:
        self._logs.only = None

    def add(self, line: str) -> None:
        self._held.append(line)
        if self._path:
            self.write_to(self._path)

    def write_to(self, path: Path) -> None:
        self._path = path
        with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(self._held)
            self._held.clear()


class Logs(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.files: list[LogFile] = []
        self.only: LogFile | None = None

    def new_file(self) -> LogFile:
        self.files.append(LogFile(self))
        return self.files[-1]

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {record.getMessage()}\n"
        for file in [self.only] if self.only else self.files:
            file.add(line)
            if record.levelno >= logging.WARNING:
                file.warned.setdefault(str(record.msg), record.getMessage())


@contextmanager
def logging_on(rank: int) -> Iterator[Logs]:
    """Collect the log's lines. Only rank 0 logs, since the others would say the same."""
    logs, level = Logs(), log.level
    log.addHandler(logs)
    log.setLevel(logging.ERROR if rank else logging.DEBUG)
    try:
        yield logs
    finally:
        log.removeHandler(logs)
        log.setLevel(level)


def _joined(before: str | None, now: str) -> str:
    """Join the versions under which a run has gone on, so that it is never averaged with runs of either.

    >>> _joined(None, "b"), _joined("a", "b"), _joined("a+b", "b")
    ('b', 'a+b', 'a+b')
    """
    return now if not before else before if before.endswith(now) else f"{before}+{now}"


def _problem_flags(plan: Plan) -> list[str]:
    """Return the flags that a data set, a model, a graph or a partition declares for itself."""
    of_problem = ("data", "arch", "graph_topology", "partition_data")
    return sorted(declared_flags((registry, name) for registry, name in plan.parts if registry.flag in of_problem))


def _spectral_gap(plan: Plan) -> float | None:
    is_known = plan.topology.is_complete or plan.topology.n <= QUICK_SPECTRUM
    return float(f"{plan.topology.spectral_gap:.6g}") if is_known and uses_graph(plan.settings) else None


def _plain(name: str) -> str:
    """Make the name one level of a path, which cannot lead elsewhere."""
    return re.sub(r"[/\\\0]|^\.+", "_", name)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
