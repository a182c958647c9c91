"""The kinds of parts that a run is made of, and which flags the chosen ones use."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

from pcode.build.schedules import schedules
from pcode.build.timeline import schedule_name
from pcode.compression import compressors
from pcode.optim import algorithms, directions
from pcode.optim.base import trait
from pcode.parameters import FLAGS, Settings
from pcode.problems.partitions import partitions
from pcode.registry import Registry, arguments_of, is_built_in
from pcode.topology.build import graphs
from pcode.workloads.data import datasets
from pcode.workloads.models import models

REGISTRIES: tuple[Registry[Any], ...] = (
    algorithms,
    directions,
    compressors,
    graphs,
    datasets,
    partitions,
    models,
    schedules,
)
_OFFERED = ("node_batch_size",)


def users_arguments() -> dict[str, inspect.Parameter]:
    """The arguments of users' parts that are not flags already, and so become flags."""
    return {
        name: argument
        for registry in REGISTRIES
        for part in registry
        if not is_built_in(registry[part])
        for name, argument in registry.settings_of(part).items()
        if name not in FLAGS and name not in _OFFERED
    }


def chosen_parts(settings: Settings, objects: Collection[str], comes_divided: bool) -> Iterator[tuple[Registry, str]]:
    """Each registry that the run draws on, with the name of its part. `objects` are the keywords given in memory."""
    algorithm = algorithms[settings.optimizer]
    yield algorithms, settings.optimizer
    yield schedules, schedule_name(settings)
    if "direction" in arguments_of(algorithm):
        yield directions, settings.local_optimizer
    if settings.comm_op and trait(settings.optimizer, "compresses"):
        yield compressors, settings.comm_op
    if uses_graph(settings) and "graph_topology" not in objects:
        yield graphs, settings.graph_topology
    if "problem" not in objects:
        yield datasets, settings.data
        yield models, settings.arch
    if settings.partition_data and not comes_divided:
        yield partitions, settings.partition_data


def uses_graph(settings: Settings) -> bool:
    return trait(settings.optimizer, "uses_graph") and settings.comm_algo != "all_reduce"


def used_flags(settings: Settings, parts: list[tuple[Registry, str]], objects: Collection[str]) -> set[str]:
    """Those that act on the run itself. The launcher adds its own."""
    used = {name for name, flag in FLAGS.items() if flag.kind != "inert" and (not flag.when or flag.when(settings))}
    for registry, name in parts:
        used |= {registry.flag, *registry.settings_of(name)}
    used -= {"lr_schedule_scheme"} if settings.const_lr else set()
    if trait(settings.optimizer, "compresses"):
        used.add("comm_op")
    else:
        used.discard("compress_whole_model")
    if {"compress_ratio", "one_edge"} <= set(algorithms.settings_of(settings.optimizer)):  # it draws masks
        used.add("compact_indices")
    if trait(settings.optimizer, "noisy"):
        used.add("compression_noise")
    if not uses_graph(settings):
        used -= {"link_failure", "node_failure", "failure_length", "mixing_weights"}
    idle = {
        "clip_grad": not settings.clip_grad_val and settings.clip_grad,
        "eval_n_points": settings.eval_freq and "eval_freq" in used,
        "lr_warmup_epochs": not settings.lr_warmup,
    }
    used -= {name for name, is_idle in idle.items() if is_idle}
    if "problem" not in objects:
        used.add("loss")
    if "partition_data" in used and "rng" in partitions.arguments(settings.partition_data or ""):
        used.add("reshuffle_per_epoch")
    return (used | _flags_of_peak(settings)) - set(_OFFERED)


def _flags_of_peak(settings: Settings) -> set[str]:
    if settings.const_lr:
        return {"lr"}
    if "peak" not in schedules.arguments(schedule_name(settings)):
        return set()
    used = {"lr", "base_batch_size", "lr_scaleup"}
    if settings.lr_scaleup:
        used |= {"lr_scaleup_type", *(["lr_scaleup_factor"] if settings.lr_scaleup_type == "linear" else [])}
    return used
