"""Linear algebra on each node's matrices, in ways whose last bits do not depend on how many nodes a process holds."""

import functools
import math

import torch

from pcode.kernels.mixing import small_products
from pcode.rows import Layout, Matrix, Rows

WIDE = 4096  # entries, from which a product per node is quicker than working on all nodes at once


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return a @ b for each node."""
    if max(a.shape[1] * a.shape[2], b.shape[1] * b.shape[2], a.shape[1] * b.shape[2]) < WIDE:
        return small_products(a, b)
    result = a.new_empty(len(a), a.shape[1], b.shape[2])
    for out, left, right in zip(result, a, b, strict=True):
        out.copy_(left.clone() @ right.clone())  # BLAS may round differently at another alignment
    return result


def orthonormal(directions: torch.Tensor, tolerance: float = 0.0) -> torch.Tensor:
    """Apply Gram-Schmidt to each node's rows, in place. A row that depends on the earlier ones becomes 0.

    So does one of which they leave no more than this share.
    """
    for i in range(directions.shape[1]):
        row, earlier = directions[:, i : i + 1], directions[:, :i]
        negligible = tolerance * torch.linalg.vector_norm(row, dim=2, keepdim=True) if tolerance else 0
        for least in (negligible, 0.5):  # the second pass removes the rounding errors of the first
            if i:
                row -= ((earlier * row).sum(dim=2, keepdim=True) * earlier).cumsum(dim=1)[:, -1:]
            norm = torch.linalg.vector_norm(row, dim=2, keepdim=True)
            row /= norm.masked_fill_(norm <= least, math.inf)
    return directions


def orthogonalised(matrices: torch.Tensor) -> torch.Tensor:
    """Take five Newton-Schulz steps on each node's matrix, which bring all but the smallest singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    o = matrices / torch.linalg.vector_norm(matrices.flatten(1), dim=1).clamp(min=1e-7)[:, None, None]
    for _ in range(5):
        a = product(o, o.mT)
        o = product(2.0315 * product(a, a) - 4.775 * a, o).add_(3.4445 * o)
    return o


def dct(x: Rows, layout: Layout, side: int) -> Rows:
    """Return the orthonormal DCT-II along both sides of each chunk. A tensor's coefficients lie chunk after chunk."""
    out = x.new_empty(x.shape)
    for matrix in layout.matrices:
        (p, q), (a, b) = matrix.shape, chunk_sides(matrix, side)
        chunks = x[:, matrix.columns].unflatten(1, (p // a, a, q // b, b)).transpose(2, 3)
        left, right = _basis(a, x.dtype, x.device), _basis(b, x.dtype, x.device)
        out[:, matrix.columns] = _between(left, chunks, right.T).flatten(1)
    return out


def inverse_dct(coefficients: Rows, layout: Layout, side: int) -> Rows:
    out = coefficients.new_empty(coefficients.shape)
    for matrix in layout.matrices:
        (p, q), (a, b) = matrix.shape, chunk_sides(matrix, side)
        chunks = coefficients[:, matrix.columns].unflatten(1, (p // a, q // b, a, b))
        left, right = _basis(a, out.dtype, out.device), _basis(b, out.dtype, out.device)
        out[:, matrix.columns] = _between(left.T, chunks, right).transpose(2, 3).flatten(1)
    return out


def _between(left: torch.Tensor, chunks: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return left @ chunk @ right for every chunk, in two products for each node."""
    for factor in (right, left.T):
        rows = chunks.reshape(len(chunks), -1, len(factor))
        chunks = product(rows, factor.expand(len(chunks), -1, -1)).view(chunks.shape).mT
    return chunks


def chunk_sides(matrix: Matrix, most: int) -> list[int]:
    """Return the largest divisors of its sides that are not above `most`."""
    return [next(d for d in range(min(most, length), 0, -1) if length % d == 0) for length in matrix.shape]


@functools.lru_cache(maxsize=256)
def _basis(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return the basis, with a row for each frequency."""
    steps = torch.arange(size, dtype=torch.float64, device=device)
    basis = torch.cos(torch.outer(steps, steps + 0.5) * (math.pi / size)) * math.sqrt(2 / size)
    basis[0].fill_(math.sqrt(1 / size))
    return basis.to(dtype)
