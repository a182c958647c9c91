"""A user's module trains as it does in plain torch, or is refused with a remedy."""

import copy

import pytest
import torch
from own_modules import KINDS, Custom, changed, mlp, with_norm
from torch import nn

import pcode
from pcode.problems import engines
from pcode.problems.engines import batched, module
from pcode.problems.engines.batched import BatchedEngine
from pcode.problems.engines.kernel import KernelEngine

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
LOSS = nn.CrossEntropyLoss()
FLAGS = {"n_nodes": 2, "batch_size": 16, "lr": 0.1, "weight_decay": 0, "eval_n_points": 2}
FLAGS |= {"stop_criteria": "iteration", "num_iterations": 10, "buffers": "local"}


def built(make):
    torch.manual_seed(1)
    return make()


def in_plain_torch(model, loss=LOSS):
    sgd = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, momentum=0.9)
    for _ in range(10):
        sgd.zero_grad()
        loss(model(X), Y).backward()
        sgd.step()
    return model.eval()


def run(model, loss=LOSS, train=(X, Y), **flags):
    return pcode.run(problem=pcode.Problem(model, loss, train), **FLAGS | flags)


def state_of(model):
    tensors = {name: value.to_dense().clone() for name, value in model.state_dict().items()}
    return tensors, [part.training for part in model.modules()], [p.grad is None for p in model.parameters()]


@pytest.fixture(params=["kernel", "batched", "module", "threads", "server"])
def way(request, monkeypatch):
    """Flags. The engine that is named comes first, and must step aside for a module that it cannot run."""
    first = {"kernel": [KernelEngine], "batched": [BatchedEngine]}.get(request.param, [])
    monkeypatch.setattr(batched, "FEWEST_ROWS", 1)
    monkeypatch.setattr(batched, "CPU_ROWS", (1, 1))
    monkeypatch.setattr(engines, "ENGINES", (*first, module.ModuleEngine))
    monkeypatch.setattr(module, "PYTHON_OVERHEAD", -(10**8))
    return {"threads": {"threads": 2}, "server": {"optimizer": "parameter_server", "n_nodes": 1}}.get(
        request.param, {"threads": 1}
    )


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_a_module_trains_as_in_plain_torch_and_is_left_as_it_was(kind, way, caplog):
    if "compiled" in kind:
        torch.compiler.reset()  # torch 2.4 warns once earlier tests have filled its cache
    wanted = in_plain_torch(built(KINDS[kind]))(X).detach()
    model = built(KINDS[kind])
    before = state_of(model)
    result = run(model, **way)
    assert result.metrics.train_loss.iloc[-1] == pytest.approx(LOSS(wanted, Y).item(), abs=2e-5)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    if kind in ("global name", "closure in a partial"):
        with pytest.raises(pcode.InputError, match="into=model"):
            result.model()
    else:
        torch.testing.assert_close(result.model()(X), wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(state_of(model), before, atol=0, rtol=0)
    torch.testing.assert_close(result.model(into=model)(X), wanted, atol=1e-4, rtol=1e-4)


def test_a_loss_a_penalty_and_metrics_may_close_over_the_model():
    def penalised(model):
        return lambda outputs, targets: LOSS(outputs, targets) + 0.1 * model[0].weight.square().sum()

    wanted, model = built(mlp), built(mlp)
    in_plain_torch(wanted, penalised(wanted))
    problem = pcode.Problem(model, penalised(model), (X, Y), metrics=lambda _: {"size": model[0].weight.norm().item()})
    assert pcode.run(problem=problem, **FLAGS).metrics["size"].iloc[-1] == pytest.approx(wanted[0].weight.norm().item())


def test_a_closed_form_steps_aside_for_a_class_that_was_patched(monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())
    wanted = LOSS(in_plain_torch(built(mlp))(X), Y).item()
    assert run(built(mlp)).metrics.train_loss.iloc[-1] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("comm_op", ["compress_top_k", "compress_random_k", "sign", "low_rank"])
def test_an_empty_parameter_costs_nothing_under_compression(comm_op):
    flags = {"optimizer": "parallel_choco_v", "comm_op": comm_op, "consensus_stepsize": 0.2}
    flags |= {"compress_ratio": 0.5} if "_k" in comm_op else {}
    with_it, without = (
        run(built(make), **flags)
        for make in (KINDS["empty parameter"], changed(KINDS["empty parameter"], lambda m: delattr(m, "nothing")))
    )
    assert torch.equal(with_it.parameters, without.parameters)
    assert with_it.metrics.bits_transmitted.equals(without.metrics.bits_transmitted)


def test_a_model_that_is_wholly_in_eval_mode_trains_but_for_its_frozen_parts():
    def make():
        model = nn.Sequential(with_norm().requires_grad_(False), nn.BatchNorm1d(2), nn.Linear(2, 2))
        return model.eval()

    wanted = built(make)
    wanted[1].train()
    loss = LOSS(in_plain_torch(wanted)(X), Y).item()
    assert run(built(make)).metrics.train_loss.iloc[-1] == pytest.approx(loss, abs=1e-5)


def clamping(bound):
    def rule(self, x):
        self.out.bias.data.clamp_(-bound, bound)
        return self.out(self.first(x))

    return changed(lambda: Custom(rule), lambda m: m.out.bias.data.zero_())


def following(self, x):
    self.teacher.data.lerp_(self.first.bias.data, 0.1)
    return self.out(self.first(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Sequential(nn.Embedding(9, 4, max_norm=1.0)), "Leave max_norm out"),
        (clamping(0.001), "rewrites out.bias .*parametrize"),
        (clamping(0.04), "rewrites out.bias"),  # only once training has brought it there
        (lambda: Custom(following, teacher=nn.Parameter(torch.zeros(4), False)), "frozen teacher .* as a buffer"),
    ],
)
def test_a_model_that_rewrites_its_weights_is_refused_and_left_whole(make, message):
    before = state_of(model := built(make))
    with pytest.raises(pcode.InputError, match=message):
        run(model, train=(X, torch.ones_like(Y)))
    torch.testing.assert_close(state_of(model), before, atol=0, rtol=0)


def test_a_frozen_embedding_may_be_capped():
    def make():
        return nn.Sequential(nn.Embedding(9, 4, max_norm=1.0).requires_grad_(False), nn.Flatten(), nn.Linear(12, 2))

    tokens, model = torch.arange(48).view(16, 3) % 9, built(make)
    loss = run(model, train=(tokens, Y)).metrics.train_loss[0]
    torch.testing.assert_close(model.state_dict(), built(make).state_dict())
    assert loss == pytest.approx(LOSS(model(tokens), Y).item())


def counting(self, x):
    self.calls += 1
    return self.out(self.first(x)) / self.calls**self.power


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Custom(lambda self, x: self.out(self.first(x).detach())), "reaches first.weight, first.bias"),
        (lambda: Custom(lambda s, x: s.out(s.more[0](s.first(x))), more=[nn.Linear(4, 4)]), "nn.ModuleList"),
        (lambda: Custom(counting, calls=0, power=0), "Custom.calls changes with each forward pass"),
        (lambda: nn.Sequential(nn.Sequential(nn.Dropout(), nn.Linear(4, 2)).eval()), "0 is in evaluation mode"),
    ],
)
def test_what_will_not_train_as_it_may_seem_is_named(make, message, caplog):
    run(built(make))
    assert message in caplog.text


def test_a_loss_that_depends_on_state_which_all_nodes_would_share_is_refused():
    with pytest.raises(pcode.InputError, match="real-valued buffer"):
        run(Custom(counting, calls=0, power=1))


@pytest.mark.parametrize("width", [4, 5000])
def test_saved_models_are_refused_on_other_frozen_weights(width, tmp_path):
    def make():
        return nn.Sequential(nn.Linear(4, width).requires_grad_(False), nn.Linear(width, 2))

    run(built(make), save_model=True, model_dir=tmp_path, lr=0)
    assert run(built(make), load_model=True, model_dir=tmp_path, lr=0).status == "finished"
    with pytest.raises(pcode.InputError, match="other frozen weights"):
        run(make(), load_model=True, model_dir=tmp_path)


def adapter():
    """A large frozen part in bfloat16, and a small one that trains."""
    model = Custom(lambda self, x: self.out(self.norm(self.base(x.bfloat16()).float()[:, :4] + self.first(x))))
    model.base, model.norm = nn.Linear(4, 50_000).bfloat16().requires_grad_(False), nn.BatchNorm1d(4)
    return model


@pytest.mark.parametrize("threads", [1, 2])
def test_frozen_weights_are_held_once_in_their_own_type_and_bound_the_scoring_batch(threads, monkeypatch):
    monkeypatch.setattr(module, "PYTHON_OVERHEAD", -(10**8))
    model, seen = built(adapter), set()
    model.base.register_forward_pre_hook(lambda base, x: seen.add((base.weight.data_ptr(), len(x[0]) <= 4)))
    run(
        model,
        train=(X.repeat(4, 1), Y.repeat(4)),
        batch_size=4,
        n_nodes=4,
        num_iterations=2,
        threads=threads,
        buffers="fresh",
    )
    assert seen == {(model.base.weight.data_ptr(), True)}


def test_a_model_that_leaves_the_conversion_of_its_types_to_pcode_still_runs():
    model = changed(mlp, lambda m: m[0].bfloat16().requires_grad_(False))()
    assert torch.equal(run(model).parameters, run(copy.deepcopy(model).float()).parameters)


@pytest.mark.parametrize("keep_checkpoint", [True, False])
def test_any_nodes_model_comes_from_a_result_or_its_folder_and_frozen_weights_are_saved_once(keep_checkpoint, tmp_path):
    flags = {"graph_topology": "ring", "n_nodes": 4, "partition_data": "sorted", "keep_checkpoint": keep_checkpoint}
    problem = pcode.Problem(built(adapter), LOSS, (X, Y))
    result = pcode.run(problem=problem, **FLAGS | flags, out=tmp_path, save_model=True)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1.5 * 500_000
    for node in (None, 0, 3):
        model = result.model(node)
        row = torch.cat([p.flatten() for p in model.parameters() if p.requires_grad])
        torch.testing.assert_close(row, result.parameters.mean(0) if node is None else result.parameters[node])
        for loaded in (
            pcode.load_model(tmp_path, node, problem=problem),
            pcode.load_model(tmp_path, node, built(adapter)),
        ):
            torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert not torch.equal(result.model(0).norm.running_mean, result.model(3).norm.running_mean)
    files = torch.load(tmp_path / "models/local_model_3.pth") | torch.load(tmp_path / "models/frozen.pth")
    torch.testing.assert_close(files, dict(result.model(3).state_dict()))
    again = pcode.run(problem=problem, **FLAGS | flags, load_model=True, model_dir=tmp_path / "models")
    assert again.metrics.mean_train_loss[0] == result.metrics.mean_train_loss.iloc[-1]
    for options, message in [
        ({}, "into="),
        ({"into": adapter()}, "frozen weights"),
        ({"problem": problem, "node": 4}, "0 to 3"),
    ]:
        with pytest.raises(pcode.InputError, match=message):
            pcode.load_model(tmp_path, **options)


def test_a_named_model_is_rebuilt_from_its_folder(tmp_path):
    result = pcode.run(data="digits", arch="feedforward", graph_topology="ring", out=tmp_path, **FLAGS | {"n_nodes": 4})
    torch.testing.assert_close(pcode.load_model(tmp_path, 2).state_dict(), result.model(2).state_dict())
    with pytest.raises(pcode.InputError, match="trainable weights"):
        pcode.load_model(tmp_path, into=mlp())


def test_clipping_after_the_all_reduce_equals_torchs():
    wanted = built(mlp)
    sgd = torch.optim.SGD(wanted.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    for _ in range(10):
        sgd.zero_grad()
        LOSS(wanted(X), Y).backward()
        assert nn.utils.clip_grad_norm_(wanted.parameters(), 0.05) > 0.05
        sgd.step()
    found = run(built(mlp), optimizer="all_reduce", partition_data="sorted", weight_decay=0.1, clip_mean_norm=0.05)
    torch.testing.assert_close(found.parameters[1], nn.utils.parameters_to_vector(wanted.parameters()))


def table():
    return pcode.Data((X, Y), None, input_shape=(4,), n_classes=2)


def in_double():
    return built(lambda: nn.Linear(4, 2).double())


@pytest.mark.parametrize("optimizer", ["parallel_choco_v", "parameter_server", "ad_psgd"])
@pytest.mark.parametrize("given", [{}, {"dtype": "float32"}])
def test_a_registered_module_decides_the_type_as_a_problem_does(optimizer, given, register, tmp_path):
    flags = FLAGS | given | {"optimizer": optimizer}
    named = pcode.run(
        data=register(pcode.datasets, table), arch=register(pcode.models, in_double), **flags, out=tmp_path
    )
    direct = pcode.run(problem=pcode.Problem(in_double(), LOSS, (X, Y)), **flags)
    assert named.parameters.dtype == (torch.float32 if given else torch.float64)
    torch.testing.assert_close(named.parameters, direct.parameters)
    assert named.metrics.bits_transmitted.iloc[-1] == direct.metrics.bits_transmitted.iloc[-1]
    assert pcode.run(resume=tmp_path, num_iterations=12).parameters.dtype == named.parameters.dtype


def test_a_sweep_of_a_registered_float64_module_is_found_again_and_kept_apart_from_float32(register, tmp_path):
    base = FLAGS | {"data": register(pcode.datasets, table), "arch": register(pcode.models, in_double)}
    sweep = {"base": base, "methods": {"own": {}, "single": {"dtype": "float32"}}, "seeds": [1, 2]}
    first, again = (pcode.sweep(sweep, tmp_path, jobs=1) for _ in range(2))
    bits = first.groupby("method").bits_transmitted.max()
    assert bits["own"] == 2 * bits["single"] and first.wall_time.equals(again.wall_time)
