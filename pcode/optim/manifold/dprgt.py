import torch

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.manifold.rounds import Rounds
from pcode.optim.search import ROUNDS
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("dprgt")
class Dprgt(Algorithm):
    """DPRGT, decentralized projected Riemannian gradient tracking (Deng and Hu, 2025).

        N = T(U);   Y ← W^K Y + N − P;   P ← N;   X ← Π(W^K X − aT(Y))

    The order of the steps follows a third party's code for subspaces. The rule, with its projection Π on the manifold
    and T on the tangent space, has not been checked against the paper.
    """

    sends = "X and Y, K times"
    exact = True
    supports = {"manifold", "privacy"}
    compresses = False
    search_space = {"gossip_rounds": ROUNDS}
    examples = ({"gossip_rounds": 2},)

    gossip: Rounds
    tracker: Rows

    def start(self, x: Rows) -> None:
        self.tracker, self.previous = torch.zeros_like(x), torch.zeros_like(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        new = gradient.tangent(x, gradient(x))
        mixed, self.tracker = self.gossip(x, self.tracker)
        self.tracker.add_(new).sub_(self.previous)
        self.previous = new
        x.copy_(gradient.project(descend(mixed, lr, gradient.tangent(x, self.tracker))))
