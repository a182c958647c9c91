from html.parser import HTMLParser

import networkx as nx
import pandas as pd
import pytest
from made_up_comparison import final_run
from made_up_runs import HOSTILE, grid, never_evaluated, run, table

from pcode import plots
from pcode.plots.report import Page as Report
from pcode.plots.series import gather
from pcode.plots.wording import problem_in_words


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_is_one_file_in_which_labels_are_text(tmp_path, caplog):
    versions = [run(HOSTILE[0], version=version) for version in "ab"]
    frame = table(grid(), *versions, *map(never_evaluated, HOSTILE[1:]))
    words = {"title": "</title><script>", "note": "<i>stand-in</i>"}
    path = plots.report(frame, tmp_path / "r.html", graph=nx.cycle_graph(4), split=[[1, 2]], **words)
    page = Page(path)
    assert list(tmp_path.iterdir()) == [path]
    assert {*HOSTILE, *words.values(), "Runs: 13 finished, 5 failed, 3 diverged."} < set(page.texts)
    assert not {"b", "i", "script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 5 and all(source.startswith("data:image/") for source in sources)
    assert set(frame["run"][frame["status"] != "finished"]) < set(page.texts)
    assert "Cost of reaching 0.00742 in train objective, node mean" in page.texts  # the weakest ends at 1.1·exp(−5)
    assert len(caplog.records) == 1 and any("several versions" in text for text in page.texts)


def test_a_report_of_runs_that_all_failed(tmp_path):
    frame = pd.DataFrame({"run": ["a/1"], "method": ["A"], "status": ["failed"]})
    assert {"Runs: 1 failed.", "a/1"} < set(Page(plots.report(frame, tmp_path / "r.html")).texts)


@pytest.mark.parametrize("weak", [{"end": 1.9995}, {"end": 1.9, "note": {"status": "search failed"}}])
def test_a_method_that_gains_next_to_nothing_does_not_set_the_target_of_the_costs(weak):
    runs = [final_run("A", seed, seed, 0.4195, wall_time=seed) for seed in (1, 2)]
    frame = table(*runs, *(final_run("B", seed, seed, wall_time=seed, **weak) for seed in (1, 2)))
    heading, _, costs = Report(frame, None, "", None)._costs(frame, "mean_train_objective", None, "")
    assert "Cost of reaching 0.5 in" in heading and "Iteration" in costs and "Wall time" not in costs


def test_the_problem_is_stated_with_its_attackers_and_its_network():
    plain = {"graph_topology": "exponential", "partition_data": "dirichlet", "dirichlet_alpha": 0.1}
    plain |= {"aggregator": "mean", "latency": 0.0, "compute_time": "0.0"}
    hard = plain | {"byzantine_ids": "0", "attack": "alie", "aggregator": "median", "bandwidth": 1e6}
    usual, attacked = (problem_in_words(gather(final_run("A", 1, 1, 1, **flags))) for flags in (plain, hard))
    assert "on an exponential graph" in usual and "draw with α = 0.1." in usual and "The runs have" not in usual
    assert "(numbered 0), the attack alie, the aggregator median and a bandwidth of 1000000 bit/s." in attacked
