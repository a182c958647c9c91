"""What the oracle and the scorer ask of an engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pcode.problems.batches import Group
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem, trainable
from pcode.problems.samples import Samples, count_of
from pcode.randomness import Key
from pcode.rows import Rows
from pcode.stopwatch import Stopwatch
from pcode.workers import Workers

Buffers = dict[str, torch.Tensor]  # each with a leading dimension of nodes
Scores = dict[str, torch.Tensor]  # a number for each node


@dataclass(frozen=True)
class Hardware:
    """Where and how this rank computes."""

    nodes: np.ndarray
    like: torch.Tensor  # has the type and device of the rows
    workers: Workers = field(default_factory=Workers)
    watch: Stopwatch = field(default_factory=Stopwatch)
    devices: list[list[torch.device]] | None = None  # for each of `nodes`, those that share its batch
    micro_batch_size: int | None = None
    autocast: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.devices or self.micro_batch_size or self.autocast)


@dataclass(slots=True)
class Request:
    """The gradients of one group of nodes."""

    x: Rows  # all of this rank's rows, as is `out`
    out: Rows
    group: Group
    key: Key  # of dropout and augmentation
    scores: Scores | None  # if given, buffers advance, and each of its entries takes each batch's score of that name


class Engine(ABC):
    pads = False  # whether it takes whole shards of unequal size as one group

    def __init__(self, problem: Problem, shards: Shards, hardware: Hardware) -> None:
        self.problem, self.shards, self.hardware = problem, shards, hardware
        self.layout = problem.layout
        self.buffers: Buffers = {}

    @classmethod
    def suits(cls, problem: Problem, hardware: Hardware) -> bool:
        return True

    def starting_rows(self) -> Rows:
        start = torch.cat([parameter.detach().reshape(-1) for parameter in trainable(self.problem.model)])
        return start.to(self.hardware.like).repeat(len(self.hardware.nodes), 1)

    def rehearse(self, batch_sizes: set[int]) -> None:  # noqa: B027
        """Fail before the run if batches of these sizes cannot work."""

    def scoring_size(self, batch_size: int) -> int:
        """Samples to score at once. A training batch is known to fit, and small models gain from more."""
        is_small = self.layout.width < 100_000 and not self.hardware.micro_batch_size
        return max(batch_size, 256) if is_small else batch_size

    def scoring_batch(self, samples: Samples, indices: np.ndarray) -> tuple[Any, int]:
        """Some samples as `measure` takes them, and the number of targets that their scores are a mean over."""
        batch = samples.take(indices)
        return batch, count_of(batch)

    @abstractmethod
    def gradients(self, request: Request) -> None: ...

    @abstractmethod
    def measure(self, x: Rows, buffers: Buffers, batch: Any, gradients: Rows | None, first: int | None) -> Scores:
        """Each model's mean scores on a `scoring_batch`, in evaluation mode; the gradients too, if there is room.

        The models are those of the nodes from `first` on. None stands for a lone model, such as the average.
        """

    def inspect(self, x: Rows, buffers: Buffers, gradients: Rows | None) -> Scores:
        """Each model's "penalty" and the problem's own metrics; the penalty's gradients too, if there is room."""
        return {}


def placed(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """The tensors of a batch on the device, and those of floats in the run's type."""
    if isinstance(value, torch.Tensor):
        dtype = dtype if value.is_floating_point() else value.dtype
        return value if value.dtype is dtype and value.device == device else value.to(device, dtype, non_blocking=True)
    if isinstance(value, dict):
        return {name: placed(part, dtype, device) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return tuple([placed(part, dtype, device) for part in value])
    return placed(torch.tensor(value), dtype, device) if isinstance(value, np.ndarray) else value
