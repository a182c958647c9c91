"""Doing tasks on an executor, beside any other sweep that shares their folders."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pcode.credentials import without_credentials
from pcode.errors import InputError, error_text, require
from pcode.experiments.executors.base import Died, Executor
from pcode.experiments.executors.pool import worker_share
from pcode.experiments.notices import Warnings, hushed
from pcode.experiments.run_cache.tasks import Task
from pcode.runs import RunFolder
from pcode.runs.folder import ENDED
from pcode.runs.provenance.identity import identifying
from pcode.training.api import carry_out, prepare
from pcode.training.grouping import blocks_of, run_or_split
from pcode.training.plan import Plan
from pcode.training.recorder import Recorder
from pcode.training.result import Result
from pcode.training.resume import find_start
from pcode.training.runner import Role
from pcode.training.session import execute_block
from pcode.training.watchers import Watcher
from pcode.transport.base import Transport
from pcode.transport.launch import Placement

LOOK_AGAIN = 0.5  # seconds between looks at runs that another sweep has


@dataclass(frozen=True)
class TaskResult:
    status: str  # finished, diverged, failed, or running: another sweep has it
    error: str = ""  # its last line
    warned: Warnings = field(default_factory=dict)


def complete(executor: Executor, tasks: list[Task]) -> Iterator[tuple[Task, TaskResult]]:
    """Yield each task as it ends. Those that another sweep has are waited for, and taken over if it dies."""
    prepare_executor(executor, tasks)
    deaths: dict[Task, str] = {}
    suspects: set[Task] = set()  # Their block's worker has died, so each now goes alone.
    while tasks:
        free = [task for task in tasks if status_of(task) != "running"]
        if not free:
            time.sleep(LOOK_AGAIN)
        # A death is recorded once the lease has lapsed, which takes minutes if it was on another host.
        ended = {task for task in free if task in deaths or status_of(task) in ENDED}
        for task in ended:
            yield task, _record_failure(task, deaths[task]) if task in deaths else TaskResult(status_of(task))
        left = [task for task in free if task not in ended]
        for block, outcomes in executor.map(
            perform, blocks_of(left, lambda task: None if task in suspects else task.plan)
        ):
            if isinstance(outcomes, Died):
                suspects.update(block)
                deaths |= {block[0]: outcomes.reason} if len(block) == 1 else {}
                continue
            for task, outcome in zip(block, outcomes, strict=True):
                if outcome.status != "running":
                    ended.add(task)
                    yield task, outcome
        tasks = [task for task in tasks if task not in ended]


def prepare_executor(executor: Executor, tasks: list[Task]) -> None:
    """Make the executor fit for these tasks, or refuse those that its workers could not see."""
    if any(task.flags.get("threads_per_node", 1) > 1 for task in tasks):
        executor.avoid_fork()
    for task in tasks:
        unseen = [] if executor.sees_script else list(task.from_script)
        unseen += [] if executor.sees_memory else [f"the {name} in memory" for name in task.objects]
        require(not unseen, f"New processes cannot see {' or '.join(unseen)}. Put it in a plugin, or use one job.")


def perform(tasks: list[Task]) -> list[TaskResult]:
    """Do a block of tasks in this process. It raises only if it is interrupted."""
    results: dict[Task, TaskResult] = {}
    plans: dict[Task, Plan] = {}

    def attempt(block: list[Task]) -> None:
        if len(block) == 1:
            results[block[0]] = _perform_alone(block[0])
            return
        ended: dict[int, Result] = {}
        with hushed() as warned:
            try:
                plans.update({task: _prepared(task)[0] for task in block if task not in plans})
                paths = [task.path for task in block]
                execute_block([plans[task] for task in block], paths, ended, Transport(), Watcher())
            finally:
                for i, result in ended.items():  # The block's warnings are those of all its runs together.
                    own = {kind: text for kind, text in result._warned.items() if kind in warned}
                    results[block[i]] = TaskResult(result.status, warned=own)

    results |= {task: TaskResult(status) for task in tasks if (status := status_of(task)) in (*ENDED, "running")}
    if left := [task for task in tasks if task not in results]:
        run_or_split(left, attempt, results.__contains__)
    return [results[task] for task in tasks]


def _prepared(task: Task) -> tuple[Plan, Placement | Role | None]:
    plan, placement = prepare(share_of_machine(task) | task.all_flags)
    return replace(plan, notes=task.notes), placement


def _perform_alone(task: Task) -> TaskResult:
    if (status := status_of(task)) in (*ENDED, "running"):
        return TaskResult(status)
    with hushed() as warned:
        try:
            plan, placement = _prepared(task)
            return TaskResult(carry_out(plan, placement, task.path, Watcher(), collect=False).status, warned=warned)
        except (Exception, SystemExit) as error:
            text = error_text(error)
    return TaskResult("running") if status_of(task) == "running" else _record_failure(task, text)


def share_of_machine(task: Task) -> dict[str, Any]:
    """Return the flags that keep a worker of a pool to its own cores and GPUs."""
    if not (share := worker_share()):
        return {}
    (worker, cores), gpus, each = share, torch.cuda.device_count(), task.flags.get("n_sub_process", 1)
    return {"threads": cores} | ({"world": [(worker * each + k) % gpus for k in range(each)]} if gpus > 1 else {})


def status_of(task: Task) -> str:
    """Return the status in the task's run.json, or "missing"."""
    folder = RunFolder(task.path)
    try:
        status = folder.read_record()["status"]
    except InputError:
        status = "missing"
    return "running" if status not in ENDED and folder.lease.holder() else status


def _record_failure(task: Task, text: str) -> TaskResult:
    """Keep the error in the run's folder, which a run that never began, or was killed, could not do itself."""
    if (status := status_of(task)) in ENDED:  # Another sweep has done it meanwhile.
        return TaskResult(status)
    with suppress(InputError, OSError), hushed():
        plan, recorder = prepare(task.all_flags, runs_here=False)[0], Recorder(task.path)
        try:
            recorder.claim()
            start = find_start(plan, recorder.folder)  # it refuses a folder that must not be written to
            with identifying(plan) as identity:
                recorder.begin(start.continuing(plan), identity, start.record)
                recorder.end("failed", text)
            with recorder.folder.log_path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(without_credentials(text), file=file)
        finally:
            recorder.release()
    return TaskResult("failed", text.strip().rpartition("\n")[2])
