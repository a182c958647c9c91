"""What is to be minimised."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from pcode.errors import InputError
from pcode.problems.losses import Loss, SquaredError, recognise
from pcode.problems.samples import Batch, Data, Samples, TensorSamples, as_samples, is_pair, join
from pcode.rows import Layout


class Problem:
    """A model, a loss and data: node i minimises the mean loss on its shard, plus the penalty.

    model: any module. Its current weights are every node's start, and it is never changed.
    loss: `loss(outputs, targets)`, the mean over a batch.
    train: a list with a shard for each node, or one set for `partition_data` to split. A set or a shard is a pair
        (inputs, targets) of tensors or arrays, or a torch Dataset of pairs.
    test: a set that every model is also scored on.
    penalty: `penalty(model)`, a term in the parameters that is added to every batch's loss.
    sampler: `sampler(shard, batch_size, rng)`, which draws a batch from a node's (inputs, targets), taking its
        randomness from the NumPy generator `rng`. Scores are still taken on the plain samples.
    metrics: `metrics(model)`, a dict of further numbers for each evaluation.
    higher_is_better: those of its keys whose worst node is the lowest.

    >>> inputs = torch.randn(40, 3)
    >>> problem = Problem(nn.Linear(3, 1), nn.MSELoss(), train=(inputs, inputs.sum(dim=1, keepdim=True)))
    >>> problem.layout.width
    4
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        train: Any,
        test: Any = None,
        *,
        penalty: Callable[[nn.Module], torch.Tensor] | None = None,
        sampler: Callable[[Batch, int, np.random.Generator], Batch] | None = None,
        metrics: Callable[[nn.Module], Mapping[str, float]] | None = None,
        higher_is_better: Iterable[str] = (),
    ) -> None:
        if not isinstance(model, nn.Module) or not trainable(model):
            raise InputError("The model of a Problem must be a torch.nn.Module with trainable parameters.")
        if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
            raise InputError("The model has lazy layers. Pass a batch through it first, so that they get their size.")
        for name, function in {"loss": loss, "penalty": penalty, "sampler": sampler, "metrics": metrics}.items():
            if isinstance(function, type) or not (callable(function) or (function is None and name != "loss")):
                raise InputError(f"The {name} of a Problem must be a function, or an instance that can be called.")
        self.model, self.loss = model, loss
        self.penalty, self.sampler, self.metrics = penalty, sampler, metrics
        self.higher_is_better = frozenset(higher_is_better)
        self.is_text = False
        self.validation: Samples | None = None
        self.shard_sizes: tuple[int, ...] | None = None
        if isinstance(train, list | tuple) and train and not is_pair(train):
            shards = [as_samples(shard, f"Shard {node} of train") for node, shard in enumerate(train)]
            train, self.shard_sizes = join(shards), tuple(map(len, shards))
        self.train = as_samples(train, "train")
        self.test = None if test is None else as_samples(test, "test")
        targets = self.train.targets if isinstance(self.train, TensorSamples) else None
        self.known_loss = recognise(loss, targets)
        if isinstance(self.known_loss, SquaredError):  # torch's would compare a column of outputs with a row of targets
            self.loss = self.known_loss

    @classmethod
    def from_data(cls, model: nn.Module, loss: Loss, data: Data) -> "Problem":
        problem = cls(model, loss, data.train, data.test)
        problem.shard_sizes, problem.is_text = data.shard_sizes, data.vocabulary is not None
        return problem

    @property
    def layout(self) -> Layout:
        return Layout(parameter.shape for parameter in trainable(self.model))

    def decayed(self) -> list[bool]:
        """For each parameter tensor, whether weight decay acts on it."""
        norms = (
            m for m in self.model.modules() if isinstance(m, _BATCH_NORM) or getattr(m, "exempt_from_decay", False)
        )
        exempt = {parameter for module in norms for parameter in module.parameters()}
        return [parameter not in exempt for parameter in trainable(self.model)]


_BATCH_NORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BATCH_NORM) for module in model.modules())
