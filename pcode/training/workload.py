"""The problem of a run, each node's share of its samples, and the gradients that it gives."""

import copy
import functools
import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from pcode.datasets import datasets
from pcode.datasets.base import hold_out
from pcode.datasets.preparation import prepared
from pcode.errors import InputError, log, require
from pcode.file_access import note
from pcode.models import models
from pcode.optim import Direction, directions
from pcode.parameters.groups.problem import MOST_LAYERS
from pcode.problems.batches import Batches, BlockBatches, IndependentBatches
from pcode.problems.classes import Minimisation, class_of
from pcode.problems.engines import Engine
from pcode.problems.generators import GlobalGenerators
from pcode.problems.losses import CrossEntropy, Loss, Sigmoid, SquaredError
from pcode.problems.oracle import Oracle
from pcode.problems.partitions import Shards, as_shards, even_sizes, partitions
from pcode.problems.problem import Problem
from pcode.problems.regulariser import Regulariser
from pcode.problems.samples import Data, subset
from pcode.problems.transforms import chosen_transforms
from pcode.registry import call_with, is_built_in
from pcode.rows import Rows
from pcode.runs.provenance.fingerprint import keeping_fingerprint
from pcode.runs.provenance.reads import Digests, Reads, are_unchanged, watching
from pcode.training.attacks_and_privacy import engines_for, private_gradient
from pcode.training.plan import Plan

SETS_KEPT = 4
_loaded: dict[tuple, tuple[Data, Reads, Digests]] = {}


def build_problem(plan: Plan) -> Problem:
    if not (problem := plan.objects.get("problem")):
        problem = _named_problem(plan)
        problem._is_built_in = is_built_in(models[plan.settings.arch])
        _require_as_declared(problem, plan)
    if problem.shard_sizes and len(problem.shard_sizes) != plan.topology.n:
        raise InputError(
            f"train has {len(problem.shard_sizes)} shards, but there are {plan.topology.n} nodes. "
            "If it lists samples, give a collate_fn, such as torch.utils.data.default_collate."
        )
    return _with_validation(problem, plan.settings.validation_fraction)


def load_data(plan: Plan) -> Data:
    """Load the data once in each process, for as long as the flags, the code and the files stay as they are."""
    name, offered = plan.settings.data, plan.settings.offered()
    arguments = {key: offered.get(key) for key in datasets.settings_of(name)}
    paths = [Path(path) for path in (name, *arguments.values()) if path and isinstance(path, str)]
    paths += [path for _, path in plan.data_files]
    stamps = [(os.path.realpath(path), os.path.isfile(path) and path.stat().st_mtime_ns) for path in paths]  # noqa: PTH113
    with nullcontext() if is_built_in(datasets[name]) else keeping_fingerprint(datasets[name]) as code:
        key = (datasets[name], code, name, repr(arguments), *stamps)
        is_current = key in _loaded and are_unchanged(_loaded[key][2])
        if not is_current or (datasets.is_file(name) and Path(name).is_dir()):
            if len(_loaded) >= SETS_KEPT:
                del _loaded[next(iter(_loaded))]
            with watching() as reads:
                data = plan.build(datasets, name)
            require(isinstance(data, Data), f"--data {name} must return a pcode.Data.")
            _loaded[key] = data, reads, reads.digests()
    data, reads, _ = _loaded[key]
    note(reads.opened - reads.written)
    return data


def split(problem: Problem, plan: Plan) -> Shards:
    n, count, name = plan.topology.n, len(problem.train), plan.settings.partition_data
    in_file_order = functools.cache(lambda sweep: np.arange(count))
    if problem.shard_sizes:
        if "partition_data" in plan.used:
            log.warning("The data comes divided among the nodes, so this run does not use --partition_data.")
        return Shards.consecutive(problem.shard_sizes, in_file_order)
    if name is None or n == 1:
        return Shards(np.zeros(n, dtype=int), np.full(n, count), in_file_order)

    @functools.lru_cache(maxsize=2)
    def drawn(sweep: int) -> tuple[np.ndarray, list[int]]:
        rng = plan.key.child("partition", sweep).generator()
        return as_shards(plan.build(partitions, name, samples=problem.train, rng=rng), count, n, name)

    def order(sweep: int) -> np.ndarray:
        samples, own_sizes = drawn(sweep)
        require(own_sizes == sizes, f"--reshuffle_per_epoch needs shards that keep their sizes, unlike {name}'s.")
        return samples

    even_sizes(count, n)
    sizes = drawn(0)[1]
    if plan.settings.reshuffle_per_epoch and "reshuffle_per_epoch" in plan.used:
        order(1)
    return Shards.consecutive(sizes, functools.lru_cache(maxsize=2)(order))


def _named_problem(plan: Plan) -> Problem:
    depth = models.numbers_in(plan.settings.arch).get("depth", 0)
    require(depth <= MOST_LAYERS, f"--arch {plan.settings.arch} is too deep. The most is {MOST_LAYERS:,} layers.")
    data = call_with(prepared, plan.settings.offered() | {"data": load_data(plan)})
    with GlobalGenerators.all().seeded(plan.key.child("model").torch_seed()):
        try:
            built: Any = plan.build(models, plan.settings.arch, data=data)
        except (RuntimeError, MemoryError, OverflowError) as error:
            is_other = isinstance(error, RuntimeError) and not re.search("allocate|overflow", str(error))
            require(is_other, f"--arch {plan.settings.arch} does not fit in memory at this size. Make it smaller.")
            raise
    if isinstance(built, Problem):
        return built
    if isinstance(built, nn.Module) and data.n_classes is not None:
        loss: Loss = Sigmoid() if plan.settings.loss == "sigmoid" else CrossEntropy()
        return Problem.from_data(built, loss, data)
    require(
        plan.settings.loss != "sigmoid", f"--loss sigmoid is for classifiers, not --arch {plan.settings.arch} here."
    )
    model, loss = built if isinstance(built, tuple) else (built, SquaredError())
    return Problem.from_data(model, loss, data)


def _require_as_declared(problem: Problem, plan: Plan) -> None:
    """Refuse a problem of another class than its name declared, by which the method was checked."""
    name, arch, flags = problem.problem_class, plan.settings.arch, vars(plan.settings)
    require(
        name == models.info(arch).problem_class,
        f'--arch {arch} gives a problem of the class {name}. Register it with problem_class="{name}".',
    )
    require(
        not class_of(flags, problem).calls_users_code(problem),
        "A nonsmooth term or a manifold of your own needs its Problem to be given as problem=, not through --arch.",
    )


def _with_validation(problem: Problem, fraction: float) -> Problem:
    """Hold out the same samples for every seed. If the data comes divided, each shard gives its share."""
    if not fraction:
        return problem
    require(not problem.train.ordered, "--validation_fraction cannot cut running text. Use --test_fraction.")
    sizes = problem.shard_sizes or (len(problem.train),)
    require(
        all(0 < round(size * fraction) < size for size in sizes),
        f"--validation_fraction {fraction} must leave samples on both sides, of as few as {min(sizes)}.",
    )
    starts, halves = np.cumsum([0, *sizes]), [hold_out(size, fraction) for size in sizes]
    kept, held = (
        np.concatenate([start + half[side] for start, half in zip(starts, halves, strict=False)]) for side in (0, 1)
    )
    problem = copy.copy(problem)
    problem.train, problem.validation = subset(problem.train, kept), subset(problem.train, held)
    problem.shard_sizes = problem.shard_sizes and tuple(len(half[0]) for half in halves)
    return problem


def build_batches(plan: Plan, engine: Engine) -> Batches:
    """Build the batches, after trying the engine on each size that will occur."""
    settings, ordered = plan.settings, engine.problem.train.ordered
    size = None if settings.true_gradient else settings.node_batch_size
    require(size or not ordered, "--true_gradient cannot take running text as one batch.")
    require(size or not engine.problem.sampler, "--true_gradient cannot act where a sampler draws the batches.")
    is_iid, held = settings.sampling == "iid" and size is not None, set(engine.shards.sizes.tolist())
    require(not (is_iid and ordered), "--sampling iid cannot draw from running text, whose batches follow each other.")
    require(not (is_iid and engine.problem.sampler), "--sampling iid cannot act where a sampler draws the batches.")
    engine.batch_sizes = {min(size or m, m) for m in held} | {m % size for m in held if size and m % size}
    if size and (is_iid or settings.dp_clip):
        engine.batch_sizes = {size}
    engine.try_batches(engine.batch_sizes)
    reshard = settings.reshuffle_per_epoch and "reshuffle_per_epoch" in plan.used
    require(not (reshard and engine.problem.sampler), "--reshuffle_per_epoch cannot act where a sampler draws batches.")
    kind = IndependentBatches if is_iid else Batches
    return kind(engine.shards, engine.hardware.nodes, size, plan.key, not ordered, reshard, engine.pads)


def build_oracle(
    plan: Plan,
    problem_class: Minimisation,
    regulariser: Regulariser | None = None,
    batches: Sequence[Sequence[Batches]] = (),
) -> Oracle:
    """Build the oracle. `batches` has, for each level of the problem, those of each seed of a block."""
    settings, engine, sources = plan.settings, problem_class.engine, []
    for each, of_seeds in zip(problem_class.engines, batches or [[build_batches(plan, engine)]], strict=True):
        sources.append(
            (engines_for(plan, each), BlockBatches(of_seeds, each.seeds) if len(each.seeds) > 1 else of_seeds[0])
        )
    regulariser = regulariser or problem_class.regulariser(decay_of_gradient(plan), settings.nonconvex_penalty)
    transforms = chosen_transforms(settings.offered(), problem_class.layout, regulariser)
    if plan.trait("sample_rows_kept"):
        engine.require_samples_apart(f"--optimizer {settings.optimizer}")
    return problem_class.oracle(sources, transforms, plan.key, private_gradient(plan, *sources[0]), vars(settings))


def decay_of_gradient(plan: Plan) -> float:
    """Return the weight decay that the oracle adds, which is none if the direction adds it."""
    direction = directions[plan.settings.local_optimizer]
    is_decoupled = "local_optimizer" in plan.used and getattr(direction, "decouples_decay", False)
    return 0.0 if is_decoupled else plan.settings.weight_decay


def decay_of_objective(plan: Plan) -> float:
    """Return the weight decay that the method minimises. Decoupled decay is no part of that."""
    return 0.0 if getattr(plan.form, "decouples_decay", False) else decay_of_gradient(plan)


def build_direction(plan: Plan, x: Rows, decay: Regulariser, problem: Problem | None = None) -> Direction:
    """Build the local optimizer of these rows. Without the problem, they hold no whole matrices."""
    matrices = problem.weight_matrices() if problem else []
    supplied = {"x": x, "decay": lambda rows: decay.add_gradient(rows, x), "matrices": matrices}
    direction = plan.build(directions, plan.settings.local_optimizer, **supplied)
    if isinstance(direction, Direction):
        direction.anew = functools.partial(build_direction, plan, decay=decay, problem=problem)
        if plan.has_churn:
            direction.count_by_node()
    return direction
