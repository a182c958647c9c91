"""The tensors that lie end to end in a row, all treated in a few kernels, since a GPU's launches are costly."""

import numpy as np
import torch

from pcode.rows import Rows, to_device

BLOCK = 256  # entries


class Segments:
    def __init__(self, sizes: list[int], like: torch.Tensor) -> None:
        self.sizes = sizes
        self._owners = to_device(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), like)
        # Each tensor is padded to whole blocks by a column of zeros, which is appended to the row.
        blocks, ends = -(-np.array(sizes) // BLOCK), np.cumsum(sizes)
        places = np.full(BLOCK * blocks.sum(), ends[-1], dtype=np.int32)
        shifts = BLOCK * (blocks.cumsum() - blocks) - (ends - sizes)
        places[np.arange(ends[-1]) + np.repeat(shifts, sizes)] = np.arange(ends[-1])
        self._places, self._blocks = to_device(places, like), to_device(blocks, like)

    def sums(self, v: Rows) -> Rows:
        """nodes × tensors. The blocks go first, since a segment's own sum is left to a single thread."""
        padded = torch.nn.functional.pad(v, (0, 1)).index_select(1, self._places)
        of_blocks = padded.view(len(v), -1, BLOCK).sum(dim=2)
        return torch.segment_reduce(of_blocks.T.contiguous(), "sum", lengths=self._blocks, unsafe=True).T

    def spread(self, values: Rows) -> Rows:
        """From a value for each tensor to one for each entry."""
        return values.index_select(1, self._owners)
