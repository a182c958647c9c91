"""Scores of models on the whole training and test sets."""

import functools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch

from pcode.problems.engines.base import COUNT, WEIGHT, Buffers, Engine, Scores
from pcode.problems.engines.module import ModuleEngine
from pcode.problems.generators import GlobalGenerators
from pcode.problems.loss_reduction import LOG_PERPLEXITY
from pcode.problems.losses import SquaredError
from pcode.problems.optimum import Optimum
from pcode.problems.regulariser import Regulariser
from pcode.problems.samples import Samples
from pcode.randomness import Key
from pcode.rows import Rows


@dataclass(frozen=True)
class Scorer:
    engine: Engine
    regulariser: Regulariser
    chunk_size: int
    with_gradients: bool
    subset: int | None  # at most this many samples of each set, the same at every evaluation
    optimum: Optimum | None
    estimates_gradients: bool = True  # whether a subset may give a gradient's norm, which it overstates
    counted: np.ndarray | None = None  # whether each node counts, unless all do
    batch_size: int = 1  # This is the training batch, which is known to fit in memory.
    held: np.ndarray | None = None  # the training samples that count, unless all do
    weights: np.ndarray | None = None  # The objective weighs the training samples so. None means evenly.
    sets: tuple[str, ...] = ("train", "upper", "validation", "test")  # These are scored, if the problem has them.

    def __call__(
        self,
        x: Rows,
        buffers: Buffers,
        first: int | None,
        terms: torch.Tensor,
        residual: Callable[[Rows], Rows] = lambda gradients: gradients,
    ) -> Scores:
        """Return the scores of each model in `x`: the nodes' from `first` on, or lone models. Nothing is changed.

        The objective adds `terms` to the loss and the penalty. `residual` turns their gradients into what has a norm.
        """
        problem = self.engine.problem
        of_penalty = torch.zeros_like(x) if self.with_gradients else None
        own = self.engine.inspect(x, _copy(buffers), of_penalty)
        penalty = terms + own.pop("penalty", 0)
        scores: Scores = {}
        for name, samples in self._samples().items():
            means, gradients = self._means(x, _copy(buffers), samples, first)
            found = {"loss": means["loss"], "objective": means.pop("objective", means["loss"]) + penalty, **means}
            if problem.is_text or LOG_PERPLEXITY in found:
                found["ppl"] = found.pop(LOG_PERPLEXITY, means["loss"]).exp()
            if problem._scores_of_set and self.engine.with_tops:
                found |= problem._scores_of_set(x, map(samples.take, self._chunks(samples)))
            if gradients is not None and of_penalty is not None:
                found["grad_norm"] = (
                    torch.linalg.vector_norm(residual(gradients.add_(of_penalty)), dim=1).double().cpu()
                )
            scores |= {f"{name}_{metric}": values for metric, values in found.items()}
        return scores | own

    def on(self, engine: Engine) -> "Scorer":
        """Return a scorer like this one, for another engine and its problem."""
        if engine is self.engine:
            return self
        weights = engine.shards.sample_weights(self.counted)
        engine.require_scorable(size := engine.scoring_size(self.batch_size))
        engine.with_tops, held = self.engine.with_tops, None if weights.all() else np.flatnonzero(weights)
        are_even = not np.ptp(engine.shards.sizes)
        return replace(self, engine=engine, chunk_size=size, held=held, weights=None if are_even else weights)

    def objective(self, x: Rows, buffers: Buffers, along: Rows | None = None) -> tuple[torch.Tensor, Rows]:
        """Return each model's loss on the training set plus its penalty, and the gradient of that.

        Given `along`, it returns the Hessian's product with those rows, which needs an engine that takes autograd.
        """
        means, total = self._means(x, _copy(buffers), self.engine.problem.train, None, along)
        assert total is not None
        value, of_penalty = means.get("objective", means["loss"]), torch.zeros_like(x)
        if isinstance(self.engine, ModuleEngine) and self.engine.problem.penalty:
            value = value + self.engine.inspect(x, _copy(buffers), of_penalty, along)["penalty"]
        return value, total.add_(of_penalty)

    def takes_gradients(self, samples: Samples) -> bool:
        return self.with_gradients and (self.estimates_gradients or self.is_whole(samples))

    def training_loss(self, x: Rows, buffers: Buffers) -> torch.Tensor:
        """Return a lone model's mean loss on the training set, and score nothing else."""
        return self._means(x, _copy(buffers), self.engine.problem.train, None)[0]["loss"]

    def is_whole(self, samples: Samples) -> bool:
        return self.subset is None or self.subset >= self._size(samples)

    def count(self) -> int:
        """Return the samples that it scores, over all sets."""
        return sum(len(indices) for samples in self._samples().values() for indices in self._chunks(samples))

    def is_higher_better(self, column: str) -> bool:
        problem = self.engine.problem
        is_accuracy = column.endswith(("_top1", "_top5")) and not isinstance(problem.known_loss, SquaredError)
        return is_accuracy or column in problem.higher_is_better

    def _samples(self) -> dict[str, Samples]:
        return {
            name: samples for name in self.sets if (samples := getattr(self.engine.problem, name, None)) is not None
        }

    def _means(
        self, x: Rows, buffers: Buffers, samples: Samples, first: int | None, along: Rows | None = None
    ) -> tuple[Scores, Rows | None]:
        total, room = (torch.zeros_like(x), torch.empty_like(x)) if self.takes_gradients(samples) else (None, None)
        options = {} if along is None else {"along": along}
        sums: Scores = {}
        weights: dict[str, float] = {}
        generators = GlobalGenerators.all()
        for number, (indices, factor) in enumerate(self._weighed_chunks(samples)):
            # A Dataset may transform its samples at random.
            with generators.seeded(number) if samples.runs_user_code else nullcontext():
                batch, count = self.engine.scoring_batch(samples, indices)
            found = self.engine.measure(x, buffers, batch, room, first, **options)
            weight, counted = (float(found.pop(name)[0]) if name in found else count for name in (WEIGHT, COUNT))
            found |= {} if factor is None else {"objective": found["loss"]}
            shares = {"loss": weight, "objective": weight * (factor or 1)}
            for name, values in found.items():
                share = shares.get(name, counted)
                sums[name] = sums.get(name, 0) + share * values.double().cpu()
                weights[name] = weights.get(name, 0) + share
            if total is not None and room is not None:
                total.add_(room, alpha=shares["objective"])
        for name in weights.keys() & {"loss", "objective"}:
            weights[name] /= self._size(samples) if self.engine.sums_loss else 1
        means = {name: values / weights[name] for name, values in sums.items()}
        return means, None if total is None else total.div_(weights.get("objective", weights["loss"]))

    def _weighed_chunks(self, samples: Samples) -> Iterator[tuple[np.ndarray, float | None]]:
        if self.weights is None or samples is not self.engine.problem.train:
            yield from ((indices, None) for indices in self._chunks(samples))
        else:
            yield from self._training_chunks

    @functools.cached_property
    def _training_chunks(self) -> list[tuple[np.ndarray, float]]:
        """Divide the training samples so that those of a chunk have the same weight."""
        assert self.weights is not None
        samples = self.engine.problem.train
        chosen, chunks = np.concatenate(list(self._chunks(samples))), []
        for weight in np.unique(self.weights[chosen]):
            alike = chosen[self.weights[chosen] == weight]
            for indices in self._split(samples, alike):
                chunks.append((indices, float(weight) * len(samples)))
        return chunks

    def _size(self, samples: Samples) -> int:
        return len(self.held) if self.held is not None and samples is self.engine.problem.train else len(samples)

    def _chunks(self, samples: Samples) -> Iterator[np.ndarray]:
        if self.held is not None and self._size(samples) < len(samples):
            chosen = self.held if self.is_whole(samples) else self.held[_chosen(len(self.held), self.subset)]
            yield from self._split(samples, chosen)
        elif self.subset is None or self.is_whole(samples):
            yield from samples.chunks(max(self.chunk_size, samples.smallest_chunk))
        elif samples.ordered:  # running text is scored from its start
            left = self.subset
            for indices in samples.chunks(self.chunk_size):
                yield indices
                if (left := left - len(indices)) <= 0:
                    return
        else:
            yield from self._split(samples, _chosen(len(samples), self.subset))

    def _split(self, samples: Samples, indices: np.ndarray) -> list[np.ndarray]:
        size = max(self.chunk_size, samples.smallest_chunk)
        return np.split(indices, range(size, len(indices), size))


@functools.lru_cache(maxsize=8)
def _chosen(count: int, size: int) -> np.ndarray:
    return np.sort(Key.from_seed(0).child("scoring").generator().permutation(count)[:size])


def _copy(buffers: Buffers) -> Buffers:
    return {name: values.clone() for name, values in buffers.items()}
