"""A batch's inputs in the forms that the first layer of a dense network is multiplied with."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pcode.kernels.layers import sparse_gradients, sparse_outputs
from pcode.problems.engines.dense import Layer


class Inputs(ABC):
    """A node's results never depend on which other nodes are in the call."""

    @abstractmethod
    def outputs(self, x: np.ndarray, layer: Layer) -> np.ndarray:
        """Each node's weights times the inputs, as nodes × outputs × batch."""

    @abstractmethod
    def gradients(self, slope: np.ndarray, layer: Layer, out: np.ndarray) -> None:
        """Write the gradient of those weights to their columns of `out`."""

    def squared_norms(self) -> np.ndarray:
        """Of each sample, as nodes × batch."""
        raise NotImplementedError


@dataclass(slots=True)
class Stacked(Inputs):
    """nodes × features × batch, or one batch for all. NumPy multiplies stacked matrices one pair at a time."""

    values: np.ndarray

    def outputs(self, x: np.ndarray, layer: Layer) -> np.ndarray:
        return x[:, layer.weight].reshape(layer.shape) @ self.values

    def gradients(self, slope: np.ndarray, layer: Layer, out: np.ndarray) -> None:
        np.matmul(slope, self.values.mT, out=out[:, layer.weight].reshape(layer.shape))

    def squared_norms(self) -> np.ndarray:
        if self.values.mT.flags.c_contiguous:
            return np.vecdot(self.values.mT, self.values.mT)
        return np.add.reduce(np.square(self.values), axis=1)


@dataclass(slots=True)
class SparseRows(Inputs):
    """Each node's rows of a sparse matrix."""

    matrix: sparse.csr_array
    rows: np.ndarray

    def outputs(self, x: np.ndarray, layer: Layer) -> np.ndarray:
        return sparse_outputs(x, self.matrix, self.rows, layer.shape[1])

    def gradients(self, slope: np.ndarray, layer: Layer, out: np.ndarray) -> None:
        sparse_gradients(slope, self.matrix, self.rows, out)

    def squared_norms(self) -> np.ndarray:
        return self.matrix[self.rows.ravel()].power(2).sum(axis=1).reshape(self.rows.shape)


@dataclass(slots=True)
class Shared(Inputs):
    """One batch, batch × features and dense or sparse, for a block of models whose weights form one tall matrix.

    The last bits of a product depend on its shape. So a block always has `size` models, aligned to the nodes'
    numbers, and those that another rank holds are zeros.
    """

    values: np.ndarray | sparse.csr_array
    size: int = 1
    place: int = 0  # of the first model in its block

    def outputs(self, x: np.ndarray, layer: Layer) -> np.ndarray:
        z = self._padded(x[:, layer.weight].reshape(layer.shape)) @ self.values.T
        return np.ascontiguousarray(z).reshape(self.size, layer.shape[1], -1)[self.place : self.place + len(x)]

    def gradients(self, slope: np.ndarray, layer: Layer, out: np.ndarray) -> None:
        whole = (self._padded(slope) @ self.values).reshape(self.size, -1)
        out[:, layer.weight] = whole[self.place : self.place + len(slope)]

    def _padded(self, matrices: np.ndarray) -> np.ndarray:
        if len(matrices) < self.size:
            whole = np.zeros((self.size, *matrices.shape[1:]), matrices.dtype)
            whole[self.place : self.place + len(matrices)] = matrices
            matrices = whole
        return matrices.reshape(-1, matrices.shape[2])
