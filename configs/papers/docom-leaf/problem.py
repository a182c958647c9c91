"""The synthetic set of LEAF (Caldas et al., 2018) as DoCoM's authors drew it, and the loss that they print."""

import random

import numpy as np
import torch
from torch import nn

import pcode
from pcode.problems.losses import Sigmoid

TASKS, FEATURES, CLASSES = 25, 1000, 5
SEED, SEED_OF_ORDER, SEED_OF_SPLIT = 931231, 1639016083, 1639016114


@pcode.datasets.register("leaf_tasks")
def leaf_tasks() -> pcode.Data:
    """Each task has its own centre and its own multiple of one linear classifier. The order of the draws is LEAF's."""
    sizes = np.minimum(np.random.RandomState(SEED).lognormal(3, 2, TASKS).astype(int) + 5, 1000)
    rng, tasks = np.random.RandomState(SEED), []
    classifier = rng.normal(size=(FEATURES + 1, CLASSES))
    mean_multiple = rng.normal(rng.normal())
    for size in sizes:
        rng.uniform()  # LEAF chooses a cluster, of which there is one
        centre = rng.normal(rng.normal(), size=FEATURES)
        rows = rng.normal(centre, np.arange(1, FEATURES + 1) ** -0.6, (size, FEATURES))
        scores = rng.normal(mean_multiple, 0.1) * (classifier[0] + rows @ classifier[1:])
        tasks.append((rows, (scores + rng.normal(0, 0.1, scores.shape)).argmax(axis=1)))
    random.Random(SEED_OF_ORDER).shuffle(tasks)
    splitter = random.Random(SEED_OF_SPLIT)
    kept = [sorted(splitter.sample(range(len(labels)), int(0.6 * len(labels)))) for _, labels in tasks]
    train = [np.concatenate([task[part][own] for task, own in zip(tasks, kept, strict=True)]) for part in (0, 1)]
    return pcode.Data(tuple(train), None, (FEATURES,), CLASSES, shard_sizes=tuple(map(len, kept)))


@pcode.models.register("leaf_classifier")
def leaf_classifier(data: pcode.Data) -> pcode.Problem:
    inputs, labels = data.train.take(np.arange(len(data.train)))

    def printed(model: nn.Module) -> dict[str, float]:
        squares = sum(each.square().sum() for each in model.parameters())
        loss = Sigmoid()(model(inputs.to(squares)), labels.to(squares.device))
        return {"printed_loss": float(loss / CLASSES + squares / (2 * len(labels)))}

    shards = list(zip(inputs.split(data.shard_sizes), labels.split(data.shard_sizes), strict=True))
    return pcode.Problem(nn.Linear(FEATURES, CLASSES), Sigmoid(), shards, metrics=torch.no_grad()(printed))
