"""A run in a block equals that run alone, bit for bit."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from small_runs import CHOCO, SMALL, untimed

import pcode
from pcode.errors import silenced
from pcode.experiments.check import SETTING
from pcode.optim.base import steps_in_lockstep
from pcode.problems.engines.kernel import KernelEngine
from pcode.registry import is_built_in
from pcode.training import checkpointer, loop, memory, session
from pcode.training.api import prepare
from pcode.training.auto import for_checks
from pcode.training.grouping import blocks_of, run_or_split, runs_that_fit, varying_flags
from pcode.training.trials import run_trials
from pcode.training.watchers import Watcher
from pcode.transport.base import Transport

TINY = SETTING | {"data": "synthetic_heterogeneous", "data_dim": 9, "num_classes": 3, "num_train_samples": 93}
TINY |= {"n_nodes": 5, "batch_size": 7, "eval_n_points": 2, "eval_worst": True, "eval_grad": True}
del TINY["partition_data"]
DIGITS = SETTING | {"n_nodes": 5, "eval_worst": True, "eval_n_points": 2}
BUILT_IN = {pcode.algorithms[name]: name for name in pcode.algorithms if is_built_in(pcode.algorithms[name])}.values()
METHODS = [
    example | {"optimizer": name}
    for name in BUILT_IN
    for example in pcode.algorithms[name].examples
    if steps_in_lockstep(name)
]
COMPRESSORS = [
    {"optimizer": method, "comm_op": name, "compress_ratio": 0.8, "quantize_level": 4, "is_biased": True} | own
    for name in [*pcode.compressors, "compress_top_k+sign"]
    for method, own in {"CHOCO-SGD": {"consensus_stepsize": 0.1}, "cp_sgd": {"gamma": 0.5, "alpha": 0.5}}.items()
    if is_built_in(pcode.compressors[name])
]
# These toss a coin that all nodes see, so only runs with the same tosses stay together.
TOSSING = ("prox_skip", "decen_scaffnew", "sparta", "dream")


@pytest.fixture(autouse=True)
def regroup_at_once(monkeypatch):
    monkeypatch.setattr(loop, "WORTH_REGROUPING", 1)


def plan_of(flags):
    return prepare({"threads": 1, **flags}, runs_here=False)[0]


def siblings(flags):
    """Five runs with two seeds, of which one diverges, and all of whose real settings differ."""
    first = for_checks(plan_of(flags))
    own = varying_flags(first) & first.used & {"weight_decay", "lr", *first.given, *first.auto}
    reals = {name: value for name in own if type(value := getattr(first.settings, name)) is float}
    changes = [
        {name: value * factor for name, value in reals.items()} | {"manual_seed": seed}
        for factor, seed in ((1.0, 1), (0.95, 1), (0.9, 1), (0.85, 2), (0.8, 2))
    ]
    changes[1]["lr"] = 1e30
    return [replace(first, settings=first.settings.model_copy(update=each)) for each in changes]


def together(plans, paths=None):
    """Return the results, and the size of the block in which each run ended."""
    results, sizes, paths = {}, {}, paths or [None] * len(plans)

    def attempt(numbers):
        ended = {}
        try:
            own = [plans[i] for i in numbers], [paths[i] for i in numbers]
            session.execute_block(*own, ended, Transport(), Watcher(), collect=True)
        finally:
            results.update({numbers[i]: result for i, result in ended.items()})
            sizes.update({numbers[i]: len(numbers) for i in ended})

    with silenced():
        for block in blocks_of(range(len(plans)), plans.__getitem__):
            run_or_split(block, attempt, results.__contains__)
    return [results[i] for i in range(len(plans))], [sizes[i] for i in range(len(plans))]


def assert_as_alone(plans, checked=None, rounding=0):
    results, sizes = together(plans)
    for number in checked or range(len(plans)):
        found, (alone,) = results[number], together([plans[number]])[0]
        assert found.status == alone.status
        torch.testing.assert_close(found.parameters, alone.parameters, rtol=0, atol=rounding, equal_nan=True)
        tables = untimed(found.metrics), untimed(alone.metrics)
        assert np.allclose(*tables, rounding, rounding, equal_nan=True) if rounding else tables[0].equals(tables[1])
    return results, sizes


def name_of(flags):
    return " ".join(str(value) for value in flags.values() if isinstance(value, str))


@pytest.mark.parametrize("flags", METHODS + COMPRESSORS, ids=name_of)
def test_every_method_and_compressor_runs_in_a_block_as_it_does_alone(flags):
    # Only the built-in dense networks promise every bit, and a method that refuses those names another model.
    checked, rounding = ((2, 4), 1e-5) if "arch" in flags else ((1, 2, 4), 0)
    _, sizes = assert_as_alone(siblings(TINY | flags), checked, rounding)
    assert min(sizes) == 5 or flags["optimizer"] in TOSSING


@pytest.mark.parametrize(
    "flags",
    [
        {"graph_topology": "complete", "local_step": 3},
        {"graph_topology": "star", "lr_scaleup": True, "sam": True, "gradient_noise": 0.1, "clip_grad_norm": 1.0},
        {"graph_topology": "one_peer_exponential", "local_optimizer": "adamw", "momentum_factor": None},
        {"graph_topology": "random_matchings", "n_nodes": 6, "sampling": "iid", "lr_schedule_scheme": "cosine"},
        {"link_failure": 0.3, "node_failure": 0.1, "reshuffle_per_epoch": True, "nonconvex_penalty": 0.01},
        {"optimizer": "nids", "l1_penalty": 1e-3, "true_gradient": True, "batch_size": None},
        {"optimizer": "gt_saga", "num_iterations": 3, "batch_size": 2},
        {"optimizer": "fspda", "edge_fraction": 0.2, "compress_ratio": 0.5},
        {"optimizer": "parallel_choco_v", "graph_topology": "complete", "compute_optimum": True, "weight_decay": 0.1},
        CHOCO | {"arch": "feedforward", "feedforward_width": 9, "dtype": "float64", "compression_noise": 0.001},
        {"byzantine_ids": [1], "attack": "gaussian", "aggregator": "clipped_gossip"},
        {"byzantine_ids": [0, 3], "attack": "alie", "aggregator": "median", "graph_topology": "complete"},
        {"byzantine_ids": [2], "attack": "label_flip", "aggregator": "trimmed_mean"},
        {"byzantine_ids": [2], "attack": "sign_flip", "optimizer": "diging", "edge_fraction": 0.5},
        CHOCO | {"byzantine_ids": [4], "attack": "dissensus", "bandwidth": 1e6},
        {"optimizer": "gt_svrg", "latency": 0.1, "compute_time": 0.2, "stragglers": 1, "max_simulated_time": 9.0},
        {"optimizer": "all_reduce", "uplink": 1e5, "compute_time": 0.01},
        {"optimizer": "relay_sgd", "bandwidth": 1e5},
    ],
    ids=name_of,
)
def test_other_settings_run_in_a_block_as_they_do_alone(flags):
    flags = {name: value for name, value in (DIGITS | flags).items() if value is not None}
    assert min(assert_as_alone(siblings(flags), checked=(2, 4))[1]) == 5


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ({"compute_jitter": 0.5, "message_loss": 0.2}, [3, 3, 3, 2, 2]),
        ({"graph_topology": "random_matchings", "n_nodes": 6}, [3, 3, 3, 2, 2]),
        ({"optimizer": "fspda", "one_edge": True, "compress_ratio": 0.5}, [3, 3, 3, 2, 2]),
        (CHOCO | {"optimizer": "sparq_sgd", "c_init": 3.0}, None),
    ],
)
def test_runs_share_a_clock_only_while_it_times_them_alike(flags, sizes):
    flags = DIGITS | {"bandwidth": 1e5, "compute_time": 0.01} | flags
    points = zip((0.02, 0.05, 0.1, 0.05, 0.1), (1, 1, 1, 2, 2), strict=True)
    _, found = assert_as_alone([plan_of(flags | {"lr": lr, "manual_seed": seed}) for lr, seed in points])
    assert found == sizes or (sizes is None and max(found) < 5)


@pytest.mark.parametrize("flags", [{}, {"optimizer": "gt_saga", "sampling": "reshuffle"}, {"batch_size": 150}])
def test_padding_the_batches_of_unequal_shards_changes_no_bit(flags, monkeypatch):
    flags = DIGITS | {"partition_data": "dirichlet_unequal", "n_nodes": 9, "num_iterations": 40} | flags
    padded, sizes = together([plan_of(flags | {"lr": lr}) for lr in (0.1, 0.2)])
    monkeypatch.setattr(KernelEngine, "pads", False)
    plain = pcode.run(**flags | {"lr": 0.2})
    assert sizes == [2, 2] and plain.parameters.equal(padded[1].parameters)
    assert untimed(plain.metrics).equals(untimed(padded[1].metrics))


def test_a_users_aggregator_keeps_its_runs_apart(register):
    flags = DIGITS | {"aggregator": register(pcode.aggregators, lambda heard: heard.mean(dim=0))}
    assert together(siblings(flags))[1] == [1] * 5


@pytest.mark.parametrize("budget", [{"max_bits": 2e5}, {"target_metric": "train_loss", "target_value": 1.9}])
def test_runs_that_stop_early_leave_the_others_as_they_are(budget):
    flags = DIGITS | CHOCO | {"optimizer": "sparq_sgd", "num_iterations": 60, "eval_n_points": 10} | budget
    plans = [plan_of(flags | {"lr": lr, "c_init": c}) for lr, c in ((0.1, 0.0), (0.2, 40.0), (0.05, 90.0), (0.4, 9.0))]
    results, sizes = assert_as_alone(plans)
    assert sizes == [4] * 4 and len({result.metrics.iteration.iloc[-1] for result in results}) > 2


def test_evaluations_are_spread_over_a_budget_of_bits():
    metrics = pcode.run(**SMALL | {"num_iterations": 10_000, "eval_n_points": 4, "max_bits": 40 * 166_400}).metrics
    assert metrics.iteration.tolist() == [0, 10, 20, 30, 40]


class MyChoco(pcode.Algorithm):
    direction: pcode.Direction
    pull: float = 0.3

    def start(self, x):
        self.x_hat = self.network.public_copy(start=0)
        self.half = self.pull / 2

    def step(self, x, gradient, lr):
        x -= lr * self.direction(gradient(x))
        self.x_hat.approach(x)
        x += 2 * self.half * self.x_hat.disagreement
        if self.progress.iteration > 21:
            self.late(x, lr)


def through_a_table(s, x, lr):
    table = torch.zeros(s.network.n, x.shape[1])
    table[s.network.nodes] = x
    x.lerp_(table[s.network.nodes], 0.5)


def through_an_array(s, x, lr):
    table = np.zeros(s.network.n)
    table[s.network.nodes] = s.network.draws().integers(1)[:, 0] / 2**32
    x.mul_(torch.tensor(table[s.network.nodes, None]).float())


def through_a_history(s, x, lr):
    history = torch.zeros(2, *x.shape)
    history[0].copy_(x)
    x.div_(history.abs().max())


# Each line comes into play late in a run, and says how many of four runs stay together.
LATE_LINES = {
    "alpha": (4, lambda s, x, lr: x.sub_(x.clone(), alpha=lr * s.pull)),
    "value": (4, lambda s, x, lr: x.addcmul_(x.clone(), x.clone(), value=-lr)),
    "lerp": (4, lambda s, x, lr: x.lerp_(s.x_hat.own, s.pull)),
    "clamp": (4, lambda s, x, lr: x.clamp_(-s.pull, s.pull)),
    "powers": (4, lambda s, x, lr: x.mul_(1 - s.pull**3.3).div_(1 + lr)),
    "sigmoid": (4, lambda s, x, lr: x.mul_(x.sigmoid() + s.pull / (1 + x.abs()))),
    "row norms": (4, lambda s, x, lr: x.div_(1 + x.norm(dim=1, keepdim=True)).sub_(x[:, :1].mean(-1)[:, None])),
    "views": (4, lambda s, x, lr: x.view(len(x), 3, -1).mT.mul_(1 - lr)),
    "average": (4, lambda s, x, lr: x.lerp_(s.network.average(x), s.pull)),
    "links": (4, lambda s, x, lr: s.network.links.spread(lr * x[s.network.links.owner]).add_to(x, -s.pull)),
    "roll": (4, lambda s, x, lr: x.add_(x.roll(1, 0), alpha=0.1)),
    "type": (4, lambda s, x, lr: x.mul_(0.9 if isinstance(lr, float) else 0.8)),
    "branch alike": (4, lambda s, x, lr: x.mul_(0.9) if s.pull > 0 else None),
    "branch apart": (2, lambda s, x, lr: x.mul_(0.9) if s.pull > 0.25 else None),
    "true float": (1, lambda s, x, lr: x.mul_(1 - math.sqrt(lr) / 9)),
    "numpy": (1, lambda s, x, lr: x.mul_(1 - np.sqrt(lr) / 9)),
    "mean over rows": (1, lambda s, x, lr: x.lerp_(x.mean(dim=0), 0.1)),
    "largest entry": (1, lambda s, x, lr: x.div_(x.abs().max())),
    "first row": (1, lambda s, x, lr: x[0].mul_(0.5)),
    "transposed": (1, lambda s, x, lr: x.sub_(x.T.mean(dim=1))),
    "array": (1, lambda s, x, lr: x.mul_(float(np.tanh(x.numpy().std())))),
    "number of rows": (1, lambda s, x, lr: x.mul_(1 - 1 / len(x))),
    "table by node": (1, through_a_table),
    "array by node": (1, through_an_array),
    "history": (1, through_a_history),
    "pairs of rows": (1, lambda s, x, lr: x.div_((x.norm(dim=1)[:, None] + x.norm(dim=1)).amax(1, keepdim=True))),
    "first draw": (1, lambda s, x, lr: x.mul_(int(s.network.draws().integers(1)[0, 0]) / 2**32)),
    "own draws": (1, lambda s, x, lr: x.add_(torch.tensor(np.random.default_rng(0).random(x.shape)).float())),
}


@pytest.mark.parametrize("line", LATE_LINES)
def test_a_users_method_gets_its_lone_results_whatever_it_does(line, register):
    staying, late = LATE_LINES[line]
    name = register(pcode.algorithms, type("late", (MyChoco,), {"late": late}))
    flags = TINY | {"optimizer": name, "comm_op": "sign"}
    plans = [plan_of(flags | {"lr": 0.02 * i, "pull": 0.1 * i, "manual_seed": i // 2}) for i in (1, 2, 3, 4)]
    assert assert_as_alone(plans)[1] == [staying] * 4


@pytest.mark.parametrize("line", ["array by node", "first draw"])
@pytest.mark.parametrize("seeds", [(1, 2), (1, 1, 2), (1, 2, 2), (1, 1, 2, 2), (1, 2, 3)], ids=str)
def test_draws_that_leak_between_runs_are_noticed_however_the_seeds_lie(line, seeds, register):
    name = register(pcode.algorithms, type("late", (MyChoco,), {"late": LATE_LINES[line][1]}))
    flags = TINY | {"optimizer": name, "comm_op": "sign"}
    assert_as_alone([plan_of(flags | {"manual_seed": seed}) for seed in seeds], checked=(0, -1))


@pytest.mark.parametrize(
    ("flag", "values"),
    [("l1_penalty", (0.01, 0.1, 0.2)), ("link_failure", (0.1, 0.3, 0.6)), ("max_bits", (1e5, 1.5e5, 5e4))],
)
def test_a_users_method_may_read_a_flag_that_shapes_more_than_its_updates(flag, values, register):
    def step(self, x, gradient, lr):
        x.copy_(gradient.prox(self.network.mix(x - lr * gradient(x)), lr))

    body = {"__annotations__": {flag: float}, "supports": {"nonsmooth", "changing"}, "step": step}
    flags = TINY | {"optimizer": register(pcode.algorithms, type("reading", (pcode.Algorithm,), body))}
    results = assert_as_alone([plan_of(flags | {flag: value}) for value in values])[0]
    trials = run_trials(flags, [{flag: value} for value in values], "train_loss")
    assert [each.rows[-1]["train_loss"] for each in trials] == [each.metrics.train_loss.iloc[-1] for each in results]


# Each state says how many of three runs on five nodes stay together, and gives a factor for the rows.
STATES = {
    "a column": (3, lambda s, x: 1 - s.network.draws().uniform(x[:, :1]) / 9, lambda state: state),
    "an average": (3, lambda s, x: s.network.average(x), lambda state: 1 + state / 9),
    "a setting": (3, lambda s, x: [1 - s.pull / 9], lambda state: state[0]),
    "a list by node": (1, lambda s, x: (1 - s.network.nodes / 99).tolist(), lambda state: torch.tensor(state)[:, None]),
    "a table as long as the rows": (1, lambda s, x: np.linspace(0.9, 1, 15), lambda state: state.mean()),
}


@pytest.mark.parametrize("state", STATES)
def test_a_run_of_a_block_goes_on_alone_whatever_its_state(state, register, tmp_path):
    staying, made, factor = STATES[state]

    class Stateful(MyChoco):
        def start(self, x):
            super().start(x)
            self.kept = made(self, x)

        def late(self, x, lr):
            x.mul_(factor(self.kept))

    flags = TINY | {"optimizer": register(pcode.algorithms, Stateful), "comm_op": "sign", "keep_checkpoint": True}
    plans = [plan_of(flags | {"pull": pull, "num_iterations": 6}) for pull in (0.1, 0.2, 0.3)]
    assert together(plans, [tmp_path / name for name in "abc"])[1] == [staying] * 3
    longer = pcode.run(resume=tmp_path / "c", num_iterations=24, on_cuda=False)
    assert longer.parameters.equal(pcode.run(**flags, pull=0.3).parameters)


def test_a_constant_rate_is_warmed_up_in_a_block(register):
    class Clock(pcode.Algorithm):
        def step(self, x, gradient, lr):
            x.copy_(torch.zeros_like(x) + lr)

    flags = TINY | {"optimizer": register(pcode.algorithms, Clock), "lr_warmup_steps": 8}
    for steps, share in ((2, 0.25), (9, 1)):
        results, sizes = together([plan_of(flags | {"lr": lr, "num_iterations": steps}) for lr in (1.0, 2.0)])
        assert sizes == [2, 2] and [each.parameters.unique().item() for each in results] == [share, 2 * share]


def test_the_gradient_at_one_row_is_every_nodes_gradient_there(register):
    class AtTheMean(pcode.Algorithm):
        spreads: bool = False

        def step(self, x, gradient, lr):
            mean = self.network.average(x)
            x -= lr * gradient(mean.expand_as(x) if self.spreads else mean)

    # The shards are unequal, so the last batches of a pass are too.
    flags = DIGITS | {"optimizer": register(pcode.algorithms, AtTheMean), "num_iterations": 10}
    assert pcode.run(**flags).parameters.equal(pcode.run(**flags, spreads=True).parameters)


@pytest.mark.parametrize("change", [lambda x: x[:, :3], lambda x: x[:2], torch.Tensor.double, lambda x: x[:, 0]])
def test_the_native_kernel_refuses_rows_of_another_form(change, register):
    name = register(pcode.algorithms, type("odd", (pcode.Algorithm,), {"step": lambda s, x, g, lr: g(change(x))}))
    with pytest.raises(pcode.InputError, match="The gradient takes"):
        pcode.run(**TINY, optimizer=name)


@pytest.mark.parametrize(
    ("targets", "classes", "message"),
    [([-1, 1, 1, -1], 2, "numbered 0, 1"), ([0.5, 1, 0, 1], 2, "numbered 0, 1"), ([[0.5, 2]] * 4, None, "one target")],
)
def test_the_native_kernel_refuses_targets_that_it_would_misread(targets, classes, message, register):
    def odd():
        return pcode.Data((torch.eye(4), torch.tensor(targets)), None, input_shape=(4,), n_classes=classes)

    flags = {"data": register(pcode.datasets, odd), "arch": "logistic_regression" if classes else "least_squares"}
    with pytest.raises(pcode.InputError, match=message):
        pcode.run(**flags, num_iterations=1, compute_optimum=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_native_kernel_takes_data_of_half_precision(dtype):
    model, data = torch.nn.Linear(4, 1), (torch.eye(4), torch.arange(4.0))
    problems = (
        pcode.Problem(model, torch.nn.MSELoss(), train=tuple(t.to(each) for t in data))
        for each in (dtype, torch.float32)
    )
    half, single = (pcode.run(problem=each, num_iterations=2, eval_n_points=1).parameters for each in problems)
    assert half.equal(single)


@pytest.mark.parametrize(("dim", "staying"), [(1, 3), (None, 1)])
def test_a_users_compressor_is_watched_too(dim, staying, register):
    class Rounded(pcode.Compressor):
        def encode(self, v, draws):
            scale = v.abs().amax(dim=1, keepdim=True) if dim else v.abs().max().expand(len(v), 1)
            return {"scale": scale, "level": (v / (scale + 1e-9) * 7 + draws.uniform(v)).floor().to(torch.int8)}

        def decode(self, fields, size):
            return fields["level"] * fields["scale"] / 7

    flags = TINY | {"optimizer": "parallel_choco_v", "comm_op": register(pcode.compressors, Rounded)}
    assert assert_as_alone([plan_of(flags | {"lr": lr}) for lr in (0.01, 0.1, 0.5)])[1] == [staying] * 3


def test_check_algorithm_names_the_line_that_keeps_a_method_from_blocks(register):
    class Branching(MyChoco):
        def late(self, x, lr):
            x.mul_(1 - math.sqrt(lr) / 99)

    verdict = pcode.check_algorithm(register(pcode.algorithms, Branching))
    assert f"line {Branching.late.__code__.co_firstlineno + 1} of {__file__}: x.mul_(1 - math.sqrt" in verdict


def test_an_interrupted_block_goes_on_as_a_block(tmp_path, monkeypatch):
    plans = siblings(TINY | {"optimizer": "fspda_storm", "edge_fraction": 0.3, "checkpoint_every": 7})[2:]
    paths, save = [tmp_path / name for name in "abc"], checkpointer.save

    def save_until_step_14(run, folder):
        if run.step == 14:
            raise KeyboardInterrupt
        save(run, folder)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpointer, "save", save_until_step_14)
        together(plans, paths)
    assert all((path / "checkpoint" / "step-7").is_dir() for path in paths)
    (resumed, sizes), (unbroken, _) = together(plans, paths), together(plans)
    assert sizes == [3] * 3
    for found, expected in zip(resumed, unbroken, strict=True):
        assert found.parameters.equal(expected.parameters) and untimed(found.metrics).equals(untimed(expected.metrics))


def test_a_sweep_forms_blocks_and_keeps_each_runs_log_and_failure_apart(tmp_path, register, monkeypatch, caplog):
    class Fragile(MyChoco):
        def late(self, x, lr):
            assert self.pull < 0.35, "too strong"

    sizes, assemble = [], session.assemble
    monkeypatch.setattr(session, "assemble", lambda plans, *rest: sizes.append(len(plans)) or assemble(plans, *rest))
    base = TINY | {"optimizer": register(pcode.algorithms, Fragile)}
    table = pcode.sweep({"base": base, "grid": {"pull": [0.1, 0.2, 0.4]}, "seeds": [1, 2]}, out=tmp_path, jobs=1)
    assert sizes[0] == 6 and 4 in sizes
    assert not any("Going on" in each.getMessage() for each in caplog.records if each.levelname == "WARNING")
    assert table.groupby("pull").status.first().astype(str).tolist() == ["finished", "finished", "failed"]
    alone = pcode.run(**base | {"pull": 0.2, "manual_seed": 2}).metrics
    assert table.query("pull == 0.2 and manual_seed == 2").train_loss.tolist() == alone.train_loss.tolist()
    logs = [path.read_text() for path in tmp_path.rglob("log.txt")]
    assert sorted(text.count("Step 24 of 24") for text in logs) == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize(("steps", "scored"), [(40, [0, 36, 38, 40]), (41, [0, 36, 38, 41])])
def test_trials_score_one_column_as_stored_runs_do(steps, scored):
    flags = SMALL | CHOCO | {"num_iterations": steps, "eval_n_points": 20}
    points = [{"lr": lr, "consensus_stepsize": step} for lr, step in ((0.1, 0.2), (0.3, 0.1), (1e9, 0.1), (-1.0, 0.1))]
    trials = run_trials(flags, points, "mean_train_objective")
    assert [trial.status for trial in trials] == ["finished", "finished", "diverged", "failed"]
    assert "--lr" in trials[3].error and "mean_test_loss" not in trials[0].rows[0]
    expected = pcode.run(**flags | points[1]).metrics.set_index("iteration").mean_train_objective
    assert {row["iteration"]: row["mean_train_objective"] for row in trials[1].rows} == expected[scored].to_dict()


def test_a_block_takes_no_more_memory_than_is_there(monkeypatch):
    plan = plan_of(SMALL | {"optimizer": "gt_saga"})
    table = 1437 * 650 * 4  # Each run keeps a gradient for every sample.
    monkeypatch.setattr(memory, "host_memory", lambda: 200 * table)
    monkeypatch.setattr(memory.os, "cpu_count", lambda: 2)
    assert 1 < runs_that_fit(plan) <= 200 / 2 / memory.HEADROOM < runs_that_fit(plan_of(SMALL))


def test_a_block_has_room_for_the_data_of_each_seed(monkeypatch):
    plans = [plan_of(TINY | {"num_train_samples": 1000, "manual_seed": seed}) for seed in range(12)]
    monkeypatch.setattr(memory, "host_memory", lambda: memory.HEADROOM * 5 * (2 * 1000 * 9 * 4))  # five seeds' sets
    monkeypatch.setattr(memory.os, "cpu_count", lambda: 1)
    assert 1 < max(map(len, blocks_of(range(12), plans.__getitem__))) <= 5
    assert len(blocks_of(range(12), lambda _: plans[0])) == 1


@pytest.mark.parametrize(("steps", "is_quick"), [(10, True), (3000, False)])
def test_scoring_is_quick_by_default_only_where_it_would_outweigh_training(steps, is_quick):
    flags = {"data": "least_squares", "arch": "least_squares", "data_dim": 2, "num_train_samples": 5000, "n_nodes": 2}
    metrics = pcode.run(**flags, batch_size=32, lr=0.01, num_iterations=steps, eval_n_points=2).metrics
    assert ("samples_scored" in metrics) == is_quick
