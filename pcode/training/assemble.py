"""From the plans of some runs to the live objects of their block, for one rank."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from pcode.errors import InputError, require, silenced
from pcode.network.halo_exchange import HaloExchange
from pcode.optim import Progress, directions
from pcode.per_run import BlockShape, Split
from pcode.problems.batches import Batches
from pcode.problems.classes import Minimisation
from pcode.problems.engines import Hardware, choose_engine
from pcode.problems.oracle import privacy_of
from pcode.problems.problem import Problem
from pcode.problems.saved_models import load_models
from pcode.registry import is_built_in
from pcode.row_watch import RowWatch
from pcode.rows import Rows
from pcode.training.auto import settled
from pcode.training.block import AS_IS, AlgorithmBlock, Block, Run
from pcode.training.grouping import joined
from pcode.training.memory import require_room
from pcode.training.method import build_network
from pcode.training.plan import Plan, dtype_of
from pcode.training.timeline import Rates, Timeline
from pcode.training.workload import build_batches, build_oracle, build_problem, split
from pcode.transport.base import Transport


def assemble(
    plans: Sequence[Plan], transport: Transport, hardware: Hardware, kind: Callable[..., Block] = AlgorithmBlock
) -> Block:
    """Build the block of plans that have one `block_key`. Raise `Split` if they cannot share one after all."""
    first, n = plans[0], plans[0].topology.n
    inside_is_users = len(plans) > 1 and _calls_users_code(first)
    shape = BlockShape(len(plans), n, inside_is_users or (len(plans) > 1 and _is_users_method(first)))
    exchange = HaloExchange(transport, n, hardware.watch, shape)
    # The problem, the shards and the start depend on no setting that may differ within a block, but on the seed.
    of_seeds = {plan.settings.manual_seed: plan for plan in plans}
    seeds = [list(of_seeds).index(plan.settings.manual_seed) for plan in plans]
    with transport.together():
        problems = [build_problem(plan) for plan in of_seeds.values()]
        if "dtype" in first.open:
            dtype = dtype_of(problems[0])
            plans = [each.in_dtype(dtype) for each in plans]
            of_seeds = {plan.settings.manual_seed: plan for plan in plans}
            hardware = replace(hardware, like=hardware.like.to(getattr(torch, dtype)))
        settings, pairs = plans[0].settings, zip(of_seeds.values(), problems, strict=True)
        classes, batches = zip(*(_live_problem(*pair, hardware) for pair in pairs), strict=True)
        problem_class, engine, problem = classes[0], classes[0].engine, classes[0].problem
        if len(plans) > 1 and not all(each.takes_blocks() for each in problem_class.engines):
            raise Split(None, "has a model whose gradients are taken node by node")
        starts = [_starting_rows(plan, each) for plan, each in zip(of_seeds.values(), classes, strict=True)]
        for level in zip(*(each.engines for each in classes), strict=True):
            level[0].join(level, seeds)
        plan = joined(plans, shape, of_gradient_alone=True)
        oracle = build_oracle(plan, problem_class, batches=list(zip(*batches, strict=True)))
        x = starts[0] if len(plans) == 1 else torch.cat([starts[seed] for seed in seeds])
        is_replaced = "initial" in plan.objects or settings.init_distribution
        has_users_weights = settings.load_model or not (problem._is_built_in or is_replaced)
        graphs = [
            of_seeds[each.settings.manual_seed].topology if plan.topology.changes else plan.topology for each in plans
        ]
        network = build_network(
            plan, exchange, oracle.layout, hardware.like, hardware.workers, has_users_weights, graphs
        )
    if private := privacy_of(oracle):
        private.secret = transport.share(private.secret)[0]
    per_pass = int(oracle.batches.steps_per_pass.sum()) // n
    timeline = Timeline.of(settings, max(1, per_pass // n) if engine.shards.overlap else per_pass)
    if network.clock:
        oracle.on_work = network.clock.compute
    size = int(engine.shards.sizes[0]) if settings.true_gradient else settings.node_batch_size
    plans = [
        settled(each, Rates(each.settings, timeline, each.topology, size).peak, network.quality) if each.open else each
        for each in plans
    ]
    alone = exchange.for_runs(1)
    runs = [Run(each, classes[seed], alone) for each, seed in zip(plans, seeds, strict=True)]
    watch = RowWatch(shape, inside_is_users) if shape.is_watched else AS_IS
    with silenced():
        places = _witnessed(seeds) if shape.is_watched else ()
        witnesses = {place: assemble([plans[place]], transport, hardware, kind) for place in places}
    progress = Progress(timeline.steps_per_epoch)
    plan = joined(plans, shape)
    return kind(runs, plan, exchange, engine, oracle, network, progress, timeline, x, size, watch, witnesses)


def _witnessed(seeds: Sequence[int]) -> tuple[int, ...]:
    """Return the places of the runs that get a witness.

    Code that mixes the runs in NumPy or in lists, where no watch sees it, tends to give all of them the values of the
    first or of the last. So one witness serves only if its run differs from both, in its seed too if the seeds differ.
    """
    inner = range(1, len(seeds) - 1)
    apart = [place for place in inner if seeds[place] not in (seeds[0], seeds[-1]) or len(set(seeds)) == 1]
    return (apart[len(apart) // 2],) if apart else (0, len(seeds) - 1)


def _live_problem(plan: Plan, problem: Problem, hardware: Hardware) -> tuple[Minimisation, list[Batches]]:
    """Return the live problem of the plan's seed, and the batches of each of its levels."""
    require_room(plan, problem, hardware)
    levels = plan.problem_class.levels(problem, partial(split, plan=plan))
    engines = [choose_engine(*level, hardware) for level in levels]
    batches = [build_batches(plan, engines[0])]
    with silenced():  # The notices would come twice, and a further level need not depend on every parameter.
        batches += [build_batches(plan, each) for each in engines[1:]]
    return plan.problem_class(engines, vars(plan.settings)), batches


def _is_users_method(plan: Plan) -> bool:
    return not is_built_in(plan.form) or (
        plan.has_direction and not is_built_in(directions[plan.settings.local_optimizer])
    )


def _calls_users_code(plan: Plan) -> bool:
    """Tell whether the network or the oracle hands rows to a user's compressor, non-smooth term or manifold."""
    compressors = (plan.compressor, getattr(plan.compressor, "quantizer", plan.compressor))
    return plan.problem_class.calls_users_code(plan.problem) or not all(is_built_in(type(each)) for each in compressors)


def _starting_rows(plan: Plan, problem_class: Minimisation) -> Rows:
    engine = problem_class.engine
    x, initial = engine.starting_rows(), plan.objects.get("initial")
    if kind := plan.settings.init_distribution:
        require(
            initial is None and not plan.settings.load_model, "Give one of init_distribution, initial and load_model."
        )
        nodes = np.asarray(engine.hardware.nodes) * plan.settings.init_per_node
        for row, node in zip(x, nodes.tolist(), strict=True):
            rng = plan.key.child("start", node).generator()
            draw = rng.random if kind == "uniform" else rng.standard_normal
            row.copy_(torch.from_numpy(plan.settings.init_scale * draw(len(row))))
    if plan.settings.load_model or (plan.settings.evaluate and not plan.settings.resume):
        require(initial is None, "Give initial or load_model, not both.")
        load_models(plan.settings.model_dir or "", engine, x)
    if initial is None:
        return problem_class.start(x)
    try:
        rows = initial.detach() if torch.is_tensor(initial) else torch.from_numpy(np.array(initial, dtype=float))
    except (TypeError, ValueError):
        raise InputError("initial must be an array of numbers, with a row for each node.") from None
    wanted = dict.fromkeys((plan.topology.n, width) for width in (x.shape[1], problem_class.layout.width))
    require(
        tuple(rows.shape) in wanted,
        f"initial must be nodes × parameters, {' or '.join(map(str, wanted))}, but it is {tuple(rows.shape)}.",
    )
    require(rows.isfinite().all(), "initial holds NaN or infinite values.")
    return problem_class.start(x.new_empty(len(x), rows.shape[1]).copy_(rows[engine.hardware.nodes]))
