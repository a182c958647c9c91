"""Any module with all nodes in one pass, against the loop over nodes."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from own_modules import Custom, changed, mlp, with_norm
from small_runs import SMALL, untimed
from test_blocks import LATE_LINES, MyChoco, plan_of, together
from torch import nn
from torch.nn import functional as F

import pcode
from pcode.problems.engines import batched
from pcode.problems.engines import passes as common_passes
from pcode.problems.engines.batched import BatchedEngine
from pcode.training import checkpointer, loop
from pcode.training.grouping import runs_that_fit

X = torch.randn(45, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
TOKENS = torch.arange(135).view(45, 3) % 7 + 1
TOKENS[40:, 2] = 0  # The check does not meet the padding.
FLAGS = {"n_nodes": 4, "graph_topology": "ring", "batch_size": 4, "lr": 0.1, "dtype": "float64", "threads": 1}
FLAGS |= {"stop_criteria": "iteration", "num_iterations": 7, "eval_n_points": 1, "eval_worst": True, "eval_grad": True}
FLAGS |= {"partition_data": "random"}


def problem_of(make, loss=F.cross_entropy, train=(X, Y), **more):
    torch.manual_seed(1)
    return pcode.Problem(make(), loss, train, **more)


def layers(*parts):
    return lambda: nn.Sequential(nn.Linear(4, 16), *(part() for part in parts), nn.Flatten(), nn.Linear(16, 2))


def through(function, **parts):
    return lambda: Custom(lambda self, x: self.out(function(self, self.first(x))), **parts)


def following(self, h):
    self.mean = 0.9 * self.mean + 0.1 * h.detach().mean(0)
    return h - self.mean


def clipping_later(self, h):
    if h.requires_grad:
        h.register_hook(lambda slope: slope.clamp(-0.08, 0.08))
    return h


def masked(outputs, targets):
    return (F.cross_entropy(outputs, targets, reduction="none") * targets).sum() / targets.sum()


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return {"x": X[index] + 0.1 * torch.randn(4) + 0.1 * random.random(), "labels": Y[index]}


def padded(samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    return F.pad(inputs, (0, int(targets.sum()))), targets


def small_penalty(model):
    return 1e-5 * sum(each.square().sum() for each in model.parameters() if each.requires_grad) + torch.zeros(())


def embedding(**options):
    return lambda: nn.Sequential(nn.Embedding(8, 2, **options), nn.Flatten(), nn.Linear(6, 2))


IN_ONE_PASS = {
    "layer norm": {"make": layers(lambda: nn.LayerNorm(16), nn.GELU)},
    "batch norm": {"make": with_norm},
    "dropout": {"make": layers(nn.Dropout, nn.Tanh, lambda: nn.Dropout(0.2))},
    "noise": {"make": through(lambda self, h: h + torch.randn_like(h) * torch.rand(4, dtype=h.dtype, device=h.device))},
    "convolutions": {
        "make": layers(
            lambda: nn.Unflatten(1, (1, 4, 4)),
            pcode.models.layers.ChannelsLast,
            lambda: nn.Conv2d(1, 4, 3, padding=1),
            lambda: nn.BatchNorm2d(4),
            nn.Dropout2d,
            lambda: nn.MaxPool2d(2),
            nn.Dropout,
        )
    },
    "dropout of a transposed tensor": {"make": through(lambda self, h: F.dropout(h.T, 0.5, self.training).T)},
    "attention": {
        "make": layers(lambda: nn.Unflatten(1, (4, 4)), lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    },
    "padded embedding": {"make": embedding(padding_idx=0), "train": (TOKENS, Y)},
    "sparse embedding": {"make": embedding(sparse=True), "train": (TOKENS, Y)},
    "replaced buffer": {"make": through(following, buffers={"mean": torch.zeros(4)})},
    "own loss": {"make": mlp, "loss": lambda outputs, targets: F.huber_loss(outputs[:, 0], targets.to(outputs))},
    "summed loss": {"make": mlp, "loss": nn.CrossEntropyLoss(reduction="sum")},
    "batches with no target": {"make": mlp, "loss": nn.CrossEntropyLoss(ignore_index=0)},
    "ignored targets": {"make": mlp, "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]), ignore_index=0)},
    "masked loss": {"make": mlp, "loss": masked, "loss_weight": torch.sum, "penalty": lambda m: m[0].bias.norm()},
    "penalty": {"make": mlp, "penalty": lambda model: 0.1 * model[0].weight.abs().sum()},
    "random Dataset": {"make": through(lambda self, h: F.dropout(h, 0.5, self.training)), "train": Jittered()},
    "sampler": {
        "make": mlp,
        "sampler": lambda shard, size, rng: [v[rng.permutation(11)[:1].repeat(size)] for v in shard],
    },
}
NODE_BY_NODE = {
    "branch on values": {"make": through(lambda self, h: h if h.mean() > 0 else -h)},
    "Python's generator": {"make": through(lambda self, h: h * random.random())},
    "NumPy's generator": {"make": through(lambda self, h: h * np.random.rand())},
    "other random numbers": {"make": through(lambda self, h: h[:, torch.randperm(4)])},
    "hook that acts later": {"make": through(clipping_later)},
    "inner gradient": {"make": through(lambda self, h: h + torch.func.grad(lambda v: v.sin().sum())(h))},
    "kept activation": {"make": through(lambda self, h: self.seen.append(h) or h, seen=[])},
    "small term that vmap would drop": {"make": mlp, "penalty": small_penalty},
    "embedding scaled by frequency": {"make": embedding(scale_grad_by_freq=True), "train": (TOKENS, Y)},
    "cumulative batch norm": {"make": layers(lambda: nn.BatchNorm1d(16, momentum=None))},
    "batches of unlike shapes": {
        "make": lambda: Custom(lambda self, x: self.out(self.first(x[:, :4]))),
        "collate_fn": padded,
    },
}


@pytest.fixture(autouse=True)
def few_rows_suffice(monkeypatch):
    monkeypatch.setattr(batched, "CPU_ROWS", (2, 2))


@pytest.fixture
def passes(monkeypatch):
    """The rows of each common pass that training has made."""
    rows, attempt = [], BatchedEngine._attempt

    def counting(engine, task, work, *arguments):
        has_worked = attempt(engine, task, work, *arguments)
        if has_worked and arguments and isinstance(request := arguments[0], batched.Request):
            rows.append(len(request.group.sources) * request.group.n_nodes)
        return has_worked

    monkeypatch.setattr(BatchedEngine, "_attempt", counting)
    return rows


def assert_alike(found, wanted):
    assert found.status == wanted.status
    if wanted.status == "finished":
        torch.testing.assert_close(found.parameters, wanted.parameters, rtol=0, atol=1e-10)
        pd.testing.assert_frame_equal(untimed(found.metrics), untimed(wanted.metrics), rtol=1e-8, atol=1e-10)
        torch.testing.assert_close(found.model(1).state_dict(), wanted.model(1).state_dict())


@pytest.mark.parametrize("kind", IN_ONE_PASS | NODE_BY_NODE)
def test_a_module_gets_the_results_of_the_loop_in_one_pass_or_is_left_to_it(kind, passes):
    flags = FLAGS | {"problem": problem_of(**(IN_ONE_PASS | NODE_BY_NODE)[kind]), "buffers": "local"}
    wanted = pcode.run(**flags, batch_nodes=False)
    assert wanted.status == "finished" and not passes
    found = pcode.run(**flags)
    assert len(passes) == (7 if kind in IN_ONE_PASS else 0)
    torch.testing.assert_close(found.parameters, wanted.parameters, rtol=0, atol=1e-10)
    pd.testing.assert_frame_equal(untimed(found.metrics), untimed(wanted.metrics), rtol=1e-8, atol=1e-10)


def test_a_path_that_the_check_has_not_seen_goes_to_the_loop_from_then_on(passes):
    make = through(lambda self, h: self.norm(h) * (h.abs().max().item() if len(h) == 3 else 1))
    flags = FLAGS | {"problem": problem_of(changed(make, lambda m: setattr(m, "norm", nn.BatchNorm1d(4))))}
    assert_alike(pcode.run(**flags, buffers="local"), pcode.run(**flags, buffers="local", batch_nodes=False))
    assert passes == [4, 4]


def test_an_id_beyond_an_embedding_does_not_read_another_nodes_table():
    tokens = TOKENS[:44].clone()
    tokens[10, 0] = 8
    problem = problem_of(embedding(), train=list(zip(tokens.split(11), Y[:44].split(11), strict=True)))
    with pytest.raises(IndexError):
        pcode.run(**FLAGS | {"problem": problem, "partition_data": None, "skip_eval": True, "eval_worst": False})


def test_asking_for_one_pass_says_why_it_cannot_be(caplog):
    pcode.run(**FLAGS, problem=problem_of(**NODE_BY_NODE["Python's generator"]), batch_nodes=True)
    assert "one after another, since the model draws from NumPy's or Python's random generator" in caplog.text


@pytest.mark.parametrize(
    "flags",
    [
        {"dp_clip": 0.5, "dp_seed": 0, "eval_grad": False},
        {"optimizer": "gt_saga", "batch_size": 2},
        {"true_gradient": True, "batch_size": None},
        {"partition_data": "dirichlet", "batch_size": 3, "sam": True},
    ],
    ids=str,
)
def test_other_ways_to_ask_for_gradients(flags, passes, monkeypatch):
    monkeypatch.setattr(common_passes, "CPU_PASS", 3000)
    flags = {name: value for name, value in (FLAGS | flags).items() if value is not None}
    flags["problem"] = problem_of(**IN_ONE_PASS["dropout"])
    assert_alike(pcode.run(**flags), pcode.run(**flags, batch_nodes=False))
    assert passes


def assert_in_block_as_by_the_loop(cases):
    results, sizes = together([plan_of(flags) for flags in cases])
    for found, flags in zip(results, cases, strict=True):
        assert_alike(found, pcode.run(**flags, batch_nodes=False))
    return sizes


def varied(flags, rates=(0.1, 0.05, 0.2, 0.15)):
    return [flags | {"lr": lr, "manual_seed": number // 2} for number, lr in enumerate(rates)]


@pytest.mark.parametrize("buffers", ["local", "fresh"])
@pytest.mark.parametrize("rows_in_a_pass", [5, 99])
def test_each_run_of_a_block_has_its_own_buffers_and_dropout(buffers, rows_in_a_pass, monkeypatch, passes):
    monkeypatch.setattr(loop, "WORTH_REGROUPING", 1)
    monkeypatch.setattr(BatchedEngine, "_rows_in_a_pass", lambda *_: rows_in_a_pass)
    monkeypatch.setattr(BatchedEngine, "most_runs", lambda _: 4)
    flags = FLAGS | {"problem": problem_of(layers(lambda: nn.BatchNorm1d(16), nn.Dropout)), "buffers": buffers}
    assert assert_in_block_as_by_the_loop(varied(flags | {"num_iterations": 22}, (0.1, 1e30, 0.2, 0.15))) == [4] * 4
    assert {16, 12} <= set(passes)


@pytest.mark.parametrize(
    ("make", "staying"),
    [
        (with_norm, 4),
        (changed(with_norm, lambda model: model[1].running_mean.normal_()), 4),
        (changed(mlp, lambda model: model[0].requires_grad_(False)), 2),
        (lambda: through(lambda self, h: h * self.scale, scale=1 + 1e-9 * random.random())(), 2),
        (lambda: through(lambda self, h, scale=torch.rand(4): h * scale)(), 2),  # noqa: B008
    ],
)
def test_seeds_share_a_block_only_if_their_models_differ_in_weights_and_buffers_alone(make, staying, register):
    flags = FLAGS | {"arch": register(pcode.models, lambda: make()), "data": "synthetic_heterogeneous", "data_dim": 4}
    flags |= {"num_classes": 2, "num_train_samples": 48, "buffers": "local"}
    del flags["partition_data"]
    assert assert_in_block_as_by_the_loop(varied(flags)) == [staying] * 4


def test_an_interrupted_block_keeps_each_runs_buffers(tmp_path, monkeypatch):
    flags = FLAGS | {"problem": problem_of(with_norm), "buffers": "local", "checkpoint_every": 3}
    plans, paths, save = list(map(plan_of, varied(flags))), [tmp_path / name for name in "abcd"], checkpointer.save

    def save_until_step_6(run, folder):
        if run.step == 6:
            raise KeyboardInterrupt
        save(run, folder)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpointer, "save", save_until_step_6)
        together(plans, paths)
    for found, wanted in zip(together(plans, paths)[0], together(plans)[0], strict=True):
        assert_alike(found, wanted)


class Curved(pcode.Algorithm):
    def step(self, x, gradient, lr):
        u = gradient(x)
        x -= lr * (u - 0.1 * gradient.hvp(x, u)) / (1 + gradient.value(x))[:, None]
        x.copy_(self.network.average(x))


def test_hessian_products_keep_a_block_together(register, passes):
    name = register(pcode.algorithms, Curved)
    for kind in ("attention", "penalty"):
        flags = FLAGS | {"optimizer": name, "problem": problem_of(**IN_ONE_PASS[kind]), "num_iterations": 2}
        assert assert_in_block_as_by_the_loop(varied(flags)) == [4] * 4
    assert passes == [16] * 12
    cases = varied(SMALL | {"optimizer": name, "num_iterations": 2, "eval_n_points": 1})
    results, sizes = together([plan_of(flags) for flags in cases])
    assert sizes == [4] * 4 and results[2].parameters.equal(pcode.run(**cases[2]).parameters)


LINES = {name: LATE_LINES[name] for name in ("average", "number of rows", "own draws")}
LINES["barely"] = (1, lambda s, x, lr: x.mul_(1 - 1e-6 / len(x)))
LINES["in the gradient's point"] = (1, lambda s, x, lr: x.sub_(s.gradient(x * (1 - 1 / len(x))), alpha=0.01))


@pytest.mark.parametrize("line", LINES)
def test_rounding_neither_splits_a_users_method_nor_hides_that_it_mixes_runs(line, register, monkeypatch):
    class Method(MyChoco):
        late = LINES[line][1]

        def step(self, x, gradient, lr):
            self.gradient = gradient
            super().step(x, gradient, lr)

    differentiate = common_passes._differentiate
    monkeypatch.setattr(
        common_passes, "_differentiate", lambda *given: (out := differentiate(*given)).mul_(1 + 1e-7 * (len(out) > 4))
    )
    flags = FLAGS | {"optimizer": register(pcode.algorithms, Method), "comm_op": "sign", "num_iterations": 23}
    flags |= {"problem": problem_of(**IN_ONE_PASS["layer norm"]), "dtype": "float32", "batch_size": 16}
    assert together([plan_of(each) for each in varied(flags)])[1] == [LINES[line][0]] * 4


def test_built_in_dense_networks_and_large_models_stay_with_the_loop_on_a_cpu(passes):
    flags = SMALL | {"arch": "mlp", "mlp_hidden": 8, "num_iterations": 1, "eval_n_points": 1}
    pcode.run(**flags)
    large = FLAGS | {"problem": problem_of(lambda: nn.Sequential(nn.Linear(4, 2**16), nn.ELU(), nn.Linear(2**16, 2)))}
    pcode.run(**large | {"num_iterations": 1, "eval_subset": 2})
    assert not passes and runs_that_fit(plan_of(flags)) == runs_that_fit(plan_of(large)) == 1
    pcode.run(**flags, batch_nodes=True)
    assert passes


def test_activations_bound_the_runs_of_a_block():
    problem = problem_of(layers(nn.ELU), train=(X.repeat(100, 1), Y.repeat(100)))
    small, large = (runs_that_fit(plan_of(FLAGS | {"problem": problem, "batch_size": size})) for size in (4, 1000))
    assert 1 < large < small
