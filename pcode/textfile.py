"""Text files as people save them: any usual encoding, line ending and delimiter."""

import codecs
import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcode.errors import InputError, require

_MARKS = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]|\x1b\\[[0-9;]*m")  # left by pasting, and by joining files
# A spreadsheet's error cell, such as #N/A or #DIV/0!, starts no comment.
_COMMENT = re.compile(r'(^"?|\s)#(?!N/A|[A-Z/0]+[!?]).*|^(%|//|```).*|^sep=.$')


def read_text(path: Path, most_bytes: int | None = None) -> str:
    try:
        with path.open("rb") as file:  # a pipe has no size to ask for beforehand
            raw = file.read(-1 if most_bytes is None else most_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if most_bytes is not None and len(raw) > most_bytes:
        raise InputError(f"{path} is larger than {most_bytes:,} bytes, which is the limit for such a file.")
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")  # what Windows calls ANSI
    if "\0" in text:
        raise InputError(f"{path} is not a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


@dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]


def number_columns(
    path: Path, names: Sequence[str], keeps_empty_rows: bool
) -> tuple[list[int], dict[str, np.ndarray], list[str]]:
    """Each row's line number, the columns that have these names, and the other names. An empty cell is NaN."""
    text = read_text(path)
    lines = split_cells(text, path, keeps_empty_rows)
    headers = [["_".join(cell.casefold().split()) for cell in line.cells] for line in lines[:20]]
    start = next((i for i, header in enumerate(headers) if set(header) & set(names)), None)
    if start is None:
        return [line.number for line in lines], {}, []
    header, rows = headers[start], lines[start + 1 :]
    columns = {name: np.full(len(rows), np.nan) for name in header if name in names}
    for name in columns:
        require(header.count(name) == 1, f"{path} has two columns named {name}.")
    if keeps_empty_rows and len(header) == 1 and rows:
        for number, line in enumerate(text.split("\n")[rows[0].number : rows[-1].number], rows[0].number + 1):
            require(line.strip(), f'{path}, line {number} is blank. Remove it, or write "" for an empty cell.')
    for i, row in enumerate(rows):
        place = f"{path}, line {row.number}"
        require(len(row.cells) <= len(header), f"{place} has {len(row.cells)} cells, but the header has {len(header)}.")
        for name, cell in zip(header, row.cells, strict=False):
            if cell and name in columns:
                is_clear = not re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
                require(is_clear, f"{place}: in {cell}, the comma may mark decimals or thousands. Write it without.")
                require((value := parse_number(cell)) is not None, f"{place}: {name} is '{cell[:40]}', not a number.")
                columns[name][i] = value
    return [row.number for row in rows], columns, [name for name in header if name and name not in names]


def split_cells(content: str, path: Path, keeps_empty_rows: bool = False) -> list[Line]:
    """The lines that hold something, split at semicolons, tabs, bars, commas or else spaces. `#` starts a comment.

    An empty row is a line of nothing but separators or quotes.
    """
    lines = []
    for number, text in enumerate(content.split("\n"), start=1):
        text = _COMMENT.sub("", _INVISIBLE.sub("", text))
        if text.strip(" \xa0" if keeps_empty_rows else ' \t,;|"\xa0'):
            lines.append((number, text))
    delimiter = _delimiter([text.strip() for _, text in lines[-20:]])
    found = []
    for number, text in lines:
        try:
            spaced = text if delimiter else " ".join(text.split())
            cells = next(csv.reader([spaced], delimiter=delimiter or " ", skipinitialspace=True), [])
        except csv.Error as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells or keeps_empty_rows:
            found.append(Line(number, cells))
    return found


def _delimiter(sample: list[str]) -> str | None:
    # In "0,5 0,5" the commas are decimal, and spaces separate.
    sample = [re.sub(r"(?<!\S)-?\d+,\d+(?![\w,])", "0", text) if " " in text else text for text in sample]
    return next((mark for mark in ";\t|," if 2 * sum(mark in text for text in sample) > len(sample)), None)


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
