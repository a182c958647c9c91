"""DeMo's code: the largest cosine coefficients of each chunk of each matrix."""

import functools
import math

import torch

from pcode.compression.sparsifier import Sparsifier
from pcode.kernels.selection import Quota, top_k
from pcode.randomness import Draws
from pcode.rows import Layout, Matrix, Rows


class ChunkTopK(Sparsifier):
    """Keeps the k largest entries of each chunk, in rows as `dct` arranges them; of equals, the first."""

    def __init__(self, side: int, k: int, chunk_size: int = 1) -> None:
        super().__init__(compress_k=k)
        self.side, self.k, self.chunk_size = side, k, chunk_size

    def for_shape(self, shape: tuple[int, ...]) -> "ChunkTopK":
        size = math.prod(_sides(Matrix.of(shape, slice(None)), self.side))
        return ChunkTopK(self.side, min(self.k, size), size)

    def kept(self, size: int) -> int:
        return size // self.chunk_size * self.k

    def choose(self, v: Rows, k: int, draws: Draws) -> torch.Tensor:
        within = top_k(v.reshape(-1, self.chunk_size), None, Quota([self.chunk_size], [self.k]))[1]
        starts = torch.arange(0, v.shape[1], self.chunk_size, device=v.device)
        return (within.view(len(v), -1, self.k) + starts[:, None]).flatten(1)


def dct(x: Rows, layout: Layout, side: int) -> Rows:
    """The orthonormal DCT-II along both sides of each chunk. A tensor's coefficients lie chunk after chunk."""
    out = x.new_empty(x.shape)
    for matrix in layout.matrices:
        (p, q), (a, b) = matrix.shape, _sides(matrix, side)
        left, right = _basis(a, x.dtype, x.device), _basis(b, x.dtype, x.device)
        for target, row in zip(out, x, strict=True):  # node by node, or the last bits would depend on their number
            chunks = (
                row[matrix.columns]
                .view(p // a, a, q // b, b)
                .transpose(1, 2)
                .clone(memory_format=torch.contiguous_format)
            )
            target[matrix.columns] = (left @ (chunks @ right.T)).reshape(-1)
    return out


def inverse_dct(coefficients: Rows, layout: Layout, side: int) -> Rows:
    out = coefficients.new_empty(coefficients.shape)
    for matrix in layout.matrices:
        (p, q), (a, b) = matrix.shape, _sides(matrix, side)
        left, right = _basis(a, out.dtype, out.device), _basis(b, out.dtype, out.device)
        for target, row in zip(out, coefficients, strict=True):
            chunks = row[matrix.columns].view(p // a, q // b, a, b).clone()
            target[matrix.columns] = (left.T @ (chunks @ right)).transpose(1, 2).reshape(-1)
    return out


def _sides(matrix: Matrix, most: int) -> list[int]:
    """The largest divisors of its sides that are not above `most`."""
    return [next(d for d in range(min(most, length), 0, -1) if length % d == 0) for length in matrix.shape]


@functools.lru_cache(maxsize=256)
def _basis(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A row for each frequency."""
    steps = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(torch.outer(steps, steps + 0.5) * (math.pi / size)) * math.sqrt(2 / size)
    basis[0] = math.sqrt(1 / size)
    return basis.to(device, dtype)
