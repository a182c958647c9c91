"""The workers and servers, in the coordinator's own process or as real ranks, and what those ranks do."""

import signal
import threading
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from pcode.errors import InputError
from pcode.problems.engines import Engine
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem
from pcode.runs.migrations import FORMER_DEFAULTS
from pcode.systems.kvstore.store import KeyValueStore
from pcode.systems.parameter_server import messages
from pcode.systems.parameter_server.messages import COORDINATOR, ControlChannel, WorkOrder, WorkReport
from pcode.systems.parameter_server.server import TURNS, Server, ServerState
from pcode.systems.parameter_server.sharding import ModelTable, sparse_tensors, tables_of
from pcode.systems.parameter_server.workers import LocalWorkers
from pcode.training import signals
from pcode.training.devices import computing_on, hardware_for
from pcode.training.plan import Plan
from pcode.training.signals import Interrupted
from pcode.training.workload import build_problem, split
from pcode.transport.base import Transport, for_other_ranks
from pcode.transport.launch import SAVE_AND_STOP
from pcode.transport.timeout import EAGER_SECONDS, SilentRankError, pause


def tables_for(plan: Plan, problem: Problem, shards: Shards, itemsize: int, n_servers: int) -> list[ModelTable]:
    return tables_of(problem.layout, itemsize, n_servers, sparse_tensors(plan, problem, shards, n_servers))


class Cluster:
    """The workers and servers as the coordinator sees them. The base class is the case of one process."""

    is_real = False

    def __init__(self, plan: Plan) -> None:
        self.plan, self.servers = plan, [COORDINATOR]
        self.leaving: list[int] = []  # workers that have asked to, until the coordinator has heard
        self._reports: deque[WorkReport] = deque()

    def gather(self, plan: Plan, engine: Engine) -> None:
        """Open the store and create the tables, under the plan as the model or a stored run has settled it."""
        self.plan, problem, hardware = plan, engine.problem, engine.hardware
        self.tables = tables_for(plan, problem, engine.shards, hardware.like.itemsize, len(self.servers))
        self.server = Server(plan, problem, self.tables)
        self.store = self._open_store(engine)
        self.server.create_tables(self.store)

    def send(self, order: WorkOrder) -> None:
        self._reports.append(self._workers.carry_out(order, self.store.client(order.worker + 1)))

    def receive(self) -> WorkReport:
        """Return the next report of any worker."""
        return self._reports.popleft()

    def ask_to_stop(self) -> None:
        """Have the run save and stop."""

    def states(self) -> list[ServerState]:
        return [self.server.state()]

    def restore(self, states: list[ServerState]) -> None:
        self.server.restore(states[0])

    def _open_store(self, engine: Engine) -> KeyValueStore:
        self._workers = LocalWorkers(self.plan, engine.problem, engine.shards, engine.hardware, self.tables)
        return KeyValueStore(self.servers, range(self.plan.topology.n + 1), in_process=True)


def server_ranks(plan: Plan, size: int) -> list[int]:
    return [COORDINATOR, *range(plan.topology.n + 1, size)]


def open_store(plan: Plan, transport: Transport) -> KeyValueStore:
    """Every pull and push runs a handler on its server, so shared memory would serve nothing."""
    servers, clients = server_ranks(plan, transport.size), range(plan.topology.n + 1)
    return KeyValueStore(servers, clients, shared_memory=False, timeout=plan.settings.timeout, _transport=transport)


class RankCluster(Cluster):
    """Rank 0 coordinates and serves, the next n work, and the rest serve."""

    is_real = True

    def __init__(self, plan: Plan, transport: Transport, channel: ControlChannel) -> None:
        super().__init__(plan)
        self.servers, self._transport = server_ranks(plan, transport.size), transport
        self.is_interrupted = False  # by a signal, in a run that has no folder to save to
        self._others, self._channel, self._is_open = range(1, transport.size), channel, False
        self._awaited: dict[int, float] = {}  # by rank: since when

    def send(self, order: WorkOrder) -> None:
        if self.is_interrupted:
            raise Interrupted("Stopped.")
        self._ask(order.worker + 1, messages.WORK, order)

    def receive(self) -> WorkReport:
        _, report = self._next_answer()
        if isinstance(report, InputError):
            raise report
        return report

    def ask_to_stop(self) -> None:
        signal.raise_signal(SAVE_AND_STOP)  # whose handler belongs to the loop

    def states(self) -> list[ServerState]:
        return [self.server.state(), *self._ask_all(messages.BACK_UP, dict.fromkeys(self.servers[1:]))]

    def restore(self, states: list[ServerState]) -> None:
        self.server.restore(states[0])
        self._ask_all(messages.RESTORE, dict(zip(self.servers[1:], states[1:], strict=True)))

    def dismiss(self, outcome: Any) -> None:
        """Tell every rank how the run ended, once those at work have finished."""
        while self._awaited:
            self._next_answer()
        self._ask_all(messages.END, dict.fromkeys(self._others, outcome))
        if self._is_open:
            self.store.close(self.plan.settings.timeout)

    def _open_store(self, engine: Engine) -> KeyValueStore:
        settled = self.plan.settings.plain(FORMER_DEFAULTS)
        for refusal in self._ask_all(messages.PREPARE, dict.fromkeys(self._others, settled)):
            if refusal:
                raise refusal
        for rank in self._others:
            self._channel.send(rank, messages.OPEN)
        store, self._is_open = open_store(self.plan, self._transport), True
        return store

    def _ask(self, rank: int, kind: str, content: Any) -> None:
        self._channel.send(rank, kind, content)
        self._awaited[rank] = time.monotonic()

    def _ask_all(self, kind: str, contents: dict[int, Any]) -> list[Any]:
        for rank, content in contents.items():
            self._ask(rank, kind, content)
        answers = dict(self._next_answer() for _ in contents)
        return [answers[rank] for rank in contents]

    def _next_answer(self) -> tuple[int, Any]:
        start = time.monotonic()
        while True:
            rank, kind, content = self._channel.poll() or (COORDINATOR, None, None)
            if kind is None:
                self._require_answers_in_time()
                pause(time.monotonic() - start)
            elif kind == messages.LEAVE:
                self.leaving.append(rank - 1)
            elif kind == messages.STOP:
                self.ask_to_stop()
            else:
                del self._awaited[rank]
                return rank, content

    def _require_answers_in_time(self) -> None:
        (rank, since), timeout = next(iter(self._awaited.items())), self.plan.settings.timeout
        if time.monotonic() - since > timeout:
            if self._is_open:
                self.store.pull(TURNS)  # a worker may itself be waiting, for a server, which this then names
            raise SilentRankError(f"{self._channel.named(rank)} did not answer within {timeout:g} s.")


class RemoteRank:
    def __init__(self, plan: Plan, transport: Transport, channel: ControlChannel) -> None:
        self.problem: Problem | None = None
        self._plan, self._transport, self._channel = plan, transport, channel
        self._rank, self._size = transport.rank, transport.size
        self._is_worker = transport.rank <= plan.topology.n
        self._store: KeyValueStore | None = None
        self._wishes: list[str] = []

    def take_part(self) -> Any:
        """Obey the coordinator until it tells how the run ended, and return that."""
        with ExitStack() as cleanup:
            cleanup.enter_context(signals.deferred(lambda: self._wishes.append(messages.STOP)))
            if self._is_worker and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, lambda *_: self._wishes.append(messages.LEAVE))
            refusal = self._prepare(cleanup)
            while True:
                kind, content = self._next_message()
                if kind == messages.PREPARE and content != self._plan.settings.plain(content):
                    # The model, or the stored run that this one goes on with, has settled these flags otherwise.
                    self._plan = replace(self._plan, settings=self._plan.settings.model_copy(update=content))
                    refusal = self._prepare(cleanup)
                if kind == messages.OPEN:
                    self._store = open_store(self._plan, self._transport)
                    self._server.create_tables(self._store)
                    continue
                self._channel.send(COORDINATOR, kind, refusal or self._answer(kind, content))
                if kind == messages.END:
                    if self._store:
                        self._store.close(2 * self._plan.settings.timeout)
                    return content

    def _prepare(self, cleanup: ExitStack) -> Exception | None:
        """Build this rank's objects. Bad input is returned, since the coordinator has most likely met it too."""
        plan, settings = self._plan, self._plan.settings
        try:
            if self._is_worker:
                hardware = hardware_for(settings, range(self._rank - 1, self._rank))
            else:
                hardware = hardware_for(settings.model_copy(update={"on_cuda": False}), range(0))
            cleanup.enter_context(computing_on(hardware, settings.tf32))
            self.problem = problem = build_problem(plan)
            shards = split(problem, plan)
            tables = tables_for(plan, problem, shards, hardware.like.itemsize, len(server_ranks(plan, self._size)))
            self._server = Server(plan, problem, tables)
            if self._is_worker:
                self._workers = LocalWorkers(plan, problem, shards, hardware, tables)
        except InputError as error:
            return for_other_ranks(error, self._rank)
        return None

    def _answer(self, kind: str, content: Any) -> Any:
        if kind == messages.WORK and self._store:
            try:
                return self._workers.carry_out(content, self._store.client())
            except InputError as error:
                return for_other_ranks(error, self._rank)
        if kind == messages.RESTORE:
            self._server.restore(content)
        return self._server.state() if kind == messages.BACK_UP else None

    def _next_message(self) -> tuple[str, Any]:
        """A rank may rightly be idle for a whole run. So a worker only checks, now and then, that rank 0 lives."""
        start = asked = time.monotonic()
        timeout = self._plan.settings.timeout
        while not (message := self._channel.poll()):
            while self._wishes:
                self._channel.send(COORDINATOR, self._wishes.pop())
            if self._is_worker and self._store and time.monotonic() - asked > timeout:
                self._store.pull(TURNS, [0])
                asked = time.monotonic()
            elif not self._store and time.monotonic() - start > 2 * timeout:  # it may itself be waiting, for another
                raise SilentRankError(f"{self._channel.named(COORDINATOR)} did not begin within {2 * timeout:g} s.")
            pause(time.monotonic() - start, EAGER_SECONDS if self._is_worker else 0)
        return message[1:]
