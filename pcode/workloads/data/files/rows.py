"""The values in a table's rows: quickly where they are plain numbers, and cell by cell where they are not."""

from collections.abc import Callable

import numpy as np

from pcode.errors import InputError
from pcode.workloads.data.arrays import float_type
from pcode.workloads.data.files.cells import as_number, is_ambiguous, is_missing
from pcode.workloads.data.files.layout import Layout, split_cells

BLOCK_CELLS = 2**16
SUMMARY_WORDS = ("total", "totals", "sum", "mean", "average")


class RowParser:
    def __init__(self, layout: Layout, features: list[int], target: int) -> None:
        self.layout, self.features, self.target = layout, features, target
        self.width = len(layout.numeric)
        self.unused = set(range(self.width)) - {*features, target}
        self.words: dict[str, int] = {}  # a target that is a word travels as its number here

    def parse(self) -> tuple[np.ndarray, np.ndarray]:
        """The features, and the targets as numbers or words."""
        count, step = len(self.layout.rows), max(1, BLOCK_CELLS // self.width)
        if count == 0:
            raise InputError(f"{self.layout.path} holds no rows of numbers.")
        inputs, targets = np.empty((count, len(self.features)), float_type(count * self.width)), np.empty(count)
        for start in range(0, count, step):
            rows = slice(start, start + step)
            block = self._plain_block(self.layout.rows[rows])
            if block is None:
                block = np.array([self._row(index) for index in range(count)[rows]])
            inputs[rows], targets[rows] = block[:, self.features], block[:, self.target]
        if not self.words:
            return inputs, targets
        labels = np.array(list(self.words))[targets.astype(int)]
        if labels[-1].lower().rstrip(":") in SUMMARY_WORDS and (labels == labels[-1]).sum() == 1:
            raise InputError(f"{self._line(count - 1)}: '{labels[-1]}' looks like a summary, not a sample. Remove it.")
        return inputs, labels

    def _plain_block(self, lines: list[str]) -> np.ndarray | None:
        """NumPy's reading of the lines, or None if any of them needs a closer look."""
        commas = self.layout.decimal_mark == ","
        if commas:
            if self.layout.delimiter == "," or any("." in line for line in lines):
                return None
            lines = [line.replace(",", ".") for line in lines]
        converters: dict[int | str, Callable[[str], float]] = {
            column: _nothing if self.layout.blank[column] else len for column in self.unused
        }
        if not self.layout.numeric[self.target]:
            converters[self.target] = lambda cell: self._plain_word(cell.replace(".", ",") if commas else cell)
        try:
            block = np.loadtxt(
                lines, delimiter=self.layout.delimiter, comments=None, quotechar='"', converters=converters, ndmin=2
            )
        except ValueError:
            return None
        return block if block.shape == (len(lines), self.width) and np.isfinite(block).all() else None

    def _plain_word(self, cell: str) -> float:
        cell = cell.strip()
        return np.nan if is_missing(cell) or '"' in cell else self.words.setdefault(cell, len(self.words))

    def _row(self, index: int) -> list[float]:
        cells = split_cells(self.layout.rows[index], self.layout.delimiter)
        if len(cells) > self.width or len(cells) < self.width - 1:
            raise InputError(
                f"{self._line(index)}: the table has {self.width} columns, but this row has {len(cells)}. "
                "Mend the row, or start it with # if it is a remark."
            )
        cells += [""] * (self.width - len(cells))
        return [self._cell(cell, index, column) for column, cell in enumerate(cells)]

    def _cell(self, cell: str, index: int, column: int) -> float:
        if column in self.unused:
            if cell and self.layout.blank[column]:
                raise self._fault(index, column, f"'{cell[:40]}' stands in a column that is otherwise empty. Remove it")
            return 0.0
        if is_missing(cell):
            state = f"'{cell}' marks a missing value" if cell else "the cell is empty"
            raise self._fault(index, column, f"{state}. Fill it in, or remove the row")
        if column == self.target and not self.layout.numeric[column]:
            return self.words.setdefault(cell, len(self.words))
        value = as_number(cell)
        if value is None:
            if not self.layout.numeric[column]:
                remedy = "Features must be numbers: encode or remove this column, or make it the --target_column"
            elif index == 0 and not self.layout.names:
                remedy = "Mend it; or if this line is a header, use no numbers as names"
            else:
                remedy = "Mend it, or remove the row"
            raise self._fault(index, column, f"'{cell[:40]}' is not a number. {remedy}")
        if is_ambiguous(cell, self.layout.decimal_mark):
            whole, fraction = cell.replace(",", "").replace(".", ""), f"{value}".replace(".", self.layout.decimal_mark)
            raise self._fault(index, column, f"'{cell}' may mean {whole} or {fraction}. Write the one that is meant")
        return value

    def _fault(self, index: int, column: int, cause: str) -> InputError:
        name = f" ({self.layout.names[column]})" if self.layout.names else ""
        return InputError(f"{self._line(index)}, column {column + 1}{name}: {cause}.")

    def _line(self, index: int) -> str:
        return f"{self.layout.path}, line {self.layout.line_numbers[index]}"


def _nothing(cell: str) -> float:
    return np.nan if cell.strip() else 0.0
