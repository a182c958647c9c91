"""The files of one run."""

import csv
import io
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pcode.credentials import without_credentials
from pcode.durable import write_text
from pcode.errors import InputError, log
from pcode.runs.lease import Lease
from pcode.runs.migrations import upgraded_record

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
AXES = ("iteration", "epoch", "bits_transmitted", "rounds", "samples", "wall_time", "simulated_time")
ENDED = ("finished", "diverged")
_KINDS: dict[str, type] = {"status": str, "directory": str, "evaluations": int, "settings": dict}
_KINDS |= {
    "files": dict,
    "objects": dict,
    "read": dict,
    "tuned": dict,
    "in_memory": dict,
    "given": list,
    "auto": list,
    "problem_flags": list,
    "used": list,
}

Row = dict[str, float]  # one evaluation


class MetricsText(NamedTuple):
    path: Path
    header: str
    rows: bytes
    n_rows: int


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.record_path, self.metrics_path = self.path / "run.json", self.path / "metrics.csv"
        self.log_path, self.checkpoints_path = self.path / "log.txt", self.path / "checkpoint"
        self._columns: list[str] = []

    @cached_property
    def lease(self) -> Lease:
        return Lease(self.path / ".lock")

    @property
    def holds_run(self) -> bool:
        return self.record_path.is_file()

    def read_record(self) -> dict[str, Any]:
        """Read run.json. A run that was killed cannot say so, and is found out by its lapsed lease."""
        record = self._parse_record()
        if record["status"] == "running" and not self.lease.holder():
            record = self._parse_record()  # it may have ended just now
            record["status"] = "interrupted" if record["status"] == "running" else record["status"]
        return record

    def write_record(self, record: Mapping[str, Any]) -> None:
        record = {**record, "error": without_credentials(record["error"])} if record.get("error") else record
        write_text(self.record_path, json.dumps({"format": FORMAT, **record}, indent=1, ensure_ascii=False) + "\n")

    def read_metrics(self) -> list[Row]:
        return parse_metrics([self.read_metrics_text()]).to_dict("records")

    def read_metrics_text(self) -> MetricsText:
        """Return the lines of metrics.csv, without a last line that was cut off."""
        try:
            text = self.metrics_path.read_text(encoding="utf-8-sig", errors="replace")
        except FileNotFoundError:
            text = ""
        header, *lines = [line for line in text.replace("\0", "").split("\n") if line] or [""]
        commas = header.count(",")
        if lines and not text.endswith("\n") and (lines[-1].count(",") < commas or not self._was_saved_whole(text)):
            log.warning("%s ends in the middle of a line, which is left out.", self.metrics_path)
            lines.pop()
        if any(line.count(",") != commas for line in lines):  # pandas would fill up a short row
            raise _damaged(self.metrics_path)
        return MetricsText(self.metrics_path, header, "\n".join([*lines, ""]).encode(), len(lines))

    def write_metrics(self, rows: Sequence[Row]) -> None:
        self._columns = list(dict.fromkeys([*AXES, *(name for row in rows for name in row)]))
        write_text(self.metrics_path, self._lines([dict(zip(self._columns, self._columns, strict=True)), *rows]))

    def add_metrics(self, rows: Sequence[Row]) -> None:
        """Store the last of `rows`; the others are stored already."""
        if not set(rows[-1]) <= set(self._columns):
            self.write_metrics(rows)
            return
        with self.metrics_path.open("a", encoding="utf-8") as file:
            file.write(self._lines(rows[-1:]))

    def _lines(self, rows: Sequence[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()

    def _was_saved_whole(self, text: str) -> bool:
        """Tell whether the file is whole. An editor may drop the last line end, which alone loses nothing."""
        return self._parse_record().get("metrics_length") == len(text) + 1

    def _parse_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self.record_path.read_text(encoding="utf-8-sig"))
            version, _, _ = int(record["format"]), str(record["status"]), dict(record["settings"])
        except FileNotFoundError:
            raise InputError(f"{self.path} is not a run folder: it has no run.json.") from None
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise InputError(f"{self.record_path} is damaged or unreadable ({error}).") from None
        if version > FORMAT:
            raise InputError(f"{self.record_path} has format {version}, from a later pcode. Upgrade pcode.")
        for name, kind in _KINDS.items():
            value = record.get(name, kind())
            if not isinstance(value, kind) or (isinstance(value, list) and not all(isinstance(v, str) for v in value)):
                raise InputError(f"{self.record_path} is damaged: {name} has the wrong form.")
        return upgraded_record(record)


def parse_metrics(files: Sequence[MetricsText]) -> "pd.DataFrame":
    """Parse files that share a header in one go, since pandas takes milliseconds for each call. Gaps become NaN."""
    import pandas as pd

    from pcode.tables.table import EXACT_FLOATS

    header, count = files[0].header, sum(file.n_rows for file in files)
    if not count:
        return pd.DataFrame()
    content = b"".join([f"{header}\n".encode(), *(file.rows for file in files)])
    options: dict[str, Any] = {"keep_default_na": False, "na_values": ["", "nan", "NaN"], **EXACT_FLOATS}
    with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        table = pd.read_csv(io.BytesIO(content), **options)
        if len(table) == count and all(dtype.kind in "iuf" for dtype in table.dtypes):
            return table
    raise _damaged(files[0].path)


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged: it must hold a number for each column.")
