import torch

from pcode.optim.accelerated import AUTO_ROUNDS, AcceleratedGossip
from pcode.optim.base import Algorithm, algorithms
from pcode.optim.search import FRACTION, ROUNDS
from pcode.optim.settings import setting
from pcode.parameters.declare import Fraction
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("dream")
class Dream(Algorithm):
    """DREAM (Chen, Ye and Luo, 2024): tracking of a recursive estimate, with accelerated gossip.

        N = the exact U on a refresh, and otherwise P + U − U⁻
        Y ← AG(Y + N − P);   P ← N;   X ← prox_a(AG(X − aY))

    U⁻ is taken at the previous X, on this batch. It refreshes at t = 1, and then by a coin that all nodes share.
    The authors' code differs in that it tosses a coin for each node, refreshes on a large batch, and loses AG's
    previous iterate after the first round. If an own loop resumes on another number of nodes, the estimate is that of
    the old nodes until the next refresh.
    """

    sends = "2K rows"
    exact = True
    supports = {"nonsmooth"}
    compresses = False
    search_space = {"gossip_rounds": ROUNDS, "refresh_prob": FRACTION}
    auto_values = AUTO_ROUNDS
    examples = ({"gossip_rounds": 2},)

    gossip: AcceleratedGossip
    refresh_prob: Fraction = setting(0.1, "The probability that an iteration takes the exact gradient.")
    tracker: Rows

    def start(self, x: Rows) -> None:
        self.tracker, self.previous, self.before = torch.zeros_like(x), torch.zeros_like(x), x.clone()

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        refreshes = self.progress.iteration == 1 or self.network.coin(self.refresh_prob)
        new = gradient.exact(x) if refreshes else gradient(x).sub_(gradient(self.before)).add_(self.previous)
        self.before.copy_(x)
        self.tracker = self.gossip(self.tracker.add_(new).sub_(self.previous))
        self.previous = new
        x.copy_(gradient.prox(self.gossip(descend(x, lr, self.tracker)), lr))
