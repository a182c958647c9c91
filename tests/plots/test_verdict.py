"""The score, the paired test and the ranking, against SciPy and on comparisons whose truth is known."""

import json

import numpy as np
import pandas as pd
import pytest
from made_up_comparison import METHODS, METRIC, comparison, final_run
from made_up_runs import grid, legend, line, run, table
from scipy import stats

import pcode
from pcode import plots
from pcode.experiments.tune.trials import Criterion
from pcode.plots.ranking import Ranking
from pcode.verdict import Sample, Verdict, cost_of_target, paired_gap, score


def ending_at(finals, studies=None, **settings):
    """Each method's seeds stay at the given values after the start."""
    runs = []
    for method, values in finals.items():
        for seed, value in enumerate(values):
            frame = final_run(method, seed, studies[seed] if studies else seed, 1, **settings)
            runs.append(frame.drop(columns="mean_suboptimality").assign(**{METRIC: [9.0] + [value] * 10}))
    return table(*runs)


def test_the_score_is_over_the_last_tenth_of_the_budget_on_its_own_axis():
    assert score(np.arange(0, 31.0), np.arange(0, 31.0), 30) == np.mean([27, 28, 29, 30])
    bits = np.array([0, 50, 80, 85, 88, 91, 92, 94, 96, 98, 100.0])
    frame = final_run("A", 1, 0, 1, "bits_transmitted").assign(bits_transmitted=bits, **{METRIC: np.arange(11.0)})
    assert plots.ranking(frame)[METRIC].item() == np.mean([5, 6, 7, 8, 9, 10])
    assert plots.ranking(frame.assign(budget="iteration"))[METRIC].item() == 9.5


@pytest.mark.parametrize("budget", ["iteration", "bits_transmitted"])
@pytest.mark.parametrize("steps", [17, 45, 49, 50, 51, 131])
@pytest.mark.parametrize("rounded", [np.floor, np.ceil])
def test_the_same_evaluations_count_whatever_the_number_of_steps(budget, steps, rounded):
    """A limit of bits or time is evaluated just after each tenth, and the run's end overshoots it."""
    iterations = rounded(np.arange(11) * (steps - 0.01 * (rounded is np.ceil)) / 10)
    columns = {"iteration": iterations, "bits_transmitted": 7 * iterations, METRIC: np.arange(11.0)}
    assert plots.ranking(final_run("A", 1, 0, 1, budget).assign(**columns))[METRIC].item() == 9.5


@pytest.mark.parametrize(("points", "counted"), [(10, 2), (20, 3)])
@pytest.mark.parametrize("length", [{"num_iterations": 400}, {"num_iterations": 5000, "max_bits": 24_000_000}])
def test_the_same_evaluations_count_for_a_method_that_sends_in_bursts(length, points, counted):
    flags = {"data": "digits", "arch": "logistic_regression", "n_nodes": 8, "graph_topology": "ring"}
    rows = pcode.run(**flags | length, optimizer="led", local_steps=7, eval_n_points=points).metrics
    expected = pytest.approx(rows[METRIC].tail(counted).mean())
    assert Criterion(METRIC, "bits_transmitted").judge("finished", rows.to_dict("records")).score == expected
    frame = final_run("A", 1, 0, 1, "bits_transmitted").iloc[[0] * len(rows)].reset_index(drop=True)
    columns = {name: rows[name] for name in ("iteration", "bits_transmitted", "rounds", METRIC)}
    assert plots.ranking(frame.assign(**columns))[METRIC].item() == expected


def test_the_cost_of_a_target_that_is_lost_again():
    costs, values = np.arange(5.0), np.array([4, -1, 3, -1, -2.0])
    assert (cost_of_target(costs, values, 0), cost_of_target(costs, values, 0, for_good=True)) == (0.8, 2.75)
    assert np.isnan(cost_of_target(costs, values, -3)) and cost_of_target(costs, values, 4) == 0


def test_ratios_are_scipys_paired_intervals_of_logarithms_at_the_bonferroni_level():
    values = np.exp(np.random.default_rng(0).normal([[0], [0.3], [1]], 0.1, (3, 6)))
    ranks = plots.ranking(ending_at(dict(zip("ABC", values, strict=True))).sample(frac=1, random_state=0))
    for row, own in zip(ranks.to_dict("records")[1:], values[1:], strict=True):
        interval = stats.ttest_rel(np.log(own), np.log(values[0])).confidence_interval(1 - 0.05 / 3)
        assert [row["ratio_low"], row["ratio_high"]] == pytest.approx(np.exp(interval))
        assert row["ratio"] == pytest.approx(stats.gmean(own / values[0]))


def test_seeds_are_paired_by_their_numbers():
    gap = paired_gap(Sample(np.array([1, 5, 9.0]), [1, 2, 3]), Sample(np.array([8, 7, 0, 4.0]), [3, 7, 1, 2]))
    assert gap[:3] == (1, 1, 1)


@pytest.mark.parametrize("studies", [8, 2])
def test_eight_names_for_one_method_are_separated_in_at_most_one_comparison_of_twenty(studies):
    random, seeds, count = np.random.default_rng(0), np.arange(8), 400
    groups, separated, separated_by_seeds = seeds % studies, 0, 0
    for _ in range(count):
        luck = random.normal(0, 0.1, (8, studies))[:, groups]  # of each tuning, which its seeds share
        scores = np.exp(luck + random.normal(0, 0.2, 8) + random.normal(0, 0.01, (8, 8)))
        separated += max(Verdict([Sample(own, seeds, groups) for own in scores]).rank) > 1
        separated_by_seeds += studies == 2 and max(Verdict([Sample(own, seeds) for own in scores]).rank) > 1
    assert separated <= 0.05 * count
    assert studies != 2 or separated_by_seeds > 0.5 * count


def test_shared_studies_count_once_and_one_study_gives_only_an_order():
    finals = {"B": [1.3, 1.3, 1.3, 1.5, 1.5, 1.5], "A": [1.0] * 6}
    assert plots.ranking(ending_at(finals))["rank"].tolist() == [1, 2]
    assert plots.ranking(ending_at(finals, [0, 0, 0, 1, 1, 1]))["rank"].tolist() == [1, 1]
    once = ending_at(finals, [0] * 6)
    assert plots.ranking(once)[["method", "rank", "worst_rank"]].values.tolist() == [["A", 1, 2], ["B", 1, 2]]
    [said] = plots.conclusions(once)
    assert "the order is A (uncompressed) and B" in said and "win" not in said


@pytest.mark.parametrize(
    ("other", "word", "rank"),
    [
        ([1.005, 1.0051, 1.0049], "within 1%", 1),
        ([1.008, 1.009, 1.01], "worse by under 1%", 1),
        ([0.9, 1.0, 1.2], "undecided", 1),
        ([1.02, 1.021, 1.019], "worse", 2),
    ],
)
def test_a_win_needs_more_than_one_percent_and_undecided_is_not_equal(other, word, rank):
    frame = ending_at({"A": [1, 1, 1], "B": other})
    assert plots.ranking(frame).loc[1, ["verdict", "rank"]].tolist() == [word, rank]
    assert ("wins" in plots.conclusions(frame)[0]) == (rank == 2)


def test_values_that_are_not_positive_are_compared_by_differences():
    frame = ending_at({"A": [-1, 0, 1], "B": [-2.1, -1, 0.1]})
    ranks = plots.ranking(frame)
    assert ranks["method"].tolist() == ["B", "A"] and ranks["rank"].tolist() == [1, 2]
    assert ranks["difference"].tolist() == pytest.approx([0, 1]) and ranks["ratio"].isna().all()
    assert "a difference of 1 in" in plots.conclusions(frame)[0]


def test_a_metric_that_rises():
    frame = ending_at({"A": [80, 81, 82], "B": [88, 89.1, 90.3]}).rename(columns={METRIC: "mean_test_top1"})
    second = plots.ranking(frame, "mean_test_top1").iloc[1]
    assert (second["method"], second["rank"]) == ("A", 2)
    assert second["ratio_low"] < second["ratio"] == pytest.approx(1 / 1.1, rel=1e-3) and second["ratio_high"] < 1


def test_suboptimalities_at_rounding_error_are_alike():
    frame = table(
        *(final_run(name, seed, seed, end) for name, end in (("A", 1e-12), ("B", 1e-10)) for seed in range(3))
    )
    assert plots.ranking(frame)["rank"].tolist() == [1, 1]
    assert plots.ranking(frame.assign(dtype="float64"))["rank"].tolist() == [1, 2]


def test_silence_that_is_worse_on_every_seed_is_not_said_to_do_as_well():
    silent = ending_at({"alone": [1.0, 2.0, 3.5]}, bits=0, note={"is_control": True})
    assert Ranking(table(ending_at({"A": [0.3, 0.31, 0.32]}), silent)).cautions() == []


def test_each_budget_and_point_of_a_grid_has_every_method():
    frame, _, _ = comparison((0.9, 0.98))
    ranking = Ranking(frame)
    ranks = ranking.table()
    assert ranking.cautions() == []
    contests = ranks.groupby(["budget", "compress_ratio"], sort=False)
    assert contests["method"].agg(lambda own: set(own) == set(METHODS) and len(own) == 7).tolist() == [True] * 4
    assert contests["method"].first().tolist() == ["DeTAG", "DeTAG", "TiCoPD", "TiCoPD"]
    assert ranks.loc[:6, "rank"].tolist() == [1, 2, 3, 4, 4, pd.NA, pd.NA] and set(ranks["studies"]) == {4}
    assert ranks.loc[7:8, "compressor"].tolist() == ["uncompressed", "top-2%"]
    assert ranks.loc[1, "ratio"] == pytest.approx(2, rel=0.05)  # The objectives are only 3% apart.
    assert "DeTAG sends 20 times the bits" in ranking.conclusions()[0]
    assert len(plots.best(frame)) == len(frame)


def test_winners_whose_notes_name_no_grid_are_ranked_for_each_of_its_points():
    def winners(method, rate, **settings):
        note = json.dumps({"metric": METRIC, "settings": settings, "budget": "num_iterations 100", "trials": 4})
        return [run(method, seed, rate + seed / 1e4, tuned=note, n_nodes=4, **settings) for seed in (1, 2, 3)]

    runs = [*winners("A", 0.05, compress_ratio=0.8, lr=1), *winners("A", 0.01, compress_ratio=0.98, lr=2)]
    ranking = Ranking(table(*runs, *winners("B", 0.03, lr=3)))
    assert ranking.table()[["budget", "compress_ratio", "method", "rank"]].values.tolist() == [
        ["iteration", 0.8, "A", 1],
        ["iteration", 0.8, "B", 2],
        ["iteration", 0.98, "B", 1],
        ["iteration", 0.98, "A", 2],
    ]
    assert "share one tuning" in ranking.cautions()[0]


def test_a_plain_sweep_says_which_settings_it_chose():
    assert plots.ranking(grid())["settings"].dropna().tolist() == ["lr=0.3, consensus_stepsize=0.4"]
    assert plots.ranking(grid(), per="consensus_stepsize")["consensus_stepsize"].tolist() == [0.2, 0.2, 0.4, 0.4]


def test_privacy_is_shown_and_unequal_noise_for_one_epsilon_is_fair():
    runs = [ending_at({name: [1, 2]}, epsilon=3.0, dp_noise_multiplier=noise) for name, noise in (("A", 1), ("B", 2))]
    ranking = Ranking(table(*runs))
    assert ranking.brief()["epsilon"].tolist() == [3, 3] and ranking.cautions() == []


def test_figures_and_tables_average_the_studies_and_no_control_stretches_an_axis():
    frame, _, _ = comparison()
    assert plots.summary(frame)["seeds"].tolist() == [4] * 14
    figure = plots.curves(frame, y="mean_suboptimality", xscale="linear")
    assert [panel.get_title() for panel in figure.axes] == ["same iterations", "same bits"]
    assert {"DeTAG (uncompressed)", "TiCoPD (top-10%)", "all-reduce"} < set(legend(figure))
    own = frame.query("method == 'TiCoPD' and budget == 'iteration'").groupby("iteration")["mean_suboptimality"]
    assert line(figure.axes[0], "TiCoPD").get_ydata() == pytest.approx(own.mean())
    rivals = frame[~frame["method"].isin(["no communication", "all-reduce", "DeTAG"])]
    with_controls = frame[frame["method"] != "DeTAG"]
    first, second = (
        plots.curves(each, "bits_transmitted", "mean_suboptimality").axes[0] for each in (rivals, with_controls)
    )
    assert [*first.get_xlim(), *first.get_ylim()] == pytest.approx([*second.get_xlim(), *second.get_ylim()])
