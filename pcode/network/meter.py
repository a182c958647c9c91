"""What communication has cost so far."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def all_reduce_bits(width: int, itemsize: int, n: int) -> np.ndarray:
    """Of each node: it sends the columns that others add up, then its own sums to everyone. 2(n − 1)·d·F in all.

    >>> all_reduce_bits(4, 1, 3).tolist()
    [48, 40, 40]
    """
    summed = width // n + (np.arange(n) < width % n)
    return 8 * itemsize * (width + (n - 2) * summed)


class Meter:
    def __init__(self, n_own: int) -> None:
        self.bits = np.zeros(n_own, dtype=np.int64)  # sent by each of this rank's nodes
        self.rounds = 0
        self._round_ends_at: int | None = None

    def charge(self, bits: np.ndarray | int) -> None:
        self.bits += bits
        self.rounds = self._round_ends_at or self.rounds + 1

    @contextmanager
    def single_round(self) -> Iterator[None]:
        outer, self._round_ends_at = self._round_ends_at, self._round_ends_at or self.rounds + 1
        try:
            yield
        finally:
            self._round_ends_at = outer
