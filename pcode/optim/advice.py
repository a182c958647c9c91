"""What the built-in methods refuse, and what they tell users whose settings will not do what they hope."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from pcode.errors import log, require
from pcode.network import Network
from pcode.optim.all_reduce.dgc import Dgc
from pcode.optim.all_reduce.streaming_diloco import StreamingDiloco
from pcode.optim.asynchronous.ad_psgd import AdPsgd
from pcode.optim.auto import Scales
from pcode.optim.base import Algorithm, Method
from pcode.optim.corrected.d2_w import D2
from pcode.optim.corrected.lead import Lead
from pcode.optim.corrected.led import Led
from pcode.optim.corrected.scaffnew import DecentralizedScaffnew
from pcode.optim.directed.push_pull import PushPull
from pcode.optim.directed.sgp import Sgp
from pcode.optim.gossip.def_atc import DefAtc
from pcode.optim.gossip.dimix import Dimix
from pcode.optim.gossip.dsgd import Dsgd
from pcode.optim.gossip.dsgd_tv import DsgdTv
from pcode.optim.gossip.ecd_psgd import EcdPsgd
from pcode.optim.gossip.swarm import Swarm
from pcode.optim.primal_dual.cp_sgd import CpSgd
from pcode.optim.primal_dual.fspda import Fspda
from pcode.optim.primal_dual.fspda_adam import FspdaAdam
from pcode.optim.primal_dual.fspda_storm import FspdaStorm
from pcode.optim.primal_dual.fsppd_ef import FsppdEf
from pcode.optim.primal_dual.ticopd import Ticopd
from pcode.optim.primal_dual.ticopd_links import TicopdOnLinks
from pcode.optim.settings import RandomLinks, fields_of, groups_of, has_fields
from pcode.optim.tracking.detag import Detag, residual
from pcode.optim.tracking.di_cs import DiCs
from pcode.optim.tracking.di_cs_svrg import DiCsSvrg
from pcode.optim.tracking.docom import Docom
from pcode.optim.tracking.gt import MaskedTracking
from pcode.optim.tracking.gt_hsgd import GtHsgd
from pcode.optim.tracking.motef import Motef
from pcode.optim.tracking.surplus import SurplusAveraging
from pcode.registry import is_built_in
from pcode.topology.base import Topology

STRONG_COMPRESSION = 0.3  # the δ below which the default consensus step often diverges
OVERSHOOT = 4 / 3 + 1e-6  # the γ‖I − W‖ beyond which gossip that also feeds a dual variable diverges at any step size


def unusable_defaults(form: Any, flags: Mapping[str, Any], auto: Collection[str], scales: Scales) -> set[str]:
    """The flags that become `auto` if unset: their defaults would be refused, leave the nodes uncoupled, or be unsafe.

    Every other default stands, so that a command which worked gives what it always gave. Where one flag must be
    worked out, so are those that have to fit it. `auto` names the flags that are worked out already.
    """

    def is_a(*methods: type) -> bool:
        return inspect.isclass(form) and issubclass(form, methods)

    names = {"momentum_beta", "initial_batch_num"} if is_a(Docom, GtHsgd, Motef) else set()
    names |= {"alpha"} if is_a(Dimix, DiCs, DiCsSvrg) else set()
    copies = {"alpha"} if scales.quality != 1 else set()
    names |= {"alpha", "dual_lr"} if is_a(Lead) and copies and flags["alpha"] in (0, "auto") else set()
    if scales.topology.n == 1:
        return names
    if is_built_in(form) and scales.quality is not None and 0 < scales.quality < STRONG_COMPRESSION:
        names |= {"consensus_stepsize"}
    if is_a(DsgdTv) and "edge_fraction" in auto:
        names |= {"consensus_stepsize"}
    for method, name in ((Led, "mixing_step"), (D2, "mixing_step"), (DecentralizedScaffnew, "consensus_stepsize")):
        if is_a(method) and flags[name] != "auto" and flags[name] * scales.spread > OVERSHOOT:
            names |= {name}
    if is_a(CpSgd) and flags["lr"] and any(flags[name] in (0, "auto") for name in ("gamma", *copies)):
        names |= {"gamma", "omega", *copies}
    if is_a(Ticopd, TicopdOnLinks) and flags["lr"]:
        names |= {"theta", "eta"}
    if is_a(Fspda, FspdaAdam, FspdaStorm, FsppdEf):
        names |= {"gamma", "eta"}
    return names | ({"gamma"} if is_a(DefAtc, MaskedTracking, SurplusAveraging) else set())


def wants_every_link(form: Any, topology: Topology) -> bool:
    """Whether the default --edge_fraction, under which no link is active, would be refused or leave the nodes alone."""
    if not has_fields(form):
        return False
    return (has_random_links(form) and topology.n > 1) or (issubclass(form, Ticopd) and topology.changes)


def has_random_links(form: Any) -> bool:
    fields = fields_of(form).values() if has_fields(form) else ()
    return any(inspect.isclass(field) and issubclass(field, RandomLinks) for field in fields)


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
        case Docom(hybrid=estimate) | GtHsgd(hybrid=estimate):
            _require_estimate(estimate.momentum_beta, estimate.initial_batch_num)
        case Sgp() | PushPull():
            for phase in getattr(topology, "phases", [topology]):
                _require_shares(phase, isinstance(method, Sgp))
        case Motef():
            _require_estimate(method.beta, method.initial_batch_num)
        case StreamingDiloco(h=h, p=p, tau=tau):
            require(h % p == 0, f"--fragments {p} must divide --local_steps {h}.")
            require(tau < h // p, f"--fragment_delay must be below --local_steps over --fragments, which is {h // p}.")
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
            _warn_if_zero(algorithm.alpha, "alpha", "no gradient step is taken")
            _warn_if_zero(algorithm.beta, "beta", "the nodes stand still")
            log.info("dimix steps by --alpha and --beta. Of --lr, only the shape of its schedule has any effect.")
        case DiCs(alpha=alpha) | DiCsSvrg(alpha=alpha):
            _warn_if_zero(alpha, "alpha", "no gradient step is taken")
            log.info("di_cs steps by --alpha. Neither --lr nor its schedule has any effect.")
        case AdPsgd(sleep_compute=True) if not (network.clock and network.clock.runs_in_silence):
            log.warning("--sleep_compute acts only with a --compute_time.")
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
            log.warning("cp_sgd stalls while --gamma or --alpha is 0. Try --gamma auto --omega auto --alpha auto.")
        case Ticopd() | TicopdOnLinks() if lr and not (algorithm.theta and algorithm.eta):
            log.warning("ticopd needs --theta and --eta above 0 to couple the nodes. Try --theta auto --eta auto.")
        case Fspda() | FspdaAdam() | FspdaStorm() | FsppdEf():
            _warn_if_zero(algorithm.gamma, "gamma", uncoupled)
            _warn_if_zero(algorithm.eta, "eta", "the dual variable does not act")
            _warn_if_zero(algorithm.beta, "beta", "the dual variable stays 0")
        case Lead(gamma=gamma):
            _warn_if_zero(gamma, "dual_lr", uncoupled)
        case DefAtc(gamma=gamma) | MaskedTracking(gamma=gamma):
            _warn_if_zero(gamma, "gamma", uncoupled)
        case SurplusAveraging(gamma=gamma):
            _warn_if_zero(gamma, "gamma", "the surplus is never paid back")
    for links in groups_of(algorithm):
        if isinstance(links, RandomLinks) and not (links.edge_fraction or links.one_edge):
            log.warning("--edge_fraction is 0, so no link is ever active. Try --edge_fraction 0.5, or --one_edge True.")


def _of_compression(algorithm: Algorithm, network: Network) -> None:
    is_strong = 0 < (network.quality or 1) < STRONG_COMPRESSION
    match algorithm:
        case Lead(alpha=alpha) if network.quality != 1:
            _warn_if_zero(alpha, "alpha", "the public copy never moves and the compression error stays")
        case Dsgd() | Dimix() | EcdPsgd() if network.n > 1 and is_strong:
            log.warning(
                "This method compresses whole models and keeps no memory of the error, so under compression this "
                "strong (δ = %.2g) it learns little at any setting. CHOCO-SGD is made for it.",
                network.quality,
            )
        case StreamingDiloco(error_feedback=True, nu=nu) if nu > 0.5 and is_strong:
            log.warning(
                "Under compression this strong (δ = %.2g), much of an update arrives rounds late, which "
                "--outer_momentum %g can turn into oscillation. Try 0.5.",
                *(network.quality, nu),
            )
        case StreamingDiloco(error_feedback=False) if network.quality == 1:
            log.warning("--error_feedback acts only with a --comm_op.")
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


def _require_shares(graph: Topology, only_pushes: bool) -> None:
    """Of a directed matrix that a user gave."""
    given = [weights for weights in (graph.push_weights, graph.pull_weights) if weights is not None]
    require(all(weights.data.min() > 0 for weights in given), "sgp and push_pull need weights that are not negative.")
    require(
        not (given and only_pushes and graph.push_weights is None),
        "In sgp a node splits its model among its receivers, so the matrix's columns must sum to 1. Use push_pull.",
    )


def _require_estimate(*values: float | None) -> None:
    require(None not in values, "This optimizer needs a number, or auto, for --momentum_beta and --initial_batch_num.")


def _warn_if_zero(value: float, flag: str, effect: str) -> None:
    if not value:
        log.warning("--%s is 0, so %s. Try --%s auto.", flag, effect, flag)
