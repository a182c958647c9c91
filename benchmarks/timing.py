"""Times are taken in turns and compared as ratios, since a machine's speed drifts."""

import logging
import os
import statistics
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pcode
from pcode.errors import console

Timer = Callable[[], float]  # seconds a step
WARM_UP = 20  # steps
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Finding:
    case: str
    measured: float
    target: float | None  # None for a plain time
    is_ceiling: bool = False
    detail: str = ""

    def __str__(self) -> str:
        target = verdict = ""
        if self.target is not None:
            is_met = self.measured <= self.target if self.is_ceiling else self.measured >= self.target
            target, verdict = f"{'≤' if self.is_ceiling else '≥'} {self.target:.3g}", "met" if is_met else "MISSED"
        return f"{self.case:<58} {self.measured:6.2f}  {target:<7} {verdict:<6}  {self.detail}"


def ours(flags: Mapping[str, Any], steps: int, warm_up: int = WARM_UP) -> Timer:
    """Time whole steps through pcode.run, batch loading included and scoring left out."""

    def timer() -> float:
        console.setLevel(logging.ERROR)
        budget = {"stop_criteria": "iteration", "num_iterations": steps + warm_up, "eval_freq": warm_up}
        result = pcode.run(**{"threads": 1, "on_cuda": False, "skip_eval": True, **budget, **flags})
        first, last = result.metrics.iloc[1], result.metrics.iloc[-1]
        if result.status != "finished":
            raise RuntimeError(f"A benchmark run {result.status}: {flags}")
        return (last.wall_time - first.wall_time) / (last.iteration - first.iteration)

    return timer


def in_turns(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Return the median of each."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in timers}


def speed_up(case: str, theirs: float, own: float, target: float | None) -> Finding:
    scale, unit = (1, "s") if own > 0.5 else (1e3, "ms") if own > 5e-4 else (1e6, "µs")
    return Finding(case, theirs / own, target, detail=f"{scale * own:.4g} {unit} against {scale * theirs:.4g}")


def peers_python(module: str) -> Path | None:
    """Return that of the peers' own environment, if it has the module."""
    python = Path(os.environ.get("PEERS_PYTHON") or Path(__file__).parent.parent / ".peers" / "bin" / "python")
    if python.exists() and not subprocess.run([python, "-c", f"import {module}"], capture_output=True).returncode:
        return python
    print(f"Against {module}: NOT MEASURED. Delete .peers, and run: make bench PYTHON_FOR_PEERS=path/to/python3.13")
    return None


def cost(case: str, own: float, reference: float, target: float) -> Finding:
    return Finding(case, own / reference, target, True, f"{1e3 * own:.3g} ms against {1e3 * reference:.3g}")
