"""Where a table's rows begin, below any titles and header."""

from collections.abc import Callable, Iterable, Sequence

from pcode.tables.cells import as_number, is_missing, is_value

Cells = list[str]
Columns = Sequence[Sequence[str]]  # some cells of each, from the lower half


def holds_values(column: Sequence[str]) -> bool:
    """Mostly numbers or dates."""
    filled = [cell for cell in column if not is_missing(cell)]
    return bool(filled) and 2 * sum(map(is_value, filled)) >= len(filled)


def find_header(
    rows: Iterable[Cells], columns: Columns, is_header: Callable[[Cells], bool] | None
) -> tuple[int | None, int]:
    """The place of the header, if there is one, and of the first row. A damaged first row passes for neither."""
    wants_value, above = list(map(holds_values, columns)), []
    for cells in rows:
        filled = [cell for cell, wanted in zip(cells, wants_value, strict=False) if wanted and not is_missing(cell)]
        is_sound = len(cells) >= len(columns) and filled and all(map(is_value, filled))
        if is_sound and not _is_certain(cells, columns, is_header):
            break
        above.append(cells)
    named = [place for place, cells in enumerate(above) if _is_certain(cells, columns, is_header)]
    wordings = [place for place, cells in enumerate(above) if place in named or _is_wording(cells, columns)]
    if headers := named or [place for place in wordings if sum(map(bool, above[place])) > (len(columns) > 1)]:
        whole = [place for place in headers if len(above[place]) == len(columns)]
        header = start = (whole or headers)[-1]
        while start + 1 in wordings and not any(cell[:1].isdigit() for cell in above[start + 1]):  # a line of units
            start += 1
        return header, start + 1
    return None, next((place for place in range(len(above)) if place not in wordings), len(above))


def counts_columns(cells: Cells) -> bool:
    """Whether this may be the header 0,1,2,... that pandas gives an array. The target may have a name of its own."""
    *counted, last = cells[cells[:1] == [""] :] or [""]
    is_counting = len(counted) >= 2 and counted == [str(number) for number in range(len(counted))]
    return is_counting and (last == str(len(counted)) or as_number(last) is None)


def _is_certain(cells: Cells, columns: Columns, is_header: Callable[[Cells], bool] | None) -> bool:
    if counts_columns(cells):  # by the empty cell above the index, or by fractions below
        return not cells[0] or not any(cell.lstrip("-").isdigit() for column in columns[:-1] for cell in column)
    return bool(is_header and is_header(cells))


def _is_wording(cells: Cells, columns: Columns) -> bool:
    recurs = [cell in column for cell, column in zip(cells, columns, strict=False) if cell]
    shares_a_label = any(recurs) and not all(recurs)  # a header may recur as a whole
    is_title = len(cells) < min(3, len(columns)) and not is_value(cells[0] if cells else "0")  # such as Exported,2024
    return not all(map(is_missing, cells)) and not shares_a_label and (is_title or not any(map(is_value, cells)))
