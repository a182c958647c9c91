"""Where the samples are in a delimited file: its delimiter, its header and the rows below."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pcode.errors import InputError
from pcode.workloads.data.files.cells import SPREADSHEET_ERROR, as_number, find_decimal_mark, is_amount, is_missing
from pcode.workloads.data.files.opening import whole_text

SURVEYED = 100  # rows that decide the delimiter, the width and which columns hold numbers
_COMMENT = re.compile(r'"?#|%(\s|%|$)|//|"?sep=.?"?$')
_END_COMMENT = re.compile(r'\s+#(?!\d)[^"]*$')
_QUOTED = re.compile(r'"[^"]*"')
_FILLER = ' \t,;|"\xa0'


@dataclass(frozen=True)
class Layout:
    path: Path
    rows: list[str]
    line_numbers: list[int]  # of the rows, from 1
    delimiter: str | None  # None for runs of spaces
    decimal_mark: str
    names: list[str] | None  # from the header
    numeric: list[bool]  # for each column, whether it mostly holds numbers
    blank: list[bool]  # for each column, whether it has no name and seems to hold nothing


def find_layout(path: Path) -> Layout:
    numbers, lines = content_lines(whole_text(path))
    if not lines:
        raise InputError(f"{path} holds no samples.")
    lower_half = lines[len(lines) // 2 :]  # clear of titles and headers
    surveyed = lower_half[:: -(-len(lower_half) // SURVEYED)]
    delimiter = find_delimiter(surveyed)
    if delimiter:
        lines = [line.rstrip(delimiter + " ") for line in lines]
    survey = [split_cells(line, delimiter) for line in surveyed]
    widths = Counter(map(len, survey))
    width = max(widths, key=lambda count: (widths[count], count))
    columns = list(zip(*(cells for cells in survey if len(cells) == width), strict=True))
    numeric = [_mostly_numbers(column) for column in columns]
    if not any(numeric):
        raise InputError(f"{path} has no column of numbers. Features must be numbers, a row for each sample.")
    start, header = _find_start(lines, delimiter, numeric, columns)
    names = None
    if header is not None:
        names = split_cells(lines[header], delimiter)
        _check_header(names, width, f"{path}, line {numbers[header]}")
        kept = [index for index in range(start, len(lines)) if lines[index] != lines[header]]  # joined files repeat it
    else:
        kept = list(range(start, len(lines)))
        if kept and width > 4 and split_cells(lines[start], delimiter)[:-1] == [str(n) for n in range(width - 1)]:
            raise InputError(
                f"{path}, line {numbers[start]}: 0, 1, 2, ... may be a header or a sample. "
                "Remove the line if it is a header, or put a header of words above it."
            )
    blank = [not any(column) and not (names and names[index]) for index, column in enumerate(columns)]
    mark = find_decimal_mark((cell for column in columns for cell in column), delimiter)
    return Layout(path, [lines[i] for i in kept], [numbers[i] for i in kept], delimiter, mark, names, numeric, blank)


def split_cells(line: str, delimiter: str | None) -> list[str]:
    """Without surrounding spaces and quotes, and without empty cells at the end."""
    if '"' in line and len(line) < csv.field_size_limit():
        spaced = line if delimiter else " ".join(line.split())
        cells = next(csv.reader([spaced], delimiter=delimiter or " ", skipinitialspace=True))
    else:
        cells = line.split(delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def content_lines(text: str) -> tuple[list[int], list[str]]:
    """The lines that are neither blank nor comments, and their numbers."""
    numbers: list[int] = []
    lines: list[str] = []
    source = text.replace("\ufeff", "").replace("\u200b", "").split("\n")
    for index, line in enumerate(source):
        start = line.lstrip()
        if not start.lstrip(_FILLER) or (_COMMENT.match(start) and not SPREADSHEET_ERROR.match(start.lstrip('"'))):
            continue
        if line.count('"') % 2 and index + 1 < len(source) and source[index + 1].count('"') % 2:
            line, source[index + 1] = f"{line} {source[index + 1]}", ""  # a cell that wraps, as headers do
        if "#" in line and not SPREADSHEET_ERROR.search(line):
            line = _END_COMMENT.sub("", line)
        numbers.append(index + 1)
        lines.append(line)
    return numbers, lines


def find_delimiter(lines: list[str]) -> str | None:
    bare = [_QUOTED.sub("q", line).strip() for line in lines]
    found = next((mark for mark in ";\t|," if 2 * sum(mark in line for line in bare) > len(bare)), None)
    spaced = all(re.search(r"\d +[-+]?\d", line) for line in bare)
    if found == "," and spaced and all(as_number(word) is not None for line in bare for word in line.split()[:-1]):
        return None  # 1,5 2,5: the commas are decimal marks
    return found


def _mostly_numbers(column: tuple[str, ...]) -> bool:
    filled = [cell for cell in column if not is_missing(cell)]
    return bool(filled) and 2 * sum(map(is_amount, filled)) >= len(filled)


def _find_start(
    lines: list[str], delimiter: str | None, numeric: list[bool], columns: list[tuple[str, ...]]
) -> tuple[int, int | None]:
    """The first row, and the header if there is one. A damaged first row must not pass for a title or a header."""
    above: list[list[str]] = []
    for line in lines:
        cells = split_cells(line, delimiter)
        sound = len(cells) >= len(numeric) and all(
            as_number(cell) is not None for cell, wanted in zip(cells, numeric, strict=False) if wanted
        )
        if sound and not _numbers_the_columns(cells, columns):
            break
        above.append(cells)

    def is_wording(cells: list[str]) -> bool:
        if _numbers_the_columns(cells, columns):
            return True
        recurring = [cell in column for cell, column in zip(cells, columns, strict=False) if cell]
        shares_a_label = any(recurring) and not all(recurring)  # a header may recur as a whole
        no_numbers = all(as_number(cell) is None for cell in cells)
        return no_numbers and not all(map(is_missing, cells)) and not shares_a_label

    wordings = [index for index, cells in enumerate(above) if is_wording(cells)]
    headers = [index for index in wordings if sum(map(bool, above[index])) > 1]
    if headers:
        whole = [index for index in headers if len(above[index]) == len(numeric)]
        return wordings[-1] + 1, (whole or headers)[-1]
    return next((index for index in range(len(above)) if index not in wordings), len(above)), None


def _numbers_the_columns(cells: list[str], columns: list[tuple[str, ...]]) -> bool:
    """Whether this is the header 0,1,2,... that pandas gives an array, above columns of fractions."""
    skipped = int(cells[:1] == [""])
    count = len(cells) - skipped - 1  # the target may have a name of its own
    counting = count >= 2 and cells[skipped:-1] == [str(number) for number in range(count)]
    if not counting or (cells[-1] != str(count) and as_number(cells[-1]) is not None):
        return False
    return all(not cell.lstrip("-").isdigit() for column in columns[skipped:-1] for cell in column)


def _check_header(names: list[str], width: int, place: str) -> None:
    if len(names) != width:
        raise InputError(
            f"{place}: the header names {len(names)} columns, but most rows have {width} cells. "
            "Name and fill every column, or start this line with # if it is a title."
        )
