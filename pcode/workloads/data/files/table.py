"""Tables of numbers with one target column: CSV, TSV and their relatives."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from pcode.errors import InputError, did_you_mean, log
from pcode.problems.samples import Data
from pcode.workloads.data.arrays import Arrays, assemble
from pcode.workloads.data.files.cells import as_number
from pcode.workloads.data.files.layout import Layout, find_layout, split_cells
from pcode.workloads.data.files.opening import held_out_path
from pcode.workloads.data.files.rows import RowParser

ROW_NUMBER_NAMES = ("", "unnamed: 0")  # what pandas and R call the index that they save


def table_file(
    path: Path,
    target_column: str | int | None = None,
    test_fraction: float | None = None,
    test_data: str | None = None,
    task: str | None = None,
    standardize: bool = False,
    partition_column: str | int | None = None,
) -> Data:
    """A row for each sample. The target is the last column unless `target_column` gives a name, or a number from 1."""
    layout = find_layout(path)
    target = _find_target(layout, target_column)
    group = None if partition_column is None else _find_column(layout, partition_column, "partition_column")
    if group == target and target_column is None:
        raise InputError(f"--partition_column is the last column of {path}, so name the --target_column too.")
    train, names = _read(layout, target, group)
    if group is not None:
        train = replace(train, groups=_ranks_in(layout, group))
    test = _read_test(held_out_path(test_data), layout, target, group, names) if test_data else None
    return assemble(train, test, test_fraction, task, standardize)


def read_table(path: Path) -> Arrays:
    """A table whose last column is the target."""
    layout = find_layout(path)
    return _read(layout, _find_target(layout, None))[0]


def _read(layout: Layout, target: int, group: int | None = None) -> tuple[Arrays, list[str] | None]:
    """The table, and if it has a header the names of the features followed by that of the target."""
    features = [column for column, blank in enumerate(layout.blank) if not blank and column not in (target, group)]
    if layout.names and features[:1] == [0] and _tidy(layout.names[0]) in ROW_NUMBER_NAMES:
        log.info("Leaving out the first column of %s: without a name, it is taken for row numbers.", layout.path)
        features = features[1:]
    if not features:
        raise InputError(f"{layout.path} has only a target column. Separate features by commas, semicolons or tabs.")
    inputs, targets = RowParser(layout, features, target).parse()
    names = [_tidy(layout.names[column]) for column in (*features, target)] if layout.names else None
    if names and (identifiers := [name for name in names[:-1] if name in ("id", "index")]):
        log.warning(
            "The column %s of %s is used as a feature. Remove it if it only names rows.", identifiers[0], layout.path
        )
    log.info(
        "%s holds %d rows of %d features; the target is column %d%s.",
        *(layout.path, len(targets), len(features), target + 1, f" ({names[-1]})" if names else ""),
    )
    return Arrays(str(layout.path), inputs, targets), names


def _read_test(path: Path, training: Layout, target: int, group: int | None, expected: list[str] | None) -> Arrays:
    """The test table. Where both have a header, its columns are matched to the training table's by name."""
    layout = find_layout(path)
    if layout.names and training.names and layout.names != training.names:
        target = _find_target(layout, training.names[target])
        named = [] if group is None else [_tidy(name) == _tidy(training.names[group]) for name in layout.names]
        group = named.index(True) if any(named) else None
    elif len(layout.numeric) != len(training.numeric):
        raise InputError(f"{path} has {len(layout.numeric)} columns, but {training.path} has {len(training.numeric)}.")
    test, names = _read(layout, target, group)
    if not names or not expected or names == expected:
        return test
    if sorted(names[:-1]) != sorted(expected[:-1]) or len(set(names)) < len(names):
        differing = ", ".join(sorted(set(names) ^ set(expected))) or "their order"
        raise InputError(f"{path} must have the columns of the training table, but differs in: {differing}.")
    return replace(test, inputs=test.inputs[:, np.array([names.index(name) for name in expected[:-1]])])


def _ranks_in(layout: Layout, column: int) -> np.ndarray:
    """Of each row's cell among the column's sorted values: as exact numbers if all are, and otherwise as words."""
    cells = [(split_cells(row, layout.delimiter)[column:] or [""])[0] for row in layout.rows]
    if "" in cells:
        raise InputError(f"{layout.path}, line {layout.line_numbers[cells.index('')]}: --partition_column is empty.")
    numbers = {cell: int(cell) if cell.isdecimal() else as_number(cell) for cell in set(cells)}
    values = cells if None in numbers.values() else [numbers[cell] for cell in cells]
    return np.unique(np.array(values, dtype=object), return_inverse=True)[1]


def _find_target(layout: Layout, wanted: str | int | None) -> int:
    return len(layout.numeric) - 1 if wanted is None else _find_column(layout, wanted, "target_column")


def _find_column(layout: Layout, wanted: str | int, flag: str) -> int:
    width = len(layout.numeric)
    named = [column for column, name in enumerate(layout.names or []) if _tidy(name) == _tidy(str(wanted))]
    if len(named) > 1:
        raise InputError(f"{layout.path} has {len(named)} columns named {wanted}. Give --{flag} a number.")
    if named:
        return named[0]
    if re.fullmatch(r"-?[0-9]+", str(wanted)):
        if not 1 <= abs(number := int(wanted)) <= width:
            raise InputError(
                f"--{flag} {wanted} is not in {layout.path}, whose columns are numbered from 1 to {width}."
            )
        return number - 1 if number > 0 else width + number
    if not layout.names:
        raise InputError(f"{layout.path} has no header, so give --{flag} a number from 1 to {width}.")
    raise InputError(
        f"The {flag.replace('_', ' ')} {wanted} is not in {layout.path}.{did_you_mean(str(wanted), layout.names)} "
        f"--{flag} takes one of: {', '.join(layout.names[:30])}{', ...' if width > 30 else ''}."
    )


def _tidy(name: str) -> str:
    return " ".join(name.split()).casefold()
