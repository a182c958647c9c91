"""The search and the pruning rule, on functions whose best values are known."""

import math

import pytest

from pcode.experiments.tune.search import Search
from pcode.experiments.tune.trials import Criterion, Trial, cutoff_after, ranked
from pcode.optim.search import Range

CRITERION = Criterion("iteration", "loss")


def best_of(search, function, rounds=12):
    points = []
    for _ in range(rounds):
        points += search.propose(points, bool(points) and math.isfinite(function(points[0])))
        points.sort(key=function)
    return points[0], points


def test_it_finds_a_minimum_among_numbers_whole_numbers_and_choices():
    def function(point):
        return math.log(point["a"] / 0.2) ** 2 + math.log(point["k"] / 3) ** 2 + (point["c"] != "y")

    best, _ = best_of(Search({"a": Range(0.01, 10.0), "k": Range(1, 8), "c": ("x", "y")}), function)
    assert best == {"a": pytest.approx(0.2, rel=0.15), "k": 3, "c": "y"}


def test_it_passes_the_ends_of_a_range_but_never_its_limit():
    search = Search({"a": Range(0.01, 1.0), "b": Range(0.01, 0.5, most=0.8)})
    best, points = best_of(search, lambda point: abs(math.log(point["a"] / 0.002)) - math.log(point["b"]))
    assert best["a"] == pytest.approx(0.002, rel=0.3)
    assert 0.5 < max(point["b"] for point in points) <= 0.8


def test_it_retreats_from_a_range_in_which_everything_diverges():
    best, _ = best_of(Search({"a": Range(1.0, 10.0)}), lambda point: 1 / point["a"] if point["a"] < 0.1 else math.inf)
    assert 0.08 < best["a"] < 0.1


def trial(values, cutoff=None, status="finished"):
    rows = [{"iteration": 10 * k, "loss": value} for k, value in enumerate(values)]
    stop = next((k + 1 for k, row in enumerate(rows) if cutoff and cutoff.cuts(row)), len(rows))
    made = Trial({}, {}, 0)
    made.record(status, rows[:stop], CRITERION, cutoff)
    return made


def test_only_trials_behind_all_the_leaders_are_pruned():
    quick, slow = [1 / (1 + k) for k in range(11)], [1 - 0.095 * k for k in range(11)]
    cutoff = cutoff_after([trial(quick), trial(slow)], CRITERION)
    assert [trial(values, cutoff).status for values in (quick, slow)] == ["finished"] * 2
    stuck, wild = trial([1] + [0.9] * 10, cutoff), trial([2**k for k in range(11)], cutoff)
    assert [(each.status, each.spent[-1]) for each in (stuck, wild)] == [("pruned", 60), ("pruned", 10)]  # it may lag
    diverged = trial([1, 1, 1, math.nan], status="diverged")
    assert [each.status for each in ranked([diverged, stuck, trial(slow)], CRITERION)] == [
        "finished",
        "pruned",
        "diverged",
    ]


def test_a_trial_that_diverges_on_another_seed_loses():
    lucky, sound = trial([1, 0.1]), trial([1, 0.5])
    lucky.repeats = [trial([1, 1e9], status="diverged")]
    assert ranked([lucky, sound], CRITERION)[0] is sound


def test_leaders_that_are_bad_or_only_began_well_prune_nothing():
    steady = [1 - 0.05 * k for k in range(11)]
    assert cutoff_after([trial([1, 0.1, *[1.1] * 9])] * 4, CRITERION) is None
    assert trial(steady, cutoff_after([trial([1, *[0.1] * 6, *[0.95] * 4])] * 4, CRITERION)).status == "finished"


def test_a_leader_that_blows_up_on_other_seeds_does_not_hide_the_rest():
    lucky, other = trial([1, 0.1]), trial([1, 0.2])
    lucky.repeats = [trial([1, 9])]
    assert ranked([lucky, other], CRITERION)[0] is other


def test_trials_that_go_as_far_as_a_leader_that_blew_up_lose_their_place():
    def at(lr, gamma, loss, *repeats):
        made = trial([1, loss])
        made.point, made.repeats = {"lr": lr, "gamma": gamma}, [trial([1, 0.3, each]) for each in repeats]
        return made

    held, fallen = at(0.5, 0.3, 0.30, 0.30), at(0.5, 0.34, 0.27, 0.9)
    as_far, short_of_it = at(0.4, 0.34, 0.26), at(0.5, 0.32, 0.28)
    assert ranked([held, fallen, as_far, short_of_it], CRITERION)[:2] == [short_of_it, held]
