"""What a result depends on besides the settings: the files that they name, and the code that runs."""

import functools
import hashlib
import inspect
import marshal
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcode.build.plan import REGISTRIES, Plan
from pcode.build.plugins import code_of
from pcode.optim import algorithms
from pcode.problems.samples import TensorSamples
from pcode.registry import is_built_in
from pcode.workloads.recommenders.ratings import files_read

PACKAGE = Path(__file__).parent.parent
_NO_PART_OF_A_RUN = ("cli", "experiments", "plots", "gp")


def code_version(plan: Plan) -> str:
    """Changes with the code of this run, but not with that of other algorithms or of plugins that it does not use."""
    factories = [registry[name] for registry, name in plan.parts] + algorithms.forms(plan.settings.optimizer)[1:]
    chosen = {factory.__module__ for factory in factories}
    defining = {registry[name].__module__ for registry in REGISTRIES for name in registry}
    pieces, covered = [_shared_code()], set()
    for plugin in plan.plugins:
        modules = {plugin.module, *plugin.imported}
        if modules & chosen or not modules & defining:
            pieces += code_of(plugin)
            covered |= modules
    for factory in factories:
        if factory.__module__.startswith("pcode.optim."):
            pieces += _algorithm_code(factory.__module__)
        elif not is_built_in(factory) and factory.__module__ not in covered:
            pieces.append(_source_of(factory))
    return _digest(pieces)[:12]


def file_digests(plan: Plan) -> dict[str, str]:
    """For each flag that names a file or folder which the run reads. Folders go by their files' names and sizes."""
    settings = plan.settings
    paths = {registry.flag: name for registry, name in plan.parts if registry.is_file(name)}
    if settings.test_data and "test_data" in plan.used:
        paths["test_data"] = settings.test_data
    if settings.load_model and settings.model_dir:
        paths["model_dir"] = settings.model_dir
    digests = {flag: _digest_of_path(Path(path), by_content=flag == "model_dir") for flag, path in paths.items()}
    if "data_dir" in plan.used and (ratings := files_read(settings.data, settings.data_dir)):
        digests["data_dir"] = _digest(_digest_of_path(path, True).encode() for path in ratings)
    return digests


def object_digests(plan: Plan) -> dict[str, str]:
    """For each object given in memory. A Problem goes by its training tensors, or a Dataset's length."""
    arrays: dict[str, list[Any]] = {}
    if problem := plan.objects.get("problem"):
        tensors = [problem.train.inputs, problem.train.targets] if type(problem.train) is TensorSamples else []
        arrays["problem"] = [len(problem.train), problem.shard_sizes or 0, *tensors]
    if "initial" in plan.objects:
        arrays["initial"] = [plan.objects["initial"]]
    if "graph_topology" in plan.objects:
        weights = None if plan.topology.is_complete else plan.topology.weights
        arrays["graph_topology"] = [] if weights is None else [weights.indptr, weights.indices, weights.data.round(12)]
    return {name: _digest(map(_bytes_of, parts))[:16] for name, parts in arrays.items()}


def _bytes_of(values: Any) -> bytes:
    tensor = values.detach().cpu().to_dense() if torch.is_tensor(values) else torch.from_numpy(np.array(values))
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


@functools.cache
def provenance() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("pcode-gossip", "torch", "numpy", "scipy", "networkx", "mpi4py"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return {"versions": versions, "git_commit": _git_commit()}


def _git_commit() -> str | None:
    if not (PACKAGE.parent / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(PACKAGE), "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    except OSError:
        return None


@functools.cache
def _shared_code() -> bytes:
    """Read once, since this process goes on running the code that it imported."""
    names = {file.relative_to(PACKAGE).parts: file for file in sorted(PACKAGE.rglob("*.py"))}
    shared = (
        f for parts, f in names.items() if parts[0] not in _NO_PART_OF_A_RUN and (parts[0], len(parts)) != ("optim", 3)
    )
    return _digest(file.read_bytes() for file in shared).encode()


@functools.cache
def _algorithm_code(module: str) -> list[bytes]:
    source = Path(str(sys.modules[module].__file__)).read_bytes()
    imported = re.findall(r"^from (pcode\.optim\.\w+\.\w+) import", source.decode(), re.MULTILINE)
    return [source, *(piece for other in imported for piece in _algorithm_code(other))]


def _source_of(factory: Any) -> bytes:
    """Of a part from a script or a notebook, where a class has no source of its own but its methods do."""
    owners = [base for base in getattr(factory, "__mro__", ()) if not is_built_in(base)]
    functions = [f for owner in owners for f in vars(owner).values() if inspect.isfunction(f)] or [factory]
    try:
        return "".join(map(inspect.getsource, functions)).encode()
    except (OSError, TypeError):
        return b"".join(marshal.dumps(f.__code__) for f in functions if hasattr(f, "__code__"))


def _digest_of_path(path: Path, by_content: bool) -> str:
    if not path.is_dir():
        return _digest_of_file(path.resolve(), path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else ""
    files = sorted(
        file for file in (path.glob("local_model_*.pth") if by_content else path.rglob("*")) if file.is_file()
    )
    marks = (_digest_of_path(file, True) if by_content else file.stat().st_size for file in files)
    return _digest(f"{file.relative_to(path)} {mark}".encode() for file, mark in zip(files, marks, strict=True))


@functools.cache
def _digest_of_file(path: Path, modified: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(piece).digest() for piece in pieces)).hexdigest()
