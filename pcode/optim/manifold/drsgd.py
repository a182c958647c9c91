from pcode.optim.base import Algorithm, algorithms
from pcode.optim.manifold.rounds import Rounds
from pcode.optim.search import FRACTION, ROUNDS
from pcode.optim.settings import setting
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("drsgd")
class Drsgd(Algorithm):
    """DRSGD, decentralized Riemannian SGD (Chen, Garcia, Hong and Shahrampour, 2021).

        X ← Π(X + T(γ(W^K X − X) − aU))

    Π projects on the manifold and T on its tangent space. K is `gossip_rounds`.
    """

    sends = "X, K times"
    exact = False
    supports = {"manifold", "privacy"}
    compresses = False
    search_space = {"consensus_stepsize": FRACTION, "gossip_rounds": ROUNDS}
    examples = ({"gossip_rounds": 2},)

    gamma: float = setting(flag="consensus_stepsize")
    gossip: Rounds

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        u, (mixed,) = gradient(x), self.gossip(x)
        move = descend(self.gamma * (mixed - x), lr, u)
        x.copy_(gradient.project(x + gradient.tangent(x, move)))
