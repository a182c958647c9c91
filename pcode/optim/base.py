"""What an algorithm is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pcode.errors import InputError
from pcode.optim.search import Range
from pcode.problems.oracle import Oracle
from pcode.registry import Registry
from pcode.rows import Rate, Rows
from pcode.topology.base import Topology


class Algorithm(ABC):
    """An update rule, written for the rows of any block of nodes.

    The constructor names what it needs. pcode supplies `x` (the starting rows), `network`, `direction`, `progress`
    and `layout`; every other argument is a flag. State goes in attributes, where checkpoints find it.
    """

    sends: ClassVar[str] = ""  # for the catalogue
    exact: ClassVar[bool | None] = None  # whether, on unlike data and with exact gradients, the limit is the optimum
    compresses: ClassVar[bool] = True  # whether --comm_op acts
    noisy: ClassVar[bool] = False  # whether --compression_noise acts
    uses_graph: ClassVar[bool] = True
    # Besides fixed undirected graphs: "changing" ones, "directed" ones whose W keeps the mean, and "unbalanced" ones.
    also_on: ClassVar[tuple[str, ...]] = ()
    is_synchronous: ClassVar[bool] = True
    has_roles: ClassVar[bool] = False  # whether ranks are workers and servers, rather than blocks of nodes
    rows_kept: ClassVar[int] = 0  # matrices of state the size of X, for the estimate of memory
    link_rows_kept: ClassVar[int] = 0  # and those with a row for each end of each link
    search_space: ClassVar[dict[str, Range]] = {}  # what `pcode tune` varies besides the step size
    # Flags under which the shared checks run it, a dict for each of its forms.
    examples: ClassVar[tuple[dict[str, Any], ...]] = ({},)

    tracker: Rows | None = None  # if set, its spread over the nodes is logged

    @abstractmethod
    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        """One iteration, changing `x` in place."""

    def scheduled(self) -> dict[str, float]:
        """Values that change during a run, logged as current_NAME."""
        return {}

    def measured(self) -> dict[str, float]:
        """Further columns, under these very names. Rank 0's values are logged."""
        return {}

    def gather_state(self) -> None:  # noqa: B027
        """Before a checkpoint: bring into attributes any state that lives elsewhere."""

    def scatter_state(self) -> None:  # noqa: B027
        """After a resume: the reverse."""


_FOR_THE_SERVER = ("plan", "engine", "timeline")
algorithms: Registry[Algorithm] = Registry(
    "optimizer", ("x", "network", "direction", "progress", "layout", *_FOR_THE_SERVER)
)


def trait(algorithm: str, name: str) -> Any:
    """What an algorithm declares of itself. One that is registered as a function has the defaults."""
    return getattr(algorithms[algorithm], name, getattr(Algorithm, name))


def require_fit(name: str, topology: Topology) -> None:
    """Refuse a graph on which the method is not valid."""
    kinds = {"changing": topology.changes, "directed": topology.is_directed, "unbalanced": not topology.is_balanced}
    needed = {kind for kind, has in kinds.items() if has}

    def fits(other: str) -> bool:
        return needed <= set(trait(other, "also_on"))

    if not fits(name):
        raise InputError(
            f"--optimizer {name} is not valid on this graph, which is {' and '.join(sorted(needed))}. "
            f"Use a fixed undirected graph whose links never fail, or one of: {', '.join(filter(fits, algorithms))}."
        )


class Progress:
    """How far the run has come. Iterations count from 1."""

    def __init__(self, steps_per_epoch: int) -> None:
        self.iteration = 0
        self.counts_epochs = False  # whether anything has depended on the length of an epoch
        self.steps_per_epoch = steps_per_epoch

    @property
    def epoch(self) -> float:
        self.counts_epochs = True
        return self.iteration / self.steps_per_epoch

    def talks(self, local_step: int, turn_on_local_step_from: int) -> bool:
        """Whether this iteration communicates: every H-th does, and all before the given epoch."""
        return self.iteration % local_step == 0 or (
            turn_on_local_step_from > 0 and self.epoch < turn_on_local_step_from
        )

    def decayed(self, value: float, divisor: float | None, epochs: Sequence[float] | None) -> float:
        """`value`, divided once for each of the epochs that has been reached."""
        return value / divisor ** sum(self.epoch >= epoch for epoch in epochs) if divisor and epochs else value
