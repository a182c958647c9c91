"""Telling a run that has diverged from one that has met a hard batch."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pcode.problems.engines.base import Buffers
from pcode.problems.modules import node_buffers, undisturbed
from pcode.problems.problem import starting_row
from pcode.problems.scoring import Scorer
from pcode.rows import Rows
from pcode.training.block import Block, Run

GROWTH = 10  # times the starting loss
SAMPLE_SIZE = 4096


def largest_losses(block: Block, ending: Sequence[Run]) -> list[float]:
    """Return each run's largest batch loss on this rank's honest nodes. NaN counts as infinite.

    So do rows that are not finite, in the runs that are `ending`.
    """
    honest, losses = _honest(block.runs[0]), block.oracle.scores["loss"].cpu().numpy().reshape(len(block.runs), -1)
    largest = block.runs[0].problem_class.size_of_loss(losses[:, honest]).max(axis=1, initial=-sys.float_info.max)
    largest[[run.place for run in ending if not run.x[honest].sum().isfinite()]] = math.inf
    return np.where(np.isnan(largest), math.inf, largest).tolist()


def has_diverged(run: Run, loss: float, scorer: Scorer) -> bool:
    """Judge the largest batch loss of all ranks. Every rank must call it.

    A batch above the limit only raises a suspicion, which that node's loss on a fixed sample must confirm.
    """
    if not math.isfinite(loss):
        return True
    if run.loss_limit is None:
        run.loss_limit = max(1e3 if run.engine.problem.is_text else 1e5, GROWTH * loss)
    if loss <= run.loss_limit:
        return False
    run.block.update_rows()
    if any(run.transport.share(_is_confirmed(run, run.loss_limit, scorer))):
        return True
    run.loss_limit = 2 * loss  # so that batches like this one cost no further check
    return False


def _is_confirmed(run: Run, limit: float, scorer: Scorer) -> bool:
    engine, rows = run.engine, np.arange(len(run.x))[_honest(run)]
    suspects = rows[run.problem_class.size_of_loss(run.batch_losses[rows]) > limit]
    if not len(suspects):
        return False
    scorer = replace(scorer, with_gradients=False, subset=SAMPLE_SIZE, held=None, weights=None)

    def loss_of(x: Rows, buffers: Buffers) -> float:
        loss = scorer.training_loss(x, engine.with_fresh_statistics(x, buffers))
        return float(run.problem_class.size_of_loss(loss.numpy())[0])

    with undisturbed:
        first = node_buffers(engine.problem.model)
        first = {name: first[name].detach().to(values)[None] for name, values in run.buffers.items()}
    limit = max(limit, GROWTH * loss_of(starting_row(engine.problem).to(run.x)[None], first))
    return not all(
        loss_of(run.models[row : row + 1], {name: values[row : row + 1] for name, values in run.buffers.items()})
        <= limit
        for row in suspects
    )


def _honest(run: Run) -> slice | np.ndarray:
    return slice(None) if run.network.counted is None else run.network.counted[run.engine.hardware.nodes]
