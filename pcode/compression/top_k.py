import torch

from pcode.compression.base import compressors
from pcode.compression.sparsifier import Sparsifier
from pcode.kernels.selection import top_k
from pcode.randomness import Draws
from pcode.rows import Rows


@compressors.register("compress_top_k")
class TopK(Sparsifier):
    """Keeps the k entries largest in magnitude; of equals, the first."""

    def choose(self, v: Rows, k: int, draws: Draws) -> torch.Tensor:
        return top_k(v, k)
