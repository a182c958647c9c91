from typing import Annotated

import torch
from pydantic import Field

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.search import Range
from pcode.optim.settings import setting
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("prox_dasa")
class ProxDasa(Algorithm):
    """Prox-DASA (Xiao, Chen, Balasubramanian and Ghadimi, 2023), which averages both iterates and gradients.

        X ← (1 − α)X + α·prox_a(X − aZ);   Z ← (1 − α)Z + αU;   K times:  X ← WX;  Z ← WZ

    U is taken before X moves, and Z starts at 0.
    """

    sends = "X and Z, K times"
    exact = False
    supports = {"nonsmooth", "privacy", "sharding"}
    compresses = False
    search_space = {"lr": Range(0.1, 30.0), "averaging_weight": Range(0.03, 1.0, most=1.0)}
    examples = ({"lr": 0.5}, {"lr": 0.5, "gossip_rounds": 2, "l1_penalty": 1e-3, "constraint": "box"})

    alpha: Annotated[float, Field(gt=0, le=1)] = setting(
        0.1, "α: the weight of the new term in each average.", flag="averaging_weight"
    )
    rounds: int = setting(1, flag="gossip_rounds")

    def start(self, x: Rows) -> None:
        self.z = torch.zeros_like(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        u, target = gradient(x), gradient.prox(descend(x.clone(), lr, self.z), lr)
        x.mul_(1 - self.alpha).add_(target, alpha=self.alpha)
        self.z.mul_(1 - self.alpha).add_(u, alpha=self.alpha)
        for _ in range(self.rounds):
            with self.network.single_round():
                x.copy_(self.network.mix(x))
                self.z = self.network.mix(self.z)
