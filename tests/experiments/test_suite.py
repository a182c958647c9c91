"""The standing benchmark: its stored results, and a new method's place among them."""

import math
import os
import runpy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from ranks import ROOT

import pcode
from pcode.experiments.compare import CONTROLS, SILENCE
from pcode.experiments.suite import measure, stored
from pcode.experiments.suite.measure import Job
from pcode.experiments.suite.tasks import COSTS, STUDIES, TASKS, Competitor, built_in_methods, competitors, read_tasks
from pcode.plots import profiles

OFFLINE = TASKS[:4]
PLUGIN = """import pcode
from pcode.optim.corrected.exact_diffusion import ExactDiffusion

@pcode.algorithms.register("copied")
class Copied(ExactDiffusion):
    pass

@pcode.algorithms.register("broken")
class Broken(pcode.Algorithm):
    compresses = False

    def step(self, x, gradient, lr):
        x.copy_(self.network.mix(x) - lr * self.missing)
"""


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "mine.py").write_text(PLUGIN)
    yield path
    for name in {"copied", "broken"} & set(pcode.algorithms):
        pcode.algorithms.unregister(name)


def test_built_in_entrants_are_stored_for_the_tasks_as_they_are():
    table = pcode.suite()
    entrants = {each for name in built_in_methods() for each in competitors(name)}
    for task in TASKS:
        own = table[table["task"] == task]
        assert sorted(zip(own["method"], own["compressor"], strict=True)) == sorted(entrants)
    assert set(table["source"]) == {"stored"}


def test_each_method_gets_the_form_of_qsgd_that_its_theory_needs():
    assert [Competitor(name, "quantize_qsgd").flags["is_biased"] for name in ("CHOCO-SGD", "cedas")] == [True, False]


def test_every_task_separates_gossip_methods():
    table = pcode.suite()
    for _, own in table[table["uses_graph"]].groupby("task"):
        assert math.isfinite(own["iteration"].min())
        assert own["iteration"].max() > 3 * own["iteration"].min()


def test_the_page_of_results_is_current():
    page = runpy.run_path(str(ROOT / "website/results_page.py"))["results_page"]()
    assert (ROOT / "docs/results.md").read_text(encoding="utf-8") == page, "Run: make docs"


def test_a_copy_of_a_built_in_method_gets_its_stored_scores(plugin, tmp_path, command):
    tasks = "least-squares,digits-failing"
    status, said = command("suite", "Copied", "--plugin", plugin, "--tasks", tasks, "--out", tmp_path, "--jobs", 1)
    assert status == 0, said
    assert "Copied (run now) solves 1 of 2 tasks" in said
    assert "Copied skips digits-failing" in said
    assert all((tmp_path / name).stat().st_size for name in profiles.FILES)
    table = pd.read_csv(tmp_path / "costs.csv").set_index(["source", "method", "task"]).sort_index()
    copy, original = table.loc["run", "Copied"], table.loc["stored", "exact_diffusion"]
    assert copy["status"].to_dict() == {"least-squares": "solved", "digits-failing": "unsupported"}
    np.testing.assert_allclose(copy[list(COSTS)], original[list(COSTS)], rtol=0.01)
    # Each of 16 nodes sends 20 numbers of 64 bits to two neighbours.
    solved = copy.loc["least-squares"]
    assert solved["bits_transmitted"] == pytest.approx(solved["iteration"] * 16 * 20 * 64 * 2, rel=0.01)


def test_a_fault_in_a_method_is_no_miss(plugin, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "TRIALS", 2)
    with pytest.raises(pcode.RunError, match=r"broken failed on least-squares.*missing"):
        pcode.suite("broken", plugin=plugin, tasks="least-squares", out=tmp_path / "out", jobs=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tasks", "digit"], "Did you mean digits"),
        (["gnsdd"], "gnsd"),
        (["--plugin", "mine.py"], "Name the plugin's method"),
        (["gnsd", "--out", "."], "would be overwritten"),
    ],
)
def test_bad_input_is_refused_before_any_work(words, message, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    status, said = command("suite", *words)
    assert (status, message in said) == (2, True), said
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_standings_count_a_miss_and_an_unsupported_task_as_unsolved():
    costs = {"quick": [10, math.inf], "steady": [100, 50], "narrow": [10, math.nan], "lost": [math.inf, math.inf]}
    rows = [(task, method, cost) for method, own in costs.items() for task, cost in zip("ab", own, strict=True)]
    table = pd.DataFrame(rows, columns=["task", "method", "iteration"])
    table = table.assign(bits_transmitted=table["iteration"], compressor="", source="stored", uses_graph=True)
    shown = profiles.standings(table)[["entrant", "rank by bits", "area by bits", "solved by bits", "supported"]]
    expected = [["steady", 1, 0.75, 2, 2], ["narrow", 2, 0.5, 1, 1], ["quick", 2, 0.5, 1, 2], ["lost", 4, 0, 0, 2]]
    assert shown.to_numpy().tolist() == expected


def test_a_measurement_goes_on_where_it_stopped_and_a_changed_task_has_no_results(tmp_path, monkeypatch):
    (task,), measured = read_tasks("least-squares"), []

    def counted(job):
        measured.append(job.competitor.method)
        return [job.row(cost, 1, "solved", value=len(measured)) for cost in COSTS]

    monkeypatch.setattr(measure, "measure", counted)
    monkeypatch.setattr(stored, "available_cores", lambda: 1)
    for methods, commit in ((["sgd"], "one"), (["sgd", "gnsd"], "one"), (["sgd"], "two")):
        stored.measure_built_ins(methods, [task], commit, {}, tmp_path, tmp_path)
    assert measured == ["sgd", "gnsd", "sgd"]
    rows = stored.read_rows(task, tmp_path)
    assert [(row["method"], row["commit"], row["value"]) for row in rows[::2]] == [
        ("gnsd", "one", 2),
        ("sgd", "two", 3),
    ]
    assert stored.read_rows(replace(task, target=1.0), tmp_path) == []


def data_of(task):
    """Return the flags with which a task finds its data, or skip the test."""
    variable = "PCODE_MNIST" if task.name == "mnist" else "PCODE_LIBSVM"
    if task.name not in OFFLINE and not os.environ.get(variable):
        pytest.skip(f"{variable} does not name the data's folder")
    return {} if task.name in OFFLINE else {"data_dir": os.environ[variable]}


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_the_target_follows_the_rule_and_silent_nodes_miss_it(name, tmp_path):
    (task,) = read_tasks(name)
    job = Job(task, Competitor("sgd"), tmp_path, data_of(task))
    assert measure.target_by_rule(job) == pytest.approx(task.target, rel=0.01)
    flags = {name: value for name, value in task.flags.items() if "failure" not in name} | CONTROLS[SILENCE][0]
    rows = measure.measure(replace(job, task=replace(task, flags=flags)))
    assert [row["status"] for row in rows] == ["missed"] * STUDIES * len(COSTS)


@pytest.mark.slow
def test_three_methods_land_within_the_spread_of_their_stored_studies(tmp_path):
    table = pcode.suite(["gnsd", "parallel_choco_v", "led"], tasks=OFFLINE, out=tmp_path)
    studies = pd.DataFrame(row for task in read_tasks(OFFLINE) for row in stored.read_rows(task))
    spreads = studies.groupby(["task", "method", "compressor", "cost"])["value"].agg(["min", "max"])
    again = table[(table["source"] == "run") & (table["status"] != "unsupported")]
    assert np.isfinite(again["iteration"]).sum() >= 6
    for row in again.itertuples():
        for cost in COSTS:
            low, high = spreads.loc[row.task, row.method, row.compressor, cost]
            assert low <= getattr(row, cost) <= high, (row, cost)
