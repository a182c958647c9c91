"""Bringing what earlier releases stored into the current form. Nothing else knows of former names and defaults.

`pcode.load` reads records without loading torch, so each function imports what it needs.
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcode.errors import InputError, log, silenced
from pcode.registry import is_built_in

if TYPE_CHECKING:
    from pcode.optim.state import State, Tree
    from pcode.parameters import Settings
    from pcode.topology.base import Topology

# A run that was not given these flags keeps what it recorded, or these values if it is older than the flag.
FORMER_DEFAULTS = {"buffers": "local", "local_steps": 1, "dtype": "float32"}
FORMER_DEFAULTS |= {"keep_ids": True, "header": None, "mixing_step": 1.0, "scoring": "full"}
# In format 1, the built-in methods kept some state in helper objects, and some under other names.
_FORMER_HELPERS = ("on_links", "hybrid", "surplus", "gossip")
_FORMER_NAMES = {"x_hat": "public", "y_hat": "public_tracker", "surplus": "s", "gossip_x": "0", "gossip_y": "1"}


def is_of_first_releases(record: Mapping[str, Any]) -> bool:
    return bool(record) and not record.get("has_ledger")


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of run.json, set right for the two flags that 0.1.0 listed as unused and that act now."""
    settings, given = record["settings"], record.get("given", ())
    unused = set(given) - set(record.get("used", given)) if is_of_first_releases(record) else set()
    if "use_nesterov" in unused and settings.get("optimizer") == "qg_momentum":
        record = record | {"settings": settings | {"use_nesterov": False}}
    if "graph_topology" in unused and "n_nodes" not in given:  # A graph file has set the number of nodes.
        record = record | {"used": [*record["used"], "graph_topology"]}
    return record


def with_former_header(record: Mapping[str, Any], settings: Settings) -> Mapping[str, Any]:
    """Record `--header False` where the first releases took a table's first line of numbers for a sample."""
    from pcode.tables.cells import is_value
    from pcode.tables.header import counts_columns
    from pcode.tables.table import Dialect, TableFile

    is_detected = "target_column" in record.get("used", ()) and record["settings"].get("header") is None
    if not (is_of_first_releases(record) and is_detected and Path(settings.data).is_file()):
        return record
    try:
        with silenced():
            names = TableFile(Path(settings.data), Dialect(settings.separator, settings.decimal_mark)).names
        was_sample = names and all(map(is_value, filter(None, names))) and not counts_columns(names)
    except InputError:  # The line could be either.
        was_sample = True
    return {**record, "settings": record["settings"] | {"header": False}} if was_sample else record


def has_plain_graph_file(record: Mapping[str, Any]) -> bool:
    """Tell whether 0.1.0, which recorded no spectral gap, began this run and so read its graph file."""
    return bool(record.get("has_plain_graph_file")) or (is_of_first_releases(record) and "spectral_gap" not in record)


def plainly_read(path: Path) -> Topology:
    """Read a graph file as 0.1.0 did, which took all but GraphML and GML for a matrix or a plain list of links."""
    from pcode.textfile import read_text
    from pcode.topology.edge_list import EdgeList
    from pcode.topology.files import LARGEST_FILE, format_of, matrix_or_links, read_graph

    text = read_text(path, LARGEST_FILE)
    return read_graph(path) if format_of(text, path) in ("GraphML", "GML") else matrix_or_links(EdgeList(text, path))


def former_topology(graph: Any, spectral_gap: float | None) -> Topology:
    """Convert a user's graph as the first releases did.

    They ignored the weights on links, kept nodes that are numbers in text in their order, and mixed by a permutation
    matrix. A file of such a matrix has been read as links by now, but the recorded spectral gap of 0 reveals it.
    """
    from pcode.topology.base import Topology
    from pcode.topology.changing import in_turn
    from pcode.topology.convert import from_graph, from_matrix, is_networkx, is_sequence

    turns = list(graph) if is_sequence(graph) else [graph]
    nodes = list(dict.fromkeys(node for turn in turns if is_networkx(turn) for node in turn))
    nodes = sorted(nodes) if all(isinstance(node, Integral) for node in nodes) else nodes

    def converted(turn: Any) -> Topology:
        if isinstance(turn, Topology):
            is_permutation = spectral_gap is not None and abs(spectral_gap) < 1e-12 and turn.adjacency.nnz == turn.n
            if not is_permutation:
                return turn
            turn = turn.adjacency.T
        if is_networkx(turn):
            return from_graph(turn, "graph_topology", nodes)
        return from_matrix(turn, "graph_topology", may_list_links=False)

    phases = [each.unweighted or each for each in map(converted, turns)]
    return in_turn(phases) if is_sequence(graph) else phases[0]


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of state.json. Up to format 2, a milestone at the very end did not reach the last step."""
    if manifest["format"] > 2:
        return manifest
    return manifest | {"timeline": manifest["timeline"] | {"skips_last_milestone": True}}


def upgraded_state(tree: Tree, state: State) -> Tree:
    """Return a saved tree as `state` would have written it. One that is current stays as it is."""
    from pcode.optim import Algorithm
    from pcode.optim.settings import read_only
    from pcode.optim.state import AS_BUILT, nodes_of

    node, method = nodes_of(tree)[state.place], type(state.owner)
    started = {path[-1] for path in state.started if path and path[:-1] == state.place}
    fields = dict(node["fields"])
    if any(is_built_in(base) and Algorithm in base.__mro__[1:] for base in method.__mro__):
        _join_momenta(fields, started)
        fields = fields if "absent" in tree else _renamed(fields, started, keeps_others=not is_built_in(method))
    # A class with a constructor saved its settings too, and the functions and network that it held.
    kept = {name: part for name, part in fields.items() if name not in read_only(method) and part != AS_BUILT}
    upgraded = node | {"fields": kept}
    if state.place:
        upgraded = tree | {"items": [upgraded if item is node else item for item in tree["items"]]}
    return upgraded if "absent" in tree else _with_absent_parts(upgraded, state)


def _join_momenta(fields: dict[str, Tree], started: set[str]) -> None:
    """AD-PSGD once had an object for each node's momentum, which ranks could not divide."""
    if "directions" in fields and "momentum" in started - fields.keys():
        first, *_ = each = fields.pop("directions")["items"]
        m = first["fields"]["m"] and first["fields"]["m"] | {"parts": [one["fields"]["m"]["name"] for one in each]}
        fields["momentum"] = first | {"fields": first["fields"] | {"m": m}}


def _renamed(fields: dict[str, Tree], started: set[str], keeps_others: bool) -> dict[str, Tree]:
    """Give the state of a built-in method in format 1 its present names. A user's subclass keeps its own too."""
    from pcode.optim.state import branches_of

    held = {name: part for name, part in fields.items() if not (name in _FORMER_HELPERS and branches_of(part))}
    others = held.keys() - _FORMER_NAMES.values() if keeps_others else set()
    held |= {key: part for name in _FORMER_HELPERS for key, part in branches_of(fields.get(name)).items()}
    if "gossip" in fields:  # DeTAG held neither of its two pairs between phases.
        held = {name: {"name": name, "kind": "tuple", "class": "tuple", "items": []} for name in "01"} | held
    former = {name: _FORMER_NAMES.get(name, "") for name in started - held.keys()}
    # The order matters, since some parts refer to earlier ones.
    kept = {name: part for name, part in held.items() if name in started | others}
    return kept | {name: held[was] for name, was in sorted(former.items()) if was in held}


def _with_absent_parts(tree: Tree, state: State) -> Tree:
    """Format 1 did not list what a step had removed, so any missing entry of a list or dict counts as removed."""
    from pcode.optim.state import GENERATORS, kind_of, nodes_of

    saved = nodes_of(tree)
    generators = {path for path, kind in state.started.items() if issubclass(kind, tuple(GENERATORS.values()))}
    if names := state.names({path for path in generators if kind_of(saved.get(path)) not in GENERATORS}):
        log.warning("The first release did not save the state of %s, whose draws begin again.", names)
    absent = [path for path in state.started.keys() - saved.keys() if kind_of(saved.get(path[:-1])) != "object"]
    return tree | {"absent": absent}
