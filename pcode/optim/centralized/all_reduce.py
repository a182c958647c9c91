from pcode.optim.base import Algorithm, algorithms
from pcode.optim.direction import Direction
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("all_reduce", also=("All-Reduce SGD", "DDP"))
class AllReduce(Algorithm):
    """Data parallelism, as in Horovod and torch's DistributedDataParallel.

        X ← X − a·mom(JU)

    Every node takes the same step, so the rows stay equal. Rows that start unequal are first averaged, and that is
    counted.
    """

    sends = "U, by all-reduce"
    exact = True
    compresses = False
    uses_graph = False
    examples = ({}, {"local_optimizer": "adam"})

    direction: Direction

    def start(self, x: Rows) -> None:
        self.rows_agree = self.network.agree_on(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        if not self.rows_agree:
            x.copy_(self.network.average(x))
            self.rows_agree = True
        descend(x, lr, self.direction(self.network.average(gradient(x)).expand_as(x)))
