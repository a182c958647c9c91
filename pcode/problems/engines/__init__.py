"""Ways to take the gradients of a block of nodes: all together for dense networks, else a node at a time."""

from pcode.problems.engines.averaging import AveragingEngine
from pcode.problems.engines.base import Engine, Hardware
from pcode.problems.engines.batched import BatchedEngine
from pcode.problems.engines.module import ModuleEngine
from pcode.problems.engines.stacked import StackedEngine
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem

# The quickest first. The last suits any problem.
ENGINES: tuple[type[Engine], ...] = (AveragingEngine, StackedEngine, BatchedEngine, ModuleEngine)


def choose_engine(problem: Problem, shards: Shards, hardware: Hardware) -> Engine:
    engines = (engine(problem, shards, hardware) for engine in ENGINES if engine.suits(problem, hardware))
    return next(engine for engine in engines if problem._is_built_in or engine.agrees_with_autograd())


__all__ = ["Engine", "Hardware", "choose_engine"]
