"""The live objects of some runs that take their steps together, and each run's own part of them.

A lone run is a block of one. Only such a block may have several ranks, churn or privacy.
"""

import copy
import inspect
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pcode.errors import InputError, require
from pcode.network import Network
from pcode.network.churn import Churn
from pcode.network.halo_exchange import HaloExchange
from pcode.network.saving import unbilled
from pcode.optim import Algorithm, Progress
from pcode.optim.base import advise
from pcode.optim.settings import FlagGroup
from pcode.optim.state import HasState, State, frozen_rows
from pcode.per_run import BlockShape, Split, of_run
from pcode.problems.classes import Minimisation
from pcode.problems.engines import Engine
from pcode.problems.engines.base import Buffers
from pcode.problems.engines.replay import agree
from pcode.problems.oracle import Oracle, accountant_of, onlooker, replayed
from pcode.registry import is_built_in
from pcode.rows import Rate, Rows
from pcode.training.method import build_algorithm
from pcode.training.plan import Plan
from pcode.training.timeline import Rates, Timeline
from pcode.training.workload import build_direction
from pcode.transport.base import AgreedError, Transport

AS_IS: AbstractContextManager[Any] = nullcontext()


@dataclass(eq=False)
class Run:
    """This is one run, as one rank holds it."""

    plan: Plan
    problem_class: Minimisation  # It has the run's own problem and shards.
    exchange: HaloExchange  # It takes the rows of this run alone.
    rows: list[dict[str, float]] = field(default_factory=list)  # The evaluations so far.
    wall_time: float = 0.0  # Its share of the time of the steps.
    scoring_time: float = 0.0
    loss_limit: float | None = None  # Beyond this loss it may have diverged.
    outcome: str | None = None  # It becomes "finished" or "diverged".
    block: "Block" = field(init=False)
    place: int = field(init=False)  # Its number in the block.
    rates: Rates = field(init=False)

    @property
    def engine(self) -> Engine:
        return self.problem_class.engine

    @property
    def transport(self) -> Transport:
        return self.exchange.transport

    @property
    def own_rows(self) -> slice:
        count = len(self.engine.hardware.nodes)
        return slice(self.place * count, (self.place + 1) * count)

    @property
    def x(self) -> Rows:
        return self.block.x[self.own_rows]

    @property
    def models(self) -> Rows:
        return self.problem_class.models(self.x)

    @property
    def buffers(self) -> Buffers:
        return {name: values[self.own_rows] for name, values in self.block.engine.buffers.items()}

    @property
    def step(self) -> int:
        return self.block.progress.iteration

    @property
    def timeline(self) -> Timeline:
        return self.block.timeline

    @property
    def network(self) -> Network:
        return self.block.network

    @property
    def oracle(self) -> Oracle:
        return self.block.oracle

    @property
    def batch_losses(self) -> np.ndarray:
        return self.oracle.scores["loss"].cpu().numpy()[self.own_rows]

    @property
    def simulated_time(self) -> float:
        return float(self.network.clock.times.max()) if self.network.clock else 0.0

    def mean(self, rows: Rows) -> Rows:
        """Return the mean over the nodes that are honest and online. It is no message of the algorithm's."""
        return self.exchange.mean(rows, self.network.counted)

    def average_model(self) -> Rows:
        """Return its parameters, as one row. Every rank must ask."""
        return self.problem_class.models(self.problem_class.centre(self.mean(self.x)))

    def total_bits(self) -> int:
        resent = self.network.clock.resent_bits if self.network.clock else 0
        return sum(self.transport.share(int(self.network.meter.bits[self.own_rows].sum()))) + resent

    def spent_budget(self) -> str | None:
        """Return the flag that allows no further step. Every rank must ask."""
        settings, clock, churn = self.plan.settings, self.network.clock, self.network.churn
        if self.step >= self.timeline.steps:
            return settings.length_flag
        if settings.max_bits and self.total_bits() >= settings.max_bits:
            return "max_bits"
        if settings.max_simulated_time and clock and clock.reading >= settings.max_simulated_time:
            return "max_simulated_time"
        if (accountant := accountant_of(self.oracle)) and not accountant.allows_step():
            return "target_value"
        return "availability" if churn and churn.is_over else None


@dataclass(eq=False)
class Block(ABC):
    """The runner chooses the subclass, which says what a step is."""

    runs: list[Run]
    plan: Plan  # A setting that differs between the runs is a `PerRun` in it.
    exchange: HaloExchange
    engine: Engine
    oracle: Oracle
    network: Network
    progress: Progress
    timeline: Timeline
    x: Rows
    batch_size: int
    watch: AbstractContextManager[Any]  # It surrounds the code of the algorithm.
    # If a user's code acts on the rows, the runs at these places are also trained alone, for comparison.
    witnesses: dict[int, "Block"] = field(default_factory=dict)
    state: State = field(init=False)

    def __post_init__(self) -> None:
        self.seat(self.runs)
        oracles = {place: witness.oracle for place, witness in self.witnesses.items()}
        self._replay = replayed(self.oracle, oracles) if oracles else None
        self._start()
        root = {"x": self.x, "buffers": self.engine.buffers, "bits": self.network.meter.bits}
        self.root: dict[str, Any] = root | {"algorithm": self.stateful}
        self.state = State(self.root, self.stateful, self.network)

    @property
    def transport(self) -> Transport:
        return self.exchange.transport

    @property
    def shape(self) -> BlockShape:
        return self.exchange.shape

    @property
    def step(self) -> int:
        return self.progress.iteration

    def seat(self, runs: list[Run]) -> None:
        """Make these the block's runs."""
        self.runs = runs
        for place, run in enumerate(runs):
            run.block, run.place = self, place
        self.follow(self.timeline)

    def follow(self, timeline: Timeline) -> None:
        self.timeline, self.progress.steps_per_epoch = timeline, timeline.steps_per_epoch
        for run in self.runs:
            run.rates = Rates(run.plan.settings, timeline, run.plan.topology, self.batch_size)
        self._constant_rate = None
        is_constant = all(run.rates.is_constant for run in self.runs)
        if is_constant and not torch.is_tensor(rate := self.rate_at(1)):
            self._constant_rate = rate

    def advance(self, is_scored: bool = True) -> None:
        self.progress.iteration = step = self.progress.iteration + 1
        self.oracle.begin_step(step, is_scored)
        self.network.begin_step(step)
        rate = self.rate_at(step)
        with self.exchange.watch("update"):
            self._iterate(rate)
        for witness in self.witnesses.values():
            witness.advance(is_scored=False)

    def rate_at(self, step: int) -> Rate:
        if self._constant_rate is not None:
            return self._constant_rate
        rates = [run.rates.at(step) for run in self.runs]
        if not isinstance(rates[0], np.ndarray):
            return self.shape.joined(rates)
        return torch.from_numpy(np.stack(rates)[:, self.engine.hardware.nodes].reshape(-1, 1)).to(self.x)

    def require_as_alone(self) -> None:
        """Split the block unless each run that has a witness is just where that is."""
        for place, witness in self.witnesses.items():
            run, alone = self.runs[place], witness.runs[0]
            has_held = self._replay and self._replay.has_held()
            if not (has_held and agree(run.x, alone.x) and run.total_bits() == alone.total_bits()):
                raise Split(None, "gives other results beside other runs")

    @property
    @abstractmethod
    def stateful(self) -> HasState:
        """Return what a checkpoint holds besides the rows, the buffers and the counts."""

    @property
    def tracker(self) -> Rows | None:
        return None

    @property
    def measures_rows(self) -> bool:
        """Tell whether the method's own columns are known to be worked out from the nodes' rows."""
        return False

    @property
    def checkpoint_period(self) -> int | None:
        """Return the steps between checkpoints, unless --checkpoint_every is given. None goes by the time."""
        return None

    def advise(self, run: Run) -> None:  # noqa: B027
        """Warn of settings of this run that will not do what their user hopes."""

    def update_rows(self) -> None:  # noqa: B027
        """Bring `x` up to date, where the model lives elsewhere."""

    @abstractmethod
    def columns(self, optimum: Rows | None = None) -> dict[str, Any]:
        """Return the method's own columns: numbers, which may be a `PerRun`, or arrays over the rows."""

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _iterate(self, rate: Rate) -> None: ...


@dataclass(eq=False)
class AlgorithmBlock(Block):
    """Each step is that of an `Algorithm`."""

    algorithm: Algorithm = field(init=False)

    def _start(self) -> None:
        plan, problem = self.plan, self.engine.problem
        try:
            decay = self.runs[0].problem_class.regulariser(plan.settings.weight_decay)
            with self.watch:
                direction = build_direction(plan, self.x, decay, problem) if plan.has_direction else None
                self.algorithm = build_algorithm(
                    plan, self.x, self.network, self.progress, self.oracle.layout, direction
                )
        except InputError as error:  # `start` may communicate, but what ours refuse they refuse on every rank.
            raise (AgreedError(str(error)) if is_built_in(plan.form) else error) from None

    @property
    def stateful(self) -> Algorithm:
        return self.algorithm

    @property
    def tracker(self) -> Rows | None:
        return self.algorithm.tracker

    @property
    def measures_rows(self) -> bool:
        return bool(inspect.signature(self.algorithm.measured).parameters)

    def advise(self, run: Run) -> None:
        if self.plan.keys:
            advise(_as_in_run(self.algorithm, run.place), run.plan.settings.offered())

    def columns(self, optimum: Rows | None = None) -> dict[str, Any]:
        columns = {f"current_{name}": value for name, value in self.algorithm.scheduled().items()}
        if type(self.algorithm).measured is not Algorithm.measured:
            columns |= self._measured(optimum)
        return columns

    def _measured(self, optimum: Rows | None) -> dict[str, Any]:
        asked = inspect.signature(self.algorithm.measured).parameters
        if "optimum" in asked and optimum is not None and len(optimum) > 1:
            raise Split(each.numpy().tobytes() for each in optimum.cpu())
        with unbilled(self.network), onlooker(self.oracle) as gradient:
            best = None if optimum is None else optimum[-1].to(self.x, copy=True)
            offered = {"x": self.x.clone(), "gradient": gradient, "optimum": best}
            with self.watch:
                found = self.algorithm.measured(**{name: value for name, value in offered.items() if name in asked})
        is_numeric = isinstance(found, dict) and not any(isinstance(each, str | None) for each in found.values())
        require(is_numeric, "measured() must return a dict from the names of columns to numbers.")
        columns: dict[str, Any] = {name: value for name, value in found.items() if isinstance(value, float)}
        arrays = {
            name: torch.as_tensor(value, dtype=torch.float64).detach().cpu()
            for name, value in found.items()
            if name not in columns
        }
        counts = self.transport.share({name: each.numel() * (each.ndim > 0) for name, each in arrays.items()})
        for name, values in arrays.items():
            is_by_node = [each.get(name) for each in counts] == list(map(len, self.exchange.node_ranges))
            require(
                is_by_node or values.numel() == 1, f"measured() must give {name} as a number, or one for each node."
            )
            columns[name] = values.numpy().reshape(-1) if is_by_node else float(values)
        for place, witness in self.witnesses.items():
            assert isinstance(witness, AlgorithmBlock)
            for name, alone in witness._measured(optimum).items():
                own = columns[name][self.runs[place].own_rows] if np.ndim(alone) else of_run(columns[name], place)
                if not agree(torch.tensor(own).to(self.x), torch.tensor(alone).to(self.x)):
                    raise Split(None, "measures other values beside other runs")
        return {name: columns[name] for name in found}

    def _iterate(self, rate: Rate) -> None:
        with self._while_some_are_offline(self.network.churn) if self.network.churn else self.watch:
            returned = self.algorithm.step(self.x, self.oracle, rate)
        if returned is not None and returned is not self.x:
            raise InputError("An algorithm's step must change x in place, as x -= ... or x.copy_(...) do.")

    def _while_some_are_offline(self, churn: Churn) -> AbstractContextManager[None]:
        """A step works on all rows at once, so those of offline nodes are put back afterwards."""
        churn.begin_step(self.x)
        if not self.plan.communication.is_synchronous:  # Its nodes act one at a time, and only when online.
            return AS_IS
        self.oracle.is_online = churn.is_online
        offline = np.flatnonzero(~churn.is_online[self.network.nodes])
        return frozen_rows([self.x, self.engine.buffers, self.oracle.scores, self.algorithm], offline)


def _as_in_run(part: Any, place: int) -> Any:
    """Return a shallow copy of an algorithm or of a group of its settings, with one run's numbers."""
    own = copy.copy(part)
    for name, value in vars(part).items():
        vars(own)[name] = _as_in_run(value, place) if isinstance(value, FlagGroup) else of_run(value, place)
    return own
