"""The network as an algorithm sees it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from pcode.compression.base import Uncompressed, compressors
from pcode.compression.build import codec_for_tensors
from pcode.compression.codec import Codec, Message
from pcode.errors import InputError, require
from pcode.kernels.selection import take_rows
from pcode.network.availability import Availability
from pcode.network.byzantine import Byzantine
from pcode.network.churn import Churn, ResyncedCopy
from pcode.network.clock import Clock, Conditions
from pcode.network.codes import OWN_CODES, Noisy, milder
from pcode.network.halo import Halo
from pcode.network.halo_exchange import HaloExchange
from pcode.network.links import Links
from pcode.network.periods import Periods
from pcode.network.received import Compressed, Pending, PendingBroadcast, PublicCopy, Received, Senders, shared_on
from pcode.network.sequence import GraphSequence
from pcode.network.table import LinkTable, RepeatedTable
from pcode.network.traffic import Collective, Meter, ToNeighbours, Traffic, all_reduce_bits
from pcode.network.turns import Turns
from pcode.network.wiring import Wiring
from pcode.per_run import Split, as_array, for_rows, of_run, once_each
from pcode.randomness import Draws, Key
from pcode.registry import call_with
from pcode.row_watch import unwatched
from pcode.rows import Layout, Rows, for_each_node, to_device
from pcode.topology.base import Complete, Topology
from pcode.transport import background


class Network:
    """The only way for nodes to learn of each other. Arguments and results hold the rows of this process's nodes.

    Every process must make the same calls in the same order.

    n: the number of nodes in the whole graph.
    nodes: the numbers of this process's nodes, one for each row. In a block they come again for each run.
    has_users_weights: whether the nodes start from a user's own weights, which may be pretrained.
    """

    def __init__(
        self,
        topology: Topology,
        exchange: HaloExchange,
        codec: Codec,
        key: Key,
        *,
        layout: Layout | None = None,
        conditions: Conditions | None = None,
        noise: float = 0.0,
        sends_mask_indices: bool = True,
        byzantine: Byzantine | None = None,
        availability: Availability | None = None,
        rejoins_neighbours: bool = False,
        has_users_weights: bool = False,
        topologies: Sequence[Topology] | None = None,
    ) -> None:
        self.has_users_weights = has_users_weights
        self.topology = topology
        self.n = topology.n
        self.is_complete = topology.is_complete  # whether W = J
        self.nodes = np.array(exchange.own_nodes) % self.n
        self._runs = exchange.shape.runs
        self.meter = Meter(len(self.nodes), self._runs)
        table, conditions, key = LinkTable(topology), conditions or Conditions(), key.child("network")
        self.clock = Clock(table, conditions, key) if conditions.take_time(topology) else None
        codec = Noisy(codec, noise) if noise else codec
        self._wiring = Wiring(
            table if self._runs == 1 else RepeatedTable(table, self._runs),
            exchange,
            self.meter,
            self.clock,
            codec,
            layout or codec.layout,
            noise,
            key,
            sends_mask_indices,
            byzantine,
        )
        self.churn = Churn(self._wiring, availability, rejoins_neighbours) if availability else None
        self._exchange = exchange
        self._graphs = GraphSequence(self._wiring, table, topologies or [topology], self.churn)
        self._in_flight: list[Compressed] = []
        self._overlaps = False  # whether collectives now travel between ranks while the step goes on
        self._copies_made = 0
        self._is_honest = None if byzantine is None or byzantine.is_honest.all() else byzantine.is_honest

    @property
    def quality(self) -> float | None:
        """Return the compressor's typical δ, if it is known."""
        return self._wiring.codec.quality

    @property
    def sparsifies(self) -> bool:
        """Tell whether the compressor sends some entries and drops the rest."""
        return self._wiring.codec.is_sparsifier

    @property
    def has_compressed(self) -> bool:
        return self._wiring.has_compressed

    @property
    def degrees(self) -> Rows:
        """This column says how many neighbours each node receives from in this iteration's graph."""
        return self._column(lambda graph: np.diff(graph.adjacency.indptr) if graph.is_directed else graph.degrees)

    @property
    def eigenvalues(self) -> torch.Tensor:
        """The eigenvalues of W ascend to 1. Above 1,000 nodes, they are only the smallest and the two largest."""
        is_symmetric = not (self.topology.is_directed or self.topology.changes)
        require(is_symmetric, "Only a fixed undirected graph has real eigenvalues. Use network.contraction.")
        return torch.from_numpy(np.append(self.topology.eigenvalues, 1.0))

    @property
    def contraction(self) -> float:
        """This is ‖W − J‖₂. On a directed or changing graph, it is the long-run rate at which disagreement falls."""
        return self.topology.contraction

    @property
    def counted(self) -> np.ndarray | None:
        """This says for each node whether it is honest and online, and so counts in means. None means all."""
        return self.churn.is_online if self.churn else self._is_honest

    @unwatched
    def mix(self, x: Rows) -> Rows:
        """Return WX, by sending X uncompressed to each neighbour."""
        return self.share(x).mixed

    @unwatched
    def share(self, x: Rows, fanout: int | None = None) -> Received:
        """Send X uncompressed to each neighbour, or to `fanout` random ones. Use the result before changing `x`."""
        self._require_own_rows(x)
        if x.dtype not in (torch.float32, torch.float64):
            raise InputError(f"The network mixes rows of float32 or float64, not {x.dtype}. A compressor sends less.")
        if fanout is None:
            return shared_on(self._graphs.halo(), self._wiring, x)
        return shared_on(self._graphs.new_halo(self._graphs.random_receivers(fanout)), self._wiring, x)

    @unwatched
    def send(self, z: Rows, senders: Senders = None, using: Codec | None = None) -> Compressed:
        """Send Q = C(Z) to each neighbour. Nodes that are false in `senders` stay silent, and their rows of Q are 0."""
        return self._send(z.clone() if self._keeps(using) else z, senders, using)

    @unwatched
    def broadcast(self, z: Rows, using: Codec | None = None) -> Compressed:
        """Send Q = C(Z) to every other node, whatever the graph, by all-gather. Its `mixed` is then the mean of Q."""
        self._require_no_attack()
        return self._send(z.clone() if self._keeps(using) else z, None, using, self._everyone)

    @unwatched
    def average(self, x: Rows) -> Rows:
        """Return the mean over all nodes, by all-reduce. It ignores the graph, and costs 2(n − 1)·d·F bits.

        The result broadcasts against `x`: it is one row, or in a block a row for each node.
        """
        self._require_own_rows(x)
        self._require_no_attack()
        members = self.churn.is_online if self.churn else None
        count, bits = self.n if members is None else int(members.sum()), np.zeros(self.n, dtype=np.int64)
        bits[slice(None) if members is None else members] = all_reduce_bits(x.shape[1], x.itemsize, count)
        traffic = Collective(bits[self.nodes], 2 * (count - 1), 8 * x.itemsize * x.shape[1] / count, members)
        if self._overlaps:
            work = partial(self._exchange.mean, x.clone(), None if self.counted is None else self.counted.copy())
            return Pending.of(x.new_empty(1, x.shape[1]), self._wiring.send(traffic, lambda: background.start(work))[0])
        with self._exchange.watch("mixing"):
            return for_each_node(self._wiring.send(traffic, lambda: self._exchange.mean(x, self.counted))[0], len(x))

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Let the nodes go on computing during all-reduces and broadcasts begun here, on the clock and on ranks."""
        outer, self._overlaps = self._overlaps, self._exchange.transport.overlaps
        try:
            with self.clock.in_background() if self.clock else nullcontext():
                yield
        finally:
            self._overlaps = outer

    def await_background(self) -> None:
        """Wait for what those began. Call it before using what they gave."""
        self._await_ranks()
        if self.clock:
            self.clock.await_collectives()

    def public_copy(self, start: Rows | float = 0, *, of: Rows | None = None) -> PublicCopy:
        """Return X̂, starting at a number or at given rows. Unequal rows must first be sent, and that is counted.

        A copy `of` the models starts at them if they are a user's own weights, which gossip on a copy that is still
        catching up from 0 would damage.
        """
        start = of if of is not None and self.has_users_weights else start
        require(not self.topology.changes, "A public copy needs links that never change or fail. Keep one per link.")
        halo, codec = self._graphs.fixed_halo(), self._wiring.codec
        if not isinstance(start, torch.Tensor):
            known = codec.like.new_full((len(halo.known), codec.layout.width), start)
        elif self.agree_on(start):
            known = start.clone() if self._runs > 1 else start[:1].repeat(len(halo.known), 1)
        else:
            self._require_own_rows(start)
            known = shared_on(halo, self._wiring, start)._known.clone()  # on every link, even under churn
        self._copies_made += 1
        kind = ResyncedCopy if self.churn else PublicCopy
        copy = kind(halo, self._wiring, known, self._send, f"copy {self._copies_made}")
        if self.churn and isinstance(copy, ResyncedCopy):
            copy.churn = self.churn
            self.churn.keep_in_step(copy)
        return copy

    @property
    def links(self) -> Links:
        """These are all links that the graph ever has. State that belongs to links has a row for each of them."""
        self._require_no_churn()
        return self._graphs.all_links

    def random_links(self, probability: float, one_edge: bool = False, ago: int = 0) -> Links:
        """Return the links that are active now, or `ago` iterations ago. Each is so with this probability.

        With `one_edge`, node (t − 1) mod n picks one neighbour instead.
        """
        return self._graphs.active_links(probability, one_edge, ago)

    def tree(self) -> Links:
        """Return the breadth-first tree from node 0. State may have a row for each of its links too."""
        self._require_no_churn()
        return self._graphs.tree

    def turns(self) -> Turns:
        """Return the order of turns, for methods whose nodes do not wait for each other."""
        self._require_no_attack()
        return Turns(self._wiring)

    def periods(self, length: float) -> Periods:
        """Return the periods, for methods whose nodes send at set times and work on what they receive."""
        self._require_no_attack()
        return Periods(self._wiring, self._graphs, self.churn, length)

    def compressor_of(self, tensors: Iterable[int]) -> Codec:
        """Return the run's compressor for rows that hold only these tensors, to be passed as `using`."""
        shapes = self._wiring.layout.shapes
        return codec_for_tensors(self._wiring.codec_for(None), Layout(shapes[i] for i in tensors), len(shapes))

    def compressor(self, name: str | None, **flags: Any) -> Codec:
        """Return a method's own compressor, to be passed as `using`. `name` is a --comm_op, in `OWN_CODES`, or None."""
        if name in OWN_CODES:
            chosen = call_with(OWN_CODES[name], flags)
        else:
            chosen = compressors.build(name, flags) if name else Uncompressed()
        return Codec(chosen, self._wiring.layout, self._wiring.codec.like)

    def milder_compressors(self, ratios: Iterable[float]) -> list[Codec]:
        """Return the run's sparsifier at each of these ratios that is at most its own, if it has a ratio."""
        return milder(self._wiring.codec_for(None), ratios)

    def weight_of_others(self) -> Rows:
        """Return 1 − W_ii in this iteration's graph, as a column."""
        return self._column(lambda w: 1 - (np.full(w.n, 1 / w.n) if w.is_complete else w.weights.diagonal()))

    def agree_on(self, x: Rows) -> bool:
        """Tell whether all nodes hold the same row. This is for setting up, and is not counted."""
        agreeing = agreeing_runs(self._exchange, x)
        if len(set(agreeing)) > 1:
            raise Split(agreeing)
        return agreeing[0]

    def single_round(self) -> AbstractContextManager[None]:
        """Count the messages that are sent here as one round, since none of them depends on another."""
        return self._wiring.single_round()

    def draws(self) -> Draws:
        """Return fresh random numbers, a row for each node."""
        return self._wiring.draws(self._wiring.nodes)

    def coin(self, probability: float) -> bool:
        """Toss a coin, which all nodes see alike."""
        return bool(self.coins(probability, 1)[0])

    def coins(self, probability: float, count: int) -> np.ndarray:
        """Return several tosses."""
        draws = self._wiring.draws(self.n * np.arange(self._runs))
        tosses = draws.integers(count) < as_array(probability)[:, None] * 2**32
        if (tosses != tosses[0]).any():
            cases = ((draws.key.of_run(run), of_run(probability, run)) for run in range(self._runs))
            raise Split(cases, "branches on a coin")
        return tosses[0]

    def some_senders(self, probability: float, turn: int) -> Senders:
        """Choose each node with the given probability. At 0, choose node `turn` mod n alone."""
        if probability >= 1:
            return None
        if probability == 0:
            return self.nodes == turn % self.n
        return self.draws().integers(1)[:, 0] < as_array(for_rows(probability, slice(None))) * 2**32

    def begin_step(self, step: int) -> None:
        self._wiring.step, self._wiring.draws_made = step, 0
        if self.clock:
            self.clock.begin_step(step)
        if self._wiring.byzantine:
            self._wiring.byzantine.begin_step(step)

    def settle(self) -> None:
        """Wait for every message that is still on its way."""
        self._await_ranks()
        while self._in_flight:
            self._in_flight.pop(0).wait()

    def _await_ranks(self) -> None:
        if self._exchange.transport.overlaps:
            with self._exchange.watch("exchange"):
                background.finish()

    @cached_property
    def _everyone(self) -> Halo:
        return self._graphs.new_halo((Complete(self.n),) * self._runs)

    def _column(self, of_nodes: Callable[[Topology], np.ndarray]) -> Rows:
        like, values = self._wiring.codec.like, np.concatenate(once_each(of_nodes, self._graphs.graphs()))
        return to_device(values[self._wiring.nodes, None], like).to(like.dtype)

    def _keeps(self, using: Codec | None) -> bool:
        """Tell whether a message may hold the very rows that it was made from, which the caller is free to change."""
        codec = using or self._wiring.codec
        return codec.is_lossless or not codec._trusted

    def _send(
        self, z: Rows, senders: Senders, using: Codec | None = None, to: Halo | None = None, minus: Rows | None = None
    ) -> Compressed:
        codec, halo = self._wiring.codec_for(using), to or self._graphs.halo()
        self._require_own_rows(z, codec.layout.width)
        draws, rows = self.draws(), None
        if senders is not None:
            senders = np.asarray(senders.cpu() if torch.is_tensor(senders) else senders, dtype=bool).reshape(len(z))
            if not senders.all():
                rows = np.flatnonzero(senders)
                z, minus, draws = (
                    take_rows(z, rows),
                    None if minus is None else take_rows(minus, rows),
                    Draws(draws.key, draws.nodes[rows]),
                )
        with self._exchange.watch("compression"):
            message = codec.encode(z, draws, minus) if z.shape[0] else Message([])
        size, transport = 8 * codec.n_bytes, self._exchange.transport
        traffic: Traffic = ToNeighbours(size, halo, transport, senders)
        if to is not None:
            traffic = Collective(traffic.bits(), stages=self.n - 1, size=size)
        if len(self._in_flight) > 4:
            self._in_flight.pop(0).wait()
        dispatch = partial(self._exchange.dispatch, codec, message, halo, senders, draws.key)
        delivery, due = self._wiring.send(traffic, dispatch, waits=False)
        kind = Compressed
        if self._overlaps and to is not None:
            kind, delivery = PendingBroadcast, background.start(delivery)  # MPI moves bytes only while it is called
        sent = kind(halo, self._wiring, codec, message, rows, delivery, due)
        if transport.size > 1:
            self._in_flight.append(sent)
        return sent

    def _require_no_churn(self) -> None:
        require(not self.churn, "Under churn no link lasts. Use network.random_links(1), which gives the live ones.")

    def _require_no_attack(self) -> None:
        if self._wiring.byzantine:
            self._wiring.byzantine.require("all")

    def _require_own_rows(self, x: Rows, width: int | None = None) -> None:
        shape = x.shape
        if len(shape) != 2 or shape[0] != len(self.nodes) or width not in (None, shape[1]):
            wanted = f"{len(self.nodes)} × {width or 'any width'}"
            raise InputError(f"The network takes a row for each node here ({wanted}), not the shape {tuple(shape)}.")


def agreeing_runs(exchange: HaloExchange, x: Rows) -> list[bool]:
    """Tell for each run whether all its nodes hold the same row."""
    by_run = x.unflatten(0, (exchange.shape.runs, -1))
    are_even = (by_run[:, 0] == by_run[:, -1]).all(dim=1).tolist()
    are_even = [
        is_even and by_run[run].equal(by_run[run, :1].expand_as(by_run[run])) for run, is_even in enumerate(are_even)
    ]
    if exchange.transport.size == 1:
        return are_even
    mine = are_even[0] and _digest(x[0])
    return [all(other and other == mine for other in exchange.transport.share(mine))]


def _digest(row: torch.Tensor) -> bytes:
    return hashlib.sha256(row.cpu().contiguous().numpy().data).digest()
