"""Numbers as spreadsheets and people write them."""

import math
import re
from collections.abc import Iterable

_MISSING = frozenset(["", "-", "--", "–", "—", "?", ".", "na", "n/a", "n.a.", "nan", "null", "<na>", "\\n"])
_TRUTHS = {"true": 1.0, "false": 0.0}
_EITHER_WAY = re.compile(r"[-+−]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}([.,'’ \xa0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_DATE = re.compile(r"\d+[-/.]\w+[-/.]\d+|\d{4}-\d\d$|[^\W\d]{3,9} \d\d?, \d{4}|\d\d? [^\W\d]{3,9} \d{4}")
SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|#+(?=[,;\t][-\d]))")


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING or bool(SPREADSHEET_ERROR.match(cell))


def parse_number(cell: str) -> float | None:
    """A number with a decimal point or comma, a percentage or a fraction; None for anything else.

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
    """A finite number, or None. A lone point or comma is the decimal mark.

    >>> [as_number(cell) for cell in ("1,5", "1.234,5", "1 234", "1,234,567", "TRUE", "inf", "1_0")]
    [1.5, 1234.5, 1234.0, 1234567.0, 1.0, None, None]
    """
    if (grouped := _GROUPED.fullmatch(cell)) and not _EITHER_WAY.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    value = _TRUTHS.get(cell.lower(), parse_number(cell))
    return value if value is not None and math.isfinite(value) and "_" not in cell else None


def is_amount(cell: str) -> bool:
    """Whether the cell is meant as a number, even one such as $5 or (0.7) that must be rewritten to be read."""
    return as_number(cell.strip("()$€£¥- \xa0")) is not None


def is_value(cell: str) -> bool:
    """A number or a date, which no header holds."""
    return is_amount(cell) or bool(_DATE.match(cell))


def tidy(name: str) -> str:
    """What the spellings of a column's name share."""
    return " ".join(name.split()).casefold()


def is_ambiguous(cell: str, decimal_mark: str) -> bool:
    """Whether the cell is like 1,234 in a file with decimal points, or 1.234 in one with decimal commas."""
    return bool((found := _EITHER_WAY.fullmatch(cell)) and found[1] != decimal_mark)


def find_decimal_mark(cells: Iterable[str], delimiter: str | None) -> str:
    marked = [cell for cell in cells if ("," in cell or "." in cell) and as_number(cell) is not None]
    plain = [cell for cell in marked if not _EITHER_WAY.fullmatch(cell) and cell.count(",") < 2 > cell.count(".")]
    commas = sum(cell.rfind(",") > cell.rfind(".") for cell in plain)
    if plain:
        return "," if 2 * commas > len(plain) else "."
    return "," if delimiter == ";" else "."
