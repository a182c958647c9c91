"""From text to lines of cells: comments, the separator and quotes."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from pcode.tables.cells import SPREADSHEET_ERROR, as_number, is_amount

SURVEYED = 100  # lines or cells that decide what all are
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]|\x1b\\[[0-9;]*m")  # left by pasting, and by joining files
_COMMENT = re.compile(r'"?#|%(\s|%|$)|//|```|"?sep=.?"?$')
_ROW_START = re.compile(r'["-]?(?!sep=)[^\W_]')
_END_COMMENT = re.compile(r'\s+#(?!\d)[^"]*$')
_FILLER = ' \t,;|"\xa0'


@dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]


def content_lines(text: str, keeps_empty_rows: bool = False) -> tuple[dict[int, str], dict[int, str]]:
    """Return the lines with content and the comments, by line number. An empty row has only separators."""
    content, comments = {}, {}
    source = (text if text.isascii() and "\x1b" not in text else _INVISIBLE.sub("", text)).split("\n")
    for number, line in enumerate(source, 1):
        if _ROW_START.match(line) and "#" not in line and not line.count('"') % 2:
            content[number] = line
        elif not line.strip(" \xa0" if keeps_empty_rows else _FILLER):
            continue
        elif _COMMENT.match(start := line.lstrip()) and not SPREADSHEET_ERROR.match(start.lstrip('"')):
            comments[number] = start
        else:
            if line.count('"') % 2 and number < len(source) and source[number].count('"') % 2:
                line, source[number] = f"{line} {source[number]}", ""  # a cell that wraps, as headers do
            content[number] = line if SPREADSHEET_ERROR.search(line) else _END_COMMENT.sub("", line)
    return content, comments


def find_separator(lines: Sequence[str]) -> str | None:
    """Have CleverCSV choose among the marks that most rows hold. None stands for any run of spaces and tabs."""
    sample = [re.sub(r'"[^"]*"', "q", line[:2000]).strip(" ") for line in some(lines)]
    rows = sample[len(sample) // 2 :]  # these are clear of titles
    marks = [mark for mark in ";\t,|" if 2 * sum(mark in row for row in rows) > len(rows)]
    # The library favours many cells, and so would split a|b|c|d even where that leaves no number whole.
    marks = [mark for mark in marks if any(map(is_amount, rows[-1].split(mark)))] or marks
    if len(marks) > 1:
        from clevercsv import Detector  # it is slow to import, and most files leave no choice

        dialect = Detector().detect("\n".join(sample), delimiters=marks, method="consistency")
        marks = [dialect.delimiter] if dialect and dialect.delimiter else marks
    return marks[0] if marks and not _is_spaced(sample, rows, marks[0]) else None


def _is_spaced(sample: list[str], rows: list[str], mark: str) -> bool:
    """Tell whether spaces part the cells as well as tabs, or in spite of another mark, as in `1,5 2,5`."""
    if mark != "\t":
        words = [word for row in rows for word in row.split() if mark in word]
        if all(re.fullmatch(r"[^\W\d]\D*[^\W\d]", word) for word in words):  # the mark only ever joins words
            return all(sum(map(is_amount, row.split())) > 1 for row in rows)
        return all(is_amount(word) or word.replace(mark, "").isalpha() for word in words) and all(
            map(_has_spaced_numbers, rows)
        )
    widths = {len(row.split()) for row in rows}
    if len(widths) > 1 and any(as_number(word) is None for row in rows for word in row.split()):
        return False
    cells = (cell.strip() for line in sample for cell in line.split("\t"))
    return any("\t" not in row and " " in row for row in rows) or any(
        re.match(r"[-+.\d]", cell) and _has_spaced_numbers(cell) and as_number(cell) is None for cell in cells
    )


def _has_spaced_numbers(text: str) -> bool:
    return any(None not in pair for pair in pairwise(map(as_number, text.split())))


def split_cells(line: str, separator: str | None, keeps_empty_end: bool = False) -> list[str]:
    """Split a line, and strip the spaces and quotes from its cells."""
    if '"' in line and len(line) < csv.field_size_limit():
        spaced = line if separator else " ".join(line.split())
        cells = next(csv.reader([spaced], delimiter=separator or " ", skipinitialspace=True))
    else:
        cells = line.split(separator)
    cells = list(map(str.strip, cells))
    while cells and not cells[-1] and not keeps_empty_end:
        cells.pop()
    return cells


def join_units(cells: list[str]) -> list[str]:
    """Rejoin the headings, such as `latency (ms)`, that were split at a space."""
    return re.sub(r"(?<=\w)\0(?=[(\[])", " ", "\0".join(cells)).split("\0")


def lines_of(text: str) -> list[Line]:
    """Split a text whose rows may differ in length, as a graph's do. Among tabs, a line may have spaces instead."""
    content = content_lines(re.sub(r"(?m)^%.*|[ \t]#\d.*", "", text))[0]
    separator = find_separator(list(content.values()))
    return [
        Line(number, split_cells(line, None if separator == "\t" and "\t" not in line else separator))
        for number, line in content.items()
    ]


def some(items: Sequence) -> Sequence:
    """Take an evenly spaced sample."""
    return items[:: -(-len(items) // SURVEYED) or 1]
