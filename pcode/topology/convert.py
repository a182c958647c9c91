"""Conversion of networkx graphs, matrices and lists of them to a checked Topology."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from pcode.errors import InputError, log, require
from pcode.topology.base import (
    Complete,
    Directed,
    Names,
    Topology,
    from_weights,
    off_diagonal,
    pattern,
    tidy,
    values_on,
    with_remainder,
)
from pcode.topology.changing import RandomMatchings, in_turn
from pcode.topology.checks import (
    is_symmetric,
    require_connected,
    require_contraction,
    require_mixing_matrix,
    summing_axes,
)
from pcode.topology.links import Link, from_links, in_order, weights_of, without_weight
from pcode.topology.weights import evenly_pulled, from_adjacency, within_bounds

EXACT = 1e-12
NEARLY = 0.02  # Weights whose sums are this near to 1 are meant to be a mixing matrix.


def as_topology(graph: Any, source: str = "graph_topology") -> Topology:
    topology = from_sequence(graph, source) if is_sequence(graph) else _unchecked(graph, source)
    if not isinstance(topology, Complete | RandomMatchings):
        require_connected(topology.adjacency, topology.names, source)
        require_contraction(topology, source)
    return topology


def from_graph(graph: Any, source: str, nodes: Sequence[Hashable] | None = None) -> Topology:
    """Convert a networkx graph. Along an edge u → v of a directed graph, u sends and v hears."""
    one_way = graph.is_directed()
    links = [Link(u, v, one_way, values, f"link {u} to {v}") for u, v, values in graph.edges(data=True)]
    return from_weighted_links(nodes or in_order(list(graph)), links, source)


def from_weighted_links(nodes: Sequence[Hashable], links: Sequence[Link], source: str) -> Topology:
    """Use the links' weights if they form a mixing matrix. Other weights, such as distances, say nothing of mixing."""
    weights = weights_of(nodes, links)
    if weights is None or not (weights.data % 1).any() or not summing_axes(weights, NEARLY):
        return from_links(nodes, links, source)
    graph = from_matrix(weights, source, tuple(map(str, nodes)))
    rest = [link._replace(attributes=without_weight(link)) for link in links]
    graph.unweighted = from_links(nodes, rest, source)
    graph.link_values = values_on(graph.adjacency, [graph.unweighted])
    return graph


def from_sequence(graphs: Sequence[Any], source: str) -> Topology:
    """networkx graphs share their nodes by name, so each may leave out those that sit its turn out."""
    nodes = in_order(list(dict.fromkeys(node for graph in graphs if is_networkx(graph) for node in graph)))
    phases = [_unchecked(graph, f"{source}[{turn}]", nodes) for turn, graph in enumerate(graphs)]
    for turn, phase in enumerate(phases):
        require(not phase.changes, f"{source}[{turn}] is itself a changing graph. List its turns instead.")
        require(phase.n == phases[0].n, f"{source}[{turn}] has {phase.n} nodes, but {source}[0] has {phases[0].n}.")
    return in_turn(phases)


def from_matrix(matrix: Any, source: str, names: Names = None, may_list_links: bool = True) -> Topology:
    """Convert a mixing matrix. In a matrix of only 0 and 1, entry (i, j) is instead a link from i to j."""
    try:
        if hasattr(matrix, "detach"):
            matrix = matrix.detach().cpu().to_dense().numpy()
        matrix = matrix if sparse.issparse(matrix) else np.asarray(matrix)
        if matrix.dtype.kind not in "biuf":
            raise TypeError
    except (TypeError, ValueError):
        raise InputError(
            f"{source} must be a name, a file, a networkx graph, a matrix of numbers, or a list of graphs or matrices."
        ) from None
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or matrix.shape[0] == 0:
        raise InputError(f"{source} must be a square matrix, but its shape is {matrix.shape}.")
    weights = tidy(matrix)
    n = weights.shape[0]
    if may_list_links and n > 1 and (weights.data == 1).all():
        log.info("%s holds only 0 and 1, so it is read as an adjacency matrix.", source)
        return from_adjacency(pattern(weights.T), names)
    require_mixing_matrix(weights, 1e-6, source)
    if weights.nnz == n * n and np.abs(weights.data * n - 1).max() < 1e-6:
        return Complete(n, names)
    if not is_symmetric(weights, 1e-6):
        return _directed(repaired(weights), names)
    is_exact = np.abs(weights.sum(axis=1) - 1).max() <= EXACT and abs(weights - weights.T).max() <= EXACT
    is_sound = not -1e-6 <= weights.data.min() < 0 and not ((weights != 0) != (weights.T != 0)).nnz
    return from_weights(weights if is_exact and is_sound else repaired(weights), names)


def repaired(weights: sparse.csr_array, tolerance: float = 1e-6) -> sparse.csr_array:
    """Remove the rounding errors from its sums, which would shrink or swell the model at each step."""
    if is_symmetric(weights, tolerance):
        links = off_diagonal(weights + weights.T) / 2
        return with_remainder(links) if weights.data.min() < -tolerance else within_bounds(links.maximum(0))
    axes = summing_axes(weights, tolerance)
    for _ in range(10_000):  # Sinkhorn's scaling
        if set(summing_axes(weights, EXACT / 100)) >= set(axes):
            break
        for axis in axes:
            scales = sparse.diags_array(1 / weights.sum(axis=axis))
            weights = scales @ weights if axis else weights @ scales
    return tidy(weights)


def _directed(weights: sparse.csr_array, names: Names) -> Topology:
    """W_ij weighs what i hears from j. If only its columns sum to 1, it serves for pushing alone."""
    axes, adjacency = summing_axes(weights, 1e-6), pattern(weights)
    graph = Directed(weights if 1 in axes else evenly_pulled(adjacency), adjacency, names)
    graph.push_weights, graph.pull_weights = (weights if axis in axes else None for axis in (0, 1))
    graph.is_balanced = len(axes) == 2
    return graph


def _unchecked(graph: Any, source: str, nodes: Sequence[Hashable] | None = None) -> Topology:
    if isinstance(graph, Topology):
        return graph
    return from_graph(graph, source, nodes) if is_networkx(graph) else from_matrix(graph, source)


def is_networkx(graph: Any) -> bool:
    return hasattr(graph, "is_multigraph")


def is_sequence(graph: Any) -> bool:
    """Tell a list of graphs from a matrix that is written as a list of rows."""
    if not isinstance(graph, list | tuple):
        return getattr(graph, "ndim", 0) == 3 and len(graph) > 0
    first = graph[0] if graph else None
    if isinstance(first, list | tuple):
        return bool(first) and hasattr(first[0], "__len__") and getattr(first[0], "ndim", 1) > 0
    return isinstance(first, Topology) or is_networkx(first) or getattr(first, "ndim", 0) == 2
