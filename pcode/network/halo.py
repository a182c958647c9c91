"""One rank's view of a graph: its own nodes, their neighbours on other ranks, and the matrices between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse

from pcode.kernels.mixing import SparseMatrix, add_product, ordered_sum, product
from pcode.per_run import Split
from pcode.rows import Rows, add_scaled, for_each_node
from pcode.topology.base import Topology, tidy


class SparseOperator:
    """This maps the known rows to this rank's own, by W, W − I or L of a sparse graph."""

    def __init__(self, matrix: SparseMatrix) -> None:
        self._matrix, self._entries = matrix, matrix.csr

    def for_block(self, of_runs: Sequence[Any]) -> "SparseOperator":
        return SparseOperator(SparseMatrix.diagonal([each._matrix for each in of_runs]))

    def __call__(self, known: Rows) -> Rows:
        return product(known, self._matrix)

    def add_to(self, target: Rows, known: Rows, scale: float) -> None:
        add_product(target, known, self._matrix, scale)

    def entries(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the entries of these rows. `places` has a column for each, which begins with the row's own place."""
        return self._entries[np.broadcast_to(rows, places.shape).ravel(), places.ravel()].reshape(places.shape)


class UniformOperator:
    """On the complete graph, W, W − I and L are each a·(sum of all rows) + b·(own row), which needs no matrix."""

    def __init__(self, of_sum: float, of_own: float, own: slice, runs: int = 1) -> None:
        self._of_sum, self._of_own, self._own, self._runs = of_sum, of_own, own, runs

    def for_block(self, of_runs: Sequence[Any]) -> "UniformOperator":
        return UniformOperator(self._of_sum, self._of_own, slice(None), len(of_runs))

    def __call__(self, known: Rows) -> Rows:
        sums = for_each_node(ordered_sum(known, self._runs).mul_(self._of_sum), len(known))
        return torch.add(sums, known[self._own], alpha=self._of_own)

    def add_to(self, target: Rows, known: Rows, scale: float) -> None:
        add_scaled(target, scale * self._of_sum, for_each_node(ordered_sum(known, self._runs), len(known)))
        add_scaled(target, scale * self._of_own, known[self._own])

    def entries(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self._of_sum + self._of_own * (places == places[0]).astype(float)


Operator = SparseOperator | UniformOperator


@dataclass(frozen=True)
class Routes:
    """These say which of this rank's rows go to each other rank, and where the rows from each belong."""

    outgoing: dict[int, np.ndarray]
    incoming: dict[int, np.ndarray]


class Halo:
    """The "known" rows of a rank are those of its own nodes and of their neighbours, in node order."""

    def __init__(self, topology: Topology, node_ranges: list[range], rank: int) -> None:
        self.topology = topology
        self._mine = slice(node_ranges[rank].start, node_ranges[rank].stop)
        nodes, starts = np.array(node_ranges[rank]), np.array([each.start for each in node_ranges])
        peers = [peer for peer in range(len(node_ranges)) if peer != rank]
        if topology.is_complete or not peers:
            self.known = np.arange(topology.n)
            outgoing = dict.fromkeys(peers, nodes - nodes[0])
        else:
            self.known = np.union1d(topology.adjacency[self._mine].indices, nodes)
            receivers = topology.adjacency[:, self._mine].tocoo()
            ranks = np.searchsorted(starts, receivers.row, side="right") - 1
            outgoing = {int(p): np.unique(receivers.col[ranks == p]).astype(int) for p in np.unique(ranks) if p != rank}
        cuts = np.searchsorted(self.known, [*starts, topology.n])
        incoming = {peer: np.arange(cuts[peer], cuts[peer + 1]) for peer in peers if cuts[peer] < cuts[peer + 1]}
        self.own = slice(int(cuts[rank]), int(cuts[rank + 1]))
        self.routes = Routes(outgoing, incoming)
        self.receivers = topology.degrees[self._mine]

    def own_rows(self, known: Rows) -> Rows:
        return known[self.own] if self.routes.incoming else known

    def senders(self, readers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where each reader's neighbours begin in a list, and that list. All are places among the known rows."""
        if self.topology.is_complete:
            n, others = self.topology.n, np.arange(self.topology.n - 1)
            firsts, nodes = (readers - readers % n)[:, None], (readers % n)[:, None]
            return (n - 1) * np.arange(len(readers) + 1), (firsts + others + (others >= nodes)).ravel()
        links = self._adjacency[readers - (self.own.start or 0)]
        return links.indptr, links.indices

    def common_graph(self) -> Topology:
        """Return the graph, if it is that of every run."""
        return self.topology

    @cached_property
    def _adjacency(self) -> sparse.csr_array:
        return self.restrict(self.topology.adjacency)._entries

    def restrict(self, matrix: sparse.sparray) -> SparseOperator:
        """Turn an n × n matrix on this graph into a map from the known rows to this rank's own."""
        rows = tidy(sparse.csr_array(matrix)[self._mine])
        columns = np.searchsorted(self.known, rows.indices).astype(rows.indptr.dtype)
        shape = rows.shape[0], len(self.known)
        return SparseOperator(SparseMatrix(sparse.csr_array((rows.data, columns, rows.indptr), shape)))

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
        return self._stochastic(self.topology.push_weights, axis=0)

    @cached_property
    def pull(self) -> Operator:
        return self._stochastic(self.topology.pull_weights, axis=1)

    def _stochastic(self, given: sparse.csr_array | None, axis: int) -> Operator:
        """Return even shares, unless the graph came with weights that sum to 1 along this axis."""
        if self.topology.is_complete:
            return UniformOperator(1 / self.topology.n, 0, self.own)
        if given is not None:
            return self.restrict(given)
        links = self.topology.adjacency + sparse.eye_array(self.topology.n)
        shares = sparse.diags_array(1 / links.sum(axis=axis))
        return self.restrict(shares @ links if axis else links @ shares)

    @cached_property
    def laplacian(self) -> Operator:
        if self.topology.is_complete:
            return UniformOperator(-1, self.topology.n, self.own)
        return self.restrict(self.topology.laplacian)


def _of_every_run(name: str) -> Any:
    def operator(self: "BlockHalo") -> Operator:
        of_runs = [getattr(halo, name) for halo in self._halos]
        return of_runs[0].for_block(of_runs)

    return cached_property(operator)


class BlockHalo(Halo):
    """The graphs of a block's runs, side by side in one process."""

    mix, disagreement, laplacian, push, pull = map(_of_every_run, ("mix", "disagreement", "laplacian", "push", "pull"))

    def __init__(self, halos: Sequence[Halo]) -> None:
        if len(set(kinds := [halo.topology.is_complete for halo in halos])) > 1:
            raise Split(kinds)
        self._halos, self.topology, self.routes = halos, halos[0].topology, Routes({}, {})
        self.receivers = np.concatenate([halo.receivers for halo in halos])
        self.known, self.own = np.arange(len(self.receivers)), slice(None)

    def common_graph(self) -> Topology:
        if len(set(graphs := [id(halo) for halo in self._halos])) > 1:
            raise Split(graphs)
        return self.topology

    @cached_property
    def _adjacency(self) -> sparse.csr_array:
        return SparseMatrix.diagonal([SparseMatrix(halo._adjacency) for halo in self._halos]).csr
