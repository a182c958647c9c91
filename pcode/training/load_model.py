"""`pcode.load_model`: a trained model, from a run's last checkpoint or the models that it saved."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from pcode.errors import log, require
from pcode.network.byzantine import honest_nodes
from pcode.problems.engines.base import Buffers
from pcode.problems.engines.replica import Replica
from pcode.problems.generators import generators_restored
from pcode.problems.modules import frozen
from pcode.problems.saved_models import AVERAGE_ROW, CPU, Trained, Weights, as_module, read_average_buffers, read_model
from pcode.rows import Rows
from pcode.runs.checkpoints import latest_good
from pcode.runs.folder import RunFolder
from pcode.runs.provenance.fingerprint import fingerprint
from pcode.training.checkpointer import OF_AVERAGE, OF_NODES
from pcode.training.plan import make_plan
from pcode.training.resume import require_same_run, with_stored_settings
from pcode.training.workload import build_problem

_BUFFER = "state.buffers."


def load_model(
    folder: str | os.PathLike, node: int | None = None, into: nn.Module | None = None, **flags: Any
) -> nn.Module:
    """Return the average model of a run, or that of one node, in evaluation mode.

    into: a module that takes the weights. Unset, one is built from the run's settings, which reads its data.
    flags: what that needs beyond the folder: `plugin`, `data_dir` if the data has moved, or the `problem` in memory.
        `model_dir` takes the models that `save_model` wrote, in place of the last checkpoint.
    """
    run = RunFolder(Path(folder).expanduser())
    record, model_dir = run.read_record(), flags.pop("model_dir", None)
    if into is None:
        missing = [name for name in record.get("objects", ()) if name not in flags]
        require(not missing, f"The run had {' and '.join(missing)} in memory. Pass a module for the weights, as into=.")
        plan = require_same_run(record, make_plan(with_stored_settings({"resume": str(run.path), **flags})))
        with generators_restored():
            problem = build_problem(plan)
    require(into is None or not flags, f"With into, the model is not built, so {', '.join(flags)} cannot act.")
    model = problem.model if into is None else into
    require(isinstance(model, nn.Module), f"into must be a torch.nn.Module, not a {type(model).__name__}.")
    if then := record.get("in_memory", {}).get("frozen weights"):
        require(then.endswith(fingerprint(frozen(model))), "This model's frozen weights are not those of the run.")
    online = record.get("online")
    if model_dir is None and (latest := latest_good(run.checkpoints_path)):
        if record["status"] != "finished":
            log.warning("The run in %s has not finished. This is its model at step %d.", run.path, latest[1]["step"])
        nodes = _of_checkpoint([latest[0] / Path(file["name"]).name for file in latest[1]["files"]])
        online = latest[1]["network"].get("churn", {}).get("online")
    else:
        saved = Path(model_dir or _saved_in(run, record)).expanduser()
        require(saved.is_dir(), f"{run.path} has no checkpoint, and there is no {saved}. Give --model_dir.")
        dtype = getattr(torch, record["settings"].get("dtype", "float32"))
        with Replica(problem, dtype, CPU).borrowed() if into is None else nullcontext():
            nodes = _of_files(saved, record["settings"]["n_nodes"], model)
    attackers = record["settings"].get("byzantine_ids")
    trained = _with_average(*nodes, honest_nodes(len(nodes[0]), attackers) if attackers else online or slice(None))
    return as_module(problem, trained.of(node)) if into is None else trained.of(node).load_into(into)


def _saved_in(run: RunFolder, record: dict[str, Any]) -> Path:
    settings = record["settings"]
    is_input = settings.get("load_model") and record.get("has_ledger")  # earlier releases saved over their start
    is_elsewhere = settings.get("save_model") and settings.get("model_dir") and not is_input
    return Path(record.get("directory", "."), settings["model_dir"]) if is_elsewhere else run.path / "models"


def _of_checkpoint(paths: list[Path]) -> tuple[Rows, Buffers, Buffers]:
    """Return the nodes' rows and buffers, and those of the average model's buffers that were stored."""
    files = [safe_open(path, "pt") for path in paths]

    def joined(name: str) -> torch.Tensor:
        return torch.cat([file.get_tensor(name) for file in files])

    def under(prefix: str) -> Buffers:
        names = files[0].keys()
        return {name.removeprefix(prefix): joined(name) for name in names if name.startswith(prefix)}

    of_average = {name: values[0] for name, values in under(OF_AVERAGE).items()}
    return joined("state.x"), under(_BUFFER) | under(OF_NODES), of_average


def _of_files(folder: Path, n_nodes: int, model: nn.Module) -> tuple[Rows, Buffers, Buffers]:
    nodes = [read_model(folder / f"local_model_{node}.pth", model) for node in range(n_nodes)]
    buffers = {name: torch.stack([each.buffers[name] for each in nodes]) for name in nodes[0].buffers}
    return torch.stack([each.row for each in nodes]), buffers, read_average_buffers(folder)


def _with_average(rows: Rows, buffers: Buffers, of_average: Buffers, counted: Any) -> Trained:
    means = {name: each[counted].mean(dim=0) if each.is_floating_point() else each[0] for name, each in buffers.items()}
    means = {name: of_average.get(name, mean) for name, mean in means.items()}
    average = of_average.get(AVERAGE_ROW, rows[counted].mean(dim=0))
    return Trained(Weights(average, means), rows[:, : len(average)], buffers)
