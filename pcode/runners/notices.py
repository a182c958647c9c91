"""What users should hear of a run that they may not expect."""

from pcode.build.assemble import Run
from pcode.build.timeline import counts_epochs
from pcode.errors import log
from pcode.registry import is_built_in

_STEPS = ("lr", "consensus_stepsize", "gamma", "theta", "eta", "omega")


def before_training(run: Run) -> None:
    plan, quality = run.plan, run.network.quality
    if plan.topology.n == 1 and "graph_topology" in plan.given and "n_nodes" not in plan.given:
        log.warning("This run has a single node, so it sends nothing. Set --n_nodes.")
    is_default = "consensus_stepsize" in plan.used - plan.given and is_built_in(plan.form)
    if is_default and plan.topology.n > 1 and quality is not None and 0 < quality < 0.3:
        log.warning(
            "The default --consensus_stepsize %g often diverges under compression this strong (δ = %.2g). Try %.2g.",
            *(plan.settings.consensus_stepsize, quality, 2 * quality),
        )
    if counts_epochs(run.plan.settings):
        _warn_of_epoch_length(run, "The step size schedule")


def after_training(run: Run) -> None:
    settings = run.plan.settings
    if run.outcome == "diverged":
        steps = " or ".join(f"--{name}" for name in _STEPS if name in run.plan.used and getattr(settings, name))
        log.warning("The run diverged at step %d. Its metrics are kept. Try a smaller %s.", run.step, steps or "step")
    if settings.comm_op and "comm_op" in run.plan.used and not run.network.has_compressed and not settings.evaluate:
        log.warning("--comm_op had no effect: the optimizer compressed nothing.")
    losses = {row.get("mean_train_loss") for row in run.rows}
    if len(run.rows) > 1 and len(losses) == 1 and losses != {None} and settings.lr:
        log.warning("No node has moved. An algorithm's step must change x in place, as x -= ... or x.copy_(...) do.")
    if run.progress.counts_epochs and not counts_epochs(settings):
        _warn_of_epoch_length(run, f"A schedule of {settings.optimizer}")


def of_costly_scoring(run: Run) -> bool:
    """After an evaluation: whether it warned. Early, so that a long run can be started again at little loss."""
    scoring = run.scoring_time * (len(run.rows) - 1) / len(run.rows)  # the one at step 0 follows no steps
    if is_costly := scoring > max(2.0, run.wall_time / 3):
        log.warning(
            "Scoring takes %.0f%% of this run. To cut it: %s, --eval_grad False or --eval_worst False.",
            100 * scoring / (scoring + run.wall_time),
            "--eval_subset 1000" if run.plan.settings.scoring == "quick" else "--scoring quick, --eval_subset 2000",
        )
    return is_costly


def of_no_steps_left(run: Run, has_met_target: bool) -> None:
    settings = run.plan.settings
    length = "num_epochs" if settings.stop_criteria == "epoch" else "num_iterations"
    name = "target_value" if has_met_target else length if run.step >= run.timeline.steps else "max_bits"
    log.warning("No step is left: the run has reached its --%s %g.", name, getattr(settings, name))


def _warn_of_epoch_length(run: Run, subject: str) -> None:
    settings = run.plan.settings
    if settings.stop_criteria == "iteration" and not settings.steps_per_epoch and not settings.eval_freq:
        log.warning(
            "%s counts epochs, and here an epoch is one evaluation interval (%d steps), so --eval_n_points changes "
            "the result. --steps_per_epoch fixes the length.",
            *(subject, run.timeline.steps_per_epoch),
        )
