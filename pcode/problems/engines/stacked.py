"""Dense networks in closed form, many nodes to a NumPy call.

Arrays are nodes × units × batch. NumPy multiplies stacked matrices one pair at a time, so a node's bits do not depend
on which others it is stacked with.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pcode.kernels.dispatch import is_tuned
from pcode.problems.batches import Group
from pcode.problems.engines.base import Buffers, Hardware, Request, Scores
from pcode.problems.engines.dense import DenseEngine, Layer
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem
from pcode.problems.samples import Batch
from pcode.rows import Rows

FITS_IN_CACHE = 2**17  # numbers
WORTH_KEEPING = 2**28  # numbers of a data set whose batches come again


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
    inputs: np.ndarray
    targets: np.ndarray
    coded: np.ndarray  # the targets, as the loss's slope takes them
    weights: Any  # of each sample in its node's mean: one number, or nodes × 1 × batch with 0 for padding
    layers: list[Layer]  # as they apply to these inputs

    def for_reuse(self) -> "Arrays":
        """The same batch in a form that is slower to make, and quicker to use again and again."""
        inputs, (first, *rest) = self.inputs, self.layers
        if first.bias and first.shape[1] == 1:  # the bias is then just the weight of a constant input
            inputs = np.concatenate([inputs, np.ones_like(inputs[:, :1])], axis=1)
            first = Layer((-1, 1, inputs.shape[1]), slice(first.weight.start, first.bias.stop), None, first.activation)
        if inputs.shape[2] >= inputs.shape[1]:  # BLAS is quicker along the longer side
            inputs = np.ascontiguousarray(inputs)
        else:
            inputs = np.ascontiguousarray(inputs.mT).mT
        return self._replace(inputs=inputs, layers=[first, *rest])


class StackedEngine(DenseEngine):
    pads = True

    def __init__(self, problem: Problem, shards: Shards, hardware: Hardware) -> None:
        super().__init__(problem, shards, hardware)
        self._dtype = hardware.like.numpy().dtype
        self._keeps = len(problem.train) * self._layers[0].shape[2] <= WORTH_KEEPING

    @classmethod
    def suits(cls, problem: Problem, hardware: Hardware) -> bool:
        return is_tuned(hardware.like) and super().suits(problem, hardware)

    def scoring_size(self, batch_size: int) -> int:
        return max(64, min(4096, 2**20 // self._widest))

    def gradients(self, request: Request) -> None:
        group, scores = request.group, request.scores
        x, out = request.x.numpy()[group.rows], request.out.numpy()[group.rows]
        # A few nodes even if they overflow the cache, since threads hand over the interpreter at every call.
        fitting = FITS_IN_CACHE / (group.batch_size * self._widest)
        at_once = int(max(1, fitting, min(8, 8 * fitting)))

        def work(share: slice) -> None:
            for start in range(share.start, share.stop, at_once):
                part = slice(start, min(start + at_once, share.stop))
                rows, batch = x[part], self._load(group, part)
                signals = _forward(rows, batch)
                if scores:
                    found = self._scores(signals[-1].copy(), batch, with_tops=len(scores) > 1)[0]
                    for name, values in scores.items():
                        values.numpy()[group.rows][part] = found[name]
                slope = self._loss.slope(signals.pop(), batch.coded)
                _backward(rows, batch.layers, signals, np.multiply(slope, batch.weights, out=slope), out[part])

        self.hardware.workers.share(len(x), group.batch_size * self.layout.width, work)

    def measure(self, x: Rows, buffers: Buffers, batch: Batch, gradients: Rows | None) -> Scores:
        arrays = self._arrays(batch, 1)
        at_once = max(1, 8 * FITS_IN_CACHE // (arrays.targets.size * max(layer.shape[1] for layer in self._layers)))

        def work(share: slice) -> list[dict[str, np.ndarray]]:
            found = []
            for start in range(share.start, share.stop, at_once):
                part = slice(start, min(start + at_once, share.stop))
                signals = _forward(x.numpy()[part], arrays)
                scores, slope = self._scores(signals.pop(), arrays, with_tops=True)
                if gradients is not None:
                    _backward(x.numpy()[part], self._layers, signals, slope * arrays.weights, gradients.numpy()[part])
                found.append(scores)
            return found

        shares = self.hardware.workers.share(len(x), arrays.targets.size * self.layout.width, work)
        found = [scores for share in shares for scores in share]
        return {name: torch.from_numpy(np.concatenate([scores[name] for scores in found])) for name in found[0]}

    def _load(self, group: Group, part: slice) -> Arrays:
        name = (part.start, part.stop) if len(group.indices) > 1 else None
        if group.loaded is not None and name in group.loaded:
            return group.loaded[name]
        with self.hardware.watch("data"):
            indices, sizes = group.indices_of(part), None if group.sizes is None else group.sizes[part]
            arrays = self._arrays(self.problem.train.take(indices.ravel()), len(indices), sizes)
        if group.loaded is not None and self._keeps:
            arrays = group.loaded[name] = arrays.for_reuse()
        return arrays

    def _arrays(self, batch: Batch, nodes: int, sizes: np.ndarray | None = None) -> Arrays:
        inputs, targets = batch[0].numpy(), batch[1].numpy().reshape(nodes, -1)
        inputs = inputs.astype(self._dtype, copy=False).reshape(*targets.shape, -1).transpose(0, 2, 1)
        weights: Any = 1 / targets.shape[1]
        if sizes is not None:
            weights = ((np.arange(targets.shape[1]) < sizes[:, None]) / sizes[:, None])[:, None].astype(self._dtype)
        coded = self._loss.coded(targets, self._layers[-1].shape[1], self._dtype)
        return Arrays(inputs, targets, coded, weights, self._layers)

    def _scores(self, outputs: np.ndarray, batch: Arrays, with_tops: bool) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each node's means, and the slope of the loss. `outputs` is overwritten."""
        tops = self._loss.top_scores(torch.from_numpy(outputs), torch.from_numpy(batch.targets)) if with_tops else {}
        losses, slope = self._loss.stacked(outputs, batch.targets)
        each = {**{name: values.numpy() for name, values in tops.items()}, "loss": losses}
        if isinstance(batch.weights, float):
            return {name: np.add.reduce(v, axis=1, dtype=float) / v.shape[1] for name, v in each.items()}, slope
        return {name: np.add.reduce(v * batch.weights[:, 0], axis=1, dtype=float) for name, v in each.items()}, slope


def _forward(x: np.ndarray, batch: Arrays) -> list[np.ndarray]:
    signals = [batch.inputs]
    for layer in batch.layers:
        z = x[:, layer.weight].reshape(layer.shape) @ signals[-1]
        if layer.bias:
            z += x[:, layer.bias, None]
        signals.append(ACTIVATIONS[layer.activation][0](z) if layer.activation else z)
    return signals


def _backward(
    x: np.ndarray, layers: list[Layer], signals: list[np.ndarray], slope: np.ndarray, out: np.ndarray
) -> None:
    for depth in reversed(range(len(layers))):
        layer = layers[depth]
        np.matmul(slope, signals[depth].mT, out=out[:, layer.weight].reshape(layer.shape))
        if layer.bias:
            np.add.reduce(slope, axis=2, out=out[:, layer.bias])
        if depth and (activation := layers[depth - 1].activation):
            slope = x[:, layer.weight].reshape(layer.shape).mT @ slope
            slope *= ACTIVATIONS[activation][1](signals[depth])
