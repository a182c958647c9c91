"""A process holds its nodes as one tensor, a row per node. These are the words for it."""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise

import numpy as np
import torch

Rows = torch.Tensor
Rate = float | torch.Tensor  # a column when nodes step at different rates

# Tests empty this set to run the code meant for GPUs on the CPU.
NUMPY_DEVICES = {"cpu"}


def suits_numpy(tensor: torch.Tensor) -> bool:
    """Whether NumPy's kernels, which are the faster ones on a CPU, can work on this memory."""
    return tensor.is_cpu and "cpu" in NUMPY_DEVICES


def is_wide(rows: torch.Tensor) -> bool:
    """Whether a Python loop over the rows costs little beside the work on each."""
    return rows.shape[1] >= 4096


def fresh_like(x: Rows) -> Rows:
    """`empty_like`, for every step. A large block is faulted in anew each time, and only NumPy asks for huge pages."""
    if x.nbytes < 2**25 or not suits_numpy(x):
        return torch.empty_like(x)
    return torch.from_numpy(np.empty(x.nbytes, np.uint8)).view(x.dtype).view(x.shape)


def add_scaled(x: Rows, scale: Rate, y: Rows) -> Rows:
    """x ← x + scale·y, without the temporary."""
    return x.addcmul_(y, scale) if isinstance(scale, torch.Tensor) else x.add_(y, alpha=scale)


def squared_norms(x: Rows) -> torch.Tensor:
    """‖x_i‖² of each row, as a column."""
    return torch.linalg.vector_norm(x, dim=1, keepdim=True).square_()


def even_blocks(count: int, parts: int) -> list[range]:
    """Cut range(count) into consecutive blocks; the first `count mod parts` get one more.

    >>> even_blocks(7, 3)
    [range(0, 3), range(3, 5), range(5, 7)]
    """
    size, extra = divmod(count, parts)
    return [range(i * size + min(i, extra), (i + 1) * size + min(i + 1, extra)) for i in range(parts)]


class Layout:
    """Where each parameter tensor lies in a row."""

    def __init__(self, shapes: Iterable[Iterable[int]]) -> None:
        self.shapes = [tuple(shape) for shape in shapes]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.columns = [slice(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]
        self.width = sum(self.sizes)

    def views(self, row: torch.Tensor) -> list[torch.Tensor]:
        return [row[columns].view(shape) for columns, shape in zip(self.columns, self.shapes, strict=True)]
