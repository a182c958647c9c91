"""From a plan to the live objects of a run, for one rank."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch

from pcode.build.gradients import build_oracle
from pcode.build.memory import require_room
from pcode.build.plan import Plan
from pcode.build.timeline import Rates, Timeline
from pcode.build.workload import build_problem, split
from pcode.compression.build import build_codec
from pcode.errors import InputError, log, require
from pcode.network import Network
from pcode.network.clock import Conditions
from pcode.network.post import Post
from pcode.optim import Algorithm, Progress, algorithms, directions
from pcode.problems.engines import Engine, Hardware, choose_engine
from pcode.problems.oracle import Oracle
from pcode.problems.regulariser import Regulariser
from pcode.problems.saved_models import load_models
from pcode.registry import is_built_in
from pcode.rows import Layout, Rate, Rows
from pcode.runs.folder import Row
from pcode.transport.base import AgreedError, Transport

MOST_REHEARSED = 10_000  # nodes; beyond, the rehearsal would double a long set-up


@dataclass
class Run:
    """A run as one rank holds it."""

    plan: Plan
    post: Post
    engine: Engine
    oracle: Oracle
    network: Network
    algorithm: Algorithm
    progress: Progress
    timeline: Timeline
    x: Rows
    batch_size: int
    rows: list[Row] = field(default_factory=list)  # the evaluations so far
    wall_time: float = 0.0  # in steps alone
    scoring_time: float = 0.0
    loss_limit: float | None = None  # beyond which the run has diverged
    outcome: str | None = None  # "finished" or "diverged", once it is

    def __post_init__(self) -> None:
        self.follow(self.timeline)

    @property
    def step(self) -> int:
        return self.progress.iteration

    def follow(self, timeline: Timeline) -> None:
        self.timeline, self.progress.steps_per_epoch = timeline, timeline.steps_per_epoch
        self.rates = Rates(self.plan.settings, timeline, self.plan.topology, self.batch_size)

    def advance(self, is_scored: bool = True) -> None:
        self.progress.iteration = step = self.progress.iteration + 1
        self.oracle.begin_step(step, is_scored)
        self.network.begin_step(step)
        rate: Rate = self.rates.at(step)
        if isinstance(rate, np.ndarray):
            rate = torch.from_numpy(rate[self.network.nodes, None]).to(self.x)
        with self.post.watch("update"):
            returned = self.algorithm.step(self.x, self.oracle, rate)
        if returned is not None and returned is not self.x:
            raise InputError("An algorithm's step must change x in place, as x -= ... or x.copy_(...) do.")

    def total_bits(self) -> int:
        resent = self.network.clock.resent_bits if self.network.clock else 0
        return sum(self.post.transport.share(int(self.network.meter.bits.sum()))) + resent


def assemble(plan: Plan, transport: Transport, hardware: Hardware) -> Run:
    settings, post = plan.settings, Post(transport, plan.topology.n, hardware.watch)
    with transport.together():
        problem = build_problem(plan)
        require_room(plan, problem, hardware)
        shards = split(problem, plan)
        engine = choose_engine(problem, shards, hardware)
        oracle = build_oracle(plan, engine)
        x = _starting_rows(plan, engine)
        network = _network(plan, post, problem.layout, hardware)
    per_pass = int(oracle.batches.steps_per_pass.sum()) // plan.topology.n
    timeline = Timeline.of(settings, max(1, per_pass // plan.topology.n) if shards.overlap else per_pass)
    progress = Progress(timeline.steps_per_epoch)
    decay = Regulariser(problem, settings.weight_decay, 0)
    try:
        supplied = {"x": x, "network": network, "progress": progress, "engine": engine, "timeline": timeline}
        algorithm = _algorithm(plan, lambda rows: decay.add_gradient(rows, x), layout=problem.layout, **supplied)
    except InputError as error:  # a constructor may communicate, but what ours refuse they refuse on every rank
        raise (AgreedError(str(error)) if is_built_in(algorithms[settings.optimizer]) else error) from None
    if network.clock:
        oracle.on_work = network.clock.compute
    size = int(shards.sizes[0]) if settings.true_gradient else settings.node_batch_size
    return Run(plan, post, engine, oracle, network, algorithm, progress, timeline, x, size)


def rehearse(plan: Plan) -> None:
    """Build the compressor and the algorithm on rows of a few entries, so that their own checks need no data."""
    layout, hardware, silenced = Layout([(2, 2)]), Hardware(np.arange(plan.topology.n), torch.empty(0)), log.disabled
    if plan.topology.n > MOST_REHEARSED or not all(
        is_built_in(registry[name]) for registry, name in plan.parts if registry.flag in ("optimizer", "comm_op")
    ):
        return
    log.disabled = True
    try:
        network = _network(plan, Post(Transport(), plan.topology.n, hardware.watch), layout, hardware)
        supplied = {"x": torch.zeros(plan.topology.n, 4), "network": network, "progress": Progress(1), "layout": layout}
        _algorithm(plan, lambda rows: None, engine=None, timeline=None, **supplied)
    finally:
        log.disabled = silenced


def _starting_rows(plan: Plan, engine: Engine) -> Rows:
    x, initial = engine.starting_rows(), plan.objects.get("initial")
    if plan.settings.load_model or (plan.settings.evaluate and not plan.settings.resume):
        require(initial is None, "Give initial or load_model, not both.")
        load_models(plan.settings.model_dir or "", engine, x)
    if initial is None:
        return x
    try:
        rows = initial.detach() if torch.is_tensor(initial) else torch.from_numpy(np.array(initial, dtype=float))
    except (TypeError, ValueError):
        raise InputError("initial must be an array of numbers, with a row for each node.") from None
    wanted = (plan.topology.n, x.shape[1])
    require(rows.shape == wanted, f"initial must be nodes × parameters, {wanted}, but it is {tuple(rows.shape)}.")
    require(rows.isfinite().all(), "initial holds NaN or infinite values.")
    return x.copy_(rows[engine.hardware.nodes])


def _network(plan: Plan, post: Post, layout: Layout, hardware: Hardware) -> Network:
    settings = plan.settings
    comm_op = settings.comm_op if "comm_op" in plan.used else None
    offered = settings.offered()
    codec = build_codec(comm_op, offered, layout, hardware.like)
    codec.workers = hardware.workers
    conditions = Conditions(**{each.name: getattr(settings, each.name) for each in fields(Conditions)})
    return Network(
        plan.topology,
        post,
        codec,
        plan.key,
        layout=layout,
        conditions=conditions,
        noise=settings.compression_noise if "compression_noise" in plan.used else 0.0,
        sends_mask_indices=not offered.get("compact_indices"),
    )


def _algorithm(plan: Plan, decay: Callable[[Rows], None], **supplied: Any) -> Algorithm:
    if "direction" in algorithms.arguments(plan.settings.optimizer):
        supplied["direction"] = plan.build(directions, plan.settings.local_optimizer, x=supplied["x"], decay=decay)
    algorithm = algorithms.build(plan.settings.optimizer, plan.settings.offered() | supplied | {"plan": plan})
    require(isinstance(algorithm, Algorithm), f"--optimizer {plan.settings.optimizer} must be a pcode.Algorithm.")
    return algorithm
