"""Rows that the neighbours know too, so that mixing them costs no further message."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from pcode.compression.codec import Codec, Message
from pcode.kernels.mixing import ordered_sum
from pcode.network.clock import Due
from pcode.network.halo import Halo, Operator
from pcode.network.halo_exchange import Delivery
from pcode.network.traffic import ToNeighbours
from pcode.network.wiring import Wiring
from pcode.per_run import for_rows
from pcode.row_watch import unwatched
from pcode.rows import Rows, add_scaled, for_each_node

Senders = torch.Tensor | np.ndarray | None  # a bool for each of this rank's nodes; None for all


class Received(ABC):
    """A matrix Z of which each node knows its own row and its neighbours'."""

    _due: Due | None = None

    def __init__(self, halo: Halo, wiring: Wiring) -> None:
        self._halo, self._wiring, self._exchange = halo, wiring, wiring.exchange

    @property
    @abstractmethod
    def _known(self) -> Rows: ...

    @property
    def own(self) -> Rows:
        """Z. Read it only: the neighbours would not see a change."""
        return self._halo.own_rows(self._known)

    @property
    def mixed(self) -> Rows:
        """WZ."""
        return self._apply(self._halo.mix)

    @property
    def disagreement(self) -> Rows:
        """(W − I)Z."""
        return self._apply(self._halo.disagreement)

    @property
    def laplacian(self) -> Rows:
        """LZ, with the unweighted Laplacian."""
        return self._apply(self._halo.laplacian)

    @property
    def pushed(self) -> Rows:
        """A_c Z: each node splits its row evenly among itself and its receivers. This keeps the sum.

        A directed matrix whose columns sum to 1 is itself A_c, and one whose rows do is A_r.
        """
        return self._apply(self._halo.push)

    @property
    def pulled(self) -> Rows:
        """A_r Z: each node takes the plain mean of its row and those that it receives."""
        return self._apply(self._halo.pull)

    @unwatched
    def add_disagreement(self, x: Rows, scale: float) -> None:
        """X ← X + scale·(W − I)Z, without the temporary."""
        with self._exchange.watch("mixing"):
            if self._wiring.byzantine:
                x.add_(self.disagreement, alpha=scale)
            else:
                self._halo.disagreement.add_to(x, self._known, scale)

    @unwatched
    def __add__(self, other: "Received") -> "Received":
        total = self._known.clone()
        other._add_own(total, 1.0)
        other._add_remote(total, 1.0)
        self._await(other._due)
        return Plain(self._halo, self._wiring, total)

    def _await(self, due: Due | None) -> None:
        if self._wiring.clock:
            self._wiring.clock.wait(due)

    @unwatched
    def _apply(self, operator: Operator) -> Rows:
        with self._exchange.watch("mixing"):
            if byzantine := self._wiring.byzantine:
                return byzantine.read(self._halo, self._known, operator)
            return operator(self._known)

    def _add_own(self, known: Rows, scale: float) -> None:
        add_scaled(known, scale, self._known)

    def _add_remote(self, known: Rows, scale: float) -> None:  # noqa: B027
        """Add what `_add_own` had to leave out because it had not arrived yet."""


class Plain(Received):
    def __init__(self, halo: Halo, wiring: Wiring, known: Rows) -> None:
        super().__init__(halo, wiring)
        self._rows = known

    @property
    def _known(self) -> Rows:
        return self._rows


def shared_on(halo: Halo, wiring: Wiring, x: Rows) -> Plain:
    """Send X uncompressed on the links of this halo's graph, and wait for it."""
    traffic = ToNeighbours(8 * x.shape[1] * x.itemsize, halo, wiring.exchange.transport)
    return Plain(halo, wiring, wiring.send(traffic, lambda: wiring.exchange.fetch(x, halo))[0])


class Compressed(Received):
    """This message stays encoded, and on its way, for as long as it can."""

    def __init__(
        self,
        halo: Halo,
        wiring: Wiring,
        codec: Codec,
        message: Message,
        rows: np.ndarray | None,
        delivery: Delivery,
        due: Due | None,
    ) -> None:
        super().__init__(halo, wiring)
        self._codec, self._message, self._rows, self._delivery = codec, message, rows, delivery
        self._due = due
        self._decoded: Rows | None = None
        self._arrived: list[tuple[np.ndarray, Message]] | None = None

    @cached_property
    def own(self) -> Rows:
        own = self._codec.like.new_zeros(len(self._wiring.own_nodes), self._codec.layout.width)
        self._add_rows(own, 1.0)
        return own

    @property
    def kept(self) -> torch.Tensor:
        """This mask says which entries of its row each node sent."""
        kept = torch.zeros(self.own.shape, dtype=torch.bool, device=self.own.device)
        if self._rows is None or len(self._rows):
            rows = slice(None) if self._rows is None else self._rows
            kept[rows] = self._codec.kept(self._message) if self._codec.is_sparsifier else True
        return kept

    @property
    def mean_of_sent(self) -> Rows:
        """After a broadcast, this row has each entry's mean over the nodes that sent it, or 0 if none did."""
        runs = self._exchange.shape.runs
        counts = self._known_kept().unflatten(0, (runs, -1)).sum(dim=1).clamp_(min=1)
        return for_each_node(ordered_sum(self._known, runs).div_(counts), len(self._known))

    def _known_kept(self) -> torch.Tensor:
        kept = torch.zeros(self._known.shape, dtype=torch.bool, device=self.own.device)
        kept[self._halo.own] = self.kept
        for rows, message in self.wait():
            kept[rows] = self._codec.kept(message) if self._codec.is_sparsifier else True
        return kept

    def wait(self) -> list[tuple[np.ndarray, Message]]:
        if self._arrived is None:
            self._arrived = self._delivery()
        return self._arrived

    @property
    def _known(self) -> Rows:
        if self._decoded is None:  # not cached_property, whose lock in Python 3.11 would be held while waiting
            self._decoded = self._decode()
            self._await(self._due)
        return self._decoded

    def _decode(self) -> Rows:
        is_whole = self._rows is None and not self._halo.routes.incoming
        if is_whole and (known := self._codec.verbatim(self._message)) is not None:
            return known
        known = self._codec.like.new_zeros(len(self._halo.known), self._codec.layout.width)
        self._add_own(known, 1.0)
        self._add_remote(known, 1.0)
        return known

    def _add_own(self, known: Rows, scale: float) -> None:
        self._add_rows(self._halo.own_rows(known), scale)

    def _add_rows(self, own: Rows, scale: float) -> None:
        if self._rows is None or len(self._rows):
            with self._exchange.watch("compression"):
                self._codec.add(own, self._message, for_rows(scale, self._rows), self._rows)

    def _add_remote(self, known: Rows, scale: float) -> None:
        for rows, message in self.wait():
            with self._exchange.watch("compression"):
                self._codec.add(known, message, scale, rows)


class PublicCopy(Received):
    """X̂ is the copy of X that a node and its neighbours all rebuild from its messages.

    An update from another rank is awaited only when it is next needed, so it can travel during a gradient.
    """

    def __init__(self, halo: Halo, wiring: Wiring, known: Rows, send: Callable[..., Received], name: str) -> None:
        super().__init__(halo, wiring)
        self._rows, self._send, self._name = known, send, name
        self._own = known[halo.own]
        # Within one process a message need not exist: its sender's row of the copy is its receivers' too.
        self._to_all = ToNeighbours(8 * wiring.codec.n_bytes, halo, wiring.exchange.transport)
        self._stays = not (halo.routes.incoming or halo.routes.outgoing)
        self._awaited: tuple[Received, float] | None = None

    @property
    def own(self) -> Rows:
        return self._own

    @unwatched
    def approach(self, x: Rows, senders: Senders = None) -> None:
        """X̂ ← X̂ + C(X − X̂), for the nodes that send."""
        if senders is not None or not self._stays or x.shape != self._own.shape:
            self.absorb(self._send(x, senders, minus=self.own))
            return
        wiring = self._wiring
        with self._exchange.watch("compression"):
            wiring.codec_for(None).approach(self._own, x, wiring.draws(wiring.nodes))
        _, due = wiring.send(self._to_all, list, waits=False)
        if wiring.clock and due is not None:
            self._await(wiring.clock.pending.pop(self._name, None))
            wiring.clock.pending[self._name] = due

    @unwatched
    def absorb(self, q: Received, scale: float = 1.0) -> None:
        """X̂ ← X̂ + scale·Q."""
        q._add_own(self._known, scale)
        self._awaited = (q, scale) if self._halo.routes.incoming else None
        if self._wiring.clock and q._due is not None:
            self._wiring.clock.pending[self._name] = q._due

    def blend(self, q: Compressed, share: float) -> None:
        """X̂ ← X̂ + share·(Q − X̂), on the entries that were sent."""
        self._known.add_((q._known - self._known).mul_(q._known_kept()), alpha=share)

    def restore(self, own: Rows) -> None:
        self._known.copy_(self._exchange.fetch(own, self._halo))

    @property
    def _known(self) -> Rows:
        if self._awaited:
            (q, scale), self._awaited = self._awaited, None
            q._add_remote(self._rows, scale)
        if self._wiring.clock:
            self._await(self._wiring.clock.pending.pop(self._name, None))
        return self._rows


class Pending(torch.Tensor):
    """These rows are filled in at their first use, so that using them early costs time but changes no result."""

    _fill: Callable[[], Any]

    @classmethod
    def of(cls, empty: Rows, result: Callable[[], Rows]) -> Rows:
        return cls._view(empty, cache(lambda: empty.copy_(result())))

    @classmethod
    def _view(cls, rows: Rows, fill: Callable[[], Any]) -> Rows:
        pending = rows.as_subclass(cls)
        pending._fill = fill
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        only_views = func in (torch.Tensor.expand_as, torch.Tensor.expand) and type(args[0]) is cls
        for each in () if only_views else tree_leaves((args, kwargs)):
            if type(each) is cls:
                each._fill()
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            return cls._view(result, args[0]._fill) if only_views else result


class PendingBroadcast(Compressed):
    """This broadcast is still on its way between ranks."""

    @property
    def mixed(self) -> Rows:
        empty = self._codec.like.new_empty(len(self._wiring.own_nodes), self._codec.layout.width)
        return Pending.of(empty, lambda: self._apply(self._halo.mix))
