"""Neural graph collaborative filtering (Wang, He, Wang, Feng and Chua, 2019), its graph and its training triples."""

import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakTensorKeyDictionary

from pcode.datasets.base import hold_out
from pcode.errors import InputError, log, require
from pcode.models.base import models
from pcode.problems.problem import Problem
from pcode.problems.samples import Batch, Data, TensorSamples
from pcode.systems.recommenders.flags import DEFAULTS, read_options
from pcode.systems.recommenders.item_sets import ItemSets
from pcode.systems.recommenders.kernels import dropout, sparse_product
from pcode.systems.recommenders.ranking import FullRanking, RankingColumns
from pcode.systems.recommenders.ratings import Ratings, require_ratings

TRIPLES_AT_ONCE = 2**13  # whose rows are gathered from the outputs together
SLOPE = 0.2
SMALLEST_NORM = 1e-12
REG, CUTOFFS = 1e-5, (20,)
OPTIONS = ("embed_dim", "ngcf_layers", "ngcf_laplacian", "node_dropout", "message_dropout", "embed_reg")


class Laplacian:
    """D⁻¹A ("row") or D^(−½) A D^(−½) ("sym") of A = [[0, R], [Rᵀ, 0]]. All copies of a model share one."""

    def __init__(self, pairs: ItemSets, form: str) -> None:
        self.pairs = pairs
        count, items = len(pairs), pairs.items + pairs.n_users
        by_item = np.argsort(items, kind="stable")
        rows, columns = np.concatenate([pairs.users, items[by_item]]), np.concatenate([items, pairs.users[by_item]])
        degrees = np.bincount(rows, minlength=pairs.n_users + pairs.n_items)
        values = 1 / (degrees[rows] if form == "row" else np.sqrt(degrees[rows] * degrees[columns]))
        # A is symmetric, so Lᵀ has its entries in the same places: entry k of it is entry mirror[k] of L.
        mirror = np.concatenate([count + np.argsort(by_item), by_item])
        self._arrays = columns, np.cumsum(degrees) - degrees, mirror, values
        self._placed: dict[tuple, list[torch.Tensor]] = {}

    def __deepcopy__(self, memo: dict) -> "Laplacian":
        return self

    def product(self, like: torch.Tensor, dropped: float) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return E ↦ LE, with one draw of the entries that are dropped, each with this probability."""
        columns, starts, mirror, values = self._tensors(like)
        values = dropout(values, dropped)
        transposed = values.index_select(0, mirror) if torch.is_grad_enabled() else values
        return lambda embeddings: sparse_product(embeddings, columns, starts, values, transposed)

    def _tensors(self, like: torch.Tensor) -> list[torch.Tensor]:
        key = like.device, like.dtype
        if key not in self._placed:
            *indices, values = map(torch.from_numpy, self._arrays)
            self._placed[key] = [*(index.to(like.device) for index in indices), values.to(like)]
        return self._placed[key]


class TripleSamples(TensorSamples):
    """Every pair with one fixed item outside `known`, for scoring and for dividing among nodes. Targets are 0."""

    smallest_chunk = sys.maxsize  # Each batch costs a pass over the whole graph, however small it is.

    def __init__(self, pairs: ItemSets, known: ItemSets, epoch: int = 0) -> None:
        super().__init__(*_as_batch(pairs.users, pairs.items, known.fixed_outside(pairs.users, epoch)))

    @property
    def labels(self) -> np.ndarray:
        return self.inputs[:, 0].numpy()


class TripleSampler:
    """A uniform user of the shard, a uniform item of theirs in it, and a uniform item outside `known`."""

    def __init__(self, known: ItemSets) -> None:
        self._known = known
        self._by_shard = WeakTensorKeyDictionary()

    def __call__(self, shard: Batch, batch_size: int, rng: np.random.Generator) -> Batch:
        triples, known = shard[0], self._known
        if triples not in self._by_shard:
            self._by_shard[triples] = ItemSets(
                triples[:, 0].numpy(), triples[:, 1].numpy(), known.n_users, known.n_items
            )
        own = self._by_shard[triples]
        users = rng.choice(own.holders, batch_size)
        return _as_batch(users, own.draw_inside(users, rng), known.draw_outside(users, rng))


def _as_batch(*columns: np.ndarray) -> Batch:
    return torch.from_numpy(np.stack(columns, axis=1)), torch.zeros(len(columns[0]))


class Propagation(nn.Module):
    """E ← dropout(leaky((S + E) W1 + b1 + (S ⊙ E) W2 + b2)), where S = LE."""

    def __init__(self, inputs: int, outputs: int, dropped: float) -> None:
        super().__init__()
        self.w1, self.b1 = _xavier(inputs, outputs), _xavier(1, outputs)
        self.w2, self.b2 = _xavier(inputs, outputs), _xavier(1, outputs)
        self.dropped = dropped

    def forward(self, e: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
        total = torch.addmm(torch.addmm(self.b1 + self.b2, s + e, self.w1), s * e, self.w2)
        return dropout(F.leaky_relu(total, SLOPE), self.dropped if self.training else 0.0)


class NGCF(nn.Module):
    """E₀ stacks users above items;   output = [E₀, unit(E₁), unit(E₂), ...];   score(u, i) = output_u · output_i

    The next layer takes E_k, not unit(E_k), and each layer has one leaky where the authors' code has two.
    It maps B × 3 triples (user, item, negative) to B losses, which include the penalty.

    options: embed_dim, ngcf_layers, ngcf_laplacian, node_dropout, message_dropout, embed_reg, and
        validation_fraction, which keeps the held-out pairs out of the graph.
    """

    def __init__(self, ratings: Ratings, **options: Any) -> None:
        super().__init__()
        settings = read_options("NGCF", options, (*OPTIONS, "validation_fraction"))
        self.validation_fraction = settings.validation_fraction
        pairs = Pairs(ratings, self.validation_fraction).known
        widths, message_dropout = (settings.embed_dim, *settings.ngcf_layers), settings.message_dropout
        require(all(widths), "--ngcf_layers must be widths of 1 or more, or [] for no layers.")
        depth = len(widths) - 1
        rates = message_dropout if isinstance(message_dropout, Sequence) else [message_dropout] * depth
        require(
            len(rates) == depth,
            f"--message_dropout has {len(rates)} rates, but --ngcf_layers has {depth} layers. "
            "Give one rate, or one for each layer.",
        )
        self.user_embedding, self.item_embedding = _xavier(pairs.n_users, widths[0]), _xavier(pairs.n_items, widths[0])
        self.embedding_tables = ("user_embedding", "item_embedding")
        self.layers = nn.ModuleList(
            Propagation(*sizes, rate) for sizes, rate in zip(pairwise(widths), rates, strict=True)
        )
        self.laplacian, self.node_dropout = Laplacian(pairs, settings.ngcf_laplacian), settings.node_dropout
        self.reg = REG if settings.embed_reg is None else settings.embed_reg

    def forward(self, triples: torch.Tensor) -> torch.Tensor:
        """Return the loss of each triple: softplus(u·j − u·i) + reg·(‖u‖² + ‖i‖² + ‖j‖²)/2."""
        first_item = len(self.user_embedding)
        nodes, places = (triples + triples.new_tensor([0, first_item, first_item])).unique(return_inverse=True)
        outputs = self.outputs(nodes)
        if len(places) <= TRIPLES_AT_ONCE:
            gaps = _gaps(outputs, places)
        else:  # The backward pass gathers each part's rows again, so that they are never all in memory.
            parts = places.split(TRIPLES_AT_ONCE)
            gaps = torch.cat([checkpoint(_gaps, outputs, part, use_reentrant=False) for part in parts])
        squares = torch.linalg.vector_norm(outputs, dim=1).square()[places].sum(dim=1)
        return F.softplus(gaps) + self.reg / 2 * squares

    def outputs(self, nodes: torch.Tensor) -> torch.Tensor:
        """Return the rows of these nodes. Users are numbered first, and then items."""
        e = torch.cat([self.user_embedding, self.item_embedding])
        parts = [e.index_select(0, nodes)]
        if not self.layers:
            return parts[0]
        times_laplacian = self.laplacian.product(e, self.node_dropout if self.training else 0.0)
        *inner, last = self.layers
        for layer in inner:
            e = layer(e, times_laplacian(e))
            parts.append(e.index_select(0, nodes))
        parts.append(last(parts[-1], times_laplacian(e).index_select(0, nodes)))  # no other row is read
        return torch.cat([parts[0], *map(_unit, parts[1:])], dim=1)

    def scorer(self) -> Callable[[np.ndarray], torch.Tensor]:
        """Return a function from users to their score of every item."""
        sizes = [len(self.user_embedding), len(self.item_embedding)]
        users, items = self.outputs(torch.arange(sum(sizes), device=self.user_embedding.device)).split(sizes)
        return lambda chosen: users[chosen] @ items.T

    def item_scores(self, ratings: Ratings, user: int) -> torch.Tensor:
        return self.scorer()(np.array([user]))[0]


class Pairs:
    """The graph holds the `known` pairs: those of `train` that are not `held` out for validation."""

    def __init__(self, ratings: Ratings, validation_fraction: float) -> None:
        if not isinstance(ratings, Ratings):
            raise InputError(f"NGCF needs the ratings that load_ratings gives, not a {type(ratings).__name__}.")
        self.train, self.test = ratings.item_sets(~ratings.is_test), ratings.item_sets(ratings.is_test)
        ratings.require_negatives(self.train, self.train.holders)
        self.known, self.held = self.train, None
        if validation_fraction:
            count = len(self.train)
            require(
                0 < round(validation_fraction * count) < count,
                f"--validation_fraction {validation_fraction} must leave samples on both sides, of as few as {count}.",
            )
            # A run holds out these same pairs, and the graph must not give them away.
            self.known, self.held = (self.train.subset(rows) for rows in hold_out(count, validation_fraction))

    def columns(self, cutoffs: Sequence[int]) -> RankingColumns:
        require(len(self.test), "There is nothing to test on: no user has 5 interactions, or the test lists are empty.")
        rankings = {"test": FullRanking(self.train, self.test)}
        if self.held is not None:
            rankings["validation"] = FullRanking(self.known, self.held)
        return RankingColumns(rankings, cutoffs)


@models.register("ngcf", defaults=DEFAULTS | {"lr": 1e-4, "batch_size": 1024})
def ngcf(
    data: Data,
    embed_dim: int = 64,
    ngcf_layers: Sequence[int] = (64, 64, 64),
    ngcf_laplacian: str = "row",
    node_dropout: float = 0.1,
    message_dropout: float | Sequence[float] = 0.1,
    embed_reg: float = REG,
    ranking_k: Sequence[int] = CUTOFFS,
    validation_fraction: float = 0.0,
) -> Problem:
    """A recommender that passes embeddings over the graph of users and items, trained with the BPR loss."""
    ratings = require_ratings(data, "ngcf")
    values = embed_dim, ngcf_layers, ngcf_laplacian, node_dropout, message_dropout, embed_reg
    pairs = Pairs(ratings, validation_fraction)
    known, columns = pairs.known, pairs.columns(ranking_k)
    counts = torch.from_numpy(np.bincount(known.items, minlength=known.n_items)).float()
    log.info("Ranking by popularity gives %s.", columns.in_words(lambda users: counts.expand(len(users), -1)))

    def metrics(model: NGCF) -> dict[str, float]:
        score = model.scorer()
        return columns(lambda part: score)

    return Problem(
        NGCF(ratings, **dict(zip(OPTIONS, values, strict=True)), validation_fraction=validation_fraction),
        lambda losses, targets: losses.mean(),
        TripleSamples(pairs.train, known),
        TripleSamples(pairs.test, known),
        sampler=TripleSampler(known),
        metrics=metrics,  # type: ignore[arg-type]
        higher_is_better=columns.names,
    )


def _gaps(outputs: torch.Tensor, triples: torch.Tensor) -> torch.Tensor:
    u, i, j = F.embedding(triples, outputs).unbind(dim=1)
    return (u * (j - i)).sum(dim=1)


def _unit(rows: torch.Tensor) -> torch.Tensor:
    return rows * (rows * rows).sum(dim=1, keepdim=True).clamp(min=SMALLEST_NORM**2).rsqrt()


def _xavier(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, columns)))
