"""What a run gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pcode.errors import InputError
from pcode.runs.folder import Row
from pcode.runs.table import as_frame

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class Result:
    """status: "finished" or "diverged"; "checked" after a dry run.
    metrics: a DataFrame with a row for each evaluation.
    parameters: nodes × d, in the order of model.parameters(). Under MPI it is whole on rank 0 only.
    settings: the flags that the run used, resolved.
    folder: the run folder, if there is one.
    """

    status: str
    settings: dict[str, Any] = field(repr=False)
    folder: Path | None = None
    parameters: torch.Tensor | None = field(default=None, repr=False)
    _rows: list[Row] = field(default_factory=list, repr=False)
    _build_model: Callable[[], nn.Module] | None = field(default=None, repr=False)

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        return as_frame(self._rows)

    def model(self) -> nn.Module:
        """The average model, as a new module in evaluation mode."""
        if self._build_model is None:
            raise InputError(
                "This result has no model in memory. Use save_model, or run in one process or under mpirun."
            )
        return self._build_model()
