"""What users stored with a release opens in every later one.

`samples/runs_v1.zip` holds a run of every algorithm, stopped at step 7. Never write it again: when a format changes,
`python tests/test_stored_formats.py FILE.zip` makes a further sample.
"""

import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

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


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with zipfile.ZipFile(SAMPLES / "runs_v1.zip") as archive:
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
