"""pcode recommend: a saved recommender's top items for a user."""

import csv
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from pcode.cli.parser import Parser, count
from pcode.errors import require

if TYPE_CHECKING:
    from torch import nn

    from pcode.build.plan import Plan

DESCRIPTION = """List the items that a run's average model ranks highest, among those that the user has not rated.
Users and items go by the ids of your file. The output is CSV.

  pcode recommend runs/ngcf --user 196
  pcode recommend runs/ngcf --user 196 22 --top 3"""


def main(arguments: list[str]) -> int:
    parser = Parser("pcode recommend", DESCRIPTION)
    parser.add_argument("run", help="the folder of a run with --arch ngcf or sequence_dnn")
    parser.add_argument("--user", required=True, nargs="+", action="extend", metavar="ID")
    parser.add_argument("--top", type=count, default=10, metavar="N", help="items for each user (default: 10)")
    parser.add_argument("--data_dir", metavar="PATH", help="where the run's ratings are now, if they have moved")
    parser.add_argument("--model_dir", metavar="DIR", help="models from --save_model (default: the last checkpoint)")
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE", help="the run's plugins, if any")
    options = parser.parse_args(arguments)

    from pcode.build.plan import make_plan
    from pcode.build.workload import load_data
    from pcode.plots.escaping import for_spreadsheet
    from pcode.runs import RunFolder
    from pcode.runs.resume import changed_settings, with_stored_settings
    from pcode.workloads.recommenders.ratings import RECOMMENDERS, require_ratings
    from pcode.workloads.recommenders.top_items import find_user, recommend

    folder = RunFolder(Path(options.run).expanduser())
    record = folder.read_record()
    arch = record["settings"].get("arch")
    require(arch in RECOMMENDERS, f"{folder.path} is not a run of --arch {' or '.join(RECOMMENDERS)}.")
    moved = {"data_dir": options.data_dir} if options.data_dir else {}
    plan = make_plan(with_stored_settings({"resume": options.run, "plugin": options.plugin, **moved}))
    ratings = require_ratings(load_data(plan), arch)
    changes = "; ".join(changed_settings(record, plan))
    require(not changes, f"This differs from the run: {changes}. Set --data_dir to the ratings that it trained on.")
    users = [find_user(ratings, name) for name in options.user]
    model = _average_model(plan, folder.path, options.model_dir)
    rows = [
        (for_spreadsheet(str(ratings.user_ids[user])), rank, for_spreadsheet(item), f"{score:.6g}")
        for user in users
        for rank, (item, score) in enumerate(recommend(model, ratings, user, options.top), start=1)
    ]
    csv.writer(sys.stdout, lineterminator="\n").writerows([("user", "rank", "item", "score"), *rows])
    return 0


def _average_model(plan: "Plan", run: Path, model_dir: str | None) -> "nn.Module":
    import numpy as np
    import torch
    from safetensors import safe_open

    from pcode.build.workload import build_problem, split
    from pcode.problems.engines import Hardware, choose_engine
    from pcode.problems.saved_models import as_module, load_models
    from pcode.runs import RunFolder
    from pcode.runs.checkpoints import latest_good

    problem = build_problem(plan)
    if not model_dir and (latest := latest_good(RunFolder(run).checkpoints_path)):
        paths = [latest[0] / Path(file["name"]).name for file in latest[1]["files"]]
        x = torch.cat([safe_open(path, "pt").get_tensor("state.x") for path in paths])
        require(
            x.shape[1] == problem.layout.width,
            f"The run in {run} had other users or items. Set --data_dir to the ratings that it trained on.",
        )
    else:
        require(model_dir or (run / "models").is_dir(), f"{run} has no checkpoint and no models/. Give --model_dir.")
        hardware = Hardware(np.arange(plan.topology.n), torch.empty(0, dtype=getattr(torch, plan.settings.dtype)))
        engine = choose_engine(problem, split(problem, plan), hardware)
        x = engine.starting_rows()
        load_models(model_dir or str(run / "models"), engine, x)
    return as_module(problem, x.mean(dim=0), {})
