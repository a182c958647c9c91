"""The logistic regression that we recall from CP-SGD's experiments."""

import torch

import pcode

SAMPLES, FEATURES = 200, 10


@pcode.datasets.register("coin_tosses")
def coin_tosses(n_nodes: int, manual_seed: int) -> pcode.Data:
    """Normal samples, with labels that do not depend on them."""
    generator, count = torch.Generator().manual_seed(manual_seed), n_nodes * SAMPLES
    rows = torch.randn(count, FEATURES, generator=generator, dtype=torch.float64)
    labels = torch.randint(2, (count,), generator=generator)
    return pcode.Data((rows, labels), None, (FEATURES,), 2, shard_sizes=(SAMPLES,) * n_nodes)
