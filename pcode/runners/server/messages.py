"""What the coordinator and the workers tell each other. Parameters and gradients go through the store instead."""

from dataclasses import dataclass, field

import torch

COORDINATOR = 0  # its rank; worker i has rank i + 1, and any further ranks serve

# The kinds of letters: the coordinator's that are answered, its one that is not, and those that ranks send unasked.
PREPARE, WORK, BACK_UP, RESTORE, END = "prepare", "work", "back up", "restore", "end"
OPEN = "open"
LEAVE, STOP = "leave", "stop"


@dataclass
class Order:
    worker: int
    batch: int  # which of the worker's own, from 1
    scores: list[str]  # those to report
    buffers: list[torch.Tensor]  # the worker's running statistics, which the coordinator keeps between steps


@dataclass
class Report:
    """Sent once the servers have the gradient."""

    worker: int
    bits_pulled: int
    bits_pushed: int
    samples: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    buffers: list[torch.Tensor] = field(default_factory=list)
    failure: str | None = None  # why there is no gradient
