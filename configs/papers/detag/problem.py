"""A ring that mixes slowly, as we recall it from DeTAG's experiments, and a small set to train on it."""

import numpy as np
from torch.nn import functional

import pcode


@pcode.graphs.register("slack_ring")
def slack_ring(n_nodes: int, kappa: float = 0.1) -> np.ndarray:
    """κW + (1 − κ)I, where W is the ring's."""
    own = np.eye(n_nodes)
    return kappa * (own + np.roll(own, 1, axis=0) + np.roll(own, -1, axis=0)) / 3 + (1 - kappa) * own


@pcode.datasets.register("small_fashion")
def small_fashion(data_dir: str, data_mirror: str | None = None) -> pcode.Data:
    """16,000 images of Fashion-MNIST, pooled to 7 × 7 and standardized."""
    whole = pcode.datasets.build("fashion_mnist", {"data_dir": data_dir, "data_mirror": data_mirror})
    parts = [each.take(np.arange(min(len(each), 16_000))) for each in (whole.train, whole.test)]
    rows = [functional.avg_pool2d(images, 4).flatten(1) for images, _ in parts]
    mean, deviation = rows[0].mean(dim=0), rows[0].std(dim=0)
    train, test = (((own - mean) / deviation, labels) for own, (_, labels) in zip(rows, parts, strict=True))
    return pcode.Data(train, test, (49,), 10)
