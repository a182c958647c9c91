"""From text to lines of cells: comments, the separator and quotes."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pcode.tables.cells import SPREADSHEET_ERROR, as_number

SURVEYED = 100  # lines or cells that decide what all are
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]|\x1b\\[[0-9;]*m")  # left by pasting, and by joining files
_COMMENT = re.compile(r'"?#|%(\s|%|$)|//|```|"?sep=.?"?$')
_END_COMMENT = re.compile(r'\s+#(?!\d)[^"]*$')
_FILLER = ' \t,;|"\xa0'


@dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]


def content_lines(text: str, keeps_empty_rows: bool = False) -> tuple[dict[int, str], dict[int, str]]:
    """By line number: those that hold something, and the comments. An empty row has nothing but separators."""
    content, comments = {}, {}
    source = (text if text.isascii() and "\x1b" not in text else _INVISIBLE.sub("", text)).split("\n")
    for number, line in enumerate(source, 1):
        if line[:1].isalnum() and "#" not in line and '"' not in line and not line.startswith("sep="):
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
    """None stands for runs of spaces. It goes by the lower half, which is clear of titles and headers."""
    bare = [re.sub(r'"[^"]*"', "q", line).strip() for line in some(lines[len(lines) // 2 :])]
    found = next((mark for mark in ";\t|," if 2 * sum(mark in line for line in bare) > len(bare)), None)
    is_spaced = all(re.search(r"\d +[-+]?\d", line) for line in bare)
    if found == "," and is_spaced and all(as_number(word) is not None for line in bare for word in line.split()[:-1]):
        return None  # 1,5 2,5: the commas are decimal marks
    return found


def split_cells(line: str, separator: str | None) -> list[str]:
    """Without surrounding spaces and quotes, and without empty cells at the end."""
    if '"' in line and len(line) < csv.field_size_limit():
        spaced = line if separator else " ".join(line.split())
        cells = next(csv.reader([spaced], delimiter=separator or " ", skipinitialspace=True))
    else:
        cells = line.split(separator)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def lines_of(text: str) -> list[Line]:
    """For graphs, whose rows may differ in length."""
    content = content_lines(re.sub(r"(?m)^%.*|[ \t]#\d.*", "", text))[0]
    separator = find_separator(list(content.values()))
    return [Line(number, split_cells(line, separator)) for number, line in content.items()]


def some(items: Sequence) -> Sequence:
    return items[:: -(-len(items) // SURVEYED) or 1]
