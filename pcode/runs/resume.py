"""The settings of a run that goes on: the stored ones, which may change only where no result can tell."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pcode.errors import InputError, log
from pcode.parameters import FLAGS, Settings
from pcode.parameters.reading import canonical, layered
from pcode.runs import RunFolder

BUDGETS = ("num_epochs", "num_iterations", "max_bits", "target_value", "target_metric", "evaluate")
PATHS = ("data", "test_data", "graph_topology", "data_dir", "model_dir")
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


def with_stored_settings(values: Mapping[str, Any], objects: Collection[str]) -> Mapping[str, Any]:
    if not values.get("resume"):
        return values
    folder = RunFolder(Path(values["resume"]).expanduser())
    record = folder.read_record()
    if missing := sorted(set(record.get("objects", ())) - set(objects)):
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
    saving = [name for name in ("save_model", "save_epoch_models") if stored.get(name)]
    kept = [*_KEPT, *(["model_dir"] if stored.get("load_model") else [])]
    if saving and stored.get("model_dir") and not values.get("model_dir"):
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


def changed_settings(
    record: Mapping[str, Any], settings: Settings, used: Collection[str], files: Mapping[str, str]
) -> list[str]:
    """Each change that would alter the result, in words. Budgets are judged apart."""
    stored, now, changes = record["settings"], settings.plain(), []
    for name in dict.fromkeys([*now, *stored]):
        if name in files and name in record.get("files", {}):
            if files[name] != record["files"][name]:
                changes.append(f"the contents of {now[name]} (--{name})")
            continue
        before = stored.get(name, settings.plain_default(name))
        is_in_use = name in used or name in record.get("used", stored)
        if not is_in_use or before == now.get(name) or name in BUDGETS:
            continue
        if name not in FLAGS or FLAGS[name].kind == "result" or name == "log_eval":
            changes.append(f"--{name} {before} → {now.get(name)}")
    return changes


def smaller_budgets(record: Mapping[str, Any], settings: Settings, manifest: Mapping[str, Any] | None) -> list[str]:
    """A budget that was raised may be lowered again, but not below the first, nor below what has been spent."""
    stored, name = record["settings"], "num_epochs" if settings.stop_criteria == "epoch" else "num_iterations"
    least = stored.get(name, 0)
    if manifest:
        length = manifest["timeline"]["steps_per_epoch"] if name == "num_epochs" else 1
        least = min(least, max(manifest["step"], manifest["timeline"]["first_budget"]) / length)
    changes = [f"--{name} {stored[name]} → {getattr(settings, name)}"] if getattr(settings, name) < least else []
    if settings.max_bits and manifest and settings.max_bits != stored.get("max_bits"):
        spent = manifest["rows"][-1]["bits_transmitted"]
        changes += [f"--max_bits {settings.max_bits:g}, with {spent:g} spent"] if settings.max_bits < spent else []
    return changes


def _shapes_results(name: str) -> bool:
    return name not in FLAGS or FLAGS[name].kind in ("result", "report")
