"""What a run gives back."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pcode.errors import InputError
from pcode.problems.problem import Problem
from pcode.problems.saved_models import Trained, as_module
from pcode.runs.folder import Row
from pcode.runs.table import as_frame
from pcode.training.load_model import load_model

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class Result:
    """status: "finished" or "diverged"; "checked" after a dry run.
    metrics: a DataFrame with a row for each evaluation.
    parameters: nodes × d, in the order of model.parameters(), and in a bilevel problem followed by v.
        Under MPI it is whole on rank 0 only.
    settings: the flags that the run used, resolved.
    folder: the run folder, if there is one.
    """

    status: str
    settings: dict[str, Any] = field(repr=False)
    folder: Path | None = None
    parameters: torch.Tensor | None = field(default=None, repr=False)
    _rows: list[Row] = field(default_factory=list, repr=False)
    _trained: Trained | None = field(default=None, repr=False)
    _problem: Problem | None = field(default=None, repr=False)
    _warned: dict[str, str] = field(default_factory=dict, repr=False)

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        return as_frame(self._rows)

    def model(self, node: int | None = None, into: nn.Module | None = None) -> nn.Module:
        """Return the average model or one node's in evaluation mode, as a new module or as `into`."""
        if self._trained and self._problem:
            weights = self._trained.of(node)
            return as_module(self._problem, weights) if into is None else weights.load_into(into)
        if self.folder is None:
            raise InputError("This result has no model in memory. Give the run an `out`, or run it in one process.")
        plugins = {"plugin": self.settings["plugin"]} if self.settings.get("plugin") and into is None else {}
        return load_model(self.folder, node, into, **plugins)
