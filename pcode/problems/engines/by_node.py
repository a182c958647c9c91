"""The engines behind one oracle: the quickest for the problem, others for nodes with false labels and for Hessians."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch

from pcode.errors import require
from pcode.problems.batches import NodeBatches, joined
from pcode.problems.engines.base import Engine
from pcode.problems.engines.batched import BatchedEngine
from pcode.problems.engines.module import ModuleEngine
from pcode.problems.problem import Problem
from pcode.problems.samples import Batch, Samples, SparseSamples, TensorSamples

Kind = TypeVar("Kind", bound=Engine)
Relabelling = Callable[[torch.Tensor], torch.Tensor]


class Engines:
    """The nodes that are true in `poisoned` train on the targets as `relabel` changes them."""

    def __init__(self, engine: Engine, poisoned: np.ndarray | None = None, relabel: Relabelling | None = None) -> None:
        self.main, self._by_autograd = engine, dict[Engine, ModuleEngine]()
        self._poisoned = None if poisoned is None or relabel is None else poisoned[engine.hardware.nodes]
        if poisoned is not None and relabel is not None:
            self._of_poisoned = self._sibling(type(engine), engine, lambda problem: _relabelled(problem, relabel))

    def share_out(self, groups: Sequence[NodeBatches]) -> Iterator[tuple[Engine, NodeBatches]]:
        for group in joined(groups) if len(groups) > 1 and self.main.joins_groups else groups:
            if self._poisoned is None:
                yield self.main, group
                continue
            self._of_poisoned.buffers = self.main.buffers
            cuts = np.flatnonzero(np.diff(self._poisoned[group.rows])) + 1 + group.rows.start
            for start, stop in pairwise([group.rows.start, *cuts.tolist(), group.rows.stop]):
                yield self._of_poisoned if self._poisoned[start] else self.main, group.part(start, stop)

    def by_autograd(self, engine: Engine) -> ModuleEngine:
        """Return an engine for the same runs that can differentiate twice."""
        if isinstance(engine, ModuleEngine):
            return engine
        if engine not in self._by_autograd:
            kind = BatchedEngine if BatchedEngine.suits(engine.problem, engine.hardware) else ModuleEngine
            self._by_autograd[engine] = self._sibling(kind, engine, lambda problem: problem)
        return self._by_autograd[engine]

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        before = {name: values.clone() for name, values in self.main.buffers.items()}
        try:
            yield
        finally:
            for name, values in before.items():
                self.main.buffers[name].copy_(values)

    def _sibling(self, kind: type[Kind], engine: Engine, changed: Callable[[Problem], Problem]) -> Kind:
        """Return an engine for the same runs as the given one."""
        peers = [kind(changed(each.problem), self.main.shards, self.main.hardware) for each in engine.peers or [engine]]
        for each in peers:
            each.try_batches(self.main.batch_sizes or {2})
        peers[0].join(peers, engine.seeds)
        return peers[0]


class _Relabelled(Samples):
    def __init__(self, true: Samples, relabel: Relabelling) -> None:
        self._true, self._relabel = true, relabel
        self.augmented, self.runs_user_code = true.augmented, true.runs_user_code

    def __len__(self) -> int:
        return len(self._true)

    def take(self, indices: np.ndarray) -> Batch:
        return self._changed(self._true.take(indices))

    def draw(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        return self._changed(self._true.draw(indices, rng))

    @property
    def labels(self) -> np.ndarray:
        return self._relabel(torch.from_numpy(self._true.labels)).numpy()

    def _changed(self, batch: Batch) -> Batch:
        require(torch.is_tensor(batch[1]), "An attack on labels needs batches that are pairs (inputs, targets).")
        return batch[0], self._relabel(batch[1])


def _relabelled(problem: Problem, relabel: Relabelling) -> Problem:
    problem, train = copy.copy(problem), copy.copy(problem.train)
    if isinstance(train, TensorSamples | SparseSamples):
        train.targets = relabel(train.targets.clone())
        problem.train = train
    else:
        problem.train = _Relabelled(train, relabel)
    return problem
