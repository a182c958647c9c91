"""The gradient function that an algorithm sees."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch

from pcode.kernels.entries import fresh_like
from pcode.problems.batches import Batches, Group
from pcode.problems.engines.base import Engine, Request, Scores
from pcode.problems.transforms import Gradient, Query, Regularisation, Transform
from pcode.randomness import Key
from pcode.rows import Rows


class Oracle:
    """`gradient(x)` is U = G + w·X, each node's gradient on this iteration's batch, as a tensor that you may keep.

    Further calls within an iteration see the same batch, dropout and noise, and leave batch-norm statistics alone.
    """

    def __init__(self, engine: Engine, batches: Batches, transforms: Sequence[Transform], key: Key) -> None:
        self.layout = engine.layout
        self.samples = 0  # gradient evaluations on this rank
        self.scores: Scores = {"loss": engine.hardware.like.new_zeros(len(batches.nodes), dtype=torch.float64)}
        self.passes = math.prod(transform.passes for transform in transforms)  # over a batch, for one gradient
        self._engine, self.batches = engine, batches
        self._chain: Gradient = self._of_batch
        for transform in transforms:
            self._chain = partial(transform, self._chain)
        self._regularisers = [each.regulariser for each in transforms if isinstance(each, Regularisation)]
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
            self.on_work(self.passes)
        return self._estimate(Query(x, self.batches.nodes, self._key.child(self._step), self._groups, scores, decay_at))

    def mean_over(self, x: Rows, batches: int | None = None) -> Rows:
        """The mean of U over the samples of this many extra batches: at most one pass, which is the default."""
        total, seen = torch.zeros_like(x), x.new_zeros(len(x), 1)
        for number in count():
            groups = self.batches.extra(self._step, number)
            if not groups or number == batches:
                break
            u = self._estimate(Query(x, self.batches.nodes, self._key.child(self._step, "extra", number), groups, None))
            for group in groups:
                total[group.rows].add_(u[group.rows], alpha=group.batch_size)
                seen[group.rows] += group.batch_size
        if self.on_work:
            self.on_work(self.batches.steps_per_pass.clip(0, batches) * self.passes)
        return total.div_(seen)

    def regularisation(self, x: Rows) -> Rows:
        """The part of U that comes from weight decay and the non-convex penalty."""
        out = torch.zeros_like(x)
        for regulariser in self._regularisers:
            regulariser.add_gradient(out, x)
        return out

    def of_node(self, x: Rows, row: int, number: int) -> Rows:
        """U of one node alone, as one row, on its own batch of this number. For asynchronous methods."""
        group, key = self.batches.of_node(row, number), self._key.child(number)
        return self._estimate(Query(x[group.rows], self.batches.nodes[group.rows], key, [group], self.scores))

    def begin_step(self, step: int, is_scored: bool = True) -> None:
        """Small models spend a good part of a step on their loss, so it is taken only if it will be read."""
        self._step, self._groups, self._is_scored = step, None, is_scored

    def _estimate(self, query: Query) -> Rows:
        with self._engine.hardware.watch("gradient"):
            return self._chain(query)

    def _of_batch(self, query: Query) -> Rows:
        """G, before any transform. Engines take all of this rank's rows, even for the gradient of one."""
        x, only = query.x.contiguous(), query.groups[0].rows
        is_whole = x.shape[0] == len(self.batches.nodes)
        if not is_whole:
            x = x.new_empty(len(self.batches.nodes), x.shape[1])
            x[only] = query.x
        out = fresh_like(x)
        for group in query.groups:
            self._engine.gradients(Request(x, out, group, query.key, query.scores))
            self.samples += group.n_samples
        return out if is_whole else out[only]
