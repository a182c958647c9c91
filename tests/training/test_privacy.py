"""Private gradients against Opacus and by their distribution, and the account of ε."""

import copy
import importlib.util
import subprocess
import sys

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer
from runs import SMALL
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import pcode
from pcode.kernels import dispatch
from pcode.problems.privacy import PrivateGradient

GENERATOR = torch.Generator().manual_seed(0)
INPUTS, LABELS = torch.randn(40, 5, generator=GENERATOR).double(), torch.randint(3, (40,), generator=GENERATOR)
BARE = {"dtype": "float64", "momentum_factor": 0, "weight_decay": 0, "stop_criteria": "iteration", "skip_eval": True}


def network(activation=nn.Tanh):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 4, bias=False), activation(), nn.Linear(4, 3)).double()


def epsilon(*history):
    accountant = RDPAccountant()
    accountant.history = list(history)
    return accountant.get_epsilon(1e-5)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("engine", ["stacked", "batched", "module"])
def test_clipping_equals_opacus_and_the_penalty_follows(engine, monkeypatch):
    if engine == "batched":
        monkeypatch.setattr(dispatch, "TUNED_DEVICES", set())
    model, penalty = network(), (lambda m: m[0].weight.square().sum()) if engine == "module" else None
    problem = pcode.Problem(model, F.cross_entropy, (INPUTS, LABELS), penalty=penalty)
    flags = {"num_iterations": 3, "lr": 0.3, "true_gradient": True, "weight_decay": 0.1}
    ours = pcode.run(problem=problem, dp_clip=1.2, dp_noise_multiplier=0, **BARE | flags)
    wrapped = GradSampleModule(model := copy.deepcopy(model))
    groups = [
        {"params": model[0].parameters(), "weight_decay": 2.1 if penalty else 0.1},
        {"params": model[2].parameters()},
    ]
    optimizer = DPOptimizer(
        torch.optim.SGD(groups, 0.3, weight_decay=0.1), noise_multiplier=0, max_grad_norm=1.2, expected_batch_size=40
    )
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(wrapped(INPUTS), LABELS).backward()
        optimizer.step()
    assert torch.allclose(ours.parameters[0], parameters_to_vector(model.parameters()), atol=1e-6)
    assert ours.metrics.epsilon.iloc[0] == 0 and ours.metrics.epsilon.iloc[-1] == np.inf


def test_every_engine_and_any_width_of_padding_give_one_gradient(monkeypatch):
    def run(model):
        problem = pcode.Problem(model, F.cross_entropy, [(INPUTS[:25], LABELS[:25]), (INPUTS[25:], LABELS[25:])])
        return pcode.run(problem=problem, dp_clip=1.2, batch_size=3, num_iterations=40, lr=0.1, **BARE).parameters

    stacked, by_autograd, build = run(network()), network(), PrivateGradient.__post_init__
    by_autograd.append(nn.Identity())
    assert torch.allclose(run(by_autograd), stacked)
    monkeypatch.setattr(PrivateGradient, "__post_init__", lambda self: build(self) or setattr(self, "_width", 2))
    assert torch.allclose(run(network()), stacked)
    monkeypatch.setattr(dispatch, "TUNED_DEVICES", set())
    assert torch.allclose(run(network()), stacked)


def recorded(register, count, **flags):
    """Two calls in each step, where sample j has the gradient e_j."""
    found = []

    class Recording(pcode.Algorithm):
        def step(self, x, gradient, lr):
            found.append(torch.stack([gradient(x), gradient(x)]))

    model = nn.Linear(20, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    problem = pcode.Problem(model, F.mse_loss, (torch.eye(20).double(), -torch.ones(20).double()))
    name = register(pcode.algorithms, Recording)
    result = pcode.run(problem=problem, optimizer=name, batch_size=2, dp_clip=1, num_iterations=count, **BARE | flags)
    return 2 * torch.stack(found), result.metrics.iloc[-1]


def test_each_sample_joins_by_its_own_chance_and_a_batch_may_be_empty(register):
    joined, last = recorded(register, 2000, dp_noise_multiplier=0)
    assert joined[:, 0].equal(joined[:, 1]) and set(joined.unique().tolist()) == {0, 1} and last.samples == joined.sum()
    sizes = joined[:, 0, 0].sum(dim=1).long().clamp(max=5).bincount()
    assert stats.chisquare(sizes, 2000 * np.diff([0, *stats.binom.cdf(range(5), 20, 0.1), 1])).pvalue > 1e-3
    assert stats.chisquare(joined[:, 0, 0].sum(dim=0)).pvalue > 1e-3


def test_each_call_has_new_noise_and_shared_samples_pay_for_every_node(register):
    found, last = recorded(register, 200, dp_noise_multiplier=3, n_nodes=2)
    assert (found[:, 0] - found[:, 1]).std() == pytest.approx(3 * 2**0.5, rel=0.03)
    assert abs(np.corrcoef((found[:, 0] - found[:, 1]).transpose(0, 1).flatten(1))[0, 1]) < 0.06
    assert last.epsilon == pytest.approx(epsilon((3 / 2**0.5, 0.1, 400)))


DIGITS = SMALL | {"partition_data": "random", "batch_size": 36, "lr": 0.5, "dp_clip": 1, "eval_n_points": 1}


def test_accuracy_against_noise():
    flags = DIGITS | {"num_iterations": 300, "momentum_factor": 0, "weight_decay": 0}
    mild, strong = (pcode.run(**flags, dp_noise_multiplier=s).metrics for s in (2, 20))
    assert mild.epsilon.tolist() == pytest.approx([0, 4.58], abs=0.005)
    assert mild.test_top1.iloc[-1] > 87 and strong.test_top1.iloc[-1] < 55


@pytest.mark.parametrize(
    ("flags", "events"),
    [
        ({"optimizer": "gt_hsgd", "momentum_beta": 0.5, "initial_batch_num": 3}, [(1, 4), (2**-0.5, 19)]),
        ({"optimizer": "admm", "inner_steps": 3}, [(1, 60)]),
        ({"optimizer": "all_reduce"}, [(1, 20)]),
        ({"optimizer": "parameter_server", "ps_mode": "sync"}, [(1, 20)]),
        ({"optimizer": "ad_psgd"}, [(1, 20)]),
    ],
)
def test_the_account_follows_the_calls_and_survives_a_resume(flags, events, tmp_path):
    expected = epsilon(*((multiplier, 36 / 359, count) for multiplier, count in events))
    whole = pcode.run(**DIGITS | flags)
    assert whole.metrics.epsilon.iloc[-1] == pytest.approx(expected)
    pcode.run(**DIGITS | flags | {"num_iterations": 7}, out=tmp_path)
    resumed = pcode.run(resume=tmp_path, num_iterations=20)
    assert resumed.metrics.epsilon.iloc[-1] == pytest.approx(expected) and resumed.parameters.equal(whole.parameters)


def test_a_run_can_stop_at_its_budget_of_epsilon():
    metrics = pcode.run(**DIGITS | {"eval_n_points": 20}, target_metric="epsilon", target_value=3).metrics
    assert metrics.epsilon.iloc[-2] < 3 <= metrics.epsilon.iloc[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"optimizer": "gt_saga"}, "without noise"),
        ({"optimizer": "gt_svrg"}, "without noise"),
        ({"sam": True}, "--sam"),
        ({"sampling": "reshuffle"}, "--sampling"),
        ({"reshuffle_per_epoch": True}, "--reshuffle_per_epoch"),
        ({"arch": "mlp"}, "batch norm"),
        ({"arch": "averaging"}, "starts from the data"),
    ],
)
def test_flags_that_would_bypass_it_are_refused(flags, cause):
    with pytest.raises(pcode.InputError, match=cause):
        pcode.run(**DIGITS | flags)


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, z):
        self.seen += z.detach().mean()
        return z


@pytest.mark.parametrize(
    ("activation", "options", "cause"),
    [(Remembers, {}, "carries state"), (nn.Tanh, {"sampler": lambda shard, size, rng: shard}, "sampler")],
)
def test_problems_that_would_bypass_it_are_refused(activation, options, cause):
    with pytest.raises(pcode.InputError, match=cause):
        pcode.run(problem=pcode.Problem(network(activation), F.cross_entropy, (INPUTS, LABELS), **options), dp_clip=1)


@pytest.mark.parametrize("call", ["exact(x)", "value(x)", "hvp(x, x)", "indices", "per_sample(x, [0])"])
def test_calls_that_would_bypass_it_are_refused(call, register):
    class Peeks(pcode.Algorithm):
        def step(self, x, gradient, lr):
            eval(f"gradient.{call}")

    with pytest.raises(pcode.InputError, match="reads the data without noise"):
        pcode.run(**DIGITS, optimizer=register(pcode.algorithms, Peeks))


def test_class_weights_are_said_to_be_lost(caplog):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
    pcode.run(problem=pcode.Problem(network(), loss, (INPUTS, LABELS)), dp_clip=1, num_iterations=1, **BARE)
    assert "all samples count alike" in caplog.text


def test_only_noise_needs_opacus(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert pcode.run(**DIGITS, dp_noise_multiplier=0).status == "finished"
    with pytest.raises(pcode.InputError, match="pip install opacus"):
        pcode.run(**DIGITS)


def test_the_users_logging_is_left_alone():
    code = f"import logging, pcode; pcode.run(**{DIGITS!r}); assert not logging.root.handlers"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
