"""The search on real landscapes, against reference settings that about 700 runs found for each."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import pcode
from pcode.datasets.download import offline
from pcode.training.trials import run_trials
from pcode.verdict import score

METRIC = "mean_train_objective"
LANDSCAPES = json.loads((Path(__file__).parents[1] / "golden" / "landscapes.json").read_text())
AT_THE_BRINK = ("net/choco", "net_m9/choco", "digits/sparq")  # Their references nearly diverge, so medians are used.
A9A = {"data_dir": os.environ.get("PCODE_LIBSVM", "data")}
pytestmark = pytest.mark.slow


def on_fresh_seeds(flags, settings, seeds):
    trials = run_trials(flags, [settings | {"manual_seed": seed} for seed in seeds], METRIC)
    curves = [np.array([(row["iteration"], row[METRIC]) for row in each.rows]).T for each in trials]
    return [
        score(steps, values, steps[-1]) if each.status == "finished" else np.inf
        for each, (steps, values) in zip(trials, curves, strict=True)
    ]


def has_a9a():
    try:
        with offline():
            pcode.run(**LANDSCAPES["a9a/choco"]["flags"] | A9A | {"num_iterations": 1})
    except pcode.InputError:
        return False
    return True


def test_no_search_fails_and_the_median_winner_is_within_2_percent_of_the_reference(tmp_path):
    ratios, names = [], [name for name in LANDSCAPES if not name.startswith("a9a") or has_a9a()]
    for name in names:
        landscape, average = LANDSCAPES[name], np.median if name in AT_THE_BRINK else np.mean
        flags, seeds = landscape["flags"] | (A9A if name.startswith("a9a") else {}), landscape["fresh_seeds"]
        best = average(landscape["objective_by_seed"])
        for winner in pcode.tune({"base": flags, "seeds": seeds}, tmp_path / name, studies=3).winners.to_dict(
            "records"
        ):
            found = average(on_fresh_seeds(flags, {each: winner[each] for each in landscape["reference"]}, seeds))
            assert winner["status"] == "tuned" and (found - best) / (landscape["untrained"] - best) < 0.5, name
            ratios.append(found / best)
        print(name, np.round(ratios[-3:], 3))
    print(f"The median ratio is {np.median(ratios):.4f}, and the worst is {max(ratios):.3f}.")
    if len(names) < len(LANDSCAPES):
        pytest.skip("No search failed. For the median, set PCODE_LIBSVM to a folder that holds a9a and a9a.t.")
    assert np.median(ratios) <= 1.02


@pytest.mark.parametrize("name", ["net16/cp", "digits/detag", "digits_torus_m9/ticopd"])
def test_eight_names_for_one_method_are_not_separated(name, tmp_path):
    """Each name has a slightly different range, since equal ranges would give the very same trials."""
    flags = dict(LANDSCAPES[name]["flags"], num_iterations=100)
    method = {"optimizer": flags.pop("optimizer")}
    methods = {f"name {k}": method | {"search": {"lr": {"low": 0.01 + k / 1000, "high": 3 + k / 10}}} for k in range(8)}
    ranks = pcode.plots.ranking(pcode.compare(methods, tmp_path, trials=48, budgets="iteration", **flags))
    ranks = ranks.dropna(subset="rank")
    assert ranks["ratio"].nunique() == 8 and set(ranks["rank"]) == {1}
