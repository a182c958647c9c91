import torch

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.search import Range
from pcode.optim.settings import setting
from pcode.parameters.declare import Positive
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("drfgt")
class Drfgt(Algorithm):
    """DRFGT, retraction-free gradient tracking (Sun, Chen, Garcia and Shahrampour, 2024).

        N = (UXᵀ − XUᵀ)X/2 + λX(XᵀX − I);   Y ← WY + N − P;   P ← N;   X ← WX − aY

    It never projects, and N is U on the tensors that are not Stiefel. N is the field of the landing method.
    The tracking step has not been checked against the paper.
    """

    sends = "X and Y"
    exact = True
    supports = {"stiefel", "privacy"}
    compresses = False
    search_space = {"landing_penalty": Range(0.1, 10.0)}
    examples = ({"landing_penalty": 0.5},)

    landing_penalty: Positive = setting(1.0, "λ: how hard X is pulled towards orthonormal columns.")
    tracker: Rows

    def start(self, x: Rows) -> None:
        self.tracker, self.previous = torch.zeros_like(x), torch.zeros_like(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        new = self.landing_field(x, gradient(x))
        with self.network.single_round():
            mixed, self.tracker = self.network.mix(x), self.network.mix(self.tracker)
        self.tracker.add_(new).sub_(self.previous)
        self.previous = new
        x.copy_(descend(mixed, lr, self.tracker))

    def landing_field(self, rows: Rows, gradients: Rows) -> Rows:
        """Turn U into N, in place."""
        for matrix in self.layout.stiefel:
            x, u = matrix.tall(rows), matrix.tall(gradients)
            gram = x.mT @ x
            u.copy_((u @ gram - x @ (u.mT @ x)) / 2 + self.landing_penalty * (x @ gram - x))
        return gradients
