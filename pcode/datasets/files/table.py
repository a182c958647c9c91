"""Tables with one target column: CSV and its relatives, Parquet and Excel's workbooks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pcode.datasets.arrays import LabelledArrays, assemble, float_type, held_out_path
from pcode.datasets.targets import tidy_labels
from pcode.errors import InputError, log, require
from pcode.problems.samples import Data
from pcode.tables.cells import as_number, is_missing, tidy
from pcode.tables.table import Dialect, TableFile, require_filled

SUMMARY_WORDS = ("total", "totals", "sum", "mean", "average")
FEW_WORDS, MOST_WORDS = 20, 1000  # in a column that becomes one-hot features


def table_file(
    path: Path,
    target_column: str | int | None = None,
    test_fraction: float | None = None,
    test_data: str | None = None,
    task: str | None = None,
    standardize: bool = False,
    partition_column: str | int | None = None,
    drop_columns: Sequence[str] | None = None,
    keep_ids: bool = False,
    separator: str | None = None,
    decimal_mark: str | None = None,
    header: bool | None = None,
) -> Data:
    """Read a sample from each row. The target is the last column, unless `target_column` gives another."""
    table = TableFile(path, dialect := Dialect(separator, decimal_mark, header))
    dropped = {table.find(name, "drop_columns") for name in drop_columns or ()}
    group = None if partition_column is None else table.find(partition_column, "partition_column")
    kept = [column for column in range(table.width) if column not in dropped and not table.is_filler(column)]
    require(len(kept) > 1, f"{path} has only a target column. Separate features by commas, semicolons or tabs.")
    target = kept[-1] if target_column is None else table.find(target_column, "target_column")
    require(target not in dropped, f"--drop_columns names the target, {table.name(target)}.")
    if group == target and target_column is None:
        raise InputError(f"--partition_column is the last column of {path}, so name the --target_column too.")
    features = [column for column in kept if column not in (target, group)]
    _refuse_summary(table)
    ids = [] if keep_ids else _identifiers(table, features, target, target_column is not None)
    features = [column for column in features if column not in ids]
    require(features, f"{path} has no column left for features.")
    words = {column: _vocabulary(table, column) for column in features if not table.holds_values(column)}
    _describe(table, features, target, words)
    inputs, targets = _inputs(table, features, list(map(words.get, features))), _targets(table, target)
    train, test = LabelledArrays(str(path), inputs, targets, None if group is None else _ranks(table, group)), None
    if test_data:
        held = TableFile(held_out_path(test_data), dialect)
        *own, own_target = _matching(held, table, [*features, target], {*dropped, *ids, group})
        test = LabelledArrays(
            str(held.path), _inputs(held, own, list(map(words.get, features))), _targets(held, own_target)
        )
    return assemble(train, test, test_fraction, task, standardize)


def _refuse_summary(table: TableFile) -> None:
    for column in range(table.width):
        if table.parsed(column) is None:
            last = (cells := table.cells(column))[-1]
            if last.lower().rstrip(":") in SUMMARY_WORDS and (cells == last).sum() == 1:
                line = f"{table.path}, line {table.line_numbers[-1]}"
                raise InputError(f"{line}: '{last}' looks like a summary, not a sample. Remove it.")


def _identifiers(table: TableFile, features: list[int], target: int, is_target_chosen: bool) -> list[int]:
    """Find the columns of ids, from which a model could memorise the targets."""
    labels = table.cells(target) if (numbers := table.parsed(target)) is None else numbers
    n_labels, n_blocks = len(set(labels.tolist())), 1 + (labels[1:] != labels[:-1]).sum()
    if not is_target_chosen and n_labels == len(table) and table.is_identifier(target):
        raise InputError(f"{table.path}: the last column, {table.name(target)}, holds ids. Name the --target_column.")
    ids = [column for column in features if table.is_identifier(column)]
    is_sorted_by_class = 1 < n_labels <= len(table) / 5 and n_blocks == n_labels
    for column in features if is_sorted_by_class and len(features) > 1 else ():
        if column not in ids and table.counts_rows(column):
            raise InputError(
                f"{table.path}: column {table.name(column)} counts the rows, which are sorted by class, so it gives "
                "the class away. Name it in --drop_columns, or set --keep_ids True if it is a measurement."
            )
    if ids:
        names = ", ".join(map(table.name, ids))
        log.warning("%s: leaving out the ids in %s. To learn from them, set --keep_ids True.", table.path, names)
    return ids


def _inputs(table: TableFile, columns: Sequence[int], vocabularies: Sequence[np.ndarray | None]) -> np.ndarray:
    ends = np.cumsum([1 if words is None else len(words) for words in vocabularies])
    inputs = np.empty((ends[-1], len(table)), float_type(len(table) * ends[-1]))
    for column, words, end in zip(columns, vocabularies, ends, strict=True):
        if words is None:
            inputs[end - 1] = table.numbers(column)
            continue
        categories, places = _categories(table, column)
        inputs[end - len(words) : end] = is_word = (words[:, None] == categories)[:, places]
        if strangers := int((~is_word.any(axis=0)).sum()):
            log.warning("%s: %d rows have a %s that training lacks.", table.path, strangers, table.name(column))
    return inputs.T


def _categories(table: TableFile, column: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the category of each distinct cell, and which of those each row has. Missing values are one category."""
    places, cells = pd.factorize(table.cells(column))
    return tidy_labels(np.array(["" if is_missing(cell) and cell != "-" else cell for cell in cells])), places


def _vocabulary(table: TableFile, column: int) -> np.ndarray:
    words = np.unique(_categories(table, column)[0])
    amounts = sum(word[:1].isdigit() and as_number(word.split()[0]) is not None for word in words.tolist())
    if len(words) > max(FEW_WORDS, min(MOST_WORDS, len(table) / 2)) or amounts > FEW_WORDS:
        raise InputError(
            f"{table.path}: the column {table.name(column)} has {len(words):,} different texts, such as "
            f"'{words[-1][:40]}', which are too many for categories. Write plain numbers, or name it in --drop_columns."
        )
    return words


def _targets(table: TableFile, column: int) -> np.ndarray:
    if table.holds_values(column):
        return table.numbers(column)
    has_signs = "+" in table.cells(column)
    return table.read(column, lambda cell: cell if has_signs and cell == "-" else require_filled(cell))


def _ranks(table: TableFile, column: int) -> np.ndarray:
    """Rank each cell among the column's sorted values: as exact numbers if all are, and otherwise as words."""
    cells = table.read(column, lambda cell: cell or require_filled(cell)).tolist()
    numbers = {cell: int(cell) if cell.isdecimal() else as_number(cell) for cell in set(cells)}
    values = cells if None in numbers.values() else [numbers[cell] for cell in cells]
    return np.unique(np.array(values, dtype=object), return_inverse=True)[1]


def _matching(test: TableFile, train: TableFile, columns: list[int], unused: set[int | None]) -> list[int]:
    """Find these training columns in the test table. Where both have a header, they go by name."""
    if not (test.names and train.names) or test.names == train.names:
        require(test.width == train.width, f"{test.path} has {test.width} columns, but {train.path} has {train.width}.")
        return columns
    spare = {tidy(train.names[column]) for column in unused if column is not None}
    own = {tidy(name): column for column, name in enumerate(test.names) if not test.is_filler(column)}
    wanted = [tidy(train.names[column]) for column in columns]
    if (differing := (own.keys() - spare) ^ {*wanted} - spare) or len({*wanted}) < len(wanted):
        shown = ", ".join(sorted(differing)) or "their order"
        raise InputError(f"{test.path} must have the columns of the training table, but differs in: {shown}.")
    return [own[name] for name in wanted]


def _describe(table: TableFile, features: list[int], target: int, words: dict[int, np.ndarray]) -> None:
    path = table.path
    log.info(
        "%s holds %d rows of %d features; the target is column %s.", path, len(table), len(features), table.name(target)
    )
    if words:
        shown = ", ".join(f"{table.name(column)} ({len(each)})" for column, each in words.items())
        log.warning("%s: these columns hold text, and give a feature for each of their values: %s.", path, shown)
