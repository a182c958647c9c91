"""What the oracle and the scorer ask of an engine."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from pcode.problems.batches import NodeBatches
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem, is_small, starting_row
from pcode.problems.samples import Batch, Samples, comes_in_bulk, count_of
from pcode.randomness import Key
from pcode.rows import Rows, clip_norms
from pcode.stopwatch import Stopwatch
from pcode.workers import Workers

Buffers = dict[str, torch.Tensor]  # each with a leading dimension of nodes
Scores = dict[str, torch.Tensor]  # a number for each node
# Entries of `measure` that say what a batch weighs in the loss, and in the other scores, where that is not its size.
WEIGHT, COUNT = "weight", "count"


@dataclass(frozen=True)
class Hardware:
    """This says where and how this rank computes."""

    nodes: np.ndarray
    like: torch.Tensor  # has the type and device of the rows
    workers: Workers = field(default_factory=Workers)
    watch: Stopwatch = field(default_factory=Stopwatch)
    devices: list[list[torch.device]] | None = None  # for each of `nodes`, those that share its batch
    micro_batch_size: int | None = None
    autocast: bool = False
    batch_nodes: bool | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.devices or self.micro_batch_size or self.autocast)


@dataclass(slots=True)
class Request:
    """The gradients of one group of nodes."""

    x: Rows  # all of this rank's rows, as is `out`
    out: Rows
    group: NodeBatches
    key: Key  # Dropout and augmentation draw from it.
    scores: Scores | None  # if given, buffers advance, and each of its entries takes each batch's score of that name
    along: Rows | None = None  # if given, `out` takes the Hessian times these rows. Only for `by_autograd` engines
    at_once: int | None = None  # samples that are known to fit in memory, if the batch is larger than the run's
    has_penalty: bool = True  # the problem's own

    def of_run(self, run: int) -> "Request":
        """Return what one run of a block would ask alone. Its tensors are views."""
        group, count = self.group, len(self.x) // len(self.group.sources)
        rows = slice(run * count, (run + 1) * count)
        return replace(
            self,
            x=self.x[rows],
            out=self.out[rows],
            group=NodeBatches(group.rows, group.indices[group.sources[run]], sizes=group.sizes),
            key=self.key.of_run(run),
            scores=self.scores and {name: values[rows] for name, values in self.scores.items()},
            along=None if self.along is None else self.along[rows],
        )


class Engine(ABC):
    joins_groups = False  # whether it gains from fewer, larger groups
    pads = False  # whether it takes batches of unequal size as one group
    batch_norm_buffers: frozenset[str] = frozenset()  # the names of those that training moves
    sums_loss = False  # whether a set's loss is the sum over its samples, of which `measure` gives the mean

    def __init__(self, problem: Problem, shards: Shards, hardware: Hardware) -> None:
        self.problem, self.shards, self.hardware = problem, shards, hardware
        self.layout = problem.layout
        self.buffers: Buffers = {}
        self.batch_sizes: set[int] = set()  # The run's steps take batches of these sizes.
        self.peers: list[Engine] = []  # In a block with several seeds, the engine that each seed would have alone.
        self.seeds: tuple[int, ...] = (0,)  # Which of those each run has.
        self.with_tops = True  # Whether `measure` must give accuracies, which an engine may otherwise skip.
        self._resident: dict[Samples, Samples] = {}

    @classmethod
    def suits(cls, problem: Problem, hardware: Hardware) -> bool:
        return True

    def agrees_with_autograd(self) -> bool:
        """Tell whether a first gradient is that of the user's own module, which may do more than its classes say."""
        return True

    def takes_blocks(self) -> bool:
        """Tell whether several runs gain from sharing this engine. `try_batches` must have been called."""
        return False

    def most_runs(self) -> int:
        """Count the runs that one call of `gradients` serves well."""
        return sys.maxsize if self.takes_blocks() else 1

    def join(self, peers: Sequence["Engine"], seeds: Sequence[int]) -> None:
        """Serve a block, given each seed's engine, this one first, and which of them each run has.

        `gradients` then takes the rows of all runs, as `NodeBatches.sources` describes them, and so do the buffers.
        """
        self.peers, self.seeds = list(peers) if len(peers) > 1 else [], tuple(seeds)
        if len(seeds) > 1:
            self.buffers = {name: torch.cat([peers[seed].buffers[name] for seed in seeds]) for name in self.buffers}

    def starting_rows(self) -> Rows:
        return starting_row(self.problem).to(self.hardware.like).repeat(len(self.hardware.nodes), 1)

    def try_batches(self, batch_sizes: set[int]) -> None:  # noqa: B027
        """Fail before the run if batches of these sizes cannot work."""

    def require_scorable(self, size: int) -> None:  # noqa: B027
        """Refuse a loss that cannot be put together from batches of this size."""

    def scoring_size(self, batch_size: int) -> int:
        """Return how many samples to score at once. A training batch fits, and small models gain from more."""
        return max(batch_size, 256) if is_small(self.problem) and not self.hardware.micro_batch_size else batch_size

    def scoring_batch(self, samples: Samples, indices: np.ndarray) -> tuple[Any, int]:
        """Return some samples as `measure` takes them, and the number of targets that their scores average over."""
        batch = self.take(samples, indices)
        return batch, count_of(batch)

    def take(self, samples: Samples, indices: np.ndarray) -> Batch:
        return self.resident(samples).take(indices)

    def resident(self, samples: Samples) -> Samples:
        """Move a set of plain tensors to the GPU as a whole, if it takes at most a quarter of what is free."""
        like = self.hardware.like
        if not (like.is_cuda and comes_in_bulk(samples)):
            return samples
        if samples not in self._resident:
            fits = samples.inputs.nbytes + samples.targets.nbytes <= torch.cuda.mem_get_info(like.device)[0] / 4
            self._resident[samples] = samples.moved_to(like.device) if fits else samples
        return self._resident[samples]

    @abstractmethod
    def gradients(self, request: Request) -> None: ...

    def clipped_sums(self, request: Request, limit: float) -> None:
        """Compute Σ g_j·min(1, limit/‖g_j‖) over each node's samples, and their total loss. Padding is allowed."""
        group, out, own = request.group, request.out, torch.empty_like(request.out)
        assert group.sizes is not None
        scores = request.scores and {name: torch.zeros_like(values) for name, values in request.scores.items()}
        for values in (out, *(request.scores or {}).values()):
            values[group.rows] = 0
        for row, indices, size in zip(count(group.rows.start), group.indices, group.sizes):
            for j in range(size):
                single = NodeBatches(slice(row, row + 1), indices[None, j : j + 1])
                self.gradients(Request(request.x, own, single, request.key.child(j), scores, has_penalty=False))
                out[row] += clip_norms(own[single.rows].clone(), limit)[0]
                for name, values in (request.scores or {}).items():
                    values[row] += scores[name][row]  # type: ignore[index]

    def require_samples_apart(self, asker: str) -> None:  # noqa: B027
        """Refuse a model or loss under which one sample has no gradient of its own."""

    @abstractmethod
    def measure(self, x: Rows, buffers: Buffers, batch: Any, gradients: Rows | None, first: int | None) -> Scores:
        """Return each model's mean scores on a `scoring_batch` in evaluation mode, and fill any `gradients`.

        The models are those of the nodes from `first` on. None stands for a lone model, such as the average.
        """

    def with_fresh_statistics(self, x: Rows, buffers: Buffers) -> Buffers:
        """Return the models' buffers, with batch norm's estimated on a fixed sample of all training data."""
        return buffers

    def inspect(self, x: Rows, buffers: Buffers, gradients: Rows | None) -> Scores:
        """Return each model's "penalty" and the problem's own metrics, and fill any `gradients` with the penalty's."""
        return {}


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Pin a large tensor, since its copy to a GPU would otherwise make the host wait."""
    if tensor.is_cpu and tensor.layout == torch.strided and tensor.nbytes > 2**16:
        with suppress(RuntimeError):  # The system may have none left to pin.
            return tensor.pin_memory()
    return tensor


@dataclass(frozen=True)
class TensorPlacement:
    """This says where a run keeps tensors, and in what type."""

    dtype: torch.dtype
    device: torch.device
    kept: frozenset[torch.dtype] = frozenset()  # types that stay as they are
    keeps_lists: bool = False  # else they become tuples

    def type_for(self, tensor: torch.Tensor) -> torch.dtype:
        if tensor.dtype in self.kept or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.dtype
        return self.dtype.to_complex() if tensor.is_complex() else self.dtype

    def __call__(self, value: Any) -> Any:
        """Place a tensor, or the tensors of a batch."""
        if isinstance(value, torch.Tensor):
            dtype = self.type_for(value)
            if value.dtype is dtype and value.device == self.device:
                return value
            is_for_gpu = self.device.type != "cpu"
            return (pinned(value) if is_for_gpu else value).to(self.device, dtype, non_blocking=is_for_gpu)
        if isinstance(value, Mapping):
            return {name: self(part) for name, part in value.items()}
        if isinstance(value, PackedSequence):
            return value.to(self.type_for(value.data)).to(self.device)  # type: ignore[arg-type]
        if isinstance(value, tuple | list):
            parts = [self(part) for part in value]
            return parts if self.keeps_lists and isinstance(value, list) else getattr(value, "_make", tuple)(parts)
        if isinstance(value, np.ndarray):
            return self(torch.tensor(value))
        return value.to(self.device) if hasattr(value, "to") else value
