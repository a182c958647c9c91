"""Sorting values where their order of arrival does not matter. NaN counts as the largest."""

import functools

import numpy as np
import torch

from pcode.kernels.dispatch import Kernel
from pcode.kernels.entries import NUMPY_TYPES

LONGEST_NETWORK = 32  # Beyond so many values, sorting each column apart is quicker than comparing whole rows.


@Kernel
def sort(values: torch.Tensor, dim: int) -> torch.Tensor:
    return values.sort(dim=dim).values


@sort.tuned(when=lambda values, dim: values.dtype in NUMPY_TYPES)
def _sort(values: torch.Tensor, dim: int) -> torch.Tensor:
    array = values.numpy()
    if dim or array.ndim == 1 or not 1 < len(array) <= LONGEST_NETWORK:
        return torch.from_numpy(np.sort(array, axis=dim))
    rows = list(array)
    for i, j in _comparisons(len(rows)):
        rows[i], rows[j] = np.fmin(rows[i], rows[j]), np.maximum(rows[i], rows[j])  # Only maximum passes NaN on.
    return torch.from_numpy(np.stack(rows))


@functools.cache
def _comparisons(count: int) -> list[tuple[int, int]]:
    """Return the pairs of Batcher's odd-even merge sort."""
    powers = [2**level for level in range((count - 1).bit_length())]
    return [
        (i, i + gap)
        for merged in powers
        for gap in reversed(powers[: merged.bit_length()])
        for i in range(count - gap)
        if i // (2 * merged) == (i + gap) // (2 * merged) and (i // gap % 2 == 0) == (gap == merged)
    ]
