"""Everything about a run that can be settled, and checked, without its data."""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from pcode.compression import compressors
from pcode.datasets import datasets
from pcode.datasets.preparation import PREPARATIONS
from pcode.errors import InputError, log, require, silenced
from pcode.models import models
from pcode.network.aggregators import aggregators
from pcode.network.attacks import attacks
from pcode.optim import algorithms, directions
from pcode.optim.direction import Momentum
from pcode.parameters import FLAGS, Settings
from pcode.parameters.reading import as_list, layered, validate, with_config
from pcode.parameters.settings import COMMON_FLAGS, SYSTEM_FLAGS
from pcode.parameters.yaml_file import place_of
from pcode.problems.partitions import partitions
from pcode.problems.problem import Problem
from pcode.registry import Registry, call_with, is_built_in
from pcode.runs.folder import RunFolder
from pcode.runs.migrations import former_topology, has_plain_graph_file, is_of_first_releases, plainly_read
from pcode.topology.base import Complete
from pcode.topology.build import fixes_node_count, graphs
from pcode.training.attacks_and_privacy import announce_weak_defence, require_valid_combination
from pcode.training.auto import for_checks, with_auto
from pcode.training.method import (
    MethodPlan,
    Part,
    announce_other_forms,
    check_method,
    declared_flags,
    method_parts,
    problem_class_of,
    require_support,
    topology_of,
    used_flags,
    with_defaults_of,
)
from pcode.training.plugins import Plugin, load_plugins
from pcode.training.schedules import schedules
from pcode.training.switches import dropped_flags, implied_switches
from pcode.training.timeline import Rates, Timeline, evaluation_interval, schedule_name

REGISTRIES: tuple[Registry[Any], ...] = (
    algorithms,
    directions,
    compressors,
    graphs,
    datasets,
    partitions,
    models,
    schedules,
    attacks,
    aggregators,
)
OF_UPDATES: tuple[Registry[Any], ...] = (algorithms, directions, schedules)
RUNS_PROGRAMS = ("mpirun_path", "mpi_path", "python_path", "mpi_env")
MANY_NODES = 2000  # up to here, any named graph is built in little memory
_OF_ANY_RUN = [name for name, flag in COMMON_FLAGS.items() if not flag.by_part]
_OF_THE_PEAK = {"lr", "base_batch_size", "lr_scaleup", "lr_scaleup_type", "lr_scaleup_factor"}
_MAY_BE_OBJECTS = ("problem", "initial", "graph_topology")


@dataclass(frozen=True)
class Plan(MethodPlan):
    registries: ClassVar[tuple[Registry[Any], ...]] = REGISTRIES
    plugins: list[Plugin] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)  # problem, graph_topology or initial, if given in memory
    from_files: dict[str, str] = field(default_factory=dict)  # where a config set a flag that names a program
    implied: frozenset[str] = frozenset()  # the switches among `given` that another flag has set
    notes: dict[str, Any] = field(default_factory=dict)  # further entries for run.json

    @property
    def problem(self) -> Problem | None:
        return self.objects.get("problem")

    @property
    def left_to_model(self) -> set[str]:
        return set() if self.problem or is_built_in(models[self.settings.arch]) else {"dtype"} - self.given

    @property
    def unused(self) -> list[str]:
        return [name for name in self.settings.plain(self.given) if name not in self.used]

    def dropped(self, counts_none: bool = False) -> dict[str, str]:
        """Return the unused flags that a notice does not excuse, each with its refusal."""
        return dropped_flags(self, REGISTRIES, {*self.given - self.implied, *self.objects}, counts_none)

    @property
    def idle(self) -> set[str]:
        """Return the flags that may be among those used, but of which no value would change this run."""
        return self.of_other_forms | (set() if self.settings.clip_grad_val else {"clip_grad"})

    @property
    def data_files(self) -> list[tuple[str, Path]]:
        """List the files in --data_dir that the data set reads and that users may edit, each after a label."""
        return call_with(datasets.info(self.settings.data).files, self.settings.offered())

    def using(self, flags: set[str]) -> "Plan":
        return replace(self, used=self.used | flags)

    def in_dtype(self, dtype: str) -> "Plan":
        return replace(self, settings=self.settings.model_copy(update={"dtype": dtype}), open=self.open - {"dtype"})


def dtype_of(problem: Problem) -> str:
    """Return the type in which a user's model runs, unless --dtype is given."""
    is_double = any(each.dtype == torch.float64 and each.requires_grad for each in problem.model.parameters())
    return "float64" if is_double else "float32"


def make_plan(values: Mapping[str, Any], vet: Callable[[Plan], None] | None = None) -> Plan:
    """Plan a run from flags as users give them, which may include `problem`, `initial` and a graph in memory.

    Before a large graph is built, `vet` sees a draft with the complete graph, which costs nothing, in its place.
    """
    values = with_config(values)
    objects = objects_among(values)
    for name in _MAY_BE_OBJECTS:
        if name in objects or values.get(name) is None:
            values.pop(name, None)
    if not isinstance(objects.get("problem"), Problem | None):
        raise InputError("problem must be a pcode.Problem. To name a data set and a model, use data and arch.")
    plugins = load_plugins(validate({"plugin": as_list(values.get("plugin"))}, {}).plugin)
    settings, parts, given = _read(values, objects)

    def used_with(more: dict[str, Any]) -> frozenset[str]:
        return _used(*(_read(layered(values, more), objects)[:2] if more else (settings, parts)), objects)

    if implied := implied_switches(settings, given, used_with):
        settings, parts, given = _read(layered(values, implied), objects)
    graph = objects.get("graph_topology", settings.graph_topology)
    if vet and settings.n_nodes > MANY_NODES:
        draft = settings.model_copy(update=_implied(settings, objects, given))
        used = _used(draft, parts, objects)
        vet(with_auto(Plan(draft, Complete(draft.n_nodes), parts, used, given, plugins, objects)))
    # Weights that the method does not use must not change which path a sum takes, nor a value of auto.
    has_idle_weights = settings.mixing_weights and "mixing_weights" not in _used(settings, parts, objects)
    of_graph = settings.model_copy(update={"mixing_weights": None}) if has_idle_weights else settings
    topology = topology_of(of_graph, graph, _node_count(settings, graph, objects, given))
    settings = settings.model_copy(update={"n_nodes": topology.n, **_implied(settings, objects, given)})
    from_files = {name: place for name in RUNS_PROGRAMS if (place := place_of(values, name))}
    plan = Plan(settings, topology, parts, _used(settings, parts, objects), given, plugins, objects, from_files)
    plan = with_auto(replace(plan, implied=frozenset(implied)))
    if settings.resume:  # The checks must judge the graph that the run goes on with.
        plan = on_graph_as_begun(plan, RunFolder(Path(settings.resume).expanduser()).read_record())
    _require_consistent(plan)
    return plan


def on_graph_as_begun(plan: Plan, record: Mapping[str, Any]) -> Plan:
    """Give a run that the first releases began the graph that they made of a user's file, object or function."""
    graph, gap = plan.objects.get("graph_topology", plan.settings.graph_topology), record.get("spectral_gap")
    if not (is_of_first_releases(record) or record.get("has_former_graph")):
        return plan
    if isinstance(graph, str) and ((graphs, graph) not in plan.parts or _is_named_by_pcode(graph)):
        return plan
    notes = {"has_former_graph": True}
    with silenced():  # Planning has given the notices.
        if isinstance(graph, str) and graphs.is_file(graph) and has_plain_graph_file(record):
            graph, notes["has_plain_graph_file"] = plainly_read(graphs.numbers_in(graph)["path"]), True
        elif isinstance(graph, str):
            graph = plan.build(graphs, graph)
        former = topology_of(plan.settings, former_topology(graph, gap), plan.topology.n)
    return replace(plan, topology=former, notes=plan.notes | notes)


def _is_named_by_pcode(graph: str) -> bool:
    return is_built_in(graphs[graph]) and not graphs.is_file(graph)


def varied(plan: Plan, values: Mapping[str, float]) -> Plan | None:
    """Return the plan with other real values of flags that it was given, or None if they need planning anew.

    They do if they could change which flags act, which form the method takes, or what is `auto`.
    """
    before = plan.settings.offered()
    if not all(name in plan.given & plan.used and type(before[name]) is float for name in values):
        return None
    own = {"lr", *plan.problem_class.search_space, *flags_of_updates(algorithms, plan.settings.optimizer)}
    own -= {"compress_ratio", "edge_fraction"}
    if not values.keys() <= own or any(bool(value) != bool(before[name]) for name, value in values.items()):
        return None
    checked = validate(values, declared_flags(plan.parts))
    changed = replace(plan, settings=plan.settings.model_copy(update={name: getattr(checked, name) for name in values}))
    changed = with_auto(replace(changed, open=frozenset()))
    check_parts(changed)
    return changed if changed.form is plan.form else None


def flags_of_updates(registry: Registry[Any], name: str) -> set[str]:
    """Return those flags of a method, a local optimizer or a schedule that shape nothing but the updates.

    A user's part may also read one that shapes the problem, the graph or the budget, such as --l1_penalty.
    """
    flags, is_ours = registry.settings_of(name), is_built_in(registry[name])
    return {flag for flag in flags if is_ours or flag not in FLAGS or flag in _of_built_in_updates()}


@functools.cache
def _of_built_in_updates() -> set[str]:
    parts = ((registry, name) for registry in OF_UPDATES for name in registry.loaded())
    return {flag for registry, name in parts if is_built_in(registry[name]) for flag in registry.settings_of(name)}


def check_parts(plan: Plan) -> None:
    """Check the method's settings. `make_plan` does not, since a plan that is only inspected may lack some."""
    direction = directions[plan.settings.local_optimizer]
    check_method(for_checks(plan), has_momentum=inspect.isclass(direction) and issubclass(direction, Momentum))


def objects_among(values: Mapping[str, Any]) -> dict[str, Any]:
    objects = {name: values.get(name) for name in _MAY_BE_OBJECTS}
    if isinstance(objects["graph_topology"], str | Path):
        del objects["graph_topology"]
    return {name: value for name, value in objects.items() if value is not None}


def all_declared_flags(values: Mapping[str, Any] | None = None) -> dict[str, inspect.Parameter]:
    """Return the flags of every part. Where two declare one name, the part that `values` choose decides."""
    named = [(registry, (values or {}).get(registry.flag)) for registry in REGISTRIES]
    named = [(registry, registry.registered_name(name)) for registry, name in named if isinstance(name, str)]
    chosen = [(registry, name) for registry, name in named if name in set(registry)]
    return _flags_of_loaded_parts(Registry.revision) | declared_flags(chosen)


@functools.lru_cache(maxsize=1)
def _flags_of_loaded_parts(revision: int) -> dict[str, inspect.Parameter]:
    return declared_flags((registry, name) for registry in REGISTRIES for name in registry.loaded())


def announce_unused(plan: Plan) -> None:
    if plan.unused:
        log.warning("This run does not use: %s.", ", ".join(f"--{name}" for name in plan.unused))
    if plan.settings.optimizer == "diloco" and "comm_op" in plan.unused:
        log.warning("To compress DiLoCo's messages, use --optimizer streaming_diloco.")
    if schedule_name(plan.settings) == "reduce_on_plateau":
        log.warning("reduce_on_plateau keeps the step size constant, as it does in the published code.")
    announce_other_forms(plan)
    announce_weak_defence(plan)


def _read(values: Mapping[str, Any], objects: Mapping[str, Any]) -> tuple[Settings, list[Part], frozenset[str]]:
    """Return the settings with the defaults of the chosen parts, those parts, and the names that were given."""
    settings = _under_registered_names(validate(values, all_declared_flags(values)))
    if settings.published and settings.stop_criteria == "iteration" and not settings.resume:
        length = settings.steps_per_epoch or evaluation_interval(settings)
        settings = settings.model_copy(update={"steps_per_epoch": length})
    given = frozenset(settings.given)
    of_arch = {} if "problem" in objects else models.info(settings.arch).defaults
    settings = settings.model_copy(update={name: value for name, value in of_arch.items() if name not in given})
    graph = objects.get("graph_topology", settings.graph_topology)
    parts = [*method_parts(settings, graph), *_other_parts(settings, objects.get("problem"))]
    _require_names(settings)
    settings = with_defaults_of(parts, _with_system_defaults(parts, settings), given)
    of_class = problem_class_of(settings, objects.get("problem")).defaults
    return settings.model_copy(update={name: of_class[name] for name in of_class.keys() - given}), parts, given


def _under_registered_names(settings: Settings) -> Settings:
    names = {each.flag: each.registered_name(name) for each in REGISTRIES if (name := getattr(settings, each.flag))}
    return settings.model_copy(update={flag: name for flag, name in names.items() if name != getattr(settings, flag)})


def _other_parts(settings: Settings, problem: Problem | None) -> Iterator[Part]:
    yield from ((schedules, schedule_name(settings)), (aggregators, settings.aggregator))
    if settings.byzantine_ids and settings.attack:
        yield attacks, settings.attack
    if "direction" in algorithms.arguments(settings.optimizer):
        yield directions, settings.local_optimizer
    if not problem:
        yield from ((datasets, settings.data), (models, settings.arch))
    if settings.partition_data and not (problem.shard_sizes if problem else _comes_divided(settings.data)):
        yield partitions, settings.partition_data


def _comes_divided(data: str) -> bool:
    """Tell whether a data set comes divided among the nodes. For a user's, that shows only once it is loaded."""
    return is_built_in(datasets[data]) and "n_nodes" in datasets.settings_of(data)


def _with_system_defaults(parts: list[Part], settings: Settings) -> Settings:
    """Add the systems' flags that these parts ask for."""
    asked = [flag for registry, name in parts for flag in registry.settings_of(name) if flag in SYSTEM_FLAGS]
    return settings.model_copy(update={flag: getattr(settings, flag, FLAGS[flag].default) for flag in asked})


def _require_names(settings: Settings) -> None:
    """Refuse a mistyped name, even where the run would not use it."""
    for registry in (compressors, directions, partitions, graphs, attacks):
        if name := getattr(settings, registry.flag):
            registry.settings_of(name)


def _node_count(settings: Settings, graph: Any, objects: Mapping[str, Any], given: frozenset[str]) -> int | None:
    if "n_nodes" in given or fixes_node_count(graph):
        return settings.n_nodes if "n_nodes" in given else None
    shards = getattr(objects.get("problem"), "shard_sizes", None)
    return len(shards) if shards else len(objects["initial"]) if hasattr(objects.get("initial"), "__len__") else 1


def _used(settings: Settings, parts: list[Part], objects: Mapping[str, Any]) -> frozenset[str]:
    """Return the flags that act on the run itself. The launcher adds its own."""
    used = used_flags(settings, parts, _OF_ANY_RUN).union(problem_class_of(settings, objects.get("problem")).flags)
    if "problem" not in objects:
        used |= {"loss", *PREPARATIONS}
    if "partition_data" in used and "rng" in partitions.arguments(settings.partition_data or ""):
        used.add("reshuffle_per_epoch")
    if settings.const_lr:
        used = used - {"lr_schedule_scheme"} | {"lr"}
    elif "peak" in schedules.arguments(schedule_name(settings)):
        used |= _OF_THE_PEAK
    if settings.true_gradient:
        used.discard("sampling")
    # A user's part may read a flag under other conditions than ours do.
    of_users = {flag for each, name in parts if not is_built_in(each[name]) for flag in each.settings_of(name)}
    flags = (FLAGS[name] for name in used - of_users if name in FLAGS)
    return frozenset(used - {flag.name for flag in flags if flag.by_part and flag.when and not flag.when(settings)})


def _implied(settings: Settings, objects: Mapping[str, Any], given: frozenset[str]) -> dict[str, Any]:
    if problem := objects.get("problem"):
        return {} if "dtype" in given else {"dtype": dtype_of(problem)}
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
    plan.problem_class.check(vars(settings), plan.problem)
    require_support(plan)
    require_valid_combination(plan)
    require(
        schedule_name(settings) != "reduce_on_plateau" or settings.published or settings.resume,
        "--lr_schedule_scheme reduce_on_plateau never lowers the step size, and is only for published commands. "
        "Use --lr_change_epochs, or the schedule cosine.",
    )
    is_clear = len(settings.compute_time) == 1 or (settings.compute_time and all(settings.compute_time))
    require(is_clear, "--compute_time needs one value, or a positive one for each node. Write 0.5, not 0,5.")
    require(
        settings.target_value is None or not (settings.skip_eval or settings.train_fast),
        "--target_value is checked at evaluations, so it cannot go with --skip_eval or --train_fast.",
    )
    is_by_column = "partition_data" in plan.used and settings.partition_data == "by_column"
    require(
        is_by_column == (settings.partition_column is not None and "partition_column" in plan.used),
        "--partition_data by_column and --partition_column go together, and need a table as --data.",
    )
    require(not settings.load_model or settings.model_dir, "--load_model needs --model_dir.")
    require(not settings.evaluate or settings.model_dir or settings.resume, "--evaluate needs --model_dir or --resume.")
    for package in ("tensorboard", "wandb"):
        if getattr(settings, package) and not importlib.util.find_spec(package):
            raise InputError(f"--{package} needs a package that is not installed: pip install {package}")
    Rates(settings, Timeline.of(settings, 1), plan.topology, settings.node_batch_size)
