"""Which samples each node holds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pcode.errors import InputError
from pcode.problems.samples import Samples
from pcode.registry import Registry
from pcode.rows import even_blocks

# A partition puts the samples in order. Node i then holds the i-th block, and the first N mod n get one more.
partitions: Registry[np.ndarray] = Registry("partition_data", supplied=("samples", "rng"))


@dataclass(frozen=True)
class Shards:
    starts: np.ndarray  # of each node's block in the order
    sizes: np.ndarray
    order: Callable[[int], np.ndarray]  # of the samples, in the given pass over the data

    @classmethod
    def consecutive(cls, sizes: list[int] | tuple[int, ...], order: Callable[[int], np.ndarray]) -> "Shards":
        return cls(np.cumsum(sizes) - sizes, np.array(sizes), order)

    @property
    def overlap(self) -> bool:
        """Whether several nodes hold everything."""
        return len(self.starts) > 1 and self.starts[1] == 0

    def of(self, node: int) -> np.ndarray:
        return self.order(0)[self.starts[node] : self.starts[node] + self.sizes[node]]

    def sample_weights(self, counted: np.ndarray | None = None) -> np.ndarray:
        """The weight of each sample in f = (1/n) Σ f_i, over all nodes or those that are true in `counted`."""
        if self.overlap:
            return np.full(self.sizes[0], 1 / self.sizes[0])
        weights, counted = np.empty(self.sizes.sum()), np.ones(len(self.sizes)) if counted is None else counted
        weights[self.order(0)] = np.repeat(counted / (counted.sum() * self.sizes), self.sizes)
        return weights


def block_sizes(count: int, n_nodes: int) -> list[int]:
    if count < n_nodes:
        raise InputError(f"{count} training samples cannot be shared among {n_nodes} nodes. Lower --n_nodes.")
    return [len(block) for block in even_blocks(count, n_nodes)]


@partitions.register("random")
def shuffled(samples: Samples, rng: np.random.Generator) -> np.ndarray:
    """A uniform shuffle."""
    return rng.permutation(len(samples))


@partitions.register("in_order")
def in_order(samples: Samples) -> np.ndarray:
    """As they lie in the file."""
    return np.arange(len(samples))


@partitions.register("sorted")
def by_label(samples: Samples) -> np.ndarray:
    """A stable sort by label. Blocks are equal in size, so they need not line up with classes."""
    return np.argsort(_labels(samples, "sorted"), kind="stable")


@partitions.register("dirichlet")
def dirichlet(samples: Samples, rng: np.random.Generator, n_nodes: int, dirichlet_alpha: float = 0.5) -> np.ndarray:
    """Each node's mix of classes is drawn from Dirichlet(α, ..., α): the smaller α, the fewer classes a node."""
    labels = _labels(samples, "dirichlet")
    if (labels != labels.round()).any():
        raise InputError("--partition_data dirichlet needs classes, but the targets are numbers. Use sorted.")
    pools = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    left, shards = np.array([len(pool) for pool in pools]), []
    for size in block_sizes(len(labels), n_nodes):
        mix, counts = rng.dirichlet(np.full(len(pools), dirichlet_alpha)) + 1e-300, np.zeros_like(left)
        while missing := size - counts.sum():  # a class that runs out passes its share to the others
            available = mix * (counts < left)
            counts = np.minimum(counts + rng.multinomial(missing, available / available.sum()), left)
        shards += [pools[c][left[c] - counts[c] : left[c]] for c in np.flatnonzero(counts)]
        left -= counts
    return np.concatenate(shards)


def _labels(samples: Samples, partition: str) -> np.ndarray:
    labels = samples.labels
    if labels.size != len(labels):
        raise InputError(f"--partition_data {partition} needs one label a sample, not targets of shape {labels.shape}.")
    return labels.reshape(-1)
