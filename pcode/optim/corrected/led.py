import torch

from pcode.optim.auto import Scales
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
        when t mod τ = 0:  D = γ(W − I)X;   V ← V − D;   X ← X + D

    The paper has γ = 1, and assumes that W has no negative eigenvalue. A smaller `mixing_step` γ brings that about.
    """

    sends = "X, every τ iterations"
    exact = True
    supports = {"privacy", "sharding", "true_step"}
    compresses = False
    search_space = {"local_steps": Range(1, 20)}
    auto_values = {"mixing_step": lambda s: min(1.0, 1 / s.spread)}
    examples = ({"local_steps": 3},)

    direction: Direction
    tau: int = setting(flag="local_steps")
    gamma: float = setting(
        1.0, "γ: the mixing step size. Unset: 1, or auto on a graph where 1 diverges.", flag="mixing_step"
    )

    def start(self, x: Rows) -> None:
        self.dual = torch.zeros_like(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        descend(x, lr, self.direction(gradient(x))).sub_(self.dual, alpha=1 / self.tau)
        if self.progress.iteration % self.tau == 0:
            pull = self.network.share(x).disagreement.mul_(self.gamma)
            self.dual -= pull
            x += pull

    def unusable_defaults(self, scales: Scales) -> set[str]:
        return {"mixing_step"} if scales.overshoots(self.gamma) else set()
