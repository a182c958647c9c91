"""What turns a gradient into a direction. Its state is private to each node."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch

from pcode.registry import Registry
from pcode.rows import Rows


class Direction(ABC):
    """mom(Z) in the update rules. Use the result before the next call, and do not change it."""

    decouples_decay: ClassVar[bool] = False  # the gradient then comes without w·X, which `decay(rows)` adds

    @abstractmethod
    def __call__(self, z: Rows) -> Rows: ...


directions: Registry[Direction] = Registry("local_optimizer", supplied=("x", "decay"))


@directions.register("sgd")
class Momentum(Direction):
    """M ← μM + Z; the direction is M, or Z + μM with Nesterov."""

    def __init__(self, x: Rows, momentum_factor: float, use_nesterov: bool) -> None:
        self.mu, self.nesterov = momentum_factor, use_nesterov
        self.m = torch.zeros_like(x) if momentum_factor else None

    def __call__(self, z: Rows) -> Rows:
        if self.m is None:
            return z
        torch.add(z, self.m, alpha=self.mu, out=self.m)
        return torch.add(z, self.m, alpha=self.mu) if self.nesterov else self.m

    def forget(self, entries: torch.Tensor) -> None:
        """Zero M wherever `entries` is true."""
        if self.m is not None:
            self.m.masked_fill_(entries, 0)


@directions.register("adam")
class Adam(Direction):
    """Adam (Kingma and Ba, 2015), with bias correction by the number of calls."""

    def __init__(self, x: Rows, adam_beta_1: float, adam_beta_2: float, adam_eps: float) -> None:
        self.beta_1, self.beta_2, self.eps = adam_beta_1, adam_beta_2, adam_eps
        self.m1, self.m2, self.calls = torch.zeros_like(x), torch.zeros_like(x), 0

    def __call__(self, z: Rows) -> Rows:
        self.calls += 1
        self.m1.mul_(self.beta_1).add_(z, alpha=1 - self.beta_1)
        self.m2.mul_(self.beta_2).add_(z.square(), alpha=1 - self.beta_2)
        spread = (self.m2 / (1 - self.beta_2**self.calls)).sqrt_().add_(self.eps)
        return (self.m1 / (1 - self.beta_1**self.calls)).div_(spread)

    def restart(self) -> None:
        self.m1.zero_()
        self.m2.zero_()
        self.calls = 0


@directions.register("adamw")
class AdamW(Adam):
    """Adam on the gradient alone, plus w·X (Loshchilov and Hutter, 2019)."""

    decouples_decay = True

    def __init__(
        self, x: Rows, decay: Callable[[Rows], None], adam_beta_1: float, adam_beta_2: float, adam_eps: float
    ) -> None:
        super().__init__(x, adam_beta_1, adam_beta_2, adam_eps)
        self.add_decay = decay

    def __call__(self, z: Rows) -> Rows:
        direction = super().__call__(z)
        self.add_decay(direction)
        return direction


@directions.register("adagrad")
class Adagrad(Direction):
    """Z divided by the root of the sum of all Z² so far (Duchi, Hazan and Singer, 2011)."""

    def __init__(self, x: Rows) -> None:
        self.squares = torch.zeros_like(x)

    def __call__(self, z: Rows) -> Rows:
        self.squares += z.square()
        return z / self.squares.sqrt().add_(1e-10)
