"""Graphs from files: which reader a file gets, and the formats that networkx and SciPy read."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.io import loadmat, mminfo, mmread

from pcode.errors import InputError, log, require
from pcode.tables.lines import Line, lines_of
from pcode.textfile import read_text, suffix_of
from pcode.topology.base import Topology, pattern, tidy
from pcode.topology.checks import summing_axes
from pcode.topology.convert import NEARLY, from_graph, from_matrix
from pcode.topology.edge_list import EdgeList
from pcode.topology.links import mention_unused_weights, numbers_of
from pcode.topology.matrix_file import matrix_in
from pcode.topology.weights import from_adjacency

LARGEST_FILE = 2**25  # bytes: about two million links, which take a minute or two to read
MOST_NODES = 10**7
EDGE_LIST_SUFFIXES = (".edges", ".edgelist", ".el")
FORMATS = (
    "pcode reads edge lists, adjacency lists (.adjlist), matrices as text, Matrix Market, KONECT, Pajek, GraphML, GML, "
    "GEXF, .npy, .npz and .mat."
)


def read_graph(path: Path) -> Topology:
    """The content decides the format. A square table of numbers is a matrix; any other table, a link a line."""
    require(path.stat().st_size <= LARGEST_FILE, f"{path} is over the limit of {LARGEST_FILE >> 20} MiB for a graph.")
    suffix = suffix_of(path)
    if suffix in (".npy", ".npz", ".mat") and path.read_bytes().startswith((b"\x93NUMPY", b"PK", b"MATLAB")):
        with _reading(path, suffix):
            return _of_array(_array(path, suffix), path, first_node=0)
    with _naming_formats():
        text = read_text(path, LARGEST_FILE)
    if re.match(r"\s*%+MatrixMarket", text, re.IGNORECASE):
        with _reading(path, "Matrix Market"):
            return _of_array(_matrix_market(text), path, first_node=1)
    if kind := format_of(text, path):
        with _reading(path, kind):
            return _of_graph(_PARSERS[kind][0](text), path)
    table = EdgeList(text, path)
    require(table.lines, f"{path} holds no links. {FORMATS}")
    if not table.is_certain and _lists_neighbours(table.lines):
        log.info("%s is read as an adjacency list: each line holds a node and then its neighbours.", path)
        return _of_graph(_adjacency_list(text), path)
    return matrix_or_links(table)


def format_of(text: str, path: Path) -> str | None:
    """Name the one of `_PARSERS` that the file's suffix or content calls for."""
    for kind, (_, suffixes, mark) in _PARSERS.items():
        if suffix_of(path) in suffixes or re.search(mark, text[:10_000], re.IGNORECASE):
            return kind
    return None


def matrix_or_links(table: EdgeList) -> Topology:
    may_be_matrix = suffix_of(table.path) not in EDGE_LIST_SUFFIXES and not table.is_certain
    with _naming_formats():
        return (matrix_in(table.lines, table.path) if may_be_matrix else None) or table.topology()


def _array(path: Path, suffix: str) -> Any:
    if suffix == ".npy":
        return np.load(path)
    if suffix == ".npz" and "format" in np.load(path):
        return sparse.load_npz(path)
    held = loadmat(path) if suffix == ".mat" else np.load(path)
    square = {
        name: each for name, each in held.items() if len(shape := np.shape(each)) == 2 and shape[0] == shape[1] > 1
    }
    require(len(square) == 1, f"{path} must hold one square matrix, but holds {', '.join(square) or 'none'}.")
    return square.popitem()[1]


def _matrix_market(text: str) -> Any:
    raw = f"%%{text.strip().lstrip('%')}\n".encode()
    if max(mminfo(io.BytesIO(raw))[:3]) > MOST_NODES:
        raise ValueError("its size is over the limit")
    return mmread(io.BytesIO(raw))


def _of_array(matrix: Any, path: Path, first_node: int) -> Topology:
    """Take the array for a mixing matrix if it can be one. Otherwise its entry (i, j) is a link from i to j."""
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] and matrix.dtype.kind in "biuf"
    require(is_square, f"{path} must hold a square matrix of real numbers, but holds {matrix.dtype} {matrix.shape}.")
    weights = tidy(matrix)
    require(weights.shape[0], f"{path} has no nodes.")
    is_whole = (weights.data % 1 == 0).all()
    if not is_whole and (weights.diagonal().any() or summing_axes(weights, NEARLY)):
        return from_matrix(weights, str(path))
    if (weights.data != 1).any():
        mention_unused_weights(str(path))
    return from_adjacency(pattern(weights.T), tuple(str(node + first_node) for node in range(weights.shape[0])))


def _konect(text: str) -> Any:
    kind = text.lower().split("%", 1)[1].split()[0]
    graph = nx.MultiDiGraph() if kind == "asym" else nx.MultiGraph()
    for line in lines_of(text):
        if len(line.cells) < 2 or not numbers_of(line.cells[:2]):
            raise ValueError(f"line {line.number} holds no two numbers of nodes")
        (first, second), weight = line.cells[:2], dict(zip(["weight"], map(float, line.cells[2:3]), strict=False))
        graph.add_edge(*((f"left {first}", f"right {second}") if kind == "bip" else (first, second)), **weight)
    return graph


def _pajek(text: str) -> Any:
    count = int(re.search(r"\*vertices\s+(\d+)", text, re.IGNORECASE)[1])  # type: ignore[index]
    lines = [line.strip() for line in text.split("\n") if line.strip() and not line.lstrip().startswith("%")]
    start = next(i for i, line in enumerate(lines) if line.lower().startswith("*vertices")) + 1
    if lines[start].startswith("*") and count <= MOST_NODES:  # nodes without names need no lines
        lines[start:start] = [f"{node} {node}" for node in range(1, count + 1)]
    if any(re.match(r"\*(edges|arcs)list", line, re.IGNORECASE) for line in lines):
        raise ValueError("*Edgeslist and *Arcslist are not supported")
    # networkx reads only one section of links, and takes the rest for part of it.
    head, *sections = re.split(r"\n(?=\*(?:edges|arcs|matrix))", "\n".join(lines), flags=re.IGNORECASE)
    graphs = [nx.parse_pajek(f"{head}\n{section}") for section in sections if "\n" in section]
    return nx.compose_all([nx.MultiDiGraph(each) for each in graphs]) if len(graphs) > 1 else graphs[0]


def _adjacency_list(text: str) -> Any:
    return nx.parse_adjlist(("\0".join(line.cells) for line in lines_of(text)), comments="\n", delimiter="\0")


def _lists_neighbours(lines: list[Line]) -> bool:
    """Tell whether each node has a line of the others, whose lines name it in turn. No weighted list or matrix does."""
    listed = {line.cells[0]: set(line.cells[1:]) for line in lines}
    is_plain = all(len(set(line.cells)) == len(line.cells) for line in lines) and len(listed) == len(lines)
    is_mutual = is_plain and all(node in listed.get(other, ()) for node, others in listed.items() for other in others)
    return is_mutual and any(len(others) > 1 for others in listed.values())


def _bare_xml(text: str) -> str:
    if "<!ENTITY" in text:
        raise ValueError("it defines XML entities, which a graph does not need. Remove them")
    return re.sub(r"^\s*<\?xml[^>]*>", "", text).strip()  # it may name an encoding that the file no longer has


def _gexf(text: str) -> Any:
    return nx.read_gexf(io.BytesIO(_bare_xml(text).encode()))


def _graphml(text: str) -> Any:
    if len(re.findall(r"<graph[\s>]", re.sub(r"<!--[^>]*-->", "", text))) > 1:
        raise ValueError("it holds several graphs")
    graph = nx.parse_graphml(_bare_xml(text), force_multigraph=True)
    for *_, values in graph.edges(data=True):
        values.update({**graph.graph.get("edge_default", {}), **values})
    return graph


def _gml(text: str) -> Any:
    def tidied(found: re.Match) -> str:
        """networkx would read 1e-4 as 1 followed by a key e, and `Directed` as a key of no meaning."""
        word = found[0]
        return word if word[0] in '"#' else re.sub(r"^(\d+)(?=e[-+]?\d)", r"\1.0", word.lower())

    text = re.sub(r'"[^"]*"|#.*|[\w.]+(?:[-+]\d+)?', tidied, text)
    text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", re.sub(r"\bmultigraph\s+\d", "", text), count=1)
    graph = nx.parse_gml(text, label=None)
    labels = {node: str(values.get("label", node)) for node, values in graph.nodes(data=True)}
    return nx.relabel_nodes(graph, labels) if len(set(labels.values())) == len(graph) else graph


# Each format has its suffixes, and a pattern by which its content is recognised.
_PARSERS = {
    "GEXF": (_gexf, (".gexf",), r"<gexf\b"),
    "GraphML": (_graphml, (".graphml", ".xml"), r"\A\s*<"),
    "GML": (_gml, (".gml",), r"(?m)^[ \t]*graph\s*\["),
    "Pajek": (_pajek, (), r"(?m)^\s*\*vertices"),
    "KONECT": (_konect, (), r"\A\s*%\s*(a?sym|bip)\b"),
    "an adjacency list": (_adjacency_list, (".adjlist", ".adj"), r"\A#.*\n# GMT "),
}


def _of_graph(graph: Any, path: Path) -> Topology:
    return from_graph(nx.relabel_nodes(graph, numbers_of(graph)), str(path))


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about parts of the format that say nothing of the links
            yield
    except InputError:
        raise
    except Exception as error:  # the libraries let through whatever a malformed file provokes
        raise InputError(f"{path} cannot be read as {kind}: {str(error)[:200]}. {FORMATS}") from None


@contextmanager
def _naming_formats() -> Iterator[None]:
    """A file of another format fails as the plain one that it was taken for."""
    try:
        yield
    except InputError as error:
        is_of_format = re.search("expected|not a text|must be square|is no number|not a number", str(error))
        raise (InputError(f"{error} {FORMATS}") if is_of_format else error) from None
