"""What the built-in methods refuse, and what they tell users whose settings will not do what they hope."""

import math

from pcode.errors import log, require
from pcode.network import Network
from pcode.optim.all_reduce.dgc import Dgc
from pcode.optim.base import Algorithm, Method
from pcode.optim.corrected.lead import Lead
from pcode.optim.gossip.def_atc import DefAtc
from pcode.optim.gossip.dimix import Dimix
from pcode.optim.gossip.swarm import Swarm
from pcode.optim.primal_dual.cp_sgd import CpSgd
from pcode.optim.primal_dual.fspda import Fspda
from pcode.optim.primal_dual.fspda_adam import FspdaAdam
from pcode.optim.primal_dual.fspda_storm import FspdaStorm
from pcode.optim.primal_dual.fsppd_ef import FsppdEf
from pcode.optim.primal_dual.ticopd import Ticopd
from pcode.optim.primal_dual.ticopd_links import TicopdOnLinks
from pcode.optim.settings import RandomLinks, groups_of
from pcode.optim.tracking.detag import Detag, residual
from pcode.optim.tracking.di_cs import DiCs
from pcode.optim.tracking.di_cs_svrg import DiCsSvrg
from pcode.optim.tracking.docom import Docom
from pcode.optim.tracking.gt import MaskedTracking
from pcode.optim.tracking.gt_hsgd import GtHsgd
from pcode.optim.tracking.motef import Motef
from pcode.optim.tracking.surplus import SurplusAveraging
from pcode.topology.base import Topology


def require_sound(method: Method, topology: Topology, has_momentum: bool) -> None:
    """Of a method that has its settings and no state. `has_momentum` tells whether its direction is SGD's."""
    match method:
        case CpSgd(alpha=alpha):
            require(alpha <= 1, f"cp_sgd needs --alpha in (0, 1], not {alpha}.")
        case Lead(alpha=alpha):
            require(
                alpha <= 1, f"--alpha is the share of a message that the public copy absorbs: at most 1, not {alpha}."
            )
        case FsppdEf(omega=omega):
            require(omega <= 1, f"fsppd_ef needs --omega in [0, 1], not {omega}.")
        case Ticopd(beta=beta):
            require(0 < beta <= 1, f"ticopd needs --beta in (0, 1], not {beta}.")
            require(not topology.changes, "On links that change or fail, ticopd needs --edge_fraction, such as 1.")
        case TicopdOnLinks(shared_mask=True):
            require(method.links.one_edge, "--shared_mask needs --one_edge True.")
        case Docom(hybrid=hybrid) | GtHsgd(hybrid=hybrid):
            _require_estimate(hybrid.momentum_beta, hybrid.initial_batch_num)
        case Motef():
            _require_estimate(method.beta, method.initial_batch_num)
        case Dgc():
            require(all(0 <= r < 1 for r in method.warmup_ratios), "--compress_warmup_values must each be in [0, 1).")
            require(has_momentum or not method.mask_momentum, "--mask_momentum needs --local_optimizer sgd.")
        case Swarm(modulus=modulus) if method.spacing:
            require(
                modulus.bit_count() == 1 and 2 <= modulus <= 2**32,
                "swarm_sgd needs a modulus that is a power of 2, from 2 to 2^32: "
                "--quantize_level 256, or --quantize_bits 8, sends 8 bits an entry.",
            )


def advise(algorithm: Algorithm, network: Network, lr: float) -> None:
    """Once it has started."""
    _of_steps(algorithm, network)
    if network.n > 1:
        _of_coupling(algorithm, network, lr)
    _of_compression(algorithm, network)


def _of_steps(algorithm: Algorithm, network: Network) -> None:
    match algorithm:
        case Dimix():
            _warn_if_zero(algorithm.alpha, "alpha", "no gradient step is taken", 0.2)
            _warn_if_zero(algorithm.beta, "beta", "the nodes stand still", 1)
            log.info("dimix steps by --alpha and --beta. Of --lr, only the shape of its schedule has any effect.")
        case DiCs(alpha=alpha) | DiCsSvrg(alpha=alpha):
            _warn_if_zero(alpha, "alpha", "no gradient step is taken", 0.5 if isinstance(algorithm, DiCs) else 0.02)
            log.info("di_cs steps by --alpha. Neither --lr nor its schedule has any effect.")
        case Fspda(gamma=gamma):
            log.info("fspda pulls neighbours together by γ/2 = %g.", gamma / 2)
        case Detag(gossip_eta=float(eta)) if (norm := residual(network.topology, algorithm.rounds, eta)) >= 1:
            log.warning(
                "With --gossip_eta %g, ‖AG(I) − J‖ is %.3g: gossip drives the nodes apart. Lower it.", eta, norm
            )


def _of_coupling(algorithm: Algorithm, network: Network, lr: float) -> None:
    uncoupled = "nothing pulls the nodes together"
    match algorithm:
        case CpSgd(gamma=gamma, alpha=alpha) if lr and not (gamma and (alpha or network.quality == 1)):
            pull, delta = _cautious_pull(network, lr)
            log.warning(
                "cp_sgd stalls while --gamma or --alpha is 0. A cautious start: --gamma %.3g --omega %.3g --alpha 0.5",
                *(pull, math.sqrt(delta * pull / (4 * lr))),
            )
        case Ticopd() | TicopdOnLinks() if lr and not (algorithm.theta and algorithm.eta):
            pull, delta = _cautious_pull(network, lr)
            log.warning(
                "ticopd needs --theta and --eta above 0 to couple the nodes. A cautious start: --theta %.3g --eta %.3g",
                *(pull, pull * delta / 10),
            )
        case Fspda() | FspdaAdam() | FspdaStorm() | FsppdEf():
            _warn_if_zero(algorithm.gamma, "gamma", uncoupled, 0.5 if isinstance(algorithm, Fspda) else 0.25)
            _warn_if_zero(algorithm.eta, "eta", "the dual variable does not act", 0.01)
            _warn_if_zero(algorithm.beta, "beta", "the dual variable stays 0", 0.5)
        case Lead(gamma=gamma):
            _warn_if_zero(gamma, "dual_lr", uncoupled, 0.5)
        case DefAtc(gamma=gamma):
            _warn_if_zero(gamma, "gamma", uncoupled, 0.4)
        case MaskedTracking(gamma=gamma):
            _warn_if_zero(gamma, "gamma", uncoupled, 0.3)
        case SurplusAveraging(gamma=gamma):
            _warn_if_zero(gamma, "gamma", "the surplus is never paid back", 0.1)
    for links in groups_of(algorithm):
        if isinstance(links, RandomLinks) and not (links.edge_fraction or links.one_edge):
            log.warning("--edge_fraction is 0, so no link is ever active. Try --edge_fraction 0.5, or --one_edge True.")


def _of_compression(algorithm: Algorithm, network: Network) -> None:
    match algorithm:
        case Lead(alpha=alpha) if network.quality != 1:
            _warn_if_zero(alpha, "alpha", "the public copy never moves and the compression error stays", 0.5)
        case FsppdEf(code=code) if caution := code.compressors[0].caution(code.layout.sizes):
            log.warning("%s", caution)
        case TicopdOnLinks(shared_mask=True) if not network.sparsifies:
            log.warning("--shared_mask acts only with a sparsifier, such as --comm_op compress_top_k.")
        case Dgc() if not network.sparsifies and (algorithm.mask_momentum or algorithm.warmup_epochs):
            log.warning("--mask_momentum and the warm-up act only with a sparsifier, such as --comm_op compress_top_k.")
        case Dgc() if algorithm.warmup_epochs and not algorithm.warmup:
            log.warning(
                "There is no warm-up: it needs a --compress_ratio that reaches one of --compress_warmup_values."
            )
        case Swarm(spacing=None) if algorithm.quantize_level or algorithm.quantize_bits:
            log.warning("swarm_sgd sends whole values unless --side_length gives the spacing of its lattice.")


def _require_estimate(momentum_beta: float | None, initial_batch_num: int | None) -> None:
    require(
        momentum_beta is not None and initial_batch_num is not None,
        "This optimizer needs --momentum_beta, the weight of a fresh gradient (such as 0.1), "
        "and --initial_batch_num, the batches in its first estimate (such as 10).",
    )


def _cautious_pull(network: Network, lr: float) -> tuple[float, float]:
    """δ/(2a·λmax(L)), and δ. Our own rule: stable, but slow under strong compression."""
    delta = max(network.quality or 0.1, 1e-3)
    return delta / (2 * lr * network.topology.laplacian_norm), delta


def _warn_if_zero(value: float, flag: str, effect: str, suggestion: float) -> None:
    if not value:
        log.warning("--%s is 0, so %s. Try --%s %g.", flag, effect, flag, suggestion)
