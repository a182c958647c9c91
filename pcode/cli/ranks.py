"""`--processes`, for commands whose ranks only print."""

import sys

from pcode.errors import require
from pcode.transport.environment import current_world


def ranks_to_start(processes: int | None, default: int) -> int:
    """0 if this process is to do the work: it is one of a launcher's ranks, or the only one wanted."""
    world = current_world()
    if world.launcher is None and (wanted := processes or default) > 1:
        return wanted
    mismatch = f"--processes is {processes}, but {world.size} ranks were started. Leave it out."
    require(processes in (None, world.size), mismatch)
    return 0


def relaunch(processes: int, words: list[str]) -> int:
    """Run the pcode command again on this many ranks, and give its exit status."""
    from pcode.transport.launch import Job, Placement

    job = Job(Placement(processes), [sys.executable, "-m", "pcode", *words])
    try:
        sys.stdout.writelines(job.lines())
        return job.wait()
    finally:
        job.end()
