"""A run is a folder: run.json, metrics.csv, log.txt and checkpoint/."""

from pcode.runs.folder import AXES, RunFolder
from pcode.runs.table import load

__all__ = ["AXES", "RunFolder", "load"]
