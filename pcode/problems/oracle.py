"""The gradient function that an algorithm sees."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from pcode.problems.batches import Batches, Group
from pcode.problems.engines.base import Engine, Request, Scores
from pcode.problems.regulariser import Regulariser
from pcode.randomness import Draws, Key
from pcode.rows import Rows, fresh_like

SAM_RADIUS = 0.05


@dataclass(frozen=True)
class Treatment:
    """What is done to each mini-batch gradient, in this order. The regulariser comes before the last."""

    sam: bool = False
    noise: float = 0.0  # standard deviation of each entry
    norm_limit: float | None = None
    tensor_limit: float | None = None


class Oracle:
    """`gradient(x)` is U = G + w·X, each node's gradient on this iteration's batch, as a tensor that you may keep.

    Further calls within an iteration see the same batch, dropout and noise, and leave batch-norm statistics alone.
    """

    def __init__(
        self, engine: Engine, batches: Batches, regulariser: Regulariser, treatment: Treatment, key: Key
    ) -> None:
        self.layout = engine.layout
        self.samples = 0  # gradient evaluations on this rank
        self.scores: Scores = {"loss": engine.hardware.like.new_zeros(len(batches.nodes), dtype=torch.float64)}
        self._engine, self.batches, self._regulariser, self._treatment = engine, batches, regulariser, treatment
        self._key = key.child("oracle")
        self.on_work: Callable[[Any], None] | None = None  # told how many batches each node computes, for the clock
        self._step, self._is_scored = 0, True
        self._groups: list[Group] | None = None

    def __call__(self, x: Rows, decay_at: Rows | None = None) -> Rows:
        """With `decay_at` = Z it is G + w·Z, G still being taken at X."""
        scores = None
        if self._groups is None:
            self._groups, scores = self.batches.at(self._step), self.scores if self._is_scored else {}
        if self.on_work:
            self.on_work(1 + self._treatment.sam)
        return self._estimate(x, decay_at, self._groups, self._key.child(self._step), scores)

    def mean_over(self, x: Rows, batches: int | None = None) -> Rows:
        """The mean of U over the samples of this many extra batches: at most one pass, which is the default."""
        total, seen = torch.zeros_like(x), x.new_zeros(len(x), 1)
        for number in count():
            groups = self.batches.extra(self._step, number)
            if not groups or number == batches:
                break
            u = self._estimate(x, None, groups, self._key.child(self._step, "extra", number), None)
            for group in groups:
                total[group.rows].add_(u[group.rows], alpha=group.batch_size)
                seen[group.rows] += group.batch_size
        if self.on_work:
            self.on_work(self.batches.steps_per_pass.clip(0, batches) * (1 + self._treatment.sam))
        return total.div_(seen)

    def of_node(self, x: Rows, row: int, number: int) -> Rows:
        """U of one node alone, as one row, on its own batch of this number. For asynchronous methods."""
        group, key = self.batches.of_node(row, number), self._key.child(number)
        return self._estimate(x, None, [group], key, self.scores, group.rows)

    def begin_step(self, step: int, is_scored: bool = True) -> None:
        """Small models spend a good part of a step on their loss, so it is taken only if it will be read."""
        self._step, self._groups, self._is_scored = step, None, is_scored

    def _estimate(
        self,
        x: Rows,
        decay_at: Rows | None,
        groups: list[Group],
        key: Key,
        scores: Scores | None,
        only: slice | None = None,
    ) -> Rows:
        treatment = self._treatment
        with self._engine.hardware.watch("gradient"):
            u = self._gradients(x, groups, key, scores)
            if treatment.sam:
                u = self._gradients(x + u.mul_(SAM_RADIUS / (_norms(u) + 1e-12)), groups, key, None)
            nodes = self.batches.nodes
            if only:
                u, x, nodes = u[only], x[only], nodes[only]
            if treatment.noise:
                u.add_(Draws(key.child("noise"), nodes).normal(u), alpha=treatment.noise)
            if treatment.norm_limit:
                _clip(u, treatment.norm_limit)
            self._regulariser.add_gradient(u, x, decay_at)
            if treatment.tensor_limit:
                for columns in self.layout.columns:
                    _clip(u[:, columns], treatment.tensor_limit)
        return u

    def _gradients(self, x: Rows, groups: list[Group], key: Key, scores: Scores | None) -> Rows:
        x = x.contiguous()
        out = fresh_like(x)
        for group in groups:
            self._engine.gradients(Request(x, out, group, key, scores))
            self.samples += group.n_samples
        return out


def _norms(rows: Rows) -> torch.Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def _clip(rows: Rows, limit: float) -> None:
    rows.mul_((limit / _norms(rows)).clamp_(max=1))
