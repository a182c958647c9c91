"""Which runs may share a block, how many of them fit, and what happens when a block splits."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

from pcode.errors import log, silenced
from pcode.network.aggregators import aggregators
from pcode.network.attacks import attacks
from pcode.optim.base import steps_in_lockstep
from pcode.parameters.reading import AUTO
from pcode.per_run import BlockShape, Split
from pcode.problems.engines import Hardware, choose_engine, engine_kind
from pcode.problems.engines.batched import BatchedEngine
from pcode.problems.engines.kernel import KernelEngine
from pcode.problems.engines.linear import LinearEngine
from pcode.problems.generators import generators_restored
from pcode.problems.problem import Problem
from pcode.problems.transforms import CHAIN
from pcode.registry import is_built_in
from pcode.rows import even_ranges
from pcode.topology.build import graphs
from pcode.training.devices import computing_on, hardware_for, off_gpu_if_tiny
from pcode.training.memory import MOST_RUNS, runs_with_room
from pcode.training.plan import OF_UPDATES, Plan, flags_of_updates
from pcode.training.workload import build_batches, build_problem, split

Item = TypeVar("Item")

MOST_SPLITS = 3
# A wider block gains nothing, once the entries of X overflow a CPU's caches or fill a GPU.
MOST_ENTRIES = {"cpu": 2**18, "cuda": 2**26}
_OF_THE_GRADIENT = {"lr", "weight_decay", "nonconvex_penalty", "y_lr_ratio", "v_lr_ratio"}
_OF_THE_GRADIENT |= {each.name for kind in CHAIN for each in fields(kind)}
_OWN = ("manual_seed", "out", "resume", "method")  # Each run of a block has its own.
_ONLY_ALONE = (
    *("dp_clip", "log_steps", "evaluate", "tensorboard", "wandb", "max_restarts"),
    *("track_time", "track_detailed_time", "display_tracked_time"),
)


def block_key(plan: Plan) -> Hashable:
    """Return what the runs of a block must have in common, or None if this run needs a block of its own."""
    settings = plan.settings
    if plan.has_churn or not steps_in_lockstep(settings.optimizer) or (settings.processes or 1) > 1:
        return None
    if any(registry in (attacks, aggregators) and not is_built_in(registry[name]) for registry, name in plan.parts):
        return None  # It may keep state from call to call.
    if any(getattr(settings, name) for name in _ONLY_ALONE) or not settings.clean_output:
        return None
    varying = varying_flags(plan)
    common = [
        (name, value)
        for name, value in settings.offered().items()
        if name not in _OWN and not (name in varying and (isinstance(value, float) or value == AUTO))
    ]
    has_own_graph = any(registry is graphs and not is_built_in(graphs[name]) for registry, name in plan.parts)
    objects = tuple((name, id(value)) for name, value in plan.objects.items())
    return repr(common), plan.form, objects, settings.manual_seed if has_own_graph else None, "dtype" in plan.open


def varying_flags(plan: Plan) -> set[str]:
    """Return the flags whose real values may differ within a block: those that only shape the updates."""
    of_updates, others = set(_OF_THE_GRADIENT), {"compress_ratio"}
    for registry, name in plan.parts:
        if registry in OF_UPDATES:
            of_updates |= flags_of_updates(registry, name)
        else:
            others.update(registry.settings_of(name))
    return of_updates - others


def joined(plans: Sequence[Plan], shape: BlockShape, of_gradient_alone: bool = False) -> Plan:
    """Return the plan of a block, in which a setting that differs between the runs is a `PerRun`.

    The method's own settings can be joined only once none of them is `auto`.
    """
    first = plans[0]
    if len(plans) == 1:
        return first
    names = [name for name in varying_flags(first) if hasattr(first.settings, name)]
    names = [name for name in names if name in _OF_THE_GRADIENT or not of_gradient_alone]
    values = {name: shape.joined([getattr(plan.settings, name) for plan in plans]) for name in names}
    return replace(first, settings=first.settings.model_copy(update=values), keys=tuple(plan.key for plan in plans))


def runs_that_fit(plan: Plan, seeds: int = 1) -> int:
    """Count the runs like this one that a block should hold at most. Memory decides, and the cores never do."""
    try:
        with silenced(), generators_restored():
            plan = off_gpu_if_tiny(plan)
            problem, hardware = build_problem(plan), hardware_for(plan.settings, range(plan.topology.n))
            if (most := _most_for_engine(plan, problem, hardware)) <= 1:
                return 1
    except Exception:  # Each run will report it.
        return 1
    entries = MOST_ENTRIES["cuda" if hardware.like.is_cuda else "cpu"] // (plan.topology.n * problem.layout.width)
    return max(1, min(most, entries, runs_with_room(plan, problem, hardware, seeds)))


def _most_for_engine(plan: Plan, problem: Problem, hardware: Hardware) -> int:
    """Count the runs that the engine can serve at once. For a module, only a trial tells."""
    if (kind := engine_kind(problem, hardware)) is not BatchedEngine:
        return MOST_RUNS if kind in (KernelEngine, LinearEngine) else 1
    with computing_on(hardware, plan.settings.tf32):
        engine = choose_engine(problem, split(problem, plan), hardware)
        build_batches(plan, engine)
        return min(MOST_RUNS, engine.most_runs())


def blocks_of(items: Iterable[Item], plan_of: Callable[[Item], Plan | None]) -> list[list[Item]]:
    """Sort runs into blocks of even size. Those of one seed lie together, so that they share their batches."""
    alike: dict[Any, list[tuple[Plan, Item]]] = defaultdict(list)
    blocks = []
    for item in items:
        if (plan := plan_of(item)) and (key := block_key(plan)):
            alike[key].append((plan, item))
        else:
            blocks.append([item])
    for pairs in alike.values():
        pairs.sort(key=lambda pair: pair[0].settings.manual_seed)
        seeds = len({plan.settings.manual_seed for plan, _ in pairs})
        most = runs_that_fit(pairs[0][0], seeds) if len(pairs) > 1 else 1
        blocks += [[pairs[i][1] for i in part] for part in even_ranges(len(pairs), -(-len(pairs) // most))]
    return blocks


def run_or_split(items: list[Item], attempt: Callable[[list[Item]], None], is_done: Callable[[Item], bool]) -> None:
    """Attempt a block. If it splits or fails, its unfinished runs start again in smaller blocks, and in the end alone.

    `attempt` must keep to itself the error of a lone run.
    """
    waiting = [(items, 0)]
    while waiting:
        items, splits = waiting.pop(0)
        try:
            attempt(items)
        except (Split, Exception, SystemExit) as error:
            if len(items) == 1:
                raise
            log.debug("A block of %d runs splits: %r", len(items), error)
            keys = error.keys if isinstance(error, Split) else None
            left = [item for item in items if not is_done(item)]
            # A method that parts one run after another would otherwise start over as often as there are runs.
            if keys is None or len(keys) != len(left) or len(set(keys)) == 1 or splits >= MOST_SPLITS:
                keys = list(range(len(left)))
            parts = defaultdict(list)
            for key, item in zip(keys, left, strict=True):
                parts[key].append(item)
            waiting += [(part, splits + 1) for part in parts.values()]
