"""Nodes' models as plain state dicts, which any torch program can load."""

import copy
import os
from pathlib import Path

import torch
from torch import nn

from pcode.durable import replacing
from pcode.errors import InputError, require
from pcode.problems.engines.base import Buffers, Engine
from pcode.problems.problem import Problem, trainable
from pcode.rows import Rows


def as_module(problem: Problem, row: torch.Tensor, buffers: Buffers) -> nn.Module:
    """A copy of the problem's model, on the CPU and in evaluation mode, with these parameters and buffers."""
    model = copy.deepcopy(problem.model).to("cpu", row.dtype).eval()
    for parameter, values in zip(trainable(model), problem.layout.views(row), strict=True):
        parameter.data.copy_(values)
    for name, values in buffers.items():
        model.get_buffer(name).copy_(values)
    return model


def require_place(folder: Path, flag: str, may_hold_models: bool) -> None:
    """Before training, which would otherwise be lost at its end."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    require(existing.is_dir() and os.access(existing, os.W_OK), f"Cannot write to {folder}. Choose another --{flag}.")
    is_free = may_hold_models or not any(folder.glob("local_model_*.pth"))
    require(is_free, f"{folder} holds models already, which would be overwritten. Choose another --{flag}.")


def save_models(folder: Path, engine: Engine, x: Rows) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for place, node in enumerate(engine.hardware.nodes):
        model = as_module(engine.problem, x[place], {name: values[place] for name, values in engine.buffers.items()})
        with replacing(folder / f"local_model_{node}.pth") as draft, draft.open("wb") as file:
            torch.save(model.state_dict(), file)


def load_models(folder: str, engine: Engine, x: Rows) -> None:
    model = copy.deepcopy(engine.problem.model).to("cpu", x.dtype)
    n = len(engine.shards.sizes)
    is_all = not Path(folder, f"local_model_{n}.pth").exists()
    require(is_all, f"{folder} holds the models of more than {n} nodes. Set --n_nodes to their number.")
    for place, node in enumerate(engine.hardware.nodes):
        path = Path(folder, f"local_model_{node}.pth")
        if not path.is_file():
            raise InputError(f"{path} is missing: --model_dir needs a model for each node, as --save_model writes.")
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:  # torch lets through whatever a damaged file provokes
            raise InputError(f"{path} is damaged, or holds more than tensors. pcode loads only state dicts.") from None
        try:
            model.load_state_dict(state)
        except (RuntimeError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not of this model. {' '.join(str(error).split())[:300]}") from None
        x[place] = torch.cat([parameter.detach().reshape(-1) for parameter in trainable(model)])
        for name, values in engine.buffers.items():
            values[place] = model.get_buffer(name)
