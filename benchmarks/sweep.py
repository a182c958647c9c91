"""A sweep of 64 short runs of workload A with --jobs 2, against the same runs as 64 commands, two at a time."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml
from workloads import A

RUNS, JOBS = 64, 2
FLAGS = A | {"optimizer": "sgd", "stop_criteria": "iteration", "num_iterations": 300, "eval_n_points": 5, "threads": 1}


def seconds(commands: list[list[object]]) -> float:
    def call(words: list[object]) -> None:
        subprocess.run([sys.executable, "-m", "pcode", *map(str, words)], check=True, capture_output=True)

    began = time.perf_counter()
    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(call, commands))
    return time.perf_counter() - began


def ratio() -> float:
    steps = [round(0.002 * (k + 1), 3) for k in range(RUNS)]
    with tempfile.TemporaryDirectory() as name:
        one, many = Path(name, "run.yaml"), Path(name, "sweep.yaml")
        one.write_text(yaml.safe_dump(FLAGS))
        many.write_text(yaml.safe_dump({"base": FLAGS, "grid": {"lr": steps}}))
        apart = seconds([["--config", one, "--lr", lr, "--out", Path(name, str(lr))] for lr in steps])
        together = seconds([["sweep", many, "--out", Path(name, "sweep"), "--jobs", JOBS]])
    return apart / together
