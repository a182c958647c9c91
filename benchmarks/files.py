"""Readers, `pcode.load`, a figure and the parameter server, each beside its plain peer, on generated inputs.

Times are CPU times on one thread. Each case has a small input and one that is ten times larger.
"""

import gc
import json
import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from timing import Finding, cost, in_turns

import pcode
from pcode import plots
from pcode.datasets.files.choose import choose_reader
from pcode.errors import console
from pcode.topology.files import read_graph

ROUNDS, SCALES = 3, (1, 10)
SHORT = {"stop_criteria": "iteration", "eval_n_points": 1, "threads": 1, "on_cuda": False}


def beside(case: str, own: Callable, peer: Callable, inputs: list, target: float) -> Iterator[Finding]:
    """Compare the two on the larger input, and show how our time has grown from the smaller."""

    def seconds(work: Callable, argument: object) -> float:
        start = time.process_time()
        work(argument)
        return time.process_time() - start

    console.setLevel(logging.ERROR)
    small, large = inputs
    own(small), peer(small)  # This leaves the imports out.
    calls = {"small": (own, small), "large": (own, large), "peer": (peer, large)}
    gc.freeze()  # As in the pcode command, since one collection over torch's objects outlasts most of these cases.
    times = in_turns({name: partial(seconds, *call) for name, call in calls.items()}, ROUNDS)
    gc.unfreeze()
    yield cost(case, times["large"], times["peer"], target)
    yield cost("  over its time for a tenth of that", times["large"], times["small"], 15)


def table(rows: int, columns: int, has_words: bool = False) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, columns)).round(4)).add_prefix("x")
    words = {"city": rng.choice(["Bern", "Zürich", "Paris, Texas"], rows)} if has_words else {}
    return pd.concat([pd.DataFrame(words), frame, pd.Series(rng.integers(3, size=rows), name="y")], axis=1)


def readers() -> Iterator[Finding]:
    def read(path: Path) -> object:
        return choose_reader(path)(path)

    def csv(rows: int, columns: int, path: Path, has_words: bool = False) -> None:
        table(rows, columns, has_words).to_csv(path, index=False)

    def libsvm(k: int, path: Path) -> None:
        rows = sparse.random_array((2000 * k, 50_000), density=30 / 50_000, format="csr", rng=0)
        dump_svmlight_file(sparse.csr_matrix(rows), np.arange(2000 * k) % 2, str(path))

    def edges(k: int, path: Path) -> None:
        nx.write_edgelist(nx.barabasi_albert_graph(1000 * k, 3, seed=0), path, data=False)

    cases = [
        ("A CSV file of 100,000 × 20, over pandas", "csv", lambda k, path: csv(10_000 * k, 20, path), pd.read_csv, 5),
        ("The same of 200 × 5,000", "csv", lambda k, path: csv(200, 500 * k, path), pd.read_csv, 5),
        ("The same of 100,000 × 8, with words", "csv", lambda k, path: csv(10_000 * k, 7, path, True), pd.read_csv, 5),
        (
            "Parquet, 200,000 × 20",
            "parquet",
            lambda k, path: table(20_000 * k, 20).to_parquet(path),
            pd.read_parquet,
            5,
        ),
        ("A LIBSVM file of 20,000 rows, over scikit-learn", "libsvm", libsvm, load_svmlight_file, 2),
        ("An edge list of 30,000 links, over networkx", "edges", edges, nx.read_edgelist, 5),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for case, suffix, write, peer, target in cases:
            paths = [Path(folder, f"{k}.{suffix}") for k in SCALES]
            for k, path in zip(SCALES, paths, strict=True):
                write(k, path)
            yield from beside(case, read_graph if suffix == "edges" else read, peer, paths, target)


def copies_of_a_run(run: Path, folder: Path, count: int, evaluations: int) -> Path:
    """Write runs with four seeds for each learning rate, which repeat the last row of `run` with falling scores."""
    record, last = json.loads((run / "run.json").read_text()), pd.read_csv(run / "metrics.csv").tail(1)
    rows = last.loc[last.index.repeat(evaluations)].assign(iteration=range(evaluations))
    scores = [name for name in rows if "loss" in name]
    rows[scores] = rows[scores].div(np.sqrt(1 + rows["iteration"]), axis=0)
    rows.to_csv(metrics := folder.with_suffix(".csv"), index=False)
    for number in range(count):
        (folder / str(number)).mkdir(parents=True)
        record["settings"] |= {"manual_seed": number % 4, "lr": 0.01 * (1 + number // 4)}
        (folder / str(number) / "run.json").write_text(json.dumps(record))
        shutil.copy(metrics, folder / str(number) / "metrics.csv")
    return folder


def analysis() -> Iterator[Finding]:
    def by_pandas(folder: Path) -> pd.DataFrame:
        return pd.concat({path.parent.name: pd.read_csv(path) for path in folder.glob("*/metrics.csv")})

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)

        def draw(runs: pd.DataFrame) -> None:
            plots.save(plots.curves(runs, "iteration", "train_loss"), root / "own.png")

        def by_matplotlib(runs: pd.DataFrame) -> None:
            panel = Figure().subplots(subplot_kw={"yscale": "log"})
            for lr, seeds in runs.groupby("lr"):
                loss = seeds.groupby("iteration")["train_loss"].agg(["mean", "min", "max"])
                panel.plot(loss["mean"], label=f"lr={lr}")
                panel.fill_between(loss.index, loss["min"], loss["max"], alpha=0.2)
            panel.legend(loc="upper right")
            panel.figure.savefig(root / "plain.png", dpi=300)

        console.setLevel(logging.ERROR)
        flags = {"data": "digits", "arch": "logistic_regression", "optimizer": "sgd", "n_nodes": 4, "num_iterations": 5}
        pcode.run(**flags, **SHORT, out=root / "run")
        many = [copies_of_a_run(root / "run", root / f"many {k}", 32 * k, 30) for k in SCALES]
        long = [copies_of_a_run(root / "run", root / f"long {k}", 12, 500 * k) for k in SCALES]
        yield from beside("Loading 320 runs of 30 evaluations, over pandas", pcode.load, by_pandas, many, 1)
        yield from beside("Loading 12 runs of 5,000 evaluations, over pandas", pcode.load, by_pandas, long, 3)
        yield from beside("Their figure, over plain matplotlib", draw, by_matplotlib, [*map(pcode.load, long)], 1)


def files() -> Iterator[Finding]:
    yield from readers()
    yield from analysis()


def server() -> Iterator[Finding]:
    """Time whole runs in one process, with a network of 20,000 parameters and one of 200,000."""

    def problem(k: int) -> pcode.Problem:
        model = torch.nn.Sequential(torch.nn.Linear(95, 200 * k), torch.nn.Tanh(), torch.nn.Linear(200 * k, 4))
        return pcode.Problem(model, torch.nn.CrossEntropyLoss(), (torch.randn(600, 95), torch.randint(4, (600,))))

    def train(problem: pcode.Problem, **flags: object) -> None:
        pcode.run(problem=problem, n_nodes=6, batch_size=16, lr=0.01, num_iterations=60, **SHORT, **flags)

    problems, all_reduce = [*map(problem, SCALES)], partial(train, optimizer="all_reduce")
    for mode in ("sync", "async"):
        own = partial(train, optimizer="parameter_server", ps_mode=mode)
        yield from beside(f"The parameter server in {mode} mode, over all-reduce", own, all_reduce, problems, 3)
