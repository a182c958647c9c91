"""The term r of a composite objective f + r, which methods reach through its proximal map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from pcode.errors import require
from pcode.kernels.sorting import sort
from pcode.rows import Rate, Rows, clip_norms


class Nonsmooth(Protocol):
    def value(self, x: Rows) -> torch.Tensor:
        """Return r of each row. A constraint counts as 0."""

    def prox(self, z: Rows, s: Rate) -> Rows:
        """Return for each row the x that minimises s·r(x) + ‖x − z‖²/2. `s` is a number or a column."""


@dataclass(frozen=True)
class L1AndConstraint:
    """This is λ‖x‖₁ with a constraint, on some columns taken as one vector."""

    columns: Sequence[slice]
    l1_penalty: float
    constraint: str | None
    radius: float

    def value(self, x: Rows) -> torch.Tensor:
        return self.l1_penalty * self._vector(x).abs().sum(dim=1, dtype=torch.float64)

    def prox(self, z: Rows, s: Rate) -> Rows:
        x = self._vector(z)
        if self.constraint == "simplex":  # on which ‖x‖₁ is constant
            x = _onto_simplex(x, self.radius)
        else:
            x -= x.clamp(-s * self.l1_penalty, s * self.l1_penalty)  # type: ignore[arg-type]
        if self.constraint == "nonnegative":
            x.clamp_(min=0)
        elif self.constraint == "box":
            x.clamp_(-self.radius, self.radius)
        elif self.constraint == "l2_ball":
            clip_norms(x, self.radius)
        if x.shape == z.shape:
            return x
        whole = z.clone()
        for columns, part in zip(self.columns, x.split([c.stop - c.start for c in self.columns], dim=1), strict=True):
            whole[:, columns] = part
        return whole

    def _vector(self, x: Rows) -> Rows:
        return torch.cat([x[:, columns] for columns in self.columns], dim=1)


@dataclass(frozen=True)
class SeparateTerms:
    """The sum of terms that share no column."""

    terms: Sequence[Nonsmooth]

    def value(self, x: Rows) -> torch.Tensor:
        return torch.stack([term.value(x) for term in self.terms]).sum(dim=0)

    def prox(self, z: Rows, s: Rate) -> Rows:
        for term in self.terms:
            z = term.prox(z, s)
        return z


@dataclass(frozen=True)
class UsersTerm:
    """It wraps a user's term, which gets copies, so that it may work in place and answer with arrays."""

    term: Any

    def value(self, x: Rows) -> torch.Tensor:
        values = torch.as_tensor(self.term.value(x.clone()))
        require(
            values.numel() == len(x), "nonsmooth.value(x) must give a number for each row of x, as sum(dim=1) does."
        )
        return values.detach().reshape(-1).double()

    def prox(self, z: Rows, s: Rate) -> Rows:
        x = torch.as_tensor(self.term.prox(z.clone(), s))
        require(x.shape == z.shape, f"nonsmooth.prox(z, s) must keep the shape {tuple(z.shape)} of z.")
        return x.detach().to(z)

    def require_rows_apart(self, like: Rows) -> None:
        """Refuse a term that couples the nodes, as a norm over all the rows would."""
        z = _probes(like)
        alone = torch.cat([self.prox(row[None], 0.5) for row in z])
        is_apart = torch.allclose(self.prox(z, 0.5), alone, rtol=1e-4, atol=1e-6)
        require(is_apart, "nonsmooth.prox(z, s) must treat each row of z on its own. Take norms and sums with dim=1.")
        self.value(z)

    def is_consistent(self, like: Rows) -> bool:
        """Tell whether prox(z, s) beats the proximal points of other steps at what it is to minimise."""
        z, s = _probes(like), 0.5
        points = (self.prox(z, step) for step in (s, s / 2, 2 * s))
        own, *others = (s * self.value(x) + (x - z).double().square().sum(dim=1) / 2 for x in points)
        return not any((each < own - 1e-3 * own.abs() - 1e-9).any() for each in others)

    def seems_convex(self, like: Rows) -> bool:
        """Look for a jump along some rays. The proximal map of a convex r has none, being firmly non-expansive."""
        lengths = torch.logspace(-3, 3, 300, dtype=torch.float64)[:, None].to(like)
        z = lengths * _probes(like)[1]
        moves, steps = self.prox(z, 1.0).diff(dim=0), z.diff(dim=0)
        return bool((moves.square().sum(dim=1) <= (moves * steps + 1e-9 * steps.square()).sum(dim=1)).all())


def _probes(like: Rows) -> Rows:
    normal = torch.randn(3, like.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return (normal * torch.tensor([[0.01], [1], [100]])).to(like)


def _onto_simplex(z: Rows, radius: float) -> Rows:
    """Project by sorting (Held, Wolfe and Crowder, 1974). The shift is the largest (sum of the top k − R)/k."""
    counts = torch.arange(1, z.shape[1] + 1, device=z.device)
    shifts = (sort(z, 1).flip(1).cumsum(dim=1, dtype=torch.float64) - radius) / counts
    return (z - shifts.amax(dim=1, keepdim=True)).clamp_(min=0).to(z)
