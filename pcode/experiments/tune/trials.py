"""Running trials on an executor, judging them, and keeping their outcomes so that none is run twice."""

import json
import math
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pcode import verdict
from pcode.credentials import without_credentials
from pcode.errors import InputError, RunError
from pcode.experiments.executors.base import Died, Executor
from pcode.experiments.notices import hushed
from pcode.experiments.run_cache.perform import prepare_executor, share_of_machine
from pcode.experiments.run_cache.tasks import Task
from pcode.experiments.sweep.progress import ProgressBar
from pcode.experiments.tune.entrants import Entrant
from pcode.parameters.reading import AUTO
from pcode.parameters.settings import LIMITS
from pcode.runs.folder import Row
from pcode.runs.provenance.differences import in_contents
from pcode.runs.provenance.identity import identifying
from pcode.runs.provenance.reads import digest
from pcode.training.api import carry_out, prepare
from pcode.training.trials import operations, run_trials
from pcode.training.watchers import Watcher

FORMAT = 1
OPERATIONS_A_SECOND = 4e10  # One core does about this many, as `operations` counts them.
CHUNK = 3 * OPERATIONS_A_SECOND  # A worker is given about this much at once, however many workers there are.
FEW_STEPS = 20
MISSED = 1e30  # This loss is worse than any cost of reaching a target.

Values = dict[str, Any]
Answer = TypeVar("Answer")


class Outcome(NamedTuple):
    status: str  # It is finished, diverged or failed.
    loss: float = math.inf  # The search minimises this.
    score: float = math.nan  # This and the next are in the metric's own units.
    untrained: float = math.nan
    cost: float = math.nan  # This was spent on reaching the target.
    spent: dict[str, float] = {}
    error: str = ""


@dataclass(frozen=True)
class Criterion:
    metric: str
    axis: str = "iteration"  # The budget is measured on this axis.
    sign: int = 1  # It is −1 if a higher metric is better.
    target: float | None = None
    cost: str | None = None  # A target's cost is measured on this axis, if not on the budget's.
    precision: float = 0.0  # If it is set, scores that differ only by this relative rounding are told apart by speed.
    validation_fraction: float | None = None

    @property
    def tail(self) -> float:
        return 1 if self.target is not None or self.precision else verdict.TAIL

    @property
    def flags(self) -> Values:
        """The flags under which a run measures the metric, and little else."""
        flags: Values = dict.fromkeys(("skip_eval", "train_fast", "eval_consensus_only"), False)
        flags |= {"eval_worst": True, "eval_grad": "grad" in self.metric, "compute_optimum": "optim" in self.metric}
        return flags | ({"validation_fraction": self.validation_fraction} if self.validation_fraction else {})

    def judge(self, status: str, rows: list[Row]) -> Outcome:
        def column(name: str) -> np.ndarray:
            return np.array([row.get(name, math.nan) for row in rows], float)

        axis = self.axis if column(self.axis)[-1] > 0 else "iteration"
        values, spent = self.sign * column(self.metric), column(axis)
        rounds = column("rounds")[-1] if axis != "iteration" else 0
        axes = ("iteration", "bits_transmitted", "simulated_time", "epsilon")
        ends = {name: float(rows[-1][name]) for name in axes if name in rows[-1]}
        score = float(verdict.score(spent, values, ends["iteration"], rounds=rounds))
        start, cost = float(values[0]), math.nan
        if status == "diverged" or not math.isfinite(score + values[-1]):
            return Outcome("diverged", untrained=self.sign * start, spent=ends)
        loss = score
        if self.target is not None:
            target = self.sign * self.target
            cost = verdict.cost_of_target(column(self.cost) if self.cost else spent, values, target, for_good=True)
            gap = max(0.0, score - target) / (abs(start - target) or 1.0)
            loss = MISSED * (1 + math.log1p(gap)) if math.isnan(cost) else cost
        elif self.precision:
            rounding = self.precision * max(abs(score), 0.01 * abs(start))
            settled = verdict.cost_of_target(spent, values, score + rounding, for_good=True) / (spent[-1] or 1.0)
            loss += 10 * rounding * (1.0 if math.isnan(settled) else settled)
        return Outcome("finished", loss, self.sign * score, self.sign * start, cost, ends)


class StartReport(NamedTuple):
    """What the start of one run shows."""

    auto: dict[str, float] = {}
    columns: Sequence[str] = ()
    rises: bool = False  # It tells whether a higher metric is better.


class TrialRequest(NamedTuple):
    entrant: Entrant
    criterion: Criterion
    points: list[Values | None]  # Each has the flags of a trial. None asks for the preflight.
    counts: bool = False  # It tells whether the progress bar counts these.


Asker = Generator[TrialRequest, list, Answer]


@dataclass(frozen=True, eq=False)
class _Job:
    task: Task
    criterion: Criterion
    points: list
    own_choices: tuple[str, ...]


class _OutcomeFile:
    """The outcomes of one entrant under one criterion, in a file with a line of JSON for each job that has ended.

    A line has the digests that a run's record has, and counts only while the code and the data are the same.
    """

    def __init__(self, path: Path, request: TrialRequest, keeps_old: bool) -> None:
        self.path, self.entrant, self.criterion = path, request.entrant, request.criterion
        self.answers: dict[str, Any] = {}
        self._operations = 0.0
        is_current: dict[str, bool] = {}
        for line in path.read_bytes().splitlines() if path.is_file() else ():
            with suppress(ValueError, KeyError, TypeError):  # A line that a crash has cut is worked out again.
                stored = json.loads(line)
                is_newer = stored["format"] > FORMAT
                if not is_newer and (record := json.dumps(stored["depends_on"])) not in is_current:
                    changes = in_contents(stored["depends_on"], self.entrant.sample.identity)
                    is_current[record] = all(keeps_old and each.kind == "code" for each in changes)
                if not is_newer and is_current[record]:
                    self.answers |= {_key(point): _answer(point, values) for point, values in stored["trials"]}

    def jobs(self, points: list) -> Iterator[_Job]:
        """Cut the points into equal chunks before leaving out the known ones, so that a resumed search has the same."""
        points, task = list({_key(point): point for point in points}.values()), self.entrant.sample
        if all(_key(point) in self.answers for point in points):
            return
        self._operations = self._operations or operations_of(self.entrant)
        count = min(len(points), math.ceil(len(points) * self._operations / CHUNK)) or 1
        for chunk in np.array_split(np.arange(len(points)), count):
            if due := [points[k] for k in chunk if _key(points[k]) not in self.answers]:
                yield _Job(task, self.criterion, due, self.entrant.own_choices)

    def add(self, points: list, answers: list, read: dict[str, str]) -> None:
        """A failure is not stored, so the same command tries it again."""
        self.answers |= {_key(point): answer for point, answer in zip(points, answers, strict=True)}
        pairs = zip(points, answers, strict=True)
        sound = [(point, each._asdict()) for point, each in pairs if each != StartReport() and each[0] != "failed"]
        if not sound:
            return
        identity = self.entrant.sample.identity
        settings = {name: identity.settings[name] for name in ("plugin", *identity.paths)}
        record = {"files": identity.files, "read": read, "directory": str(Path.cwd()), "settings": settings}
        line = json.dumps({"format": FORMAT, "depends_on": identity.version | record, "trials": sound})
        with self.path.open("ab", buffering=0) as file:  # One write keeps the lines of several processes apart.
            file.write(f"\n{line}".encode())
            os.fsync(file.fileno())


@dataclass
class Trials:
    """Answers the requests of many searches together, so that their trials share blocks and fill the workers."""

    folder: Path
    executor: Executor
    keeps_old: bool = False
    _tables: dict[Path, _OutcomeFile] = field(default_factory=dict)
    _known: dict[tuple, _OutcomeFile] = field(default_factory=dict)

    def serve(self, askers: Sequence[Asker[Answer]], progress: ProgressBar | None = None) -> list[Answer]:
        """Advance all the generators round by round, and return what they return."""
        results: dict[int, Answer] = {}
        replies: dict[int, Any] = dict.fromkeys(range(len(askers)))
        while replies:
            requests = {}
            for number, reply in replies.items():
                try:
                    requests[number] = askers[number].send(reply)
                except StopIteration as end:
                    results[number] = end.value
            self._complete(list(requests.values()), progress)
            replies = {
                number: [self._table(each).answers[_key(point)] for point in each.points]
                for number, each in requests.items()
            }
        return [results[number] for number in range(len(askers))]

    def _complete(self, requests: list[TrialRequest], progress: ProgressBar | None) -> None:
        wanted: dict[_OutcomeFile, list] = {}
        for request in requests:
            wanted.setdefault(self._table(request), []).extend(request.points)
        jobs = {job: table for table, points in wanted.items() for job in table.jobs(points)}
        prepare_executor(self.executor, [table.entrant.sample for table in wanted])
        left = sum(len(request.points) for request in requests if request.counts)
        for is_last_try in (False, True):
            for job, reply in self.executor.map(_perform, list(jobs)):
                if not isinstance(reply, Died):
                    jobs.pop(job).add(job.points, *reply)
                    left -= (done := min(left, len(job.points)))
                    if progress:
                        progress.advance(done)
                elif is_last_try:  # To count its trials as bad would make the winner depend on the machine.
                    raise RunError(f"Trials of {job.task.label} were lost twice. {reply.reason} Try fewer --jobs.")
        if progress:
            progress.advance(left)

    def _table(self, request: TrialRequest) -> _OutcomeFile:
        entrant, criterion = request.entrant, request.criterion
        if (entrant, criterion) not in self._known:
            task = entrant.sample
            parts = [task.path.name.partition("-")[0], asdict(criterion), entrant.own_choices, entrant.names_of_choices]
            path = self.folder / f"{task.path.parent.name}-{digest([json.dumps(parts).encode()])[:12]}.jsonl"
            # Runs on different files or objects have one key and so share a file, but they do not share its lines.
            if (key := path / task.path.name) not in self._tables:
                self._tables[key] = _OutcomeFile(path, request, self.keeps_old)
            self._known[entrant, criterion] = self._tables[key]
        return self._known[entrant, criterion]


def with_shares(entrants: list[Entrant], executor: Executor) -> list[Entrant]:
    """Find from a few steps how soon a limit ends each entrant's runs, as their length may be set far beyond it."""
    short = {"stop_criteria": "iteration", "num_iterations": FEW_STEPS, "num_epochs": None}
    limited = {each: each.with_flags(short | dict.fromkeys(LIMITS)) for each in entrants if each.settings.limits}
    jobs = {_Job(own.sample, Criterion("mean_train_objective"), [{}], ()): each for each, own in limited.items()}
    prepare_executor(executor, [job.task for job in jobs])
    shares: dict[Entrant, float] = {}
    for job, reply in executor.map(_perform, list(jobs)):
        entrant, spent = jobs[job], {} if isinstance(reply, Died) else reply[0][0].spent
        for flag, limit in entrant.settings.limits.items():
            if spent.get(LIMITS[flag]):
                steps = limit / spent[LIMITS[flag]] * spent["iteration"]
                share = steps / FEW_STEPS * operations_of(limited[entrant]) / operations_of(entrant)
                shares[entrant] = min(share, shares.get(entrant, 1.0))
    return [replace(each, share=shares[each]) if each in shares else each for each in entrants]


def operations_of(entrant: Entrant) -> float:
    try:
        with hushed():
            return entrant.share * operations(entrant.sample.flags | entrant.sample.objects)
    except InputError:
        raise
    except Exception:  # This is a fault in the user's code, which the trials will report.
        return 1.0


def _key(point: Values | None) -> str:
    return json.dumps(point, sort_keys=True)


def _answer(point: Values | None, values: Values) -> Outcome | StartReport:
    return StartReport(**values) if point is None else Outcome(**values)


def _perform(job: _Job) -> tuple[list, dict[str, str]]:
    """Return an answer for each point, and digests of the files that the trials read."""
    task, criterion = job.task, job.criterion
    flags = share_of_machine(task) | task.flags | task.objects | criterion.flags
    with hushed(), identifying(prepare(task.flags | task.objects, runs_here=False)[0]) as dependencies:
        if job.points == [None]:
            return [_preflight(flags, job)], dependencies.files_read()
        trials = run_trials(flags, job.points, criterion.metric, criterion.tail)
        outcomes = [
            Outcome("failed", error=without_credentials(trial.error.strip().rpartition("\n")[2]))
            if trial.status == "failed"
            else criterion.judge(trial.status, trial.rows)
            for trial in trials
        ]
        return outcomes, dependencies.files_read()


def _preflight(flags: Values, job: _Job) -> StartReport:
    """The run stops at step 0, or at the next evaluation if it has to show in which direction the metric improves."""
    metric = job.criterion.metric
    is_known = metric in ("mean_train_objective", "mean_train_grad_norm")
    flags = {name: value for name, value in flags.items() if not name.startswith(("save_", "log_steps"))}
    flags |= {"target_metric": "iteration", "target_value": int(not is_known), "tensorboard": False, "wandb": False}
    try:
        plan, placement = prepare(flags | dict.fromkeys(job.own_choices, AUTO))
        result = carry_out(plan, placement, None, Watcher(), collect=False)
    except (Exception, SystemExit):  # The trials will fail too, and say why.
        return StartReport()
    auto = {name: value for name in job.own_choices if isinstance(value := result.settings.get(name), int | float)}
    if is_known:
        return StartReport(auto, [metric])
    from pcode.plots.columns import higher_is_better

    frame = result.metrics
    columns = [name for name in frame if name.startswith(("mean_", "worst_"))]
    return StartReport(auto, columns, higher_is_better(frame.assign(arch=plan.settings.arch), metric))
