"""A table as people and spreadsheets save it. pandas parses its rows, and odd cells are then looked at one by one."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from pcode.errors import InputError, did_you_mean, log, require
from pcode.tables.cells import as_number, find_decimal_mark, holds_values, is_ambiguous, is_missing, is_value, tidy
from pcode.tables.header import Cells, find_header
from pcode.tables.lines import SURVEYED, content_lines, find_separator, join_units, some, split_cells
from pcode.textfile import read_text, suffix_of

ROW_NUMBER_NAMES = ("", "unnamed: 0")  # what pandas and R call the index that they save
BINARY_SUFFIXES = {".parquet": "pyarrow", ".pq": "pyarrow", ".xlsx": "openpyxl", ".xlsm": "openpyxl"}
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": None, "comma": ",", "semicolon": ";"}
EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}  # later ones always are
TOP = 3 * SURVEYED  # lines
_NO_NUMBER_FIRST = re.compile(r"\n[^-0-9]")
_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|identifier)$|^id[\W_])|[a-z](Id|ID)$")
_COUNTER = re.compile(r"(?i)(.*[\W_])?(index|idx|row|no|nr|num|number|key|serial|sample|record|obs|case|\w+id)\.?|#")
_UNIT = "\x1f"  # separates cells once their quotes are gone


@dataclass(frozen=True)
class Dialect:
    """Users say with these how to read an ambiguous file. Whatever is unset is detected."""

    separator: str | None = None
    decimal_mark: str | None = None
    header: bool | None = None

    def __post_init__(self) -> None:
        is_known = self.separator in (None, *_SEPARATORS) or len(self.separator or "") == 1
        require(is_known and self.separator != '"', f"--separator is a character, tab or space, not {self.separator}.")


class TableFile:
    """The cells of a file. `is_header` recognises a header by its names. Without a header, `names` is None."""

    def __init__(
        self,
        path: Path,
        dialect: Dialect | None = None,
        is_header: Callable[[Cells], bool] | None = None,
        keeps_empty_rows: bool = False,
    ) -> None:
        self.path, self._dialect = path, dialect or Dialect()
        self.units: dict[int, str] = {}  # by column, from a line below the header
        self.names: Cells | None
        self._frame: pd.DataFrame | None = None  # A Parquet file has typed columns, which need no parsing.
        self._separator: str | None = _UNIT
        self._text: dict[int, np.ndarray] = {}
        package = BINARY_SUFFIXES.get(suffix_of(path))
        require(not (package and self._dialect.separator), f"{path} has cells of its own, so leave --separator out.")
        surveyed = self._take_frame() if package == "pyarrow" else self._take_lines(is_header, keeps_empty_rows)
        self._surveyed = [*zip_longest(*surveyed, fillvalue=""), *[("",)] * self.width]
        cells = [cell for row in surveyed for cell in row]
        self.decimal_mark = self._dialect.decimal_mark or find_decimal_mark(cells, self._separator)

    def _take_frame(self) -> list[Cells]:
        """Read a Parquet file, and return a sample of its rows. They are numbered as lines below a header are."""
        require(self._dialect.header is not False, f"{self.path} names its columns, so leave --header out.")
        with _reading(self.path):
            frame = pd.read_parquet(self.path)
        require(frame.size, f"{self.path} holds no samples.")
        self.names, self.width = list(map(_as_cell, frame.columns)), frame.shape[1]
        self._frame, self.line_numbers = frame.set_axis(range(self.width), axis=1), list(range(2, len(frame) + 2))
        return [list(map(_as_cell, row)) for row in frame.take(some(range(len(frame)))).to_numpy(object)]

    def _take_lines(self, is_header: Callable[[Cells], bool] | None, keeps_empty_rows: bool) -> list[Cells]:
        """Find the header and the rows of a text or a workbook, and return a sample of the rows."""
        lines, comments, rest = self._read(keeps_empty_rows, is_header)
        lower = [self._split(line) for line in some(list(lines.values())[len(lines) // 2 :])]
        widths = self._widths = Counter(map(len, lower))  # gaps at the end shorten a row
        self.width = max(1, *(width for width, count in widths.items() if 2 * count >= max(widths.values())))
        columns = list(zip_longest(*(cells for cells in lower if len(cells) <= self.width), fillvalue=""))
        self.names = self._take_header(lines, columns, is_header)
        require(lines, f"{self.path} holds no rows below its header.")
        self.width = len(self.names) if self.names else self.width
        if comments:
            self._take_rows_among(comments, lines, columns)
        self.line_numbers, self._rows = list(lines), list(map(self._unquoted, lines.values()))
        self._require_no_long_row()
        is_tidy = self._separator and not any(f"{end}\n" in rest for end in (self._separator, " "))
        self._rows += (rest.replace(self._separator or "", _UNIT) if is_tidy else rest).split("\n")[:-1]
        if not is_tidy:
            self._rows[len(lines) :] = map(self._unquoted, self._rows[len(lines) :])
        self.line_numbers += range(TOP + 1, TOP + 1 + len(self._rows) - len(lines))
        return [list(map(str.strip, line.split(_UNIT))) for line in some(self._rows)]

    def __len__(self) -> int:
        return len(self.line_numbers)

    def find(self, wanted: str | int, flag: str) -> int:
        """Find a column by its name, or by its number from 1 or from the end."""
        named = [column for column, name in enumerate(self.names or ()) if tidy(name) == tidy(str(wanted))]
        require(len(named) < 2, f"{self.path} has {len(named)} columns named {wanted}. Give --{flag} a number.")
        if named:
            return named[0]
        if re.fullmatch(r"-?[0-9]{1,9}", str(wanted)):
            is_there = 1 <= abs(number := int(wanted)) <= self.width
            require(is_there, f"--{flag} {wanted}: the columns of {self.path} are numbered from 1 to {self.width}.")
            return number - 1 if number > 0 else self.width + number
        if not self.names:
            raise InputError(f"{self.path} has no header, so give --{flag} a number from 1 to {self.width}.")
        listed = ", ".join(self.names[:30]) + ", ..." * (self.width > 30)
        raise InputError(
            f"{self.path} has no column {wanted}.{did_you_mean(str(wanted), self.names)} Its columns are: {listed}."
        )

    def name(self, column: int) -> str:
        return self.names[column] if self.names else str(column + 1)

    def holds_values(self, column: int) -> bool:
        """Tell whether the column holds mostly numbers or dates, and not words."""
        return self.parsed(column) is not None or holds_values(self._surveyed[column])

    def is_filler(self, column: int) -> bool:
        """Tell whether the column has no name and holds nothing, or holds the row numbers that pandas and R save."""
        if self.names and tidy(self.names[column]) not in ROW_NUMBER_NAMES:
            return False
        return bool(self.names and column == 0) or not (any(self._surveyed[column]) or self.cells(column).any())

    def counts_rows(self, column: int) -> bool:
        values = self.parsed(column)
        return values is not None and len(values) > 2 and values[0] % 1 == 0 and bool((np.diff(values * 1) == 1).all())

    def is_identifier(self, column: int) -> bool:
        """Tell whether the column is named as ids are and holds no fractions, or is a named count of the rows."""
        if _ID.search(name := self.name(column)):
            return (values := self.parsed(column)) is None or not (values % 1).any()
        return bool(_COUNTER.fullmatch(name)) and self.counts_rows(column)

    def cells(self, column: int) -> np.ndarray:
        """Return the column's cells as they are written."""
        if column not in self._text and self._frame is not None:
            self._text[column] = np.array(list(map(_as_cell, self._frame[column].tolist())), object)
        elif column not in self._text:
            wanted = sorted(
                {column, *(each for each in range(self.width) if self.parsed(each) is None)} - {*self._text}
            )
            frame = self._parse(usecols=wanted, dtype=object)
            self._text |= {each: np.frompyfunc(str.strip, 1, 1)(frame[each].to_numpy()) for each in wanted}
        return self._text[column]

    def parsed(self, column: int) -> np.ndarray | None:
        """Return the column's numbers if they are all plain, and otherwise None. Whole numbers are exact."""
        return self._columns[column]

    def numbers(self, column: int, allows_gaps: bool = False) -> np.ndarray:
        """Read a column of numbers. Where gaps are allowed, they become NaN."""
        if (values := self.parsed(column)) is not None:
            return values.astype(np.float64, copy=False)
        return self.read(column, lambda cell: np.nan if allows_gaps and is_missing(cell) else self.number(cell))

    def read(self, column: int, value_of: Callable[[str], object]) -> np.ndarray:
        """Convert each distinct cell with `value_of`, which refuses one by a ValueError that says why."""
        places, distinct = pd.factorize(self.cells(column))
        values = []
        for number, cell in enumerate(distinct):
            try:
                values.append(value_of(cell))
            except ValueError as error:
                raise self.fault(int(np.argmax(places == number)), column, str(error)) from None
        return np.array(values)[places]

    def _length_of(self, row: int) -> int:
        return self._rows[row].count(_UNIT) + 1 if self._frame is None else self.width

    def fault(self, row: int, column: int, cause: str) -> InputError:
        name = f" ({self.names[column]})" if self.names else ""
        remedy = "" if row or self.names else " If this line is a header, set --header True."
        if self._length_of(row) <= column:
            return self._wrong_width(row)
        return InputError(f"{self.path}, line {self.line_numbers[row]}, column {column + 1}{name}: {cause}.{remedy}")

    def _wrong_width(self, row: int) -> InputError:
        return InputError(
            f"{self.path}, line {self.line_numbers[row]}: the table has {self.width} columns, but this row has "
            f"{self._length_of(row)}. Mend the row, or start it with # if it is a remark."
        )

    def number(self, cell: str) -> float:
        require_filled(cell)
        if is_ambiguous(cell, self.decimal_mark):
            if self._dialect.decimal_mark:
                return float(re.sub("[.,]", "", cell).replace("−", "-"))
            whole, fraction = re.sub("[.,]", "", cell), f"{as_number(cell)}".replace(".", self.decimal_mark)
            raise ValueError(f"'{cell}' may mean {whole} or {fraction}. Write the one that is meant")
        if (value := as_number(cell)) is None:
            raise ValueError(f"'{cell[:40]}' is not a number. Mend it, or remove the row")
        return value

    @cached_property
    def _columns(self) -> list[np.ndarray | None]:
        try:
            frame = self._parse(decimal=self.decimal_mark, **EXACT_FLOATS) if self._frame is None else self._frame
        except pd.errors.ParserError:
            self._require_no_long_row()
            raise
        columns = (column.to_numpy() for _, column in frame.items())
        return [each if each.dtype.kind in "biuf" and np.isfinite(each).all() else None for each in columns]

    def _parse(self, **options: object) -> pd.DataFrame:
        rows = io.BytesIO("\n".join([_UNIT * (self.width - 1), *self._rows, ""]).encode())
        plain = {"sep": _UNIT, "quoting": csv.QUOTE_NONE, "na_filter": False, "skip_blank_lines": False}
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(rows, header=0, names=range(self.width), **plain, **options)

    def _read(self, keeps_empty_rows: bool, is_header: Callable[[Cells], bool] | None) -> tuple[dict, dict, str]:
        """Return the lines and the comments by number, and the text below line `TOP` if it is all plain rows."""
        if suffix_of(self.path) in BINARY_SUFFIXES:
            return _sheet_lines(self.path), {}, ""
        text = read_text(self.path).replace(_UNIT, " ")
        text = text.replace("::", "\t") if "::" in text[-200:] else text
        *top, rest = text.split("\n", TOP)
        is_plain = len(top) == TOP and rest.isascii() and not any(mark in rest for mark in '#"\x1b')
        if is_plain and not _NO_NUMBER_FIRST.search(f"\n{rest}") and len(content_lines("\n".join(top))[0]) > SURVEYED:
            text, rest = "\n".join(top), rest.removesuffix("\n") + "\n" * bool(rest)
        else:
            rest = ""
        lines, comments = content_lines(text, keeps_empty_rows)
        if len(comments) > len(lines) and all(re.match(r'"?#\w+"?[,;\t|]', line) for line in comments.values()):
            lines, comments = dict(sorted((lines | comments).items())), {}  # such as colours, in the first column
        require(lines, f"{self.path} holds no samples.")
        given, found = self._dialect.separator, list(lines.values())
        self._separator = _SEPARATORS.get(given, given) if given else find_separator(found)
        is_lone = is_header and any(is_header([line.strip('" ')]) for line in found[:SURVEYED])
        if not given and is_lone and is_value(found[-1].strip('" ').split(" ")[0] or "-"):
            self._separator = _UNIT  # one column, whose commas and spaces separate nothing
        return lines, comments, rest

    def _require_no_long_row(self) -> None:
        for row, line in enumerate(self._rows):
            if line.count(_UNIT) >= self.width:
                raise self._wrong_width(row)

    def _split(self, line: str) -> Cells:
        return split_cells(line, self._separator)

    def _unquoted(self, line: str) -> str:
        """Separate the cells by `_UNIT`, and drop any empty ones beyond the table's width."""
        if self._separator and '"' not in line and not line.endswith((self._separator, " ")):
            return line.replace(self._separator, _UNIT)
        cells = split_cells(line, self._separator, keeps_empty_end=True)
        return _UNIT.join(cells if any(cells[self.width :]) else cells[: self.width])

    def _take_header(
        self, lines: dict[int, str], columns: Sequence[Sequence[str]], is_header: Callable[[Cells], bool] | None
    ) -> Cells | None:
        """Remove the header and any titles from `lines`, and return the header's names."""
        if self._dialect.header is False:
            return None
        surveyed = SURVEYED if any(map(holds_values, columns)) else 10 * SURVEYED
        numbers = list(islice(lines, surveyed))
        rows = [self._split(lines[number]) for number in numbers]
        rows = rows if self._separator else list(map(join_units, rows))
        header, start, is_doubtful = find_header(rows, columns, is_header)
        if header is None and self._dialect.header:
            header, start = (start, start + 1) if start < len(rows) else (0, 1)
        elif is_doubtful:
            raise InputError(
                f"{self.path}, line {numbers[start]}: {', '.join(rows[start][:3])}, ... may be a header or a sample. "
                "Say which by --header True or --header False."
            )
        removed = [lines.pop(number) for number in numbers[:start]]
        if header is None:
            return None
        self.units = dict(enumerate(rows[start - 1])) if start > header + 1 else {}
        if not all(map(is_value, filter(None, rows[header]))):  # joined files repeat their header
            for repeat in [number for number, line in lines.items() if line == removed[header]]:
                del lines[repeat]
        return self._fitted(rows[header], numbers[header], lines)

    def _fitted(self, names: Cells, number: int, lines: dict[int, str]) -> Cells:
        first = [line.lstrip() for line in islice(lines.values(), SURVEYED)]
        is_counted = [self._split(line)[:1] for line in first] == [[str(row + 1)] for row in range(len(first))]
        if len(names) == self.width - 1 and (is_counted or all(line.startswith('"') for line in first)):
            return ["", *names]  # R's header has no cell above the rows' names
        require(
            len(names) >= self.width or self._widths[len(names)] >= self._widths[self.width],
            f"{self.path}, line {number}: the header names {len(names)} columns, but most rows have {self.width} "
            "cells. Name every column, set --separator, or start this line with # if it is a title.",
        )
        return names

    def _take_rows_among(
        self, comments: dict[int, str], lines: dict[int, str], columns: Sequence[Sequence[str]]
    ) -> None:
        """A whole row after a # is commented out, unless the # belongs to a word of its own."""
        kinds, top, dropped, kept = list(map(holds_values, columns)), next(iter(lines)), [], {}
        for number, line in comments.items():
            cells = self._split(re.sub(r'^("?)#\s*', r"\1", line))
            values = [cell for cell, wanted in zip(cells, kinds, strict=False) if wanted]
            if "#" in line[:2] and len(cells) == self.width and values and all(map(is_value, values)):
                is_word = not kinds[0] and re.match(r'"?#\S', line) and cells[0] not in columns[0]
                kept.update({number: line}) if is_word and (number > top or self.names) else dropped.append(number)
        for numbers, fate in ((dropped, "taken for remarks, and left out"), (kept, "taken for samples")):
            if numbers:
                log.warning("%s: whole rows that start with # are %s (%s).", self.path, fate, in_words(list(numbers)))
        merged = sorted((lines | kept).items()) if kept else []
        for number, line in merged:
            lines.pop(number, None)
            lines[number] = line


def require_filled(cell: str) -> str:
    if is_missing(cell):
        state = f"'{cell}' marks a missing value" if cell else "the cell is empty"
        raise ValueError(f"{state}. Fill it in, or remove the row")
    return cell


def in_words(line_numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, line_numbers[:5]))
    return f"line{'s' * (len(line_numbers) > 1)} {shown}{', ...' * (len(line_numbers) > 5)}"


def _sheet_lines(path: Path) -> dict[int, str]:
    """Return the rows of a workbook's first sheet as text."""
    with _reading(path), pd.ExcelFile(path, engine="openpyxl") as book:
        rows = pd.read_excel(book, header=None, dtype=object, na_filter=False).to_numpy()
        if len(book.sheet_names) > 1:
            log.warning("Of the sheets of %s, only the first is read: %s.", path, book.sheet_names[0])
    lines = (_UNIT.join(map(_as_cell, row)) for row in rows)
    found = {number: line for number, line in enumerate(lines, 1) if line.strip(_UNIT)}
    require(found, f"{path} holds no samples.")
    return found


def _as_cell(value: object) -> str:
    return " ".join(str(value).replace('"', "'").split())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ImportError:
        package = BINARY_SUFFIXES[suffix_of(path)]
        raise InputError(f"Reading {path} needs a package that is not installed: pip install {package}") from None
    except Exception as error:  # each format has errors of its own
        raise InputError(f"Cannot read {path}: {str(error)[:200]}.") from None
