import torch

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.direction import Direction
from pcode.optim.search import Range
from pcode.optim.settings import setting
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("led")
class Led(Algorithm):
    """LED, local exact diffusion (Alghunaim, 2023), with τ = `local_steps`.

    X ← X − a·mom(U) − V/τ
    when t mod τ = 0:  V ← V + X − WX;   X ← WX
    """

    sends = "X, every τ iterations"
    exact = True
    compresses = False
    search_space = {"local_steps": Range(1, 20)}
    examples = ({"local_steps": 3},)

    direction: Direction
    tau: int = setting(flag="local_steps")

    def start(self, x: Rows) -> None:
        self.dual = torch.zeros_like(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        descend(x, lr, self.direction(gradient(x))).sub_(self.dual, alpha=1 / self.tau)
        if self.progress.iteration % self.tau == 0:
            pull = self.network.share(x).disagreement
            self.dual -= pull
            x += pull
