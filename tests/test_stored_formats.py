"""What users stored with a release opens in every later one.

`samples/runs_vN.zip` holds a run of every algorithm, stopped at step 7, with checkpoints of format N. Never write one
again: when a format changes, `python tests/test_stored_formats.py FILE.zip` makes a further sample.

Release c0fd360 also wrote `later_runs_v2.zip` (the algorithms that came later, and flags whose meaning has since
changed), `private_run_v2.zip` (stopped by a signal) and `searches_v2.zip` (a comparison and a tuning). The files
`at step 12.json` hold what that release reached when it resumed the runs. `studies_v3.zip` has a comparison with
two studies and two budgets, and a table of trials.

`runs_v3.zip` holds only what format 3 added: a private run that was stopped by a signal and has its key, and a run with
batch norm, beside a plain one. `problem_classes_v3.zip` has a run of each method for min-max, bilevel and manifold
problems, which `python tests/test_stored_formats.py FILE.zip classes` wrote.

`former_meanings_v1.zip` (of 1b36927) and `former_meanings_v2.zip` (of c0fd360) hold unfinished runs whose flags or
files mean something else today, with those files, and a sweep. `expected.json` has what that release reached without a
break, and after lengthening. `written_v1.zip` has a run with its ledger, and a supplement without its figures.
`graph_files_v1.zip` has runs on files that 1b36927 took for plain lists of links, and where it got in 12 and 18 steps.
"""

import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch

import pcode
from pcode.registry import is_built_in
from pcode.runs import checkpoints
from pcode.training.plan import REGISTRIES

SAMPLES = Path(__file__).parent / "samples"
TINY = {"data": "synthetic_heterogeneous", "data_dim": 3, "num_classes": 2, "num_train_samples": 30, "batch_size": 4}
TINY |= {"arch": "linear_classification", "n_nodes": 3, "graph_topology": "path", "dtype": "float64", "lr": 0.05}
TINY |= {"stop_criteria": "iteration", "num_iterations": 7, "steps_per_epoch": 5, "eval_n_points": 1}
SPECIAL = {
    "two ranks": {"optimizer": "parallel_choco", "comm_op": "sign", "processes": 2, "latency": 0.1, "save_model": True},
    "asynchronous server": {"optimizer": "parameter_server", "ps_mode": "async"},
}
SPECIAL["two ranks"] |= {"arch": "mlp", "mlp_hidden": 2, "batch_size": 5}
OF_CLASSES = {
    name: {"arch": arch, "optimizer": name}
    for arch, names in {
        "auc": ("extragradient", "gt_extragradient", "dm_hsgd", "dream"),
        "penalty_tuning": ("d_soba", "sldbo"),
        "pca": ("drsgd", "drgta", "dprgd", "dprgt", "drfgt", "riemannian_sgd"),
    }.items()
    for name in names
}
OF_CLASSES = {
    name: flags | ({"n_components": 2} if flags["arch"] == "pca" else {}) for name, flags in OF_CLASSES.items()
}
OF_CLASSES["optimistic"] = {"arch": "auc", "local_optimizer": "optimistic", "y_constraint": "box", "y_lr_ratio": 2}
IN_MEMORY = {
    "nodes in text": nx.Graph([("2", "0"), ("0", "3"), ("3", "1"), ("2", "3")]),
    "permutations": [np.roll(np.eye(4), 1, 1), np.full((4, 4), 0.25), np.eye(4)[[1, 0, 3, 2]]],
}


def names_in(archive):
    with zipfile.ZipFile(archive) as opened:
        return sorted({name.partition("/")[0] for name in opened.namelist()})


@pytest.fixture(scope="module", params=["runs_v1.zip", "runs_v2.zip"])
def stored(tmp_path_factory, request):
    return extracted(request.param, tmp_path_factory.mktemp("stored"))


def extracted(archive, folder):
    with zipfile.ZipFile(SAMPLES / archive) as opened:
        opened.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    return extracted("later_runs_v2.zip", tmp_path_factory.mktemp("later"))


def distance(result, expected):
    return (result.parameters - torch.tensor(expected["parameters"], dtype=torch.float64)).abs().max()


def flags_of(folder):
    record = json.loads((folder / "run.json").read_text())
    return {
        name: record["settings"][name] for name in record["given"] if name not in ("out", "processes", "save_model")
    }


def test_run_folders_load(stored):
    table = pcode.load(stored)
    assert set(table.status) == {"finished"} and table.run.nunique() > 50 and table.train_loss.notna().all()


def test_a_sweeps_folder_loads_in_the_order_of_its_methods(tmp_path):
    extracted("sweep_folder_v1.zip", tmp_path)
    table = pcode.plots.summary(pcode.load(tmp_path / "sweep"))
    assert table.method.tolist() == ["Plain", "Tracking"] and table.seeds.tolist() == [2, 2]


def test_saved_models_and_configs_load(stored):
    flags = flags_of(stored / "two ranks") | {"load_model": True, "model_dir": stored / "two ranks" / "models"}
    expected = pcode.load(stored / "two ranks").set_index("iteration").worst_test_loss[7]
    assert pcode.run(**flags, buffers="local").metrics.worst_test_loss[0] == pytest.approx(expected)
    assert pcode.run(config=SAMPLES / "config_v1.yaml").metrics.iteration.iloc[-1] == 7


@pytest.mark.parametrize("name", names_in(SAMPLES / "runs_v1.zip") if __name__ != "__main__" else [])
def test_checkpoints_go_on_as_an_unbroken_run_does(name, stored, tmp_path):
    resumed = pcode.run(resume=stored / name, num_iterations=12, out=tmp_path / "longer")
    unbroken = pcode.run(**flags_of(stored / name) | {"num_iterations": 12})
    assert (resumed.parameters - unbroken.parameters).abs().max() < 1e-9  # the sample is from another CPU
    assert resumed.metrics.bits_transmitted.iloc[-1] == unbroken.metrics.bits_transmitted.iloc[-1]


@pytest.fixture(scope="module")
def of_classes(tmp_path_factory):
    return extracted("problem_classes_v3.zip", tmp_path_factory.mktemp("classes"))


@pytest.mark.parametrize("name", OF_CLASSES)
def test_runs_on_other_classes_of_problems_open_and_go_on(name, of_classes, tmp_path):
    test_checkpoints_go_on_as_an_unbroken_run_does(name, of_classes, tmp_path)
    again = pcode.run(**flags_of(of_classes / name)).model()
    torch.testing.assert_close(pcode.load_model(of_classes / name).state_dict(), again.state_dict())


def test_a_plugin_of_the_first_release_resumes_once_it_has_fields(tmp_path):
    extracted("plugin_run_v1.zip", tmp_path)
    expected = torch.tensor(json.loads((tmp_path / "at step 12.json").read_text()), dtype=torch.float64)
    (tmp_path / "renamed.py").write_text(
        (SAMPLES / "plugin_v1_with_fields.py").read_text().replace("self.mean", "self.running")
    )
    with pytest.raises(pcode.InputError, match=r"lacks state that ReleasedChoco has: average\.running"):
        pcode.run(resume=tmp_path / "run", plugin=tmp_path / "renamed.py", num_iterations=12)
    with pytest.raises(pcode.InputError, match="without a constructor"):
        pcode.run(resume=tmp_path / "run", plugin=SAMPLES / "plugin_v1.py", num_iterations=12)
    longer = {"plugin": SAMPLES / "plugin_v1_with_fields.py", "num_iterations": 12}
    for flags in (flags_of(tmp_path / "run"), {"resume": tmp_path / "run"}):
        assert (pcode.run(**flags | longer).parameters - expected).abs().max() < 1e-9
    pcode.algorithms.unregister("released_choco")


@pytest.mark.parametrize("name", [name for name in names_in(SAMPLES / "later_runs_v2.zip") if ".json" not in name])
def test_later_runs_load_and_resume_as_their_release_did(name, later, tmp_path):
    assert pcode.load(later / name).iteration.iloc[-1] == 7
    expected = json.loads((later / "at step 12.json").read_text())[name]
    resumed = pcode.run(resume=later / name, num_iterations=12, out=tmp_path / "longer")
    assert distance(resumed, expected) < 1e-9
    assert resumed.metrics.bits_transmitted.iloc[-1] == expected["bits_transmitted"]


def test_a_published_command_goes_on_with_the_unfinished_run_of_an_earlier_release(tmp_path):
    name = "epochs of one evaluation"
    run = extracted("later_runs_v2.zip", tmp_path) / name
    flags, record = flags_of(run), json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"status": "interrupted"}))
    resumed = pcode.run(**flags | {"n_mpi_process": 3, "num_iterations": 12}, out=run)
    assert distance(resumed, json.loads((tmp_path / "at step 12.json").read_text())[name]) < 1e-9


@pytest.fixture
def former(tmp_path, monkeypatch):
    """Extracts a sample of former meanings into the working folder. Its plugin's parts are removed afterwards."""

    def extract(version):
        return json.loads((extracted(f"former_meanings_v{version}.zip", tmp_path) / "expected.json").read_text())

    monkeypatch.chdir(tmp_path)
    before = [set(registry) for registry in REGISTRIES]
    yield extract
    for registry, names in zip(REGISTRIES, before, strict=True):
        for name in set(registry) - names:
            registry.unregister(name)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (version, name)
        for version in (1, 2)
        for name in names_in(SAMPLES / f"former_meanings_v{version}.zip")
        if name not in ("expected.json", "f", "sweep")
    ],
)
def test_an_unfinished_run_keeps_its_meaning_through_every_resume(version, name, former):
    expected = former(version)[name]
    flags = {key: value for key, value in expected["flags"].items() if key == "plugin"}
    flags |= {"graph_topology": IN_MEMORY[name]} if name in IN_MEMORY else {}
    assert pcode.load_model(name, **flags) is not None
    resumed = pcode.run(resume=name, **flags)
    tolerance = 1e-9 if "dtype" in expected["flags"] else 1e-6
    assert distance(resumed, expected) < tolerance
    assert resumed.settings["dtype"] == expected["flags"].get("dtype", "float32")
    if expected["longer"]:
        longer = pcode.run(resume=name, num_iterations=18, **flags)
        assert distance(longer, {"parameters": expected["longer"]}) < tolerance


@pytest.mark.parametrize("name", sorted(set(names_in(SAMPLES / "graph_files_v1.zip")) - {"expected.json", "f"}))
def test_a_run_of_the_first_release_keeps_the_graph_that_it_read(name, tmp_path, monkeypatch):
    monkeypatch.chdir(extracted("graph_files_v1.zip", tmp_path))
    for steps, expected in json.loads(Path("expected.json").read_text())[name].items():
        assert distance(pcode.run(resume=name, num_iterations=int(steps)), expected) < 1e-9


@pytest.mark.parametrize(
    ("name", "flags"),
    [("column of ids", {}), ("column of ids", {"keep_ids": True}), ("header of years", {"header": False})],
)
def test_the_same_command_goes_on_with_an_earlier_run_on_a_table(name, flags, former):
    expected = former(2)[name]
    with pytest.raises(pcode.InputError, match="--keep_ids True → False"):
        pcode.run(**expected["flags"], keep_ids=False, out=name)
    assert distance(pcode.run(**expected["flags"], **flags, out=name), expected) < 1e-9


def test_an_earlier_sweep_is_kept_if_asked_and_is_otherwise_superseded(former):
    former(2)
    stored = pcode.load("sweep")
    sweep = {"base": flags_of(next(Path("sweep/sgd").iterdir())), "seeds": [1, 2]}
    del sweep["base"]["manual_seed"], sweep["base"]["method"]
    kept = pcode.sweep(sweep, "sweep", jobs=1, keep_old_results=True)
    assert sorted(kept.wall_time) == sorted(stored.wall_time) and pcode.load("sweep").run.nunique() == 2
    pcode.sweep(sweep, "sweep", jobs=1)
    assert sorted(pcode.load("sweep/.superseded/sgd").wall_time) == sorted(stored.wall_time)
    assert pcode.load("sweep").run.nunique() == 2


def test_an_earlier_run_stands_for_one_method_only(former):
    former(2)
    base = {name: value for name, value in flags_of(next(Path("sweep/sgd").iterdir())).items() if name != "method"}
    sweep = {"base": base, "methods": {"default": {}, "with ids": {"keep_ids": True}}}
    runs = pcode.sweep(sweep, "sweep", jobs=1, keep_old_results=True)
    assert runs.groupby("method").status.last().tolist() == ["finished", "finished"]


def test_a_stored_ledger_tells_a_runs_models_from_edited_ones(tmp_path):
    run = extracted("written_v1.zip", tmp_path / "as written") / "run"
    assert pcode.run(resume=run, num_iterations=9).status == "finished"
    run = extracted("written_v1.zip", tmp_path / "edited") / "run"
    (run / "models/local_model_1.pth").write_bytes(b"mine")
    with pytest.raises(pcode.InputError, match=r"local_model_1\.pth would be overwritten"):
        pcode.run(resume=run, num_iterations=9)


def test_a_stored_supplement_loads_and_repeats_its_runs(tmp_path):
    folder = extracted("written_v1.zip", tmp_path) / "supplement"
    tables = pcode.load(folder / "results"), pcode.sweep(folder / "sweep.yaml", tmp_path / "rerun", jobs=1)
    stored, again = (each.groupby(["method", "manual_seed"]).train_loss.last().to_dict() for each in tables)
    assert len(stored) == 4 and again == pytest.approx(stored, abs=1e-9)


def test_an_unfinished_private_run_resumes_with_its_noise_and_its_account(tmp_path):
    pytest.importorskip("opacus")
    expected = json.loads((extracted("private_run_v2.zip", tmp_path) / "at step 12.json").read_text())
    assert set(pcode.load(tmp_path / "run").status) == {"interrupted"}
    resumed = pcode.run(resume=tmp_path / "run")
    assert resumed.status == "finished" and distance(resumed, expected) < 1e-9
    assert resumed.metrics.epsilon.iloc[-1] == pytest.approx(expected["epsilon"])


@pytest.mark.parametrize("name", ["plain", "batch norm", "private"])
def test_checkpoints_of_format_3_resume_as_their_release_did(name, tmp_path):
    expected = json.loads((extracted("runs_v3.zip", tmp_path) / "at step 12.json").read_text())[name]
    for buffer, values in expected.get("statistics at step 7", {}).items():
        assert pcode.load_model(tmp_path / name).get_buffer(buffer).tolist() == values
    resumed = pcode.run(resume=tmp_path / name, num_iterations=12)
    assert distance(resumed, expected) < 1e-9
    assert resumed.metrics.iloc[-1][list(expected["metrics"])].to_dict() == pytest.approx(expected["metrics"])


def test_a_release_that_knows_of_no_secret_key_refuses_a_new_checkpoint(tmp_path, monkeypatch):
    pcode.run(**TINY, dp_clip=1, dp_noise_multiplier=1, out=tmp_path)
    monkeypatch.setattr(checkpoints, "FORMAT", 2)
    with pytest.raises(pcode.InputError, match="from a later pcode"):
        pcode.run(resume=tmp_path, num_iterations=12)


def test_a_comparisons_folder_loads_and_is_reported(tmp_path):
    runs = pcode.load(extracted("searches_v2.zip", tmp_path) / "comparison")
    table = pcode.plots.summary(runs).set_index("method")
    losses = {"D-PSGD": 0.101983, "gnsd": 0.100084, "no communication": 0.571163, "all-reduce": 0.086325}
    assert table.train_loss.to_dict() == pytest.approx(losses, abs=1e-6) and set(table.seeds) == {2}
    pcode.plots.report(runs, tmp_path / "again.html")
    assert all(label in (tmp_path / "again.html").read_text(encoding="utf-8") for label in losses)


def test_a_tunings_trials_load_and_its_winners_run(tmp_path):
    folder = extracted("searches_v2.zip", tmp_path) / "tuning"
    (tried,) = pcode.load(folder / ".trials" / "sgd").optimizer.unique()
    winners = pcode.sweep(folder / "winners.yaml", out=tmp_path / "winners", jobs=1)
    assert set(winners.optimizer) == {tried} and set(winners.status) == {"finished"}
    assert set(winners.lr) <= set(pcode.load(folder / ".trials" / "sgd").lr)


def test_the_studies_of_a_stored_comparison_are_reported_and_run_on_their_own_seeds(tmp_path):
    folder = extracted("studies_v3.zip", tmp_path) / "comparison"
    stored = pcode.load(folder)
    ranks = pcode.plots.ranking(stored)
    assert ranks.groupby("budget").size().to_dict() == {"iteration": 4, "bits_transmitted": 4}
    again, names = (
        pcode.sweep(folder / "winners.yaml", tmp_path / "again"),
        ["method", "budget", "study", "manual_seed"],
    )
    before, after = (each.groupby(names).lr.first().to_dict() for each in (stored, again))
    assert before == after and len(before) == 16


def test_stored_trials_are_reused_if_old_results_are_kept(tmp_path):
    (stored,) = (extracted("studies_v3.zip", tmp_path) / "trials").iterdir()
    sweep = {"base": {name: TINY[name] for name in TINY if name != "lr"}, "tune": {"trials": 4}}
    pcode.tune(sweep, tmp_path / "out")
    table = max((tmp_path / "out" / ".trials").iterdir(), key=lambda path: path.stat().st_size)
    table.write_bytes(stored.read_bytes())  # Its name is a hash of the settings, which a release may change.
    scores = pcode.tune(sweep, tmp_path / "out", keep_old_results=True).trials.score.tolist()
    assert scores == [outcome["score"] for _, outcome in json.loads(stored.read_text())["trials"]]
    assert table.read_bytes() == stored.read_bytes()


def write_sample(path, only=None):
    classes = {pcode.algorithms[name]: name for name in pcode.algorithms if is_built_in(pcode.algorithms[name])}
    cases = {
        f"{name} {number}": {**example, "optimizer": name}
        for algorithm, name in classes.items()
        for number, example in enumerate(algorithm.examples)
    }
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
        os.chdir(folder)
        for name, flags in (only or cases | SPECIAL).items():
            pcode.run(**TINY | flags | {"n_nodes": 3}, out=name)
        for file in sorted(file for file in Path().rglob("*") if file.is_file() and file.name != "log.txt"):
            archive.writestr(str(file), file.read_bytes().replace(folder.encode(), b"."))


if __name__ == "__main__":
    pcode.run(**TINY)  # registers every algorithm
    write_sample(Path(sys.argv[1]).resolve(), OF_CLASSES if sys.argv[2:] == ["classes"] else None)
