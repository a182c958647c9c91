"""Users' Python files. They are the one way in which pcode loads code."""

import hashlib
import sys
import traceback
import types
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pcode.errors import InputError


@dataclass(frozen=True)
class Plugin:
    module: str
    source: bytes
    imported: dict[str, Path]  # the modules beside it that it brought in


_loaded: dict[Path, Plugin] = {}
_sources: dict[Path, bytes] = {}  # of those modules, as they were when imported


def load_plugins(paths: Iterable[str]) -> list[Plugin]:
    """A file is run again only if it, or a module beside it that it imports, has changed."""
    return [_load(Path(path).expanduser().resolve(), path) for path in paths]


def code_of(plugin: Plugin) -> list[bytes]:
    return [plugin.source, *(_sources[path] for _, path in sorted(plugin.imported.items()))]


def _load(path: Path, spelling: str) -> Plugin:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"--plugin {spelling} cannot be read: {error.strerror}.") from None
    if before := _loaded.get(path):
        if before.source == source and all(
            p.is_file() and p.read_bytes() == _sources[p] for p in before.imported.values()
        ):
            return before
        for name in before.imported:
            sys.modules.pop(name, None)
    module = types.ModuleType(f"pcode_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    known = set(sys.modules)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"--plugin {spelling}{f', line {lines[-1]}' if lines else ''}"
        raise InputError(f"{where}: {type(error).__name__}: {error}") from error
    imported = {name: file for name in set(sys.modules) - known if (file := _beside(name, path.parent))}
    _sources.update({file: file.read_bytes() for file in imported.values()})
    _loaded[path] = Plugin(module.__name__, source, imported)
    return _loaded[path]


def _beside(module: str, folder: Path) -> Path | None:
    top, file = module.partition(".")[0], vars(sys.modules[module]).get("__file__") if sys.modules[module] else None
    if top == "pcode" or not isinstance(file, str):
        return None
    return Path(file) if Path(file) == folder / f"{top}.py" or Path(file).is_relative_to(folder / top) else None
