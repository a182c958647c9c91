"""A stand-in for epsilon's rows, which are unit vectors too."""

import torch

import pcode


@pcode.datasets.register("unit_vectors")
def unit_vectors(n_nodes: int, data_dim: int, manual_seed: int) -> pcode.Data:
    """A random unit vector for each node."""
    rows = torch.randn(n_nodes, data_dim, generator=torch.Generator().manual_seed(manual_seed), dtype=torch.float64)
    samples = rows / rows.norm(dim=1, keepdim=True), torch.zeros(n_nodes)
    return pcode.Data(samples, None, (data_dim,), None, shard_sizes=(1,) * n_nodes)
