"""The attributes that a link may have, and their units."""

import math
import re
import unicodedata
from functools import lru_cache
from typing import Any

from pcode.errors import InputError
from pcode.tables.cells import parse_number

QUANTITIES = ("bandwidth", "latency")
KNOWN = (*QUANTITIES, "turn")
_SYNONYMS = {"round": "turn", "phase": "turn", "delay": "latency"}
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_UNITS = {
    "bandwidth": {p + unit: size for p, size in _PREFIXES.items() for unit in ("bit/s", "bits/s", "bit", "bps")},
    "latency": {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9},
    "turn": {},
}
_REMEDIES = {
    "bandwidth": "a positive number of bits a second, such as 1e9 or 100 Mbit/s",
    "latency": "0 or more seconds, such as 0.005 or 5 ms",
    "turn": "a whole number",
}


@lru_cache(maxsize=256)
def meaning_of(key: str) -> tuple[str, str]:
    """The name of an attribute, and its unit.

    >>> meaning_of("Latency (ms)"), meaning_of("bandwidth_Mbps")
    (('latency', 'ms'), ('bandwidth', 'Mbps'))
    """
    name, *rest = re.split(r"[\s_(\[]+", key.strip(), maxsplit=1)
    name = _SYNONYMS.get(name.lower(), name.lower())
    return (name, "".join(rest).strip("()[] ")) if name in QUANTITIES or not rest else (key.lower(), "")


def read_value(name: str, unit: str, raw: Any, where: str) -> float | None:
    """In bits a second, seconds or turns; None where the link has no value."""
    text = unicodedata.normalize("NFKC", str(raw)).strip()
    if text.lower() in ("", "nan", "none", "na", "n/a"):
        return None
    digits = re.match(r"[-+−]?[\d.,]*(?:[eE][-+]?\d+)?(?:inf)?", text)[0]  # type: ignore[index]
    unit = text[len(digits) :].strip() or unit
    grouped = r"[1-9]\d{0,2}[.,]\d{3}" if name == "bandwidth" and not unit else r"[1-9]\d{0,2},\d{3}"
    if isinstance(raw, str) and re.fullmatch(grouped, digits):
        raise InputError(f"{where}: the {name} {text!r} could be thousands or decimals. Write it as 1500 or 1.5.")
    value = parse_number(digits)
    size = None if "Bps" in unit else _UNITS[name].get(unit.lower()) if unit else 1  # a capital B means bytes
    if value is None or size is None or not _is_possible(name, value):
        shown = text if text.endswith(unit) else f"{text} {unit}"
        raise InputError(f"{where}: the {name} must be {_REMEDIES[name]}, not {shown[:40]!r}.")
    return value * size


def _is_possible(name: str, value: float) -> bool:
    return {"bandwidth": value > 0, "latency": 0 <= value < math.inf, "turn": value.is_integer()}[name]
