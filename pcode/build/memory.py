"""Refusing a run that cannot fit, before the system kills it."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from pcode.build.devices import uses_gpu
from pcode.build.plan import Plan
from pcode.build.workload import build_problem
from pcode.errors import InputError
from pcode.problems.engines import Hardware
from pcode.problems.engines.replica import generators_restored
from pcode.problems.problem import Problem
from pcode.transport.environment import current_world

_OF_DIRECTION = {"adam": 2, "adamw": 2, "adagrad": 1}


def require_room(plan: Plan, problem: Problem, hardware: Hardware) -> None:
    needed = bytes_needed(plan, problem.layout.width, len(hardware.nodes), hardware.like.itemsize)
    if hardware.like.is_cuda:
        room, where = torch.cuda.mem_get_info(hardware.like.device)[1], "its GPU"
    else:
        room, where = host_memory() // current_world().local_size, "its share of this machine"
    _require_within(needed, room, f"in one process, and {where}", len(hardware.nodes), problem.layout.width)


def require_room_for_draft(draft: Plan) -> None:
    """Before the graph is built, for a new run that is certain to lie whole in this machine's memory."""
    settings, n = draft.settings, draft.topology.n
    if settings.dry_run or settings.resume or settings.hostfile or uses_gpu(settings) or current_world().size > 1:
        return
    with generators_restored():
        width = build_problem(draft).layout.width
    needed = bytes_needed(draft, width, n, getattr(torch, settings.dtype).itemsize, with_links=False)
    spread = "in all" if (settings.processes or 1) > 1 else "in one process"
    _require_within(needed, host_memory(), f"{spread}, and this machine", n, width)


def _require_within(needed: int, room: int, where: str, nodes: int, width: int) -> None:
    if needed > room:
        raise InputError(
            f"{nodes:,} nodes of {width:,} parameters need at least "
            f"{needed / 2**30:,.1f} GiB {where} has {room / 2**30:,.1f} GiB. "
            "Use fewer nodes or a smaller model, or spread the nodes over more hosts with --hostfile."
        )


def bytes_needed(plan: Plan, width: int, nodes: int, itemsize: int, with_links: bool = True) -> int:
    """A lower bound: X, its gradient, and the state of the algorithm and of its direction."""
    settings = plan.settings
    copies = 2 + plan.trait("rows_kept")
    if "local_optimizer" in plan.used:
        copies += _OF_DIRECTION.get(settings.local_optimizer, int(settings.momentum_factor > 0))
    if with_links:
        copies += plan.trait("link_rows_kept") * float(plan.topology.degrees.mean())
    return int(copies * nodes * width * itemsize)


def host_memory() -> int:
    """The machine's, or the limit of its container or Slurm job."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = [Path("/")]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2])
        groups += [own, *own.parents]
    for group in groups:
        for pattern in ("/sys/fs/cgroup{}/memory.max", "/sys/fs/cgroup/memory{}/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int(Path(pattern.format(group)).read_text()))
    return min(limits)
