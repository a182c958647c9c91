"""Figures, tables and the report, from the DataFrame of `pcode.load`."""

from pcode.plots.choosing import best
from pcode.plots.front import pareto
from pcode.plots.graph import draw_graph
from pcode.plots.heat import sensitivity
from pcode.plots.lines import curves
from pcode.plots.page import report
from pcode.plots.saving import save, save_table
from pcode.plots.split import draw_split
from pcode.plots.tables import summary, time_to_target
from pcode.plots.writers import format_table, print_table

__all__ = [
    "best",
    "curves",
    "draw_graph",
    "draw_split",
    "format_table",
    "pareto",
    "print_table",
    "report",
    "save",
    "save_table",
    "sensitivity",
    "summary",
    "time_to_target",
]
