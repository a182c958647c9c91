"""Ways to take the gradients of a block of nodes: all together for dense networks, else a node at a time."""

from pcode.problems.engines.averaging import Averaging, AveragingEngine
from pcode.problems.engines.base import Engine, Hardware
from pcode.problems.engines.batched import BatchedEngine
from pcode.problems.engines.dense import dense_layers
from pcode.problems.engines.module import ModuleEngine
from pcode.problems.engines.stacked import StackedEngine
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem
from pcode.rows import suits_numpy


def choose_engine(problem: Problem, shards: Shards, hardware: Hardware) -> Engine:
    if isinstance(problem.model, Averaging):
        return AveragingEngine(problem, shards, hardware)
    if hardware.is_plain and dense_layers(problem):
        return (StackedEngine if suits_numpy(hardware.like) else BatchedEngine)(problem, shards, hardware)
    return ModuleEngine(problem, shards, hardware)


__all__ = ["Engine", "Hardware", "choose_engine"]
