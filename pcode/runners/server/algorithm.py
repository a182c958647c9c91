from typing import TYPE_CHECKING, Any

from pcode.network import Network
from pcode.optim import Algorithm, Direction, Progress, algorithms
from pcode.problems.engines import Engine
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows

if TYPE_CHECKING:
    from pcode.build.plan import Plan
    from pcode.build.timeline import Timeline


@algorithms.register("parameter_server")
class ParameterServer(Algorithm):
    """Servers hold the one model x; a worker pulls it, computes a gradient and pushes that, as in TensorFlow.

        async, bounded:  x ← x − a·mom(U_i(x as worker i pulled it)),  for each gradient as it arrives
        sync:            x ← x − a·mom(JU)

    An iteration is n gradients. Rows that start unequal are first averaged, and that is counted.
    """

    sends = "U to the servers, x back"
    compresses = False
    uses_graph = False
    has_roles = True
    examples = (
        {},
        {"ps_mode": "sync", "local_optimizer": "adamw", "lr": 0.01},
        {"ps_mode": "bounded", "compute_time": 1.0, "stragglers": 2, "compute_jitter": 0.3, "bandwidth": 1e5},
    )

    def __init__(
        self,
        x: Rows,
        network: Network,
        direction: Direction,  # each shard builds its own; naming it here brings in --local_optimizer
        progress: Progress,
        plan: "Plan",
        engine: Engine | None,
        timeline: "Timeline",
        ps_mode: str,
        ps_fixed_order: bool,
    ) -> None:
        from pcode.runners.server.coordinator import Coordinator  # it needs the plan, which imports this file

        self.backup: dict[str, Any] = {}
        if engine:  # there is none in the rehearsal that checks the flags
            self._coordinator = Coordinator(x, network, progress, plan, engine, timeline, ps_mode, ps_fixed_order)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        self.backup = {}
        self._coordinator.iterate(gradient, lr)

    def measured(self) -> dict[str, float]:
        self._coordinator.show_model()
        return self._coordinator.staleness.columns()

    def gather_state(self) -> None:
        self.backup = self._coordinator.back_up()

    def scatter_state(self) -> None:
        self._coordinator.restore(self.backup)
