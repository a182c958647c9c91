"""Kernels that choose some entries or rows, take them out, and put them back."""

import math

import numpy as np
import torch

from pcode.kernels.dispatch import Kernel
from pcode.kernels.entries import NUMPY_TYPES
from pcode.rows import Rows, is_wide

SAMPLE = 1024


@Kernel
def top_k(v: Rows, k: int) -> torch.Tensor:
    """The positions of each row's k largest magnitudes, ascending; of equals, the first."""
    patterns, no_sign = _patterns(v)
    order = (patterns & no_sign).sort(dim=1, descending=True, stable=True).indices
    return order[:, :k].sort(dim=1).values


@top_k.tuned()
def _top_k(v: Rows, k: int) -> torch.Tensor:
    patterns, no_sign = _patterns(v)
    if v.shape[1] < 8 * SAMPLE:
        return torch.from_numpy(largest(patterns.numpy() & no_sign, k))
    return torch.from_numpy(np.stack([_largest_of_many(row & no_sign, k) for row in patterns.numpy()]))


def _patterns(v: Rows) -> tuple[torch.Tensor, int]:
    """Magnitudes order as their bit patterns do, and integers have no NaN to upset the count of k."""
    patterns = v.view(torch.int64 if v.dtype == torch.float64 else torch.int32)
    return patterns, torch.iinfo(patterns.dtype).max


def largest(scores: np.ndarray, k: int) -> np.ndarray:
    """The positions of each row's k largest, ascending; of equals, the first."""
    rows, size = scores.shape
    threshold = np.partition(scores, size - k, axis=1)[:, size - k, None]
    places: np.ndarray = (scores >= threshold).ravel().nonzero()[0]
    if len(places) > rows * k:
        above, level = scores > threshold, scores == threshold
        places = np.flatnonzero(above | level & (level.cumsum(axis=1) <= k - above.sum(axis=1, keepdims=True)))
    places = places.reshape(rows, k)
    if rows > 1:
        places -= np.arange(0, rows * size, size)[:, None]
    return places


def _largest_of_many(scores: np.ndarray, k: int) -> np.ndarray:
    """The same for one long row, first cut down to the entries that a sample says could make it."""
    sample = scores[:: len(scores) // SAMPLE | 1]
    expected = k * len(sample) / len(scores)
    passing = math.ceil(expected + 3 * math.sqrt(expected) + 2)
    if passing < len(sample) / 2:
        candidates = (scores >= np.partition(sample, -passing)[-passing]).nonzero()[0]
        if len(candidates) >= k:
            return candidates.take(largest(scores.take(candidates)[None], k)[0])
    return largest(scores[None], k)[0]


@Kernel
def pick(v: Rows, indices: torch.Tensor) -> torch.Tensor:
    return v.gather(1, indices)


@pick.tuned(when=lambda v, indices: is_wide(indices))
def _pick(v: Rows, indices: torch.Tensor) -> torch.Tensor:
    values = v.new_empty(indices.shape)
    for row, places, out in zip(v.numpy(), indices.numpy(), values.numpy(), strict=True):
        np.take(row, places, out=out, mode="wrap")  # the default mode goes through a buffer
    return values


@Kernel
def add_at(target: Rows, indices: torch.Tensor, values: torch.Tensor) -> None:
    target.scatter_add_(1, indices, values)


@add_at.tuned(when=lambda target, indices, values: is_wide(indices))
def _add_at(target: Rows, indices: torch.Tensor, values: torch.Tensor) -> None:
    for row, places, addends in zip(target.numpy(), indices.numpy(), values.numpy(), strict=True):
        np.add.at(row, places, addends)


@Kernel
def take_rows(field: torch.Tensor, rows: slice | np.ndarray) -> torch.Tensor:
    return field[rows]


@take_rows.tuned(when=lambda field, rows: isinstance(rows, np.ndarray) and field.dtype in NUMPY_TYPES)
def _take_rows(field: torch.Tensor, rows: slice | np.ndarray) -> torch.Tensor:
    return torch.from_numpy(field.numpy()[rows])
