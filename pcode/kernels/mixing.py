"""Kernels that combine rows. Terms are added in node order, so that any split into ranks gives the same bits."""

from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from pcode.kernels.dispatch import Kernel
from pcode.rows import Rows, is_wide


class SparseMatrix:
    """With the forms of it that the kernels take, each made once."""

    def __init__(self, csr: sparse.csr_array) -> None:
        self.csr = csr
        self._by_dtype: dict[np.dtype, sparse.csr_array] = {}
        self._slots: dict[tuple, list[tuple[torch.Tensor, ...]]] = {}

    def of_type(self, dtype: np.dtype) -> sparse.csr_array:
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = self.csr.astype(dtype)
        return self._by_dtype[dtype]

    @cached_property
    def terms(self) -> list[list[tuple[int, float]]]:
        """Each row's columns and weights."""
        ends = self.csr.indptr[1:-1]
        rows = zip(np.split(self.csr.indices, ends), np.split(self.csr.data, ends), strict=True)
        return [list(zip(columns.tolist(), weights.tolist(), strict=True)) for columns, weights in rows]

    def slots(self, like: Rows) -> list[tuple[torch.Tensor, ...]]:
        """The rows, columns and weights of every row's first term, then of every second term, and so on."""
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
    """MZ. A slot at a time takes few launches on a GPU, and no atomic adds."""
    result = z.new_zeros(matrix.csr.shape[0], z.shape[1])
    for rows, columns, weights in matrix.slots(z):
        result[rows] += z[columns] * weights
    return result


@product.tuned(when=lambda z, matrix: is_wide(z))
def _term_by_term(z: Rows, matrix: SparseMatrix) -> Rows:
    result, sources = z.new_empty(matrix.csr.shape[0], z.shape[1]), z.unbind()
    for row, terms in zip(result.unbind(), matrix.terms, strict=False):
        if not terms:
            row.zero_()
            continue
        torch.mul(sources[terms[0][0]], terms[0][1], out=row)
        for column, weight in terms[1:]:
            row.add_(sources[column], alpha=weight)
    return result


@product.tuned()
def _by_scipy(z: Rows, matrix: SparseMatrix) -> Rows:
    values = z.numpy()
    return torch.from_numpy(matrix.of_type(values.dtype) @ values)


@Kernel
def add_product(x: Rows, z: Rows, matrix: SparseMatrix, scale: float) -> None:
    """X ← X + scale·MZ."""
    x.add_(product(z, matrix), alpha=scale)


@add_product.tuned(when=lambda x, z, matrix, scale: is_wide(z))
def _add_term_by_term(x: Rows, z: Rows, matrix: SparseMatrix, scale: float) -> None:
    sources = z.unbind()
    for row, terms in zip(x.unbind(), matrix.terms, strict=False):
        for column, weight in terms:
            row.add_(sources[column], alpha=scale * weight)


@Kernel
def ordered_sum(rows: Rows) -> Rows:
    """The sum as one row, added from the first row to the last whatever the width."""
    total = rows[:1].clone()
    for row in rows[1:]:
        total += row
    return total


@ordered_sum.tuned(when=lambda rows: not is_wide(rows))
def _ordered_sum(rows: Rows) -> Rows:
    if rows.shape[1] == 1:  # NumPy would sum a lone column pairwise
        return torch.from_numpy(rows.numpy().cumsum(axis=0)[-1:])
    return torch.from_numpy(np.add.reduce(rows.contiguous().numpy(), axis=0, keepdims=True))
