"""How plot, table and report choose their runs."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pcode.cli.parser import Parser, user_path
from pcode.parameters import FLAGS

if TYPE_CHECKING:
    import pandas as pd

_FIX_THE_GRAPH = tuple(name for name, flag in FLAGS.items() if flag.group == "Graph")
_FIX_THE_SPLIT = ("data", "n_nodes", "partition_data", "dirichlet_alpha")


def add_selection(parser: Parser) -> None:
    parser.add_argument("folder", metavar="DIR", type=user_path, help="a run folder, or any folder above some")
    parser.add_argument(
        "--where", action="append", default=[], metavar="NAME=VALUE", help="keep only these runs; may be repeated"
    )


def selected_runs(options: Namespace) -> "pd.DataFrame":
    from pcode.plots.choosing import where
    from pcode.plots.looks import reserve_places
    from pcode.runs import load

    frame = load(options.folder)
    reserve_places(frame)
    return where(frame, options.where) if options.where else frame


def graph_and_split(folder: Path, frame: "pd.DataFrame") -> tuple[Any, Any]:
    """Those of the first run, each only where the runs agree on it. An all-reduce baseline does not count."""
    from pcode.runs import describe

    runs = frame.drop_duplicates("run")
    if "graph_topology" in runs:
        gossiping = runs["graph_topology"].notna() & (runs["graph_topology"] != "complete")
        runs = runs[gossiping] if gossiping.any() else runs

    def agree(names: tuple[str, ...]) -> bool:
        return all(runs[name].nunique() <= 1 for name in names if name in runs)

    if not (agree(_FIX_THE_GRAPH) or agree(_FIX_THE_SPLIT)):
        return None, None
    first = folder / runs["run"].iloc[0]  # if `folder` is itself the run, this is just its name
    graph, split = describe.graph_and_split(first if (first / "run.json").exists() else folder)
    return graph if agree(_FIX_THE_GRAPH) else None, split if agree(_FIX_THE_SPLIT) else None
