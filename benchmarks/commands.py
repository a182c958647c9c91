"""What a user waits for: whole commands on two cores, from the start of Python to the last file."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from timing import Finding
from workloads import TRIALS

HERE = Path(__file__).resolve().parent
FIVE = ("CHOCO-SGD", "SPARQ-SGD", "DeTAG", "CP-SGD", "TiCoPD")


def commands() -> Iterator[Finding]:
    quickstart = ("--config", HERE.parent / "configs/quickstart.yaml", "--jobs", 2)
    short, offline = (*quickstart, "--num_iterations", 400), "least-squares,digits,digits-network,digits-failing"
    choco = {"optimizer": "parallel_choco_v", "consensus_stepsize": 0.15}
    grid = {"lr": [0.05, 0.1, 0.2, 0.4, 0.7, 1], "consensus_stepsize": [0.1, 0.15, 0.2, 0.25]}
    files = {name: TRIALS[name] | choco | {"lr": lr} for name, lr in (("Q", 1), ("L", 0.1), ("B", 0.01))}
    files["sweep"] = {"base": files["Q"], "grid": grid, "seeds": [1, 2, 3, 4]}
    cases = {
        "pcode --help": ("--help",),
        "Q: a run, with an empty cache of kernels": ("--config", "Q.yaml", "--out", "first"),
        **{f"{name}: a run": ("--config", f"{name}.yaml", "--out", name) for name in "QLB"},
        "Q: a sweep of 96 runs": ("sweep", "sweep.yaml", "--jobs", 2, "--out", "sweep"),
        "  a figure of it": ("plot", "sweep", "--best", "True", "-o", "sweep.png"),
        "Q: comparing five methods over 400 steps": ("compare", *FIVE, *short, "--out", "short"),
        "  the same command again": ("compare", *FIVE, *short, "--out", "short"),
        "  its supplement": ("export", "short", "-o", "supplement.zip"),
        "  over 1,500 steps": ("compare", *FIVE, *quickstart, "--out", "long"),
        "A user's method in the suite's four offline tasks": (
            *("suite", "my_choco", "--plugin", HERE / "users_own.py", "--tasks", offline, "--jobs", 2),
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, flags in files.items():
            Path(folder, f"{name}.yaml").write_text(json.dumps(flags))
        for case, words in cases.items():
            variables = {"NUMBA_CACHE_DIR": str(Path(folder, "kernels"))} if "empty cache" in case else {}
            command, start = [sys.executable, "-m", "pcode", *map(str, words)], time.perf_counter()
            subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)
            yield Finding(f"{case}, in s", time.perf_counter() - start, None)
