"""Identities that hold after every iteration, on mini-batches and unequal degrees."""

import numpy as np
import pytest
import torch
from live_runs import (
    DUAL,
    HALF_LINKS,
    HYBRID,
    IRREGULAR5,
    RING6,
    TOP_HALF,
    WINDOWS,
    after,
    gap,
    gradient,
    ring6_as_matrix,
    scattered,
    start,
    steps,
)

ROUGH = {"batch_size": 3, "lr": 0.01, "weight_decay": 0.01, "initial": scattered(IRREGULAR5)}
NOISY = {"compression_noise": 0.01}
ALL_LINKS = {"edge_fraction": 1}
TICOPD = {"theta": 2, "eta": 0.05, **TOP_HALF}
LEAD = {"alpha": 0.5, "dual_lr": 0.5, **TOP_HALF}
FALLS = {"lr_schedule_scheme": "custom_multistep", "lr_change_epochs": [10], "lr_decay": 4}


def rough(name, **flags):
    return start(IRREGULAR5, optimizer=name, **{**ROUGH, **flags})


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("fspda", {**HALF_LINKS, **DUAL, **NOISY}),
        ("fspda", {"one_edge": True, **DUAL}),
        ("fspda_storm", {**HALF_LINKS, **DUAL, **NOISY}),
        ("fspda_adam", {**HALF_LINKS, **DUAL, **NOISY}),
        ("fsppd_ef", {**HALF_LINKS, **DUAL, "omega": 0.9, "quantize_bits": 4}),
        ("ticopd", {**TICOPD, "edge_fraction": 0.5, **NOISY}),
        ("ticopd", {**TICOPD, "one_edge": True, "shared_mask": True, "random_lap": False, **NOISY}),
        ("ticopd", {**TICOPD, "one_edge": True, "use_compressor_buffer": True, "gamma": 0.5}),
        ("decen_scaffnew", {"gossip_prob": 0.5}),
        ("prox_skip", {"gossip_prob": 0.5}),
        ("led", {"local_steps": 3}),
        ("k_gt", {"local_steps": 3}),
        ("extra", {}),
        ("lead", LEAD),
        ("cedas", LEAD),
    ],
)
def test_the_duals_sum_to_zero(name, flags):
    run = rough(name, **flags)
    dual = run.algorithm.dual
    assert all(gap(dual.sum(dim=0)) < 1e-11 for _ in steps(run, 20))
    assert gap(dual) > 1e-3


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gt_hsgd", HYBRID),
        ("docom_v", {**HYBRID, **TOP_HALF, "consensus_stepsize": 0.3}),
        ("beer_v", {**TOP_HALF, "consensus_stepsize": 0.2, "node_fraction": 0.5}),
        ("motef", {**HYBRID, **TOP_HALF, "consensus_stepsize": 0.3}),
        ("diging", {"edge_fraction": 0.5}),
        ("diging", {"one_edge": True}),
        ("gt", {**HALF_LINKS, "gamma": 0.3, **NOISY}),
        ("di_cs_gt", {**HALF_LINKS, **WINDOWS}),
        ("di_cs", {**HALF_LINKS, **WINDOWS, "alpha": 0.01, "SVRG": True, "outer_loop_T": 5}),
        ("push_pull", {}),
    ],
)
def test_the_tracker_follows_the_mean_estimate(name, flags):
    run = rough(name, **flags)
    assert all(gap((run.algorithm.tracker - run.algorithm.previous).mean(dim=0)) < 1e-11 for _ in steps(run, 20))
    assert gap(run.algorithm.tracker, run.algorithm.previous) > 1e-3


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("dsgd", {}),
        ("dsgd_tv", {**HALF_LINKS, "consensus_stepsize": 0.3, "weight_decay": 0, **NOISY}),
        ("dimix", {"edge_fraction": 0.5, "alpha": 0.01, **NOISY}),
        ("deep_squeeze", {"consensus_stepsize": 0.4, **TOP_HALF}),
        ("exact_diffusion", {}),
        ("fspda", {**HALF_LINKS, **DUAL, **NOISY}),
    ],
)
def test_only_gradients_move_the_mean(name, flags):
    run = rough(name, **flags)
    for before in steps(run, 12):
        assert gap((run.x - before + 0.01 * gradient(run, before)).mean(dim=0)) < 1e-12


@pytest.mark.parametrize(
    "flags",
    [{"optimizer": "adam"}, {"optimizer": "power_gossip", "problem": ring6_as_matrix()}, {"optimizer": "ad_psgd"}],
)
def test_mixing_alone_finds_the_mean(flags):
    assert gap(after(300, lr=0, initial=scattered(), **flags).x, scattered().mean(dim=0)) < 1e-6


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("decen_scaffnew", {}),
        ("prox_skip", {}),
        ("k_gt", {}),
        ("qg_momentum", {"momentum_factor": 0.9}),
        ("lead", LEAD),
    ],
)
def test_a_step_of_zero_divides_nothing(name, flags):
    run = after(5, optimizer=name, lr=0, initial=scattered(), **flags)
    assert gap(run.x.mean(dim=0), scattered().mean(dim=0)) < 1e-12
    assert gap(run.algorithm.m if name == "qg_momentum" else run.algorithm.dual) == 0


@pytest.mark.parametrize(("name", "flags"), [("di_cs_gt", {}), ("di_cs", {"alpha": 0.01, "SVRG": True})])
def test_only_the_tracker_moves_the_mean_of_model_and_surplus(name, flags):
    # The centre of this star has W_ii = 0.
    run = rough(name, **HALF_LINKS, **WINDOWS, **flags, graph_topology="star", mixing_weights="best_constant")
    mean, y = run.x.mean(dim=0), 0
    for _ in steps(run, 20):
        y = run.algorithm.tracker.mean(dim=0) if name == "di_cs" else y
        mean = mean - 0.01 * y * (run.step % 2 == 0)
        assert gap((run.x + run.algorithm.surplus).mean(dim=0), mean) < 1e-12
        y = run.algorithm.tracker.mean(dim=0)


def test_semi_atc_tracking_follows_its_rule():
    run, w = rough("semi_atc_gt"), torch.tensor(IRREGULAR5["W"], dtype=torch.float64)
    tracker = previous = torch.zeros_like(run.x)
    for before in steps(run, 10):
        u = gradient(run, before)
        tracker, previous = w @ tracker + u - previous, u
        assert gap(run.x, w @ (before - 0.01 * tracker)) < 1e-12


@pytest.mark.parametrize(("flags", "rounding"), [({}, 1e-12), ({"side_length": 1e-3, "quantize_bits": 16}, 1e-3)])
def test_swarm_moves_its_mean_by_gradients_and_rounding(flags, rounding):
    run = rough("swarm_sgd", **flags)
    mean = run.x.mean(dim=0)
    for before in steps(run, 20):
        expected = mean - 0.01 * gradient(run, before).mean(dim=0)
        mean = (run.algorithm.public + run.x - run.algorithm.anchor).mean(dim=0)
        assert gap(mean, expected) < rounding
        picker = (run.step - 1) % 5
        assert torch.equal(run.algorithm.public[picker], run.x[picker])


@pytest.mark.parametrize("name", ["gt_hsgd", "docom_v", "motef"])
def test_running_estimates(name):
    decay = {} if name == "motef" else {"beta_change_epochs": [1], "beta_decay": 3, "steps_per_epoch": 4}
    run = rough(name, **HYBRID | {"initial_batch_num": 1000}, consensus_stepsize=0.3, **decay)
    earlier = next(steps(run, 1))
    previous, whole = run.algorithm.previous.clone(), after(1, IRREGULAR5, weight_decay=0.01)
    assert gap(previous, gradient(whole, earlier)) < 1e-12  # at most one pass
    for before in steps(run, 6):
        beta, u = 0.1 if decay and run.step >= 4 else 0.3, gradient(run, before)
        old = u if name == "motef" else gradient(run, earlier)
        assert gap(run.algorithm.previous, u + (1 - beta) * (previous - old)) < 1e-12
        earlier, previous = before, run.algorithm.previous.clone()


def test_the_first_estimate_takes_as_many_batches_as_asked():
    assert after(1, optimizer="gt_hsgd", batch_size=2, **HYBRID).oracle.samples == 6 * 2 * (1 + 2)


def test_push_sum_weights_add_up_to_n():
    run = rough("sgp")
    assert all(abs(run.algorithm.y.sum() - 5) < 1e-12 for _ in steps(run, 10))
    assert gap(run.algorithm.y, 1) > 0.1


def test_relayed_counts_reach_n_at_the_diameter_of_the_tree():
    run = start(optimizer="relay_sgd")
    for _ in steps(run, 7):
        counts = 1 + run.algorithm.tree.spread(run.algorithm.received).total[:, -1]
        assert bool((counts == 6).all()) == (run.step >= 5)


def test_error_feedback_loses_nothing():
    run, total = rough("ef_sign_sgd", initial=None), 0
    for before in steps(run, 20):
        total += gradient(run, before).mean(dim=0)
        assert gap(-run.x / 0.01 + run.algorithm.error.mean(dim=0), total) < 1e-10


@pytest.mark.parametrize("votes", [False, True])
def test_signs_move_no_entry_by_more_than_the_step(votes):
    run = start(optimizer="sign_sgd", batch_size=3, majority_vote=votes)
    moves = torch.stack([(run.x - before).abs() for before in steps(run, 20)])
    assert set((moves * 60).round().unique().tolist()) == ({0, 3} if votes else {0, 1, 2, 3})


@pytest.mark.parametrize("name", ["dgc", "ef_sign_sgd", "sign_sgd", "ef21", "diloco"])
def test_all_reduce_keeps_the_rows_equal(name):
    run = rough(name, initial=None, local_steps=1, **TOP_HALF)
    assert all(gap(run.x, run.x[0]) == 0 < gap(run.x) for _ in steps(run, 10))


def test_a_shared_mask_is_that_of_the_lower_end():
    run = rough("ticopd", **TICOPD, one_edge=True, shared_mask=True)
    list(steps(run, 1))
    link = run.network.random_links(0, one_edge=True)
    lower, upper = run.algorithm.own[link.index]
    kept = run.x[link.node[0]].abs() > run.x[link.node[0]].abs().median()
    assert torch.equal(lower, run.x[link.node[0]] * kept) and torch.equal(upper, run.x[link.node[1]] * kept)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (
            {"optimizer": "fspda_storm", **HALF_LINKS, **DUAL, "storm_momentum": 1, "storm_dual_momentum": 1, **FALLS},
            {"optimizer": "fspda", **HALF_LINKS, **DUAL, "gamma": 0.5, **FALLS},
        ),
        ({"optimizer": "gt_hsgd", **HYBRID}, {"optimizer": "gt_hsgd", **HYBRID, "momentum_beta": 0.9}),
        (
            {"optimizer": "motef", **HYBRID, "momentum_beta": 1, "consensus_stepsize": 0.4, "comm_op": "sign"},
            {"optimizer": "beer_v", "consensus_stepsize": 0.4, "comm_op": "sign"},
        ),
        ({"optimizer": "diging", **ALL_LINKS}, {"optimizer": "gnsd"}),
        ({"optimizer": "dcd_psgd"}, {"optimizer": "dsgd"}),
        ({"optimizer": "ecd_psgd"}, {"optimizer": "dsgd"}),
        ({"optimizer": "dimix", **ALL_LINKS, "alpha": 0.05, **TOP_HALF}, {"optimizer": "dsgd", **TOP_HALF}),
        ({"optimizer": "def_atc", "gamma": 1}, {"optimizer": "sgd"}),
        ({"optimizer": "qg_momentum"}, {"optimizer": "sgd"}),
        ({"optimizer": "sgp", "graph_topology": "ring"}, {"optimizer": "sgd", "graph_topology": "ring"}),
        ({"optimizer": "lead", "dual_lr": 1}, {"optimizer": "nids"}),
        ({"optimizer": "lead", **LEAD, "comm_op": "sign"}, {"optimizer": "cedas", **LEAD, "comm_op": "sign"}),
        ({"optimizer": "dgc", "momentum_factor": 0.5}, {"comm_algo": "all_reduce", "momentum_factor": 0.5}),
        (
            {"optimizer": "diloco", "local_steps": 4, "outer_lr": 1, "outer_momentum": 0},
            {"comm_algo": "all_reduce", "local_step": 4},
        ),
    ],
)
def test_methods_coincide_where_the_mathematics_says(one, other):
    assert gap(after(30, **one).x, after(30, **other).x) < 1e-11


def test_lead_and_cedas_part_under_a_schedule():
    assert gap(*(after(15, optimizer=name, **LEAD, **FALLS).x for name in ("lead", "cedas"))) > 1e-4


def test_the_dual_weight_of_fspda_follows_the_schedule():
    run = start(optimizer="fspda", **ALL_LINKS, **DUAL, **FALLS)
    list(steps(run, 12))
    dual, laplacian = run.algorithm.dual.clone(), torch.from_numpy(run.plan.topology.laplacian.toarray())
    x = next(steps(run, 1))
    assert gap(run.x, x - 0.05 / 4 * gradient(run, x) - 0.125 * laplacian @ x - 0.02 / 4 * dual) < 1e-12


def test_power_gossip_removes_a_difference_of_rank_one():
    pair = {"A": RING6["A"][:2], "b": RING6["b"][:2], "W": np.full((2, 2), 0.5)}
    x = torch.stack([torch.zeros(8), torch.outer(torch.tensor([1.0, -2]), torch.tensor([3.0, 1, -1, 2])).flatten()])
    run = after(2, pair, optimizer="power_gossip", problem=ring6_as_matrix(nodes=2), lr=0, initial=x)
    assert gap(run.x, x.mean(dim=0)) < 1e-12
