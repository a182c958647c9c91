"""Where a table's rows begin, below any titles and header. A line that could be a sample is never skipped."""

import re
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from pcode.tables.cells import as_number, holds_values, is_missing, is_value
from pcode.tables.lines import SURVEYED

Cells = list[str]
Columns = Sequence[Sequence[str]]  # some cells of each, from the lower half of the table
_UNIT = re.compile(r"[(\[].*[)\]]|\D*[/%°²³$€£]\D*|[^\W\d]{1,3}|\w?bps|(second|minute|hour|day|year|gram|unit)s")


class HeaderPosition(NamedTuple):
    """These are places among the first rows. A line between the header and the first sample holds units."""

    header: int | None
    start: int
    is_doubtful: bool = False  # whether the first sample may be a header instead


def find_header(rows: list[Cells], columns: Columns, is_header: Callable[[Cells], bool] | None) -> HeaderPosition:
    numeric = [column for column, cells in enumerate(columns) if holds_values(cells)]
    start = next((place for place, cells in enumerate(rows) if _may_be_sample(cells, columns, numeric)), len(rows))
    sound = next((place for place, cells in enumerate(rows) if _is_sound(cells, len(columns), numeric)), len(rows))
    named = [place for place, cells in enumerate(rows[: sound + 1]) if is_header and is_header(cells)]
    worded = [
        place
        for place, cells in enumerate(rows[: max(start, sound)])
        if _names_columns(cells, len(columns), numeric) and (place < start or _is_plain_header(cells, columns, numeric))
    ]
    start = max([start, *(place + 1 for place in worded)])
    if not named and start < len(rows):
        if not numeric:  # among words alone, a header is known by having none of their values
            others = [cells for cells in rows[start:] if cells != rows[start]]  # joined files repeat their header
            recurs = [cell in below for cell, below in zip(rows[start], zip_longest(*others), strict=False)]
            return HeaderPosition(None, start, not all(recurs)) if any(recurs) else HeaderPosition(start, start + 1)
        if not any(len(rows[place]) == len(columns) for place in worded):  # at most a title is above
            is_ordered, is_apart = _signs_of_header(rows[start], rows[start + 1 : start + SURVEYED], numeric)
            if is_ordered and is_apart:
                return HeaderPosition(start, start + 1)
            if is_ordered or is_apart:
                return HeaderPosition(None, start, is_doubtful=True)
    if not (headers := named or worded):
        return HeaderPosition(None, start)
    header = ([place for place in headers if len(rows[place]) == len(columns)] or headers)[-1]
    if header - 1 in headers and len(rows[header - 1]) == len(columns):
        is_damaged_row = len({rows[header][column] for column in numeric}) < 2
        header -= is_damaged_row or _holds_units(rows[header], numeric)
    has_units = header + 1 < len(rows) and _holds_units(rows[header + 1], numeric)
    return HeaderPosition(header, header + 1 + has_units)


def _may_be_sample(cells: Cells, columns: Columns, numeric: list[int]) -> bool:
    """Tell whether a line could be a sample, even a damaged one, rather than a title or a header of words."""
    recurs = [cell in column for cell, column in zip(cells, columns, strict=False) if cell]
    if not numeric:
        return len(cells) >= len(columns) or any(recurs)
    if all(map(is_missing, cells)) or (any(recurs) and not all(recurs)):  # joined files repeat a header as a whole
        return True
    is_short = len(cells) < min(3, len(columns)) and not is_value(cells[0])
    if is_short and (0 in numeric or len(cells) == 1 or cells[0].endswith(":")):
        return False  # a title such as Exported,2024
    numbers = [cells[column] for column in numeric if column < len(cells)]
    if len(numbers) == 1 and re.match(r"[-\d.,]+ \w{1,3}$", numbers[0]):
        return True  # an amount such as 5 kg
    return any(is_value(cell.lstrip("<>~≈")) for cell in numbers) or (
        len(cells) >= len(columns) and all(map(is_missing, numbers))
    )


def _is_sound(cells: Cells, width: int, numeric: list[int]) -> bool:
    filled = [cells[column] for column in numeric if column < len(cells) and not is_missing(cells[column])]
    return len(cells) >= width and bool(filled) and all(map(is_value, filled))


def _is_plain_header(cells: Cells, columns: Columns, numeric: list[int]) -> bool:
    """No sample has a different word above each of several columns of numbers, so what is above this is a title."""
    words = {cells[column] for column in numeric if column < len(cells) and re.match(r"[^\W\d]", cells[column])}
    return len(cells) == len(columns) and len(words) == len(numeric) > 1 and not any(map(is_missing, words))


def _names_columns(cells: Cells, width: int, numeric: list[int]) -> bool:
    return bool(numeric) and sum(map(bool, cells)) > (width > 1) and not is_value(cells[-1])


def _holds_units(cells: Cells, numeric: list[int]) -> bool:
    filled = {column: cell for column, cell in enumerate(cells) if not is_missing(cell)}
    of_numbers = set(numeric)
    is_rule = all(re.fullmatch(":?---+:?", cell) for cell in filled.values())  # as in Markdown
    return bool(filled) and all(
        is_rule or (_UNIT.fullmatch(cell) and not is_value(cell) and (column in of_numbers or cell[0] in "(["))
        for column, cell in filled.items()
    )


def _signs_of_header(cells: Cells, below: list[Cells], numeric: list[int]) -> tuple[bool, bool]:
    """Tell whether a row's numbers run as headings do (years, wavelengths), and whether they are unlike those below."""
    if counts_columns(cells):
        has_whole = any(cell.lstrip("-").isdigit() for row in below for cell in row[:-1])
        is_range = 2 * sum(_runs_as_headings(np.array([*map(as_number, row)], float), 1) for row in below) > len(below)
        return not (is_range and cells[0]), not cells[0] or not has_whole
    places = [column for column in numeric if column < len(cells) and as_number(cells[column]) is not None]
    below = [row for row in below if len(row) == len(cells)]
    if not places or not below:
        return False, False
    first, *others = table = np.array([[as_number(row[place]) for place in places] for row in [cells, *below]], float)
    is_ordered = _runs_as_headings(first) and 2 * sum(map(_runs_as_headings, others)) < len(others)
    low, high = np.fmin.reduce(table[1:]), np.fmax.reduce(table[1:])
    is_far = len(below) >= 5 and (np.maximum(low - first, first - high) > high - low).all()
    if len(places) == 1:
        return False, is_far and _are_years(first)
    is_whole_alone = all(cells[place].isdecimal() for place in places) and (table[1:] % 1 > 0).mean() > 0.7
    is_rising = is_ordered or _runs_as_headings(first, 2)
    return is_ordered, (is_far and len({*first}) == len(first)) or (is_rising and is_whole_alone)


def _are_years(numbers: np.ndarray) -> bool:
    return bool(((numbers >= 1800) & (numbers <= 2100) & (numbers % 1 == 0)).all())


def _runs_as_headings(numbers: np.ndarray, even_steps: int = 3) -> bool:
    """Tell whether the numbers rise or fall throughout, and are years, or evenly spaced, or many."""
    steps = np.diff(numbers)
    is_even = len(steps) >= even_steps and np.allclose(steps, steps[0])
    return bool(((steps > 0).all() or (steps < 0).all()) and (_are_years(numbers) or is_even or len(steps) > 7))


def counts_columns(cells: Cells) -> bool:
    """Tell whether this may be the header 0,1,2,... that pandas gives an array. The target may have its own name."""
    *counted, last = cells[cells[:1] == [""] :] or [""]
    is_counting = len(counted) >= 2 and counted == [str(number) for number in range(len(counted))]
    return is_counting and (last == str(len(counted)) or as_number(last) is None)
