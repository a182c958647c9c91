from pcode.optim.base import algorithms
from pcode.optim.proximal import shrink
from pcode.optim.tracking.gt_hsgd import GtHsgd
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows


@algorithms.register("dm_hsgd")
class DmHsgd(GtHsgd):
    """DM-HSGD (Xian, Huang, Zhang and Huang, 2021), which is GT-HSGD followed by a proximal step.

        N = U + (1 − β)(P − U⁻);   Y ← W(Y + N − P);   P ← N;   X ← prox_c(W(X − a·mom(Y)))

    The authors' code also allows x and y their own β and batch.
    """

    supports = {"nonsmooth", "privacy"}
    # The first batch keeps its worked-out size, since runs that differ in it cannot share a block.
    search_space = {"momentum_beta": GtHsgd.search_space["momentum_beta"]}

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        super().step(x, gradient, lr)
        shrink(x, gradient, lr, self.direction)
