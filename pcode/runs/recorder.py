"""A run's hold on its folder: choosing it, finding where to go on from, and keeping run.json and log.txt."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pcode.build.plan import Plan
from pcode.errors import InputError, log, require
from pcode.runs import RunFolder, checkpoints
from pcode.runs.folder import ENDED
from pcode.runs.identity import code_version, file_digests, object_digests, provenance
from pcode.runs.resume import BUDGETS, changed_settings, smaller_budgets

Start = tuple[Path, checkpoints.Manifest] | None
NEEDS_FOLDER = ("checkpoint_every", "save_all_models", "save_some_models", "log_steps", "tensorboard", "max_restarts")


def choose_folder(plan: Plan, always: bool) -> Path | None:
    """The command line always writes a folder; `pcode.run` only when it is given one."""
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
    """Rank 0 has it. Entering takes the folder; nothing in it changes until `begin`."""

    def __init__(self, plan: Plan, path: Path) -> None:
        self.folder = RunFolder(path)
        self.is_over = False  # whether the folder holds this very run, ended
        self._plan = plan
        self._record: dict[str, Any] = {}
        self._made: list[Path] = []

    def claim(self) -> Start:
        folder, settings = self.folder, self._plan.settings
        self._made = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            # The ranks of a job that was just killed may need a moment to go.
            is_ours = folder.lease.acquire(patience=5 if folder.holds_run else 0)
        except OSError as error:
            raise InputError(f"Cannot write to {folder.path}: {error.strerror}. Choose another --out.") from None
        require(is_ours, f"{folder.path} is in use by {folder.lease.holder() or 'another run'}. Choose another --out.")
        source = RunFolder(settings.resume) if settings.resume else folder
        if source.path.resolve() != folder.path.resolve() and not folder.holds_run:
            self._require_unoccupied()
            return find_start(self._plan, source)
        if not folder.holds_run:
            self._require_unoccupied()
            return None
        record = folder.read_record()
        is_asked = settings.resume is not None and source.path.resolve() == folder.path.resolve()
        if record["status"] in ENDED and not (is_asked and settings.checkpoint_index is None):
            longer = f", or lengthen that run with --resume {folder.path}" if record["status"] == "finished" else "."
            raise InputError(
                f"{folder.path} holds a {record['status']} run, which is never overwritten. "
                f"Choose another --out{longer}"
            )
        self.is_over = record["status"] == "diverged" or (
            record["status"] == "finished" and not self._has_new_budget(record)
        )
        start = find_start(self._plan, folder, may_start_anew=record["status"] != "finished" or self.is_over)
        return start if start or is_asked or not settings.resume else find_start(self._plan, source)

    def begin(self) -> None:
        plan, self._made = self._plan, []
        self._record = {
            "status": "running",
            "error": None,
            "started": _now(),
            **provenance(),
            "code_version": code_version(plan),
            "directory": str(Path.cwd()),
            "files": file_digests(plan),
            "objects": object_digests(plan),
            "given": sorted(plan.given),
            "used": list(plan.settings.plain(plan.used)),
            "settings": plan.settings.plain(),
        }
        self.folder.write_record(self._record)

    def end(self, status: str, error: str | None = None, evaluations: int = 0) -> None:
        if not self._record or not self.folder.lease.is_ours:
            return
        length = len(self.folder.metrics_path.read_text(encoding="utf-8")) if status in ENDED else None
        ending = {"ended": _now(), "evaluations": evaluations, "metrics_length": length}
        self.folder.write_record({**self._record, "status": status, "error": error, **ending})
        self._record = {}  # whatever goes wrong after this, the outcome stands

    def release(self) -> None:
        self.folder.lease.release()
        for path in self._made:  # a run that was refused leaves nothing behind
            with suppress(OSError):
                path.rmdir()

    def _has_new_budget(self, record: dict[str, Any]) -> bool:
        return any(record["settings"].get(name) != getattr(self._plan.settings, name) for name in BUDGETS)

    def _require_unoccupied(self) -> None:
        for path in (self.folder.metrics_path, self.folder.checkpoints_path):
            require(not path.exists(), f"{path} exists, and this run would overwrite it. Choose another --out.")


def find_start(plan: Plan, source: RunFolder, may_start_anew: bool = False) -> Start:
    """The checkpoint of `source` to go on from, once the plan is known to be of the same run."""
    record, index = source.read_record(), plan.settings.checkpoint_index
    if index is not None and source.path.resolve() == Path(plan.settings.resume or "").resolve():
        path = source.checkpoints_path / f"epoch-{index}"
        require(path.is_dir(), f"{path} does not exist. --save_all_models and --save_some_models keep such epochs.")
        start: Start = path, checkpoints.read_manifest(path)
    else:
        start = checkpoints.latest_good(source.checkpoints_path)
    changes = smaller_budgets(record, plan.settings, start[1] if start else None)
    changes += changed_settings(record, plan.settings, plan.used, file_digests(plan))
    objects, before = object_digests(plan), record.get("objects", {})
    changes += [f"the {name} in memory" for name in {**objects, **before} if objects.get(name) != before.get(name)]
    require(
        not changes,
        f"{source.path} holds a run with other settings: {'; '.join(changes)}. "
        "Only the budget may grow. To start afresh, leave out --resume and choose another --out.",
    )
    require(start or may_start_anew, f"{source.path} has no whole checkpoint to go on from.")
    if record.get("code_version") != code_version(plan):
        log.warning("The code has changed since the run in %s began.", source.path)
    if record["status"] not in ENDED:
        log.warning("Going on with the run in %s from step %d.", source.path, start[1]["step"] if start else 0)
    return start


class LogFile(logging.Handler):
    """log.txt. It holds lines back until the folder is the run's own."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[str] = []
        self._path: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self._held.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {record.getMessage()}\n")
        if self._path:
            self.write_to(self._path)

    def write_to(self, path: Path) -> None:
        self._path = path
        with suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(self._held)
            self._held.clear()


@contextmanager
def logging_on(rank: int) -> Iterator[LogFile]:
    """Only rank 0 speaks, since the others would say the same."""
    file, level = LogFile(), log.level
    log.addHandler(file)
    log.setLevel(logging.ERROR if rank else logging.DEBUG)
    try:
        yield file
    finally:
        log.removeHandler(file)
        log.setLevel(level)


def _plain(name: str) -> str:
    """One level of a path, which cannot lead elsewhere."""
    return re.sub(r"[/\\\0]|^\.+", "_", name)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
