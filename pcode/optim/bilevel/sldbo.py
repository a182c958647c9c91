import torch

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.search import BILEVEL
from pcode.optim.settings import setting
from pcode.parameters.declare import Positive
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, clip_norms, descend


@algorithms.register("sldbo")
class Sldbo(Algorithm):
    """SLDBO (Dong, Ma, Yang and Yin, 2025): gradient tracking that keeps v in a ball.

        Y ← WY + U − P;   P ← U;   X ← W(X − aY);   each node shortens its v to the length `v_radius`

    The rule follows a third party's transcription of Algorithm 1, and has not been checked against the paper itself.
    """

    sends = "X and Y"
    exact = True
    requires = {"bilevel"}
    supports = ()
    compresses = False
    examples = (BILEVEL, {**BILEVEL, "v_radius": 0.1})

    v_radius: Positive | None = setting(None, "The most that the length of a node's v may be. Unset: no limit.")
    tracker: Rows

    def start(self, x: Rows) -> None:
        self.tracker, self.previous = torch.zeros_like(x), torch.zeros_like(x)

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        u = gradient(x)
        self.tracker = self.network.mix(self.tracker).add_(u).sub_(self.previous)
        self.previous = u
        x.copy_(self.network.mix(descend(x, lr, self.tracker)))
        if self.v_radius:
            (v,) = self.layout.columns_of("v")
            x[:, v] = clip_norms(x[:, v].clone(), self.v_radius)
