"""Keyed randomness: a draw depends on what it is for, never on what was drawn before or on which process draws."""

import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pcode import pcg
from pcode.per_run import Split

WORTH_A_GPU = 2**16  # The host draws shorter rows sooner than it launches the kernels that would draw them.


@dataclass(unsafe_hash=True)  # never changed, but a frozen one takes thrice as long to make
class Key:
    """A key names one random stream: `Key.from_seed(6).child("batches", epoch)`."""

    path: tuple[int, ...]

    @classmethod
    def from_seed(cls, seed: int) -> "Key":
        return cls((seed % 2**32, seed // 2**32 % 2**32))

    def child(self, *parts: str | int) -> "Key":
        path = self.path
        for part in parts:
            path += (zlib.crc32(part.encode()) if isinstance(part, str) else part,)
        return Key(path)

    def of_run(self, run: int) -> "Key":
        """Return the key of one run of a block."""
        return self

    def common(self) -> "Key":
        """Return the key that all runs of a block have. If they have several, the block splits."""
        return self

    def generator(self) -> np.random.Generator:
        return np.random.Generator(self._stream())

    def torch_seed(self) -> int:
        return int(self._stream().random_raw()) >> 1

    def words(self, start: int, count: int) -> np.ndarray:
        """Return raw 64-bit words from number `start` on. Samplers that reject would shift the offsets."""
        stream = self._stream()
        return (stream.advance(start) if start else stream).random_raw(count)

    def _stream(self) -> np.random.PCG64DXSM:
        # SeedSequence pads with zeros, so without the length (1, 2) and (1, 2, 0) would be one stream.
        return np.random.PCG64DXSM(np.array([len(self.path), *self.path], dtype=np.uint32))


@dataclass(eq=False)
class BlockKey(Key):
    """The keys of a block's runs. With it, `Draws` take numbers that count on from one run to the next."""

    keys: tuple[Key, ...]  # The distinct ones, each of which `path` continues.
    of_runs: np.ndarray  # Which of them each run has.
    span: int  # The nodes, or the links, of one run.

    @classmethod
    def of(cls, keys: Sequence[Key], span: int) -> "BlockKey":
        distinct = tuple(dict.fromkeys(keys))
        return cls((), distinct, np.array([distinct.index(key) for key in keys]), span)

    def child(self, *parts: str | int) -> "BlockKey":
        return BlockKey(super().child(*parts).path, self.keys, self.of_runs, self.span)

    def of_run(self, run: int) -> Key:
        return self.keys[self.of_runs[run]].child(*self.path)

    def common(self) -> Key:
        if len(self.keys) > 1:
            raise Split(self.of_runs.tolist())
        return self.of_run(0)

    def _stream(self) -> np.random.PCG64DXSM:
        raise Split(self.of_runs.tolist() if len(self.keys) > 1 else None, "draws from the key itself")


def by_seed(draw: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Let a function of `Draws` serve a block, in which it is called once for all the runs of each seed."""

    @functools.wraps(draw)
    def for_any(draws: "Draws", *arguments: Any, **keywords: Any) -> np.ndarray:
        key = draws.key
        if not isinstance(key, BlockKey):
            return draw(draws, *arguments, **keywords)
        runs, own = np.divmod(draws.nodes, key.span)
        everyone = np.arange(own.max(initial=0) + 1)
        drawn = np.stack([draw(Draws(each.child(*key.path), everyone), *arguments, **keywords) for each in key.keys])
        return drawn[key.of_runs[runs], own]

    return for_any


@dataclass
class Draws:
    """These are random numbers for some nodes, a row each. A node's row is the same whichever others are drawn.

    The same object always gives the same numbers: take `child(...)` for a second, independent draw.
    """

    key: Key
    nodes: np.ndarray  # or the numbers of links

    def child(self, *parts: str | int) -> "Draws":
        return Draws(self.key.child(*parts), self.nodes)

    @by_seed
    def integers(self, count: int, dtype: type[np.integer] = np.uint32) -> np.ndarray:
        """Draw nodes × count integers, uniform over all of `dtype`."""
        words = -(-count * np.dtype(dtype).itemsize // 8)
        if not len(self.nodes):
            return np.empty((0, count), dtype=dtype)
        first, wanted = int(self.nodes[0]), len(self.nodes)
        if self.nodes.tobytes() == np.arange(first, first + wanted, dtype=self.nodes.dtype).tobytes():  # as is usual
            return self.key.words(first * words, wanted * words).reshape(wanted, words).view(dtype)[:, :count]
        first = int(self.nodes.min())
        span = int(self.nodes.max()) - first + 1
        if (span - wanted) * words > 10_000 * wanted:  # skipping the gaps is quicker than drawing them
            return np.stack([self.key.words(int(node) * words, words) for node in self.nodes]).view(dtype)[:, :count]
        drawn = self.key.words(first * words, span * words).reshape(span, words)[self.nodes - first]
        return drawn.view(dtype)[:, :count]

    def on_device(self, count: int, dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
        """Return the bits of `integers` on the device of `like`, in a signed type. A GPU draws long rows itself."""
        words = -(-count * dtype.itemsize // 8)
        if _is_for_gpu(count, like):
            return device_words([self], (words,), like.device).view(dtype)[:, :count]
        drawn = torch.from_numpy(self.integers(words, np.int64)).view(dtype)[:, :count]
        return drawn.to(like.device, non_blocking=not like.is_cpu)

    def uniform(self, like: torch.Tensor) -> torch.Tensor:
        """Draw uniformly on [0, 1), with the shape, type and device of `like` (nodes × count)."""
        if _is_for_gpu(count := like.shape[1], like):
            if like.dtype == torch.float64:
                return pcg.shifted(self.on_device(count, torch.int64, like), 11).double().mul_(2.0**-53)
            return ((self.on_device(count, torch.int32, like) >> 8 & 2**24 - 1).float() * 2.0**-24).to(like.dtype)
        return _like(self._uniform(like.shape[1], like.dtype == torch.float64), like)

    @by_seed
    def _uniform(self, count: int, is_double: bool) -> np.ndarray:
        if is_double:
            return (self.integers(count, np.uint64) >> 11) * 2.0**-53
        return (self.integers(count) >> 8).astype(np.float32) * np.float32(2.0**-24)

    def normal(self, like: torch.Tensor) -> torch.Tensor:
        """Draw standard normal numbers, with the shape, type and device of `like` (nodes × count)."""
        if _is_for_gpu(like.shape[1], like):
            return torch.special.ndtri(self._within_unit(like)).to(like.dtype)
        return _like(self._normal(like.shape[1]), like)

    @by_seed
    def _normal(self, count: int) -> np.ndarray:
        from scipy.special import ndtri

        return ndtri(((self.integers(count, np.uint64) >> 12) + 0.5) * 2.0**-52)

    def quick_normal(self, like: torch.Tensor) -> torch.Tensor:
        """Draw like `normal`, by Box and Muller's method in float32, which is several times as quick for long rows."""
        half = -(-like.shape[1] // 2)
        if _is_for_gpu(like.shape[1], like):
            sizes, turns = (self.on_device(2 * half, torch.int32, like).long() & 2**32 - 1).float().split(half, dim=1)
            sizes, turns = ((sizes + 0.5) * 2.0**-32).log_().mul_(-2).sqrt_(), turns * (2 * np.pi / 2**32)
            return torch.cat([turns.cos() * sizes, turns.sin() * sizes], dim=1)[:, : like.shape[1]].to(like.dtype)
        values = self.integers(2 * half).astype(np.float32)
        for row in values if half > 2048 else [values]:  # long rows one at a time, within the cache
            radius, angle = row[..., :half], row[..., half:] * np.float32(2 * np.pi / 2**32)
            radius = np.sqrt(np.log((radius + 0.5) * np.float32(2.0**-32)) * -2)
            np.multiply(np.cos(angle), radius, out=row[..., :half])
            np.multiply(np.sin(angle, out=angle), radius, out=row[..., half:])
        return _like(values[:, : like.shape[1]], like)

    def student(self, like: torch.Tensor, degrees: float) -> torch.Tensor:
        """Draw Student's t with so many degrees of freedom, by Bailey's polar method."""
        if _is_for_gpu(like.shape[1], like):
            sizes, turns = (self.child(k)._within_unit(like) for k in (0, 1))
            sizes = sizes.log_().mul_(-2 / degrees).expm1_().mul_(degrees).sqrt_()
            return sizes.mul_(turns.mul_(2 * np.pi).cos_()).to(like.dtype)
        u, v = (((self.child(k).integers(like.shape[1], np.uint64) >> 12) + 0.5) * 2.0**-52 for k in (0, 1))
        radius = np.sqrt(degrees * np.expm1(np.log(u) * (-2 / degrees)))
        return _like(radius * np.cos(2 * np.pi * v), like)

    def _within_unit(self, like: torch.Tensor) -> torch.Tensor:
        return pcg.shifted(self.on_device(like.shape[1], torch.int64, like), 12).double().add_(0.5).mul_(2.0**-52)

    def generators(self) -> list[np.random.Generator]:
        """Return a generator for each node, for any other distribution. This is slow for thousands of nodes."""
        if isinstance(key := self.key, BlockKey):
            places = (divmod(int(number), key.span) for number in self.nodes)
            return [key.of_run(run).child(node).generator() for run, node in places]
        return [self.key.child(int(node)).generator() for node in self.nodes]


def device_words(draws: Sequence[Draws], counts: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return `draws[i].integers(counts[i], np.int64)` side by side, made on the device. All are of the same nodes."""
    key, nodes, columns = draws[0].key, draws[0].nodes, []
    runs, nodes = np.divmod(nodes, key.span) if isinstance(key, BlockKey) else (0 * nodes, nodes)
    seeds = key.of_runs[runs] if isinstance(key, BlockKey) else runs
    distinct, of_rows = np.unique(np.stack([seeds, nodes], axis=1), axis=0, return_inverse=True)
    for each, count in zip(draws, counts, strict=True):
        keys = [own.child(*each.key.path) for own in key.keys] if isinstance(key, BlockKey) else [each.key]
        states = [own._stream().state["state"] for own in keys]
        starts = [(state["state"], state["inc"]) for state in states]
        columns.append([pcg.advanced(starts[seed], node * count) for seed, node in distinct.tolist()])
    words = pcg.words(list(zip(*columns, strict=True)), counts, device)
    return words.index_select(0, torch.from_numpy(of_rows.ravel()).to(device, non_blocking=device.type != "cpu"))


def _is_for_gpu(count: int, like: torch.Tensor) -> bool:
    return count >= WORTH_A_GPU and like.is_cuda and len(like) > 0


def _like(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(values).to(like, non_blocking=not like.is_cpu)
