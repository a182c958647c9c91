"""The gradients, scores and penalties of many rows of any module, each in one pass under vmap."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from pcode.problems.engines.base import WEIGHT, Buffers, Hardware, Request, Scores
from pcode.problems.engines.module import ModuleEngine
from pcode.problems.engines.preflight import Preflight
from pcode.problems.engines.replica import copy_all
from pcode.problems.engines.stacking import Loaded, Source, load_batches
from pcode.problems.engines.survey import Survey
from pcode.problems.engines.vmapped import KeyedNoise, MemoryOrders, VmappedReplica, unfused
from pcode.problems.loss_reduction import accuracies
from pcode.problems.partitions import Shards
from pcode.problems.problem import Problem
from pcode.rows import Rows, clip_norms, even_ranges, to_device

CPU_PASS = 2**21  # The numbers of a pass that still gains from a CPU's caches.
GPU_SHARE = 8  # A pass may take this fraction of a GPU's memory.
_ALL = slice(None)


class PassEngine(ModuleEngine):
    """The forward pass runs under vmap, and plain autograd differentiates the sum of the rows' losses."""

    def __init__(self, problem: Problem, shards: Shards, hardware: Hardware) -> None:
        super().__init__(problem, shards, hardware)
        self._clip = getattr(problem.model, "gradient_clip", 0)
        self._noise: KeyedNoise | None = None  # In the check, it gives a GPU's loop the masks of a common pass.
        self._rows: dict[int, int] = {}  # in a pass, by the size of a batch
        self._orders: dict[tuple, list[list[int]]] = {}  # by the shapes of a batch

    @cached_property
    def _survey(self) -> Survey | None:
        """A subclass decides whether the module may take common passes."""
        raise NotImplementedError

    @cached_property
    def _vmapped(self) -> VmappedReplica:
        assert self._survey is not None
        return VmappedReplica(self.problem, self.hardware.like.dtype, self.hardware.like.device, self._survey.calls)

    def _all_gradients(self, request: Request) -> None:
        group, runs = request.group, len(request.group.sources)
        cases, of_runs = _distinct(group.sources, self.seeds if self.peers and runs > 1 else (0,) * runs)
        indices = group.indices if group.indices.ndim == 3 else group.indices[None]
        engines: Sequence[Any] = self.peers or [self]
        sources = [Source(engines[seed], indices[each], request.key.of_run(run)) for each, seed, run in cases]
        loaded, count = self._load(sources, of_runs, group.rows), runs * group.n_nodes

        def own(values: torch.Tensor) -> torch.Tensor:
            """This has the axes runs × nodes, unless those are all of the rows."""
            return values if values.shape[0] == count else values.unflatten(0, (runs, -1))[:, group.rows]

        def flat(values: torch.Tensor) -> torch.Tensor:
            return values if values.shape[0] == count else own(values).flatten(0, 1)

        x, along = flat(request.x), None if request.along is None else flat(request.along)
        out = request.out if x is request.x else torch.empty_like(x)
        buffers = {name: flat(values) for name, values in self.buffers.items()}
        scores, moved = self._gradients_of(x, buffers, loaded, out, request, along)
        pairs = [] if out is request.out else [(request.out, out)]
        if request.scores is not None:
            pairs += [(values, scores[name]) for name, values in request.scores.items()]
            pairs += zip(self.buffers.values(), moved, strict=True)
        if pairs:
            targets = [own(target) for target, _ in pairs]
            copy_all(targets, [found.reshape(each.shape) for each, (_, found) in zip(targets, pairs, strict=True)])

    def _all_clipped_sums(self, request: Request, limit: float) -> None:
        """Each sample is a row of its own."""
        group, nodes = request.group, request.group.n_nodes
        assert group.sizes is not None
        x, width = request.x[group.rows], max(1, int(group.sizes.max()))
        total = torch.zeros_like(x)
        sums = {name: torch.zeros_like(values[group.rows]) for name, values in (request.scores or {}).items()}
        for part in _parts(width, max(1, self._rows_in_a_pass(1) // nodes)):
            columns = np.arange(width)[part]
            sources = [Source(self, group.indices[:, j : j + 1], request.key.child(int(j))) for j in columns]
            loaded, rows = self._load(sources, tuple(range(len(columns))), group.rows), x.repeat(len(columns), 1)
            buffers = {name: torch.cat([values[group.rows]] * len(columns)) for name, values in self.buffers.items()}
            out = torch.empty_like(rows)
            scores, _ = self._gradients_of(rows, buffers, loaded, out, replace(request, has_penalty=False))
            is_padding = to_device(columns[:, None] >= group.sizes, x)
            total += clip_norms(out, limit).view(-1, *x.shape).masked_fill_(is_padding[..., None], 0).sum(dim=0)
            for name, values in sums.items():
                values += scores[name].view(-1, nodes).masked_fill(is_padding, 0).sum(dim=0)
        request.out[group.rows] = total
        for name, values in (request.scores or {}).items():
            values[group.rows] = sums[name]

    def _gradients_of(
        self, x: Rows, buffers: Buffers, loaded: Loaded, out: Rows, request: Request, along: Rows | None = None
    ) -> tuple[Scores, list[torch.Tensor]]:
        """Fill `out`, and return the rows' scores and new buffers."""
        assert self._survey is not None
        replica, size = self._vmapped, loaded.size
        penalty, with_tops = replica.problem.penalty if request.has_penalty else None, len(request.scores or ()) > 1
        may_be_void = self._reduction.traces or self.problem.loss_weight is not None

        def of_row(*tensors: torch.Tensor) -> Scores:
            outcome = replica.forward(loaded.batch_of(*tensors), self._reduction.traces or with_tops)
            found = accuracies(outcome, self.problem.known_loss)[0] if with_tops else {}
            found |= {"loss": outcome.loss.reshape(()) if outcome.loss.ndim else outcome.loss} | (
                {"penalty": penalty(replica.model)} if penalty else {}
            )
            if may_be_void:
                found[WEIGHT] = to_device(torch.as_tensor(self._reduction.weight(outcome, size)), x).reshape(())
            return found

        def one_pass(part: slice) -> tuple[Scores, list[torch.Tensor]]:
            weights, into, noise = replica.weights(_cut(x, part)), _cut(out, part), None
            direction = None if along is None else along[part]
            if orders is not None:
                used, of_rows = np.unique(loaded.of_rows[part], return_inverse=True)
                noise = KeyedNoise([loaded.starts[each] for each in used], of_rows, orders)
            own = {name: _cut(values, part) for name, values in buffers.items()}
            found, moved = replica.map(of_row, weights, own, [_cut(each, part) for each in loaded.tensors], True, noise)
            loss, term = found["loss"], found.pop("penalty", None)
            if not may_be_void:
                _differentiate(loss if term is None else loss + term.reshape(-1), weights, into, direction)
                return found, moved
            is_void = found.pop(WEIGHT) == 0  # With no target that counts, torch's mean is NaN.
            _differentiate(loss, weights, into, direction).masked_fill_(is_void[:, None], 0)
            if term is not None:
                into += _differentiate(term, weights, torch.empty_like(into), direction)
            return found | {"loss": loss.masked_fill(is_void, 0)}, moved

        orders = None if not self._survey.is_random else self._memory_orders(loaded) if x.is_cpu else []
        with replica.borrowed(), torch.enable_grad():
            passes = [one_pass(part) for part in _parts(x.shape[0], self._rows_in_a_pass(size))]
        if along is None and self._clip:
            clip_norms(out, self._clip)
        return ({}, []) if request.scores is None or not (request.scores or buffers) else _joined(passes)

    def _memory_orders(self, loaded: Loaded) -> list[list[int]]:
        """Take a plain pass once for each shape of batch, to see in what order the loop would fill its masks."""
        if (shapes := tuple(each.shape[1:] for each in loaded.tensors)) not in self._orders:
            preflight = Preflight(self.problem, self.hardware.like)
            with preflight.replica(preflight.start, training=True) as replica, MemoryOrders() as seen:
                replica.forward(loaded.batch_of(*(each[0].clone() for each in loaded.tensors)))
            self._orders[shapes] = seen.orders
        return self._orders[shapes]

    def _all_scores(
        self, x: Rows, buffers: Buffers, batch: Any, gradients: Rows | None, along: Rows | None = None
    ) -> Scores:
        replica, (samples, size), passes = self._vmapped, batch, []
        samples = replica.place(samples)

        def of_row() -> Scores:
            loss, scores = self._scored(replica, samples, size)
            return scores | {"loss": loss.reshape(())}

        with replica.borrowed(), torch.set_grad_enabled(gradients is not None):
            for part in _parts(len(x), self._rows_in_a_pass(size)):
                weights = replica.weights(x[part])
                own = {name: values[part] for name, values in buffers.items()}
                with self._seeded(0):
                    passes.append(replica.map(of_row, weights, own, (), training=False))
                if gradients is not None:
                    direction = None if along is None else along[part]
                    _differentiate(passes[-1][0]["loss"], weights, gradients[part], direction)
        scores, moved = _joined(passes)
        copy_all(list(buffers.values()), moved)
        return {name: values.double().cpu() for name, values in scores.items()}

    def _all_penalties(
        self, found: Scores, x: Rows, buffers: Buffers, gradients: Rows | None, along: Rows | None
    ) -> None:
        replica, penalty = self._vmapped, self._vmapped.problem.penalty
        assert penalty is not None
        with replica.borrowed(), torch.set_grad_enabled(gradients is not None), self._seeded(0):
            weights = replica.weights(x)
            values, _ = replica.map(lambda: {"penalty": penalty(replica.model).sum()}, weights, buffers, (), False)
            if gradients is not None:
                _differentiate(values["penalty"], weights, gradients, along)
        found["penalty"] = values["penalty"].detach().double().cpu()

    def _load(self, sources: list[Source], of_runs: tuple[int, ...], rows: slice) -> Loaded:
        assert self._survey is not None
        return load_batches(self, sources, of_runs, rows, self._vmapped.place, self._survey.is_random)

    def _rows_in_a_pass(self, size: int) -> int:
        """Count by the GPU's whole memory, since what is free would make the rounding differ from run to run."""
        assert self._survey is not None
        if size in self._rows:
            return self._rows[size]
        like = self.hardware.like
        room = torch.cuda.mem_get_info(like.device)[1] // (GPU_SHARE * like.itemsize) if like.is_cuda else CPU_PASS
        of_row = size * self._survey.activations + 2 * self.layout.width
        of_row += sum(values[0].numel() for values in self.buffers.values())
        return self._rows.setdefault(size, max(1, int(room // of_row)))

    def _precision(self) -> AbstractContextManager[Any]:
        return super()._precision() if self._noise is None else unfused(self._noise)


@lru_cache(maxsize=256)
def _distinct(sources: tuple[int, ...], seeds: tuple[int, ...]) -> tuple[list[tuple[int, int, int]], tuple]:
    """Return the distinct pairs of source and seed, each with its first run, and the pair that each run has."""
    pairs = list(zip(sources, seeds, strict=True))
    distinct = list(dict.fromkeys(pairs))
    return [(*pair, pairs.index(pair)) for pair in distinct], tuple(map(distinct.index, pairs))


def _parts(count: int, most: int) -> list[slice]:
    return [_ALL] if count <= most else [slice(each.start, each.stop) for each in even_ranges(count, -(-count // most))]


def _cut(values: torch.Tensor, part: slice) -> torch.Tensor:
    return values if part is _ALL else values[part]


def _differentiate(values: torch.Tensor, weights: list[torch.Tensor], out: Rows, along: Rows | None = None) -> Rows:
    """Write each row's gradient of its value into `out`, or the product of its Hessian with its row of `along`."""
    if not values.requires_grad:
        return out.zero_()
    if along is None and out.is_cpu:  # The checks in autograd.grad would take a tenth of a small model's step.
        ones, run = _ones(values.shape, values.dtype), torch.autograd.Variable._execution_engine.run_backward
        found = run((values,), (ones,), False, False, tuple(weights), allow_unreachable=True, accumulate_grad=False)
    else:
        found = torch.autograd.grad(values.sum(), weights, create_graph=along is not None, allow_unused=True)
    gradients = (torch.zeros_like(own) if each is None else each for each, own in zip(found, weights, strict=True))
    pieces = [each if each.ndim == 2 else each.reshape(out.shape[0], -1) for each in gradients]
    if along is None:
        return torch.cat(pieces, dim=1, out=out)
    return _differentiate(torch.cat(pieces, dim=1) * along, weights, out)


@lru_cache(maxsize=16)
def _ones(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.ones((), dtype=dtype, device="cpu").expand(shape)


def _joined(passes: list[tuple[Scores, list[torch.Tensor]]]) -> tuple[Scores, list[torch.Tensor]]:
    def join(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).detach()

    scores, buffers = zip(*passes, strict=True)
    moved = [join(each) for each in zip(*buffers, strict=True)]
    return {name: join([each[name] for each in scores]) for name in scores[0]}, moved
