"""One rank's view of a graph: its own nodes, the remote nodes that they hear, and the matrices between them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from pcode.kernels.mixing import SparseMatrix, add_product, ordered_sum, product
from pcode.rows import Rows
from pcode.topology.base import Topology, tidy


class SparseOperator:
    """W, W − I or L of a sparse graph, from the known rows to this rank's own."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._matrix = SparseMatrix(matrix)

    def __call__(self, known: Rows) -> Rows:
        return product(known, self._matrix)

    def add_to(self, target: Rows, known: Rows, scale: float) -> None:
        add_product(target, known, self._matrix, scale)


class UniformOperator:
    """a·(sum of all rows) + b·(own row): W, W − I or L of the complete graph, without the n × n."""

    def __init__(self, of_sum: float, of_own: float, own: slice) -> None:
        self._of_sum, self._of_own, self._own = of_sum, of_own, own

    def __call__(self, known: Rows) -> Rows:
        return torch.add(ordered_sum(known).mul_(self._of_sum), known[self._own], alpha=self._of_own)

    def add_to(self, target: Rows, known: Rows, scale: float) -> None:
        target.add_(ordered_sum(known), alpha=scale * self._of_sum).add_(known[self._own], alpha=scale * self._of_own)


Operator = SparseOperator | UniformOperator


@dataclass(frozen=True)
class Routes:
    """Which of this rank's rows go to each other rank, and where the rows from each belong."""

    outgoing: dict[int, np.ndarray]
    incoming: dict[int, np.ndarray]


class Halo:
    """The "known" rows of a rank are those of its own nodes and of the nodes they hear, in node order."""

    def __init__(self, topology: Topology, blocks: list[range], rank: int) -> None:
        self.topology = topology
        self._mine = slice(blocks[rank].start, blocks[rank].stop)
        nodes, starts = np.array(blocks[rank]), np.array([block.start for block in blocks])
        peers = [peer for peer in range(len(blocks)) if peer != rank]
        if topology.is_complete or not peers:
            self.known = np.arange(topology.n)
            outgoing = dict.fromkeys(peers, nodes - nodes[0])
        else:
            self.known = np.union1d(topology.adjacency[self._mine].indices, nodes)
            listeners = topology.adjacency[:, self._mine].tocoo()
            ranks = np.searchsorted(starts, listeners.row, side="right") - 1
            outgoing = {int(p): np.unique(listeners.col[ranks == p]).astype(int) for p in np.unique(ranks) if p != rank}
        cuts = np.searchsorted(self.known, [*starts, topology.n])
        incoming = {peer: np.arange(cuts[peer], cuts[peer + 1]) for peer in peers if cuts[peer] < cuts[peer + 1]}
        self.own = slice(int(cuts[rank]), int(cuts[rank + 1]))
        self.routes = Routes(outgoing, incoming)
        self.receivers = topology.degrees[self._mine]

    def own_rows(self, known: Rows) -> Rows:
        return known[self.own] if self.routes.incoming else known

    def restrict(self, matrix: sparse.sparray) -> SparseOperator:
        """An n × n matrix on this graph, as a map from the known rows to this rank's own."""
        block = tidy(sparse.csr_array(matrix)[self._mine])
        columns = np.searchsorted(self.known, block.indices).astype(block.indptr.dtype)
        return SparseOperator(sparse.csr_array((block.data, columns, block.indptr), (block.shape[0], len(self.known))))

    @cached_property
    def mix(self) -> Operator:
        if self.topology.is_complete:
            return UniformOperator(1 / self.topology.n, 0, self.own)
        return self.restrict(self.topology.weights)

    @cached_property
    def disagreement(self) -> Operator:
        if self.topology.is_complete:
            return UniformOperator(1 / self.topology.n, -1, self.own)
        return self.restrict(self.topology.weights - sparse.eye_array(self.topology.n))

    @cached_property
    def push(self) -> Operator:
        return self.mix if self.topology.is_complete else self._evenly(axis=0)

    @cached_property
    def pull(self) -> Operator:
        return self.mix if self.topology.is_complete else self._evenly(axis=1)

    def _evenly(self, axis: int) -> Operator:
        links = self.topology.adjacency + sparse.eye_array(self.topology.n)
        shares = sparse.diags_array(1 / links.sum(axis=axis))
        return self.restrict(shares @ links if axis else links @ shares)

    @cached_property
    def laplacian(self) -> Operator:
        if self.topology.is_complete:
            return UniformOperator(-1, self.topology.n, self.own)
        return self.restrict(self.topology.laplacian)
