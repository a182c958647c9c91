import torch

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.manifold.rounds import Rounds
from pcode.optim.search import FRACTION, ROUNDS
from pcode.optim.settings import setting
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("drgta")
class Drgta(Algorithm):
    """DRGTA, decentralized Riemannian gradient tracking (Chen, Garcia, Hong and Shahrampour, 2021).

        N = T(U);   Y ← W^K Y + N − P;   P ← N;   X ← Π(X + T(γ(W^K X − X) − aY))

    Π projects on the manifold and T on its tangent space. K is `gossip_rounds`.
    """

    sends = "X and Y, K times"
    exact = True
    supports = {"manifold", "privacy"}
    compresses = False
    search_space = {"consensus_stepsize": FRACTION, "gossip_rounds": ROUNDS}
    examples = ({"gossip_rounds": 2},)

    gamma: float = setting(flag="consensus_stepsize")
    gossip: Rounds
    tracker: Rows

    def start(self, x: Rows) -> None:
        self.tracker, self.previous = torch.zeros_like(x), torch.zeros_like(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        new = gradient.tangent(x, gradient(x))
        mixed, self.tracker = self.gossip(x, self.tracker)
        self.tracker.add_(new).sub_(self.previous)
        self.previous = new
        move = descend(self.gamma * (mixed - x), lr, self.tracker)
        x.copy_(gradient.project(x + gradient.tangent(x, move)))
