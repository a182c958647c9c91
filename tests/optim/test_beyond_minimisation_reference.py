"""The reference values of min-max, bilevel and manifold problems, and the limits that their methods reach."""

import numpy as np
import pytest
from beyond_cases import CASES, error, solve

EXACT = 1e-8
PCA = {"n_components": 2, "initial": CASES["drsgd"]["X0"]}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_reference_cases(case):
    changes = {"solution": case["solution"]} if "solution" in case else {}
    result = solve(case["problem"], case["iterations"], changes, initial=case.get("X0"), **case["flags"])
    last = result.metrics.iloc[-1]
    assert np.abs(result.parameters.numpy() - case["X"]).max() <= case["tol"]
    assert {name: last[name] for name in case["counts"]} == case["counts"]
    wanted = pytest.approx(case["metrics"], abs=case["metric_tol"], rel=case["metric_tol"])
    assert {name: last[name] for name in case["metrics"]} == wanted


@pytest.mark.slow
def test_only_methods_that_look_ahead_solve_a_bilinear_game():
    game = {"weight_decay": 0, "lr": 0.2}
    assert solve("bilinear_game", 6000, optimizer="gnsd", **game).status == "diverged"
    assert error("bilinear_game", 6000, optimizer="gt_extragradient", **game) < 1e-4
    assert error("bilinear_game", 6000, optimizer="extra", local_optimizer="optimistic", **game) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "optimizer", "iterations"),
    [
        *(("auc", name, 450) for name in ("gnsd", "dm_hsgd", "dream")),
        ("quadratic_bilevel", "sldbo", 800),
        *(("pca", name, steps) for name, steps in {"drgta": 500, "dprgt": 500, "drfgt": 1000}.items()),
    ],
)
def test_exact_methods_reach_the_solution(problem, optimizer, iterations):
    assert error(problem, iterations, optimizer=optimizer, **PCA if problem == "pca" else {}) < EXACT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "optimizer", "iterations", "bias"),
    [("quadratic_bilevel", "d_soba", 3000, 0.027), ("pca", "drsgd", 1500, 0.049), ("pca", "dprgd", 1500, 0.045)],
)
def test_the_others_settle_near_it(problem, optimizer, iterations, bias):
    found = error(problem, iterations, optimizer=optimizer, **PCA if problem == "pca" else {})
    assert found == pytest.approx(bias, abs=5e-4)


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
def test_dream_is_exact_on_single_samples(seed):
    flags = {"batch_size": 1, "sampling": "iid", "manual_seed": seed}
    assert error("auc", 600, optimizer="dream", gossip_rounds=2, **flags) < EXACT


@pytest.mark.slow
def test_plain_tracking_is_not():
    assert error("auc", 600, optimizer="gnsd", batch_size=1, sampling="iid") > 1e-2


def test_riemannian_sgd_finds_the_principal_components():
    assert error("pca", 500, optimizer="riemannian_sgd", **PCA) < EXACT


def test_dm_hsgd_without_constraints_is_gt_hsgd():
    flags = {"batch_size": 3, "momentum_beta": 0.3, "initial_batch_num": 2}
    ours, plain = (solve("auc", 12, optimizer=name, **flags) for name in ("dm_hsgd", "gt_hsgd"))
    assert ours.parameters.any() and ours.parameters.equal(plain.parameters)
