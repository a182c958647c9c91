"""Everything about a run that can be settled, and checked, without its data."""

import functools
import importlib.util
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pcode.build.parts import REGISTRIES, chosen_parts, used_flags, users_arguments, uses_graph
from pcode.build.plugins import Plugin, load_plugins
from pcode.build.timeline import Rates, Timeline
from pcode.compression import compressors
from pcode.errors import InputError, log, require
from pcode.network.failures import Failing
from pcode.optim import algorithms, directions
from pcode.optim.base import require_fit, trait
from pcode.parameters import FLAGS, Settings
from pcode.parameters.groups.recommender import DEFAULTS_OF_ARCH
from pcode.parameters.reading import as_list, validate, with_config
from pcode.parameters.yaml_file import place_of
from pcode.problems.partitions import partitions
from pcode.problems.problem import Problem
from pcode.randomness import Key
from pcode.registry import Registry, is_built_in
from pcode.runners import server  # noqa: F401 (it registers the parameter server)
from pcode.runs.resume import with_stored_settings
from pcode.topology.base import Complete, Topology
from pcode.topology.build import build_topology, completed, fixes_node_count, graphs
from pcode.workloads.data import datasets

RUNS_PROGRAMS = ("mpirun_path", "mpi_path", "python_path", "mpi_env")
MANY_NODES = 2000  # up to here, any named graph is built in little memory
_OF_THE_RUN = ("n_nodes", "manual_seed")


@dataclass(frozen=True)
class Plan:
    settings: Settings
    topology: Topology
    parts: list[tuple[Registry, str]]
    used: frozenset[str]  # the flags that act on this run
    given: frozenset[str]  # those that were set, not defaulted
    plugins: list[Plugin] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)  # problem, graph_topology or initial, if given in memory
    from_files: dict[str, str] = field(default_factory=dict)  # where a config set a flag that names a program

    @property
    def key(self) -> Key:
        return Key.from_seed(self.settings.manual_seed)

    @property
    def unused(self) -> list[str]:
        return [name for name in self.settings.plain(self.given) if name not in self.used]

    def trait(self, name: str) -> Any:
        """What the algorithm declares of itself."""
        return trait(self.settings.optimizer, name)

    def using(self, flags: set[str]) -> "Plan":
        return replace(self, used=self.used | flags)

    def build(self, registry: Registry, name: str, **supplied: Any) -> Any:
        return registry.build(name, self.settings.offered() | supplied)


def make_plan(values: Mapping[str, Any], vet: Callable[[Plan], None] | None = None) -> Plan:
    """From flags as users give them, with `problem`, `initial` and a graph in memory among them.

    Before a large graph is built, `vet` sees a draft with the complete graph, which costs nothing, in its place.
    """
    values = with_config(values)
    objects = {name: values.pop(name) for name in ("problem", "initial") if name in values}
    if not isinstance(values.get("graph_topology", ""), str | Path):
        objects["graph_topology"] = values.pop("graph_topology")
    objects = {name: value for name, value in objects.items() if value is not None}
    if not isinstance(objects.get("problem"), Problem | None):
        raise InputError("problem must be a pcode.Problem. To name a data set and a model, use data and arch.")
    plugins = load_plugins(validate({"plugin": as_list(values.get("plugin"))}, {}).plugin)
    values = with_stored_settings(values, objects)
    settings = _in_registered_case(validate(values, users_arguments()))
    given = frozenset(settings.given)
    of_arch = {} if "problem" in objects else DEFAULTS_OF_ARCH.get(settings.arch, {})
    settings = settings.model_copy(update={name: value for name, value in of_arch.items() if name not in given})
    parts = list(chosen_parts(settings, objects, _comes_divided(settings, objects.get("problem"))))
    _require_names(settings)
    settings = _with_defaults_of(parts, settings, given)
    if vet and settings.n_nodes > MANY_NODES:
        draft = settings.model_copy(update=_implied(settings, objects, given))
        used = frozenset(used_flags(draft, parts, objects))
        vet(Plan(draft, Complete(draft.n_nodes), parts, used, given, plugins, objects))
    topology = _topology(settings, objects, given)
    settings = settings.model_copy(update={"n_nodes": topology.n, **_implied(settings, objects, given)})
    used = frozenset(used_flags(settings, parts, objects))
    from_files = {name: place for name in RUNS_PROGRAMS if (place := place_of(values, name))}
    plan = Plan(settings, topology, parts, used, given, plugins, objects, from_files)
    _require_consistent(plan)
    return plan


def announce_unused(plan: Plan) -> None:
    if plan.unused:
        log.warning("This run does not use: %s.", ", ".join(f"--{name}" for name in plan.unused))


def _in_registered_case(settings: Settings) -> Settings:
    names = {registry: getattr(settings, registry.flag) for registry in REGISTRIES}
    lowered = {r.flag: name.lower() for r, name in names.items() if name and name not in r and name.lower() in r}
    return settings.model_copy(update=lowered)


def _comes_divided(settings: Settings, problem: Problem | None) -> bool:
    return problem.shard_sizes is not None if problem else "n_nodes" in datasets.settings_of(settings.data)


def _require_names(settings: Settings) -> None:
    """A mistyped name is refused even where the run would not use it."""
    for registry in (compressors, directions, partitions, graphs):
        if name := getattr(settings, registry.flag):
            registry.settings_of(name)


def _with_defaults_of(parts: list[tuple[Registry, str]], settings: Settings, given: frozenset[str]) -> Settings:
    """The defaults of users' arguments become settings, even where pcode has a flag of that name."""
    defaults = {}
    for registry, part in parts:
        for name, argument in registry.settings_of(part).items():
            if name in given or is_built_in(registry[part]) or name == "node_batch_size":
                continue
            if argument.default is argument.empty:
                require(name in FLAGS, f"--{registry.flag} {part} needs --{name}.")
            elif isinstance(argument.default, bool | int | float | str | None) and name not in _OF_THE_RUN:
                defaults[name] = argument.default
    return settings.model_copy(update=defaults)


def _topology(settings: Settings, objects: Mapping[str, Any], given: frozenset[str]) -> Topology:
    graph, n = objects.get("graph_topology", settings.graph_topology), settings.n_nodes if "n_nodes" in given else None
    shards = getattr(objects.get("problem"), "shard_sizes", None)
    if n is None and not fixes_node_count(graph):
        n = len(shards) if shards else len(objects["initial"]) if hasattr(objects.get("initial"), "__len__") else 1
    if not uses_graph(settings) and not fixes_node_count(graph):
        return Complete(n or 1)
    if isinstance(graph, str) and graph in set(graphs) and is_built_in(graphs[graph]):
        names = {*graphs.settings_of(graph), *(name for name, flag in FLAGS.items() if flag.group == "Graph")}
        topology = _named_graph(graph, n, json.dumps(settings.plain(names)))
    else:
        topology = build_topology(graph, n, settings.offered())
    if not uses_graph(settings):
        return completed(topology)
    if settings.link_failure or settings.node_failure:
        key = Key.from_seed(settings.manual_seed)
        return Failing(topology, settings.link_failure, settings.node_failure, settings.failure_length, key)
    return topology


@functools.lru_cache(maxsize=8)
def _named_graph(name: str, n: int | None, settings: str) -> Topology:
    return build_topology(name, n, json.loads(settings))


def _implied(settings: Settings, objects: Mapping[str, Any], given: frozenset[str]) -> dict[str, Any]:
    if "problem" in objects:
        return {}
    implied: dict[str, Any] = (
        {"dtype": "float64"} if settings.arch == "linear_regression" and "dtype" not in given else {}
    )
    if settings.data == "tomshardware" and settings.train_size:
        implied["batch_size"] = settings.train_size
        if settings.stop_criteria == "epoch":
            implied["steps_per_epoch"] = settings.steps_per_epoch or settings.train_size
    return implied


def _require_consistent(plan: Plan) -> None:
    settings = plan.settings
    require_fit(settings.optimizer, plan.topology)
    if settings.local_step != 1 and "local_step" not in plan.used:
        others = ", ".join(name for name in algorithms if "local_step" in algorithms.settings_of(name))
        raise InputError(f"--optimizer {settings.optimizer} needs --local_step 1. Local steps work with: {others}.")
    is_clear = len(settings.compute_time) == 1 or (settings.compute_time and all(settings.compute_time))
    require(is_clear, "--compute_time needs one value, or a positive one for each node. Write 0.5, not 0,5.")
    require(
        settings.target_value is None or not (settings.skip_eval or settings.train_fast),
        "--target_value is checked at evaluations, so it cannot go with --skip_eval or --train_fast.",
    )
    require(not settings.load_model or settings.model_dir, "--load_model needs --model_dir.")
    require(not settings.evaluate or settings.model_dir or settings.resume, "--evaluate needs --model_dir or --resume.")
    for package in ("tensorboard", "wandb"):
        if getattr(settings, package) and not importlib.util.find_spec(package):
            raise InputError(f"--{package} needs a package that is not installed: pip install {package}")
    Rates(settings, Timeline.of(settings, 1), plan.topology, settings.node_batch_size)
