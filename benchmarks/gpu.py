"""`make bench-gpu`: steps and scoring on a GPU, against the plain loop on the same GPU."""

import logging
import time
import warnings
from collections.abc import Mapping
from typing import Any

import plain
import torch
import workloads
from timing import Finding, in_turns, ours

import pcode
from pcode.errors import console

GPU = torch.device("cuda")
B = workloads.B | {"data": "random_images", "image_size": 28, "channels": 1, "on_cuda": True}
C = workloads.C | {"on_cuda": True}


def blocking_calls(flags: Mapping[str, Any], steps: int = 10) -> float:
    """How often a step waits for the GPU, from the difference between two runs."""

    def count(length: int) -> int:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            pcode.run(**flags, skip_eval=True, stop_criteria="iteration", num_iterations=length, eval_n_points=1)
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    count(2)
    return (count(2 + steps) - count(2)) / steps


def seconds_of_scoring(flags: Mapping[str, Any]) -> float:
    times = pcode.run(**flags, stop_criteria="iteration", num_iterations=2, eval_n_points=2).metrics.scoring_time
    return times.iloc[2] - times.iloc[1]


def main() -> None:
    console.setLevel(logging.ERROR)
    start = time.perf_counter()
    torch.backends.cudnn.allow_tf32 = False  # for the plain loop, as in a run
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for case, flags, steps, loop in (
        ("B at batch 256", B, 100, plain.workload_b(256, 30, GPU)),
        ("B at batch 32", B | {"batch_size": 32}, 100, plain.workload_b(32, 30, GPU)),
        ("C", C, 10, plain.workload_c(10, GPU)),
    ):
        times = in_turns({"ours": ours(flags, steps, warm_up=5), "plain": loop}, rounds=3)
        detail = f"{1e3 * times['ours']:.3g} ms against {1e3 * times['plain']:.3g}"
        print(Finding(f"{case}, faster than the plain loop", times["plain"] / times["ours"], 1, detail=detail))
    qsgd = {"comm_op": "quantize_qsgd", "quantize_level": 4, "is_biased": True, "consensus_stepsize": 0.05}
    for case, flags in (("B", B), ("C", C), ("C with QSGD", C | qsgd)):
        print(Finding(f"{case}, waits for the GPU in a step", blocking_calls(flags), 0, is_ceiling=True))
    print(Finding("C, seconds an evaluation", seconds_of_scoring(C), None))
    print(f"{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
