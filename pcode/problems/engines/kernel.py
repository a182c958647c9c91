"""Linear models and dense networks on a CPU, with all rows of a block in one call of the native kernel."""

import functools
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from pcode.errors import InputError, require
from pcode.kernels import dense
from pcode.kernels.dense import SCORES, WORTH_CONVERTING, DenseKernel, Table
from pcode.kernels.dispatch import is_tuned
from pcode.problems.batches import NodeBatches
from pcode.problems.engines.base import Buffers, Engine, Hardware, Request, Scores
from pcode.problems.engines.dense import dense_layers
from pcode.problems.engines.preflight import Preflight, are_close
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem
from pcode.problems.samples import Samples, SparseSamples, TensorSamples
from pcode.rows import Rows

WORTH_KEEPING = 2**28  # The numbers of a set, up to which its whole shards are kept in the run's type.
_ACTIVATIONS: dict[type | None, int] = {
    None: dense.NO_ACTIVATION,
    nn.ReLU: dense.RELU,
    nn.Sigmoid: dense.SIGMOID,
    nn.Tanh: dense.TANH,
}
_tables: "weakref.WeakKeyDictionary[Samples, dict[tuple, Table | None]]" = weakref.WeakKeyDictionary()


class KernelInput(NamedTuple):
    """These are batches as the kernel takes them."""

    table: Table
    indices: np.ndarray  # batches × samples
    sizes: np.ndarray


class KernelEngine(Engine):
    pads = True

    def __init__(self, problem: Problem, shards: Shards, hardware: Hardware) -> None:
        super().__init__(problem, shards, hardware)
        assert problem.known_loss is not None
        self._loss, self._layers = problem.known_loss, dense_layers(problem)
        self._dtype, self._row = hardware.like.numpy().dtype, (self.layout.width,)
        layers = [
            dense.Layer(*each.shape[1:], each.weight.start, each.bias.start if each.bias else -1, activation)
            for each in self._layers
            for activation in [_ACTIVATIONS[each.activation]]
        ]
        self._kernel = DenseKernel(layers, self._loss.code, self._dtype)
        self._scores = SCORES[: 3 if layers[-1].outputs >= 5 else 2]
        self._tables: dict[Samples, Table | None] = {}

    @classmethod
    def suits(cls, problem: Problem, hardware: Hardware) -> bool:
        fits = is_tuned(hardware.like) and hardware.is_plain and bool(dense_layers(problem))
        return fits and dense.is_available(hardware.like.numpy().dtype)

    def try_batches(self, batch_sizes: set[int]) -> None:
        for samples in filter(None, (self.problem.train, self.problem.test)):
            labels = samples.labels
            if labels.size != len(samples):
                raise InputError(f"This loss takes one target a sample, but the targets are {labels.shape}.")
            self._loss.require_fit(self._layers[-1].shape[1], labels)
            if self._loss.code in (dense.CROSS_ENTROPY, dense.SIGMOID_LOSS):  # The kernel would match them to no class.
                require(
                    (labels == abs(labels.round())).all(), "The targets must be classes, numbered 0, 1, 2 and so on."
                )

    def agrees_with_autograd(self) -> bool:
        self.try_batches(set())
        preflight, train = Preflight(self.problem, self.hardware.like), self.problem.train
        indices, found = np.arange(min(4, len(train))), torch.empty_like(preflight.start)[None]
        self.measure(preflight.nearby[None], {}, self.scoring_batch(train, indices)[0], found, None)
        inputs, targets = train.take(indices)
        with preflight.replica(preflight.nearby, training=True) as replica:
            wanted = preflight.gradient(replica, (inputs.to_dense(), targets))
        return are_close(found[0], wanted, 1e-3)

    def takes_blocks(self) -> bool:
        return True

    def scoring_size(self, batch_size: int) -> int:
        sets = filter(None, (self.problem.train, self.problem.validation, self.problem.test))
        return 2**20 if all(map(self._table, sets)) else max(64, 2**20 // self._layers[0].shape[2])

    def gradients(self, request: Request) -> None:
        self._compute(request, 0.0)

    def clipped_sums(self, request: Request, limit: float) -> None:
        self._compute(request, float(limit))

    def scoring_batch(self, samples: Samples, indices: np.ndarray) -> tuple[KernelInput, int]:
        return self._batches(samples, indices[None], None), len(indices)

    def measure(
        self, x: Rows, buffers: Buffers, batch: KernelInput, gradients: Rows | None, first: int | None
    ) -> Scores:
        rows, size = np.ascontiguousarray(x.numpy()), int(batch.sizes[0])
        out, sums = None if gradients is None else gradients.numpy(), np.zeros((len(x), 3 if self.with_tops else 1))

        def score(share: slice) -> None:
            self._kernel(rows, out, sums, *batch, np.array([[0, share.start, share.stop - share.start, 1]]))

        self.hardware.workers.share(len(x), size * self.layout.width / 8, score)
        found = dict(zip(self._scores, torch.from_numpy(sums.T / size), strict=False))
        return {name: found[name] for name in (*self._scores[1:], "loss") if name in found}

    def _compute(self, request: Request, limit: float) -> None:
        group, scores, x, out = request.group, request.scores, request.x.numpy(), request.out.numpy()
        if x.shape[1:] != self._row or x.dtype != self._dtype:  # The kernel would read and write beyond the rows.
            raise InputError(
                f"The gradient takes rows of {self.layout.width} numbers in {self._dtype}, "
                f"not the shape {x.shape} in {x.dtype}."
            )
        sums = np.zeros((len(x), 3 if len(scores) > 1 else 1)) if scores else None
        nodes, has_own = len(self.hardware.nodes), group.indices.shape[-2] > 1
        jobs = _jobs(group.n_nodes, nodes, has_own, group.sources)
        if group.rows.start:
            jobs = jobs + np.array([0, group.rows.start, 0, 0])
        if self.peers and any(each.problem.train is not self.problem.train for each in self.peers):
            seeds = np.array(self.seeds)[jobs[:, 1] // nodes]
            for seed, engine in enumerate(self.peers):  # Each seed has generated its own data.
                assert isinstance(engine, KernelEngine)
                self._kernel(x, out, sums, *engine._loaded(group), jobs[seeds == seed])
        elif self.hardware.workers.count == 1:
            batches = self._loaded(group)
            self._kernel(x, out, sums, *batches, jobs, limit)
        else:
            batches, cost = self._loaded(group), group.batch_size * x.size / nodes / 4
            self.hardware.workers.share(len(jobs), cost, lambda s: self._kernel(x, out, sums, *batches, jobs[s], limit))
        if scores and sums is not None:
            sizes = 1 if limit else group.batch_size if group.sizes is None else group.sizes
            for name, values in scores.items():
                own = sums[:, SCORES.index(name)].reshape(-1, nodes)[:, group.rows]
                values.numpy().reshape(-1, nodes)[:, group.rows] = own / sizes

    def _loaded(self, group: NodeBatches) -> KernelInput:
        if group.loaded is not None and self in group.loaded:
            return group.loaded[self]
        train = self.problem.train
        with self.hardware.watch("data"):
            batches = self._batches(train, group.indices.reshape(-1, group.batch_size), group.sizes)
        if group.loaded is not None and len(train) * self._layers[0].shape[2] <= WORTH_KEEPING:
            group.loaded[self] = batches
        return batches

    def _batches(self, samples: Samples, indices: np.ndarray, sizes: np.ndarray | None) -> KernelInput:
        if (table := self._table(samples)) is None:
            inputs, targets = (part.numpy() for part in samples.take(indices.ravel()))
            table = Table.of(inputs, self._loss.coded(targets), self._dtype)
            indices = np.arange(indices.size).reshape(indices.shape)
        sizes = _equal_sizes(*indices.shape) if sizes is None else np.resize(sizes, len(indices)).astype(np.int64)
        return KernelInput(table, np.ascontiguousarray(indices, np.int64), sizes)

    def _table(self, samples: Samples) -> Table | None:
        """Return a whole set in the kernel's form, unless that would copy a large one."""
        if samples not in self._tables:
            # A user's tensors may have changed since the last run, whereas a loaded data set never does.
            known = _tables.setdefault(samples, {}) if self.problem._is_built_in else {}
            name = (self._dtype, self._loss.code, *vars(self._loss).values(), id(getattr(samples, "targets", None)))
            if name not in known:
                known[name] = self._new_table(samples)
            self._tables[samples] = known[name]
        return self._tables[samples]

    def _new_table(self, samples: Samples) -> Table | None:
        if isinstance(samples, SparseSamples):
            inputs = samples.inputs
        elif type(samples) is TensorSamples and samples.inputs.layout == torch.strided:
            is_ready = samples.inputs.dtype is self.hardware.like.dtype and samples.inputs.is_contiguous()
            if not (is_ready or samples.inputs.numel() <= WORTH_CONVERTING):
                return None
            inputs = samples.inputs.detach().to(self.hardware.like).numpy()
        else:
            return None
        return Table.quickest(inputs, self._loss.coded(samples.labels), self._dtype)


@functools.lru_cache(maxsize=256)
def _jobs(count: int, nodes: int, has_own: bool, sources: tuple[int, ...]) -> np.ndarray:
    """Give each batch to the rows that take it: those of one node in consecutive runs with the same seed."""
    firsts = np.flatnonzero(np.diff(sources, prepend=-1))
    own, counts = np.arange(count), np.diff(firsts, append=len(sources))
    of_seeds = np.array(sources)[firsts, None]
    batches = of_seeds * len(own) + own if has_own else of_seeds
    columns = np.broadcast_arrays(batches, firsts[:, None] * nodes + own, counts[:, None], nodes)
    return np.stack(columns, axis=2).reshape(-1, 4).astype(np.int64)


@functools.lru_cache(maxsize=256)
def _equal_sizes(count: int, size: int) -> np.ndarray:
    return np.full(count, size, np.int64)
