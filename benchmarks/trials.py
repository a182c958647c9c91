"""Trials of a search, against an expert's JAX and against lone runs.

Times are CPU times on one thread. PCODE_LIBSVM and PCODE_MNIST name folders that hold a9a and MNIST already.
"""

import functools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from timing import ONE_THREAD, Finding, Timer, in_turns, peers_python, speed_up
from workloads import METHODS, TRIALS, points

import pcode
from pcode.training.trials import run_trials

HERE = Path(__file__).resolve().parent
STEPS, EVALUATIONS = 1500, 31  # Those of a trial.
WIDTHS = {"Q": [64, 10], "L": [123, 1], "B": [784, 100, 10]}


def trial(flags: dict, own: list[dict]) -> Timer:
    """Time whole trials, from their flags on."""

    def timer(own: list[dict] = own) -> float:
        start = time.process_time()
        trials = run_trials(flags | {"threads": 1, "on_cuda": False}, own, "mean_train_objective", tail=1)
        if failed := [each for each in trials if each.status != "finished"]:
            raise RuntimeError(f"A benchmark run {failed[0].status}: {flags} {failed[0].error}")
        return (time.process_time() - start) / len(own)

    timer(own[:2])  # This loads the data and the kernels.
    return timer


def jax() -> Iterator[Finding]:
    """Time 48 trials with 31 evaluations, as the mean over the three methods that the JAX program has."""
    if not (python := peers_python("jax")):
        return
    for name, target in (("Q", 1.5), ("L", 2), ("B", 1.3)):
        # B's trials gain nothing from each other, so two stand for all, at a fifth of their length.
        (count, share), totals = (2, 5) if name == "B" else (48, 1), np.zeros(2)
        flags = TRIALS[name] | {"scoring": "quick", "num_iterations": STEPS // share, "eval_n_points": 30 // share}
        with _expert(python, name, share) as theirs:
            for method in ("parallel_choco_v", "ticopd", "detag"):
                own = points(name, method, count)
                timers = {
                    "jax": functools.partial(theirs, method, own),
                    "ours": trial(flags | {"optimizer": method}, own),
                }
                totals += share / 3 * np.array([*in_turns(timers, 3).values()])
        yield speed_up(f"{name}: a trial among 48, against an expert's JAX", *totals, target)


def blocks() -> Iterator[Finding]:
    """Time a trial among 32 against the same trial alone."""
    plugin = {"plugin": str(HERE / "users_own.py")}
    cases = {f"Q, {method}": ("Q", method, {}) for method in METHODS}
    cases |= {
        "Q, a user's own method": ("Q", "my_choco", plugin),
        "Q with a network clock": ("Q", "parallel_choco_v", {"bandwidth": 1e6, "compute_time": 0.01}),
        "Q with an attacker": (
            "Q",
            "parallel_choco_v",
            {"byzantine_ids": [0], "attack": "alie", "aggregator": "median"},
        ),
        "U, a user's own module": ("U", "parallel_choco_v", plugin),
    }
    for label, (name, method, own) in cases.items():
        flags, each = TRIALS[name] | own | {"optimizer": method, "eval_n_points": 1}, points(name, method, 32)
        times = in_turns({"alone": trial(flags, each[:1]), "block": trial(flags, each)}, 3)
        yield speed_up(f"{label}: a trial among 32, against alone", *times.values(), 2)


@contextmanager
def _expert(python: Path, name: str, share: int) -> Iterator[Callable[[str, list[dict]], float]]:
    """Start the JAX program, which answers each line of JSON with the times of a step and of an evaluation."""
    flags = TRIALS[name]
    train = pcode.datasets.build(flags["data"], {"data_dir": "data"} | flags).train
    inputs, labels = train.take(np.argsort(train.labels, kind="stable"))
    problem = {"inputs": inputs.to_dense().flatten(1).float(), "labels": labels.int(), "widths": WIDTHS[name]}
    problem |= {"nodes": flags["n_nodes"], "batch": flags["batch_size"], "momentum": flags["momentum_factor"]}

    def timer(method: str, own: list[dict]) -> float:
        print(json.dumps([method, own, 10 if share > 1 else 100]), file=program.stdin, flush=True)
        step, evaluation = json.loads(program.stdout.readline())
        return (STEPS * step + EVALUATIONS * evaluation) / share

    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "problem.npz"), **problem)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([python, HERE / "expert_jax.py", path], env=os.environ | ONE_THREAD, **pipes) as program:
            yield timer
