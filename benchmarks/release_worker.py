"""Times the parts of short runs in whichever pcode it imports. It reads and writes a line of JSON for each."""

import json
import logging
import sys
import time

time.perf_counter = time.process_time  # so that a run's own columns hold CPU time

import pcode  # noqa: E402

logging.disable(logging.WARNING)
warm = set()
for line in sys.stdin:
    flags, steps = json.loads(line)
    flags |= {"threads": 1, "on_cuda": False, "stop_criteria": "iteration", "num_iterations": 2 * steps}
    if line not in warm:  # the data and the kernels are loaded once in a process
        pcode.run(**flags | {"skip_eval": True}, eval_n_points=1)
        warm.add(line)
    start = time.process_time()
    result = pcode.run(**flags, eval_n_points=2)
    total, (first, middle, last) = time.process_time() - start, result.metrics.itertuples()
    if result.status != "finished":
        sys.exit(f"A benchmark run {result.status}: {flags}")
    parts = {
        "step": (last.wall_time - middle.wall_time) / steps,
        "interim": middle.scoring_time - first.scoring_time,
        "last": last.scoring_time - middle.scoring_time,
        "rest": total - last.wall_time - (last.scoring_time - first.scoring_time),
    }
    print(json.dumps(parts | {"package": pcode.__file__}), flush=True)
