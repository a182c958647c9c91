"""The workers and servers as the coordinator sees them. The base class is the case of one process."""

from collections import deque
from contextvars import ContextVar

from pcode.build.plan import Plan
from pcode.distributed.store.store import KeyValueStore
from pcode.problems.engines import Engine
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem
from pcode.runners.server.messages import COORDINATOR, Order, Report
from pcode.runners.server.sharding import Table, tables_of
from pcode.runners.server.sparsity import sparse_tensors
from pcode.runners.server.variables import Server, ServerState
from pcode.runners.server.workers import Workers

# Set around the session of rank 0, whose loop builds the algorithm and knows of no other rank.
crew_of_ranks: ContextVar["Crew | None"] = ContextVar("crew_of_ranks", default=None)


def tables_for(plan: Plan, problem: Problem, shards: Shards, itemsize: int, n_servers: int) -> list[Table]:
    return tables_of(problem.layout, itemsize, n_servers, sparse_tensors(plan, problem, shards, n_servers))


class Crew:
    is_real = False

    def __init__(self, plan: Plan) -> None:
        self.plan, self.servers = plan, [COORDINATOR]
        self.leaving: list[int] = []  # workers that have asked to, until the coordinator has heard
        self._reports: deque[Report] = deque()

    def gather(self, engine: Engine) -> None:
        """Open the store, and create the tables."""
        plan, problem, hardware = self.plan, engine.problem, engine.hardware
        self.tables = tables_for(plan, problem, engine.shards, hardware.like.itemsize, len(self.servers))
        self.server = Server(plan, problem, self.tables)
        self.store = self._open_store(engine)
        self.server.create_tables(self.store)

    def send(self, order: Order) -> None:
        self._reports.append(self._workers.carry_out(order, self.store.client(order.worker + 1)))

    def receive(self) -> Report:
        """The next report of any worker."""
        return self._reports.popleft()

    def ask_to_stop(self) -> None:
        """Have the run save and stop."""

    def states(self) -> list[ServerState]:
        return [self.server.state()]

    def restore(self, states: list[ServerState]) -> None:
        self.server.restore(states[0])

    def _open_store(self, engine: Engine) -> KeyValueStore:
        self._workers = Workers(self.plan, engine.problem, engine.shards, engine.hardware, self.tables)
        return KeyValueStore(self.servers, range(self.plan.topology.n + 1), in_process=True)
