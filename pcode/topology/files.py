"""Graphs from files: which reader a file gets, and GraphML and GML."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pcode.errors import InputError, require
from pcode.textfile import read_text
from pcode.topology.base import Topology
from pcode.topology.convert import from_graph
from pcode.topology.edge_list import EdgeList, numbers_of
from pcode.topology.matrix_file import matrix_in

LARGEST_FILE = 2**25  # bytes: about two million links, which take a minute or two to read
EDGE_LIST_SUFFIXES = (".edges", ".edgelist", ".el")


def choose_reader(path: Path) -> Callable[..., Topology]:
    return read_graph


def read_graph(path: Path) -> Topology:
    """The content decides the format. A square table of numbers is a matrix; any other table, a link a line."""
    require(path.stat().st_size <= LARGEST_FILE, f"{path} is over the limit of {LARGEST_FILE >> 20} MiB for a graph.")
    text, suffix = read_text(path, LARGEST_FILE), path.suffix.lower()
    if suffix in (".graphml", ".xml") or text.lstrip().startswith("<"):
        return _parsed(_graphml, text, path, "GraphML")
    if suffix == ".gml" or re.search(r"^[ \t]*graph\s*\[", text[:10_000], re.MULTILINE | re.IGNORECASE):
        return _parsed(_gml, text, path, "GML")
    table = EdgeList(text, path)
    require(table.lines, f"{path} holds no links.")
    may_be_matrix = suffix not in EDGE_LIST_SUFFIXES and not table.is_certain
    return (matrix_in(table.lines, path) if may_be_matrix else None) or table.topology()


def _graphml(text: str) -> Any:
    import networkx as nx

    text = re.sub(r"^\s*<\?xml[^>]*>", "", text)  # it may name an encoding that the file no longer has
    require("<!ENTITY" not in text, "it defines XML entities, which a graph does not need. Remove them")
    require(len(re.findall(r"<graph[\s>]", re.sub(r"<!--[^>]*-->", "", text))) <= 1, "it holds several graphs")
    graph = nx.parse_graphml(text.strip(), force_multigraph=True)
    for *_, values in graph.edges(data=True):
        values.update({**graph.graph.get("edge_default", {}), **values})
    return graph


def _gml(text: str) -> Any:
    import networkx as nx

    def tidied(found: re.Match) -> str:
        """networkx would read 1e-4 as 1 followed by a key e, and `Directed` as a key of no meaning."""
        word = found[0]
        return word if word[0] in '"#' else re.sub(r"^(\d+)(?=e[-+]?\d)", r"\1.0", word.lower())

    text = re.sub(r'"[^"]*"|#.*|[\w.]+(?:[-+]\d+)?', tidied, text)
    text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", re.sub(r"\bmultigraph\s+\d", "", text), count=1)
    graph = nx.parse_gml(text, label=None)
    labels = {node: str(values.get("label", node)) for node, values in graph.nodes(data=True)}
    return nx.relabel_nodes(graph, labels) if len(set(labels.values())) == len(graph) else graph


def _parsed(parse: Callable[[str], Any], text: str, path: Path, kind: str) -> Topology:
    import networkx as nx

    try:
        with warnings.catch_warnings(action="ignore"):  # about parts of the format that say nothing of the links
            graph = parse(text)
    except Exception as error:  # networkx lets through whatever a malformed file provokes
        raise InputError(f"{path} cannot be read as {kind}: {str(error)[:200]}.") from None
    return from_graph(nx.relabel_nodes(graph, numbers_of(graph)), str(path))
