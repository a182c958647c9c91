import torch

from pcode.optim.base import Algorithm, algorithms
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("gt_extragradient", also=("GT-EG",))
class GtExtragradient(Algorithm):
    """The extragradient method with gradient tracking (Mukherjee and Chakraborty, 2020).

        Y ← WY + U − P;   P ← U;   X ← WX − a(Y + U(X − aY) − U)

    Both gradients are taken on one batch.
    """

    sends = "X and Y"
    exact = True
    compresses = False

    tracker: Rows

    def start(self, x: Rows) -> None:
        self.tracker, self.previous = torch.zeros_like(x), torch.zeros_like(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        u = gradient(x)
        with self.network.single_round():
            mixed, self.tracker = self.network.mix(x), self.network.mix(self.tracker)
        self.tracker.add_(u).sub_(self.previous)
        self.previous = u
        ahead = gradient(descend(x, lr, self.tracker))
        x.copy_(descend(mixed, lr, ahead.sub_(u).add_(self.tracker)))
