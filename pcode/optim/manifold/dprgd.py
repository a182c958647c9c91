from pcode.optim.base import Algorithm, algorithms
from pcode.optim.manifold.rounds import Rounds
from pcode.optim.search import ROUNDS
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("dprgd")
class Dprgd(Algorithm):
    """DPRGD, decentralized projected Riemannian gradient descent (Deng and Hu, 2025).

        X ← Π(W^K X − aT(U))

    The order of the steps follows a third party's code for subspaces. The rule, with its projection Π on the manifold
    and T on the tangent space, has not been checked against the paper.
    """

    sends = "X, K times"
    exact = False
    supports = {"manifold", "privacy"}
    compresses = False
    search_space = {"gossip_rounds": ROUNDS}
    examples = ({"gossip_rounds": 2},)

    gossip: Rounds

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        u, (mixed,) = gradient(x), self.gossip(x)
        x.copy_(gradient.project(descend(mixed, lr, gradient.tangent(x, u))))
