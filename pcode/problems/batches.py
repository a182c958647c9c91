"""The mini-batches of any step, worked out from its number: there is no position to save."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from pcode.per_run import Split
from pcode.problems.partitions import Shards
from pcode.randomness import Draws, Key

WORTH_KEEPING = 2**15  # The samples of a pass, up to which its order is kept for later runs.


@dataclass(slots=True)
class NodeBatches:
    """These are batches of one size, for consecutive nodes."""

    rows: slice  # among this rank's
    indices: np.ndarray  # nodes × batch; a single row if all have the same batch
    loaded: dict[Any, Any] | None = None  # room to keep what was read, if these batches come again at every step
    sizes: np.ndarray | None = None  # These are the true sizes, if short batches are padded with a repeated sample.
    # In a block, `rows` are those within a run, and `indices` has a first axis from which each run takes this entry.
    sources: tuple[int, ...] = (0,)

    @property
    def n_samples(self) -> int:
        return self.n_nodes * self.batch_size if self.sizes is None else int(self.sizes.sum())

    def n_samples_of(self, is_counted: np.ndarray) -> int:
        return int(np.sum(is_counted * (self.batch_size if self.sizes is None else self.sizes)))

    @property
    def n_nodes(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def batch_size(self) -> int:
        return self.indices.shape[-1]

    def indices_of(self, part: slice) -> np.ndarray:
        return self.indices if self.indices.shape[-2] == 1 else self.indices[..., part, :]

    def unpadded(self) -> list["NodeBatches"]:
        if self.sizes is None:
            return [self]
        return [
            NodeBatches(slice(row, row + 1), self.indices[..., i : i + 1, :size], sources=self.sources)
            for i, (row, size) in enumerate(enumerate(self.sizes, self.rows.start))
        ]

    def part(self, start: int, stop: int) -> "NodeBatches":
        """Return the batches of those of its nodes that lie in these rows."""
        own = slice(start - self.rows.start, stop - self.rows.start)
        loaded = None if self.loaded is None else self.loaded.setdefault(("part", start), {})
        sizes = None if self.sizes is None else self.sizes[own]
        return NodeBatches(slice(start, stop), self.indices_of(own), loaded, sizes, self.sources)


def joined(groups: Sequence[NodeBatches]) -> list[NodeBatches]:
    """Make one group of neighbours whose batches have the same size, as those of unequal shards mostly do."""
    stretches: list[list[NodeBatches]] = []
    for group in groups:
        last = stretches[-1][-1] if stretches else None
        if last and last.rows.stop == group.rows.start and last.batch_size == group.batch_size:
            stretches[-1].append(group)
        else:
            stretches.append([group])
    return [_as_one(stretch) for stretch in stretches]


def _as_one(groups: list[NodeBatches]) -> NodeBatches:
    first, last = groups[0], groups[-1]
    if first is last:
        return first
    indices = np.concatenate([each.indices for each in groups], axis=-2)
    return NodeBatches(slice(first.rows.start, last.rows.stop), indices, sources=first.sources)


@dataclass
class _Cohort:
    """These consecutive nodes have shards of one size, so their passes over the data keep step."""

    rows: slice
    size: int
    batch_size: int
    whole: NodeBatches | None = None
    passes: dict[str, tuple[int, np.ndarray]] = field(default_factory=dict)  # the latest order for each purpose

    @property
    def steps_per_pass(self) -> int:
        return -(-self.size // self.batch_size)


class Batches:
    """A node reshuffles its shard on every pass, and keeps the short last batch."""

    sources: tuple[int, ...] = (0,)

    def __init__(
        self,
        shards: Shards,
        nodes: np.ndarray,
        batch_size: int | None,
        key: Key,
        shuffle: bool,
        reshard: bool,
        pads: bool = False,
    ) -> None:
        self.shards, self.nodes = shards, nodes
        self._key, self._shuffle, self.reshards = key.child("batches"), shuffle, reshard
        self.steps_per_pass = -(-shards.sizes // (batch_size or shards.sizes))  # This covers all ranks.
        self._batch_size = batch_size
        self._wholes: list[NodeBatches] = []
        self._singles: dict[int, _Cohort] = {}
        # Padding goes by the longest shard of all, so that a node's bits do not depend on which share its rank.
        self._pads = pads and not reshard and self.steps_per_pass.max() == 1 and np.ptp(shards.sizes) == 1
        sizes = np.zeros(len(nodes)) if self._pads else shards.sizes[nodes]
        cuts = [0, *(np.flatnonzero(np.diff(sizes)) + 1).tolist(), len(nodes)]
        self._cohorts = [self._cohort(slice(start, stop)) for start, stop in pairwise(cuts)]
        # Shards that differ by a sample or so have batches of one size, but for the last of each pass.
        lengths = {cohort.steps_per_pass for cohort in self._cohorts}
        self._common_length = lengths.pop() if len(lengths) == 1 else 1
        # A pass, and its full batches: position × node × sample.
        self._joined: tuple[int, np.ndarray] = -1, np.empty(0)
        # Shards of many sizes are each at another point of their pass. These are the nodes' passes and orders.
        self._is_ragged = pads and not reshard and len(lengths) > 1
        self._sweeps, self._orders = np.full(len(nodes), -1), np.empty(0, np.int64)

    def at(self, step: int) -> list[NodeBatches]:
        sweep, position = divmod(step - 1, self._common_length)
        if position < self._common_length - 1:
            return [NodeBatches(slice(0, len(self.nodes)), self._full_batches(sweep)[position])]
        if self._is_ragged:
            return [self._padded(step)]
        return [
            cohort.whole or self._batch(cohort, "steps", *divmod(step - 1, cohort.steps_per_pass))
            for cohort in self._cohorts
        ]

    def fresh(self, step: int, call: int) -> list[NodeBatches]:
        """Return further full batches within a step, each the start of an order of its own."""
        return [
            cohort.whole or self._batch(cohort, f"fresh {step} {call}", (step - 1) // cohort.steps_per_pass, 0)
            for cohort in self._cohorts
        ]

    def sizes_at(self, step: int, is_fresh: bool) -> np.ndarray:
        """Return the size of every node's batch, whichever rank holds it."""
        sizes, full = self.shards.sizes, self.full_sizes
        return np.minimum(full, sizes - (0 if is_fresh else (step - 1) % self.steps_per_pass * full))

    @property
    def full_sizes(self) -> np.ndarray:
        return np.minimum(self._batch_size or self.shards.sizes, self.shards.sizes)

    def whole(self, step: int) -> list[NodeBatches]:
        """Return the shards."""
        if self.reshards or not self._wholes:
            self._wholes = [
                cohort.whole or NodeBatches(cohort.rows, self._held(cohort, (step - 1) // cohort.steps_per_pass), {})
                for cohort in self._cohorts
            ]
        return self._wholes

    def positions(self, group: NodeBatches) -> np.ndarray:
        """Return where a batch's samples lie in their shards, with −1 for padding."""
        positions = self._places[group.indices] - self.shards.starts[self.nodes[group.rows], None]
        is_padding = False if group.sizes is None else np.arange(group.batch_size) >= group.sizes[:, None]
        return np.where(is_padding, -1, positions)

    def samples_at(self, positions: np.ndarray, rows: slice = slice(None), sweep: int = 0) -> np.ndarray:
        """Return the samples at these positions in the shards."""
        return self.shards.order(sweep if self.reshards else 0)[self.shards.starts[self.nodes[rows], None] + positions]

    def of_samples(self, positions: np.ndarray) -> list[NodeBatches]:
        """Return a batch of one sample for each column of these positions in the shards."""
        return [NodeBatches(slice(0, len(positions)), column[:, None]) for column in self.samples_at(positions).T]

    @cached_property
    def _places(self) -> np.ndarray:
        return np.argsort(self.shards.order(0))

    def extra(self, step: int, number: int) -> list[NodeBatches]:
        """Return batch `number` of an extra pass, for those nodes whose pass is that long."""
        return [
            cohort.whole or self._batch(cohort, f"extra {step}", (step - 1) // cohort.steps_per_pass, number)
            for cohort in self._cohorts
            if number < cohort.steps_per_pass
        ]

    def of_node(self, row: int, step: int) -> NodeBatches:
        if row not in self._singles:
            self._singles[row] = self._cohort(slice(row, row + 1))
        cohort = self._singles[row]
        return cohort.whole or self._batch(cohort, "steps", *divmod(step - 1, cohort.steps_per_pass))

    def _full_batches(self, sweep: int) -> np.ndarray:
        if self._joined[0] != sweep:
            shape = -1, self._common_length - 1, self._cohorts[0].batch_size
            orders = [self._pass(cohort, "steps", sweep)[:, : shape[1] * shape[2]] for cohort in self._cohorts]
            self._joined = sweep, np.concatenate(orders).reshape(shape).swapaxes(0, 1).copy()
        return self._joined[1]

    def _padded(self, step: int) -> NodeBatches:
        """Return all nodes' batches as one group."""
        sizes, (sweeps, positions) = self.shards.sizes[self.nodes], np.divmod(step - 1, self.steps_per_pass[self.nodes])
        starts, counts = sizes.cumsum() - sizes, self.sizes_at(step, is_fresh=False)[self.nodes]
        if not len(self._orders):
            self._orders = np.empty(sizes.sum(), np.int64)
        is_stale = (sweeps != self._sweeps).tolist()
        for cohort in (each for each in self._cohorts if is_stale[each.rows.start]):
            first = cohort.rows.start
            order = cohort.whole.indices if cohort.whole else self._order(cohort, "steps", int(sweeps[first]))
            self._orders[starts[first] : starts[first] + order.size] = order.ravel()
        self._sweeps, starts = sweeps, starts + positions * self._batch_size
        places = starts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        return NodeBatches(slice(0, len(sizes)), self._orders[places], sizes=counts)

    def _cohort(self, rows: slice) -> _Cohort:
        if self._pads:
            starts, sizes = self.shards.starts[self.nodes[rows]], self.shards.sizes[self.nodes[rows]]
            size = int(self.shards.sizes.max())
            indices = self.shards.order(0)[starts[:, None] + np.minimum(np.arange(size), sizes[:, None] - 1)]
            return _Cohort(rows, size, size, NodeBatches(rows, indices, {}, sizes))
        size = int(self.shards.sizes[self.nodes[rows.start]])
        cohort = _Cohort(rows, size, self._batch_size or size)
        if cohort.steps_per_pass == 1 and not self.reshards:
            cohort.whole = NodeBatches(rows, self._held(cohort, 0), loaded={})
        return cohort

    def _batch(self, cohort: _Cohort, purpose: str, sweep: int, position: int) -> NodeBatches:
        order = self._pass(cohort, purpose, sweep)
        return NodeBatches(cohort.rows, order[:, position * cohort.batch_size : (position + 1) * cohort.batch_size])

    def _pass(self, cohort: _Cohort, purpose: str, sweep: int) -> np.ndarray:
        if purpose not in cohort.passes or cohort.passes[purpose][0] != sweep:
            cohort.passes = {name: order for name, order in cohort.passes.items() if name == "steps"}
            cohort.passes[purpose] = sweep, self._order(cohort, purpose, sweep)
        return cohort.passes[purpose][1]

    def _order(self, cohort: _Cohort, purpose: str, sweep: int) -> np.ndarray:
        if not self._shuffle:
            return self._held(cohort, sweep)
        nodes = self.nodes[cohort.rows]
        is_kept = purpose == "steps" and len(nodes) * cohort.size <= WORTH_KEEPING
        shuffle: Any = _kept_shuffle if is_kept else _shuffle
        places = shuffle(
            self._key.child(purpose, sweep, cohort.size), tuple(nodes.tolist()) if is_kept else nodes, cohort.size
        )
        return self.samples_at(places, cohort.rows, sweep)

    def _held(self, cohort: _Cohort, sweep: int) -> np.ndarray:
        starts = self.shards.starts[self.nodes[cohort.rows]][: 1 if self.shards.overlap else None]
        return self.shards.order(sweep if self.reshards else 0)[starts[:, None] + np.arange(cohort.size)]


def _shuffle(key: Key, nodes: Any, size: int) -> np.ndarray:
    return Draws(key, np.asarray(nodes)).integers(size, np.uint64).argsort()


@lru_cache(maxsize=2048)
def _kept_shuffle(key: Key, nodes: tuple[int, ...], size: int) -> np.ndarray:
    """Shuffle and remember, since every round of a search asks for its seed's shuffles again."""
    return _shuffle(key, nodes, size).astype(np.uint16)


class IndependentBatches(Batches):
    """Each batch is so many uniform draws from the shard, with replacement."""

    def at(self, step: int) -> list[NodeBatches]:
        return self.fresh(step, 0)

    def fresh(self, step: int, call: int) -> list[NodeBatches]:
        if self.reshards:
            return [self._drawn(cohort.rows, step, call) for cohort in self._cohorts]
        return [self._drawn(slice(0, len(self.nodes)), step, call)]

    def of_node(self, row: int, step: int) -> NodeBatches:
        return self._drawn(slice(row, row + 1), step, 0)

    def sizes_at(self, step: int, is_fresh: bool) -> np.ndarray:
        return self.full_sizes

    @property
    def full_sizes(self) -> np.ndarray:
        return np.full(len(self.shards.sizes), self._batch_size)

    def _drawn(self, rows: slice, step: int, call: int) -> NodeBatches:
        nodes = self.nodes[rows]
        words = Draws(self._key.child("iid", step, call), nodes).integers(self._batch_size or 0, np.uint64)
        positions = (words >> 1).view(np.int64) % self.shards.sizes[nodes, None]
        return NodeBatches(rows, self.samples_at(positions, rows, (step - 1) // int(self.steps_per_pass[nodes[0]])))


class BlockBatches(Batches):
    """The batches of a block's runs, each of which takes those of its seed. All have shards of the same sizes."""

    def __init__(self, of_seeds: Sequence[Batches], sources: Sequence[int]) -> None:
        first = of_seeds[0]
        if len(set(sizes := [each.shards.sizes.tobytes() for each in of_seeds])) > 1:
            raise Split(sizes[source] for source in sources)
        self._of_seeds, self.sources = of_seeds, tuple(sources)
        self.shards, self.nodes, self.reshards = first.shards, first.nodes, first.reshards
        self.steps_per_pass = first.steps_per_pass
        self._kept: dict[tuple[int, int], NodeBatches] = {}
        self._table: tuple[int, np.ndarray] = -1, np.empty(0)

    def at(self, step: int) -> list[NodeBatches]:
        first = self._of_seeds[0]
        sweep, position = divmod(step - 1, first._common_length)
        if type(first) is not Batches or position == first._common_length - 1:
            return self._stacked("at", step)
        if self._table[0] != sweep:
            self._table = sweep, np.stack([each._full_batches(sweep) for each in self._of_seeds], axis=1)
        return [NodeBatches(slice(0, len(self.nodes)), self._table[1][position], None, None, self.sources)]

    def fresh(self, step: int, call: int) -> list[NodeBatches]:
        return self._stacked("fresh", step, call)

    def whole(self, step: int) -> list[NodeBatches]:
        return self._stacked("whole", step)

    def extra(self, step: int, number: int) -> list[NodeBatches]:
        return self._stacked("extra", step, number)

    def sizes_at(self, step: int, is_fresh: bool) -> np.ndarray:
        return self._of_seeds[0].sizes_at(step, is_fresh)

    @property
    def full_sizes(self) -> np.ndarray:
        return self._of_seeds[0].full_sizes

    def positions(self, group: NodeBatches) -> np.ndarray:
        pairs = zip(self._of_seeds, group.indices, strict=True)
        of_seeds = [each.positions(NodeBatches(group.rows, indices, None, group.sizes)) for each, indices in pairs]
        return np.stack(of_seeds)[list(self.sources)]

    def of_samples(self, positions: np.ndarray) -> list[NodeBatches]:
        pairs = zip(self.sources, np.split(positions, len(self.sources)), strict=True)
        samples = np.stack([self._of_seeds[source].samples_at(own) for source, own in pairs])
        rows, sources = slice(0, len(self.nodes)), tuple(range(len(samples)))
        return [NodeBatches(rows, samples[:, :, j, None], None, None, sources) for j in range(positions.shape[1])]

    def _stacked(self, call: str, *arguments: int) -> list[NodeBatches]:
        groups = []
        for alike in zip(*(getattr(each, call)(*arguments) for each in self._of_seeds), strict=True):
            first = alike[0]
            place, comes_again = (first.rows.start, first.rows.stop), first.loaded is not None and not self.reshards
            if not (group := self._kept.get(place) if comes_again else None):
                indices = first.indices[None] if len(alike) == 1 else np.stack([each.indices for each in alike])
                group = NodeBatches(first.rows, indices, {} if comes_again else None, first.sizes, self.sources)
                self._kept |= {place: group} if comes_again else {}
            groups.append(group)
        return groups
