"""Going on with a stored run: under which settings, from which checkpoint, and what is refused.

`with_stored_settings` runs before the plan is made, and `find_start` after. checkpoints.py then reads the files, and
pcode/optim/state.py puts an algorithm's attributes back.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pcode.errors import InputError, log, require
from pcode.parameters import FLAGS, Settings, result_settings
from pcode.parameters.reading import AUTO, canonical, layered, validate, with_config
from pcode.parameters.settings import LIMITS
from pcode.runs import checkpoints
from pcode.runs.folder import ENDED, RunFolder
from pcode.runs.migrations import (
    with_former_header,
)
from pcode.runs.provenance.differences import BUDGETS, differences, left_to_pcode
from pcode.runs.provenance.identity import Identity, identify
from pcode.training.plan import Plan, objects_among, on_graph_as_begun
from pcode.training.timeline import Rates, Timeline

PATHS = ("data", "test_data", "graph_topology", "data_dir", "model_dir", "device_file", "availability")
# Nothing that names a program or a place to write is taken from a folder, which may be someone else's.
_KEPT = (
    "data_dir",
    "use_lmdb_data",
    "method",
    "checkpoint_every",
    "keep_checkpoint",
    "summary_freq",
    "log_steps",
    "save_all_models",
    "save_some_models",
    "tensorboard",
)


@dataclass(frozen=True)
class Start:
    """This says where a run begins, which is step 0 unless it has a checkpoint."""

    checkpoint: Path | None = None
    manifest: checkpoints.Manifest = field(default_factory=dict)
    record: Mapping[str, Any] | None = None  # This is the record of the run that saved it.
    is_over: bool = False  # whether the folder holds this very run, ended
    as_begun: dict[str, Any] = field(default_factory=dict)  # flags that it does not use, or that are left to pcode
    auto: frozenset[str] = frozenset()  # These of those flags were worked out.

    def continuing(self, plan: Plan) -> Plan:
        """Give flags their first values again, since a rule may have changed, and an unused flag may shift a draw."""
        plan = on_graph_as_begun(plan, self.record or {})
        if not self.as_begun:
            return plan
        settings, open_flags = plan.settings.model_copy(update=self.as_begun), plan.open.difference(self.as_begun)
        return replace(plan, settings=settings, auto=plan.auto.difference(self.as_begun) | self.auto, open=open_flags)


def with_stored_settings(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Lay the flags over those that the run which they `resume` was given."""
    values = with_config(values)
    if not values.get("resume"):
        return values
    folder = RunFolder(Path(values["resume"]).expanduser())
    record = folder.read_record()
    if missing := sorted(set(record.get("objects", ())) - set(objects_among(values))):
        raise InputError(
            f"The run in {folder.path} had {' and '.join(missing)} in memory. Pass them to pcode.run again."
        )
    if record["settings"].get("plugin") and not values.get("plugin"):
        plugins = " ".join(f"--plugin {path}" for path in record["settings"]["plugin"])
        raise InputError(
            f"The run in {folder.path} used plugins, which a folder cannot load. If you trust them, add {plugins}"
        )
    given, used = record.get("given", record["settings"]), record.get("used", record["settings"])
    stored: dict = canonical({name: record["settings"].get(name) for name in given if name in used})
    stored |= {name: AUTO for name in record.get("auto", ()) if name in stored}
    saving = [name for name in ("save_model", "save_epoch_models") if stored.get(name)]
    kept = [*_KEPT, *(["model_dir"] if stored.get("load_model") else [])]
    if saving and stored.get("model_dir") and "model_dir" not in kept and not values.get("model_dir"):
        log.warning("To go on saving models, give --%s True --model_dir %s again.", saving[0], stored["model_dir"])
    else:
        kept += saving
    stored = {name: value for name, value in stored.items() if name in kept or _shapes_results(name)}
    for name in stored.keys() & PATHS:
        there = Path(record.get("directory", "."), str(stored[name]))
        if (name in record.get("files", ()) or name == "data_dir") and there.exists():
            is_same = os.access(stored[name], os.F_OK) and there.samefile(stored[name])
            stored[name] = stored[name] if is_same else str(there)
    return layered(stored, values)


def find_start(plan: Plan, folder: RunFolder) -> Start:
    """Find the start of a run that holds the lease of `folder`. The same command again goes on by itself."""
    settings = plan.settings
    source = RunFolder(settings.resume) if settings.resume else folder
    is_own = source.path.resolve() == folder.path.resolve()
    if not folder.holds_run:
        for path in (folder.metrics_path, folder.checkpoints_path):
            require(not path.exists(), f"{path} exists, and this run would overwrite it. Choose another --out.")
        return Start() if is_own else start_in(plan, source)
    record, is_asked = folder.read_record(), is_own and settings.resume is not None
    if record["status"] in ENDED and not (is_asked and settings.checkpoint_index is None):
        longer = f", or lengthen that run with --resume {folder.path}" if record["status"] == "finished" else "."
        raise InputError(
            f"{folder.path} holds a {record['status']} run, which is never overwritten. Choose another --out{longer}"
        )
    has_new_budget = any(record["settings"].get(name) != getattr(settings, name) for name in BUDGETS)
    is_over = record["status"] == "diverged" or (record["status"] == "finished" and not has_new_budget)
    start = start_in(plan, folder, may_start_anew=record["status"] != "finished" or is_over)
    return replace(start if start.checkpoint or is_own else start_in(plan, source), is_over=is_over)


def start_in(plan: Plan, source: RunFolder, may_start_anew: bool = False) -> Start:
    """Find the checkpoint of `source` to go on from, and refuse a plan of another run."""
    record, index = with_former_header(source.read_record(), plan.settings), plan.settings.checkpoint_index
    if index is not None and source.path.resolve() == Path(plan.settings.resume or "").resolve():
        path = source.checkpoints_path / f"epoch-{index}"
        require(path.is_dir(), f"{path} does not exist. --save_all_models and --save_some_models keep such epochs.")
        start = Start(path, checkpoints.read_manifest(path))
    else:
        start = Start(*checkpoints.latest_good(source.checkpoints_path) or ())
    identity = identify(on_graph_as_begun(plan, record))
    found = differences(record, identity)
    if start.checkpoint and plan.settings.steps_per_epoch == start.manifest["timeline"]["steps_per_epoch"]:
        # The run has this length of epoch already, though earlier releases did not record it for a published command.
        found = [each for each in found if each.name != "steps_per_epoch"]
    changes = _smaller_budgets(record, plan.settings, start.manifest)
    changes += [each.text for each in found if each.kind in ("setting", "file", "object")]
    changes = changes or [each.text for each in found if each.kind == "read" and start.checkpoint]
    require(
        not changes,
        f"{source.path} holds a run with other settings: {'; '.join(changes)}. "
        "Only the budget may grow. To start afresh, leave out --resume and choose another --out.",
    )
    require(start.checkpoint or may_start_anew, f"{source.path} has no whole checkpoint to go on from.")
    if edited := [each.kind for each in found if each.kind in ("problem", "code")]:
        log.warning(
            "The %s has changed since the run in %s began. From here on it is marked as a run of both versions.",
            *(edited[-1], source.path),
        )
    if record["status"] not in ENDED:
        # A sweep's runs also start anew when their block splits, which is no news to the user.
        say = log.warning if start.checkpoint or plan.settings.resume else log.info
        say("Going on with the run in %s from step %d.", source.path, start.manifest.get("step", 0))
        if not start.checkpoint:
            return start
    return _with_flags_as_begun(start, record, plan, identity)


def _with_flags_as_begun(start: Start, record: Mapping[str, Any], plan: Plan, identity: Identity) -> Start:
    left = {name: value for name, value in left_to_pcode(record, identity).items() if value != AUTO}
    auto = frozenset(left.keys() & record.get("auto", ()))
    return replace(start, as_begun=_unused_as_begun(record, plan) | left, auto=auto, record=record)


def equals_unbroken_run(plan: Plan, shorter: RunFolder) -> bool:
    """Tell whether going on from the last checkpoint would end where a new run does."""
    if not (found := checkpoints.latest_good(shorter.checkpoints_path)):
        return False
    settings, manifest = plan.settings, found[1]
    first = Timeline(**manifest["timeline"])
    fresh = Timeline.of(settings, first.steps_per_epoch)
    before, after, unbroken = (
        Rates(settings, each, plan.topology, settings.node_batch_size)
        for each in (first, first.lengthened(settings), fresh)
    )
    steps = np.linspace(1, fresh.steps, 1000).astype(int).tolist()
    return all(np.array_equal((before if step <= first.steps else after).at(step), unbroken.at(step)) for step in steps)


def require_same_run(record: Mapping[str, Any], plan: Plan, remedy: str = "") -> Plan:
    """Return the plan as the stored run had it. Refuse one that would build another model or read other data."""
    record, identity = with_former_header(record, plan.settings), identify(plan)
    changes = [each.text for each in differences(record, identity) if each.kind in ("setting", "file")]
    require(not changes, f"This differs from the run: {'; '.join(changes)}.{remedy}")
    return _with_flags_as_begun(Start(), record, plan, identity).continuing(plan)


def _unused_as_begun(record: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    stored, now = record["settings"], plan.settings.plain()
    acting = {*plan.used, *record.get("used", stored)} - plan.idle
    unused = set(result_settings(stored)) - acting - set(BUDGETS)
    changed = {name: stored[name] for name in unused if stored[name] != now.get(name, stored[name])}
    settings = validate(changed, {})
    return {name: getattr(settings, name) for name in changed}


def _smaller_budgets(record: Mapping[str, Any], settings: Settings, manifest: checkpoints.Manifest) -> list[str]:
    """List the budgets that were lowered below the first one, or below what has been spent."""
    stored, name = record["settings"], settings.length_flag
    least = stored.get(name, 0)
    if manifest:
        length = manifest["timeline"]["steps_per_epoch"] if name == "num_epochs" else 1
        least = min(least, max(manifest["step"], manifest["timeline"]["first_budget"]) / length)
    changes = [f"--{name} {stored[name]} → {getattr(settings, name)}"] if getattr(settings, name) < least else []
    for name, most in settings.limits.items():
        if manifest and most != stored.get(name) and most < (spent := manifest["rows"][-1][LIMITS[name]]):
            changes.append(f"--{name} {most:g}, with {spent:g} spent")
    return changes


def _shapes_results(name: str) -> bool:
    return name not in FLAGS or FLAGS[name].kind in ("result", "report")
