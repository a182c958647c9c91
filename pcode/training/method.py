"""From flags to a graph, a network and an algorithm: the same in a run and in a user's own loop."""

import functools
import inspect
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, get_origin

import numpy as np
import torch

from pcode.compression import Compressor, compressors
from pcode.compression.base import Uncompressed
from pcode.compression.build import build_compressor, codec_of
from pcode.errors import InputError, log, require
from pcode.models import models
from pcode.network import Network
from pcode.network.attacks import needs_neighbourhood
from pcode.network.byzantine import Byzantine, honest_nodes
from pcode.network.clock import Conditions
from pcode.network.failures import Failing
from pcode.network.halo_exchange import HaloExchange
from pcode.optim import Algorithm, Direction, Progress, algorithms, directions
from pcode.optim.base import CIRCUMSTANCES, advise, communication, trait
from pcode.optim.capabilities import CAPABILITIES, OF_EVERY_PART, Communication, capabilities_of, declared_by, fits
from pcode.optim.settings import configure, groups_of
from pcode.parameters import FLAGS, Settings
from pcode.parameters.groups.clock import has_churn
from pcode.parameters.groups.graph import GraphFlags
from pcode.parameters.reading import AUTO, read_declared
from pcode.problems.classes import Minimisation, class_of
from pcode.problems.problem import Problem
from pcode.randomness import BlockKey, Key
from pcode.registry import Registry, call_with, is_built_in
from pcode.rows import Layout, Rows
from pcode.topology.base import Complete, Topology
from pcode.topology.build import build_topology, completed, fixes_node_count, graphs
from pcode.training.conditions import availability_of, conditions_of, spells_of
from pcode.workers import Workers

Part = tuple[Registry, str]  # a registry, and the name that is chosen from it
OFFERED = ("node_batch_size",)  # parts may ask for it, but it is no flag
OF_THE_LINKS = {"mixing_weights", "link_failure", "node_failure", "failure_length", "rejoin"}
_OF_THE_RUN = ("n_nodes", "manual_seed")


@dataclass(frozen=True)
class MethodPlan:
    """This holds what is settled of the algorithm, its compressor and its graph before there is a model."""

    settings: Settings
    topology: Topology
    parts: list[Part]
    used: frozenset[str]  # These flags act.
    given: frozenset[str]  # These were set, not defaulted.
    auto: frozenset[str] = field(default=frozenset(), kw_only=True)  # pcode has worked these out.
    open: frozenset[str] = field(default=frozenset(), kw_only=True)  # It may work these out, given a model.
    keys: tuple[Key, ...] = field(default=(), kw_only=True)  # in the plan of a block, that of each run
    is_sharded: bool = field(default=False, kw_only=True)  # whether a row is only a part of its node's model

    @property
    def key(self) -> Key:
        return BlockKey.of(self.keys, self.topology.n) if self.keys else Key.from_seed(self.settings.manual_seed)

    @property
    def asked(self) -> dict[str, Any]:
        """Return the settings as plain values, with "auto" for those that pcode works out."""
        return self.settings.plain() | dict.fromkeys(self.auto | self.open, AUTO)

    @property
    def comm_op(self) -> str | None:
        return self.settings.comm_op if "comm_op" in self.used else None

    @functools.cached_property
    def compressor(self) -> Compressor:
        flags = self.settings.offered()
        if "is_biased" not in self.given and not self.settings.is_biased:
            flags["is_biased"] = None  # Random-k then keeps its own default, and has no request to turn down.
        return build_compressor(self.comm_op, flags, getattr(torch, self.settings.dtype))

    @functools.cached_property
    def conditions(self) -> Conditions:
        return conditions_of(self.settings, self.topology.n, self.trait("communicates") == "periods")

    @property
    def has_churn(self) -> bool:
        return has_churn(self.settings)

    @property
    def gossips_under_churn(self) -> bool:
        return self.has_churn and self.settings.comm_algo != "all_reduce"

    @functools.cached_property
    def spells(self) -> np.ndarray | None:
        return spells_of(self.settings, self.topology.n)

    @property
    def problem(self) -> Problem | None:
        """Return the problem, if it was given in memory."""
        return None

    @property
    def left_to_model(self) -> set[str]:
        """Return the flags that the model decides once it has been built."""
        return set()

    @functools.cached_property
    def problem_class(self) -> type[Minimisation]:
        return problem_class_of(self.settings, self.problem)

    @property
    def is_composite(self) -> bool:
        return "nonsmooth" in self.problem_class.needs(vars(self.settings), self.problem)

    @property
    def is_byzantine(self) -> bool:
        return bool(self.settings.byzantine_ids) or self.settings.aggregator != "mean"

    @functools.cached_property
    def is_honest(self) -> np.ndarray | None:
        """Return a bool for each node, or None if all are honest."""
        return honest_nodes(self.topology.n, self.settings.byzantine_ids) if self.settings.byzantine_ids else None

    @property
    def circumstances(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in CIRCUMSTANCES}

    @property
    def form(self) -> Any:
        """Return the class that --optimizer stands for here."""
        return algorithms.form(self.settings.optimizer, self.settings.offered() | self.circumstances)

    @property
    def has_direction(self) -> bool:
        return "direction" in algorithms.arguments(self.settings.optimizer)

    @property
    def of_other_forms(self) -> set[str]:
        """Return the flags that count as used since the name takes them, but that this form does not read."""
        flags = algorithms.idle_flags(self.settings.optimizer, self.settings.offered() | self.circumstances)
        return flags.difference(
            *(registry.settings_of(name) for registry, name in self.parts if registry is not algorithms)
        )

    @property
    def communication(self) -> Communication:
        return communication(self.settings.optimizer)

    @property
    def needs(self) -> set[str]:
        """Return the `CAPABILITIES` that this run asks of its method."""
        settings, topology = self.settings, self.topology
        attack = settings.attack if settings.byzantine_ids else None
        asked = {
            "changing": topology.changes,
            "directed": topology.is_directed,
            "unbalanced": not topology.is_balanced,
            "signed": topology.is_signed,
            "churn": self.has_churn,
            "privacy": settings.dp_clip,
            "attacks": settings.byzantine_ids,
            "adaptive_attacks": attack and needs_neighbourhood(attack),
            "aggregators": settings.aggregator != "mean",
            "local_step": settings.local_step != 1,
            "sharding": self.is_sharded,
        }
        of_problem = self.problem_class.needs(vars(settings), self.problem)
        return of_problem | {name for name, is_asked in asked.items() if is_asked}

    def trait(self, name: str) -> Any:
        """Return what the algorithm declares of itself."""
        return trait(self.settings.optimizer, name)

    def build(self, registry: Registry, name: str, **supplied: Any) -> Any:
        return registry.build(name, self.settings.offered() | supplied)


def problem_class_of(settings: Settings, problem: Problem | None) -> type[Minimisation]:
    return class_of(vars(settings), problem, "" if problem else models.info(settings.arch).problem_class)


def method_parts(settings: Settings, graph: Any) -> Iterator[Part]:
    """Yield the algorithm, compressor and graph. A graph with its own size counts even if the method uses none."""
    yield algorithms, settings.optimizer
    if settings.comm_op and trait(settings.optimizer, "compresses"):
        yield compressors, settings.comm_op
    if isinstance(graph, str) and (uses_graph(settings) or fixes_node_count(graph)):
        yield graphs, graph


def uses_graph(settings: Settings) -> bool:
    return communication(settings.optimizer).uses_graph and settings.comm_algo != "all_reduce"


def declared_flags(parts: Iterable[Part]) -> dict[str, inspect.Parameter]:
    """Return the settings of these parts that are not among pcode's common flags, and so are flags of their own."""
    return {
        name: argument
        for registry, part in parts
        for name, argument in registry.settings_of(part).items()
        if name not in FLAGS and name not in OFFERED
    }


def flags_of_built_in_methods() -> dict[str, inspect.Parameter]:
    return _flags_of_built_in_methods(Registry.revision)


@functools.lru_cache(maxsize=1)
def _flags_of_built_in_methods(revision: int) -> dict[str, inspect.Parameter]:
    return declared_flags((algorithms, name) for name in algorithms.loaded() if is_built_in(algorithms[name]))


def with_defaults_of(parts: Iterable[Part], settings: Settings, given: Collection[str]) -> Settings:
    """Turn the parts' own defaults into settings. Those of algorithms and users' parts override common flags'."""
    defaults: dict[str, Any] = {}
    for registry, part in parts:
        overrides = registry is algorithms or not is_built_in(registry[part])
        for name, argument in registry.settings_of(part).items():
            if name in given or name in OFFERED or (name in FLAGS and not overrides):
                continue
            if argument.default is argument.empty and name not in FLAGS and name in _ruled(registry[part]):
                defaults[name] = AUTO
            elif argument.default is argument.empty and name not in FLAGS and name in flags_of_built_in_methods():
                defaults[name] = flags_of_built_in_methods()[name].default
            elif argument.default is argument.empty:
                hint = " If that is state, drop its annotation." if registry is algorithms else ""
                require(name in FLAGS, f"--{registry.flag} {part} needs --{name}.{hint}")
            elif (isinstance(argument.default, bool | int | float | str | None) and name not in _OF_THE_RUN) or (
                isinstance(argument.default, list | tuple) and registry is algorithms and name not in FLAGS
            ):
                defaults[name] = argument.default
    return settings.model_copy(update=defaults)


def used_flags(settings: Settings, parts: Iterable[Part], common: Iterable[str]) -> set[str]:
    """Return the flags that the parts ask for, and the `common` flags that act under these settings."""
    name, flags = settings.optimizer, (FLAGS[each] for each in common)
    used = {flag.name for flag in flags if flag.kind != "inert" and (not flag.when or flag.when(settings))}
    for registry, part in parts:
        used |= {registry.flag, *registry.settings_of(part)}
    if trait(name, "compresses"):
        used.add("comm_op")
    else:
        used.discard("compress_whole_model")
    if not communication(name).uses_weights and is_built_in(algorithms[name]):  # a user's subclass may well use them
        used.discard("mixing_weights")
    if "compress_ratio" in algorithms.settings_of(name) or not is_built_in(algorithms[name]):  # it may draw masks
        used.add("compact_indices")
    if "noise" in declared_by(algorithms[name]):
        used.add("compression_noise")
    return used - set(OFFERED) - (set() if uses_graph(settings) else OF_THE_LINKS)


def topology_of(settings: Settings, graph: Any, n: int | None) -> Topology:
    """Build the run's graph. `n` is None if the graph decides the number of nodes."""
    if not uses_graph(settings) and not fixes_node_count(graph):
        return Complete(n or 1)
    if isinstance(graph, str) and graph in set(graphs) and is_built_in(graphs[graph]):
        names = {*graphs.settings_of(graph), *GraphFlags.model_fields}
        topology = _named_graph(graph, n, json.dumps(settings.plain(names, with_credentials=True)))
    else:
        topology = build_topology(graph, n, settings.offered())
    if not uses_graph(settings):
        return completed(topology)
    if settings.link_failure or settings.node_failure:
        key = Key.from_seed(settings.manual_seed)
        return Failing(topology, settings.link_failure, settings.node_failure, settings.failure_length, key)
    return topology


def require_support(plan: MethodPlan) -> None:
    """Refuse a run that needs what its method, local optimizer or compressor does not support."""
    settings, needs = plan.settings, plan.needs
    name = settings.optimizer
    lacking, unmet = needs - capabilities_of(algorithms[name], plan.form), set(plan.trait("requires")) - needs
    if lacking or unmet:
        fitting = [other for other in algorithms if other != name and fits(algorithms[other], needs)]
        remedy = f"Use one of: {', '.join(fitting)}." if fitting else "No method supports all that this run needs."
        require(
            lacking, f"--optimizer {name} is only for {' and '.join(map(CAPABILITIES.__getitem__, unmet))}. {remedy}"
        )
        raise _unsupported(algorithms, name, lacking, remedy)
    for registry, name in plan.parts if needs & OF_EVERY_PART else ():
        part: Any = plan.compressor if registry is compressors else registry[name] if registry is directions else None
        if part and type(part) is not Uncompressed and (lacking := needs & OF_EVERY_PART - set(part.supports)):
            raise _unsupported(registry, name, lacking, f"Choose another --{registry.flag}.")
    require(
        not (plan.is_sharded and plan.comm_op and settings.compress_whole_model),
        "--compress_whole_model needs the model in one piece, but the parameters are sharded. Leave it out.",
    )


def _unsupported(registry: Registry, name: str, lacking: set[str], remedy: str) -> InputError:
    wanted = "; ".join(meaning for each, meaning in CAPABILITIES.items() if each in lacking)
    own = "" if is_built_in(registry[name]) else f" If yours does, add {sorted(lacking)} to its `supports`."
    return InputError(f"--{registry.flag} {name} does not support {wanted}. {remedy}{own}")


def check_method(plan: MethodPlan, has_momentum: bool) -> None:
    """Refuse flags that the compressor, the clock or the algorithm cannot work with. It builds no network or state."""
    settings, form = plan.settings, plan.form
    _ = plan.compressor  # its constructor checks its flags, and the network then takes this very one
    if plan.conditions.take_time(plan.topology):
        plan.conditions.require_fit(plan.topology.n)
    if (plan.has_churn or settings.max_simulated_time) and not plan.conditions.let_time_pass(plan.topology):
        raise InputError(
            f"{'Churn' if plan.has_churn else '--max_simulated_time'} goes by the network clock, on which nothing "
            "takes time here. Set --compute_time, --latency, --bandwidth or --uplink."
        )
    if plan.has_churn:
        _require_churn_works(plan)
    if any(
        is_built_in(registry[name]) and "use_nesterov" in registry.settings_of(name) for registry, name in plan.parts
    ):
        require(
            settings.momentum_factor or not settings.use_nesterov, "--use_nesterov needs a positive --momentum_factor."
        )
    for name, argument in algorithms.settings_of(settings.optimizer).items():
        if name in FLAGS and get_origin(argument.annotation) is Annotated:  # a field may narrow a common flag
            read_declared(argument, getattr(settings, name))
    method = configure(form, settings.offered())
    offered = {"topology": plan.topology, "has_momentum": has_momentum, "is_sharded": plan.is_sharded}
    for part in (method, *groups_of(method)):
        call_with(type(part).check_settings, {"self": part, **offered})


def announce_other_forms(plan: MethodPlan) -> None:
    settings = plan.settings
    values = settings.plain(plan.of_other_forms & plan.given)
    own = {flag: each.default for flag, each in declared_flags(plan.parts).items()}
    if ignored := [f"--{flag}" for flag in values if values[flag] != own.get(flag, settings.plain_default(flag))]:
        log.warning("With these settings, %s does not use %s.", settings.optimizer, ", ".join(ignored))


def build_network(
    plan: MethodPlan,
    exchange: HaloExchange,
    layout: Layout,
    like: torch.Tensor,
    workers: Workers | None = None,
    has_users_weights: bool = False,
    topologies: Sequence[Topology] | None = None,
) -> Network:
    settings = plan.settings
    codec = codec_of(plan.compressor, plan.comm_op, settings.offered(), layout, like)
    codec.workers = workers or codec.workers
    return Network(
        plan.topology,
        exchange,
        codec,
        plan.key,
        layout=layout,
        conditions=plan.conditions,
        noise=settings.compression_noise if "compression_noise" in plan.used else 0.0,
        sends_mask_indices=not settings.compact_indices,
        byzantine=_byzantine(plan) if plan.is_byzantine else None,
        availability=availability_of(settings, plan.spells, plan.topology.n, plan.key),
        rejoins_neighbours=settings.rejoin == "neighbours" and "rejoin" in plan.used,
        has_users_weights=has_users_weights,
        topologies=topologies,
    )


def build_algorithm(
    plan: MethodPlan, x: Rows, network: Network, progress: Progress, layout: Layout, direction: Direction | None
) -> Algorithm:
    supplied = {"x": x, "network": network, "progress": progress, "layout": layout, "direction": direction}
    algorithm = plan.build(algorithms, plan.settings.optimizer, **supplied, **plan.circumstances)
    if not plan.keys:  # In a block, each run is advised apart.
        advise(algorithm, plan.settings.offered())
    return algorithm


def _require_churn_works(plan: MethodPlan) -> None:
    settings, topology, _ = plan.settings, plan.topology, plan.spells
    is_local_sgd = settings.optimizer == "sgd" and settings.local_step > 1
    require(
        settings.comm_algo != "all_reduce" or is_local_sgd or not plan.communication.uses_graph,
        "Under churn, --comm_algo all_reduce has a rule only for sgd with local steps. Use --optimizer all_reduce.",
    )
    is_fixed = not (topology.changes or topology.is_directed)
    require(is_fixed, "Churn needs a fixed undirected graph, whose links do not fail.")
    require(not topology.is_signed, "Gossip with negative weights may diverge under churn. Use other weights.")
    require(not plan.is_byzantine, "Churn cannot go with --byzantine_ids or an --aggregator.")
    is_known = not plan.has_direction or is_built_in(directions[settings.local_optimizer])
    require(is_known, "Churn needs a built-in --local_optimizer, whose state pcode can freeze node by node.")


def _byzantine(plan: MethodPlan) -> Byzantine:
    settings, is_honest = plan.settings, honest_nodes(plan.topology.n, plan.settings.byzantine_ids)
    attack = settings.attack if settings.byzantine_ids else None
    return Byzantine(is_honest, attack, settings.aggregator, settings.offered(), plan.key.child("attack"))


def _ruled(factory: Any) -> Collection[str]:
    return getattr(factory, "auto_values", ())


@functools.lru_cache(maxsize=8)
def _named_graph(name: str, n: int | None, settings: str) -> Topology:
    return build_topology(name, n, json.loads(settings))
