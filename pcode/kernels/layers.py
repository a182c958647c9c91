"""Kernels of the closed-form gradients. They take NumPy arrays of nodes × outputs × batch, as their engines do."""

import numpy as np
from scipy import sparse

from pcode.kernels.compiler import compiler
from pcode.kernels.dispatch import Kernel

Array = np.ndarray


@Kernel
def add_bias(z: Array, x: Array, start: int) -> None:
    """Each node's is in its row of `x`, from this column on."""
    z += x[:, start : start + z.shape[1], None]


@add_bias.tuned(native=True)
def _add_bias(z: Array, x: Array, start: int) -> None:
    compiler.add_bias(z, x, start)


@Kernel
def subtract_largest(z: Array) -> Array:
    """From each sample's outputs, in place. Returns what was subtracted."""
    maxima = np.maximum.reduce(z, axis=1)
    z -= maxima[:, None]
    return maxima


@subtract_largest.tuned(native=True)
def _subtract_largest(z: Array) -> Array:
    maxima = np.empty(z.shape[::2], z.dtype)
    compiler.subtract_largest(z, maxima)
    return maxima


@Kernel
def softmax_slope(powers: Array, targets: Array, weights: Array) -> Array:
    """Turn exp(outputs) into the derivative of the weighted cross-entropy, and return each sample's sum of them.

    `targets` is nodes × batch and `weights` nodes × 1 × batch; either may have one row for all nodes.
    """
    # For a batch of one, NumPy's sum would not add in order.
    totals = np.add.reduce(powers, axis=1) if powers.shape[2] > 1 else powers.cumsum(axis=1)[:, -1]
    powers /= totals[:, None]
    powers -= np.arange(powers.shape[1])[:, None] == targets[:, None]
    powers *= weights
    return totals


@softmax_slope.tuned(native=True)
def _softmax_slope(powers: Array, targets: Array, weights: Array) -> Array:
    totals = np.empty(powers.shape[::2], powers.dtype)
    compiler.softmax_slope(powers, targets, weights, totals)
    return totals


@Kernel
def class_places(z: Array, targets: Array) -> tuple[Array, Array]:
    """Where each target comes by falling output, from 0 (ties: the lower class), and its output. NaN comes last."""
    classes = z.shape[1]
    own = np.take_along_axis(z, np.broadcast_to(targets.clip(0, classes - 1), z.shape[::2])[:, None], axis=1)
    behind = (z < own) | ((z == own) & (np.arange(classes)[:, None] >= targets[:, None]))
    return np.where(np.isnan(own[:, 0]), classes + 5, classes - behind.sum(axis=1)).astype(np.int32), own[:, 0]


@class_places.tuned(native=True)
def _class_places(z: Array, targets: Array) -> tuple[Array, Array]:
    places, own = np.empty(z.shape[::2], np.int32), np.empty(z.shape[::2], z.dtype)
    compiler.class_places(z, targets, places, own)
    return places, own


@Kernel
def normalised_pixels(pixels: Array, rows: Array, scales: Array, shifts: Array) -> Array:
    """Some images of bytes as float32, scaled and shifted by channel."""
    values = pixels.take(rows, axis=0).astype(np.float32)
    values *= scales[:, None, None]
    values += shifts[:, None, None]
    return values


def _are_within(pixels: Array, rows: Array, scales: Array, shifts: Array) -> bool:
    is_plain = pixels.flags.c_contiguous and pixels.shape[1:2] == scales.shape == shifts.shape
    return is_plain and rows.ndim == 1 and len(rows) > 0 and 0 <= rows.min() <= rows.max() < len(pixels)


@normalised_pixels.tuned(when=_are_within, native=True)
def _normalised_pixels(pixels: Array, rows: Array, scales: Array, shifts: Array) -> Array:
    out = np.empty((len(rows), *pixels.shape[1:]), np.float32)
    flat, flat_out = pixels.reshape(*pixels.shape[:2], -1), out.reshape(*out.shape[:2], -1)
    compiler.normalised_pixels(flat, np.ascontiguousarray(rows), scales, shifts, flat_out)
    return out


@Kernel
def sparse_outputs(x: Array, inputs: sparse.csr_array, rows: Array, outputs: int) -> Array:
    """Each node's weights, which begin its row of `x`, times its `rows` of the inputs. One row may serve all."""
    z = np.zeros((len(x), outputs, rows.shape[1]), x.dtype)
    nodes, samples, columns, values = _entries(inputs, rows, len(x))
    for output in range(outputs):
        np.add.at(z[:, output], (nodes, samples), values * x[nodes, output * inputs.shape[1] + columns])
    return z


@sparse_outputs.tuned(native=True)
def _sparse_outputs(x: Array, inputs: sparse.csr_array, rows: Array, outputs: int) -> Array:
    z = np.empty((len(x), outputs, rows.shape[1]), x.dtype)
    compiler.sparse_outputs(x, rows, inputs.indptr, inputs.indices, inputs.data, inputs.shape[1], z)
    return z


@Kernel
def sparse_gradients(slope: Array, inputs: sparse.csr_array, rows: Array, out: Array) -> None:
    """The transpose of that: each node's slope times its rows, written to the beginning of its row of `out`."""
    width = inputs.shape[1]
    nodes, samples, columns, values = _entries(inputs, rows, len(slope))
    out[:, : slope.shape[1] * width] = 0
    for output in range(slope.shape[1]):
        np.add.at(out, (nodes, output * width + columns), values * slope[nodes, output, samples])


@sparse_gradients.tuned(native=True)
def _sparse_gradients(slope: Array, inputs: sparse.csr_array, rows: Array, out: Array) -> None:
    compiler.sparse_gradients(slope, rows, inputs.indptr, inputs.indices, inputs.data, inputs.shape[1], out)


def _entries(inputs: sparse.csr_array, rows: Array, nodes: int) -> tuple[Array, Array, Array, Array]:
    """The node, the sample, the column and the value of each entry of the batches, in order."""
    chosen = inputs[np.broadcast_to(rows, (nodes, rows.shape[1])).ravel()].tocoo()
    return *np.divmod(chosen.row, rows.shape[1]), chosen.col.astype(np.int64), chosen.data
