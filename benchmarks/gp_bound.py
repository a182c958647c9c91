"""One sparse-GP bound and its gradient, in pcode or in GPy: `python gp_bound.py LIBRARY ROWS REPEATS` prints JSON."""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

M, D = 100, 9


def data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, D))
    return X, np.sin(X[:, :1]) + 0.3 * rng.standard_normal((rows, 1))


def with_gpy(X: np.ndarray, Y: np.ndarray) -> Callable[[], list[float]]:
    import GPy  # type: ignore[import-not-found]

    kernel = GPy.kern.RBF(D, variance=1.3, lengthscale=np.full(D, 2.0), ARD=True)
    model = GPy.core.SparseGP(X, Y, X[:M].copy(), kernel, GPy.likelihoods.Gaussian(variance=0.5))

    def evaluate() -> list[float]:
        kernel.variance[:] = 1.3  # setting a parameter empties the caches of the kernel, and evaluates once
        return [float(np.sum(model.log_likelihood())), float(np.linalg.norm(model.gradient))]

    return evaluate


def with_pcode(X: np.ndarray, Y: np.ndarray) -> Callable[[], list[float]]:
    from pcode.gp import RBF, SparseGP
    from pcode.transport.connect import connect

    gp = SparseGP(X, Y, Z=X[:M], kernel=RBF(1.3, np.full(D, 2.0)), noise_variance=0.5, comm=connect())

    def evaluate() -> list[float]:
        gp.set_parameters({"variance": 1.3})
        return [gp.log_likelihood(), float(np.linalg.norm(np.hstack(list(map(np.ravel, gp.gradients().values())))))]

    return evaluate


def work(library: str, rows: int, repeats: int) -> None:
    """Measure in this process, and print the result as JSON."""
    X, Y = data(rows)
    evaluate, wall, cpu = {"gpy": with_gpy, "pcode": with_pcode}[library](X, Y), [], []
    for _ in range(repeats):
        start = time.perf_counter(), time.process_time()
        values = evaluate()
        wall.append(time.perf_counter() - start[0])
        cpu.append(time.process_time() - start[1])
    # The peak of getrusage would start at that of the parent process.
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    found = {"wall": min(wall), "cpu": min(cpu), "values": values, "beyond_data": peak - X.nbytes - Y.nbytes}
    os.write(1, f"{json.dumps(found)}\n".encode())


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
