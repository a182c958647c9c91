"""What users stored with a release opens in every later one.

`samples/runs_vN.zip` holds a run of every algorithm, stopped at step 7, with checkpoints of format N. Never write one
again: when a format changes, `python tests/test_stored_formats.py FILE.zip` makes a further sample.
"""

import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

import pcode
from pcode.registry import is_built_in

SAMPLES = Path(__file__).parent / "samples"
TINY = {"data": "synthetic_heterogeneous", "data_dim": 3, "num_classes": 2, "num_train_samples": 30, "batch_size": 4}
TINY |= {"arch": "linear_classification", "n_nodes": 3, "graph_topology": "path", "dtype": "float64", "lr": 0.05}
TINY |= {"stop_criteria": "iteration", "num_iterations": 7, "steps_per_epoch": 5, "eval_n_points": 1}
SPECIAL = {
    "two ranks": {"optimizer": "parallel_choco", "comm_op": "sign", "processes": 2, "latency": 0.1, "save_model": True},
    "asynchronous server": {"optimizer": "parameter_server", "ps_mode": "async"},
}
SPECIAL["two ranks"] |= {"arch": "mlp", "mlp_hidden": 2, "batch_size": 5}


def names_in(archive):
    with zipfile.ZipFile(archive) as opened:
        return sorted({name.partition("/")[0] for name in opened.namelist()})


@pytest.fixture(scope="module", params=["runs_v1.zip", "runs_v2.zip"])
def stored(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("stored")
    with zipfile.ZipFile(SAMPLES / request.param) as archive:
        archive.extractall(folder)
    return folder


def flags_of(folder):
    record = json.loads((folder / "run.json").read_text())
    return {
        name: record["settings"][name] for name in record["given"] if name not in ("out", "processes", "save_model")
    }


def test_run_folders_load(stored):
    table = pcode.load(stored)
    assert set(table.status) == {"finished"} and table.run.nunique() > 50 and table.train_loss.notna().all()


def test_a_sweeps_folder_loads_in_the_order_of_its_methods(tmp_path):
    with zipfile.ZipFile(SAMPLES / "sweep_folder_v1.zip") as archive:
        archive.extractall(tmp_path)
    table = pcode.plots.summary(pcode.load(tmp_path / "sweep"))
    assert table.method.tolist() == ["Plain", "Tracking"] and table.seeds.tolist() == [2, 2]


def test_saved_models_and_configs_load(stored):
    flags = flags_of(stored / "two ranks") | {"load_model": True, "model_dir": stored / "two ranks" / "models"}
    expected = pcode.load(stored / "two ranks").set_index("iteration").worst_test_loss[7]
    assert pcode.run(**flags).metrics.worst_test_loss[0] == pytest.approx(expected)
    assert pcode.run(config=SAMPLES / "config_v1.yaml").metrics.iteration.iloc[-1] == 7


@pytest.mark.parametrize("name", names_in(SAMPLES / "runs_v1.zip") if __name__ != "__main__" else [])
def test_checkpoints_go_on_as_an_unbroken_run_does(name, stored, tmp_path):
    resumed = pcode.run(resume=stored / name, num_iterations=12, out=tmp_path / "longer")
    unbroken = pcode.run(**flags_of(stored / name) | {"num_iterations": 12})
    assert (resumed.parameters - unbroken.parameters).abs().max() < 1e-9  # the sample is from another CPU
    assert resumed.metrics.bits_transmitted.iloc[-1] == unbroken.metrics.bits_transmitted.iloc[-1]


def test_a_plugin_of_the_first_release_runs_and_resumes(tmp_path):
    with zipfile.ZipFile(SAMPLES / "plugin_run_v1.zip") as archive:
        archive.extractall(tmp_path)
    expected = torch.tensor(json.loads((tmp_path / "at step 12.json").read_text()), dtype=torch.float64)
    (tmp_path / "renamed.py").write_text((SAMPLES / "plugin_v1.py").read_text().replace("self.mean", "self.running"))
    with pytest.raises(pcode.InputError, match=r"lacks state that ReleasedChoco has: average\.running"):
        pcode.run(resume=tmp_path / "run", plugin=tmp_path / "renamed.py", num_iterations=12)
    longer = {"plugin": SAMPLES / "plugin_v1.py", "num_iterations": 12}
    for flags in (flags_of(tmp_path / "run"), {"resume": tmp_path / "run"}):
        assert (pcode.run(**flags | longer).parameters - expected).abs().max() < 1e-9
    pcode.algorithms.unregister("released_choco")


def write_sample(path):
    classes = {pcode.algorithms[name]: name for name in pcode.algorithms if is_built_in(pcode.algorithms[name])}
    cases = {
        f"{name} {number}": {**example, "optimizer": name}
        for algorithm, name in classes.items()
        for number, example in enumerate(algorithm.examples)
    }
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive:
        os.chdir(folder)
        for name, flags in (cases | SPECIAL).items():
            pcode.run(**TINY | flags | {"n_nodes": 3}, out=name)
        for file in sorted(file for file in Path().rglob("*") if file.is_file() and file.name != "log.txt"):
            archive.writestr(str(file), file.read_bytes().replace(folder.encode(), b"."))


if __name__ == "__main__":
    pcode.run(**TINY)  # registers every algorithm
    write_sample(Path(sys.argv[1]).resolve())
