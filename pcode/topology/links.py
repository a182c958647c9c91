"""Links and their attributes, wherever they were read, become a graph here."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pcode.errors import InputError, did_you_mean, log
from pcode.tables.cells import BIT_RATES, DURATIONS, parse_number, refuse_misspelling, split_unit, unit_size
from pcode.topology.base import Topology, tidy
from pcode.topology.changing import in_turn
from pcode.topology.weights import from_adjacency

QUANTITIES = ("bandwidth", "latency")
KNOWN = (*QUANTITIES, "turn")
_SYNONYMS = {"round": "turn", "phase": "turn", "delay": "latency"}
_UNITS: dict[str, dict[str, float]] = {"bandwidth": BIT_RATES, "latency": DURATIONS, "turn": {}}
_REMEDIES = {
    "bandwidth": "a positive number of bits a second, such as 1e9 or 100 Mbit/s",
    "latency": "0 or more seconds, such as 0.005 or 5 ms",
    "turn": "a whole number",
}
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]\d+)?")


@lru_cache(maxsize=256)
def meaning_of(key: str) -> tuple[str, str]:
    """Split a heading into the name of an attribute and its unit.

    >>> meaning_of("Latency (ms)"), meaning_of("bandwidth_Mbps")
    (('latency', 'ms'), ('bandwidth', 'Mbps'))
    """
    name, *rest = re.split(r"[\s_(\[]+", key.strip(), maxsplit=1)
    name = _SYNONYMS.get(name.lower(), name.lower())
    return (name, "".join(rest).strip("()[] ")) if name in QUANTITIES or not rest else (key.lower(), "")


def read_value(name: str, unit: str, raw: Any, where: str) -> float | None:
    """Convert a value to bits a second, seconds or turns. Return None if the link has none."""
    text = unicodedata.normalize("NFKC", str(raw)).strip()
    if text.lower() in ("", "nan", "none", "na", "n/a"):
        return None
    digits, own_unit = split_unit(text)
    unit = own_unit or unit
    grouped = r"[1-9]\d{0,2}[.,]\d{3}" if name == "bandwidth" and not unit else r"[1-9]\d{0,2},\d{3}"
    if isinstance(raw, str) and re.fullmatch(grouped, digits):
        raise InputError(f"{where}: the {name} {text!r} could be thousands or decimals. Write it as 1500 or 1.5.")
    value, size = parse_number(digits), unit_size(unit, _UNITS[name])
    if value is None or size is None or not _is_possible(name, value):
        shown = text if text.endswith(unit) else f"{text} {unit}"
        raise InputError(f"{where}: the {name} must be {_REMEDIES[name]}, not {shown[:40]!r}.")
    return value * size


def _is_possible(name: str, value: float) -> bool:
    return {"bandwidth": value > 0, "latency": 0 <= value < math.inf, "turn": value.is_integer()}[name]


class Link(NamedTuple):
    sender: Hashable
    listener: Hashable
    one_way: bool
    attributes: Mapping[str, Any]
    place: str  # for messages, such as "line 3"


def in_order(nodes: Sequence[Hashable]) -> list[Hashable]:
    """Sort nodes that are numbered, even in text. Others stay as they first appeared."""
    if all(isinstance(node, int | np.integer) for node in nodes):
        return sorted(nodes)  # type: ignore[type-var]
    numbers = numbers_of(nodes)
    return sorted(nodes, key=lambda node: numbers.get(node, 0))


def numbers_of(nodes: Iterable[Hashable]) -> dict[Hashable, int]:
    """Return the whole number that each name spells, or nothing unless they all do."""
    numbers = {}
    for node in nodes:
        number = parse_number(str(node)) if _NUMBER.fullmatch(str(node)) else None
        if number is None or abs(number) >= 2**53 or not number.is_integer():
            return {}
        numbers[node] = int(number)
    return numbers


def from_links(nodes: Sequence[Hashable], links: Sequence[Link], source: str) -> Topology:
    """Links that have a `turn` make a changing graph, whose turns come in ascending order."""
    if not nodes:
        raise InputError(f"{source} has no nodes.")
    _mention_unused(links, source)
    turns: dict[float | None, list[Link]] = defaultdict(list)
    for link in links:
        values = _values_of(link, source)
        turns[values.pop("turn", None)].append(link._replace(attributes=values) if link.attributes else link)
    if None in turns and len(turns) > 1:
        raise InputError(f"{source}, {turns[None][0].place}: this link has no turn, but others do. Give it one.")
    return in_turn([_one_turn(nodes, turns[turn], source) for turn in sorted(turns) or [None]])  # type: ignore[type-var]


def weights_of(nodes: Sequence[Hashable], links: Sequence[Link]) -> sparse.csr_array | None:
    """Return the matrix of the links' weights, with a row for each listener, if they all have one on a fixed graph."""
    number, weights = {node: i for i, node in enumerate(nodes)}, dict[tuple[int, int], float]()
    for link in links:
        values = {meaning_of(str(key))[0]: value for key, value in link.attributes.items()}
        if "turn" in values or not (weight := parse_number(str(values.get("weight", "")))):
            return None
        i, j = number[link.listener], number[link.sender]
        if any(weights.setdefault(entry, weight) != weight for entry in [(i, j)] + [(j, i)] * (not link.one_way)):
            return None
    if not weights:
        return None
    return tidy(sparse.coo_array((list(weights.values()), np.array(list(weights)).T), shape=(len(nodes), len(nodes))))


def without_weight(link: Link) -> dict[str, Any]:
    return {key: value for key, value in link.attributes.items() if meaning_of(str(key))[0] != "weight"}


def _values_of(link: Link, source: str) -> dict[str, float]:
    values = {}
    for key, raw in link.attributes.items():
        name, unit = meaning_of(str(key))
        if name in KNOWN and (value := read_value(name, unit, raw, f"{source}, {link.place}")) is not None:
            if name in values:
                raise InputError(f"{source}, {link.place}: the {name} is given twice. Keep one.")
            values[name] = value
    return values


def _one_turn(nodes: Sequence[Hashable], links: Sequence[Link], source: str) -> Topology:
    number, n = {node: i for i, node in enumerate(nodes)}, len(nodes)
    heard: dict[int, Link] = {}  # by its place in the flattened matrix
    for link in links:
        i, j = number[link.listener], number[link.sender]
        for entry in () if i == j else [i * n + j] if link.one_way else [i * n + j, j * n + i]:
            earlier = heard.setdefault(entry, link)
            if earlier is not link:
                heard[entry] = _merged(earlier, link, source)
    rows, columns = np.divmod(np.array(entries := sorted(heard), dtype=np.int64), n)
    adjacency = tidy(sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(n, n)))
    given = [name for name in QUANTITIES if any(name in link.attributes for link in heard.values())]
    values = {name: np.array([heard[entry].attributes.get(name, math.nan) for entry in entries]) for name in given}
    return from_adjacency(adjacency, tuple(map(str, nodes)), values)


def _merged(earlier: Link, later: Link, source: str) -> Link:
    for name, value in later.attributes.items():
        if earlier.attributes.get(name, value) != value:
            raise InputError(
                f"{source}, {later.place}: the {name} is {value:g}, but the same link has {earlier.attributes[name]:g} "
                f"({earlier.place}). Keep one, or give each direction as a one-way link."
            )
    return earlier._replace(attributes={**earlier.attributes, **later.attributes})


def mention_unused_weights(source: str) -> None:
    log.warning(
        "%s: the weights on its links are not used, since they form no mixing matrix. "
        "For that, each node's weights must sum to 1, with that of a link to itself.",
        source,
    )


def _mention_unused(links: Sequence[Link], source: str) -> None:
    keys = {str(key) for link in links for key, value in link.attributes.items() if str(value) not in ("1", "1.0")}
    for key in sorted(keys):
        name = meaning_of(key)[0]
        if name == "weight":
            mention_unused_weights(source)
        elif name not in (*KNOWN, "id", "label", "networkx_key"):
            refuse_misspelling(key, KNOWN, source)
            log.warning("%s: the link attribute %r is not used.%s", source, key, did_you_mean(key, KNOWN))
