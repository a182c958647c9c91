from pcode.optim.auto import Scales
from pcode.optim.base import Algorithm, algorithms
from pcode.optim.direction import Direction
from pcode.optim.settings import setting
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("d2_w")
class D2(Algorithm):
    """D² (Tang et al., 2018) as it is often run: by W itself, where `d2` mixes by (I + W)/2.

        N = X − a·mom(U);   Z = N + X − P;   P ← N;   X ← Z + γ(W − I)Z

    P starts at X. At γ = 1 that is WZ, which needs W's eigenvalues above −1/3.
    """

    sends = "Z, one row"
    exact = True
    supports = {"privacy", "sharding"}
    compresses = False
    auto_values = {"mixing_step": lambda s: min(1.0, 1 / s.spread)}

    direction: Direction
    gamma: float = setting(
        1.0, "γ: the mixing step size. Unset: 1, or auto on a graph where 1 diverges.", flag="mixing_step"
    )

    def start(self, x: Rows) -> None:
        self.previous = x.clone()

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        new = descend(x.clone(), lr, self.direction(gradient(x)))
        z = x.sub_(self.previous).add_(new)
        x.add_(self.network.share(z).disagreement, alpha=self.gamma)
        self.previous = new

    def unusable_defaults(self, scales: Scales) -> set[str]:
        return {"mixing_step"} if scales.overshoots(self.gamma) else set()
