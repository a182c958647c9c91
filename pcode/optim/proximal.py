"""The proximal step of methods that also have a local optimizer."""

from pcode.optim.direction import Direction, Momentum
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows


def shrink(x: Rows, gradient: Oracle, lr: Rate, direction: Direction) -> None:
    """X ← prox_c(X), with c = a/(1 − μ): that is the step in the end, and with a itself momentum would weaken r."""
    if gradient.nonsmooth:
        x.copy_(gradient.prox(x, lr / (1 - direction.mu) if isinstance(direction, Momentum) else lr))
