"""The two passes of one node over its rows.

The first forms the node's sums. The second differentiates ⟨∂F/∂A, A⟩ + ⟨w, C⟩ − h/2 for those sums, holding ∂F/∂A and
w fixed, and adds the result to the `grad` of the parameters and of L.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pcode.gp.posterior import Basis, Sums, chunks, solve, with_jitter
from pcode.gp.uncertain import moments


class Shard(NamedTuple):
    X: Tensor
    Y: Tensor
    S: Tensor | None = None  # the variances of X

    def part(self, rows: slice) -> "Shard":
        return Shard(self.X[rows], self.Y[rows], None if self.S is None else self.S[rows])

    def chunks(self, M: int) -> list["Shard"]:
        N, D = self.X.shape
        return [self.part(rows) for rows in (chunks(N, M) if self.S is None else chunks(N, M * (M + D) // 2, 1))]


class Method(ABC):
    jitter: float

    def __init__(self, basis: Basis, noise: Tensor) -> None:
        self.basis, self.noise, self.M = basis, noise, len(basis.Z)

    @abstractmethod
    def sums(self, shard: Shard) -> Sums: ...

    @abstractmethod
    def pull_back(self, shard: Shard, own: Sums, dF_dA: Tensor, w: Tensor) -> None: ...

    def _zeros(self, P: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.noise.new_zeros(self.M, self.M), self.noise.new_zeros(self.M, P), self.noise.new_zeros(())


class VarDTC(Method):
    """Titsias' bound: λ_n = σ² and t_n = r_n/σ². Inputs may be uncertain."""

    jitter = 1e-8

    def sums(self, shard: Shard) -> Sums:
        (N, P), L, noise = shard.Y.shape, self.basis.L, self.noise
        A, C, squares = self._zeros(P)
        spread = torch.zeros_like(A)
        for chunk in shard.chunks(self.M):
            K, covariance = self._moments(chunk)
            V = solve(L, K.T)  # before squaring: Σ kkᵀ loses definiteness at long lengthscales
            A.addmm_(V, V.T)
            C.addmm_(V, chunk.Y)
            squares += chunk.Y.square().sum() + P * self.basis.kernel._diagonal(chunk.X).sum()
            if covariance is not None:
                spread += covariance
        if shard.S is not None:
            A += solve(L, solve(L, spread).T)
        return Sums(A / noise, C / noise, P * N * torch.log(2 * math.pi * noise) + (squares - P * A.trace()) / noise)

    def pull_back(self, shard: Shard, own: Sums, dF_dA: Tensor, w: Tensor) -> None:
        """By hand as far as the kernel, which saves three of the five products with N·M² terms."""
        (N, P), L, noise = shard.Y.shape, self.basis.L.detach(), self.noise.detach()
        H = with_jitter(dF_dA, P / 2)  # h holds −P·tr A
        value = (dF_dA * own.A).sum() + (w * own.C).sum() - own.h / 2
        self.noise.backward(-(value + P * N * (1 + torch.log(2 * math.pi * noise)) / 2) / noise)
        self.basis.L.backward(-solve(L, 2 * H @ own.A + w @ own.C.T, transposed=True).tril())
        of_V, of_Y = (solve(L, matrix, transposed=True).T / noise for matrix in (2 * H, w))
        of_covariance = solve(L, of_V, transposed=True) / 2
        for chunk in shard.chunks(self.M):
            K, covariance = self._moments(chunk)
            rest = -P / 2 / noise * self.basis.kernel._diagonal(chunk.X).sum()
            if covariance is not None:
                rest = rest + (of_covariance * covariance).sum()
            of_K = (solve(L, K.detach().T).T @ of_V).addmm_(chunk.Y, of_Y)
            torch.autograd.backward([K, rest], [of_K, None])

    def _moments(self, chunk: Shard) -> tuple[Tensor, Tensor | None]:
        kernel: Any = self.basis.kernel
        if chunk.S is None:
            return kernel._between(chunk.X, self.basis.Z), None
        return moments(kernel, self.basis.Z, chunk.X, chunk.S)


class FITC(Method):
    """Snelson and Ghahramani's approximation: λ_n = σ² + r_n and t_n = 0. Its F is not a bound."""

    jitter = 1e-6

    def sums(self, shard: Shard) -> Sums:
        A, C, h = self._zeros(shard.Y.shape[1])
        for chunk in shard.chunks(self.M):
            V, variances, own_h = self._terms(chunk)
            weighted = V / variances
            A.addmm_(weighted, V.T)
            C.addmm_(weighted, chunk.Y)
            h += own_h
        return Sums(A, C, h)

    def pull_back(self, shard: Shard, own: Sums, dF_dA: Tensor, w: Tensor) -> None:
        for chunk in shard.chunks(self.M):
            V, variances, h = self._terms(chunk)
            each = (V.T * torch.addmm(chunk.Y @ w.T, V.T, dF_dA)).sum(dim=1)
            ((each / variances).sum() - h / 2).backward()

    def _terms(self, chunk: Shard) -> tuple[Tensor, Tensor, Tensor]:
        V, unexplained = self.basis.project(chunk.X)
        variances, P = self.noise + unexplained, chunk.Y.shape[1]
        return V, variances, (P * torch.log(2 * math.pi * variances) + chunk.Y.square().sum(dim=1) / variances).sum()


METHODS: dict[str, type[Method]] = {"vardtc": VarDTC, "fitc": FITC}
