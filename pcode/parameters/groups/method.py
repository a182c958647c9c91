"""The flags that many methods share. Those of a single method are fields of its class."""

from pcode.parameters.declare import (
    BelowOne,
    Count,
    Fraction,
    Group,
    Natural,
    NonNegative,
    Positive,
    Text,
    flag,
    part_flag,
)


class OptimizerFlags(Group):
    """Optimizer"""

    optimizer: Text = flag("sgd", "The algorithm (see `pcode list`).")
    local_optimizer: Text = part_flag(
        "sgd", "What turns a gradient into a direction: sgd, adam, adamw, adagrad, muon, optimistic."
    )
    momentum_factor: NonNegative = part_flag(0.9, "Heavy-ball momentum μ. The papers' plain forms need 0.")
    use_nesterov: bool = part_flag(False, "Nesterov's form of momentum.")
    adam_beta_1: BelowOne = part_flag(0.9, "Adam: decay of the first moment.")
    adam_beta_2: BelowOne = part_flag(0.999, "Adam: decay of the second moment.")
    adam_eps: Positive = part_flag(1e-8, "Adam: added to the denominator.")
    local_step: Count = part_flag(1, "Communicate on every H-th iteration only. Compare --local_steps.")
    local_steps: Count = part_flag(
        1,
        "Gradient steps to a round, as in led. The DiLoCos default to 24. Gossip takes --local_step.",
    )
    turn_on_local_step_from: Natural = part_flag(0, "Communicate on every iteration before this epoch.")
    consensus_stepsize: NonNegative = part_flag(0.9, "Consensus step size γ. Strong compression needs far less.")
    gamma_decay: Positive | None = part_flag(None, "Divides --consensus_stepsize at each of --lr_change_epochs.")
    node_fraction: Fraction = part_flag(1.0, "Probability that a node sends; at 0 they take turns.")
    gossip_rounds: Count | None = part_flag(
        None,
        "Rounds of gossip to an update. Unset: from the spectral gap if the gossip is accelerated, and otherwise 1.",
    )
    gossip_eta: NonNegative | None = part_flag(
        None, "Accelerated gossip: the weight of the acceleration. Unset: from the spectral gap."
    )
    gamma: NonNegative = part_flag(
        0.0, "γ: the pull between neighbours, in primal-dual and masked methods, and def_atc."
    )
    eta: NonNegative = part_flag(0.0, "η: the dual step size of ticopd; the dual weight of fspda.")
    beta: NonNegative = part_flag(
        1.0, "β: the weight of X against X̂ in ticopd; the dual step size of fspda; mixing in dimix."
    )
    omega: NonNegative = part_flag(1.0, "ω: the dual weight of cp_sgd; the weight of X in fsppd_ef.")
    alpha: NonNegative = part_flag(
        0.0, "α: the share of a message absorbed in cp_sgd and lead; the learning rate of dimix and di_cs."
    )
    theta: NonNegative = part_flag(0.0, "θ: the consensus weight of ticopd.")
