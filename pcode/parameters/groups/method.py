from typing import Annotated, Literal

from pydantic import Field

from pcode.parameters.declare import (
    BelowOne,
    Count,
    Fraction,
    Group,
    Natural,
    NonNegative,
    Numbers,
    Positive,
    Text,
    flag,
    part_flag,
)


class OptimizerFlags(Group):
    """Optimizer"""

    optimizer: Text = flag("sgd", "The algorithm (see `pcode list`).")
    local_optimizer: Text = part_flag("sgd", "What turns a gradient into a direction: sgd, adam, adamw, adagrad, muon.")
    momentum_factor: NonNegative = part_flag(0.9, "Heavy-ball momentum μ. The papers' plain forms need 0.")
    use_nesterov: bool = part_flag(False, "Nesterov's form of momentum.")
    adam_beta_1: BelowOne = part_flag(0.9, "Adam: decay of the first moment.")
    adam_beta_2: BelowOne = part_flag(0.999, "Adam: decay of the second moment.")
    adam_eps: Positive = part_flag(1e-8, "Adam: added to the denominator.")
    local_step: Count = part_flag(1, "Communicate on every H-th iteration only. Compare --local_steps.")
    turn_on_local_step_from: Natural = part_flag(0, "Communicate on every iteration before this epoch.")
    consensus_stepsize: NonNegative = part_flag(0.9, "Consensus step size γ. Strong compression needs far less.")
    gamma_decay: Positive | None = part_flag(None, "Divides --consensus_stepsize at each of --lr_change_epochs.")
    node_fraction: Fraction = part_flag(1.0, "Probability that a node sends; at 0 they take turns.")
    c_init: NonNegative = part_flag(2.0, "sparq_sgd: a node sends if ‖x − x̂‖² > c·lr². The first c.")
    c_incre: NonNegative = part_flag(1.0, "sparq_sgd: added to c every 10 epochs.")
    gossip_rounds: Count | None = part_flag(
        None, "detag, mudag, prox_dasa: rounds of gossip to an update. Unset: from the spectral gap; 1 in prox_dasa."
    )
    gossip_eta: NonNegative | None = part_flag(
        None, "detag, mudag: weight of the acceleration. Unset: from the spectral gap."
    )
    oracle_budget: Count | None = part_flag(None, "detag: divides each gradient. Unset: --gossip_rounds.")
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


class RivalFlags(Group):
    """Optimizer: flags of single methods"""

    dual_lr: NonNegative = part_flag(0.01, "lead, cedas: the dual step size γ.")
    momentum_beta: Fraction | None = part_flag(
        None, "gt_hsgd, docom_v, motef: weight of the fresh gradient. fspda_storm: replaces --storm_momentum."
    )
    dual_momentum_beta: Fraction | None = part_flag(None, "fspda_storm: replaces --storm_dual_momentum.")
    beta_change_epochs: Numbers | None = part_flag(None, "Epochs at which --momentum_beta is divided.")
    beta_decay: Positive = part_flag(10.0, "The divisor of --momentum_beta.")
    initial_batch_num: Count | None = part_flag(None, "Batches in the first gradient estimate; at most one pass.")
    storm_momentum: Fraction = part_flag(0.01, "fspda_storm: weight of the fresh primal term.")
    storm_dual_momentum: Fraction = part_flag(0.01, "fspda_storm: weight of the fresh dual term.")
    adam_primal_beta1: BelowOne = part_flag(0.9, "fspda_adam: decay of the primal first moment.")
    adam_primal_beta2: BelowOne = part_flag(0.999, "fspda_adam: decay of the primal second moment.")
    adam_dual_beta1: BelowOne = part_flag(0.9, "fspda_adam: decay of the dual first moment.")
    adam_dual_beta2: BelowOne = part_flag(0.999, "fspda_adam: decay of the dual second moment.")
    random_lap: bool = part_flag(True, "ticopd on random links: sum over the active links only.")
    use_compressor_buffer: bool = part_flag(False, "ticopd on random links: send on all links.")
    shared_mask: bool = part_flag(False, "ticopd with --one_edge: both ends keep the same entries.")
    SVRG: bool = part_flag(False, "di_cs: variance reduction with tracking, instead of a decaying learning rate.")
    outer_loop_T: Count = part_flag(100, "di_cs, gt_svrg: iterations between snapshots.")
    B_connected: Count = part_flag(10, "di_cs, di_cs_gt: iterations in a window.")
    tau: NonNegative = part_flag(0.0, "dimix: offset of the iteration count.")
    nu: NonNegative = part_flag(0.0, "dimix: power by which the learning rate decays.")
    mu: NonNegative = part_flag(0.0, "dimix: power by which the mixing step size decays.")
    zeta: Positive = part_flag(1.0, "def_atc: the share of a message absorbed.")
    gossip_prob: Annotated[Fraction, Field(gt=0)] = part_flag(1.0, "prox_skip, decen_scaffnew: chance of mixing.")
    local_steps: Count = part_flag(1, "Gradient steps to a round, as in led and diloco. Gossip takes --local_step.")
    eta_s: NonNegative = part_flag(1.0, "k_gt: multiplies a round's update.")
    outer_lr: NonNegative = part_flag(0.7, "diloco: the outer learning rate.")
    outer_momentum: BelowOne = part_flag(0.9, "diloco: the outer Nesterov momentum.")
    local_adam_memory_treatment: Literal["average", "reset"] | None = part_flag(
        None, "adam: what happens to the moments when nodes communicate. Unset: they stay."
    )
    majority_vote: bool = part_flag(False, "sign_sgd: step along the sign of the mean.")
    mask_momentum: bool = part_flag(False, "dgc: zero the momentum of the entries just sent.")
    compress_warmup_values: Numbers = part_flag(
        (0.75, 0.9375, 0.984375, 0.996, 0.999), "dgc: ratios used in turn, up to --compress_ratio."
    )
    compress_warmup_epochs: Natural = part_flag(0, "dgc: epochs of that warm-up.")
    side_length: Positive | None = part_flag(None, "swarm_sgd: spacing of the lattice code. Unset: no compression.")
