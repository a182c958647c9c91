"""Attacks, robust aggregators, and scores over the honest nodes."""

import functools
import inspect
from collections import Counter

import numpy as np
import pytest
import torch
from cases import golden, solve
from small_runs import CHOCO, SMALL
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import pcode
from pcode.experiments.check import SETTING
from pcode.network import byzantine
from pcode.training.api import prepare

DENSE7 = golden("problem_classes")["problems"]["dense7"]
START = np.random.default_rng(0).normal(size=(7, 4))
STILL = {"lr": 0, "initial": START, "byzantine_ids": [2, 5]}
HONEST = [0, 1, 3, 4, 6]
ROBUST = ["clipped_gossip", "trimmed_mean", "median"]


@pytest.mark.parametrize("attack", ["sign_flip", "gaussian", "alie", "ipm", "dissensus"])
def test_robust_aggregators_learn_where_the_mean_does_not(attack):
    flags = SMALL | {"n_nodes": 12, "graph_topology": "exponential", "partition_data": "random", "num_iterations": 200}
    flags |= {"byzantine_ids": "0,5", "attack": attack, "attack_strength": 10, "trim_count": 2, "eval_n_points": 1}
    plain = pcode.run(**flags, aggregator="mean")
    assert plain.status == "diverged" or plain.metrics.mean_test_top1.iloc[-1] < 70
    for aggregator in ROBUST:
        assert pcode.run(**flags, aggregator=aggregator).metrics.mean_test_top1.iloc[-1] > 92, aggregator


def test_under_dissensus_an_attackers_neighbours_never_move():
    victims = [i for i in HONEST if DENSE7["W"][i][2] or DENSE7["W"][i][5]]
    moved = np.abs(solve(DENSE7, 20, attack="dissensus", **STILL).parameters.numpy() - START).max(axis=1)
    assert victims and moved[victims].max() < 1e-12 < moved[[2, 5]].min()


@pytest.mark.parametrize("flags", [{}, {"optimizer": "diging", "edge_fraction": 1}], ids=["rows", "links"])
def test_gaussian_noise_differs_on_each_link_and_costs_no_bits(flags):
    flags = SMALL | flags | {"lr": 0, "num_iterations": 1}
    attacked, plain = pcode.run(**flags, byzantine_ids=1, attack="gaussian", attack_strength=3), pcode.run(**flags)
    noise = attacked.parameters - plain.parameters
    assert (
        noise.std(dim=1).tolist() == pytest.approx([1, 0, 1, 0], abs=0.1) and abs(np.corrcoef(noise[::2])[0, 1]) < 0.15
    )
    assert attacked.metrics.bits_transmitted.equals(plain.metrics.bits_transmitted)


@pytest.mark.parametrize("aggregator", ROBUST)
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e38])
def test_rows_that_are_not_finite_do_no_harm(aggregator, value, register):
    def absurd(sent):
        return torch.full_like(sent, value)

    flags = {"graph_topology": "complete", "byzantine_ids": [0], "attack": register(pcode.attacks, absurd)}
    result = pcode.run(**SMALL | flags, aggregator=aggregator)
    assert result.status == "finished" and result.metrics.worst_train_loss.iloc[-1] < 2.3


def test_scores_models_and_divergence_ignore_the_attackers(tmp_path):
    generator = torch.Generator().manual_seed(0)
    shards = [(torch.randn(9, 3, generator=generator), torch.randn(9, generator=generator)) for _ in range(4)]
    shards[1] = 1e4 * shards[1][0], shards[1][1]
    flags = {"lr": 0.05, "num_epochs": 40, "eval_n_points": 1, "local_step": 1000, "graph_topology": "ring"}
    model, honest = nn.Linear(3, 1), [0, 2, 3]
    attack = {"byzantine_ids": [1], "attack": "ipm", "out": tmp_path}
    attacked = pcode.run(problem=pcode.Problem(model, F.mse_loss, shards), **flags, **attack)
    alone = pcode.run(problem=pcode.Problem(model, F.mse_loss, [shards[i] for i in honest]), **flags)
    assert attacked.status == "finished" and not attacked.parameters[1].isfinite().any()
    scores = list(alone.metrics.columns[8:].drop("scoring_time"))
    assert "suboptimality" in scores and np.allclose(attacked.metrics[scores], alone.metrics[scores], atol=1e-6)
    for average in (attacked.model(), pcode.load_model(tmp_path, into=nn.Linear(3, 1))):
        assert torch.allclose(parameters_to_vector(average.parameters()), alone.parameters.mean(dim=0))


@pytest.mark.parametrize("as_set", [lambda pair: pair, lambda pair: torch.utils.data.StackDataset(*pair)])
def test_an_attacker_learns_the_flipped_labels_even_of_shared_samples(as_set):
    labels = torch.arange(30) % 3
    problem = pcode.Problem(nn.Linear(3, 3), F.cross_entropy, as_set((torch.eye(3)[labels], labels)))
    result = pcode.run(problem=problem, n_nodes=3, lr=0.5, local_step=1000, byzantine_ids=1, attack="label_flip")
    guesses = [result.model(node)(torch.eye(3)).argmax(dim=1).tolist() for node in range(3)]
    assert guesses == [[0, 1, 2], [2, 1, 0], [0, 1, 2]] and result.metrics.worst_train_top1.iloc[-1] == 100


def test_a_users_aggregator_may_have_flags(register):
    def timid(own, heard, caution: float = 0.5):
        return torch.lerp(heard.mean(dim=0), own, caution)

    x = solve(DENSE7, 3, lr=0, initial=START, aggregator=register(pcode.aggregators, timid), caution=1).parameters
    assert np.allclose(x, START)


def as_a_users(part):
    def wrapper(**arguments):
        return part(**arguments)

    wrapper.__signature__ = inspect.signature(part)
    return wrapper


@pytest.mark.parametrize("graph", ["complete", "barbell"])
@pytest.mark.parametrize("aggregator", ["mean", *ROBUST])
@pytest.mark.parametrize("attack", ["sign_flip", "gaussian", "alie", "ipm", "dissensus"])
def test_reading_in_stacks_equals_reading_node_by_node(attack, aggregator, graph, register, monkeypatch):
    flags = SMALL | CHOCO | {"n_nodes": 10, "graph_topology": graph, "dtype": "float64", "num_iterations": 3}
    flags |= {"byzantine_ids": [0, 4, 5], "skip_eval": True}
    stacked = pcode.run(**flags, attack=attack, aggregator=aggregator).parameters
    monkeypatch.setattr(byzantine, "MOST_ENTRIES", 1)
    assert pcode.run(**flags, attack=attack, aggregator=aggregator).parameters.equal(stacked)
    for registry, name in ((pcode.attacks, attack), (pcode.aggregators, aggregator)):
        flags[registry.flag] = register(registry, as_a_users(registry[name]))
    torch.testing.assert_close(pcode.run(**flags).parameters, stacked, rtol=0, atol=1e-13)


def test_every_method_is_refused_before_the_run_or_feels_the_attack():
    attacks = [{"attack": "gaussian"}, {"attack": "alie"}, {"attack": "label_flip", "aggregator": "median"}]
    accepted = Counter()
    for method, name in {pcode.algorithms[name]: name for name in pcode.algorithms}.items():
        for example in method.examples:
            plain = SETTING | example | {"optimizer": name, "num_iterations": 8, "skip_eval": True}
            unharmed = functools.cache(functools.partial(pcode.run, **plain))
            for flags in attacks:
                try:
                    prepare(attacked := plain | flags | {"byzantine_ids": [1, 4]})
                except pcode.InputError as error:
                    assert "attack" in str(error) or "aggregator" in str(error), name
                    continue
                assert not pcode.run(**attacked).parameters.equal(unharmed().parameters), (name, flags)
                accepted[flags["attack"]] += 1
    assert all(accepted[flags["attack"]] > 25 for flags in attacks)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"byzantine_ids": [1]}, "needs an --attack"),
        ({"attack": "ipm"}, "needs --byzantine_ids"),
        ({"attack": "ipm", "byzantine_ids": [4]}, "the last is 3"),
        ({"attack": "ipm", "byzantine_ids": [1, 1]}, "twice"),
        ({"attack": "ipm", "byzantine_ids": range(4)}, "no honest node"),
        ({"attack": "ipn", "byzantine_ids": [1]}, "Did you mean ipm"),
        ({"aggregator": "median", "optimizer": "all_reduce"}, "not support a robust --aggregator"),
        ({"aggregator": "median", "optimizer": "cp_sgd"}, "not support a robust --aggregator"),
        ({"attack": "ipm", "byzantine_ids": [1], "optimizer": "fspda"}, "whole neighbourhood"),
        ({"attack": "label_flip", "byzantine_ids": [1], "optimizer": "ad_psgd"}, "not support attacks"),
    ],
)
def test_refusals(flags, cause):
    with pytest.raises(pcode.InputError, match=cause):
        prepare(SMALL | flags)


def test_a_users_algorithm_is_refused_at_the_call_that_would_escape(register):
    class Averages(pcode.Algorithm):
        def step(self, x, gradient, lr):
            x -= lr * self.network.average(gradient(x))

    with pytest.raises(pcode.InputError, match="takes no attack"):
        pcode.run(**SMALL, optimizer=register(pcode.algorithms, Averages), byzantine_ids=[1], attack="ipm")


def test_warnings(caplog):
    pcode.run(**SMALL, optimizer="nids", aggregator="median", byzantine_ids=[0, 2], attack="ipm")
    assert "loses its exact limit" in caplog.text and "honest nodes are not connected" in caplog.text


def test_an_attack_may_work_in_place(register):
    def in_place(own):
        return own.neg_()

    def apart(own):
        return -own

    one, two = (pcode.run(**SMALL, byzantine_ids=[1], attack=register(pcode.attacks, f)) for f in (in_place, apart))
    assert one.parameters.equal(two.parameters)
