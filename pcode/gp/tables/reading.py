"""A table whose columns are asked for by name, and may hold dates and gaps."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pcode.errors import InputError, did_you_mean, log, require
from pcode.gp.tables import dates
from pcode.workloads.data.files.cells import as_number, find_decimal_mark, is_ambiguous, is_amount, is_missing
from pcode.workloads.data.files.layout import content_lines, find_delimiter, split_cells
from pcode.workloads.data.files.opening import whole_text
from pcode.workloads.data.files.table import ROW_NUMBER_NAMES

SURVEYED = 100  # lines that are searched for the header, and cells that decide what a column holds
NUMBERS, DATES, TEXT, NOTHING = "numbers", "dates", "text", "nothing"


class Table:
    """The header is the first line that holds the `wanted` names. Without one, columns are named 1, 2, ..."""

    def __init__(self, path: Path, wanted: Sequence[str], date_format: str | None = None) -> None:
        self.path, self._date_format = path, date_format
        numbers, lines = content_lines(whole_text(path))
        require(lines, f"{path} holds no rows.")
        self._delimiter = _delimiter_of(lines, wanted)
        rows = [split_cells(line, self._delimiter) for line in lines]
        header, start = _find_header(rows, wanted)
        kept = [index for index in range(start, len(rows)) if rows[index] != header]  # joined files repeat it
        require(kept, f"{path} holds no rows below its header.")
        self._rows, self._lines = [rows[index] for index in kept], [numbers[index] for index in kept]
        self.names = header or [str(number + 1) for number in range(_usual_width(self._rows))]
        for row, cells in enumerate(self._rows):
            if len(cells) > len(self.names):
                raise InputError(
                    f"{path}, line {self._lines[row]}: the table has {len(self.names)} columns, but this row has "
                    f"{len(cells)}. Mend the row or the header, or start the line with # if it is a remark."
                )
        surveyed = (cell for cells in _some(self._rows) for cell in cells)
        self._decimal_mark = find_decimal_mark(surveyed, self._delimiter)

    def find(self, name: str, by_number: bool = True) -> int:
        """The column of that name, or with that number from 1."""
        named = [column for column, own in enumerate(self.names) if _tidy(own) == _tidy(name)]
        require(len(named) < 2, f"{self.path} has {len(named)} columns named {name}. Rename all but one.")
        if named or (by_number and name.isdecimal() and 1 <= int(name) <= len(self.names)):
            return named[0] if named else int(name) - 1
        listed = ", ".join(self.names[:30]) + (", ..." if len(self.names) > 30 else "")
        raise InputError(
            f"{self.path} has no column {name}.{did_you_mean(name, self.names)} Its columns are: {listed}."
        )

    def usable(self, besides: Sequence[int]) -> list[int]:
        """The other columns that hold numbers or dates, without the row numbers that pandas and R save."""
        found = []
        for column, name in enumerate(self.names):
            if column in besides or (kind := self.kind(column)) == NOTHING:
                continue
            if kind == TEXT or (column == 0 and _tidy(name) in ROW_NUMBER_NAMES):
                reason = "holds text" if kind == TEXT else "has no name, and is taken for row numbers"
                log.warning("Leaving out column %s of %s, which %s.", name or column + 1, self.path, reason)
            else:
                found.append(column)
        return found

    def kind(self, column: int) -> str:
        cells = _some(self._filled(column)[1])
        if not cells:
            return NOTHING
        amounts = sum(map(is_amount, cells))
        if self._date_format and not np.isnan(self._days(cells, self._date_format)).any():
            return DATES
        if 2 * amounts >= len(cells):  # 19580329 is a date only among its like
            return DATES if all(is_amount(cell) <= bool(dates.forms_of(_whole(cell))) for cell in cells) else NUMBERS
        return DATES if 2 * sum(map(_is_date, cells[::10])) >= len(cells[::10]) else TEXT

    def values(self, column: int, as_dates: bool) -> np.ndarray:
        """Numbers, or days since 1970. NaN marks a gap."""
        rows, cells = self._filled(column)
        values = np.full(len(self._rows), np.nan)
        if cells:
            values[rows] = (self._dates if as_dates else self._numbers)(column, rows, cells)
        return values

    def lines(self, rows: np.ndarray) -> str:
        """Where some rows are, for a notice."""
        numbers = [str(self._lines[row]) for row in rows[:5]]
        return f"line{'s' * (len(rows) > 1)} {', '.join(numbers)}{', ...' * (len(rows) > 5)}"

    def _filled(self, column: int) -> tuple[list[int], list[str]]:
        rows = [row for row, cells in enumerate(self._rows) if column < len(cells) and not is_missing(cells[column])]
        return rows, [self._rows[row][column] for row in rows]

    def _numbers(self, column: int, rows: list[int], cells: list[str]) -> list[float]:
        values = []
        for row, cell in zip(rows, cells, strict=True):
            if (value := as_number(cell)) is None:
                raise self._fault(row, column, f"'{cell[:40]}' is not a number. Mend it, or leave the cell empty")
            if is_ambiguous(cell, self._decimal_mark):
                raise self._fault(row, column, f"'{cell}' may be thousands or a decimal. Write no thousands mark")
            values.append(value)
        return values

    def _dates(self, column: int, rows: list[int], cells: list[str]) -> np.ndarray:
        if self._date_format:
            forms = [self._date_format]
        else:
            cells = list(map(_whole, cells))
            forms = list(dict.fromkeys(form for cell in _some(cells)[::10] for form in dates.forms_of(cell)))
        readings = {form: self._days(cells, form) for form in forms}
        sound = {form: days for form, days in readings.items() if not np.isnan(days).any()}
        if not sound:
            failed = min(map(np.isnan, readings.values()), key=np.sum, default=np.ones(1))
            row, cell = rows[failed.argmax()], cells[failed.argmax()][:40]
            if dates.lacks_century(cell) and not self._date_format:
                raise self._fault(row, column, f"'{cell}' has no century. Write it, or give --date_format, with %y")
            like = f"the form {self._date_format}" if self._date_format else "a known form, the same in every row"
            raise self._fault(row, column, f"'{cell}' is not a date in {like}. Mend it, or set --date_format")
        first, *others = sound.values()
        for other in others:
            if (place := (first != other).argmax()) or first[0] != other[0]:
                choices = " or ".join(f"--date_format '{form}'" for form in sound)
                raise self._fault(rows[place], column, f"'{cells[place]}' can be read in two ways. Give {choices}")
        return first

    def _days(self, cells: list[str], form: str) -> np.ndarray:
        try:
            return dates.as_days(cells, form)
        except (ValueError, re.error) as error:
            raise InputError(f"--date_format {form} is not valid ({error}). Write one such as %d/%m/%Y.") from None

    def _fault(self, row: int, column: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self._lines[row]}, column {column + 1} ({self.names[column]}): {cause}.")


def _delimiter_of(lines: list[str], wanted: Sequence[str]) -> str | None:
    found = find_delimiter(_some(lines[len(lines) // 2 :]))
    if len(wanted) == 1 and any(_tidy(line.strip('" ')) == _tidy(wanted[0]) for line in lines[:SURVEYED]):
        last = lines[-1].strip('" ')
        if as_number(last) is not None or _is_date(last):
            return "\0"  # a lone column, whose commas and spaces separate nothing
    return found


def _find_header(rows: list[list[str]], wanted: Sequence[str]) -> tuple[list[str] | None, int]:
    """The header if there is one, and where the rows below it start."""
    top, width = rows[:SURVEYED], _usual_width(rows[len(rows) // 2 :])
    names = {_tidy(name) for name in wanted if not name.isdecimal()}
    start = next((index for index, cells in enumerate(top) if _is_row(cells, width)), len(top))
    wide = [index for index, cells in enumerate(top) if len(cells) >= width]
    named = [index for index, cells in enumerate(top) if names and names <= set(map(_tidy, cells))]
    above = [index for index in named if index in wide] or named[-1:] or [index for index in wide if index < start]
    if not above:
        return None, start
    return top[above[0]], start if above[0] < start < len(top) and _are_words(top[above[0] : start]) else above[0] + 1


def _is_row(cells: list[str], width: int) -> bool:
    """Whether a line is part of the data rather than a title or a header."""
    filled = [cell for cell in cells if not is_missing(cell)]
    values = sum(is_amount(cell) or _is_date(cell) for cell in filled)
    return values > 0 and (values == len(filled) or len(cells) >= width)


def _are_words(rows: list[list[str]]) -> bool:
    """Whether the lines can be skipped with the header, as one of units can."""
    return not any(cell[:1].isdigit() for cells in rows[1:] for cell in cells)


def _is_date(cell: str) -> bool:
    return bool(dates.forms_of(cell)) or dates.lacks_century(cell)


def _usual_width(rows: list[list[str]]) -> int:
    """The widest of the common widths, since gaps at the end shorten a row."""
    widths = Counter(map(len, rows))
    return max(width for width, count in widths.items() if 10 * count >= max(widths.values()))


def _some(items: list) -> list:
    return items[:: -(-len(items) // SURVEYED) or 1]


def _whole(cell: str) -> str:
    """A date such as 19580329 that a spreadsheet took for a number, without its decimals and thousands marks."""
    return re.sub(r"^(\d\d)\W?(\d{3})\W?(\d{3})([.,]0+)?$", r"\1\2\3", cell)


def _tidy(name: str) -> str:
    return " ".join(name.split()).casefold()
