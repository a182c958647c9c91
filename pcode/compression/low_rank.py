import math

from pcode.compression.base import Compressor, Fields, Uncompressed, compressors
from pcode.linalg import WIDE, orthonormal, product
from pcode.randomness import Draws
from pcode.rows import Rows


@compressors.register("low_rank")
class LowRank(Uncompressed):
    """Each p × q weight matrix as two factors of rank r: r(p + q)F bits. Vectors and small matrices are sent whole."""

    unbiased = False

    def __init__(self, compress_rank: int = 1, power_steps: int = 1) -> None:
        self.rank, self.steps = compress_rank, power_steps

    def for_shape(self, shape: tuple[int, ...]) -> Compressor:
        height, width = math.prod(shape[:1]), math.prod(shape[1:])
        if self.rank * (height + width) >= height * width:
            return Uncompressed()
        return Factors(height, width, self.rank, self.steps)


class Factors(Compressor):
    """Power iteration as in PowerSGD (Vogels, Karimireddy and Jaggi, arXiv 1905.13727), with M the tall way up:

        Q random;   repeat:  P ← orthonormal(MQ);  Q ← MᵀP;      C(M) = PQᵀ

    That projects M, so it is a contraction, with δ = r/min(p, q). Unlike the paper, each message starts from a fresh
    Q and not from the last, since a compressor has no memory. Factors are held with a row per direction.

    Batched matrix products are avoided: their last bits depend on how many nodes are in the batch.
    """

    def __init__(self, height: int, width: int, rank: int, steps: int) -> None:
        self.shape, self.rank, self.steps = (height, width), rank, steps

    def encode(self, v: Rows, draws: Draws) -> Fields:
        matrices = v.unflatten(1, self.shape)
        is_tall = self.shape[0] >= self.shape[1]
        tall = matrices if is_tall else matrices.mT
        q = draws.normal(v.new_empty(len(v), self.rank * min(self.shape))).unflatten(1, (self.rank, -1))
        for step in range(self.steps):
            p = orthonormal(product(orthonormal(q) if step else q, tall.mT))
            q = product(p, tall)
        return {"left": p, "right": q} if is_tall else {"left": q, "right": p}

    def decode(self, fields: Fields, size: int) -> Rows:
        return product(fields["left"].mT, fields["right"]).flatten(1)

    def add_decoded(self, target: Rows, fields: Fields, scale: float) -> None:
        if target.shape[1] < WIDE:
            super().add_decoded(target, fields, scale)
            return
        for row, left, right in zip(target, fields["left"], fields["right"], strict=True):
            row.add_((left.clone().T @ right.clone()).view(-1), alpha=scale)

    def quality(self, size: int) -> float:
        return self.rank / min(self.shape)
