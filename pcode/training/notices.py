"""Warnings about what users may not expect of a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pcode.errors import log
from pcode.problems.oracle import accountant_of
from pcode.registry import is_built_in
from pcode.training.auto import auto_values
from pcode.training.block import Run

RAW = 30  # a size of features that a usual learning rate does not suit
FAR_ABOVE = 1.5  # times the starting loss
_STEPS = ("consensus_stepsize", "gamma", "theta", "eta", "omega", "dual_lr", "alpha", "zeta")


def before_training(run: Run) -> None:
    plan = run.plan
    run.block.advise(run)
    if worked_out := plan.settings.plain(plan.auto):
        log.info("Worked out: %s.", " ".join(f"--{name} {value}" for name, value in worked_out.items()))
    if plan.has_churn and plan.settings.buffers == "local" and run.engine.batch_norm_buffers:
        log.warning(
            "A node that returns keeps its old batch-norm statistics, which lowers the scores for some steps. "
            "Leave out --buffers local."
        )


def warn_of_another_device(before: Mapping[str, Any], device: Mapping[str, Any]) -> None:
    """Warn if the device has changed. `before` is the record of the run that this one goes on from."""
    if (name := (before.get("device") or device)["name"]) != device["name"]:
        log.warning("The run moves from %s to %s, so its last bits will differ.", name, device["name"])


def after_training(run: Run) -> None:
    settings = run.plan.settings
    if run.outcome == "diverged":
        log.warning("The run diverged at step %d. Its metrics are kept. %s", run.step, _likely_cause(run))
    elif growth := _growth_of_loss(run):
        is_silent = run.plan.topology.n > 1 and run.rows[-1].get("bits_transmitted") == 0
        cause = "The nodes sent nothing, so each fits only its own data." if is_silent else _likely_cause(run)
        score = run.problem_class.falling[0].replace("grad_", "gradient ")
        log.warning("The run ends far above its starting %s: %.4g against %.4g. %s", score, *growth, cause)
    if run.network.churn and run.spent_budget() == "availability":
        log.warning("The run ends at step %d of %d, since no node is online again.", run.step, run.timeline.steps)
    if (accountant := accountant_of(run.oracle)) and accountant.is_exhausted:
        log.warning("The budget for ε ran out within step %d, so that step's later gradients were 0.", run.step)
    if settings.comm_op and "comm_op" in run.plan.used and not run.network.has_compressed and not settings.evaluate:
        log.warning("--comm_op had no effect: the optimizer compressed nothing.")
    losses = {row.get("mean_train_loss") for row in run.rows}
    if len(run.rows) > 1 and len(losses) == 1 and losses != {None} and settings.lr:
        own = "An algorithm's step must change x in place, as x -= ... or x.copy_(...) do."
        log.warning("No node has moved. %s", "The run may be too short." if is_built_in(run.plan.form) else own)


def warn_of_costly_scoring(run: Run) -> bool:
    """Warn early if scoring is slow, so that a long run can start again at little loss. Return whether it did."""
    scoring = run.scoring_time * (len(run.rows) - 1) / len(run.rows)  # the one at step 0 follows no steps
    if is_costly := scoring > max(2.0, run.wall_time / 3):
        settings = run.plan.settings
        remedies = {
            "--scoring quick": settings.scoring != "quick" and not settings.eval_subset,
            f"--eval_subset {1000 if settings.scoring == 'quick' else 2000}": not settings.eval_subset,
            "--eval_grad False": settings.eval_grad,
            "--eval_worst False": settings.eval_worst,
        }
        left = ", ".join(remedy for remedy, is_open in remedies.items() if is_open) or "fewer --eval_n_points"
        log.warning("Scoring takes %.0f%% of this run. To cut it: %s.", 100 * scoring / (scoring + run.wall_time), left)
    return is_costly


def warn_of_no_steps_left(run: Run, flag: str) -> None:
    if flag == "availability":
        log.warning("No step is left: after %g simulated seconds, no node is online again.", run.simulated_time)
    else:
        log.warning("No step is left: the run has reached its --%s %g.", flag, getattr(run.plan.settings, flag))


def _growth_of_loss(run: Run) -> tuple[float, float] | None:
    """Return the last and the first loss if it has grown that much, for the nodes' own models if those are scored."""
    loss, objective = run.problem_class.falling
    for prefix in ("mean_train_", "train_"):
        rows = [(row[prefix + loss], row[prefix + objective]) for row in run.rows if prefix + loss in row]
        # With unequal shards, the loss over all samples may rise while the objective falls.
        if rows and rows[-1][0] - rows[0][0] > (FAR_ABOVE - 1) * abs(rows[0][0]) > 0 and rows[-1][1] > rows[0][1]:
            return rows[-1][0], rows[0][0]
    return None


def _likely_cause(run: Run) -> str:
    """Blame the step size that lies farthest above its `auto`, or else the compressor or the learning rate."""
    plan, settings = run.plan, run.plan.settings
    if settings.byzantine_ids and settings.aggregator == "mean":
        return f"The likely cause is --attack {settings.attack}, against which --aggregator mean is no defence."
    if "standardize" in plan.used and not settings.standardize and (largest := _largest_feature(run)) > RAW:
        return f"The likely cause is that the features are as large as {largest:g}. Try --standardize True."
    safe = auto_values(plan, run.rates.peak, run.network.quality)
    excess = {name: getattr(settings, name) / safe[name] for name in _STEPS if safe.get(name)}
    if excess and excess[name := max(excess, key=excess.__getitem__)] > 2:
        value = getattr(settings, name)
        return f"The likely cause is --{name} {value:g}, where auto is {safe[name]:.3g}. Lower it, or else --lr."
    others = "".join(f" or --{name}" for name in _STEPS if name in plan.used and getattr(settings, name))
    has_momentum = "momentum_factor" in plan.used and settings.momentum_factor
    momentum = f" with --momentum_factor {settings.momentum_factor:g}" if has_momentum else ""
    others += " or --dp_noise_multiplier" if settings.dp_clip and settings.dp_noise_multiplier else ""
    milder = ", or a milder compressor" if run.network.quality != 1 and not excess else ""
    return f"The likely cause is --lr {settings.lr:g}{momentum}. Try a smaller --lr{others}{milder}."


def _largest_feature(run: Run) -> float:
    train = run.engine.problem.train
    inputs = train.take(np.unique(np.linspace(0, len(train) - 1, 200, dtype=int)))[0]
    return float(inputs.to_dense().abs().max()) if torch.is_tensor(inputs) and inputs.is_floating_point() else 0.0
