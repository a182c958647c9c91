"""The store and Gaussian processes."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from timing import ONE_THREAD, Finding, Timer, in_turns, peers_python, speed_up

from pcode.transport.launch import Placement


def store() -> list[Finding]:
    """The command prints its own ratios and targets."""
    subprocess.run([sys.executable, "-m", "pcode", "bench", "store"], check=True)
    return []


def gp() -> Iterator[Finding]:
    bounds: dict[int, list[float]] = {}

    def measure(rows: int, library: str = "pcode", python: object = sys.executable, ranks: int = 1) -> dict:
        command = [str(python), str(Path(__file__).with_name("gp_bound.py")), library, str(rows), "3"]
        command = Placement(ranks).commands(command)[0][0] if ranks > 1 else command
        lines = subprocess.check_output(command, env=os.environ | ONE_THREAD, text=True).splitlines()[-ranks:]
        found = max(map(json.loads, lines), key=lambda each: each["wall"])
        np.testing.assert_allclose(found["values"], bounds.setdefault(rows, found["values"]), rtol=1e-7)
        return found

    def timer(*arguments: object, **keywords: object) -> Timer:
        return lambda: measure(*arguments, **keywords)["wall"]

    if python := peers_python("GPy"):
        times = in_turns({"GPy": timer(20_000, "gpy", python), "ours": timer(20_000)}, 3)
        yield speed_up("A GP's bound and gradient on 20,000 rows, against GPy", *times.values(), 1)
    times = in_turns({"one": timer(100_000), "two": timer(100_000, ranks=2)}, 3)
    yield speed_up("  on 100,000 rows: 2 ranks against 1", *times.values(), 1.4)
    large = measure(1_000_000)
    detail = f"{large['wall']:.3g} s"
    yield Finding("  time on 1,000,000 rows over 100,000", large["wall"] / times["one"], 13, True, detail)
    yield Finding("  peak memory less the data, in GB", large["beyond_data"] / 1e9, 1, True)
