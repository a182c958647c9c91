"""Rows and messages on their way between ranks."""

from collections.abc import Callable

import numpy as np
import torch

from pcode.compression.codec import Codec, Message
from pcode.kernels.mixing import ordered_sum
from pcode.network.halo import Halo
from pcode.per_run import BlockShape
from pcode.randomness import Draws, Key
from pcode.rows import Rows, as_bytes, even_ranges
from pcode.stopwatch import Stopwatch
from pcode.transport.base import Transport

Delivery = Callable[[], list[tuple[np.ndarray, Message]]]  # waits; gives each message with the rows it belongs to


class HaloExchange:
    """It moves data and counts nothing, so that evaluation and checkpoints can use it too."""

    def __init__(self, transport: Transport, n: int, watch: Stopwatch, shape: BlockShape | None = None) -> None:
        self.transport = transport
        self.n = n
        self.shape = shape or BlockShape(1, n)
        self.node_ranges = even_ranges(self.shape.runs * n, transport.size)
        self.own_nodes = self.node_ranges[transport.rank]
        self.watch = watch

    def for_runs(self, count: int) -> "HaloExchange":
        """Return an exchange that takes the rows of so many of the runs."""
        return HaloExchange(self.transport, self.n, self.watch, BlockShape(count, self.n))

    def ranks_of(self, nodes: np.ndarray | int) -> np.ndarray:
        return np.searchsorted([each.stop for each in self.node_ranges], nodes, side="right")

    def swap(self, outgoing: dict[int, Rows], incoming: dict[int, tuple[int, int]], like: Rows) -> dict[int, Rows]:
        """Exchange uncompressed rows; `incoming` gives their shapes."""
        with self.watch("exchange"):
            payloads = {peer: as_bytes(rows) for peer, rows in outgoing.items()}
            lengths = {peer: rows * width * like.itemsize for peer, (rows, width) in incoming.items()}
            arrived = self.transport.exchange(payloads, lengths)()
            return {peer: arrived[peer].to(like.device).view(like.dtype).view(incoming[peer]) for peer in arrived}

    def fetch(self, rows: Rows, halo: Halo) -> Rows:
        """Return the known rows, given this rank's own."""
        routes = halo.routes
        if not routes.outgoing and not routes.incoming:
            return rows
        shapes = {peer: (len(places), rows.shape[1]) for peer, places in routes.incoming.items()}
        parts = self.swap({peer: rows[places] for peer, places in routes.outgoing.items()}, shapes, rows)
        parts[self.transport.rank] = rows
        return torch.cat([parts[rank] for rank in sorted(parts)])

    def total(self, rows: Rows) -> Rows:
        """Return a row with each run's sum. Each rank adds up some columns in node order, and tells the others."""
        if self.transport.size == 1:
            return ordered_sum(rows, self.shape.runs)
        rank, ranks = self.transport.rank, range(self.transport.size)
        columns = even_ranges(rows.shape[1], len(ranks))
        shares = {r: rows[:, columns[r].start : columns[r].stop] for r in ranks if columns[r]}
        others, own = [r for r in ranks if r != rank], shares.pop(rank, None)
        expected = {} if own is None else {r: (len(self.node_ranges[r]), own.shape[1]) for r in others}
        parts = self.swap(shares, expected, rows)
        sums = {} if own is None else {rank: ordered_sum(torch.cat([parts.get(r, own) for r in ranks]))}
        sums |= self.swap({r: sums[rank] for r in others if sums}, {r: (1, len(columns[r])) for r in shares}, rows)
        return torch.cat([sums[r] for r in sorted(sums)], dim=1)

    def mean(self, rows: Rows, counted: np.ndarray | None = None) -> Rows:
        """Return the mean over all nodes, or over those that are true in `counted`."""
        if counted is None:
            return self.total(rows).div_(self.n)
        left_out = torch.as_tensor(~np.tile(counted, self.shape.runs)[self.own_nodes, None], device=rows.device)
        return self.total(rows.masked_fill(left_out, 0)).div_(int(counted.sum()))

    def collect(self, rows: Rows) -> Rows:
        """Return every node's row on rank 0. The other ranks keep their own."""
        if self.transport.rank:
            self.swap({0: rows}, {}, rows)
            return rows
        parts = self.swap({}, {r: (len(nodes), rows.shape[1]) for r, nodes in enumerate(self.node_ranges) if r}, rows)
        return torch.cat([rows, *(parts[rank] for rank in sorted(parts))]) if parts else rows

    def dispatch(self, codec: Codec, message: Message, halo: Halo, senders: np.ndarray | None, key: Key) -> Delivery:
        """Start sending a message that has a row for each node, or for each true entry of `senders`.

        A silent node sends nothing. Where two ranks share several rows, a bitmap first says which of them follow.
        """
        routes = halo.routes
        if not routes.outgoing and not routes.incoming:
            return list
        with self.watch("exchange"):
            distinct = {rows.tobytes(): rows for rows in routes.outgoing.values()}  # a lone node's go to every peer
            packed = {name: _payload(codec, message, rows, senders) for name, rows in distinct.items()}
            payloads = {peer: packed[rows.tobytes()] for peer, rows in routes.outgoing.items()}
            headers = {peer: _header_bytes(rows, senders) for peer, rows in routes.incoming.items()}
            room = {peer: headers[peer] + len(rows) * codec.n_bytes for peer, rows in routes.incoming.items()}
            arrival = self.transport.exchange(payloads, room, exact=senders is None)

        def delivery() -> list[tuple[np.ndarray, Message]]:
            with self.watch("exchange"):
                delivered = []
                for peer, payload in arrival().items():
                    rows, header, body = routes.incoming[peer], payload[: headers[peer]], payload[headers[peer] :]
                    if len(body) and len(header):
                        rows = rows[np.unpackbits(header.cpu().numpy(), count=len(rows)).view(bool)]
                    if len(body):
                        packed = body.to(codec.like.device).view(len(rows), -1)
                        delivered.append((rows, codec.unpack(packed, Draws(key, halo.known[rows]))))
                return delivered

        return delivery


def _header_bytes(rows: np.ndarray, senders: np.ndarray | None) -> int:
    return 0 if senders is None or len(rows) == 1 else -(-len(rows) // 8)


def _payload(codec: Codec, message: Message, rows: np.ndarray, senders: np.ndarray | None) -> torch.Tensor:
    if senders is None:
        return codec.pack(message[rows]).view(-1)
    is_sent = senders[rows]
    if not is_sent.any():
        return torch.empty(0, dtype=torch.uint8)
    body = codec.pack(message[senders.cumsum()[rows[is_sent]] - 1]).view(-1)
    if not _header_bytes(rows, senders):
        return body
    return torch.cat([torch.from_numpy(np.packbits(is_sent)).to(body.device), body])
