"""Decentralized optimization with compressed gossip. Names are imported when first used, so this import is quick."""

import importlib
from typing import Any

_HOMES = {
    "training.api": ("run",),
    "training.result": ("Result",),
    "experiments.compare": ("compare",),
    "experiments.sweep": ("sweep",),
    "experiments.suite.api": ("suite",),
    "experiments.export": ("export",),
    "experiments.tune": ("tune",),
    "runs": ("load",),
    "training.load_model": ("load_model",),
    "errors": ("InputError", "RunError"),
    "problems.problem": ("Problem",),
    "optim": ("Algorithm", "Direction", "Progress", "algorithms", "directions"),
    "optim.settings": ("ConsensusStep", "LocalSteps", "MaskedLinks", "RandomLinks", "setting"),
    "rows": ("descend",),
    "optim.search": ("Range",),
    "network": ("Network",),
    "network.attacks": ("attacks",),
    "network.aggregators": ("aggregators",),
    "problems.oracle": ("Oracle",),
    "compression": ("Compressor", "compressors"),
    "topology.build": ("graphs",),
    "problems.samples": ("Data",),
    "problems.partitions": ("partitions",),
    "training.schedules": ("schedules",),
    "compression.check": ("check_compressor",),
    "experiments.check": ("check_algorithm",),
    "distributed": ("DistributedOptimizer",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_KNOWN_AS = {"sweep": "run_sweep", "tune": "run_tuning"}
_SUBPACKAGES = ("datasets", "distributed", "gp", "models", "plots", "recommenders")

__all__ = sorted([*_HOME_OF, *_SUBPACKAGES])


def __getattr__(name: str) -> Any:
    if name == "__version__":  # It is not written here, since a run counts as stale once this code changes.
        return importlib.import_module("importlib.metadata").version("pcode-gossip")
    if name in _SUBPACKAGES:
        return importlib.import_module(f"pcode.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'pcode' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pcode.{_HOME_OF[name]}"), _KNOWN_AS.get(name, name))


def __dir__() -> list[str]:
    return __all__
