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
DRAWN_ONE_BY_ONE = 128  # nodes, up to which a collective's losses are drawn as they always were, so that results stay


@dataclass(frozen=True)
class Conditions:
    bandwidth: float | None = None  # bits a second, on each link and each way
    latency: float = 0.0
    compute_time: tuple[float, ...] = (0.0,)  # of a mini-batch gradient: one for all, or one a node
    stragglers: int = 0
    straggler_slowdown: float = 10.0
    compute_jitter: float = 0.0
    message_loss: float = 0.0

    def take_time(self, topology: Topology) -> bool:
        """Whether a run on this graph needs a clock."""
        return any([self.bandwidth, self.latency, *self.compute_time, self.message_loss, topology.link_values])

    def require_fit(self, n: int) -> None:
        require(len(self.compute_time) in (1, n), f"--compute_time needs one value, or one for each of {n} nodes.")
        require(self.stragglers <= n, f"--stragglers {self.stragglers} is more than the {n} nodes.")


class Clock:
    """A message queues on its link, takes bits/bandwidth to leave, and arrives a latency later.

    A lost message is sent again when it should have arrived. A node waits only for messages that it needs.
    """

    def __init__(self, table: LinkTable, conditions: Conditions, key: Key) -> None:
        n = table.n
        self.times = np.zeros(n)
        self.resent_bits = 0
        self.pending: dict[str, Due] = {}  # messages that no one has needed yet
        self._table, self._conditions, self._key = table, conditions, key.child("clock")
        self._compute_time = np.broadcast_to(np.array(conditions.compute_time, dtype=float), n).copy()
        self._compute_time[: conditions.stragglers] *= conditions.straggler_slowdown
        self._free_at = np.zeros(0)
        self._step = self._draws_made = 0
        self._round: list[Due] | None = None

    def begin_step(self, step: int) -> None:
        self._step, self._draws_made = step, 0

    def durations(self) -> np.ndarray:
        """Of each node's next gradient. The jitter is log-normal, with mean 1."""
        sigma = self._conditions.compute_jitter
        return self._compute_time * (self._rng().lognormal(-(sigma**2) / 2, sigma, self._table.n) if sigma else 1)

    def compute(self, batches: int | np.ndarray = 1) -> None:
        self.times += batches * self.durations()

    def transmit(self, entries: np.ndarray, bits: int) -> Due:
        """A message leaves on each of these entries of the link table, as soon as its sender is ready."""
        return self.transmit_at(self.times[self._table.peer[entries]], entries, bits)

    def transmit_at(self, start: np.ndarray | float, entries: np.ndarray, bits: int) -> Due:
        if not len(self._free_at):
            self._free_at = np.zeros(len(self._table.node))
        latency, attempts = self._latency[entries], self.attempts(len(entries))
        self.resent_bits += bits * int((attempts - 1).sum())
        arrival = np.maximum(start, self._free_at[entries]) + attempts * (bits / self._bandwidth[entries] + latency)
        self._free_at[entries] = arrival - latency
        due = np.zeros(self._table.n)
        np.maximum.at(due, self._table.node[entries], arrival)
        return due

    def pass_round_ring(self, stages: int, bits: float) -> None:
        """A collective: once all nodes are ready, each passes `bits` on at each stage, at the slowest link's pace."""
        repeats, lost = self._losses(stages) if self._conditions.message_loss else ((), ())
        attempts = stages + sum(repeats)
        self.resent_bits += sum(round(bits * count) for count in lost)
        bandwidth, latency = self.slowest_link
        self.times[:] = self.times.max() + attempts * (bits / bandwidth + latency)

    def wait(self, due: Due | None) -> None:
        if due is not None and self._round is not None:
            self._round.append(due)
        elif due is not None:
            np.maximum(self.times, due, out=self.times)

    @contextmanager
    def single_round(self) -> Iterator[None]:
        """All messages of the block leave before any is awaited."""
        outer, self._round = self._round, []
        try:
            yield
        finally:
            awaited, self._round = self._round, outer
            for due in awaited:
                self.wait(due)

    def state(self) -> dict[str, Any]:
        arrays = {"times": self.times.tolist(), "free_at": self._free_at.tolist()}
        return {**arrays, "resent_bits": self.resent_bits, "pending": {k: v.tolist() for k, v in self.pending.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        self.times, self._free_at = np.array(state["times"]), np.array(state["free_at"])
        self.resent_bits, self.pending = state["resent_bits"], {k: np.array(v) for k, v in state["pending"].items()}

    @cached_property
    def _bandwidth(self) -> np.ndarray:
        return self._by_link("bandwidth", self._conditions.bandwidth or np.inf)

    @cached_property
    def _latency(self) -> np.ndarray:
        return self._by_link("latency", self._conditions.latency)

    @cached_property
    def slowest_link(self) -> tuple[float, float]:
        if self._table.topology.link_values:
            return self._bandwidth.min(initial=np.inf), self._latency.max(initial=0)
        return self._conditions.bandwidth or np.inf, self._conditions.latency

    def _losses(self, stages: int) -> tuple[Sequence[int], Sequence[int]]:
        """For each stage in which every node sends once: how often its unluckiest message is lost, and how many are."""
        n = self._table.n
        if n <= DRAWN_ONE_BY_ONE:
            each = np.array([self.attempts(n) - 1 for _ in range(stages)]).reshape(stages, n)
            return each.max(axis=1).tolist(), each.sum(axis=1).tolist()
        # The same distribution from a draw for each stage and attempt, and not for each of the n² messages.
        rng, left = self._rng(), np.full(stages, n)
        repeats, lost = np.zeros(stages, int), np.zeros(stages, int)
        while left.any():
            left = rng.binomial(left, self._conditions.message_loss)
            repeats += left > 0
            lost += left
        return repeats.tolist(), lost.tolist()

    def _by_link(self, name: str, overall: float) -> np.ndarray:
        own = self._table.topology.link_values.get(name, np.full(len(self._table.node), np.nan))
        return np.where(np.isnan(own), overall, own)

    def attempts(self, count: int) -> np.ndarray:
        loss = self._conditions.message_loss
        return self._rng().geometric(1 - loss, count) if loss else np.ones(count, dtype=int)

    def _rng(self) -> np.random.Generator:
        self._draws_made += 1
        return self._key.child(self._step, self._draws_made).generator()
