"""All-reduce and the parameter server in one process."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from server_problems import AXES, Lookup, failing, flat, iterations, lookup, regression, run, shards, with_statistics
from torch import nn

import pcode
from pcode.rows import Layout
from pcode.systems.parameter_server.cluster import Cluster
from pcode.systems.parameter_server.server import TURNS
from pcode.systems.parameter_server.sharding import DENSE, SMALLEST_SHARD, shards_of, tables_of
from pcode.training.plan import make_plan

TORCH = {
    "sgd": lambda p: torch.optim.SGD(p, 0.02, momentum=0.9, weight_decay=0.01),
    "adam": lambda p: torch.optim.Adam(p, 0.02, weight_decay=0.01),
    "adamw": lambda p: torch.optim.AdamW(p, 0.02, weight_decay=0.01),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.02, weight_decay=0.01),
}
STRAGGLER = {"compute_time": 1.0, "stragglers": 1, "straggler_slowdown": 20}


def distance(one, other):
    return float((one - other).abs().max())


def last(result):
    return result.metrics.iloc[-1]


@pytest.mark.parametrize("name", TORCH)
def test_all_reduce_is_torch_on_the_joined_batches(name):
    problem = regression(3)
    result = run(problem, "all_reduce", local_optimizer=name, true_gradient=True, num_epochs=8)
    model, (inputs, targets) = copy.deepcopy(problem.model), map(torch.cat, zip(*shards(3), strict=True))
    optimizer = TORCH[name](model.parameters())
    for _ in range(8):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    assert distance(result.parameters, flat(model)) < 1e-10
    assert last(result).bits_transmitted == 8 * 2 * (3 - 1) * len(flat(model)) * 64


@pytest.mark.parametrize(
    "flags",
    [
        *({"local_optimizer": name} for name in TORCH),
        {"use_nesterov": True, "nonconvex_penalty": 0.1, "lr_schedule_scheme": "cosine", "dtype": "float32"},
        {"sam": True, "gradient_noise": 0.1, "clip_grad_norm": 1.0, "clip_grad": True, "clip_grad_val": 0.5},
        {"true_gradient": True},
        {"initial": torch.linspace(-1, 1, 3 * 62).view(3, 62)},
    ],
)
def test_synchronous_server_is_all_reduce_bit_for_bit(flags):
    served, reduced = run(with_statistics(3), ps_mode="sync", **flags), run(with_statistics(3), "all_reduce", **flags)
    assert torch.equal(served.parameters, reduced.parameters)
    for column in ("train_loss", "samples", "rounds"):
        assert served.metrics[column].equals(reduced.metrics[column])
    assert last(served).staleness_max == 0


def test_by_default_the_synchronous_server_is_all_reduce_up_to_rounding():
    served = run(with_statistics(3), ps_mode="sync", batch_nodes=None)
    assert distance(served.parameters, run(with_statistics(3), "all_reduce", batch_nodes=None).parameters) < 1e-10


def test_one_asynchronous_worker_is_plain_training():
    served, plain = (run(with_statistics(1), name, local_optimizer="adam") for name in ("parameter_server", "sgd"))
    assert torch.equal(served.parameters, plain.parameters)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_strict_turns_are_gradients_delayed_by_n_minus_one(name):
    n, steps, model, (inputs, targets) = 4, 24, regression(1).model, shards(1)[0]
    problem = pcode.Problem(model, nn.functional.mse_loss, [(inputs, targets)] * n)
    result = run(problem, local_optimizer=name, true_gradient=True, eval_n_points=6, **iterations(steps // n))
    optimizer, history = TORCH[name](model.parameters()), []
    optimizer.param_groups[0]["weight_decay"] *= name == "adamw"  # plain decay is part of the stale gradient
    for step in range(steps):
        history.append(copy.deepcopy(model))
        stale = history[max(0, step - (n - 1))]
        loss = nn.functional.mse_loss(stale(inputs), targets)
        slopes = torch.autograd.grad(loss, list(stale.parameters()))
        for parameter, old, slope in zip(model.parameters(), stale.parameters(), slopes, strict=True):
            parameter.grad = slope + (name == "sgd") * 0.01 * old.detach()
        optimizer.step()
    assert distance(result.parameters, flat(model)) < 1e-10
    assert last(result).staleness_max == n - 1
    assert last(result).staleness_mean == (0 + 1 + 2 + 3 * (steps - 3)) / steps
    assert last(result).bits_transmitted == steps * 2 * len(flat(model)) * 64


def test_the_order_is_seeded_and_evaluating_leaves_it_alone():
    problem = regression(4)
    flags = {"true_gradient": True, **iterations(12)}
    seldom, often = run(problem, eval_n_points=1, **flags), run(problem, eval_n_points=12, **flags)
    assert torch.equal(seldom.parameters, often.parameters)
    assert last(seldom)[AXES].equals(last(often)[AXES])
    assert distance(seldom.parameters, run(problem, manual_seed=1, **flags).parameters) > 1e-6


def test_an_epoch_ends_with_no_gradient_in_flight():
    problem, calls = failing(3, [], 0)
    result = run(problem, batch_size=3, **STRAGGLER)
    assert sum(calls.values()) == 2 * 4 * 3
    assert calls[0] == 2  # the straggler's one an epoch
    assert last(result).simulated_time == 40


@pytest.mark.parametrize("s", [0, 1, 3])
def test_bounded_staleness_keeps_its_bound(s):
    n, flags = 3, {"batch_size": 3, "compute_jitter": 0.5, **STRAGGLER, **iterations(25), "lr": 0.001}
    problem, calls = failing(n, range(n), 0, lambda: leads.append(max(calls.values()) - min(calls.values())))
    leads = []
    bounded = last(run(problem, ps_mode="bounded", ps_staleness=s, **flags))
    assert max(leads) == max(s, 1)  # of steps begun
    assert n - 1 <= bounded.staleness_max <= (n - 1) * (2 * s + 1) < last(run(regression(n), **flags)).staleness_max


def test_lockstep_still_takes_separate_updates():
    row = last(run(regression(3), ps_mode="bounded", ps_staleness=0))
    assert (row.staleness_mean, row.staleness_max) == (1, 2)


def test_the_clock_charges_a_pull_a_gradient_and_a_push():
    link = {"bandwidth": 50 * 64, "latency": 0.25, "compute_time": (1, 6.5), **iterations(5)}  # the model takes 1 s
    assert last(run(regression(2), ps_mode="sync", **link)).simulated_time == 5 * 9
    assert last(run(regression(2), **link)).simulated_time == 3 * 9  # the other has done 7 of 3.5 s by then
    lossy = last(run(regression(2), ps_mode="sync", message_loss=0.5, **link))
    assert lossy.simulated_time > 45
    assert lossy.bits_transmitted > 5 * 2 * 2 * 50 * 64


@pytest.mark.parametrize("flags", [{"local_optimizer": "adam"}, {"local_optimizer": "adamw", "nonconvex_penalty": 0.1}])
def test_only_touched_rows_move_and_the_server_takes_a_dense_step(flags):
    served, reduced = run(lookup(2), ps_mode="sync", **flags), run(lookup(2), "all_reduce", **flags)
    assert distance(served.parameters, reduced.parameters) < 1e-10
    assert (served.parameters[0] != flat(Lookup())).all()
    assert last(served).bits_transmitted == 12 * 2 * 64 * (65 + 6 * (64 + 1))


@pytest.mark.parametrize(
    ("flags", "penalty", "cause"),
    [
        ({"clip_grad_norm": 0.1}, None, "--clip_grad_norm"),
        ({}, lambda model: (model.table.weight @ model.head.weight.T).square().mean(), "The penalty"),
    ],
)
def test_what_needs_every_row_gets_every_row(flags, penalty, cause, caplog):
    served = run(lookup(2, penalty=penalty), ps_mode="sync", **flags)
    assert torch.equal(served.parameters, run(lookup(2, penalty=penalty), "all_reduce", **flags).parameters)
    assert f"{cause} needs the whole model" in caplog.text


@pytest.mark.parametrize(
    ("touched", "message"), [({"table.weight": [0]}, "left out"), ({"table": [0]}, "Did you mean table.weight")]
)
def test_wrong_touched_rows_are_refused(touched, message):
    model = Lookup()
    model.touched_rows = lambda inputs: touched
    with pytest.raises(pcode.InputError, match=message):
        run(lookup(2, model))


@pytest.mark.parametrize("make", [with_statistics, lookup])
@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_resumed_run_is_the_unbroken_one(make, mode, tmp_path):
    flags = {"ps_mode": mode, "local_optimizer": "adam", "compute_time": (1, 2, 5), "compute_jitter": 0.3}
    flags |= {"message_loss": 0.2, "steps_per_epoch": 6}
    whole = run(make(3), **flags, **iterations(9))
    run(make(3), out=tmp_path, **flags, **iterations(4))
    resumed = pcode.run(problem=make(3), resume=tmp_path, num_iterations=9, on_cuda=False)
    assert torch.equal(resumed.parameters, whole.parameters)
    assert last(resumed)[[*AXES, "train_loss"]].equals(last(whole)[[*AXES, "train_loss"]])


def test_a_backup_follows_each_epoch_and_a_finished_run_deletes_it(tmp_path):
    flags = {"ps_mode": "sync", "batch_size": 3, "num_epochs": 4, "keep_checkpoint": False}
    with pytest.raises(pcode.RunError, match=r"(?s)sync needs every worker.*ZeroDivisionError"):
        run(failing(2, [1], after=10)[0], out=tmp_path, **flags)
    with pytest.raises(pcode.InputError, match="the problem in memory"):
        run(regression(2, width=7), out=tmp_path, **flags)
    wider = failing(2, [], 0)[0]
    wider.model.register_parameter("spare", torch.nn.Parameter(torch.zeros(2, dtype=torch.float64)))
    with pytest.raises(pcode.InputError, match="another model"):
        run(wider, out=tmp_path, **flags)
    problem, calls = failing(2, [], 0)
    resumed = run(problem, out=tmp_path, **flags)
    assert calls == {0: 8, 1: 8}
    assert torch.equal(resumed.parameters, run(problem, **flags).parameters)
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize("flags", [{}, {"ps_mode": "bounded", "ps_staleness": 0}])
@pytest.mark.parametrize("act", [lambda: 1 / 0, sys.exit])
def test_a_failing_worker_is_dropped_and_its_step_goes_to_another(flags, act, caplog):
    problem, calls = failing(3, [1], 2, act)
    result = run(problem, batch_size=3, **flags)
    assert (result.status, last(result).samples) == ("finished", 24 * 3)
    assert calls == {0: 11, 1: 3, 2: 11}
    assert "Worker 1 failed and is dropped" in caplog.text


def test_losing_all_workers_is_an_error():
    with pytest.raises(pcode.RunError, match=r"(?s)no worker is left.*ZeroDivisionError"):
        run(failing(2, [0, 1], 2)[0], batch_size=3)


def test_no_step_is_applied_twice():
    plan = make_plan({"problem": regression(1), "optimizer": "parameter_server", "dtype": "float64"})
    cluster, like = Cluster(plan), torch.zeros(50, dtype=torch.float64)
    cluster._open_store = lambda engine: pcode.distributed.KeyValueStore([0], [0, 1], in_process=True)
    cluster.gather(plan, SimpleNamespace(problem=regression(1), shards=None, hardware=SimpleNamespace(like=like)))
    cluster.store.push(DENSE, None, like)
    moved = []
    for step, oldest_open in [(2, 1), (2, 1), (1, 1), (3, 3), (2, 3)]:
        before = cluster.store.pull(DENSE)
        cluster.store.client(1).push(DENSE, None, like + 1)
        cluster.store.push(TURNS, None, like.new_tensor([[0.1, step, oldest_open, 0]]))
        moved.append(not torch.equal(cluster.store.pull(DENSE), before))
    assert moved == [True, False, True, True, False]


@pytest.mark.parametrize("n_servers", [1, 2, 3, 7])
def test_tensors_go_in_turn_and_large_ones_are_cut_by_rows(n_servers):
    layout = Layout([(3,), (), (4, 4), (3075, 64), (2047, 64), (2, 500_000), (0, 2), (5,)])
    cut = shards_of(layout, 4, n_servers)
    assert [shard.server for shard in cut[:3]] == [0, 1 % n_servers, 2 % n_servers]
    for tensor, most in {3: 3, 4: 1, 5: 2}.items():
        own, width = [shard for shard in cut if shard.tensor == tensor], layout.shapes[tensor][1]
        sizes = [shard.size for shard in own]
        assert len(own) == len({shard.server for shard in own}) == min(most, n_servers)
        assert 4 * min(sizes) >= SMALLEST_SHARD
        assert max(sizes) - min(sizes) in (0, width)
    row, again = torch.arange(layout.width), torch.full([layout.width], -1)
    for table in tables_of(layout, 4, n_servers, {3: "embedding"}):
        table.columns.put(again, table.take(row))
        assert table.book.n_rows == table.shape[0]
    assert torch.equal(again, row)


def test_flags_that_cannot_act_are_named(caplog):
    run(regression(2), ps_mode="async", ps_staleness=3)
    assert "does not use: --ps_staleness" in caplog.text
    with pytest.raises(pcode.InputError, match="need 3 processes or more"):
        run(regression(2), processes=2)
