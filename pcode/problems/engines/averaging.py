"""Pure averaging: f_i(x) is half the mean squared distance from x to the node's samples."""

import numpy as np
import torch
from torch import nn

from pcode.problems.engines.base import Buffers, Engine, Hardware, Request, Scores
from pcode.problems.problem import Problem
from pcode.problems.samples import Batch
from pcode.rows import Rows


class Averaging(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.x = nn.Parameter(torch.zeros(size))

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return self.x - points.flatten(1)


class AveragingEngine(Engine):
    @classmethod
    def suits(cls, problem: Problem, hardware: Hardware) -> bool:
        return isinstance(problem.model, Averaging)

    def starting_rows(self) -> Rows:
        means = [self._points(self.shards.of(node)).mean(dim=0) for node in self.hardware.nodes]
        return torch.stack(means)

    def gradients(self, request: Request) -> None:
        group = request.group
        loaded = {} if group.loaded is None else group.loaded
        if not loaded:
            centres, spreads = zip(*(_moments(self._points(indices)) for indices in group.indices), strict=True)
            loaded |= {"centres": torch.stack(centres), "spreads": torch.stack(spreads)}
        slopes = torch.sub(request.x[group.rows], loaded["centres"], out=request.out[group.rows])
        if request.scores:
            request.scores["loss"][group.rows] = (slopes.square().sum(dim=1) + loaded["spreads"]) / 2

    def measure(self, x: Rows, buffers: Buffers, batch: Batch, gradients: Rows | None, first: int | None) -> Scores:
        centre, spread = _moments(batch[0].to_dense().flatten(1).to(x))
        slopes = torch.sub(x, centre, out=gradients)
        return {"loss": (slopes.square().sum(dim=1) + spread) / 2}

    def _points(self, indices: np.ndarray) -> torch.Tensor:
        return self.problem.train.take(indices)[0].to_dense().flatten(1).to(self.hardware.like)


def _moments(points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    centre = points.mean(dim=0)
    return centre, (points - centre).square().sum(dim=1).mean()
