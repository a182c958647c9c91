"""Dense networks in closed form, many nodes to a NumPy call.

Arrays are nodes × units × batch. A node's bits do not depend on which others it is stacked with.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import nn

from pcode.kernels.dispatch import is_tuned
from pcode.kernels.layers import add_bias
from pcode.problems.batches import Group
from pcode.problems.engines.base import Buffers, Hardware, Request, Scores
from pcode.problems.engines.dense import DenseEngine, Layer, dense_layers
from pcode.problems.engines.inputs import Inputs, Shared, SparseRows, Stacked
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem
from pcode.problems.samples import Samples, SparseSamples, TensorSamples
from pcode.rows import Rows

FITS_IN_CACHE = 2**17  # numbers
WORTH_KEEPING = 2**28  # numbers of a data set whose batches come again
WORTH_CONVERTING = 2**24  # numbers of one that is copied once into the run's type
ROWS_AT_ONCE = 512  # of the first layers' weights, in one product when scoring


def _sigmoid(z: np.ndarray) -> np.ndarray:
    if z[0].size >= 8192:  # torch's is twice as quick, but its last bits depend on the length: so a node at a time
        for own in z:
            torch.from_numpy(own).sigmoid_()
        return z
    np.exp(np.negative(z, out=z), out=z)
    z += 1
    return np.divide(1, z, out=z)


def _sigmoid_slope(a: np.ndarray) -> np.ndarray:
    slope = 1 - a
    return np.multiply(slope, a, out=slope)


# Each works in place, and its derivative is given in terms of its output.
ACTIVATIONS: dict[type, tuple[Callable, Callable]] = {
    nn.Sigmoid: (_sigmoid, _sigmoid_slope),
    nn.Tanh: (lambda z: np.tanh(z, out=z), lambda a: 1 - a * a),
    nn.ReLU: (lambda z: np.maximum(z, 0, out=z), lambda a: a > 0),
}


class Arrays(NamedTuple):
    """A batch for some nodes."""

    inputs: Inputs
    targets: np.ndarray  # nodes × batch
    coded: np.ndarray  # the same, as the loss's slope takes them
    weights: np.ndarray  # of each sample in its node's mean: 1 × 1 × batch, or with a row a node and 0 for padding
    layers: list[Layer]  # as they apply to these inputs
    is_padded: bool = False

    def for_reuse(self) -> "Arrays":
        """The same batch in a form that is slower to make, and quicker to use again and again."""
        if not isinstance(self.inputs, Stacked):
            return self
        values, (first, *rest) = self.inputs.values, self.layers
        if first.bias and first.shape[1] == 1:  # the bias is then just the weight of a constant input
            values = np.concatenate([values, np.ones_like(values[:, :1])], axis=1)
            first = Layer((-1, 1, values.shape[1]), slice(first.weight.start, first.bias.stop), None, first.activation)
        if values.shape[2] >= values.shape[1]:  # BLAS is quicker along the longer side
            values = np.ascontiguousarray(values)
        else:
            values = np.ascontiguousarray(values.mT).mT
        return self._replace(inputs=Stacked(values), layers=[first, *rest])


class StackedEngine(DenseEngine):
    pads = True

    def __init__(self, problem: Problem, shards: Shards, hardware: Hardware) -> None:
        super().__init__(problem, shards, hardware)
        self._dtype = hardware.like.numpy().dtype
        self._keeps = len(problem.train) * self._layers[0].shape[2] <= WORTH_KEEPING
        self._block = max(1, min(len(shards.sizes), ROWS_AT_ONCE // self._layers[0].shape[1]))  # models scored together
        self._tables = {id(each): self._table_of(each) for each in (problem.train, problem.validation, problem.test)}
        self._even_weights: dict[int, np.ndarray] = {}

    @classmethod
    def suits(cls, problem: Problem, hardware: Hardware) -> bool:
        return is_tuned(hardware.like) and hardware.is_plain and bool(dense_layers(problem))

    def scoring_size(self, batch_size: int) -> int:
        widths = [layer.shape[1] for layer in self._layers]
        return max(
            64, min(4096, 2**20 // (max(widths) if isinstance(self.problem.train, SparseSamples) else self._widest))
        )

    def gradients(self, request: Request) -> None:
        self._in_parts(request, self._gradients)

    def clipped_sums(self, request: Request, limit: float) -> None:
        self._in_parts(request, partial(self._clipped_sums, limit=limit))

    def _in_parts(self, request: Request, compute: Callable[..., None]) -> None:
        group, scores = request.group, request.scores
        x, out = request.x.numpy()[group.rows], request.out.numpy()[group.rows]
        # A few nodes even if they overflow the cache, since threads hand over the interpreter at every call.
        size = group.indices.shape[1]
        fitting = FITS_IN_CACHE / (size * self._widest)
        if fitting >= len(x) or isinstance(self.problem.train, SparseSamples):
            compute(x, out, group, slice(0, len(x)), scores)
            return
        at_once = int(max(1, fitting, min(8, 8 * fitting)))

        def work(share: slice) -> None:
            for start in range(share.start, share.stop, at_once):
                part = slice(start, min(start + at_once, share.stop))
                compute(x[part], out[part], group, part, scores)

        self.hardware.workers.share(len(x), size * self.layout.width, work)

    def scoring_batch(self, samples: Samples, indices: np.ndarray) -> tuple[Arrays, int]:
        table, is_whole = self._tables[id(samples)], len(indices) == len(samples)
        inputs, targets = (
            self._taken(samples, indices) if table is None else table if is_whole else (each[indices] for each in table)
        )
        return self._arrays(Shared(inputs), targets[None]), len(indices)

    def measure(self, x: Rows, buffers: Buffers, batch: Arrays, gradients: Rows | None, first: int | None) -> Scores:
        assert isinstance(batch.inputs, Shared)
        values, size, first = batch.inputs.values, 1 if first is None else self._block, first or 0
        rows, out, starts = (
            x.numpy(),
            None if gradients is None else gradients.numpy(),
            range(-(first % size), len(x), size),
        )

        def of_block(start: int) -> dict[str, np.ndarray]:
            part, inputs = slice(max(0, start), start + size), Shared(values, size, max(0, -start))
            signals = _forward(rows[part], inputs, self._layers)
            scores, slope = self._scores(signals.pop(), batch, with_tops=True)
            if out is not None:
                _backward(rows[part], inputs, self._layers, signals, slope, out[part])
            return scores

        cost = size * batch.targets.size * self.layout.width
        shares = self.hardware.workers.share(len(starts), cost, lambda share: list(map(of_block, starts[share])))
        found = [scores for share in shares for scores in share]
        return {name: torch.from_numpy(np.concatenate([scores[name] for scores in found])) for name in found[0]}

    def _gradients(self, x: np.ndarray, out: np.ndarray, group: Group, part: slice, scores: Scores | None) -> None:
        batch = self._load(group, part)
        signals = _forward(x, batch.inputs, batch.layers)
        if scores:
            found = self._scores(signals[-1].copy(), batch, with_tops=len(scores) > 1)[0]
            for name, values in scores.items():
                values.numpy()[group.rows][part] = found[name]
        slope = self._loss.slope(signals.pop(), batch.coded, batch.weights)
        _backward(x, batch.inputs, batch.layers, signals, slope, out)

    def _clipped_sums(
        self, x: np.ndarray, out: np.ndarray, group: Group, part: slice, scores: Scores | None, limit: float
    ) -> None:
        """A sample's gradient in a layer is an outer product, so its norm is a product of norms (Goodfellow, 2015)."""
        assert group.sizes is not None
        batch = self._load(Group(group.rows, group.indices), part)
        counts = (np.arange(group.batch_size) < group.sizes[part, None]).astype(x.dtype)
        signals = _forward(x, batch.inputs, batch.layers)
        if scores:
            found = self._loss.scored(signals[-1].copy(), batch.targets, batch.weights, len(scores) > 1)[0]
            for name, values in scores.items():
                values.numpy()[group.rows][part] = np.add.reduce(found[name] * counts, axis=1, dtype=float)
        slope = self._loss.slope(signals.pop(), batch.coded, counts[:, None])
        steps = list(_slopes(x, batch.inputs, batch.layers, signals, slope))
        squares = sum(
            np.add.reduce(np.square(slope), axis=1) * (inputs.squared_norms() + bool(layer.bias))
            for layer, inputs, slope in steps
        )
        scales = (limit / np.maximum(np.sqrt(squares), limit))[:, None]
        for layer, inputs, slope in steps:
            _write_gradients(layer, inputs, np.multiply(slope, scales, out=slope), out)

    def _table_of(self, samples: Samples | None) -> tuple[Any, np.ndarray] | None:
        """A set's inputs in the run's type, a row each, and its targets; unless that would copy a large set."""
        if isinstance(samples, SparseSamples):
            return sparse.csr_array(samples.inputs, dtype=self._dtype), samples.labels.reshape(-1)
        if type(samples) is TensorSamples and samples.inputs.numel() <= WORTH_CONVERTING:
            inputs = samples.inputs.to(self.hardware.like.dtype).reshape(len(samples), -1).contiguous()
            return inputs.numpy(), np.ascontiguousarray(samples.labels).reshape(-1)
        return None

    def _taken(self, samples: Samples, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs, targets = (part.numpy() for part in samples.take(indices))
        return inputs.astype(self._dtype, copy=False).reshape(len(indices), -1), targets.reshape(-1)

    def _load(self, group: Group, part: slice) -> Arrays:
        name = (part.start, part.stop) if len(group.indices) > 1 else None
        if group.loaded is not None and name in group.loaded:
            return group.loaded[name]
        with self.hardware.watch("data"):
            indices, table = group.indices_of(part), self._tables[id(self.problem.train)]
            if table is None:
                values, targets = self._taken(self.problem.train, indices.ravel())
                inputs: Inputs = Stacked(values.reshape(*indices.shape, -1).mT)
                targets = targets.reshape(indices.shape)
            elif isinstance(table[0], np.ndarray):
                inputs, targets = Stacked(table[0].take(indices, axis=0).mT), table[1].take(indices)
            else:
                inputs, targets = SparseRows(table[0], np.ascontiguousarray(indices)), table[1].take(indices)
            arrays = self._arrays(inputs, targets, None if group.sizes is None else group.sizes[part])
        if group.loaded is not None and self._keeps:
            arrays = group.loaded[name] = arrays.for_reuse()
        return arrays

    def _arrays(self, inputs: Inputs, targets: np.ndarray, sizes: np.ndarray | None = None) -> Arrays:
        count = targets.shape[1]
        if sizes is not None:
            weights = ((np.arange(count) < sizes[:, None]) / sizes[:, None])[:, None].astype(self._dtype)
        elif (weights := self._even_weights.get(count)) is None:
            weights = self._even_weights[count] = np.full((1, 1, count), 1 / count, self._dtype)
        return Arrays(inputs, targets, self._loss.coded(targets, self._dtype), weights, self._layers, sizes is not None)

    def _scores(self, outputs: np.ndarray, batch: Arrays, with_tops: bool) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each node's means, and the weighted slope of the loss. `outputs` is overwritten."""
        each, slope = self._loss.scored(outputs, batch.targets, batch.weights, with_tops)
        if batch.is_padded:
            return {
                name: np.add.reduce(v * batch.weights[:, 0], axis=1, dtype=float) for name, v in each.items()
            }, slope
        return {name: np.add.reduce(v, axis=1, dtype=float) / v.shape[1] for name, v in each.items()}, slope


def _forward(x: np.ndarray, inputs: Inputs, layers: list[Layer]) -> list[np.ndarray]:
    """The outputs of each layer."""
    signals: list[np.ndarray] = []
    for layer in layers:
        z = (Stacked(signals[-1]) if signals else inputs).outputs(x, layer)
        if layer.bias:
            add_bias(z, x, layer.bias.start)
        signals.append(ACTIVATIONS[layer.activation][0](z) if layer.activation else z)
    return signals


def _backward(
    x: np.ndarray, inputs: Inputs, layers: list[Layer], signals: list[np.ndarray], slope: np.ndarray, out: np.ndarray
) -> None:
    for step in _slopes(x, inputs, layers, signals, slope):
        _write_gradients(*step, out)


def _slopes(
    x: np.ndarray, inputs: Inputs, layers: list[Layer], signals: list[np.ndarray], slope: np.ndarray
) -> Iterator[tuple[Layer, Inputs, np.ndarray]]:
    """Each layer from the last, with its inputs and the loss's slope. `signals` lacks the outputs of the last."""
    for depth in range(len(layers) - 1, -1, -1):
        layer = layers[depth]
        yield layer, Stacked(signals[depth - 1]) if depth else inputs, slope
        if depth and (activation := layers[depth - 1].activation):
            slope = x[:, layer.weight].reshape(layer.shape).mT @ slope
            slope *= ACTIVATIONS[activation][1](signals[depth - 1])


def _write_gradients(layer: Layer, inputs: Inputs, slope: np.ndarray, out: np.ndarray) -> None:
    inputs.gradients(slope, layer, out)
    if layer.bias:
        np.add.reduce(slope, axis=2, out=out[:, layer.bias])
