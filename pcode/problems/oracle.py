"""What an algorithm may ask of the problem."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from pcode.errors import InputError, require
from pcode.kernels.entries import fresh_like
from pcode.per_run import Split
from pcode.problems.accountant import Accountant
from pcode.problems.batches import Batches, NodeBatches
from pcode.problems.engines.base import Engine, Request, Scores
from pcode.problems.engines.by_node import Engines
from pcode.problems.engines.replay import Replay
from pcode.problems.nonsmooth import Nonsmooth
from pcode.problems.privacy import PrivateGradient
from pcode.problems.regulariser import Regulariser
from pcode.problems.transforms import Gradient, Query, Regularisation, Transform
from pcode.randomness import Key
from pcode.row_watch import paused, unwatched
from pcode.rows import Rate, Rows

EVERY_NODE = slice(None)


class Oracle:
    """`gradient(x)` is U = G + w·X, each node's gradient on this iteration's batch, as a tensor that you may keep.

    Further calls within an iteration see the same batch, dropout and noise, and leave batch-norm statistics alone.
    Only the noise of differential privacy is new at each call.
    """

    def __init__(
        self,
        engines: Engines,
        batches: Batches,
        transforms: Sequence[Transform],
        key: Key,
        nonsmooth: Nonsmooth | None = None,
        private: PrivateGradient | None = None,
    ) -> None:
        engine = self._engine = engines.main
        self.layout, self.nonsmooth = engine.layout, nonsmooth
        self.samples = 0  # The gradient evaluations of each run, on this rank.
        self.tokens = 0  # The tokens in those, if the samples are windows of text.
        self.text: Any = engine.problem.train if hasattr(engine.problem.train, "tokens_in") else None
        self._runs = len(batches.sources)
        # The node of each row, and its number among the draws, which counts on from one run of a block to the next.
        self._nodes = np.tile(batches.nodes, self._runs)
        self._numbers = batches.nodes if self._runs == 1 else np.arange(len(self._nodes))
        self.scores: Scores = {"loss": engine.hardware.like.new_zeros(len(self._nodes), dtype=torch.float64)}
        self.passes = math.prod(transform.passes for transform in transforms)  # over a batch, for one gradient
        self._engines, self.batches, self._transforms, self._private = engines, batches, transforms, private
        self._regularisers = [each.regulariser for each in transforms if isinstance(each, Regularisation)]
        self._chain, self._key = self._chained(), key.child("oracle")
        self.on_work: Callable[[Any], None] | None = None  # told how many batches each node computes, for the clock
        self.is_online: np.ndarray | None = None  # for each node; the gradients of the others are not counted
        self._has_samples_apart = False
        self._relay: Callable[[Engine, Request], None] | None = None  # It takes the engines' requests, if it is set.
        self._groups: list[NodeBatches] | None
        self._unscored: Scores | None  # for the first call on a batch
        self.begin_step(0)

    @unwatched
    def __call__(self, x: Rows, decay_at: Rows | None = None) -> Rows:
        """Return U. With `decay_at` = Z it is G + w·Z, where G is still taken at X."""
        scores, self._unscored = self._unscored, None
        if self.on_work:
            self.on_work(self.passes)
        query = Query(x, self._numbers, self._batch_key, self._groups or self._batch(), scores, decay_at)
        return self._estimate(query, EVERY_NODE if self.is_online is None else self.is_online)

    def fresh(self) -> None:
        """Move on to a new batch, with new dropout and noise."""
        self._renewals += 1
        self._groups, self._batch_key = None, self._key.child(self._step, "fresh", self._renewals)
        self._unscored = self._unscored or {}

    @paused()
    def value(self, x: Rows) -> torch.Tensor:
        """Return each node's f_i on this batch, of which U is the gradient."""
        return self._value(x, self._regularisers)

    def _value(self, x: Rows, regularisers: Sequence[Regulariser]) -> torch.Tensor:
        self._require_open("value")
        scores, engine = {"loss": torch.zeros_like(self.scores["loss"])}, self._engine
        with self._engines.keeping_buffers():
            self._plain(x, self._batch(), 1, scores=scores)
            own = engine.inspect(x, engine.buffers, None)["penalty"] if engine.problem.penalty else 0
        return (scores["loss"].cpu() + own + sum(each.value(x) for each in regularisers)).to(x)

    @paused()
    def hvp(self, x: Rows, v: Rows) -> Rows:
        """Return the Hessian of that f_i, times each node's row of `v`."""
        return self._product(x, v.expand_as(x), self._regularisers)

    def _product(self, x: Rows, v: Rows, regularisers: Sequence[Regulariser]) -> Rows:
        self._require_open("hvp")
        product = self._plain(x, self._batch(), 1, along=v)
        for regulariser in regularisers:
            regulariser.add_hessian_product(product, x, v)
        return product

    def exact(self, x: Rows) -> Rows:
        """Return U on the whole shard, without noise, clipping or `sam`."""
        self._require_plain_samples("exact")
        return self._on_whole_shards(x).add_(Oracle.regularisation(self, x))

    def _on_whole_shards(self, x: Rows, source: tuple[Engines, Batches] | None = None, **options: Any) -> Rows:
        """Return G. It notes the losses too, by which a step that takes no other gradient is watched for divergence."""
        engines, batches = source or (self._engines, self.batches)
        size, scores = batches.full_sizes, None if source or options else self._unscored or None
        options |= {"engines": engines, "at_once": max(2, int(size.max()))}
        with engines.keeping_buffers():
            return self._plain(x, batches.whole(self._step), batches.shards.sizes / size, scores, **options)

    @property
    def shard_sizes(self) -> torch.Tensor:
        return torch.as_tensor(self.batches.shards.sizes[self._nodes], device=self.scores["loss"].device)

    @property
    def largest_shard(self) -> int:
        """This is the largest on any rank. State with an entry a sample should be this wide, to move between ranks."""
        return int(self.batches.shards.sizes.max())

    @property
    def indices(self) -> torch.Tensor:
        """These say where this batch's samples lie in each node's shard. A shorter batch ends in −1."""
        self._require_fixed_shards("indices")
        width = self.batches.sizes_at(self._step, self._renewals > 0).max()
        positions = np.full((self._runs, len(self.batches.nodes), width), -1)
        for group in self._batch():
            positions[:, group.rows, : group.batch_size] = self.batches.positions(group)
        return torch.as_tensor(positions.reshape(-1, width), device=self.scores["loss"].device)

    @paused()
    def per_sample(self, x: Rows, indices: Any) -> torch.Tensor:
        """Return U of each sample at these positions in the shards, as nodes × samples × parameters. −1 gives 0."""
        self._require_fixed_shards("per_sample")
        if not self._has_samples_apart:
            self._engine.require_samples_apart("gradient.per_sample")
            self._has_samples_apart = True
        batches, positions = self.batches, torch.as_tensor(indices).cpu().numpy()
        is_table = positions.dtype.kind == "i" and positions.ndim > 0 and positions.shape[:-1] in ((), (len(x),))
        require(is_table, "gradient.per_sample takes whole numbers, in a row for each node or in one for all.")
        positions, sizes = np.broadcast_to(positions, (len(x), positions.shape[-1])), batches.shards.sizes
        is_within = (positions >= -1) & (positions < sizes[self._nodes, None])
        require(is_within.all(), "gradient.per_sample got a position beyond a node's shard. Put −1 in its place.")
        found, before = x.new_empty(*positions.shape, x.shape[1]), self.samples
        if len(set(counts := (positions >= 0).reshape(self._runs, -1).sum(axis=1).tolist())) > 1:
            raise Split(counts, "asks for different numbers of samples in different runs")
        for j, group in enumerate(batches.of_samples(positions.clip(0))):
            found[:, j] = self._estimate(Query(x, self._numbers, self._batch_key, [group], None), EVERY_NODE)
        self.samples = before + self.passes * counts[0]
        if self.on_work:
            full = batches.full_sizes
            self.on_work(self.passes * np.minimum(positions.shape[1], np.maximum(sizes, full)) / full)
        return found.masked_fill_(torch.as_tensor(positions < 0, device=x.device)[..., None], 0)

    def prox(self, z: Rows, s: Rate) -> Rows:
        """Return prox_s of the problem's non-smooth term, as a new tensor. `s` may be a column."""
        return self.nonsmooth.prox(z, s) if self.nonsmooth else z.clone()

    def project(self, z: Rows) -> Rows:
        """Return Π(Z), the projection on the problem's manifolds, as a new tensor. Free tensors stay as they are."""
        return z.clone()

    def tangent(self, x: Rows, z: Rows) -> Rows:
        """Return T(Z), the projection on the manifolds' tangent space at X, as a new tensor."""
        return z.clone()

    def lower(self, x: Rows) -> Rows:
        """Return ∇g of a bilevel problem on this batch, with 0 in the columns of v."""
        raise InputError("gradient.lower needs a bilevel problem.")

    def upper(self, x: Rows) -> Rows:
        """Return ∇f of a bilevel problem on this iteration's batch for f, with 0 in the columns of v."""
        raise InputError("gradient.upper needs a bilevel problem.")

    def mean_over(self, x: Rows, batches: int | None = None) -> Rows:
        """Return the mean of U over the samples of this many extra batches: at most one pass, which is the default."""
        total, seen, lengths = torch.zeros_like(x), x.new_zeros(len(x), 1), self.batches.steps_per_pass.clip(0, batches)
        for number in range(lengths.max()):
            key, nodes = self._key.child(self._step, "extra", number), self._numbers
            if self._private:  # batches of random size count alike
                groups = self._private.draw(key, slice(0, len(x)))
                goes_on = lengths[nodes] > number
                groups = [NodeBatches(each.rows, each.indices, sizes=each.sizes * goes_on) for each in groups]
                weights = torch.from_numpy(goes_on[:, None]).to(x)
                total += self._estimate(Query(x, nodes, key, groups, None), lengths > number) * weights
                seen += weights
            elif groups := self.batches.extra(self._step, number):
                u = self._estimate(Query(x, nodes, key, groups, None, number=number), EVERY_NODE)
                for group in groups:
                    sums, own, counts = (
                        each.unflatten(0, (self._runs, -1))[:, group.rows] for each in (total, u, seen)
                    )
                    sums.add_(own, alpha=group.batch_size)
                    counts += group.batch_size
        if self.on_work:
            self.on_work(lengths * self.passes)
        return total.div_(seen)

    def regularisation(self, x: Rows) -> Rows:
        """Return the part of U that comes from weight decay and the non-convex penalty."""
        out = torch.zeros_like(x)
        for regulariser in self._regularisers:
            regulariser.add_gradient(out, x)
        return out

    def decay(self, x: Rows) -> Rows:
        """Return w·X, on the tensors that decay."""
        out = torch.zeros_like(x)
        for regulariser in self._regularisers:
            regulariser.add_decay(out, x)
        return out

    def of_node(self, x: Rows, row: int, number: int) -> Rows:
        """Return U of one node as one row, on its own batch of this number. Asynchronous methods use this."""
        rows, key, node = slice(row, row + 1), self._key.child(number), int(self.batches.nodes[row])
        if self._private:  # a batch must not come again in a later step, where it would count as another
            groups = self._private.draw(key := key.child("alone", self._step, node), rows)
        else:
            groups = [self.batches.of_node(row, number)]
        return self._estimate(Query(x[rows], self.batches.nodes[rows], key, groups, self.scores, number=number), node)

    def begin_step(self, step: int, is_scored: bool = True) -> None:
        """Move to a step. The loss is taken only if it `is_scored`, since it costs small models much of a step."""
        self._step, self._renewals, self._batch_key = step, 0, self._key.child(step)
        self._groups, self._unscored = None, self.scores if is_scored else {}
        if self._private:
            self._private.begin_step()

    def _batch(self) -> list[NodeBatches]:
        if self._groups is None and self._private:
            self._groups = self._private.draw(self._batch_key, slice(0, len(self.batches.nodes)))
        elif self._groups is None:
            step, call = self._step, self._renewals
            self._groups = self.batches.fresh(step, call) if call else self.batches.at(step)
        return self._groups

    def _chained(self) -> Gradient:
        chain: Gradient = self._of_batch
        for transform in self._transforms:
            chain = partial(transform, chain)
        return chain

    def _estimate(self, query: Query, everywhere: slice | np.ndarray | int) -> Rows:
        """Send a query through the transforms. `everywhere` names its nodes on all ranks."""
        if self._private:
            self._private.charge(query.key, everywhere)
        with self._engine.hardware.watch("gradient"):
            return self._chain(query)

    def _of_batch(self, query: Query, engines: Engines | None = None, along: Rows | None = None) -> Rows:
        """Return G before any transform, or its derivative `along` some rows.

        Engines take all of this rank's rows, even for the gradient of one.
        """
        x, only = query.x.contiguous(), query.groups[0].rows
        is_whole = x.shape[0] == len(self._nodes)
        if not is_whole and len(query.nodes) > 1:  # One row, such as the average, stands for every node's.
            require(len(x) == 1, "The gradient takes a row for each node of this process.")
            x, is_whole = x.repeat(len(self._nodes), 1), True
        elif not is_whole:
            x = x.new_empty(len(self.batches.nodes), x.shape[1])
            x[only] = query.x
        out = fresh_like(x)
        if self._private:
            self._private(x, out, query)
        elif along is not None:
            self._ask(self._engines, x, out, query.groups, query.key, None, along=along.expand_as(x))
        else:
            for engine, group in (engines or self._engines).share_out(query.groups):
                request = Request(x, out, group, query.key, query.scores)
                self._relay(engine, request) if self._relay else engine.gradients(request)
        for group in query.groups:
            is_counted = None if self.is_online is None else self.is_online[self.batches.nodes[group.rows]]
            count = group.n_samples if is_counted is None else group.n_samples_of(is_counted)
            self.samples += count
            if self.text is not None:
                self.tokens += count * self.text.tokens_in(int(group.indices.flat[0]))
        return out if is_whole else out[only].clone()  # A view would keep the rows of all nodes alive.

    def _plain(
        self,
        x: Rows,
        groups: list[NodeBatches],
        work: Any,
        scores: Scores | None = None,
        engines: Engines | None = None,
        **options: Any,
    ) -> Rows:
        """Take a pass with no transform, which counts as `work` batches on the clock."""
        x = x.contiguous()
        require(len(x) == len(self._nodes), "The gradient takes a row for each node of this process.")
        out = torch.empty_like(x)
        with self._engine.hardware.watch("gradient"):
            self._ask(engines or self._engines, x, out, groups, self._batch_key, scores, **options)
        self.samples += sum(group.n_samples for group in groups)
        if self.text is not None:
            self.tokens += sum(group.n_samples * self.text.tokens_in(int(group.indices.flat[0])) for group in groups)
        if self.on_work:
            self.on_work(work)
        return out

    def _ask(
        self,
        engines: Engines,
        x: Rows,
        out: Rows,
        groups: list[NodeBatches],
        key: Key,
        scores: Scores | None,
        **options: Any,
    ) -> None:
        for engine, group in engines.share_out(groups):
            parts = group.unpadded() if "along" in options else [group]
            engine = engines.by_autograd(engine) if "along" in options else engine
            for part in parts:
                request = Request(x, out, part, key, scores, **options)
                self._relay(engine, request) if self._relay else engine.gradients(request)

    def _require_open(self, call: str) -> None:
        require(not self._private, f"gradient.{call} reads the data without noise, which --dp_clip cannot allow.")

    def _require_plain_samples(self, call: str) -> None:
        self._require_open(call)
        problem = self._engine.problem
        require(not problem.sampler, f"gradient.{call} needs the shard's own samples, but a sampler draws the batches.")
        require(not problem.train.ordered, f"gradient.{call} needs separate samples, not running text.")

    def _require_fixed_shards(self, call: str) -> None:
        self._require_plain_samples(call)
        require(not self.batches.reshards, f"gradient.{call} needs fixed shards. Leave --reshuffle_per_epoch out.")


@contextmanager
def onlooker(oracle: Oracle) -> Iterator[Oracle]:
    """Yield an oracle that is uncounted, not private, and leaves no trace. Before step 1 it has that step's batch."""
    twin = copy.copy(oracle)
    twin._private, twin.on_work, twin.scores = None, None, {"loss": oracle.scores["loss"].clone()}
    twin._chain = twin._chained()
    if oracle._private or not oracle._step:
        twin.begin_step(max(1, oracle._step))
    twin._unscored = None
    with oracle._engines.keeping_buffers():
        yield twin


def replayed(block: Oracle, witnesses: dict[int, Oracle]) -> Replay:
    """Give each witness the gradients of the run at its place in the block, from now on."""
    replay = Replay(witnesses)
    block._relay = replay.record
    for place, witness in witnesses.items():
        witness._relay = partial(replay.repeat, place)
    return replay


def privacy_of(oracle: Oracle) -> PrivateGradient | None:
    return oracle._private


def accountant_of(oracle: Oracle) -> Accountant | None:
    return oracle._private.accountant if oracle._private else None
