"""Is this the same run? Resuming, loading a model and the run cache all ask here, and act on the kinds they mind."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pcode.credentials import without_credentials
from pcode.parameters import FLAGS, Settings
from pcode.parameters.settings import LIMITS
from pcode.runs.migrations import FORMER_DEFAULTS, is_of_first_releases
from pcode.runs.provenance.identity import BESIDE_PLUGIN, Identity, plugin_folder
from pcode.runs.provenance.reads import has_digest

BUDGETS = ("num_epochs", "num_iterations", *LIMITS, "target_value", "target_metric", "evaluate")
Record = Mapping[str, Any]  # the contents of run.json


class Difference(NamedTuple):
    kind: Literal[
        "setting",  # A flag that changes the result has another value.
        "budget",
        "recorded",  # A flag differs that changes only what is recorded.
        "source",  # A flag names another file or folder, or an object in memory has taken its place.
        "file",  # The file that a flag names has other contents.
        "read",  # A file that the run read has other contents.
        "gone",  # A file that the run read is missing.
        "object",  # The data, the graph or the frozen weights in memory differ.
        "problem",  # Something else that a Problem holds differs, such as its code.
        "start",  # The starting weights differ, which matters only before the first step.
        "code",
    ]
    name: str  # the flag, the path or the thing
    text: str  # for the user


def differences(record: Record, now: Identity) -> list[Difference]:
    return [*in_settings(record, now), *in_contents(record, now)]


def in_settings(record: Record, now: Identity) -> Iterator[Difference]:
    """Yield what makes the stored run another run, rather than an outdated copy of this one."""
    stored = without_credentials(record["settings"])  # Earlier releases masked nothing.
    given, acting = record.get("given", stored), {*now.used, *record.get("used", stored)}
    left, was_auto = left_to_pcode(record, now), record.get("auto", ())
    for name in dict.fromkeys([*now.settings, *stored]):
        if name not in acting or (name in now.files and name in record.get("files", {})):
            continue
        if (name in stored) != (name in now.settings) and not (name in FLAGS or name in now.given or name in given):
            continue  # The method has gained or lost this setting since.
        before = stored[name] if name in stored else FORMER_DEFAULTS.get(name, Settings.plain_default(name))
        value = now.settings.get(name)
        if name in now.auto:
            is_as_asked = name in left and (name in was_auto or name not in given)
        else:
            is_as_asked = name not in was_auto and (before == value or (name in left and is_of_first_releases(record)))
        if is_as_asked or (role := FLAGS[name].kind if name in FLAGS else "result") not in ("result", "report"):
            continue
        is_harmless = before == value or name in left or name in now.idle or name in BUDGETS
        text = f"--{name} {before} → {value}"
        if not is_harmless and (role == "result" or name == "log_eval"):
            yield Difference("setting", name, text)
        elif name in now.used:
            yield Difference("budget" if name in BUDGETS else "recorded", name, text)
    others = record.get("objects", {}).keys() ^ now.version["objects"].keys()
    others |= {name for name in now.paths if not _is_same_source(record, now, name)}
    yield from (Difference("source", name, f"--{name}") for name in others)


def in_contents(record: Record, now: Identity) -> Iterator[Difference]:
    """Yield the files, the objects and the code that are not as they were. The code comes last."""
    for name, digest in now.files.items():
        if record.get("files", {}).get(name, digest) != digest:
            yield Difference("file", now.settings[name], f"the contents of {now.settings[name]} (--{name})")
    moved = moved_reads(record, now)
    for name, digest in record.get("read", {}).items():
        path = moved.get(name) or _located(name, now.settings["plugin"])
        if name not in moved and not os.access(path, os.F_OK):  # The run may have been started in another folder.
            path = Path(record.get("directory", ""), path)
        if not has_digest(path, digest):
            shown = os.path.relpath(path)
            yield Difference("read" if os.access(path, os.F_OK) else "gone", shown, f"the contents of {shown}")
    before, objects = record.get("objects", {}), now.version["objects"]
    for name in {**objects, **before}:
        if before.get(name) != objects.get(name):
            yield Difference("object", f"the {name} in memory", f"the {name} in memory")
    for name, digest in now.version["in_memory"].items():
        if record.get("in_memory", {}).get(name, digest) != digest:
            text = "the problem in memory" if name == "problem" else "the frozen weights of the model"
            yield Difference("problem" if name == "problem" else "object", "the problem in memory", text)
    if record.get("start") != now.version["start"]:
        yield Difference("start", "the model in memory", "the starting weights")
    if record.get("code_version") != now.version["code_version"]:
        yield Difference("code", "its code", "the code")


def left_to_pcode(record: Record, now: Identity) -> dict[str, Any]:
    """Return the stored values of the flags that the user has not chosen, which a resumed run therefore keeps."""
    stored = record["settings"]
    chosen = set(record.get("given", stored)) - set(record.get("auto", ()))
    unset = (FORMER_DEFAULTS.keys() & now.used) - now.given - chosen
    auto = (name for name in now.auto & stored.keys() if name not in chosen or stored[name] == now.settings[name])
    return {name: stored.get(name, FORMER_DEFAULTS[name]) for name in unset} | {name: stored[name] for name in auto}


def moved_reads(record: Record, now: Identity) -> dict[str, Path]:
    """Return where a flag leads now, for each file that the stored run reached through it."""
    plugins = [_then(record, path) for path in record["settings"].get("plugin") or ()]
    roots = {_then(record, record["settings"].get(flag)): Path(path) for flag, path in reversed(now.paths.items())}
    moved = {}
    for name in record.get("read", {}):
        path = _then(record, _located(name, plugins))
        if root := next((each for each in (path, *path.parents) if each in roots), None):
            moved[name] = roots[root].expanduser() / path.relative_to(root)
    return moved


def _is_same_source(record: Record, now: Identity, flag: str) -> bool:
    """Tell whether the run reads the same files, which may have been moved or copied."""
    spelling, path = str(record["settings"].get(flag)), Path(now.paths[flag]).expanduser()
    then = _then(record, spelling)
    if os.path.realpath(then) == os.path.realpath(path):
        return True
    is_gone = not os.access(then, os.F_OK)
    if flag in now.files:
        return record.get("files", {}).get(flag) == now.files[flag] or (is_gone and then.name == path.name)
    if Path(spelling) == Path(now.paths[flag]):
        return True
    within = {name: new for name, new in moved_reads(record, now).items() if new.is_relative_to(path)}
    return bool(within) and (is_gone or all(has_digest(new, record["read"][name]) for name, new in within.items()))


def _then(record: Record, path: Any) -> Path:
    """Return the absolute path that this one meant to the stored run."""
    return Path(os.path.normpath(Path(record.get("directory", ""), os.path.expanduser(str(path)))))  # noqa: PTH111


def _located(name: str, plugins: Any) -> Path:
    return Path(name.replace(BESIDE_PLUGIN, str(plugin_folder(plugins) or ""), 1))
