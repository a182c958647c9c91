"""Which links there are at each moment."""

from functools import cached_property, partial

import numpy as np

from pcode.errors import require
from pcode.network.churn import Churn
from pcode.network.halo import Halo
from pcode.network.links import Links
from pcode.network.wiring import Wiring
from pcode.topology.base import Topology, one_way

PHASES_KEPT = 64


class GraphSequence:
    """A changing graph moves on with each iteration that talks, so that local steps skip none of its phases."""

    def __init__(self, wiring: Wiring, churn: Churn | None) -> None:
        self._wiring, self._topology, self._churn = wiring, wiring.table.topology, churn
        self.turn, self.last_talked = -1, 0
        self._halos: dict[Topology, Halo] = {}
        self._weights: dict[Topology, tuple[np.ndarray, np.ndarray]] = {}

    def graph(self, ago: int = 0) -> Topology:
        if not self._topology.changes:
            return self._churn.graph if self._churn else self._topology
        if self.last_talked != self._wiring.step:
            self.turn, self.last_talked = self.turn + 1, self._wiring.step
        return self._topology.at(max(0, self.turn - ago))

    def halo(self, graph: Topology | None = None) -> Halo:
        graph, post = graph or self.graph(), self._wiring.post
        if graph not in self._halos:
            _make_room(self._halos)
            self._halos[graph] = Halo(graph, post.blocks, post.transport.rank)
        return self._halos[graph]

    @cached_property
    def all_links(self) -> Links:
        return self._links(self._wiring.table.entries_of(self._topology), self._topology)

    @cached_property
    def tree(self) -> Links:
        return self._links(self._wiring.table.breadth_first_tree(), self._topology)

    def row_starts(self) -> list[np.ndarray]:
        """For each kind of rows that state may have, where each node's begin: nodes, then sets of links in use."""
        table, sets = self._wiring.table, [vars(self)[name] for name in ("all_links", "tree") if name in vars(self)]
        return [np.arange(table.n + 1), *(np.searchsorted(links._entries, table.starts) for links in sets)]

    def active_links(self, probability: float, one_edge: bool, ago: int) -> Links:
        graph, table, step = self.graph(ago), self._wiring.table, self._wiring.step - ago
        if step < 1:
            return self._links(np.empty(0, dtype=np.int64), graph)
        if probability >= 1 and not one_edge:
            return self.all_links if graph is self._topology else self._links(table.entries_of(graph), graph)
        key = self._wiring.key.child("active", step)
        if one_edge:
            node = (step - 1) % table.n
            peers = graph.adjacency.indices[graph.adjacency.indptr[node] : graph.adjacency.indptr[node + 1]]
            chosen = table.find(np.array([node]), peers[int(key.words(0, 1)[0]) % len(peers)]) if len(peers) else peers
        else:
            entries = table.entries_of(graph)
            entries = entries[table.node[entries] < table.peer[entries]]
            chosen = entries[key.words(0, len(entries)) >> 11 < probability * 2**53]
        return self._links(np.sort(np.concatenate([chosen, table.reverse[chosen]])), graph)

    def random_receivers(self, count: int) -> Topology:
        """Each node picks so many of its neighbours, or all, without replacement: Floyd's algorithm, on all at once."""
        graph, wiring = self.graph(), self._wiring
        degrees = graph.degrees
        counts = degrees.clip(max=count)
        words = wiring.draws(np.arange(graph.n)).integers(max(1, int(counts.max())), np.uint64) >> 1
        places = np.full(words.shape, -1)
        for k, word in enumerate(words.astype(np.int64).T):
            last = degrees - counts + k
            drawn = word % (last + 1)
            places[:, k] = np.where((places[:, :k] == drawn[:, None]).any(axis=1), last, drawn)
        senders, picks = np.nonzero(np.arange(places.shape[1]) < counts[:, None])
        chosen = places[senders, picks]
        if graph.is_complete:
            return one_way(graph.n, chosen + (chosen >= senders), senders)
        return one_way(graph.n, graph.adjacency.indices[graph.adjacency.indptr[senders] + chosen], senders)

    def _links(self, entries: np.ndarray, graph: Topology) -> Links:
        require(not self._topology.is_directed, "Messages for single links need an undirected graph.")
        return Links(self._wiring, entries, partial(self._weights_of, graph))

    def _weights_of(self, graph: Topology) -> tuple[np.ndarray, np.ndarray]:
        if graph not in self._weights:
            _make_room(self._weights)
            self._weights[graph] = self._wiring.table.weights_in(graph), graph.weights.diagonal()
        return self._weights[graph]


def _make_room(cache: dict) -> None:
    if len(cache) >= PHASES_KEPT:
        cache.popitem()
