"""Differential privacy as in Abadi et al. (2016): Poisson batches, clipped samples, Gaussian noise, and the account."""

import functools
import importlib
import logging
import math
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from pcode.problems.batches import Batches, Group
from pcode.problems.engines.base import Request
from pcode.problems.engines.by_node import Engines
from pcode.problems.transforms import Query
from pcode.randomness import Draws, Key
from pcode.rows import Rows


class Accountant:
    """Counts every node's batches by the number of calls that each has served. Every rank keeps the whole count."""

    def __init__(self, rates: np.ndarray, multiplier: float, delta: float, shares_samples: bool) -> None:
        self._rates, self._multiplier, self._delta, self._shares_samples = rates, multiplier, delta, shares_samples
        self.served: dict[int, np.ndarray] = {}
        if multiplier:
            _import_opacus()

    def charge(self, nodes: slice | np.ndarray | int, calls: int = 1) -> None:
        """A batch of each of these nodes serves its call of this number."""
        if calls not in self.served:
            self.served[calls] = np.zeros(len(self._rates), dtype=np.int64)
        self.served[calls][nodes] += 1
        if calls > 1:
            self.served[calls - 1][nodes] -= 1

    def epsilon(self) -> float:
        """The largest of any node. k calls on one batch are as one call with the multiplier σ/√k."""
        if not self.served or not self._multiplier:
            return math.inf if self.served else 0.0
        calls = sorted(self.served)
        counts, rates = np.column_stack([self.served[k] for k in calls]), self._rates
        if self._shares_samples:
            counts, rates = counts.sum(axis=0, keepdims=True), rates[:1]
        histories = (
            [(self._multiplier / math.sqrt(k), rate, int(count)) for k, count in zip(calls, own, strict=True) if count]
            for rate, *own in np.unique(np.column_stack([rates, counts]), axis=0).tolist()
        )
        return max(epsilon_of(history, self._delta) for history in histories)


def _import_opacus() -> None:
    """It would configure the user's logging, but leaves a root logger that has a handler alone."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        importlib.import_module("opacus")
    finally:
        logging.root.removeHandler(placeholder)


def epsilon_of(history: list[tuple[float, float, int]], delta: float) -> float:
    """What Opacus's RDPAccountant gives for these (multiplier, rate, count), without deriving each event again."""
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import get_privacy_spent

    if not history:
        return 0.0
    rdp = sum(count * _renyi_divergences(multiplier, rate) for multiplier, rate, count in history)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that other orders may give a smaller ε
        return max(0.0, float(get_privacy_spent(orders=RDPAccountant.DEFAULT_ALPHAS, rdp=rdp, delta=delta)[0]))


@functools.lru_cache(maxsize=1024)
def _renyi_divergences(multiplier: float, rate: float) -> np.ndarray:
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import compute_rdp

    return compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=RDPAccountant.DEFAULT_ALPHAS)


@dataclass
class PrivateGradient:
    """G = (Σ g_j·min(1, C/‖g_j‖) + σC·N(0, I))/(qm). A query's key names its batch, and each call has new noise."""

    engines: Engines
    batches: Batches
    clip: float
    multiplier: float
    delta: float

    def __post_init__(self) -> None:
        shards, self._expected = self.batches.shards, self.batches.full_sizes  # qm
        self._rates, self._calls = self._expected / shards.sizes, Counter[Key]()
        self.accountant = Accountant(self._rates, self.multiplier, self.delta, shards.overlap)
        # Batches are padded to one width, and rare longer ones continue in a second, so that no bit depends on ranks.
        most = int(self._expected.max())
        self._width = min(int(shards.sizes.max()), most + math.ceil(2.5 * math.sqrt(most)))
        self._gaps_at_once = 2 * self._width
        with np.errstate(divide="ignore"):  # at the rate 1, every gap is 1
            self._gap_scales = 1 / np.log1p(-self._rates)

    def begin_step(self) -> None:
        self._calls.clear()

    def charge(self, key: Key, nodes: slice | np.ndarray | int) -> None:
        """Before each call, for its nodes on all ranks."""
        self._calls[key] += 1
        self.accountant.charge(nodes, self._calls[key])

    def draw(self, key: Key, rows: slice) -> list[Group]:
        """The gaps between the samples that join are geometric, so the work does not grow with the shard."""
        nodes, width = self.batches.nodes[rows], self._width
        sizes, scales = self.batches.shards.sizes[nodes, None], self._gap_scales[nodes, None]
        positions, last = np.empty((len(nodes), 0), int), np.full((len(nodes), 1), -1)
        while (last < sizes - 1).any():
            numbers = Draws(key.child("poisson", positions.shape[1]), nodes).integers(self._gaps_at_once)
            gaps = (np.log((numbers + 0.5) * 2.0**-32) * scales).astype(int) + 1
            positions = np.concatenate([positions, last + gaps.cumsum(axis=1)], axis=1)
            last = positions[:, -1:]
        joins = positions < sizes
        counts, samples = joins.sum(axis=1), self.batches.samples_at(positions * joins, rows)
        return [
            Group(rows, samples[:, start : start + width], sizes=np.minimum(np.maximum(counts - start, 0), width))
            for start in range(0, max(1, counts.max()), width)
        ]

    def __call__(self, x: Rows, out: Rows, query: Query) -> None:
        """`x` and `out` hold all of this rank's rows."""
        rows, (first, *others) = query.groups[0].rows, query.groups
        self._clipped_sums(x, out, first, query.key, query.scores)
        for number, group in enumerate(others):
            more = torch.empty_like(out)
            scores = query.scores and {name: torch.zeros_like(values) for name, values in query.scores.items()}
            self._clipped_sums(x, more, group, query.key.child("overflow", number), scores)
            out[rows] += more[rows]
            for name, values in (query.scores or {}).items():
                values[rows] += scores[name][rows]  # type: ignore[index]
        own = out[rows]
        if self.multiplier:
            noise = Draws(query.key.child("private", self._calls[query.key]), query.nodes).quick_normal(own)
            own.add_(noise, alpha=self.multiplier * self.clip)
        own /= torch.from_numpy(self._expected[query.nodes, None]).to(own)
        for values in (query.scores or {}).values():
            drawn = np.add.reduce([np.asarray(each.sizes) for each in query.groups])
            values[rows] /= torch.from_numpy(np.maximum(1, drawn)).to(values)
        if (engine := self.engines.main).problem.penalty:
            engine.inspect(x, engine.buffers, of_penalty := torch.empty_like(out))
            own += of_penalty[rows]

    def _clipped_sums(self, x: Rows, out: Rows, batch: Group, key: Key, scores: dict | None) -> None:
        for engine, group in self.engines.share_out([batch]):
            engine.clipped_sums(Request(x, out, group, key, scores), self.clip)
