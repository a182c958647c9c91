"""The checks that every algorithm must pass, ours and users' alike."""

import logging
import tempfile
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcode.errors import InputError, console
from pcode.optim.base import Algorithm, algorithms, steps_in_lockstep, trait
from pcode.optim.capabilities import declared_by
from pcode.optim.search import BILEVEL
from pcode.parameters import FLAGS
from pcode.parameters.reading import as_list
from pcode.per_run import Split
from pcode.rows import Rows, even_ranges
from pcode.runs.provenance.reads import PACKAGE, is_library
from pcode.training.api import run
from pcode.training.assemble import assemble
from pcode.training.auto import for_checks
from pcode.training.block import Block
from pcode.training.devices import hardware_for
from pcode.training.grouping import block_key, varying_flags
from pcode.training.plan import Plan, make_plan, objects_among
from pcode.training.plugins import load_plugins
from pcode.transport.base import Transport
from pcode.transport.threads import ThreadTransport, on_threads
from pcode.workers import Workers

# Odd sizes, and shards of two lengths, show up arithmetic that depends on the size of a block.
SETTING = {
    "data": "digits",
    "arch": "logistic_regression",
    "n_nodes": 7,
    "graph_topology": "ring",
    "partition_data": "random",
    "batch_size": 33,
    "lr": 0.05,
    "momentum_factor": 0.5,
    "stop_criteria": "iteration",
    "num_iterations": 24,
    "steps_per_epoch": 6,
    "eval_n_points": 1,
    "eval_grad": False,
    "eval_worst": False,
    "compute_optimum": False,
    "on_cuda": False,
}
# A method is checked on one of these too if it supports manifolds, and only on one if it requires that class.
PROBLEMS = {
    "min_max": {"arch": "auc", "y_lr_ratio": 2.0, "lr": 0.02, "eval_hyper": False},
    "bilevel": BILEVEL,
    "stiefel": {"arch": "pca", "n_components": 2},
}
STEPS_ON_RANKS = 12
SIBLINGS = ((1.0, 1), (0.9, 1), (0.8, 2))  # For each run of a block, a factor for the real settings, and a seed.


def check_algorithm(name: str, **flags: Any) -> str:
    """Raise AssertionError unless the algorithm, on a small classifier with mini-batches,

    - lowers the loss, or U's norm in a min-max or bilevel problem, and ends alike however often it is evaluated;
    - ends bit for bit where an unbroken run does, after a checkpoint;
    - gives the same bits, and the same values of `measured`, with its nodes divided among 3 or 7 ranks, so that no node
      reads another's row;
    - is charged exactly the bytes that pass between those ranks.

    `flags` are those it needs to work; without any, its `examples` are checked. Threads stand in for the ranks.

    It prints and returns a sentence on whether the algorithm runs in blocks, and if it does not, on the line that
    keeps it from that. Such an algorithm gives the same results, but is slower to sweep and tune.

    >>> _ = check_algorithm("parallel_choco_v", comm_op="sign", consensus_stepsize=0.3)
    parallel_choco_v passes the checks, and runs in blocks.
    """
    plugin = flags.pop("plugin", [])
    load_plugins(as_list(plugin))
    level, obstacle = console.level, None
    console.setLevel(logging.ERROR)
    try:
        for example in _cases(name, flags):
            values = {**SETTING, **example, "optimizer": name, "plugin": plugin}
            values = {"dp_seed": 0} | values if values.get("dp_clip") else values  # the checks compare repeated runs
            plan = make_plan(values)
            _check_in_one_process(values, plan.problem_class.falling[0])
            if steps_in_lockstep(name):
                _check_on_ranks(plan)
                _check_measured(plan)
            obstacle = obstacle or _obstacle_to_blocks(values)
    finally:
        console.setLevel(level)
    print(verdict := f"{name} passes the checks, " + (f"but {obstacle}" if obstacle else "and runs in blocks."))
    return verdict


def _cases(name: str, flags: dict[str, Any]) -> list[dict[str, Any]]:
    problems = [PROBLEMS[each] for each in trait(name, "requires") if each in PROBLEMS]
    problems = problems or [{}, *[PROBLEMS["stiefel"]] * ("stiefel" in declared_by(algorithms[name]))]
    return [
        problem | example
        for example in ([flags] if flags else trait(name, "examples"))
        for problem in ([{}] if example.keys() & {"arch", "problem"} else problems)
    ]


def take_steps(plan: Plan, transport: Transport, steps: int = STEPS_ON_RANKS) -> tuple[Rows, int]:
    """Return this rank's rows and bits after some steps, with no message but the algorithm's own."""
    live = _after(steps, plan, transport)
    return live.x, int(live.network.meter.bits.sum())


@torch.no_grad()
def _after(steps: int, plan: Plan, transport: Transport) -> Block:
    hardware = hardware_for(plan.settings, even_ranges(plan.topology.n, transport.size)[transport.rank])
    # Nodes that share a pass would round by how many of them a rank holds.
    live = assemble([plan], transport, replace(hardware, batch_nodes=bool(hardware.batch_nodes)))
    for _ in range(steps):
        live.advance()
    live.network.settle()
    return live


def _check_in_one_process(values: Mapping[str, Any], score: str) -> None:
    name, whole = values["optimizer"], run(**{**values, "eval_grad": values["eval_grad"] or score == "grad_norm"})
    losses = whole.metrics[f"train_{score}"]
    _expect(whole.status == "finished" and losses.iloc[-1] < losses.iloc[0], f"{name} does not lower the {score}.")
    with tempfile.TemporaryDirectory() as folder:
        # An odd step, so that a method with phases stops inside one.
        first = run(**{**values, "num_iterations": 11, "eval_n_points": 3, "out": folder})
        _expect(first.status == "finished", f"{name} diverged.")
        try:
            again = {flag: values[flag] for flag in ("num_iterations", "plugin")} | objects_among(values)
            resumed = run(resume=folder, on_cuda=False, **again)
        except InputError as error:
            raise AssertionError(f"{name} cannot go on from a checkpoint. {error}") from None
    _expect(
        _are_equal(whole.parameters, resumed.parameters),
        f"{name} ends elsewhere after a checkpoint. Keep state in attributes, and take randomness from the network.",
    )
    last = whole.metrics.iloc[-1]
    for axis in ("bits_transmitted", "rounds", "samples", "simulated_time", "epsilon"):
        _expect(last.get(axis) == resumed.metrics.iloc[-1].get(axis), f"{name}: a checkpoint changes {axis}.")


def _check_on_ranks(plan: Plan) -> None:
    def work(transport: ThreadTransport) -> tuple[Rows, int, int]:
        return *take_steps(plan, transport), transport.bytes_sent

    name = plan.settings.optimizer
    with Workers().running():
        x, bits = take_steps(plan, Transport())
        for size in sorted({min(3, plan.topology.n), plan.topology.n}):
            rows, counted, sent = zip(*on_threads(size, work), strict=True)
            _expect(
                _are_equal(torch.cat(rows), x) and sum(counted) == bits,
                f"{name} gives another result on {size} ranks. A node may learn of others only through the network.",
            )
    _expect(list(counted) == [8 * each for each in sent], f"{name} is charged {counted} bits for {sent} bytes.")


def _check_measured(plan: Plan) -> None:
    @torch.no_grad()
    def measure(transport: Transport) -> dict[str, Any]:
        return _after(STEPS_ON_RANKS, plan, transport).columns()

    if plan.form.measured is Algorithm.measured:
        return
    size = min(3, plan.topology.n)
    with Workers().running():
        alone, divided = measure(Transport()), on_threads(size, measure)
    for column, values in alone.items():
        parts = [each[column] for each in divided]
        found = np.concatenate(parts) if np.ndim(values) else parts[0]
        _expect(
            np.allclose(found, values, rtol=1e-5, atol=1e-12, equal_nan=True),
            f"{plan.settings.optimizer} measures another {column} on {size} ranks. A rank holds only its own nodes' "
            "rows, so give a value for each node, and take a mean over the nodes with network.average.",
        )


@torch.no_grad()
def _obstacle_to_blocks(values: Mapping[str, Any]) -> str | None:
    """Train three runs together, with two seeds and unequal settings."""
    first = for_checks(make_plan(values))
    if not block_key(first):
        return "runs alone, as do all runs with churn, privacy, or an attack or aggregator of your own."
    reals = {name: value for name in varying_flags(first) & first.used if type(value := first.asked.get(name)) is float}
    # A common flag that is neither given nor searched, such as --node_fraction, is the same throughout a tuning.
    method = values["optimizer"]
    fixed = FLAGS.keys() - first.given - set(trait(method, "search_space"))
    reals = {name: value for name, value in reals.items() if name in {"lr", *algorithms.settings_of(method)} - fixed}
    changes = [
        {name: value * factor for name, value in reals.items()} | {"manual_seed": seed} for factor, seed in SIBLINGS
    ]
    plans = [replace(first, settings=first.settings.model_copy(update=each)) for each in changes]
    try:
        with Workers().running():
            block = assemble(plans, Transport(), hardware_for(first.settings, range(first.topology.n)))
            for _ in range(block.timeline.steps):
                block.advance()
                block.require_as_alone()
            block.columns()
    except (Split, Exception) as error:
        frames = traceback.extract_tb(error.__traceback__)
        files = {first.form.step.__code__.co_filename}
        frame = next((each for each in reversed(frames) if each.filename in files or _is_users(each.filename)), None)
        place = f" at line {frame.lineno} of {frame.filename}: {frame.line}" if frame else "."
        if not isinstance(error, Split):
            return f"runs alone, since in a block it raises {error!r}{place}"
        return f"{'splits its blocks' if error.keys else 'runs alone'}, since it {error.reason or 'branches'}{place}"
    return None


def _is_users(file: str) -> bool:
    return not (Path(file).is_relative_to(PACKAGE) or is_library(file))


def _are_equal(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    return one is not None and other is not None and torch.equal(one, other)


def _expect(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)
