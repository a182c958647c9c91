"""Simulated time. Every rank keeps the clock of all nodes, since all know who talks to whom."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pcode.errors import require
from pcode.network.table import LinkTable
from pcode.randomness import Key
from pcode.topology.base import Topology

Due = np.ndarray  # for each node, when the last of some messages reaches it


@dataclass(frozen=True)
class Conditions:
    bandwidth: float | None = None  # bits a second, on each link and each way
    latency: float = 0.0
    compute_time: tuple[float, ...] = (0.0,)  # A mini-batch gradient takes this long, on all nodes or on each.
    stragglers: int = 0
    straggler_slowdown: float = 10.0
    compute_jitter: float = 0.0
    message_loss: float = 0.0
    uplink: tuple[float, ...] | None = None  # bits a second that a node's messages share; likewise one or n
    downlink: tuple[float, ...] | None = None
    is_periodic: bool = False  # whether the method itself waits for set times

    @property
    def shares_capacity(self) -> bool:
        return min([np.inf, *(self.uplink or ()), *(self.downlink or ())]) < np.inf

    def let_time_pass(self, topology: Topology) -> bool:
        delays = self.bandwidth, self.latency, *self.compute_time, topology.link_values
        return any(delays) or self.shares_capacity or self.is_periodic

    def take_time(self, topology: Topology) -> bool:
        """Tell whether a run on this graph needs a clock."""
        return bool(self.message_loss) or self.let_time_pass(topology)

    def require_fit(self, n: int) -> None:
        for name in ("compute_time", "uplink", "downlink"):
            count = len(getattr(self, name) or (0,))
            require(count in (1, n), f"--{name} needs one value, or one for each of {n} nodes.")
        require(self.stragglers <= n, f"--stragglers {self.stragglers} is more than the {n} nodes.")


class Capacity:
    """The uplinks of all nodes, or their downlinks. The messages of an exchange share each equally."""

    def __init__(self, rates: tuple[float, ...] | None, n: int) -> None:
        self.rates = np.broadcast_to(np.array(rates or np.inf, dtype=float), n)
        self.free_at = np.zeros(n)  # stays 0 where there is no limit
        self._is_unlimited = np.flatnonzero(np.isinf(self.rates))

    def shares(self, nodes: np.ndarray) -> np.ndarray:
        """Return the rate of each message, given the node at this end of it."""
        return self.rates[nodes] / np.bincount(nodes)[nodes]

    def occupy(self, nodes: np.ndarray, until: np.ndarray) -> None:
        np.maximum.at(self.free_at, nodes, until)
        self.free_at[self._is_unlimited] = 0


class Clock:
    """A message queues on its link, takes bits/bandwidth to leave, and arrives a latency later.

    A node's uplink and downlink may limit it further. A lost message is sent again when it should have arrived.
    A node waits only for messages that it needs. One clock serves all the runs of a block.
    """

    def __init__(self, table: LinkTable, conditions: Conditions, key: Key) -> None:
        n = table.n
        self.times = np.zeros(n)
        self.is_online: np.ndarray | bool = True  # for each node, under churn
        self.resent_bits = 0
        self.pending: dict[str, Due] = {}  # messages that no one has needed yet
        self.table, self._conditions, self._key = table, conditions, key.child("clock")
        self._compute_time = np.broadcast_to(np.array(conditions.compute_time, dtype=float), n).copy()
        self._compute_time[: conditions.stragglers] *= conditions.straggler_slowdown
        self._jitter = conditions.compute_jitter if self._compute_time.any() else 0.0
        self.uplinks, self.downlinks = Capacity(conditions.uplink, n), Capacity(conditions.downlink, n)
        self._shares_capacity = conditions.shares_capacity
        self._free_at = np.zeros(0)
        self._ring_free_at = 0.0  # when the latest collective ends
        self._step = self._draws_made = 0
        self._round: list[Due] | None = None
        self._is_in_background = False

    @property
    def reading(self) -> float:
        """Return the time to compare with a user's. Ten steps of 0.1 s add up to a hair less than 1."""
        return float(self.times.max()) * (1 + 1e-12)

    @property
    def runs_in_silence(self) -> bool:
        return self._conditions.is_periodic or bool((self._compute_time * self.is_online).any())

    def begin_step(self, step: int) -> None:
        self._step, self._draws_made = step, 0

    def durations(self) -> np.ndarray:
        """Draw the duration of each node's next gradient. The jitter is log-normal, with mean 1."""
        sigma = self._jitter
        return self._compute_time * (self._rng().lognormal(-(sigma**2) / 2, sigma, self.table.n) if sigma else 1)

    def compute(self, batches: int | np.ndarray = 1) -> None:
        self.times += batches * self.durations() * self.is_online

    def transmit(self, entries: np.ndarray, bits: int) -> Due:
        """Send a message on each of these entries of the link table, as soon as its sender is ready."""
        return self.transmit_at(self.times[self.table.peer[entries]], entries, bits)

    def transmit_at(self, start: np.ndarray | float, entries: np.ndarray, bits: int) -> Due:
        if not len(self._free_at):
            self._free_at = np.zeros(len(self.table.node))
        latency, attempts = self._latency[entries], self.attempts(len(entries))
        self.resent_bits += bits * int((attempts - 1).sum())
        start, rate = np.maximum(start, self._free_at[entries]), self._bandwidth[entries]
        receivers = self.table.node[entries]
        ends = [(self.uplinks, self.table.peer[entries]), (self.downlinks, receivers)] if self._shares_capacity else []
        for capacity, nodes in ends:
            start, rate = np.maximum(start, capacity.free_at[nodes]), np.minimum(rate, capacity.shares(nodes))
        arrival = start + attempts * (bits / rate + latency)
        self._free_at[entries] = sent_by = arrival - latency
        for capacity, nodes in ends:
            capacity.occupy(nodes, sent_by)
        due = np.zeros(self.table.n)
        np.maximum.at(due, receivers, arrival)
        return due

    def pass_round_ring(self, stages: int, bits: float, members: np.ndarray | None = None) -> None:
        """Time a collective. Once all nodes are ready, each passes `bits` on at each stage, at the slowest pace."""
        count = self.table.n if members is None else int(members.sum())
        repeats, lost = self._losses(stages, count) if self._conditions.message_loss else ((), ())
        attempts = stages + sum(repeats)
        self.resent_bits += sum(round(bits * count) for count in lost)
        bandwidth, latency = self.slowest_link
        for capacity in (self.uplinks, self.downlinks) if self._shares_capacity else ():
            bandwidth = min(bandwidth, capacity.rates[slice(None) if members is None else members].min())
        self._ring_free_at = float(max(self.times.max(), self._ring_free_at) + attempts * (bits / bandwidth + latency))
        if not self._is_in_background:
            self.await_collectives()

    def await_collectives(self) -> None:
        np.maximum(self.times, self._ring_free_at, out=self.times)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Let the nodes go on while the collectives begun here run, until `await_collectives`."""
        self._is_in_background = True
        try:
            yield
        finally:
            self._is_in_background = False

    def wait(self, due: Due | None) -> None:
        if due is not None and self._round is not None:
            self._round.append(due)
        elif due is not None:
            np.maximum(self.times, due, out=self.times)

    @contextmanager
    def single_round(self) -> Iterator[None]:
        """Let all messages that are sent here leave before any is awaited."""
        outer, self._round = self._round, []
        try:
            yield
        finally:
            awaited, self._round = self._round, outer
            for due in awaited:
                self.wait(due)

    def state(self) -> dict[str, Any]:
        arrays = {"times": self.times.tolist(), "free_at": self._free_at.tolist(), "ring_free_at": self._ring_free_at}
        if self._shares_capacity:
            arrays["nodes_free_at"] = [self.uplinks.free_at.tolist(), self.downlinks.free_at.tolist()]
        return {**arrays, "resent_bits": self.resent_bits, "pending": {k: v.tolist() for k, v in self.pending.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        self.times, self._free_at = np.array(state["times"]), np.array(state["free_at"])
        self.resent_bits, self.pending = state["resent_bits"], {k: np.array(v) for k, v in state["pending"].items()}
        self._ring_free_at = state.get("ring_free_at", 0.0)
        if self._shares_capacity:
            self.uplinks.free_at, self.downlinks.free_at = np.array(state["nodes_free_at"])

    @cached_property
    def _bandwidth(self) -> np.ndarray:
        return self._by_link("bandwidth", self._conditions.bandwidth or np.inf)

    @cached_property
    def _latency(self) -> np.ndarray:
        return self._by_link("latency", self._conditions.latency)

    @cached_property
    def slowest_link(self) -> tuple[float, float]:
        if self.table.topology.link_values:
            return self._bandwidth.min(initial=np.inf), self._latency.max(initial=0)
        return self._conditions.bandwidth or np.inf, self._conditions.latency

    def _losses(self, stages: int, n: int) -> tuple[Sequence[int], Sequence[int]]:
        """Draw for each stage how often its unluckiest message is lost, and how many losses there are in all."""
        # One draw for each stage and attempt has the distribution of one for each of the n² messages.
        rng, left = self._rng(), np.full(stages, n)
        repeats, lost = np.zeros(stages, int), np.zeros(stages, int)
        while left.any():
            left = rng.binomial(left, self._conditions.message_loss)
            repeats += left > 0
            lost += left
        return repeats.tolist(), lost.tolist()

    def _by_link(self, name: str, overall: float) -> np.ndarray:
        own = self.table.topology.link_values.get(name, np.full(len(self.table.node), np.nan))
        return np.where(np.isnan(own), overall, own)

    def attempts(self, count: int) -> np.ndarray:
        loss = self._conditions.message_loss
        return self._rng().geometric(1 - loss, count) if loss else np.ones(count, dtype=int)

    def _rng(self) -> np.random.Generator:
        self._draws_made += 1
        return self._key.child(self._step, self._draws_made).common().generator()
