"""The least-squares problem on which MoTEF's authors show a speed-up."""

import math

import torch
from torch import nn

import pcode

SIZE = 20


@pcode.datasets.register("motef_quadratics")
def motef_quadratics(n_nodes: int, manual_seed: int) -> pcode.Data:
    """f_i = ½‖(i/√n)x − b_i‖², where b_i is normal with deviation √10/i."""
    i, scale = torch.arange(1, n_nodes + 1, dtype=torch.float64)[:, None], math.sqrt(SIZE / 2)  # the loss is a mean
    noise = torch.randn(n_nodes, SIZE, generator=torch.Generator().manual_seed(manual_seed), dtype=torch.float64)
    rows, targets = (i / math.sqrt(n_nodes))[:, :, None] * torch.eye(SIZE), math.sqrt(10) / i * noise
    samples = scale * rows.flatten(0, 1), scale * targets.flatten()
    return pcode.Data(samples, None, (SIZE,), None, shard_sizes=(SIZE,) * n_nodes)


@pcode.models.register("near_the_optimum")
def near_the_optimum(data: pcode.Data) -> nn.Module:
    """Least squares, starting at x* + 1/20. The rows are multiples of the unit vectors."""
    rows, targets = data.train.inputs, data.train.targets
    model = nn.Linear(SIZE, 1, bias=False).double()
    model.weight.data[0] = (rows * targets[:, None]).sum(dim=0) / rows.square().sum(dim=0) + 1 / SIZE
    return model
