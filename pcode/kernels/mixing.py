"""Kernels that combine rows. Terms are added in node order, so that any split into ranks gives the same bits."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse

from pcode.kernels.compiler import compiler
from pcode.kernels.dispatch import Kernel, torch_fuses
from pcode.per_run import as_array
from pcode.rows import Rows, add_scaled, is_wide, to_device

_NO_SCALES = np.empty(0)


class SparseMatrix:
    """It keeps the forms of a matrix that the kernels take, and makes each once."""

    def __init__(self, csr: sparse.csr_array) -> None:
        self.csr, self.shape = csr, csr.shape
        self.arrays = csr.indptr.astype(np.int64), csr.indices.astype(np.int64), csr.data.astype(np.float64)
        self._slots: dict[tuple, list[tuple[torch.Tensor, ...]]] = {}
        self._on_device: dict[tuple, tuple[torch.Tensor, ...]] = {}

    @classmethod
    def diagonal(cls, parts: Sequence["SparseMatrix"]) -> "SparseMatrix":
        """Return the matrix with these square ones along its diagonal. SciPy's `block_diag` is ten times slower."""
        size = parts[0].shape[0]
        starts = np.concatenate([[0], *(np.diff(part.arrays[0]) for part in parts)]).cumsum()
        columns = np.concatenate([part.arrays[1] + i * size for i, part in enumerate(parts)])
        weights = np.concatenate([part.arrays[2] for part in parts])
        return cls(sparse.csr_array((weights, columns, starts), (size * len(parts),) * 2))

    def on_device(self, like: Rows) -> tuple[torch.Tensor, ...]:
        if (like.dtype, like.device) not in self._on_device:
            starts, columns, weights = map(torch.from_numpy, self.arrays)
            placed = starts[:-1], columns, weights.to(like.dtype)
            self._on_device[like.dtype, like.device] = tuple(to_device(each, like) for each in placed)
        return self._on_device[like.dtype, like.device]

    def slots(self, like: Rows) -> list[tuple[torch.Tensor, ...]]:
        """Return the rows, columns and weights of every row's first term, then of every second term, and so on."""
        if (like.dtype, like.device) not in self._slots:
            counts, slots = np.diff(self.csr.indptr), []
            for slot in range(counts.max(initial=0)):
                rows = np.flatnonzero(counts > slot)
                entries = self.csr.indptr[rows] + slot
                columns = self.csr.indices[entries]
                places = (torch.as_tensor(each, device=like.device).long() for each in (rows, columns))
                slots.append((*places, torch.from_numpy(self.csr.data[entries, None]).to(like)))
            self._slots[like.dtype, like.device] = slots
        return self._slots[like.dtype, like.device]


@Kernel
def product(z: Rows, matrix: SparseMatrix) -> Rows:
    """Return MZ."""
    if z.is_cuda:  # one kernel, which adds each row's terms in order, as torch's sparse product does not promise
        starts, columns, weights = matrix.on_device(z)
        return torch.nn.functional.embedding_bag(columns, z, starts, mode="sum", per_sample_weights=weights)
    result = z.new_zeros(matrix.shape[0], z.shape[1])
    for rows, columns, weights in matrix.slots(z):
        result[rows] += z[columns] * weights
    return result


@product.tuned(when=lambda z, matrix: z.shape[0] == matrix.shape[1], native=True)
def _product(z: Rows, matrix: SparseMatrix) -> Rows:
    rows = z.contiguous().numpy()
    out = np.empty((matrix.shape[0], rows.shape[1]), rows.dtype)
    compiler.product(out, rows, *matrix.arrays, _NO_SCALES)
    return torch.from_numpy(out)


@Kernel
def add_product(x: Rows, z: Rows, matrix: SparseMatrix, scale: float) -> None:
    """X ← X + scale·MZ."""
    add_scaled(x, scale, product(z, matrix))


def _can_go_in_place(x: Rows, z: Rows, matrix: SparseMatrix, scale: float) -> bool:
    (known, width), apart = z.shape, x.data_ptr() - z.data_ptr()
    fits = known == matrix.shape[1] and x.shape == (matrix.shape[0], width) and x.dtype is z.dtype
    is_plain = x.is_contiguous() and z.is_contiguous() and isinstance(scale, float | int)
    return fits and is_plain and not -x.nbytes < apart < z.nbytes and torch_fuses()


@add_product.tuned(when=_can_go_in_place, native=True)
def _add_product(x: Rows, z: Rows, matrix: SparseMatrix, scale: float) -> None:
    compiler.product(x.numpy(), z.numpy(), *matrix.arrays, as_array(scale))


@Kernel
def small_products(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return a @ b for each node. A CPU adds the terms in order, and in float64."""
    terms = a[:, :, :, None] * b[:, None]
    return terms.cumsum(dim=2)[:, :, -1].clone() if a.is_cpu else terms.sum(dim=2)


@small_products.tuned(when=lambda a, b: a.dtype is b.dtype and a.dtype in (torch.float32, torch.float64), native=True)
def _small_products(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = a.new_empty(len(a), a.shape[1], b.shape[2])
    compiler.small_products(out.numpy(), a.contiguous().numpy(), b.contiguous().numpy())
    return out


@Kernel
def add_at(target: torch.Tensor, places: torch.Tensor, values: torch.Tensor) -> None:
    """target[places] += values, where a place may come twice. On a GPU, index_add_ would add in any order."""
    target.index_put_((places,), values, accumulate=True)


@add_at.tuned()
def _add_at(target: torch.Tensor, places: torch.Tensor, values: torch.Tensor) -> None:
    target.index_add_(0, places, values)


@Kernel
def ordered_sum(rows: Rows, runs: int = 1) -> Rows:
    """Return a row with the sum of each run's rows, added from the first to the last whatever the width."""
    by_run = rows.unflatten(0, (runs, -1))
    if rows.is_cuda:  # This adds in another order, but takes one kernel in place of n.
        return by_run.sum(dim=1)
    first, *others = by_run.unbind(dim=1)
    total = first.clone()
    for row in others:
        total += row
    return total


@ordered_sum.tuned(when=lambda rows, runs=1: not is_wide(rows))
def _ordered_sum(rows: Rows, runs: int = 1) -> Rows:
    by_run = rows.contiguous().numpy().reshape(runs, len(rows) // runs, rows.shape[1])
    if rows.shape[1] == 1:  # NumPy would sum a lone column pairwise.
        return torch.from_numpy(by_run.cumsum(axis=1)[:, -1])
    return torch.from_numpy(np.add.reduce(by_run, axis=1))


def total(values: torch.Tensor) -> torch.Tensor:
    """Return the sum over the first axis, whose last bits do not depend on the lengths of the others."""
    return ordered_sum(values.flatten(1)).view(values.shape[1:])
