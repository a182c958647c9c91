"""Every recipe at a tiny size, and the command around them."""

import os
import re
import runpy
from pathlib import Path

import data_files
import pytest
from matplotlib.text import Text

import pcode
from pcode.experiments.reproduce import api
from pcode.experiments.reproduce.claims import UNCHECKED
from pcode.experiments.reproduce.published import DIFFERS, LEVEL, MATCHES, readings
from pcode.experiments.reproduce.recipe import find_recipe, recipe_names
from pcode.experiments.run_cache import perform
from pcode.experiments.sweep.file import read_sweep

NAMES = [
    *("base-k", "beer", "beer-mnist", "choco-compressors", "choco-gossip", "choco-scaling", "choco-sgd", "cp-sgd"),
    *("detag", "docom", "docom-leaf", "docom-mnist", "ef21", "fspda", "motef", "relay-sgd", "sparq-sgd", "ticopd"),
]
DOCS = Path(__file__).parents[2] / "docs"
FEW_STEPS = {"stop_criteria": "iteration", "num_iterations": 4, "eval_freq": 4, "steps_per_epoch": 2, "eval_subset": 8}
TINY = {**FEW_STEPS, "manual_seed": 1}
NO_TUNING = {"lr": 0.01, "gossip_rounds": 2} | dict.fromkeys(
    ["consensus_stepsize", "gamma", "omega", "eta", "theta", "side_length", "momentum_beta"], 0.1
)
SMALLER = {
    "base-k": {"n_nodes": 6, "num_train_samples": 6},
    # A start so near the optimum that the steps to reach it can be counted.
    "relay-sgd": {"problem_seed": 0, "r0": 1e-4, "target_value": 1e-30},
}
WRITERS = {
    "mnist": data_files.write_mnist,
    "cifar10": data_files.write_cifar10,
    "femnist": lambda folder: data_files.write_femnist(folder, n_nodes=4),
    "epsilon": lambda folder: data_files.write_libsvm_set(folder, "epsilon"),
    "a9a": lambda folder: data_files.write_libsvm_set(folder, "a9a", train=200),
}
LARGE_MODELS = {
    "choco-compressors": {"n_nodes": 3, "batch_size": 2, "base_batch_size": 24, "consensus_stepsize": 0.1},
    "choco-scaling": {"n_nodes": 32, "batch_size": 2, "lr": 0.03, "consensus_stepsize": 0.2, "eval_subset": 2},
    "docom": {"n_nodes": 4, "batch_size": 2},
}


def paper_data(name):
    return read_sweep(find_recipe(name).sweep("paper")).base.get("data")


def words(flags):
    return [word for name, value in flags.items() for word in (f"--{name}", value)]


def test_the_list_shows_every_recipe(command):
    status, said = command("reproduce", "--list")
    assert status == 0 and [line.split()[0] for line in said.splitlines()] == NAMES == recipe_names()


@pytest.mark.parametrize("name", NAMES)
def test_a_quick_recipe_runs_draws_and_judges_at_a_tiny_size(name, tmp_path, monkeypatch):
    recipe, drawn = find_recipe(name), []
    monkeypatch.setattr(api, "render", lambda figure, form: drawn.append(figure) or b"")  # rendering is the slow part
    findings = api.Reproduction(recipe, "quick", tmp_path, TINY | NO_TUNING | SMALLER.get(name, {})).carry_out()
    assert set(findings.summary["method"]) == set(read_sweep(recipe.sweep("quick")).methods)
    assert findings.verdicts and UNCHECKED not in {verdict.word for verdict in findings.verdicts}
    assert len(drawn) == len(recipe.figures)
    for figure in drawn:
        face = " ".join(" ".join(text.get_text() for text in figure.findobj(Text)).split())
        assert ("Stand-in data, not the paper's numbers" in face) == bool(recipe.stand_in)
        assert "Changed from the recipe: stop_criteria=iteration" in face
        assert not (recipe.stand_in and "published" in face)
        assert all(panel.lines or panel.images for panel in figure.axes)


def test_tuning_takes_every_seed_and_a_second_call_only_redraws(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = ["reproduce", "detag", *words(FEW_STEPS), "--kappa", 1, "--format", "svg"]
    status, said = command(*call)
    out = tmp_path / "runs/detag-quick"
    final = pcode.load(out).query("method == 'DeTAG' and iteration == 4").groupby("lr")["mean_train_objective"]
    assert status == 0 and final.size().tolist() == [3, 3]
    assert re.search(rf"DeTAG .* lr={final.mean().idxmin():g} ", said)

    written = {path: path.read_bytes() for path in (out / "detag.svg", out / "results.md")}
    for path in written:
        path.unlink()
    monkeypatch.setattr(perform, "perform", lambda task: pytest.fail(f"{task} was run again"))
    assert command(*call)[0] == 0
    assert {path: path.read_bytes() for path in written} == written


@pytest.mark.parametrize("name", NAMES)
def test_a_paper_recipe_validates_without_data(name, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, said = command("reproduce", name, "--scale", "paper", "--dry_run", "True")
    assert status == 0 and "runs are valid" in said and "Stand-in" not in said
    assert not list(tmp_path.iterdir())


def test_a_recipe_runs_each_setting_on_every_seed(tmp_path):
    tasks = api.Reproduction(find_recipe("choco-sgd"), "paper", tmp_path, {}).tasks
    assert len(tasks) == 2 * 11 * 5  # splits, settings and seeds


def test_paper_scale_marks_what_is_published(command, tmp_path, monkeypatch):
    data_files.write_libsvm_set(tmp_path, "epsilon")
    monkeypatch.setattr(api, "draw", lambda *_: None)
    monkeypatch.setattr(api, "render", lambda *_: b"")
    flags = {**TINY, "data_dir": tmp_path, "out": tmp_path / "out", "partition_data": "sorted", "lr": 1}
    status, said = command("reproduce", "choco-sgd", "--scale", "paper", *words(flags))
    assert status == 0
    assert re.search(r"published +ours", said) and re.search(r"D-PSGD .* 1\.1e-3 .*no target", said)
    assert "'published' was not measured here" in said
    assert f"{UNCHECKED.upper()}: On shuffled data" in said


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if paper_data(name) in WRITERS])
def test_a_paper_recipe_takes_a_few_steps_on_files_of_its_format(name, tmp_path):
    recipe = find_recipe(name)
    WRITERS[paper_data(name)](tmp_path)
    flags = {**TINY, "num_iterations": 2, "data_dir": str(tmp_path), **LARGE_MODELS.get(name, {})}
    findings = api.Reproduction(recipe, "paper", tmp_path / "out", flags).carry_out()
    assert set(findings.summary["method"]) == set(read_sweep(recipe.sweep("paper")).methods)
    assert (findings.summary["status"] == "finished").mean() > 0.5  # DCD and ECD may diverge at once
    assert all(path.stat().st_size for path in findings.files)
    by_size = [each for each in recipe.figures.values() if "n_nodes" in each.x and "n_nodes" in flags]
    assert len(findings.files) == 1 + len(recipe.figures) - len(by_size)
    unchecked = [verdict for verdict in findings.verdicts if verdict.word == UNCHECKED]
    assert all("n_nodes" in verdict.claim.where and "n_nodes" in flags for verdict in unchecked)


@pytest.mark.parametrize("name", NAMES)
def test_every_setting_at_paper_scale_names_its_origin(name):
    for line in find_recipe(name).sweep("paper").read_text(encoding="utf-8").splitlines():
        setting, _, comment = line.partition("#")
        if re.search(r": +(?!&\S+ *$)\S", setting) and not setting.startswith("version"):
            assert re.match(r" (paper|scripts|ours)\b", comment), line


@pytest.mark.parametrize("name", NAMES)
def test_a_quick_recipe_has_three_seeds_and_is_tuned_without_test_data(name):
    recipe = find_recipe(name)
    seeds = read_sweep(recipe.sweep("quick")).seeds
    assert (len(seeds) == 3 or "problem_seed" in recipe.per) and "test" not in recipe.tuned_by


@pytest.mark.parametrize("name", NAMES)
def test_the_gallery_shows_each_recipe_and_figure(name):
    recipe, page = find_recipe(name), (DOCS / "gallery.md").read_text(encoding="utf-8")
    assert f"\n## {name}\n" in page
    assert all(f"(gallery/{each}.png)" in page and (DOCS / f"gallery/{each}.png").is_file() for each in recipe.figures)
    scale, claims = re.search(rf"\(#{name}\) \|[^|]*\| `(\w+)` \|[^|]*\|([^|]*)\|", page).groups()
    counted = sum(map(int, re.findall(r"\d+", claims)))
    assert counted == sum(not claim.scales or scale in claim.scales for claim in recipe.claims)


@pytest.mark.parametrize("name", ["choco-compressors", "choco-scaling", "choco-sgd"])
def test_a_medium_recipe_runs_on_mnist_and_shows_no_published_value(name, tmp_path, monkeypatch):
    data_files.write_mnist(tmp_path)
    monkeypatch.setattr(api, "draw", lambda *_: None)
    monkeypatch.setattr(api, "render", lambda *_: b"")
    flags = TINY | {"lr": 0.01, "consensus_stepsize": 0.1, "data_dir": str(tmp_path), "compute_optimum": False}
    flags |= {"n_nodes": 32} if name == "choco-scaling" else {}
    reproduction = api.Reproduction(find_recipe(name), "medium", tmp_path / "out", flags)
    findings = reproduction.carry_out()
    assert set(findings.summary["method"]) == set(read_sweep(find_recipe(name).sweep("medium")).methods)
    assert "Stand-in data" in reproduction.note and "MNIST" in reproduction.note and not findings.readings


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ([], "Name a recipe"),
        (["ticpod"], "Did you mean ticopd"),
        (["../papers/docom"], "is not a recipe"),
        (["docom", "--list"], "takes nothing else"),
        (["docom", "--scale", "huge"], "invalid choice"),
        (["docom", "--scale", "medium"], "Use --scale quick or paper"),
        (["docom", "--scal", "paper"], "Did you mean --scale"),
        (["docom", "--out", " "], "must name a folder"),
        (["docom", "--num_iterations", "many"], "num_iterations"),
        (["docom", "--resume", "here"], "resumes its runs by itself"),
        (["docom", "--skip_eval", "True"], "needs scores"),
        (["docom", "--scale", "paper"], "all_data_0_niid_0_keep_0_train_9.json is missing"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, remedy, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, said = command("reproduce", *arguments)
    assert status == 2 and remedy in said
    assert not list(tmp_path.iterdir())


def test_relay_sgds_step_counts_are_the_published_ones(tmp_path):
    recipe = find_recipe("relay-sgd")
    sweep = read_sweep(recipe.sweep("paper"))
    methods = {label: each.flags | each.grid["row"][0] for label, each in sweep.methods.items()}
    runs = pcode.sweep({"base": sweep.base | {"num_iterations": 320}, "methods": methods}, out=tmp_path)
    found = list(readings(recipe, runpy.run_path(str(recipe.folder / recipe.derive))["derive"](runs)))
    assert [each.word for each in found] == [MATCHES] * 9


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("relay-sgd", 98), ("docom-leaf", 2), ("beer", 22)])
def test_published_numbers_are_met_at_paper_scale(name, count, tmp_path):
    if name == "beer" and "PCODE_LIBSVM" not in os.environ:
        pytest.skip("PCODE_LIBSVM does not name a folder with a9a.")
    flags = {"data_dir": os.environ["PCODE_LIBSVM"]} if name == "beer" else {}
    words = [each.word for each in api.Reproduction(find_recipe(name), "paper", tmp_path, flags).carry_out(2).readings]
    assert words.count(MATCHES) + words.count(LEVEL) == count and DIFFERS not in words
