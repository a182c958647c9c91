from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from pcode.parameters.declare import (
    Count,
    Group,
    Integer,
    Natural,
    Naturals,
    NonNegative,
    Numbers,
    Positive,
    Real,
    Text,
    flag,
    part_flag,
)

_MULTISTEP = {"lr_schedule_scheme": "custom_multistep"}
_INVERSE_POWER = {"lr_schedule_scheme": "inverse_power"}


def _by_epochs(settings: "TrainingFlags") -> bool:
    return settings.stop_criteria == "epoch"


def _by_iterations(settings: "TrainingFlags") -> bool:
    return settings.stop_criteria == "iteration"


def _has_milestones(settings: Any) -> bool:
    """Tell whether --lr_change_epochs acts. An algorithm may take the milestones too, for its --gamma_decay."""
    if getattr(settings, "gamma_decay", None):
        return True
    return not settings.const_lr and settings.lr_schedule_scheme in ("custom_multistep", "strict")


def _scores(settings: "EvaluationFlags") -> bool:
    return not (settings.skip_eval or settings.train_fast)


class TrainingFlags(Group):
    """Training"""

    stop_criteria: Literal["epoch", "iteration"] = flag("epoch", "What the length of the run is counted in.")
    num_epochs: Count = flag(90, "The length in epochs.", when=_by_epochs)
    num_iterations: Count = flag(
        9800, "The length in iterations.", when=_by_iterations, sets={"stop_criteria": "iteration"}
    )
    steps_per_epoch: Count | None = flag(None, "Iterations in an epoch. Unset: a pass over a shard.")
    max_bits: Positive | None = flag(None, "Stop early once this many bits have been sent, over all nodes.")
    max_simulated_time: Positive | None = flag(None, "Stop early once the network clock shows this many seconds.")
    target_value: Real | None = flag(None, "Stop early at the first evaluation where --target_metric reaches this.")
    target_metric: Text = flag(
        "train_loss", "The column that --target_value applies to.", when=lambda s: s.target_value is not None
    )
    batch_size: Count = flag(256, "Batch size on each node.", when=lambda s: not s.true_gradient, aliases=("-b",))
    true_gradient: bool = flag(False, "Use a node's whole shard as its batch.")
    sampling: Literal["reshuffle", "iid"] = flag(
        "reshuffle",
        "Passes over a shard in random order, or independent draws with replacement.",
        when=lambda s: not s.true_gradient and s.dp_clip is None,
    )
    n_sub_process: Count = flag(1, "GPUs of each node. It multiplies the batch size, on a CPU too.")
    micro_batch_size: Count | None = flag(None, "Take a batch's gradient in pieces of this size, to save memory.")
    autocast: bool = flag(False, "Forward passes in bfloat16.")
    weight_decay: NonNegative = flag(5e-4, "w: adds w·x to the gradient, batch-norm tensors aside.")
    nonconvex_penalty: NonNegative = flag(0.0, "α: adds α·Σ x²/(1 + x²) to the objective.")
    gradient_noise: NonNegative = flag(0.0, "Standard deviation of normal noise on each entry of each gradient.")
    gradient_noise_df: Positive | None = flag(
        None, "ν: that noise is --gradient_noise times Student's t instead.", when=lambda s: s.gradient_noise
    )
    sam: bool = flag(False, "Sharpness-aware gradients, at radius 0.05.")
    clip_grad: bool = flag(
        False,
        "Clip each tensor of the gradient, as --clip_grad_val says.",
        when=lambda s: s.clip_grad_val or not s.clip_grad,
    )
    clip_grad_val: Positive | None = flag(
        None,
        "c: caps each tensor's norm, decay included, at c/√n.",
        when=lambda s: s.clip_grad,
        sets={"clip_grad": True},
    )
    clip_grad_norm: Positive | None = flag(None, "Caps the norm of a node's whole gradient, before the decay.")
    manual_seed: Annotated[Integer, Field(gt=-(2**63), lt=2**63)] = flag(6, "Seeds all randomness but the graph's.")


class RateFlags(Group):
    """Learning rate"""

    switches: ClassVar[tuple[str, ...]] = ("lr_schedule_scheme", "const_lr")

    lr: NonNegative = part_flag(0.01, "The learning rate a, and the base of its schedules.")
    lr_schedule_scheme: Text | None = flag(
        None, "The schedule (see `pcode list`). Unset: constant.", when=lambda s: not s.const_lr
    )
    const_lr: bool = flag(False, "Keep the learning rate at --lr, whatever the schedule and scaling.")
    lr_warmup_steps: Natural = flag(
        0, "Steps over which the rate rises linearly from 0, on top of any schedule.", when=lambda s: not s.const_lr
    )
    base_batch_size: Count | None = part_flag(None, "The batch size at which --lr is quoted; it scales the peak.")
    lr_scaleup: bool = part_flag(False, "Scale the peak with the number of nodes.")
    lr_scaleup_type: Literal["linear", "sqrt"] = part_flag(
        "linear", "By --lr_scaleup_factor, or by the root of n.", when=lambda s: s.lr_scaleup, sets={"lr_scaleup": True}
    )
    lr_scaleup_factor: Literal["graph", "world"] | Positive = part_flag(
        "graph",
        "graph (a node's neighbours + 1), world (n) or a number.",
        when=lambda s: s.lr_scaleup and s.lr_scaleup_type == "linear",
        sets={"lr_scaleup": True},
    )
    lr_warmup: bool = part_flag(
        False,
        "custom_multistep: rise from --lr to the peak.",
        when=lambda s: s.lr_scaleup or s.base_batch_size,
        sets=_MULTISTEP,
    )
    lr_warmup_epochs: Natural = part_flag(
        5, "The length of --lr_warmup in epochs.", when=lambda s: s.lr_warmup, sets=_MULTISTEP | {"lr_warmup": True}
    )
    lr_change_epochs: Numbers | None = part_flag(
        None, "Epochs at which the learning rate changes, such as 150,225.", when=_has_milestones, sets=_MULTISTEP
    )
    lr_decay: Positive = part_flag(
        10.0,
        "custom_multistep: DIVIDES the learning rate at each of --lr_change_epochs.",
        when=lambda s: s.lr_change_epochs,
    )
    lr_fields: Text | None = part_flag(None, "strict: each segment's first and last rate, such as 0.1,0.5/0.5,0.")
    lr_scale_indicators: Naturals | None = part_flag(None, "strict: 0 linear, 1 quadratic or 2 hyperbolic, each.")
    lr_gamma: Positive | None = part_flag(None, "The hyperbolic rate is lr_gamma / (lr_mu·(lr_alpha + epoch)).")
    lr_mu: Positive | None = part_flag(None, "See --lr_gamma.")
    lr_alpha: NonNegative | None = part_flag(None, "See --lr_gamma.")
    lr_offset: NonNegative = part_flag(
        0.0, "inverse_power: the learning rate is lr / (t + lr_offset)^lr_power.", sets=_INVERSE_POWER
    )
    lr_power: Annotated[NonNegative, Field(le=10)] = part_flag(1.0, "See --lr_offset.", sets=_INVERSE_POWER)
    lr_onecycle_low: NonNegative = part_flag(0.15, "custom_one_cycle: the learning rate at the cycle's ends.")
    lr_onecycle_high: NonNegative = part_flag(3.0, "custom_one_cycle: the learning rate at the cycle's top.")
    lr_onecycle_extra_low: NonNegative = part_flag(0.0015, "custom_one_cycle: the final learning rate.")
    lr_onecycle_num_epoch: Count = part_flag(46, "custom_one_cycle: epochs in the cycle.")
    cosine_warmup_epoch: Natural = part_flag(0, "cosine, cosine_constant: epochs of rise from 0.")
    min_lambda: NonNegative = part_flag(0.0, "cosine_constant: the floor, as a share of --lr.")
    ramp_up_epoch: Natural = part_flag(0, "ramp: epochs of rise from 0.")
    ramp_down_epoch: Natural = part_flag(0, "ramp: closing epochs of fall to 0.")


class EvaluationFlags(Group):
    """Evaluation"""

    eval_n_points: Count = flag(
        50, "Evaluations, besides that at step 0.", when=lambda s: not (_by_iterations(s) and s.eval_freq)
    )
    eval_freq: Count | None = flag(
        None, "Under an iteration budget: steps between evaluations, in place of --eval_n_points.", when=_by_iterations
    )
    log_eval: bool = flag(False, "Space the evaluations geometrically.", "report")
    scoring: Literal["auto", "full", "quick"] = flag(
        "auto",
        "quick scores 4,096 fixed samples of each set, and no node's gradient, until a full last evaluation. "
        "auto is quick where full scoring would cost more than training.",
        "report",
        _scores,
    )
    buffers: Literal["fresh", "local"] = flag(
        "fresh",
        "Batch-norm statistics of the models that are scored and handed over: estimated afresh on a fixed sample of "
        "all training data, or each node's own.",
        "report",
    )
    eval_avg: bool = flag(True, "Score the average model: the bare columns.", "report", _scores)
    evaluate_consensus: bool = flag(False, "Score the average model even if --eval_avg is false.", "report", _scores)
    eval_worst: bool = flag(True, "Score every node's model: the worst_ and mean_ columns.", "report", _scores)
    eval_grad: bool = flag(True, "Also the norm of the full gradient, which triples the cost.", "report", _scores)
    eval_squares: bool = flag(
        False, "Also the mean over nodes of each norm and distance squared: mean_squared_NAME.", "report", _scores
    )
    eval_subset: Count | None = flag(
        None,
        "Score on this many fixed samples of each set; with --scoring quick, only before the last evaluation.",
        "report",
        _scores,
    )
    eval_consensus_only: bool = flag(False, "Only the consensus error, until the last evaluation.", "report", _scores)
    compute_optimum: bool | None = flag(
        None, "Solve a convex problem, for suboptimality. Unset: if that is quick.", "report", _scores
    )
    skip_eval: bool = flag(False, "Score nothing; the axes are still logged.", "report")
    train_fast: bool = flag(False, "Neither score nor time anything.", "report")
    evaluate: bool = flag(False, "Do not train: score the models in --model_dir or --resume.", aliases=("-e",))
