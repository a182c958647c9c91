"""Files with a row for each rating: user, item, rating and time, as MovieLens publishes them and people save them."""

import io
import re
import warnings
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcode.errors import InputError, require
from pcode.textfile import Line, split_cells
from pcode.workloads.data.files.cells import as_number, is_amount, is_missing
from pcode.workloads.data.files.opening import whole_text

HEADINGS = {"user": "user|^uid$", "item": "item|movie|^iid$", "rating": "rating|score|stars", "time": "time|date"}
SURVEYED = 1000  # rows that decide whether ids are numbers or names
_PLAIN_ROW = np.dtype([("user", "i8"), ("item", "i8"), ("rating", "f8"), ("time", "i8")])
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([.,])\d{3}(?:\1\d{3})+|(?:['’ \xa0\u202f]\d{3})+)")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+")
_DECIMAL = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d{1,2})?")


class RatingTable(NamedTuple):
    users: np.ndarray  # ids as in the file: whole numbers or names
    items: np.ndarray
    ratings: np.ndarray
    times: np.ndarray


def read_rating_table(path: Path) -> RatingTable:
    text = whole_text(path).replace("::", "\t")
    return _read_plain(text, path) or _read_cells(split_cells(text, path), path)


def _read_plain(text: str, path: Path) -> RatingTable | None:
    """NumPy's reading of a file as it is published, or None if any line needs a closer look."""
    first, _, rest = text.partition("\n")
    delimiter = "\t" if "\t" in first else ","
    header = Line(1, first.split(delimiter))
    if len(header.cells) != len(HEADINGS) or not rest.strip():
        return None
    has_header = all(
        re.search(words, cell.lower()) for words, cell in zip(HEADINGS.values(), header.cells, strict=True)
    )
    try:
        with warnings.catch_warnings(action="error", category=DeprecationWarning):  # or NumPy 2.0 reads 2.5 as 2
            rows = np.loadtxt(io.StringIO(rest if has_header else text), _PLAIN_ROW, None, delimiter, ndmin=1)
    except (ValueError, OverflowError):
        return None
    is_sound = np.isfinite(rows["rating"]).all() and min(rows["user"].min(), rows["item"].min()) >= 0
    return RatingTable(*(rows[name] for name in HEADINGS)) if is_sound else None


def _read_cells(lines: list[Line], path: Path) -> RatingTable:
    header, start = _find_header(lines)
    require(lines[start:], f"{path} holds no ratings. Each row must give a user, an item, a rating and a time.")
    rows = [line for line in lines[start:] if not header or line.cells != header.cells]  # joined files repeat it
    width = len(header.cells) if header else len(HEADINGS)
    columns = _columns_named(header, path) if header else dict(zip(HEADINGS, range(width), strict=True))
    for row in rows:
        if not max(columns.values()) < len(row.cells) <= width:
            layout = ", ".join(header.cells if header else HEADINGS)
            raise InputError(
                f"{path}, line {row.number}: expected {width} cells ({layout}), but found {len(row.cells)}. "
                "Mend the row, or start it with # if it is a remark."
            )
    return RatingTable(*(_column(rows, columns[name], name, path) for name in HEADINGS))


def _find_header(lines: list[Line]) -> tuple[Line | None, int]:
    """The header, if there is one, and the place of the first row. Titles may stand above both."""
    wordings = list(takewhile(_is_wording, lines))
    for place, line in enumerate(wordings):
        if sum(bool(re.search("|".join(HEADINGS.values()), cell.lower())) for cell in line.cells) >= 3:
            return line, place + 1
    return next((line for line in reversed(wordings) if len(line.cells) >= len(HEADINGS)), None), len(wordings)


def _is_wording(line: Line) -> bool:
    """A title or a header. A damaged first row must not pass for one."""
    values = [is_amount(cell) or bool(_DATE.match(cell)) for cell in line.cells if not is_missing(cell)]
    return bool(values) and not values[0] and sum(values) < (2 if len(line.cells) < 3 else 1)


def _columns_named(header: Line, path: Path) -> dict[str, int]:
    """By their headings, in any order and among others. Unknown headings are taken in the usual order."""
    columns: dict[str, int] = {}
    for name in ("time", "rating", "user", "item"):  # so that "rating date" is a time and "user rating" a rating
        free = {place: cell.lower() for place, cell in enumerate(header.cells) if place not in columns.values()}
        found = [place for place, cell in free.items() if re.search(HEADINGS[name], cell)]
        found = [place for place in found if re.search(r"id\b", free[place])] or found
        require(len(found) < 2, f"{path}, line {header.number}: several columns may hold the {name}. Keep one.")
        columns |= dict.fromkeys([name], found[0]) if found else {}
    unnamed = [name for name in HEADINGS if name not in columns]
    unknown = [place for place, cell in enumerate(header.cells) if cell and place not in columns.values()]
    if unnamed and (len(header.cells) != len(HEADINGS) or len(unknown) != len(unnamed)):
        raise InputError(
            f"{path}, line {header.number}: no column is headed {unnamed[0]}. "
            "The header must name the user, item, rating and time columns."
        )
    return columns | dict(zip(unnamed, unknown, strict=False))


def _column(rows: list[Line], place: int, name: str, path: Path) -> np.ndarray:
    read: Callable[[str], Any] = {"rating": _rating, "time": _time}.get(name, _id)
    surveyed = [row.cells[place] for row in rows[:: -(-len(rows) // SURVEYED)]]
    numbers = sum(map(is_amount, surveyed))
    if read is _id and 2 * numbers < len(surveyed):
        read = str
    values = []
    for row in rows:
        cell = row.cells[place]
        try:
            if is_missing(cell):
                raise ValueError("is missing. Fill it in, or remove the row")
            values.append(read(cell))
        except ValueError as error:
            shown = f" '{cell[:40]}'" if cell else ""
            raise InputError(f"{path}, line {row.number}: the {name}{shown} {error}.") from None
    return np.array(values)


def _rating(cell: str) -> float:
    if (value := as_number(cell)) is None or "/" in cell or "%" in cell:
        raise ValueError("is not a plain number. Mend it, or remove the row")
    return value


def _id(cell: str) -> int:
    value = _exact(cell)
    if value is None or not 0 <= value < 2**63 or value % 1:
        raise ValueError("is not a whole number from 0 up, as the other ids are. Mend it, or remove the row")
    return int(value)


def _time(cell: str) -> float:
    if (value := _exact(cell)) is not None:
        return int(value) if -(2**63) < value < 2**63 and not value % 1 else float(value)
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise ValueError("is neither a number nor a date such as 1997-12-04 15:55:49. Write it as one") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _exact(cell: str) -> int | Decimal | None:
    """A number of which every digit counts."""
    if cell.isdecimal() and len(cell) < 19:
        return int(cell)
    if _GROUPED.fullmatch(cell):
        return Decimal(re.sub(r"\D", "", cell))
    if _EITHER_WAY.fullmatch(cell):
        raise ValueError("may hold a decimal mark or a thousands mark. Write it without either")
    if not _DECIMAL.fullmatch(cell):
        return None
    value = Decimal(cell.replace(",", "."))
    if int(value.as_tuple().exponent) > 0:
        raise ValueError("has been rounded, as spreadsheets do. Save the column with all its digits")
    return value
