import torch

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.direction import Direction
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("push_pull")
class PushPull(Algorithm):
    """Push-pull (Pu, Shi, Xu and Nedić, 2021): gradient tracking that needs no doubly stochastic matrix.

        Y ← A_c Y + U − P;   P ← U;   X ← A_r(X − a·mom(Y))

    Under A_c a node splits its value among itself and its out-neighbours. Under A_r it averages what it receives.
    """

    sends = "X and shares of Y"
    exact = True
    uses_weights = False
    reads = "sums"
    compresses = False
    also_on = ("changing", "directed", "unbalanced")
    examples = ({}, {"graph_topology": "directed_ring"})

    direction: Direction
    tracker: Rows

    def start(self, x: Rows) -> None:
        self.tracker, self.previous = torch.zeros_like(x), torch.zeros_like(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        u = gradient(x)
        self.tracker = self.network.share(self.tracker).pushed.add_(u).sub_(self.previous)
        self.previous = u
        x.copy_(self.network.share(descend(x, lr, self.direction(self.tracker))).pulled)
