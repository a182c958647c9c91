"""What runs report and hand over under default settings."""

import json
from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from small_runs import SMALL, TIMES
from torch import nn
from torch.nn import functional as F

import pcode
from pcode.datasets import datasets
from pcode.training import devices

STEPS = {"stop_criteria": "iteration", "eval_n_points": 1, "momentum_factor": 0, "weight_decay": 0}
NORMED = SMALL | {"arch": "mlp", "mlp_hidden": 8, "num_iterations": 6, "eval_grad": False}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("flags", [{"local_optimizer": "adamw"}, {"local_optimizer": "muon"}, {"optimizer": "demo"}])
def test_decoupled_decay_is_no_part_of_the_objective(flags):
    metrics = pcode.run(**SMALL | flags | {"weight_decay": 0.1, "num_iterations": 2}).metrics
    assert metrics.mean_test_objective.equals(metrics.mean_test_loss)


@pytest.mark.parametrize(
    ("sizes", "is_list"), [((200, 10, 10, 10), True), ((3, 3, 2, 2), False), ((101, 101, 100, 100), False)]
)
def test_every_node_weighs_the_same_in_the_objective(sizes, is_list, caplog):
    inputs = torch.randn(sum(sizes), 3)
    targets = inputs.sum(1, keepdim=True) * torch.where(torch.arange(len(inputs)) < sizes[0], 1, -1)[:, None]
    shards = list(zip(inputs.split(sizes), targets.split(sizes), strict=True))
    problem = pcode.Problem(nn.Linear(3, 1), nn.MSELoss(), shards if is_list else (inputs, targets))
    flags = {"optimizer": "all_reduce", "n_nodes": 4, "true_gradient": True, "lr": 0.2, "num_iterations": 300}
    result = pcode.run(problem=problem, **STEPS, **flags, **({} if is_list else {"partition_data": "random"}))
    last, model = result.metrics.iloc[-1], result.model()
    assert last.train_grad_norm < 1e-5 and "far above" not in caplog.text
    if is_list:
        assert last.train_objective == pytest.approx(np.mean([F.mse_loss(model(x), y).item() for x, y in shards]))


def assert_has_statistics_of_all_data(model):
    found = {name: values.clone() for name, values in model.named_buffers() if values.is_floating_point()}
    train = datasets.build("digits", {}).train
    torch.optim.swa_utils.update_bn([train.take(np.arange(len(train)))[0].float()], model)
    assert found
    for name, values in found.items():
        torch.testing.assert_close(values, model.get_buffer(name), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("node", [None, 2])
def test_users_get_the_model_that_was_scored_with_fresh_statistics(node, tmp_path):
    result = pcode.run(**NORMED, out=tmp_path, save_model=True)
    if node is None:
        test = datasets.build("digits", {}).test
        inputs, targets = test.take(np.arange(len(test)))
        loss = F.cross_entropy(result.model()(inputs.float()), targets).item()
        assert result.metrics.test_loss.iloc[-1] == pytest.approx(loss, rel=1e-5)
    assert_has_statistics_of_all_data(result.model(node))
    assert_has_statistics_of_all_data(pcode.load_model(tmp_path, node))
    assert_has_statistics_of_all_data(pcode.load_model(tmp_path, node, into=result.model(0)))
    assert_has_statistics_of_all_data(pcode.load_model(tmp_path, node, model_dir=tmp_path / "models"))


def test_equal_models_score_alike_unless_buffers_are_local_and_train_alike_either_way():
    fresh, local = (pcode.run(**NORMED, optimizer="all_reduce", **flags) for flags in ({}, {"buffers": "local"}))
    assert fresh.metrics.worst_test_loss.equals(fresh.metrics.test_loss)
    assert local.metrics.worst_test_loss.iloc[-1] > local.metrics.mean_test_loss.iloc[-1]
    assert torch.equal(fresh.parameters, local.parameters)


def test_a_frozen_batch_norm_keeps_its_statistics():
    model = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Linear(3, 1))
    problem = pcode.Problem(model, nn.MSELoss(), (5 + torch.randn(8, 3), torch.randn(8, 1)))
    assert not pcode.run(problem=problem, **STEPS, num_iterations=2).model()[0].running_mean.any()


@pytest.mark.slow
def test_fresh_statistics_do_not_depend_on_the_ranks(tmp_path):
    one, two = (pcode.run(**NORMED, processes=count, out=tmp_path / str(count)) for count in (1, 2))
    np.testing.assert_allclose(one.metrics.drop(columns=TIMES), two.metrics.drop(columns=TIMES), rtol=1e-5)
    assert_has_statistics_of_all_data(pcode.load_model(tmp_path / "2"))
    assert_has_statistics_of_all_data(pcode.load_model(tmp_path / "2", 3))


@pytest.mark.parametrize(
    ("lr", "status", "most_steps"), [(0, "finished", 400), (1e-3, "finished", 400), (1.2, "diverged", 60)]
)
@pytest.mark.parametrize("optimizer", ["sgd", "parameter_server"])
def test_a_hard_batch_is_no_divergence_but_growth_is_caught_early(optimizer, lr, status, most_steps):
    targets = torch.ones(40, 1).index_fill_(0, torch.arange(0, 40, 8), 1e4)
    problem = pcode.Problem(nn.Linear(1, 1, bias=False), nn.MSELoss(), (torch.ones(40, 1), targets))
    result = pcode.run(problem=problem, **STEPS, optimizer=optimizer, lr=lr, batch_size=1, num_iterations=400)
    assert result.status == status and result.metrics.iteration.iloc[-1] <= most_steps


class WithFurtherTerm(nn.Embedding):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids)
        loss = F.cross_entropy(logits.mT, labels)
        loss += 0.1 * logits.logsumexp(-1).square().mean()
        return {"logits": logits, "loss": loss}


def test_perplexity_leaves_out_a_term_that_is_added_in_place():
    words, labels = torch.randint(10, (2, 8, 5))
    problem = pcode.Problem(WithFurtherTerm(10, 10), None, {"input_ids": words, "labels": labels})
    result = pcode.run(problem=problem, **STEPS, num_iterations=1)
    right = F.cross_entropy(result.model()(words, labels)["logits"].mT, labels).exp().item()
    assert result.metrics.train_ppl.iloc[-1] == pytest.approx(right, rel=1e-5)


class Squeezed(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


@pytest.mark.parametrize(("count", "flags"), [(8, {}), (257, {}), (3, {"micro_batch_size": 2})])
@pytest.mark.parametrize("outputs", [1, 4])
def test_a_model_may_end_in_squeeze(outputs, count, flags):
    model, inputs, targets = Squeezed(3, outputs), torch.randn(count, 3), torch.randint(2, (count,))
    loss, targets = (nn.BCEWithLogitsLoss(), targets.float()) if outputs == 1 else (nn.CrossEntropyLoss(), targets)
    before = loss(model(inputs), targets)
    steps = zip(model.parameters(), torch.autograd.grad(before, list(model.parameters())), strict=True)
    problem = pcode.Problem(model, loss, (inputs, targets))
    result = pcode.run(problem=problem, **STEPS, **flags, lr=0.1, batch_size=count, num_iterations=1)
    torch.testing.assert_close(result.parameters[0], torch.cat([(p - 0.1 * g).flatten() for p, g in steps]).detach())
    assert result.metrics.train_loss[0] == pytest.approx(before.item(), rel=1e-5)


@pytest.mark.parametrize("tf32", [False, True])
def test_a_model_may_use_the_older_switches_on_a_gpu(tf32, request):
    for owner, name, _ in devices._gpu_modes(tf32):
        request.addfinalizer(partial(setattr, owner, name, getattr(owner, name)))
    for mode in devices._gpu_modes(tf32):
        setattr(*mode)
    with torch.backends.cudnn.flags(enabled=False):
        assert torch.get_float32_matmul_precision() == ("high" if tf32 else "highest")
    assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == tf32


class SqueezedWithLoss(nn.Linear):
    loss = None

    def forward(self, x, y):
        return self.loss(super().forward(x).squeeze(), y)


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss(), nn.BCEWithLogitsLoss(reduction="sum"), nn.CrossEntropyLoss()])
def test_a_model_with_its_own_loss_may_squeeze(loss):
    is_binary = isinstance(loss, nn.BCEWithLogitsLoss)
    model, inputs, targets = SqueezedWithLoss(3, 1 if is_binary else 4), torch.randn(3, 3), torch.tensor([0, 1, 1])
    vars(model)["loss"], targets = loss, targets.float() if is_binary else targets
    steps = zip(model.parameters(), torch.autograd.grad(model(inputs, targets), list(model.parameters())), strict=True)
    problem = pcode.Problem(model, None, (inputs, targets))
    result = pcode.run(problem=problem, **STEPS, lr=0.1, batch_size=3, micro_batch_size=2, num_iterations=1)
    torch.testing.assert_close(result.parameters[0], torch.cat([(p - 0.1 * g).flatten() for p, g in steps]).detach())


@pytest.mark.parametrize(("flags", "dtype"), [({}, torch.float64), ({"dtype": "float32"}, torch.float32)])
def test_a_model_in_float64_trains_in_float64(flags, dtype):
    problem = pcode.Problem(nn.Linear(3, 1).double(), nn.MSELoss(), (torch.randn(4, 3), torch.randn(4, 1)))
    assert pcode.run(problem=problem, **STEPS, **flags, batch_size=2, num_iterations=1).parameters.dtype == dtype


@pytest.mark.parametrize("is_file", [True, False])
def test_a_run_that_began_without_its_link_weights_resumes_without_them(is_file, tmp_path, monkeypatch):
    graph = nx.from_numpy_array(0.7 * np.eye(3) + 0.1)
    nx.write_edgelist(graph, path := tmp_path / "weighted.edges")
    flags = SMALL | {"n_nodes": 3, "graph_topology": str(path) if is_file else graph}
    with monkeypatch.context() as former:
        former.setattr("pcode.topology.convert.weights_of", lambda nodes, links: None)
        unbroken = pcode.run(**flags | {"num_iterations": 6})
        pcode.run(**flags | {"num_iterations": 2}, out=tmp_path / "run")
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["has_ledger"]  # The first releases' records are known by its absence.
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    for steps in (4, 6):
        resumed = pcode.run(resume=tmp_path / "run", graph_topology=flags["graph_topology"], num_iterations=steps)
    assert torch.equal(resumed.parameters, unbroken.parameters)
    assert not torch.equal(pcode.run(**flags | {"num_iterations": 6}).parameters, unbroken.parameters)
