"""Bringing what earlier releases stored into the current form. Nothing else knows of former names and defaults.

`pcode.load` reads records without loading torch, so the functions for state import the algorithms themselves.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pcode.errors import log
from pcode.registry import is_built_in

if TYPE_CHECKING:
    from pcode.optim.state import State, Tree

# A run that was not given these flags keeps what it recorded, or these values if it is older than the flag.
FORMER_DEFAULTS = {"buffers": "local", "local_steps": 1, "dtype": "float32"}
# In format 1, the built-in methods kept some state in helper objects, and some under other names.
_FORMER_HELPERS = ("on_links", "hybrid", "surplus", "gossip")
_FORMER_NAMES = {"x_hat": "public", "y_hat": "public_tracker", "surplus": "s", "gossip_x": "0", "gossip_y": "1"}


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of run.json with the flags that now have to be given for the same run."""
    if "target_column" in record.get("used", ()) and "keep_ids" not in record["settings"]:
        # The first releases learned from every column of a table.
        listed = {name: [*record[name], "keep_ids"] for name in ("given", "used") if name in record}
        return record | listed | {"settings": record["settings"] | {"keep_ids": True}}
    return record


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
