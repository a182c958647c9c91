"""Samples whose inputs are mostly zeros."""

from typing import Any

import numpy as np
import torch

from pcode.problems.samples import Batch, Samples


class SparseSamples(Samples):
    """The rows of a SciPy CSR matrix. A batch is a coalesced sparse COO tensor, batch × features."""

    def __init__(self, inputs: Any, targets: torch.Tensor) -> None:
        inputs.sum_duplicates()  # sorts each row too, so that batches are coalesced as they come
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: np.ndarray) -> Batch:
        rows = self.inputs[indices]
        places = np.stack([np.repeat(np.arange(len(indices)), np.diff(rows.indptr)), rows.indices])
        batch = torch.sparse_coo_tensor(
            torch.from_numpy(places), torch.from_numpy(rows.data), rows.shape, is_coalesced=True, check_invariants=False
        )
        return batch, self.targets[torch.from_numpy(indices)]

    @property
    def labels(self) -> np.ndarray:
        return self.targets.numpy()
