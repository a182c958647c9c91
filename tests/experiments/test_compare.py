"""`pcode compare`, from names to a report."""

import html
from pathlib import Path

import pandas as pd
import pytest
import torch
from small_runs import words
from sweep_cases import stamps, write

import pcode
from pcode import plots

PROBLEM = {
    "data": "digits",
    "arch": "logistic_regression",
    "n_nodes": 4,
    "graph_topology": "ring",
    "partition_data": "sorted",
    "batch_size": 16,
    "momentum_factor": 0,
    "stop_criteria": "iteration",
    "num_iterations": 60,
    "eval_n_points": 4,
    "compute_optimum": False,
}
TOP_10 = {"comm_op": "compress_top_k", "compress_ratio": 0.9}
CONTROLS = ["no communication", "all-reduce"]


def page(folder):
    return html.unescape((folder / "report.html").read_text())


def test_a_comparison_ranks_for_both_budgets_and_runs_only_what_is_added(tmp_path, command):
    flags = [*words(PROBLEM | TOP_10), "--trials", 8, "--seeds", "1,2,3,4", "--jobs", 1, "--out", tmp_path]
    status, said = command("compare", "choco-sgd", "D-PSGD", *flags)
    assert status == 0 and "report.html" in said and "4 studies of 8 trials" in said and "expect about" in said
    ends = pcode.load(tmp_path).groupby("run").last()
    assert ends.groupby(["method", "budget"]).size().tolist() == [4] * 8 and ends["study"].equals(ends["manual_seed"])
    ranks = pd.read_csv(tmp_path / "ranking.csv").set_index(["budget", "method"])
    assert ranks["rank"]["iteration"].dropna().to_dict() == {"D-PSGD": 1, "choco-sgd": 2}
    bits, thrifty = ranks["bits_transmitted"], ranks["bits_transmitted"]["iteration", "choco-sgd"]
    assert bits["iteration", "D-PSGD"] == 5 * thrifty and bits["bits_transmitted", "no communication"] == 0
    assert bits["bits_transmitted"].drop("no communication").tolist() == pytest.approx([thrifty] * 3, rel=0.06)
    assert "the same 60 iterations" in page(tmp_path) and "million bits" in page(tmp_path)

    # The thriftiest method is searched and run once, for both budgets.
    trials = pd.read_csv(tmp_path / "trials.csv").groupby(["method", "budget"])["score"].apply(list)
    assert trials["choco-sgd", "iteration"] == trials["choco-sgd", "bits_transmitted"]
    assert trials["D-PSGD", "iteration"] != trials["D-PSGD", "bits_transmitted"]
    assert sum("is_copy" in path.read_text() for path in tmp_path.glob("parallel_choco_v/*/run.json")) == 4

    before = stamps(tmp_path)
    assert command("compare", "choco-sgd", "D-PSGD", "GNSD", *flags)[0] == 0
    assert {path.parent.name for path, _ in stamps(tmp_path).items() - before.items()} == {"gnsd"}
    assert set(pcode.sweep(tmp_path / "winners.yaml", tmp_path, dry_run=True)["status"]) == {"finished"}
    table = pcode.compare("GNSD", tmp_path, 1, trials=8, seeds=[1, 2], **PROBLEM)
    assert pcode.load(tmp_path).groupby("method")["run"].nunique().to_dict() == dict.fromkeys(["GNSD", *CONTROLS], 2)
    assert set(table["budget"]) == {"iteration"}


def test_each_point_of_a_grid_has_its_own_budget_of_bits_and_one_study_claims_no_win(tmp_path):
    grid = {"base": PROBLEM | {"comm_op": "compress_top_k"}, "grid": {"compress_ratio": [0.5, 0.8]}}
    config = write(tmp_path / "grid.yaml", grid | {"methods": ["CHOCO-SGD", "GNSD"]})
    table = pcode.compare((), tmp_path / "out", 1, config=config, trials=4, studies=1, seeds=[1, 2])
    ranks = plots.ranking(table)
    assert ranks.groupby(["budget", "compress_ratio"])["method"].apply(len).tolist() == [4] * 4
    assert set(ranks["rank"].dropna()) == {1} and "settings" not in ranks
    bits = ranks.query("budget == 'bits_transmitted'").set_index(["method", "compress_ratio"])["bits_transmitted"]
    assert bits["GNSD"].tolist() == pytest.approx(bits["CHOCO-SGD"].tolist(), rel=0.06)
    assert bits["GNSD", 0.5] > 2 * bits["GNSD", 0.8]


@pytest.mark.parametrize(
    ("flags", "budgets"),
    [
        ({"budgets": "bits_transmitted"}, ["bits_transmitted"]),
        ({"budgets": ["simulated_time"], "bandwidth": 1e6}, ["simulated_time"]),
        ({"budgets": "iteration,bits_transmitted", "max_bits": 2e7}, ["iteration", "bits_transmitted"]),
    ],
)
def test_budgets_can_be_chosen(flags, budgets, tmp_path):
    table = pcode.compare(["D-PSGD", "GNSD"], tmp_path, 1, trials=4, seeds=[1], **PROBLEM | flags)
    ranks = plots.ranking(table).dropna(subset="rank")
    assert list(ranks["budget"].unique()) == budgets
    for budget, rows in ranks.groupby("budget"):
        expected = flags.get("max_bits") if budget == "bits_transmitted" else None
        assert rows[budget].tolist() == pytest.approx([expected or rows[budget].min()] * 2, rel=0.02)


def test_private_methods_get_the_same_epsilon_in_the_same_iterations(tmp_path):
    flags = {"data": "least_squares", "arch": "least_squares", "data_dim": 3, "num_train_samples": 400, "dp_clip": 1}
    flags |= {"batch_size": 10, "n_nodes": 4, "graph_topology": "ring", "num_epochs": 2, "eval_n_points": 2}
    ends = pcode.compare(["sgd", "gt_hsgd"], tmp_path, 1, trials=4, seeds=[1], **flags).groupby("run").last()
    assert ends["epsilon"].tolist() == pytest.approx([pcode.run(**flags).metrics["epsilon"].iloc[-1]] * 8, rel=0.006)
    ends = ends.query("budget == 'iteration'").set_index("method")
    assert ends["iteration"].nunique() == 1 and ends["dp_noise_multiplier"]["gt_hsgd"] > 1.2
    assert "not equally private" not in page(tmp_path)


@pytest.mark.parametrize(
    ("flags", "plan"),
    [
        ({}, "8 studies of 128 trials"),
        ({"seeds": [4, 5]}, "2 studies of 128 trials"),
        ({"studies": 12}, "12 studies of 128 trials"),
        ({"num_iterations": 10**8}, "1 study of 48 trials"),
        ({"num_iterations": 10**8, "max_bits": 1e8}, "8 studies of 128 trials"),
        ({"partition_data": None}, "Every node holds all the data"),
        ({"num_iterations": 10**8, "studies": 2, "trials": 100}, "2 studies of 100 trials"),
    ],
)
def test_the_plan_is_said_and_its_default_falls_where_runs_are_costly(flags, plan, caplog):
    caplog.set_level("INFO", "pcode")
    pcode.compare(config="configs/tune.yaml", dry_run=True, **flags)
    assert plan in caplog.text


def test_a_problem_in_memory_that_needs_no_communication_is_said_to(tmp_path, caplog):
    inputs = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
    shard = inputs, inputs.sum(dim=1, keepdim=True) + inputs[:, :1] ** 2
    problem = pcode.Problem(torch.nn.Linear(3, 1), lambda y, t: ((y - t) ** 2).mean(), [shard] * 4)
    flags = {
        "graph_topology": "ring",
        "true_gradient": True,
        "num_epochs": 60,
        "eval_n_points": 6,
        "momentum_factor": 0,
    }
    table = pcode.compare(["D-PSGD", "NIDS"], problem=problem, trials=8, seeds=[1, 2], out=tmp_path, jobs=1, **flags)
    assert list(table["method"].unique()) == ["D-PSGD", "NIDS", *CONTROLS] and set(table["status"]) == {"finished"}
    for said in (caplog.text, page(tmp_path)):
        assert "Nodes that never communicate do as well as" in said
    assert "no clear winner" in page(tmp_path)
    before = stamps(tmp_path)
    pcode.compare(["D-PSGD", "NIDS"], problem=problem, trials=8, seeds=[1, 2], out=tmp_path, jobs=1, **flags)
    assert stamps(tmp_path) == before


def test_a_config_poses_the_problem_and_a_flag_fixes_a_setting(tmp_path, caplog):
    ranges = pcode.compare(["CHOCO-SGD", "BEER"], config="configs/quickstart.yaml", lr=0.5, dry_run=True)
    assert ranges.set_index("method")["consensus_stepsize"].notna().tolist() == [True, True, False, False]
    assert "lr" not in ranges and "values of consensus_stepsize are not used" in caplog.text
    config = write(tmp_path / "run.yaml", PROBLEM | {"optimizer": "gnsd", "lr": 0.1, "manual_seed": 4})
    assert pcode.compare("D-PSGD", config=config, dry_run=True)["lr"].notna().all()
    assert not Path("runs/compare").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the methods"),
        (["CHOKO-SGD"], "Did you mean CHOCO-SGD?"),
        (["sgd", "sgd"], "named twice"),
        (["sgd", "--optimizer", "gnsd"], "Name the methods first"),
        (["sgd", "--manual_seed", 1], "--seeds"),
        (["sgd", "--metric", "mean_test_top1"], "test data must not choose"),
        (["sgd", "--n_nodes", 1], "With one node"),
        (["sgd", "--budgets", "bits"], "--budgets takes any of"),
        (["sgd", "--budgets", "simulated_time"], "needs a clock"),
        (["sgd", "--n_node", 4], "Did you mean"),
    ],
)
def test_a_mistake_is_refused_before_any_run(arguments, message, command, tmp_path):
    problem = {name: value for name, value in PROBLEM.items() if f"--{name}" not in arguments}
    status, said = command("compare", *arguments, *words(problem), "--out", tmp_path / "out")
    assert status == 2 and message in said and not (tmp_path / "out").exists()


def test_a_hook_on_a_parameter_makes_another_problem(tmp_path, caplog):
    inputs, model = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)), torch.nn.Linear(3, 1)
    problem = pcode.Problem(model, torch.nn.MSELoss(), (inputs, inputs.sum(dim=1)))
    flags = {"problem": problem, "n_nodes": 2, "lr": 0.1, "num_epochs": 3, "seeds": [1], "jobs": 1}
    before = pcode.compare("sgd", tmp_path, **flags).query("method == 'sgd'").train_loss.iloc[-1]
    model.weight.register_hook(lambda gradient: 0.1 * gradient)
    assert pcode.compare("sgd", tmp_path, **flags).query("method == 'sgd'").train_loss.iloc[-1] > 1.5 * before
    assert "No method uses" not in caplog.text


@pytest.mark.parametrize(
    ("methods", "flags", "controls"),
    [
        (["PG-EXTRA", "NIDS", "Prox-DASA", "ADMM"], {"l1_penalty": 1e-3}, CONTROLS),
        (["Mudag", "GT-SAGA", "GT-SVRG"], {"batch_size": 2}, CONTROLS),
        (["D-PSGD"], {"byzantine_ids": [1], "attack": "ipm", "aggregator": "median"}, CONTROLS[:1]),
        (["D-PSGD", "GT-HSGD"], {"dp_clip": 1, "dp_seed": 0}, CONTROLS),
    ],
    ids=["composite", "smooth", "attacked", "private"],
)
def test_each_class_of_problems_is_compared_by_names(methods, flags, controls, tmp_path):
    flags = PROBLEM | {"num_iterations": 30, "budgets": "iteration"} | flags
    table = pcode.compare(methods, tmp_path, 1, trials=4, seeds=[1], **flags)
    losses = table.groupby("method", sort=False).mean_train_objective
    assert list(losses.groups) == methods + controls and (losses.last() < losses.first())[methods].all()
    if "dp_clip" in flags:
        assert plots.curves(table, "epsilon", "test_top1").axes[0].get_xlabel() == "privacy loss ε"
