"""A step with each feature beside a plain step of D-PSGD, on 50 nodes and on ten times as many."""

import functools
from collections.abc import Iterator

import torch
from timing import Finding, in_turns, ours

import pcode

SIZES = (50, 500)
MOST_COST, MOST_GROWTH = 5, 15
PLAIN = {"data": "clouds", "arch": "logistic_regression", "graph_topology": "random_regular", "momentum_factor": 0}
PLAIN |= {"partition_data": "random", "batch_size": 10, "lr": 0.01}
TOP = {"comm_op": "compress_top_k", "compress_ratio": 0.8}
CHOCO = {"optimizer": "parallel_choco_v", "consensus_stepsize": 0.02}
ATTACK = {"attack": "alie", "attack_strength": 0.1}  # Every tenth node attacks.
FEATURES = {
    "CHOCO-SGD, top-k": CHOCO | TOP,
    "CHOCO-SGD, random-k": CHOCO | TOP | {"comm_op": "compress_random_k"},
    "CHOCO-SGD, signs": CHOCO | {"comm_op": "sign"},
    "CHOCO-SGD, QSGD": CHOCO | {"comm_op": "quantize_qsgd", "quantize_level": 4, "is_biased": True},
    "CHOCO-SGD, low rank": CHOCO | {"comm_op": "low_rank"},
    **{name: TOP | {"optimizer": name} for name in ("SPARQ-SGD", "TiCoPD", "CP-SGD", "BEER", "EF21", "FSPDA")},
    **{name: {"optimizer": name} for name in ("DeTAG", "NIDS", "Push-Pull", "DiLoCo", "DeMo", "GT-SAGA", "AD-PSGD")},
    "Muon": {"local_optimizer": "muon"},
    "shards of unequal size": {"partition_data": "dirichlet_unequal", "dirichlet_alpha": 5},
    "a new graph in each step": {"graph_topology": "random_matchings"},
    "the clock, with shared uplinks": {"uplink": 1e7, "compute_time": 0.01},
    "churn": {"compute_time": 1, "mean_online": 20, "mean_offline": 10},
    "an attack": ATTACK,
    "an attack, and medians": ATTACK | {"aggregator": "median"},
    "the same on the complete graph": ATTACK | {"aggregator": "median", "graph_topology": "complete"},
    "privacy": {"dp_clip": 1},
    "an l1 penalty": {"l1_penalty": 1e-3},
    "min-max": {"arch": "auc"},
    "bilevel": {"arch": "penalty_tuning", "optimizer": "d_soba"},
    "a manifold": {"arch": "pca", "optimizer": "drgta"},
}


@pcode.datasets.register("clouds")
def clouds(n_nodes: int) -> pcode.Data:
    return pcode.Data(_samples(n_nodes), None, (56,), 7)


@functools.cache
def _samples(n_nodes: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(200 * n_nodes, 56, generator=generator) / 8
    return inputs, (inputs @ torch.randn(56, 7, generator=generator)).argmax(dim=1)


def features() -> Iterator[Finding]:
    for name, flags in FEATURES.items():
        (small, plain_small), (large, plain_large) = (_beside_plain(flags, n) for n in SIZES)
        detail = f"{1e3 * small:.2f} ms against {1e3 * plain_small:.2f}"
        yield Finding(f"{name}, over a plain step: 50 nodes", small / plain_small, MOST_COST, True, detail)
        detail = f"{1e3 * large:.2f} ms against {1e3 * plain_large:.2f}"
        yield Finding("  500 nodes", large / plain_large, MOST_COST, True, detail)
        yield Finding("  growth of its time", large / small, MOST_GROWTH, True)
    attacked, plain = _beside_plain(FEATURES["an attack, and medians"], 5000)
    yield Finding("An attack and medians on 5,000 nodes, over a plain step", attacked / plain, MOST_COST, True)


def _beside_plain(flags: dict, n: int) -> tuple[float, ...]:
    plain, steps = PLAIN | {"n_nodes": n}, 20 if n > 50 else 60
    attackers = {"byzantine_ids": list(range(0, n, 10))} if "attack" in flags else {}
    timers = {"own": ours(plain | flags | attackers, steps, 5), "plain": ours(plain, steps, 5)}
    return tuple(in_turns(timers, 3).values())
