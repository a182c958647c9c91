"""The coordinator hands out steps, and tells the servers when to apply which gradient."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from pcode.errors import RunError, log
from pcode.network.clock import Clock
from pcode.problems.oracle import Oracle, privacy_of
from pcode.randomness import Key
from pcode.rows import Rate
from pcode.systems.parameter_server.cluster import Cluster
from pcode.systems.parameter_server.messages import COORDINATOR, WorkOrder, WorkReport
from pcode.systems.parameter_server.server import EVERY_WORKER, TURNS, join_states, split_state
from pcode.training.block import Block


@dataclass
class Step:
    """One gradient, from being handed out until it is applied."""

    id: int
    worker: int
    start: float
    computing: float = 0.0  # simulated seconds
    pulls: int = 1  # attempts, since messages may be lost
    pushes: int = 1
    due: float = 0.0
    report: WorkReport | None = None


class StalenessBound:
    """A worker may pull when it has finished at most `lead` steps more than the slowest active one."""

    def __init__(self, n: int, lead: float, key: Key, clock: Clock | None, passes: int) -> None:
        self.finished = np.zeros(n, dtype=np.int64)
        self.active = np.ones(n, dtype=bool)
        self.issued = 0  # step ids so far
        self.returned: list[int] = []  # those that a worker gave back
        self.open: dict[int, Step] = {}  # by worker
        self._lead, self._key, self._clock, self._passes = lead, key.child("arrivals"), clock, passes

    def hand_out(self, horizon: int) -> list[Step]:
        """Give steps to idle workers, up to this many in all. The seed orders workers that are equally far."""
        wanted = horizon - self.issued + len(self.returned)
        if wanted <= 0 or not self.active.any():
            return []
        may_pull = self.active & (self.finished - self.finished[self.active].min() <= self._lead)
        may_pull[list(self.open)] = False
        idle = np.flatnonzero(may_pull)
        if len(idle) > 1:
            idle = self._key.child(self.issued).generator().permutation(idle)
            idle = idle[self.finished[idle].argsort(kind="stable")]
        return [self._begin(worker) for worker in idle[:wanted].tolist()]

    def land(self, report: WorkReport) -> Step:
        """Note that the servers have the gradient. It crossed the worker's link, as the model did before."""
        step = self.open[report.worker]
        step.report = report
        if self._clock:
            bandwidth, latency = self._clock.slowest_link
            pulling = report.bits_pulled / min(bandwidth, self._clock.downlinks.rates[report.worker]) + latency
            pushing = report.bits_pushed / min(bandwidth, self._clock.uplinks.rates[report.worker]) + latency
            step.due = float(step.start + step.pulls * pulling + step.computing + step.pushes * pushing)
        return step

    def finish(self, step: Step, report: WorkReport) -> None:
        del self.open[step.worker]
        self.finished[step.worker] += 1
        if self._clock:
            self._clock.times[step.worker] = step.due
            self._clock.resent_bits += (step.pulls - 1) * report.bits_pulled + (step.pushes - 1) * report.bits_pushed

    def drop(self, worker: int) -> None:
        """Drop a worker, and give its step to another."""
        self.active[worker] = False
        self.returned.append(self.open.pop(worker).id)

    @property
    def oldest_open(self) -> int:
        return min([*self.returned, *(step.id for step in self.open.values())])

    def _begin(self, worker: int) -> Step:
        self.issued += not self.returned
        step = self.open[worker] = Step(self.returned.pop(0) if self.returned else self.issued, worker, 0.0)
        if self._clock:
            step.start = float(self._clock.times.max())
            step.computing = self._passes * float(self._clock.durations()[worker])
            step.pulls, step.pushes = self._clock.attempts(2).tolist()
        return step


@dataclass
class Staleness:
    """The staleness of all gradients so far, which does not depend on when it is read."""

    total: int = 0
    count: int = 0
    largest: int = 0

    def add(self, staleness: int) -> None:
        self.total, self.count, self.largest = self.total + staleness, self.count + 1, max(self.largest, staleness)

    def columns(self) -> dict[str, float]:
        return {"staleness_mean": self.total / max(1, self.count), "staleness_max": self.largest}


class Coordinator:
    """After iteration t the servers have applied exactly n·t gradients, and the run has been charged for just those.

    Later ones wait on the servers, and are part of a backup, so neither evaluating nor resuming changes the order.
    """

    def __init__(self, run: Block, cluster: Cluster) -> None:
        plan, network, engine = run.plan, run.network, run.engine
        settings: Any = plan.settings  # with this system's flags
        self._x, self._network, self._progress, self._engine = run.x, network, run.progress, engine
        self._cluster, self._last, mode = cluster, run.timeline.steps, settings.ps_mode
        self._cluster.gather(plan, engine)
        self._client = self._cluster.store.client(COORDINATOR)
        lead = {"async": math.inf, "bounded": settings.ps_staleness, "sync": 0}[mode]
        self._schedule = StalenessBound(network.n, lead, plan.key, network.clock, run.oracle.passes)
        self._is_sync = mode == "sync"
        self._keeps_order = settings.ps_fixed_order or self._is_sync or network.clock or not cluster.is_real
        self._has_epochs = settings.stop_criteria == "epoch" or settings.steps_per_epoch is not None
        self._landed: list[Step] = []  # gradients that wait on the servers, as they arrived
        self._has_begun, self._is_shown = False, True
        self.staleness = Staleness()
        self._private = privacy_of(run.oracle)
        if self._private and not self._is_sync:
            # One worker may supply all of a step's gradients, and each may have sent one more that is not yet applied.
            self._private.accountant.reserve(network.n + (network.n if engine.shards.overlap else 1))

    def iterate(self, oracle: Oracle, lr: Rate) -> None:
        network, iteration, length = self._network, self._progress.iteration, self._progress.steps_per_epoch
        if not self._has_begun:
            if not network.agree_on(self._x):
                self._x.copy_(network.average(self._x))
            self._begin()
        # No step of the next epoch is handed out before this one is over.
        horizon = network.n * (-(-iteration // length) * length if self._has_epochs else iteration + 1)
        for _ in range(1 if self._is_sync else network.n):
            self._apply(self._next_steps(horizon, list(oracle.scores)), oracle, lr)
        network.meter.charge(0)  # one round
        self._is_shown = False
        if len(self._cluster.servers) == 1 or iteration % length == 0 or iteration >= self._last:
            self.show_model()

    def show_model(self) -> None:
        """Copy the servers' model to every row of the run. From other ranks it is fetched only when it is needed."""
        if not self._is_shown:
            for table in self._cluster.tables:
                table.columns.put(self._x[0], self._client.pull(table.name))
            self._x[1:] = self._x[0]
            self._is_shown = True

    def back_up(self) -> dict[str, Any]:
        if not self._has_begun:
            return {}
        schedule = self._schedule
        while len(self._landed) < len(schedule.open):
            self._receive()
        self.show_model()
        return {
            "servers": join_states(self._cluster.states(), self._cluster.tables, schedule.open, self._x[:1]),
            "landed": [asdict(step) for step in self._landed],
            "finished": schedule.finished,
            "issued": schedule.issued,
            "returned": schedule.returned,
            "staleness": asdict(self.staleness),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Go on from a backup, whose model is in the run's rows already. Workers that had been dropped are back."""
        if not saved:
            return
        cluster, schedule = self._cluster, self._schedule
        self._begin()
        cluster.restore(split_state(saved["servers"], cluster.tables, len(cluster.servers)))
        self._landed = [Step(**{**step, "report": WorkReport(**step["report"])}) for step in saved["landed"]]
        schedule.open = {step.worker: step for step in self._landed}
        schedule.finished, schedule.issued, schedule.returned = saved["finished"], saved["issued"], saved["returned"]
        self.staleness = Staleness(**saved["staleness"])

    def _begin(self) -> None:
        for table in self._cluster.tables:
            self._client.push(table.name, None, table.take(self._x[0]))
        self._client.flush()
        self._has_begun = True

    def _next_steps(self, horizon: int, scores: list[str]) -> list[Step]:
        """In a fixed order, every pull must be over before the next update."""
        schedule, landed = self._schedule, self._landed
        while True:
            self._let_workers_leave()
            for step in schedule.hand_out(horizon):
                buffers = [values[step.worker].cpu().contiguous() for values in self._engine.buffers.values()]
                batch, secret = int(schedule.finished[step.worker]) + 1, self._private.secret if self._private else ""
                if self._private:  # once it is sent, a gradient costs privacy even if it is never applied
                    self._private.accountant.charge(step.worker)
                self._cluster.send(WorkOrder(step.worker, batch, scores, buffers, secret))
            if landed and (len(landed) == len(schedule.open) or not self._keeps_order):
                break
            self._receive()
        if self._is_sync:
            self._landed = []
            return landed
        first = min(range(len(landed)), key=lambda i: (landed[i].due, landed[i].id)) if self._keeps_order else 0
        return [landed.pop(first)]

    def _receive(self) -> None:
        schedule = self._schedule
        with self._engine.hardware.watch("exchange"):
            report = self._cluster.receive()
        if report.failure is None:
            self._landed.append(schedule.land(report))
            return
        self._network.meter.charge_node(report.worker, report.bits_pulled)
        schedule.drop(report.worker)
        if self._is_sync or not schedule.active.any():
            reason = "--ps_mode sync needs every worker" if self._is_sync else "no worker is left"
            raise RunError(f"Worker {report.worker} failed, and {reason}.\n{report.failure}")
        log.warning("Worker %d failed and is dropped. Its step goes to another.\n%s", report.worker, report.failure)

    def _let_workers_leave(self) -> None:
        active = self._schedule.active
        while self._cluster.leaving:
            worker = self._cluster.leaving.pop()
            if self._is_sync or active.sum() == active[worker]:
                self._cluster.ask_to_stop()
            else:
                active[worker] = False
                log.warning("Worker %d leaves. The others take over its steps.", worker)

    def _apply(self, steps: list[Step], oracle: Oracle, lr: Rate) -> None:
        rate = lr[[step.worker for step in steps]].mean().item() if isinstance(lr, torch.Tensor) else lr
        whose = EVERY_WORKER if self._is_sync else steps[0].worker
        turn = [rate, steps[0].id, self._schedule.oldest_open, whose]
        self._client.push(TURNS, None, torch.tensor([turn] * len(self._cluster.servers), dtype=torch.float64))
        self.staleness.add(int(self._client.pull(TURNS).max()))
        for step in steps:
            report = step.report
            assert report
            self._schedule.finish(step, report)
            self._network.meter.charge_node(step.worker, report.bits_pulled + report.bits_pushed)
            oracle.samples += report.samples
            oracle.tokens += report.tokens
            for name in report.scores.keys() & oracle.scores.keys():
                oracle.scores[name][step.worker] = report.scores[name]
            for values, own in zip(self._engine.buffers.values(), report.buffers, strict=True):
                values[step.worker] = own


class Backup:
    """The coordinator's and the servers' part of a checkpoint."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.backup: dict[str, Any] = {}
        self._take, self._put = coordinator.back_up, coordinator.restore  # methods are no state to a checkpoint

    def gather_state(self) -> None:
        self.backup = self._take()

    def scatter_state(self) -> None:
        self._put(self.backup)


@dataclass(eq=False)
class ServerBlock(Block):
    """Each step is n gradients. Every row of `x` shows the servers' one model."""

    cluster: Cluster = field(kw_only=True)

    def _start(self) -> None:
        self._coordinator = Coordinator(self, self.cluster)
        self._backup = Backup(self._coordinator)

    @property
    def stateful(self) -> Backup:
        return self._backup

    @property
    def checkpoint_period(self) -> int:
        return self.timeline.steps_per_epoch

    def update_rows(self) -> None:
        self._coordinator.show_model()

    def columns(self, optimum: object = None) -> dict[str, float]:
        return self._coordinator.staleness.columns()

    def _iterate(self, rate: Rate) -> None:
        self._backup.backup = {}  # frees its memory
        self._coordinator.iterate(self.oracle, rate)
