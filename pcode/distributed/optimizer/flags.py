"""From a user's keywords, and the options of the wrapped optimizer, to what an algorithm is built with."""

from typing import Any

import torch

from pcode.compression import compressors
from pcode.errors import InputError, log, require
from pcode.optim import algorithms
from pcode.optim.base import trait
from pcode.parameters.groups.compression import CompressionFlags
from pcode.parameters.groups.graph import GraphFlags
from pcode.parameters.groups.method import OptimizerFlags, RivalFlags
from pcode.parameters.reading import canonical, validate
from pcode.parameters.settings import FLAGS
from pcode.registry import Registry, is_built_in
from pcode.topology.build import graphs

_GROUPS = (GraphFlags, OptimizerFlags, RivalFlags, CompressionFlags)
_OF_THE_LINKS = {"mixing_weights", "link_failure", "node_failure", "failure_length"}
_OF_THE_GRAPH = {"graph_topology", "comm_algo", *_OF_THE_LINKS}
_OF_ANY_METHOD = _OF_THE_GRAPH.union(*(group.model_fields for group in _GROUPS))
_OF_THE_WRAPPED = ("optimizer", "local_optimizer", "adam_beta_1", "adam_beta_2", "adam_eps")
# What changes the step of SGD or Adam, and the flag by which a method with no direction can take it over.
_HEARD_AS = {
    "momentum": "momentum_factor",
    "nesterov": "use_nesterov",
    "betas": "adam_beta_1",
    "eps": "adam_eps",
    **dict.fromkeys(("dampening", "amsgrad", "decoupled_weight_decay")),
}


def require_usable(name: str, optimizer: torch.optim.Optimizer) -> None:
    """No option of the wrapped optimizer may go unheard."""
    is_lockstep = name != "parameter_server" and trait(name, "is_synchronous") and not trait(name, "has_roles")
    require(is_lockstep, f"In {name} the nodes do not step together, so it runs only in pcode.run.")
    kind = type(optimizer).__name__
    is_stepwise = not isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam)
    require(is_stepwise, f"{kind} cannot turn a dense gradient into a direction. Use it with all-reduce.")
    own = algorithms.arguments(name)
    if "direction" in own:
        return
    wanted = "Adam" if "adam_beta_1" in own else "SGD"
    is_wanted = type(optimizer) is getattr(torch.optim, wanted)
    require(is_wanted, f"{name} has a step of its own, and would ignore that of {kind}. Wrap torch.optim.{wanted}.")
    for option, flag in _HEARD_AS.items():
        values = {group.get(option) for group in optimizer.param_groups}
        require(flag in own or not any(values), f"{name} has a step of its own. Wrap {wanted} without {option}.")
        require(len(values) == 1, f"{name} needs the same {option} in every parameter group.")


def read_flags(name: str, optimizer: torch.optim.Optimizer, keywords: dict[str, Any]) -> dict[str, Any]:
    """Every flag with its value. One that cannot act has its default. `graph_topology` may be an object."""
    given = canonical(keywords)
    graph = given.get("graph_topology", FLAGS["graph_topology"].default)
    parts = _parts(name, graph, validate({"comm_op": given.get("comm_op")}, {}).comm_op)
    asked = {key: argument for registry, part in parts for key, argument in registry.settings_of(part).items()}
    plain = {key: value for key, value in given.items() if key != "graph_topology"}
    settings = validate(plain, {key: asked[key] for key in asked if key not in FLAGS}).offered()
    settings |= {"graph_topology": graph} | _defaults_of_users_parts(parts, given)

    used, wrapped = _used(name, set(asked), settings["comm_algo"]), _options_of(optimizer)
    for key in given:
        is_taken = key in wrapped or (key in _OF_THE_WRAPPED and key not in used)
        require(not is_taken, f"{key} comes from the wrapped optimizer. Set it there.")
        require(key in used | _OF_ANY_METHOD, f"{key} is a flag of pcode's own training loop. Here it cannot act.")
    if unused := [key for key in given if key not in used]:
        log.warning("%s does not use %s here.", name, ", ".join(unused))
    settings |= {key: FLAGS[key].default for key in unused}
    return settings | wrapped | ({} if "n_nodes" in given else {"n_nodes": None})


def _parts(name: str, graph: Any, comm_op: str | None) -> list[tuple[Registry, str]]:
    parts: list[tuple[Registry, str]] = [(algorithms, name)]
    if isinstance(graph, str) and trait(name, "uses_graph"):
        parts.append((graphs, graph))
    if comm_op and trait(name, "compresses"):
        parts.append((compressors, comm_op))
    return parts


def _used(name: str, asked: set[str], comm_algo: str | None) -> set[str]:
    used = asked | {"n_nodes", "manual_seed"}
    used |= _OF_THE_GRAPH if trait(name, "uses_graph") else set()
    used -= _OF_THE_LINKS if comm_algo == "all_reduce" else set()
    used |= {"comm_op", "compress_whole_model"} if trait(name, "compresses") else set()
    used |= {"compact_indices"} if "compress_ratio" in asked else set()
    return used | ({"compression_noise"} if trait(name, "noisy") else set())


def _defaults_of_users_parts(parts: list[tuple[Registry, str]], given: dict[str, Any]) -> dict[str, Any]:
    """They hold even where pcode has a flag of that name."""
    defaults = {}
    for registry, part in parts:
        for key, argument in () if is_built_in(registry[part]) else registry.settings_of(part).items():
            if key not in given and argument.default is not argument.empty and key != "manual_seed":
                defaults[key] = argument.default
            elif key not in given and key not in FLAGS:
                raise InputError(f"{part} needs the keyword {key}.")
    return defaults


def _options_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """For methods that keep moments of their own."""
    group = optimizer.param_groups[0]
    options = {"lr": float(group["lr"]), "weight_decay": group.get("weight_decay", 0.0)}
    options |= {"momentum_factor": group.get("momentum", 0.0), "use_nesterov": group.get("nesterov", False)}
    if "betas" in group:
        options |= {"adam_beta_1": group["betas"][0], "adam_beta_2": group["betas"][1], "adam_eps": group["eps"]}
    return options
