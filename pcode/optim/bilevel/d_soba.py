from typing import Annotated

import torch
from pydantic import Field

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.search import BILEVEL, FRACTION
from pcode.optim.settings import setting
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend


@algorithms.register("d_soba")
class DSoba(Algorithm):
    """D-SOBA (Kong, Zhu, Lu, Huang and Yuan, 2025). The rule has not been checked against the paper.

        X ← W(X − aŨ);   R ← (1 − θ)R + θU

    R averages U's columns of x, and starts at 0. Ũ is U with R in those columns. This is the form that the paper
    calls D-SOBA-SO, with products of second derivatives.
    """

    sends = "X"
    exact = False
    requires = {"bilevel"}
    supports = ()
    compresses = False
    search_space = {"averaging_weight": FRACTION}
    examples = ({**BILEVEL, "averaging_weight": 0.3},)

    theta: Annotated[float, Field(gt=0, le=1)] = setting(
        0.1, "θ: the weight of the new gradient in R.", flag="averaging_weight"
    )

    def start(self, x: Rows) -> None:
        self.r = [torch.zeros_like(x[:, columns]) for columns in self.layout.columns_of("x")]

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        u = gradient(x)
        for k, columns in enumerate(self.layout.columns_of("x")):
            self.r[k], u[:, columns] = (1 - self.theta) * self.r[k] + self.theta * u[:, columns], self.r[k]
        x.copy_(self.network.mix(descend(x, lr, u)))
