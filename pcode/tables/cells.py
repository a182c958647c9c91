"""Numbers and their units, as spreadsheets and people write them."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from pcode.errors import InputError

_MISSING = frozenset(["", "-", "--", "–", "—", "?", ".", "na", "n/a", "n.a.", "nan", "null", "<na>", "\\n"])
_TRUTHS = {"true": 1.0, "false": 0.0}
EITHER_WAY = re.compile(r"[-+−]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}([.,'’ \xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_DATE = re.compile(r"\d+[-/.]\w+[-/.]\d+|\d{4}-\d\d$|[^\W\d]{3,9} \d\d?, \d{4}|\d\d? [^\W\d]{3,9} \d{4}")
SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|#+(?=[,;\t][-\d]))")
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
BIT_RATES = {p + unit: size for p, size in _PREFIXES.items() for unit in ("bit/s", "bits/s", "bit", "bps", "b/s")}
DURATIONS = {"h": 3600, "min": 60, "s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "μs": 1e-6, "ns": 1e-9}


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING or bool(SPREADSHEET_ERROR.match(cell))


def parse_number(cell: str) -> float | None:
    """Read a number with a decimal point or comma, a percentage or a fraction. Anything else gives None.

    >>> [parse_number(cell) for cell in ("0,25", "1/4", "25%", "a")]
    [0.25, 0.25, 0.25, None]
    """
    cell = cell.replace("−", "-").replace("．", ".").replace(",", ".")
    top, slash, bottom = cell.partition("/")
    try:
        if cell.endswith("%"):
            return float(cell[:-1]) / 100
        return float(top) / float(bottom) if slash else float(cell)
    except (ValueError, ZeroDivisionError):
        return None


def as_number(cell: str) -> float | None:
    """Read a finite number, which may have thousands marks, or return None. A lone point or comma is the decimal mark.

    >>> [as_number(cell) for cell in ("1,5", "1.234,5", "1 234", "1,234,567", "TRUE", "inf", "1_0")]
    [1.5, 1234.5, 1234.0, 1234567.0, 1.0, None, None]
    """
    try:
        value: float | None = float(cell)
    except ValueError:
        if (grouped := _GROUPED.fullmatch(cell)) and not EITHER_WAY.fullmatch(cell):
            cell = cell.replace(grouped[1], "")
        value = _TRUTHS.get(cell.lower(), parse_number(cell))
    return value if value is not None and math.isfinite(value) and "_" not in cell else None


def is_amount(cell: str) -> bool:
    """Tell whether the cell is meant as a number, even one such as $5 or (0.7) that pcode does not read."""
    return as_number(cell.strip("()$€£¥- \xa0")) is not None


def is_value(cell: str) -> bool:
    """Tell whether the cell holds a number or a date."""
    return is_amount(cell) or bool(_DATE.match(cell))


def holds_values(column: Sequence[str]) -> bool:
    """Tell whether at least half of the filled cells are numbers or dates.

    >>> [holds_values(cells) for cells in (["1", "a", ""], ["1", "a", "b"], ["a", "1", "2"], ["", "?"])]
    [True, False, True, False]
    """
    lead, left = 0, len(column)  # The values lead the words by this many.
    for cell in column:
        lead, left = lead + (0 if is_missing(cell) else 1 if is_value(cell) else -1), left - 1
        if abs(lead) > left:
            return lead > 0
    return not all(map(is_missing, column))


def split_unit(cell: str) -> tuple[str, str]:
    """Split a cell such as `100 Mbit/s` into its number and its unit. Either may be empty."""
    digits = re.match(r"[-+−]?[\d.,．]*(?:['’\s]\d[\d.,]*)*(?:[eE][-+]?\d+)?(?:inf)?", cell)[0]  # type: ignore[index]
    return digits, cell[len(digits) :].strip()


def unit_size(unit: str, units: Mapping[str, float]) -> float | None:
    """Look up a unit in any case, except that a capital B stands for bytes, which are not among the units."""
    return None if re.search("B(ps|/s)", unit) else units.get(unit.casefold()) if unit else 1


def tidy(name: str) -> str:
    """Normalise the case and spacing of a column's name."""
    return " ".join(name.split()).casefold()


def refuse_misspelling(heading: str, known: Iterable[str], source: object) -> None:
    """A column that is left out for a slip of the pen would change the result."""
    if close := difflib.get_close_matches(re.split(r"\s*[(\[]", tidy(heading))[0], known, n=1, cutoff=0.8):
        raise InputError(f"{source}: {heading!r} is unknown. Did you mean {close[0]}? Correct or remove it.")


def is_ambiguous(cell: str, decimal_mark: str) -> bool:
    """Tell whether the cell is like 1,234 in a file with decimal points, or 1.234 in one with decimal commas."""
    return bool((found := EITHER_WAY.fullmatch(cell)) and found[1] != decimal_mark)


def find_decimal_mark(cells: Sequence[str], delimiter: str | None) -> str:
    """Return the mark that more of the unambiguous numbers have, or the point if they tie."""

    def having(mark: str, other: str) -> Iterator[str]:
        for cell in cells:
            is_last = cell.count(mark) == 1 and cell.count(other) < 2 and cell.find(mark) > cell.find(other)
            if is_last and as_number(cell) is not None and not EITHER_WAY.fullmatch(cell):
                yield cell

    commas = len([*having(",", ".")])
    points = len([*islice(having(".", ","), commas + 1)])
    if commas or points:
        return "," if commas > points else "."
    return "," if delimiter == ";" else "."
