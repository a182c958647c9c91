"""What turns a gradient into a direction. Its state is private to each node."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field

from pcode.linalg import orthogonalised
from pcode.optim.search import Range
from pcode.registry import Registry
from pcode.rows import Matrix, Rows


class Direction(ABC):
    """A local optimizer, mom(Z) in the update rules. Use its result before the next call, and do not change it."""

    rates: ClassVar[Range] = Range(0.01, 3.0)  # the learning rates that the tuner searches
    supports: ClassVar[Collection[str]] = ()  # "sharding" if it treats each entry apart, as Muon does not
    decouples_decay: ClassVar[bool] = False  # the gradient then comes without w·X, which `decay(rows)` adds
    proximal: ClassVar[bool] = False  # whether a proximal step may follow it
    anew: Callable[[Rows], "Direction"]  # makes another of its kind, for other rows; a run sets it

    def count_by_node(self) -> None:  # noqa: B027
        """Keep all state in tensors with a row for each node. A run under churn calls this before the first step."""

    @abstractmethod
    def __call__(self, z: Rows) -> Rows: ...


directions: Registry[Direction] = Registry("local_optimizer", supplied=("x", "decay", "matrices"))


@directions.register("sgd")
class Momentum(Direction):
    """M ← μM + Z; the direction is M, or Z + μM with Nesterov."""

    proximal = True

    def __init__(self, x: Rows, momentum_factor: float, use_nesterov: bool) -> None:
        self.mu, self.nesterov = momentum_factor, use_nesterov
        self.m = torch.zeros_like(x) if momentum_factor else None

    def __call__(self, z: Rows) -> Rows:
        if self.m is None:
            return z
        torch.add(z, self.m, alpha=self.mu, out=self.m)
        return torch.add(z, self.m, alpha=self.mu) if self.nesterov else self.m

    def of_row(self, row: int) -> "Momentum":
        """Return a view of one node's momentum, for methods whose nodes step one at a time."""
        view = copy.copy(self)
        view.m = None if self.m is None else self.m[row : row + 1]
        return view

    def forget(self, entries: torch.Tensor) -> None:
        """Zero M wherever `entries` is true."""
        if self.m is not None:
            self.m.masked_fill_(entries, 0)


@directions.register("optimistic")
class Optimistic(Direction):
    """The direction is 2Z minus the last call's Z, and Z itself at first. It equals optax's rule.

    This damps the rotation that makes descent-ascent diverge on a bilinear game.
    """

    proximal = True
    supports = {"sharding"}

    def __init__(self, x: Rows) -> None:
        self.last, self.has_last = torch.zeros_like(x), x.new_zeros(len(x), 1)

    def __call__(self, z: Rows) -> Rows:
        direction = torch.addcmul(z, z - self.last, self.has_last)
        self.last.copy_(z)
        self.has_last.fill_(1)
        return direction


@directions.register("adam")
class Adam(Direction):
    """Adam (Kingma and Ba, 2015), with bias correction by the number of calls."""

    rates = Range(1e-4, 0.1)

    def __init__(self, x: Rows, adam_beta_1: float, adam_beta_2: float, adam_eps: float) -> None:
        self.beta_1, self.beta_2, self.eps = adam_beta_1, adam_beta_2, adam_eps
        self.m1, self.m2 = torch.zeros_like(x), torch.zeros_like(x)
        self.calls: int | torch.Tensor = 0

    def __call__(self, z: Rows) -> Rows:
        self.calls += 1
        self.m1.mul_(self.beta_1).add_(z, alpha=1 - self.beta_1)
        self.m2.mul_(self.beta_2).add_(z.square(), alpha=1 - self.beta_2)
        spread = (self.m2 / self._correction(self.beta_2)).sqrt_().add_(self.eps)
        return (self.m1 / self._correction(self.beta_1)).div_(spread)

    def count_by_node(self) -> None:
        self.calls = torch.zeros(len(self.m1), 1, dtype=torch.int64)

    def _correction(self, beta: float) -> float | torch.Tensor:
        if isinstance(self.calls, int):
            return 1 - beta**self.calls
        # torch's own power would round by a row's place in its tensor.
        return self.m1.new_tensor([[1 - beta**calls] for (calls,) in self.calls.tolist()])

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

    rates = Range(1e-3, 1.0)

    def __init__(self, x: Rows) -> None:
        self.squares = torch.zeros_like(x)

    def __call__(self, z: Rows) -> Rows:
        self.squares += z.square()
        return z / self.squares.sqrt().add_(1e-10)


@directions.register("muon")
class Muon(Direction):
    """Muon (Jordan et al., 2024) for weight matrices, and AdamW for vectors and embedding tables.

        M ← μM + (1 − μ)Z;   O = orthogonalised((1 − μ)Z + μM);   the direction is sO + wX

    For a p × q matrix, s is 0.2·√max(p, q), at which AdamW's --lr suits both, or in the original √max(1, p/q).
    Unlike torch.optim.Muon, it does not round to bfloat16.
    """

    rates = Adam.rates
    decouples_decay = True

    def __init__(
        self,
        x: Rows,
        decay: Callable[[Rows], None],
        matrices: list[Matrix],
        adam_beta_1: float,
        adam_beta_2: float,
        adam_eps: float,
        muon_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.95,
        muon_scale: Literal["match_rms_adamw", "original"] = "match_rms_adamw",
    ) -> None:
        self.mu, self.is_original, self.add_decay = muon_momentum, muon_scale == "original", decay
        self.matrices = [(each.columns.start, *each.shape) for each in matrices]
        self.m = [x.new_zeros(len(x), p * q) for _, p, q in self.matrices]
        ends = [0, *(end for start, p, q in self.matrices for end in (start, start + p * q)), x.shape[1]]
        self.others = list(zip(ends[::2], ends[1::2], strict=True))
        self.adam = Adam(self._of_others(x), adam_beta_1, adam_beta_2, adam_eps)

    def __call__(self, z: Rows) -> Rows:
        direction = z.new_empty(z.shape)
        parts = self.adam(self._of_others(z)).split([stop - start for start, stop in self.others], dim=1)
        for (start, stop), part in zip(self.others, parts, strict=True):
            direction[:, start:stop] = part
        for (start, p, q), m in zip(self.matrices, self.m, strict=True):
            fresh = (1 - self.mu) * z[:, start : start + p * q]
            m.mul_(self.mu).add_(fresh)
            scale = math.sqrt(max(1, p / q)) if self.is_original else 0.2 * math.sqrt(max(p, q))
            matrices = fresh.add_(m, alpha=self.mu).unflatten(1, (p, q))
            direction[:, start : start + p * q] = scale * orthogonalised(matrices).flatten(1)
        self.add_decay(direction)
        return direction

    def count_by_node(self) -> None:
        self.adam.count_by_node()

    def _of_others(self, z: Rows) -> Rows:
        return torch.cat([z[:, start:stop] for start, stop in self.others], dim=1)
