"""What Epidemic Learning, gossip learning and the methods for large models keep, and where they end."""

import copy

import numpy as np
import pytest
import torch
from cases import least_squares
from network_cases import MESH, SPELLS, in_tensors
from scipy import fft
from small_runs import SMALL
from torch import nn

import pcode
from pcode.linalg import dct, inverse_dct, orthogonalised
from pcode.rows import Layout

PLAIN = {"lr": 0.005, "momentum_factor": 0, "weight_decay": 0}
TOP_HALF = {"comm_op": "compress_top_k", "compress_ratio": 0.5}
OPTIMUM = torch.from_numpy(np.linalg.lstsq(np.concatenate(MESH["A"]), np.concatenate(MESH["b"]))[0])


def solve(iterations, problem=None, **flags):
    fixed = {"true_gradient": True, "num_epochs": iterations, "eval_n_points": 1, "dtype": "float64", "skip_eval": True}
    flags = {"graph_topology": np.array(MESH["W"]), **fixed, **PLAIN, **flags}
    return pcode.run(problem=problem or least_squares(MESH), **flags).parameters


def error(x):
    return float((x - OPTIMUM).norm(dim=1).max() / OPTIMUM.norm())


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
@pytest.mark.parametrize(
    ("flags", "iterations", "bound"),
    [
        ({"optimizer": "gnsd", **SPELLS}, 4000, 1e-4),
        ({"optimizer": "epidemic", "fanout": 1}, 2000, 0.08),
        ({"optimizer": "gossip_learning"}, 2000, 0.08),
        ({"optimizer": "sparta", "sparta_fraction": 0.25}, 2000, 0.07),
    ],
    ids=lambda value: value["optimizer"] if isinstance(value, dict) else "",
)
def test_random_methods_end_near_the_optimum(flags, iterations, bound, seed):
    assert error(solve(iterations, manual_seed=seed, **flags)) < bound


def test_error_feedback_brings_compressed_diloco_ten_times_nearer():
    flags = {"optimizer": "streaming_diloco", "local_steps": 4, **TOP_HALF}
    assert error(solve(2000, **flags)) == pytest.approx(0.0091, abs=1e-4)
    assert error(solve(2000, **flags, error_feedback=False)) == pytest.approx(0.098, abs=1e-3)


def test_demo_ends_near_the_optimum_and_follows_the_sign_if_it_keeps_everything():
    assert error(solve(2000, optimizer="demo", demo_chunk=4, demo_topk=2)) < 0.15
    gradient = -np.einsum("nmd,nm->d", MESH["A"], MESH["b"])
    assert np.allclose(solve(1, optimizer="demo", demo_chunk=4, demo_topk=99), -0.005 * np.sign(gradient))


def test_the_chunks_transform_is_scipys():
    x, layout = torch.randn(2, 54 + 10, dtype=torch.float64), Layout([(6, 3, 3), (10,)])
    found = dct(x, layout, 4)
    assert np.allclose(found[1, 9:18].view(3, 3), fft.dctn(x[1, :54].view(6, 9)[:3, 3:6].numpy(), norm="ortho"))
    assert np.allclose(found[0, 56:58], fft.dct(x[0, 56:58].numpy(), norm="ortho"))
    assert torch.allclose(inverse_dct(found, layout, 4), x)


def test_power_sgd_is_exact():
    assert error(solve(2000, in_tensors(MESH, [(2, 4)]), optimizer="power_sgd", lr=0.05)) < 1e-9


def test_power_sgd_sends_a_gradient_of_lower_rank_whole_and_survives_a_zero_one():
    inputs, targets = torch.randn(2, 1, 9).double(), torch.randn(1, 8).double()
    model = nn.Linear(9, 8, bias=False).double()
    model.unused = nn.Parameter(torch.ones(8, 9).double())
    problem = pcode.Problem(model, nn.MSELoss(), [(inputs[0], targets), (inputs[0], -3 * targets)])
    flags = {"graph_topology": "complete", "lr": 0.1}
    low_rank = solve(5, problem, optimizer="power_sgd", compress_rank=3, **flags)
    assert torch.allclose(low_rank, solve(5, problem, optimizer="all_reduce", **flags), atol=1e-12)


def test_sparta_keeps_the_mean_and_averages_its_share_of_entries():
    start = torch.randn(4, 650, dtype=torch.float64)
    flags = {**SMALL, "lr": 0, "num_iterations": 1, "dtype": "float64", "optimizer": "sparta", "sparta_fraction": 0.3}
    result = pcode.run(**flags, initial=start)
    averaged = int((result.parameters[0] == result.parameters[1]).sum())
    assert torch.allclose(result.parameters.mean(dim=0), start.mean(dim=0), atol=1e-14)
    assert 150 < averaged < 240
    assert result.metrics.bits_transmitted.iloc[-1] == 2 * 3 * averaged * 64


def test_a_round_of_epidemic_learning_shrinks_the_variance_as_its_paper_says():
    flags = {**SMALL, "optimizer": "epidemic", "graph_topology": "complete", "n_nodes": 16, "fanout": 3, "lr": 0}
    start, ratios = torch.randn(16, 650, generator=torch.Generator().manual_seed(0)), []
    for seed in range(60):
        result = pcode.run(**{**flags, "num_iterations": 1}, initial=start, manual_seed=seed, skip_eval=True)
        assert result.metrics.bits_transmitted.iloc[-1] == 16 * 3 * 650 * 32
        ratios.append(float(result.parameters.var(dim=0).sum() / start.var(dim=0).sum()))
    assert np.mean(ratios) == pytest.approx(0.255, abs=0.01)


def test_newton_schulz_brings_the_singular_values_near_one():
    matrix = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    for values in (torch.linalg.svdvals(orthogonalised(each[None])) for each in (matrix, matrix.T)):
        assert 0.65 <= values.min() <= values.max() <= 1.2


def embedding_problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 7))
    return model, torch.randint(7, (30,)), torch.randint(7, (30,))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has it from 2.9")
def test_muon_is_torchs_on_matrices_and_adamw_on_tables_and_vectors():
    # Cross-entropy would give a singular gradient, in whose null space Muon magnifies bfloat16's rounding.
    (model, inputs, _), targets = embedding_problem(), torch.randn(30, 7)
    flags = {"local_optimizer": "muon", "lr": 0.01, "weight_decay": 0.1, "true_gradient": True, "num_epochs": 1}
    trained = pcode.run(problem=pcode.Problem(model, nn.MSELoss(), (inputs, targets)), **flags).model()
    matrices, others = [model[1].weight, model[3].weight], [model[0].weight, model[1].bias, model[3].bias]
    nn.functional.mse_loss(model(inputs), targets).backward()
    torch.optim.Muon(matrices, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw").step()
    torch.optim.AdamW(others, lr=0.01, weight_decay=0.1).step()
    for ours, theirs in zip(trained.parameters(), model.parameters(), strict=True):
        is_rounded = any(theirs is each for each in matrices)  # torch's works in bfloat16
        assert torch.allclose(ours, theirs, rtol=0, atol=3e-4 if is_rounded else 1e-6)


@pytest.mark.parametrize("algorithm", ["all_reduce", "diloco"])
def test_muon_in_an_own_loop_is_that_of_a_run_and_resumes(algorithm):
    model, inputs, targets = embedding_problem()
    flags = {"local_optimizer": "muon", "muon_momentum": 0.8, **({"local_steps": 2} if algorithm == "diloco" else {})}
    problem = pcode.Problem(copy.deepcopy(model), nn.CrossEntropyLoss(), (inputs, targets))
    fixed = {"lr": 0.01, "weight_decay": 0.1, "true_gradient": True, "num_epochs": 5}
    expected, state = pcode.run(problem=problem, optimizer=algorithm, **fixed, **flags).parameters[0], None
    for _ in range(5):
        adamw = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
        optimizer = pcode.DistributedOptimizer(adamw, algorithm, model=model, **flags)
        if state:
            optimizer.load_state_dict(state)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        state = optimizer.state_dict()
    assert torch.allclose(nn.utils.parameters_to_vector(model.parameters()), expected, atol=1e-5)


def test_muon_in_an_own_loop_follows_the_betas_and_leaves_unused_parameters_alone():
    (model, inputs, targets), ends = embedding_problem(), []
    for flags in ({"local_optimizer": "muon"}, {}):
        bias, unused = nn.Parameter(torch.zeros(7)), nn.Parameter(torch.ones(3, 3))
        own = nn.ParameterList([bias, unused])
        optimizer = pcode.DistributedOptimizer(torch.optim.AdamW(own, lr=0.1), model=own, **flags)
        for step in range(4):
            optimizer.param_groups[0]["betas"] = (0.9 - 0.2 * step, 0.99)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs) + bias, targets).backward()
            optimizer.step()
        ends.append(bias.detach())
        assert (unused == 1).all()
    assert torch.allclose(*ends, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"optimizer": "streaming_diloco", "local_steps": 5, "fragments": 2}, "must divide --local_steps 5"),
        ({"optimizer": "streaming_diloco", "local_steps": 4, "fragments": 2, "fragment_delay": 2}, "must be below"),
        ({"optimizer": "streaming_diloco", "local_steps": 3, "fragments": 3}, "more than the model's 2 parameter"),
        ({"optimizer": "sparta", "sparta_fraction": 0}, "greater than 0"),
        ({"optimizer": "gossip_learning", "processes": 2}, "one process"),
        ({"optimizer": "parameter_server", "local_optimizer": "muon"}, "whole matrices"),
    ],
)
def test_refusals(flags, cause):
    with pytest.raises(pcode.InputError, match=cause):
        pcode.run(**{**SMALL, **flags})


def test_diloco_points_to_its_compressed_form(caplog):
    pcode.run(**SMALL, optimizer="diloco", comm_op="sign")
    assert "use --optimizer streaming_diloco" in caplog.text
