"""The three kinds of messages, what each costs in bits and in time, and the count so far."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from pcode.network.clock import Clock, Due
from pcode.network.halo import Halo
from pcode.network.table import LinkTable
from pcode.per_run import Split
from pcode.rows import Rows
from pcode.transport.base import Transport


class Traffic(ABC):
    """This says who sends how much to whom, in one exchange. Every rank describes the same one."""

    @abstractmethod
    def bits(self) -> np.ndarray:
        """Return the bits that each of this rank's nodes sends."""

    def idle_runs(self, runs: int) -> np.ndarray | None:
        """Return which runs of a block take no part, unless all do."""
        return None

    @abstractmethod
    def time(self, clock: Clock) -> Due | None:
        """Put the messages on the clock. None means that they have arrived by the time it now shows."""


@dataclass(slots=True)
class ToNeighbours(Traffic):
    """Each node, or each that is true in `senders`, sends one message to all its neighbours."""

    size: int  # A message has this many bits.
    halo: Halo
    transport: Transport
    senders: np.ndarray | None = None

    def bits(self) -> np.ndarray:
        return self.size * (self.halo.receivers if self.senders is None else self.halo.receivers * self.senders)

    def time(self, clock: Clock) -> Due:
        entries = clock.table.entries_of(self.halo.common_graph())
        if self.senders is not None:
            senders = _of_every_run(np.concatenate(self.transport.share(self.senders)).reshape(-1, clock.table.n))
            entries = entries[senders[clock.table.peer[entries]]]
        return clock.transmit(entries, self.size)


@dataclass(slots=True)
class OnLinks(Traffic):
    """A message of its own to each of some entries of the link table."""

    size: int
    entries: np.ndarray
    table: LinkTable
    own_nodes: range
    start: float | None = None  # on the clock; None for as soon as each sender is ready

    def bits(self) -> np.ndarray:
        senders = self.table.peer[self.entries] - self.own_nodes.start
        own = senders[(senders >= 0) & (senders < len(self.own_nodes))]
        return self.size * np.bincount(own, minlength=len(self.own_nodes))

    def idle_runs(self, runs: int) -> np.ndarray:
        return np.bincount(self.entries // (len(self.table.node) // runs), minlength=runs) == 0

    def time(self, clock: Clock) -> Due:
        entries = self.entries
        if (runs := self.table.n // clock.table.n) > 1:
            places, entries = np.divmod(entries, max(1, len(clock.table.node)))
            entries = _of_every_run([entries[places == run] for run in range(runs)])
        if self.start is None:
            return clock.transmit(entries, self.size)
        return clock.transmit_at(self.start, entries, self.size)


@dataclass(slots=True)
class Collective(Traffic):
    """An all-reduce or an all-gather, which ignores the graph and is timed as stages round a ring."""

    sent: np.ndarray  # bits, by each of this rank's nodes
    stages: int
    size: float  # bits that a node passes on at each stage
    members: np.ndarray | None = None  # for each node, whether it takes part; None for all

    def bits(self) -> np.ndarray:
        return self.sent

    def time(self, clock: Clock) -> None:
        clock.pass_round_ring(self.stages, self.size, self.members)


def _of_every_run(of_runs: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """The runs of a block share one clock, and so must part as soon as their traffic differs."""
    if len(set(patterns := [each.tobytes() for each in of_runs])) > 1:
        raise Split(patterns, "sends at other times in different runs")
    return of_runs[0]


def all_reduce_bits(width: int, itemsize: int, n: int) -> np.ndarray:
    """Return each node's bits. It sends the columns that others add up, then its sums to all: 2(n − 1)·d·F in all.

    >>> all_reduce_bits(4, 1, 3).tolist()
    [48, 40, 40]
    """
    summed = width // n + (np.arange(n) < width % n)
    return 8 * itemsize * (width + (n - 2) * summed)


class Meter:
    """It counts bits and rounds. Every message that counts is charged to a meter, in the systems too."""

    def __init__(self, n_own: int, runs: int = 1) -> None:
        self.bits = np.zeros(n_own, dtype=np.int64)  # sent by each of this rank's nodes
        self.rounds = 0
        self.idle_rounds = np.zeros(runs, dtype=np.int64)  # Those of `rounds` in which a run of a block had no link.
        self._round_ends_at: int | None = None
        self._idle: np.ndarray | None = None  # The runs that have had none so far in the latest round.

    def charge(self, bits: np.ndarray | int, idle: np.ndarray | None = None) -> None:
        self.bits += bits
        is_new, self.rounds = self.rounds != self._round_ends_at, self._round_ends_at or self.rounds + 1
        if is_new:
            self._idle = idle
            if idle is not None:
                self.idle_rounds += idle
        elif self._idle is not None:
            still = self._idle & (False if idle is None else idle)
            self.idle_rounds -= self._idle & ~still
            self._idle = still

    def charge_node(self, place: int, bits: int) -> None:
        """Count a message that belongs to no round, since its sender waits for nobody else."""
        self.bits[place] += bits

    def charge_all_reduce(self, row: Rows) -> None:
        """Count an all-reduce of rows like this one, on a meter that has an entry for every node."""
        self.charge(all_reduce_bits(row.shape[-1], row.itemsize, len(self.bits)))

    @contextmanager
    def single_round(self) -> Iterator[None]:
        outer, self._round_ends_at = self._round_ends_at, self._round_ends_at or self.rounds + 1
        try:
            yield
        finally:
            self._round_ends_at = outer
