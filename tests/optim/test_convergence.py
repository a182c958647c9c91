"""Where each method ends on a ring of 6 nodes with unlike data."""

import networkx as nx
import pytest
from cases import error_on_ring6
from live_runs import DUAL, HALF_LINKS, HYBRID, TOP_HALF, WINDOWS, after, error, ring6_as_matrix, steps

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]
TRACKING = {"lr": 0.02, "consensus_stepsize": 0.4, **TOP_HALF}
EXACT = [
    ("gt_hsgd", 700, HYBRID),
    ("docom_v", 1800, {**TRACKING, **HYBRID}),
    ("beer_v", 1800, TRACKING),
    ("motef", 1800, {**TRACKING, **HYBRID, "momentum_beta": 0.5}),
    ("led", 750, {"local_steps": 3}),
    ("k_gt", 750, {"local_steps": 3}),
    ("extra", 700, {}),
    ("exact_diffusion", 700, {}),
    ("lead", 1000, {"alpha": 0.5, "dual_lr": 0.5, **TOP_HALF}),
    ("push_pull", 700, {}),
    ("relay_sgd", 1500, {}),
    ("ef21", 700, TOP_HALF),
]
NEAR = [  # the iteration by which the error has settled, and that error
    ("dsgd", 400, 0.102, {}),
    ("dsgd", 1000, 0.378, TOP_HALF),
    ("dcd_psgd", 400, 0.102, TOP_HALF),
    ("dcd_psgd", 1000, 0.102, {"comm_op": "sign"}),
    ("ecd_psgd", 1000, 0.398, TOP_HALF),
    ("ecd_psgd", 3000, 0.924, {"comm_op": "sign"}),
    ("deep_squeeze", 400, 0.183, {"consensus_stepsize": 0.4}),
    ("def_atc", 400, 0.292, {"gamma": 0.4, "zeta": 0.5}),
    ("def_atc", 400, 0.292, {"gamma": 0.4, "zeta": 0.5, **TOP_HALF}),
    ("adam", 3000, 0.348, {"lr": 0.01}),
    ("qg_momentum", 400, 0.069, {"momentum_factor": 0.9}),
    ("sgp", 400, 0.069, {}),
    ("diloco", 1000, 0.042, {"local_steps": 5}),
]
BELOW = [
    ("deep_squeeze", 0.4, {"consensus_stepsize": 0.4, **TOP_HALF}),
    ("dgc", 0.02, TOP_HALF),
    ("ef_sign_sgd", 0.05, {}),
]
RANDOM = [
    ("fspda", 1500, 1e-10, {**HALF_LINKS, **DUAL, "gamma": 0.5}),
    ("fspda", 1900, 1e-10, {"one_edge": True, **DUAL, "gamma": 0.5}),
    ("fspda_storm", 1500, 1e-10, {**HALF_LINKS, **DUAL, "storm_momentum": 0.5, "storm_dual_momentum": 0.5}),
    ("fspda_adam", 3000, 0.05, {**HALF_LINKS, **DUAL, "lr": 0.01, "beta": 0.01}),
    ("fsppd_ef", 3000, 1e-5, {**HALF_LINKS, **DUAL, "eta": 0.005, "omega": 0.9}),
    ("ticopd", 3100, 1e-10, {"edge_fraction": 0.5, "theta": 2, "eta": 0.05, **TOP_HALF}),
    ("beer_v", 1800, 1e-10, {**TRACKING, "consensus_stepsize": 0.2, "node_fraction": 0.5}),
    ("diging", 1800, 1e-10, {"lr": 0.02, "edge_fraction": 0.5}),
    ("gt", 1800, 1e-10, {**HALF_LINKS, "lr": 0.02, "gamma": 0.3}),
    ("di_cs_gt", 3600, 1e-10, {**HALF_LINKS, **WINDOWS, "lr": 0.02}),
    ("di_cs", 3600, 1e-10, {**HALF_LINKS, **WINDOWS, "alpha": 0.02, "SVRG": True}),
    ("dsgd_tv", 3000, 0.12, {**HALF_LINKS, "lr": 0.005, "consensus_stepsize": 0.3}),
    ("swarm_sgd", 3000, 0.18, {"lr": 0.005, "quantize_level": 256, "side_length": 0.01}),
    ("decen_scaffnew", 750, 1e-10, {"gossip_prob": 0.3}),
    ("prox_skip", 750, 1e-10, {"gossip_prob": 0.3}),
]
FALLING = [
    ("di_cs", 0.08, {**HALF_LINKS, **WINDOWS, "alpha": 0.5, "outer_loop_T": 2}),
    ("dimix", 0.04, {"edge_fraction": 0.5, "alpha": 0.2, "nu": 0.5, "mu": 0.1}),
]


@pytest.mark.parametrize(("name", "iterations", "flags"), EXACT)
def test_exact_methods_reach_the_optimum(name, iterations, flags):
    assert error_on_ring6(iterations, optimizer=name, **flags) < 1e-10


@pytest.mark.parametrize("iterations", [None, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "settled", "expected", "flags"), NEAR)
def test_others_stop_at_their_known_distance(name, settled, expected, flags, iterations):
    assert error_on_ring6(iterations or settled, optimizer=name, **flags) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("votes", [False, True])
def test_signs_stop_far_away_with_or_without_a_vote(votes):
    assert error_on_ring6(3000, optimizer="sign_sgd", lr=0.005, majority_vote=votes) == pytest.approx(0.38, abs=0.01)


@pytest.mark.parametrize(("name", "bound", "flags"), BELOW)
def test_error_feedback_ends_near_the_optimum(name, bound, flags):
    assert error_on_ring6(3000, optimizer=name, **flags) < bound


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "iterations", "bound", "flags"), RANDOM)
def test_random_methods_converge(name, iterations, bound, flags, seed):
    assert error_on_ring6(iterations, optimizer=name, manual_seed=seed, **flags) < bound


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "bound", "flags"), FALLING)
def test_falling_steps_give_a_falling_error(name, bound, flags, seed):
    run = after(300, optimizer=name, manual_seed=seed, **flags)
    early = error(run)
    list(steps(run, 2700))
    assert error(run) < min(bound, early)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_power_gossip_on_a_matrix(seed):
    assert error(after(3000, optimizer="power_gossip", problem=ring6_as_matrix(), manual_seed=seed)) < 0.3


def test_one_way_links_of_unequal_degree():
    graph = nx.DiGraph([*nx.cycle_graph(6, nx.DiGraph).edges, (0, 2), (0, 3), (4, 1)])
    assert error_on_ring6(1500, optimizer="push_pull", graph_topology=graph, lr=0.02) < 1e-8
    far, near = (error_on_ring6(n, optimizer="sgp", graph_topology=graph, lr=a) for n, a in [(500, 0.04), (2000, 0.01)])
    assert near < far / 3


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gnsd", {"graph_topology": "one_peer_exponential"}),
        ("gt_hsgd", {"graph_topology": "directed_ring", **HYBRID, "lr": 0.01}),
        ("diging", {"edge_fraction": 1, "link_failure": 0.2}),
        ("fspda", {"edge_fraction": 1, **DUAL, "node_failure": 0.1, "failure_length": 3}),
        ("ticopd", {"edge_fraction": 1, "theta": 4, "eta": 0.05, "link_failure": 0.2, "failure_length": 3}),
    ],
)
def test_exact_methods_stay_exact_on_the_other_graphs_that_they_declare(name, flags):
    assert error_on_ring6(1000, optimizer=name, **{"lr": 0.02, **flags}) < 0.005
