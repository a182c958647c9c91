"""Any torch module, by autograd, a node at a time."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from pcode.errors import InputError
from pcode.problems.engines.base import Buffers, Engine, Hardware, Request, Scores
from pcode.problems.engines.replica import GlobalGenerators, Replica
from pcode.problems.losses import class_scores
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem, has_batch_norm
from pcode.problems.samples import Batch, count_of
from pcode.randomness import Draws, Key
from pcode.rows import Rows, even_blocks

PYTHON_OVERHEAD = 1_000_000  # of one backward pass, in multiplications
_AS_IS = nullcontext()


class ModuleEngine(Engine):
    def __init__(self, problem: Problem, shards: Shards, hardware: Hardware) -> None:
        super().__init__(problem, shards, hardware)
        self._replicas: dict[tuple[int, torch.device], Replica] = {}
        self._generators = GlobalGenerators()
        self._of_dataset = GlobalGenerators()  # any of a Dataset's samples may draw from any generator
        self._of_dataset.used = {"numpy", "python"}
        self._held: dict[int, Batch] = {}
        self._is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in problem.model.modules())
        self._cost = 2 * self.layout.width  # of a sample, at least
        self.buffers = {
            name: buffer.detach().expand(len(hardware.nodes), *buffer.shape).clone()
            for name, buffer in self._replica().model.named_buffers()
        }
        splits = hardware.micro_batch_size or any(len(devices) > 1 for devices in hardware.devices or [])
        if splits and getattr(problem.model, "carries_state", False):
            raise InputError("A model that carries state between steps cannot split its batch, by micro-batch or GPU.")

    def rehearse(self, batch_sizes: set[int]) -> None:
        row, indices = self.starting_rows()[0], self.shards.of(0)
        sizes = {part.stop - part.start for size in batch_sizes for _, part in self._parts(0, size)}
        trial = max(sizes) if self.problem.train.ordered else min(2, max(sizes))
        with self._generators.watched():
            try:
                loss = self._trial_loss(row, indices[:trial])
            except (RuntimeError, IndexError) as error:
                raise InputError(f"The model and its loss fail on a batch of the training data: {error}") from error
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("The loss must return one number, the mean over the batch, as a tensor with a gradient.")
        if 1 in sizes and has_batch_norm(self.problem.model):
            try:
                self._trial_loss(row, indices[:1])
            except ValueError:
                raise InputError(
                    "A batch would hold a single sample, which batch norm cannot normalise. "
                    "Change --batch_size, so that no shard leaves one over, or use --norm group."
                ) from None

    def gradients(self, request: Request) -> None:
        group, nodes = request.group, self.hardware.nodes
        seeds = [0] * group.n_nodes
        if self._generators.used or self.problem.train.runs_user_code:
            seeds = Draws(request.key.child("dropout"), nodes[group.rows]).integers(1, np.uint64)[:, 0].tolist()

        def work(share: slice) -> None:
            with torch.enable_grad():
                for i in range(share.start, share.stop):
                    self._gradient(request, i, seeds[i] >> 2)

        self.hardware.workers.share(group.n_nodes, group.batch_size * self._cost - PYTHON_OVERHEAD, work)

    def measure(self, x: Rows, buffers: Buffers, batch: Batch, gradients: Rows | None, first: int | None) -> Scores:
        def work(share: slice) -> list[Scores]:
            replica, found = self._replica(), []
            for i in range(share.start, share.stop):
                replica.become(x[i], buffers, i, training=False)
                # cuDNN cannot take the gradient of a recurrent layer in evaluation mode.
                avoids_cudnn = x.is_cuda and gradients is not None and self._is_recurrent
                with torch.set_grad_enabled(gradients is not None), _without_cudnn() if avoids_cudnn else _AS_IS:
                    with self._seeded(0), self._precision():
                        outputs, targets = replica.forward(batch)
                        loss = replica.loss(outputs, targets)
                    if gradients is not None:
                        replica.backward(loss, gradients[i])
                replica.store_buffers(buffers, i)
                found.append({"loss": loss.detach().reshape(()), **self._tops(outputs, targets)})
            return found

        shares = self.hardware.workers.share(len(x), count_of(batch) * self._cost - PYTHON_OVERHEAD, work)
        return _stacked([scores for share in shares for scores in share])

    def inspect(self, x: Rows, buffers: Buffers, gradients: Rows | None) -> Scores:
        if not (self.problem.penalty or self.problem.metrics):
            return {}
        replica, found = self._replica(), []
        for i, row in enumerate(x):
            replica.become(row, buffers, i, training=False)
            scores: dict[str, Any] = {}
            with self._generators.seeded(0), torch.enable_grad():
                if self.problem.penalty:
                    penalty = self.problem.penalty(replica.model)
                    scores["penalty"] = penalty.item()
                    if gradients is not None:
                        replica.backward(penalty, gradients[i])
            with self._generators.seeded(0), torch.no_grad():
                scores |= self.problem.metrics(replica.model) if self.problem.metrics else {}
            found.append({name: torch.tensor(float(value), dtype=torch.float64) for name, value in scores.items()})
        return _stacked(found)

    def _gradient(self, request: Request, i: int, seed: int) -> None:
        group = request.group
        place, indices = group.rows.start + i, group.indices_of(slice(i, i + 1))[0]
        scores: dict[str, Any] = dict.fromkeys(request.scores or (), 0.0)
        for number, (device, part) in enumerate(self._parts(place, len(indices))):
            replica, weight = self._replica(device), (part.stop - part.start) / len(indices)
            replica.become(request.x[place], self.buffers, place, training=True)
            with self._seeded(seed + number):
                with self.hardware.watch("data"), self._seeded_data(seed + number):
                    batch = self._draw(place, indices[part], request.key, number)
                with self._precision():
                    outputs, targets = replica.forward(batch)
                    loss = replica.loss(outputs, targets)
                    objective = loss + self.problem.penalty(replica.model) if self.problem.penalty else loss
            replica.backward(objective, request.out[place], weight, add=number > 0)
            if request.scores is not None:
                replica.store_buffers(self.buffers, place)
            if request.scores:
                found = {"loss": loss.detach(), **(self._tops(outputs, targets) if len(scores) > 1 else {})}
                scores = {name: scores[name] + weight * found[name].to(request.x.device) for name in scores}
        for name, values in (request.scores or {}).items():
            values[place] = scores[name]
        if limit := getattr(self.problem.model, "gradient_clip", 0):
            request.out[place] *= (limit / request.out[place].norm()).clamp(max=1)

    def _parts(self, place: int, size: int) -> list[tuple[torch.device | None, slice]]:
        """A batch cut up among the node's devices, and then into micro-batches."""
        if not (self.hardware.devices or self.hardware.micro_batch_size):
            return [(None, slice(0, size))]
        devices = self.hardware.devices[place] if self.hardware.devices else [None]
        step = self.hardware.micro_batch_size or size
        return [
            (device, slice(start, min(start + step, block.stop)))
            for device, block in zip(devices, even_blocks(size, len(devices)), strict=True)
            for start in block[::step]
        ]

    def _draw(self, place: int, indices: np.ndarray, key: Key, number: int = 0) -> Batch:
        train = self.problem.train
        if not (self.problem.sampler or train.augmented):
            return train.take(indices)
        node = int(self.hardware.nodes[place])
        rng = key.child("samples", number, node).generator()
        if self.problem.sampler:
            if node not in self._held:
                self._held[node] = train.take(self.shards.of(node))
            return self.problem.sampler(self._held[node], len(indices), rng)
        return train.draw(indices, rng)

    def _trial_loss(self, row: torch.Tensor, indices: np.ndarray) -> Any:
        replica = self._replica()
        replica.become(row, self.buffers, 0, training=True)
        with torch.enable_grad():
            if self.problem.penalty:
                self.problem.penalty(replica.model)
            return replica.loss(*replica.forward(self._draw(0, indices, Key.from_seed(0))))

    def _tops(self, outputs: Any, targets: Any) -> Scores:
        if not (isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)):
            return {}
        classifies = outputs.ndim == 2 and outputs.shape[1] > 1 and targets.ndim == 1 and targets.dtype == torch.int64
        if not (self.problem.known_loss or classifies):
            return {}
        score = self.problem.known_loss.top_scores if self.problem.known_loss else class_scores
        tops = score(outputs.detach().reshape(len(targets), -1).T[None], targets.reshape(1, -1))
        return {name: values.double().mean() for name, values in tops.items()}

    def _replica(self, device: torch.device | None = None) -> Replica:
        name = threading.get_ident(), device or self.hardware.like.device
        if name not in self._replicas:
            self._replicas[name] = Replica(self.problem, self.hardware.like.dtype, name[1])
        return self._replicas[name]

    def _seeded(self, seed: int) -> AbstractContextManager[None]:
        return self._generators.seeded(seed) if self._generators.used else _AS_IS

    def _seeded_data(self, seed: int) -> AbstractContextManager[None]:
        return self._of_dataset.seeded(seed ^ 2**40) if self.problem.train.runs_user_code else _AS_IS

    def _precision(self) -> AbstractContextManager[Any]:
        if not self.hardware.autocast:
            return _AS_IS
        return torch.autocast(self.hardware.like.device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Not cudnn.flags, which resets the other flags, and fails once their precision has been set."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _stacked(found: list[Scores]) -> Scores:
    return {name: torch.stack([scores[name] for scores in found]).double().cpu() for name in found[0]}
