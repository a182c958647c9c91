import math

import numpy as np
import torch

from pcode.compression.base import compressors
from pcode.compression.sparsifier import Sparsifier
from pcode.randomness import Draws
from pcode.rows import Rows, suits_numpy

SAMPLE = 1024


@compressors.register("compress_top_k")
class TopK(Sparsifier):
    """Keeps the k entries largest in magnitude; of equals, the first."""

    def choose(self, v: Rows, k: int, draws: Draws) -> torch.Tensor:
        # Magnitudes order as their bit patterns do, and integers have no NaN to upset the count of k.
        patterns = v.view(torch.int64 if v.dtype == torch.float64 else torch.int32)
        no_sign = torch.iinfo(patterns.dtype).max
        if not suits_numpy(v):
            order = (patterns & no_sign).sort(dim=1, descending=True, stable=True).indices
            return order[:, :k].sort(dim=1).values
        if v.shape[1] < 8 * SAMPLE:
            return torch.from_numpy(largest(patterns.numpy() & no_sign, k))
        return torch.from_numpy(np.stack([_largest_of_many(row & no_sign, k) for row in patterns.numpy()]))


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
