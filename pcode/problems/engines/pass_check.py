"""The check, before training, that a common pass gives what plain autograd gives node by node."""

import copy
from dataclasses import replace

import numpy as np
import torch

from pcode.errors import log
from pcode.problems.batches import NodeBatches
from pcode.problems.engines.base import Request
from pcode.problems.engines.passes import PassEngine
from pcode.problems.engines.preflight import Preflight
from pcode.problems.engines.survey import UnbatchableError
from pcode.problems.engines.vmapped import KeyedNoise, VmappedReplica
from pcode.randomness import Key
from pcode.rows import Rows
from pcode.stopwatch import Stopwatch
from pcode.workers import Workers

CHECKED_ROWS, CHECKED_SAMPLES = 3, 8
_ROUNDING = {torch.float64: 1e-6, torch.float32: 1e-3}


def checked_indices(engine: PassEngine) -> np.ndarray:
    size = min(max(engine.batch_sizes, default=2), int(engine.shards.sizes.min()))
    size = size if engine.problem.train.ordered else min(size, CHECKED_SAMPLES)
    return np.stack([engine.shards.of(node % len(engine.shards.sizes))[:size] for node in range(CHECKED_ROWS)])


def faults_beside(engine: PassEngine, other: PassEngine) -> set[str]:
    """Return the tasks in which a common pass of this engine's module differs from the loop on the other engine's.

    The comparison is in float64 where the module allows it, since a small term could hide in float32's rounding.
    """
    for dtype in dict.fromkeys([torch.float64, engine.hardware.like.dtype]):
        try:
            twin, x = _twin(other, dtype)
            twin._survey = engine._survey
            wanted = {task: _trial(twin, task, x, is_batched=False) for task in ("gradients", "scores")}
        except Exception as error:
            log.debug("The model cannot be checked in %s: %r", dtype, error)
            continue
        assert engine._survey is not None
        twin._vmapped = VmappedReplica(engine.problem, dtype, x.device, engine._survey.calls)
        return {task for task in wanted if not _agrees(twin, task, x, wanted[task])}
    return {"gradients", "scores"}


def _twin(engine: PassEngine, dtype: torch.dtype) -> tuple[PassEngine, Rows]:
    """Return an engine of the first few nodes, on which trials leave no trace, and unlike rows for it."""
    twin, nodes = copy.copy(engine), np.arange(CHECKED_ROWS) % len(engine.shards.sizes)
    like = engine.hardware.like.to(dtype)
    twin.hardware = replace(engine.hardware, nodes=nodes, like=like, workers=Workers(), watch=Stopwatch())
    twin._replicas, twin._held, twin.peers = {}, {}, []
    twin._orders, twin._rows = {}, {}
    preflight = Preflight(engine.problem, like)
    return twin, torch.stack([preflight.start.lerp(preflight.nearby, each) for each in (1, -1, 2)])


def _trial(engine: PassEngine, task: str, x: Rows, is_batched: bool) -> dict[str, torch.Tensor]:
    """Return by name all that a task gives. Nothing that the model does can reach `x`."""
    engine.buffers, x, out = engine._first_buffers(), x.clone(), torch.zeros_like(x)
    indices, key = checked_indices(engine), Key.from_seed(0)
    if task == "scores":
        with engine._seeded_data(0):
            batch, _ = engine.scoring_batch(engine.problem.train, indices[0])
        scores = (engine._all_scores if is_batched else engine._scores_by_node)(x, engine.buffers, batch, out)
    else:
        scores = {"loss": x.new_zeros(len(x))}
        if is_batched:
            engine._all_gradients(Request(x, out, NodeBatches(slice(0, len(x)), indices), key, scores))
        for row in () if is_batched else range(len(x)):
            request = Request(x, out, NodeBatches(slice(row, row + 1), indices[row : row + 1]), key, scores)
            if x.is_cuda and engine._survey and engine._survey.is_random:
                engine._noise = KeyedNoise(engine._seeds(key, request.group.rows))
            engine._node_by_node(request, engine.buffers)
            engine._noise = None
    # A tensor's gradient may be zero but for rounding, so each is measured beside a little of the whole.
    floor = 0.01 * out.norm(dim=1, keepdim=True)
    gradients = {f"gradient {i}": torch.cat([out[:, own], floor], 1) for i, own in enumerate(engine.layout.columns)}
    return gradients | scores | {f"buffer {name}": values for name, values in engine.buffers.items()}


def _agrees(twin: PassEngine, task: str, x: Rows, wanted: dict[str, torch.Tensor]) -> bool:
    try:
        _require_close(_trial(twin, task, x, is_batched=True), wanted, _ROUNDING[x.dtype])
    except Exception as error:
        log.debug("From now on, %s are taken node by node: %r", task, error)
        return False
    return True


def _require_close(found: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor], tolerance: float) -> None:
    for name in found.keys() | wanted.keys():
        ours, theirs = (each[name].double().reshape(CHECKED_ROWS, -1) for each in (found, wanted))
        if not ((ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1) + 1e-12).all():
            raise UnbatchableError(f"gives another {name}")
