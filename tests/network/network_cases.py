"""The problems of the reference values for real networks."""

import numpy as np
import torch
from cases import golden
from torch import nn

import pcode

NETWORKS = golden("networks")
MESH = NETWORKS["problems"]["mesh"]
SPELLS = {"mean_online": 20, "mean_offline": 10, "compute_time": 1}
TRACE = {"availability": [[0, 0, 4], [0, 9, 99], [1, 0, 6], [1, 11, 99], [3, 3, 14], [4, 0, 2], [4, 9, 99]]}


class Tensors(nn.Module):
    """A linear model whose weights are cut into tensors of these shapes."""

    def __init__(self, shapes):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(shape, dtype=torch.float64) for shape in shapes)

    def forward(self, rows):
        return rows @ torch.cat([part.reshape(-1) for part in self.parts])[:, None]


def in_tensors(given, shapes):
    shards = [(np.array(a), np.array(b)[:, None]) for a, b in zip(given["A"], given["b"], strict=True)]
    return pcode.Problem(Tensors(shapes), nn.MSELoss(), train=shards)
