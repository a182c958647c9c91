"""The tuner on real runs."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from pandas.testing import assert_frame_equal
from sweep_cases import BASE, LAZY, forget_plugins, stamps, write

import pcode
from pcode.cli import main
from pcode.experiments.sweep import run_sweep
from pcode.experiments.tune import run_tuning

CONFIGS = Path(__file__).parents[2] / "configs"
TOP_10 = {"comm_op": "compress_top_k", "compress_ratio": 0.9}
METRIC = "mean_train_objective"
FEW = {"trials": 4, "repeats": 1}


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    forget_plugins()


def test_tuning_a_users_algorithm_resumes_and_gives_a_sweep_on_fresh_seeds(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "lazy.py", LAZY)
    base = BASE | {"plugin": "lazy.py", "num_iterations": 20, "eval_n_points": 10}
    sweep = {"base": base, "methods": {"=1+1": "lazy"}, "seeds": [1001, 5]}
    first, before = run_tuning(sweep | {"tune": {"trials": 12, "repeats": 2}}, out).trials, stamps(out)
    tuning = run_tuning(sweep | {"tune": {"trials": 20, "repeats": 2}}, out, jobs=2)
    trials, winner = tuning.trials, tuning.winners.iloc[0]
    assert before.items() < stamps(out).items()
    assert_frame_equal(trials.iloc[: len(first)], first)
    assert trials["manual_seed"].value_counts().to_dict().keys() == {1002, 1003}
    assert (trials["manual_seed"] == 1002).sum() == 20
    assert (pruned := trials[trials["status"] == "pruned"])["spent"].max() < 20 and len(pruned) > 1
    first_seed = trials[trials["manual_seed"] == 1002].set_index(["lr", "pull"])[METRIC].sort_index()
    assert first_seed.loc[[(winner["lr"], winner["pull"])]].min() < first_seed.median()
    assert np.isclose(trials.loc[trials["manual_seed"] == 1003, "lr"], 1.1 * winner["lr"], rtol=0.01).any()
    assert winner["pull"] > 0.5  # on sorted labels, a node's own model is good only if it listens
    assert "'=1+1" in (out / "trials.csv").read_text()

    monkeypatch.chdir(out)
    table = run_sweep(tuning, out)
    runs = table[["method", "lr", "pull", "manual_seed"]].drop_duplicates().to_numpy().tolist()
    assert runs == [["=1+1", winner["lr"], winner["pull"], seed] for seed in (1001, 5)]
    assert pcode.load(out)["run"].nunique() == 2


def test_names_are_enough_and_what_a_method_sets_is_not_searched():
    ranges = run_tuning(CONFIGS / "tune.yaml", dry_run=True).winners.set_index("method")
    assert len(ranges) == 5 and ranges["lr"].notna().all()
    assert ranges["theta"].dropna().index.tolist() == ["TiCoPD"]
    own = {"optimizer": "ticopd", "lr": 0.5, "theta": 0.1, "search": {"beta": {"low": 0.5, "high": 1, "most": 1}}}
    search = {"lr": {"low": 1, "high": 2}, "local_step": {"choices": [1, 4]}}
    sweep = {"base": BASE | {"lr": 9}, "methods": {"a": own, "b": "sgd"}, "tune": {"search": search}}
    a, b = (row.dropna().to_dict() for _, row in run_tuning(sweep, dry_run=True).winners.iterrows())
    assert a.keys() == {"method", "eta", "beta"}
    assert b == {"method": "b", "lr": "1 to 2", "local_step": "1 or 4"}


def test_a_budget_of_bits_is_the_same_for_all(out):
    base = BASE | TOP_10 | {"max_bits": 10**6, "num_iterations": 1000, "eval_freq": 5}
    trials = run_tuning({"base": base, "methods": ["sgd", "parallel_choco_v"], "tune": FEW}, out).trials
    assert trials.loc[trials["status"] == "finished", "spent"].between(10**6, 1.2 * 10**6).all()
    steps = pcode.load(out / ".trials").groupby("optimizer")["iteration"].max()
    assert steps["parallel_choco_v"] > 4 * steps["sgd"]


def test_each_point_of_a_grid_is_tuned_by_validation_accuracy(out):
    tune = FEW | {"metric": "mean_validation_top1", "validation_fraction": 0.2}
    tuning = run_tuning({"base": BASE, "grid": {"graph_topology": ["ring", "complete"]}, "tune": tune}, out)
    best = tuning.trials.groupby("graph_topology", sort=False)["mean_validation_top1"].max()
    assert tuning.winners["mean_validation_top1"].tolist() == best.tolist()
    runs = run_sweep(tuning, out, manual_seed=1).drop_duplicates("run")
    assert (
        runs[["graph_topology", "lr"]].to_numpy().tolist()
        == tuning.winners[["graph_topology", "lr"]].to_numpy().tolist()
    )
    assert set(runs["validation_fraction"]) == {0}


@pytest.mark.parametrize("extend", [True, False])
def test_a_best_value_at_the_edge_extends_the_range_or_is_announced(out, caplog, extend):
    tune = {"trials": 20, "repeats": 1, "extend": extend, "search": {"lr": {"low": 1e-4, "high": 1e-2}}}
    winner = run_tuning({"base": BASE, "tune": tune}, out).winners.iloc[0]
    assert (winner["lr"] > 1e-2) == extend == ("was extended" in caplog.text)
    assert extend or "at the high end of its range" in caplog.text


def test_a_method_that_always_fails_is_named_and_the_others_are_tuned(out, tmp_path, capsys, caplog):
    plugin = write(tmp_path / "lazy.py", LAZY.replace("x -= lr", "x -= 1 / 0 * lr"))
    file = write(tmp_path / "t.yaml", {"base": BASE | {"plugin": plugin.name}, "methods": ["lazy", "sgd"], "tune": FEW})
    assert main(["tune", str(file), "--out", str(out)]) == 1
    assert "lazy has no winner" in caplog.text and "ZeroDivisionError" in caplog.text
    assert f"pcode sweep {out / 'winners.yaml'}" in capsys.readouterr().out
    assert list(yaml.safe_load((out / "winners.yaml").read_text())["methods"]) == ["sgd"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tune: {metric: mean_test_top1}", "test data must not choose"),
        ("tune: {metric: train_loss}", "rewards never communicating"),
        ("tune: {metric: mean_validation_loss}", "validation_fraction"),
        ("tune: {metric: mean_train_los}", "Did you mean mean_train_loss?"),
        ("tune: {trails: 5}", "line 2: tune does not take trails. Did you mean trials?"),
        ("tune: {trials: 0}", "trials must be greater than or equal to 1"),
        ("tune: {search: {weight_decay: {low: 1e-5, high: 1}}}", "never tuned"),
        ("tune: {search: {num_iterations: {choices: [1, 2]}}}", "never tuned"),
        ("tune: {search: {lr: [0.1, 1]}}", "{low: 0.01, high: 1}"),
        ("tune: {search: {lr: {low: 1, high: 0.1}}}", "low < high"),
        ("tune: {search: {lr: {low: 0, high: 1}}}", "low must be greater than 0"),
        ("tune: {search: {lrr: {low: 1, high: 2}}}", "Did you mean lr?"),
        ("methods: {a: {lr: 1, search: {lr: {low: 1, high: 2}}}}", "both set and searched"),
        ("methods: {a: sgd, b: {num_iterations: 99}}", "the same budget"),
        ("base: {lr: 1}", "nothing to tune"),
        ("base: {target_value: 1}", "unequally"),
    ],
)
def test_an_unfair_or_mistaken_tuning_is_refused(out, tmp_path, text, message):
    write(tmp_path / "base.yaml", {"base": BASE})
    with pytest.raises(pcode.InputError, match=re.escape(message)):
        run_tuning(write(tmp_path / "tune.yaml", f"extends: base.yaml\n{text}\n"), out)


# Each is laid around the best settings that are known for its method.
OF_CHOCO = {"lr": [0.3, 0.45, 0.7], "consensus_stepsize": [0.275, 0.3, 0.325, 0.35]}
FINE_GRIDS = {
    "CHOCO-SGD": {"optimizer": "parallel_choco_v", "grid": OF_CHOCO},
    "DeTAG": {"optimizer": "detag", "grid": {"lr": [1.5, 2.2, 3.2, 4.6, 6.8], "gossip_rounds": [1, 2, 3, 4]}},
    "SPARQ-SGD": {"optimizer": "sparq_sgd", "c_incre": 0.1, "grid": OF_CHOCO | {"c_init": [0.1, 1]}},
    "TiCoPD": {
        "optimizer": "ticopd",
        "grid": {"lr": [1, 1.4, 2], "theta": [0.0125, 0.025, 0.05], "eta": [0.001, 0.002, 0.004]},
    },
    "CP-SGD": {
        "optimizer": "cp_sgd",
        "grid": {"lr": [1.1, 1.5, 2], "gamma": [0.02, 0.04, 0.08], "omega": [0.03, 0.05], "alpha": [0.45, 0.65]},
    },
}


@pytest.fixture(scope="module")
def tuned_and_grid(tmp_path_factory):
    def finals(table):
        last = table.groupby("run").tail(1)
        return last.assign(value=last[METRIC].where(last["status"] == "finished", float("inf")))

    out = tmp_path_factory.mktemp("quickstart") / "tuned"
    tuned = finals(run_sweep(run_tuning(CONFIGS / "tune.yaml", out, jobs=2), out, jobs=2)).groupby("method")["value"]
    grids = {"extends": CONFIGS / "tune.yaml", "methods": FINE_GRIDS}
    runs = finals(run_sweep(grids, out.with_name("grid"), jobs=2, eval_n_points=1, eval_grad=False))
    return tuned.mean(), runs


@pytest.mark.slow
@pytest.mark.parametrize("method", FINE_GRIDS)
def test_the_quickstarts_methods_are_tuned_to_within_5_percent_of_a_fine_grid(method, tuned_and_grid):
    tuned, runs = tuned_and_grid
    best = runs[runs["method"] == method].groupby(list(FINE_GRIDS[method]["grid"]))["value"].mean().min()
    assert tuned[method] < 1.05 * best
