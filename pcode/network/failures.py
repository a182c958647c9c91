"""A graph whose links and nodes fail for a while."""

import numpy as np

from pcode.errors import require
from pcode.network.table import LinkTable
from pcode.randomness import Key
from pcode.topology.base import Topology, restricted, rows_of


class Failing(Topology):
    """In each window of turns, each link and each node is down with its probability.

    A failed node is cut off, but goes on with its own steps. The weight of a failed link moves to the diagonal, so W
    stays symmetric. The spectrum is that of the whole graph.
    """

    changes = True

    def __init__(self, whole: Topology, link_failure: float, node_failure: float, length: int, key: Key) -> None:
        require(not whole.is_directed, "--link_failure and --node_failure need an undirected graph.")
        require(not whole.is_signed, "Gossip with negative weights may diverge when links fail. Use other weights.")
        super().__init__(whole.weights, whole.adjacency, whole.names, whole.link_values)
        self._whole, self._table, self._key = whole, LinkTable(whole), key.child("failures")
        self._link_failure, self._node_failure, self._length = link_failure, node_failure, length
        self._latest: tuple[int, Topology, Topology] | None = None

    def at(self, turn: int) -> Topology:
        window, phase = turn // self._length, self._whole.at(turn)
        if self._latest is None or self._latest[0] != window or self._latest[1] is not phase:
            self._latest = window, phase, self._surviving(phase, self._key.child(window).generator())
        return self._latest[2]

    def _surviving(self, phase: Topology, rng: np.random.Generator) -> Topology:
        node_is_up = rng.random(self.n) >= self._node_failure
        link_is_up = rng.random(len(self._table.node)) >= self._link_failure
        node, peer = rows_of(phase.adjacency), phase.adjacency.indices
        is_up = link_is_up[self._table.find(np.minimum(node, peer), np.maximum(node, peer))]
        return restricted(phase, is_up & node_is_up[node] & node_is_up[peer])
