from pcode.optim.accelerated import AUTO_ROUNDS, AcceleratedGossip
from pcode.optim.base import Algorithm, algorithms
from pcode.optim.search import ROUNDS
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("extragradient")
class Extragradient(Algorithm):
    """The decentralized extragradient method (Beznosikov, Samokhin and Gasnikov, 2020).

        H = prox_a(AG(X − aU));   X ← prox_a(AG(X − aU(H)))

    U(H) is taken on a fresh batch, and AG is accelerated gossip.
    """

    sends = "2K rows"
    exact = False
    supports = {"nonsmooth", "privacy"}
    compresses = False
    search_space = {"gossip_rounds": ROUNDS}
    auto_values = AUTO_ROUNDS
    examples = ({"gossip_rounds": 2},)

    gossip: AcceleratedGossip

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        half = gradient.prox(self.gossip(descend(x.clone(), lr, gradient(x))), lr)
        gradient.fresh()
        x.copy_(gradient.prox(self.gossip(descend(x, lr, gradient(half))), lr))
