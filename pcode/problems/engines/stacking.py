"""The batches of many nodes and runs, stacked along a first axis for a pass under vmap."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from pcode.problems.engines.module import ModuleEngine
from pcode.problems.engines.survey import UnbatchableError
from pcode.problems.engines.vmapped import Start
from pcode.problems.samples import Batch, comes_in_bulk
from pcode.randomness import Key
from pcode.rows import to_device


class Source(NamedTuple):
    """The batches of some nodes under one key. Several runs may take them."""

    engine: ModuleEngine  # It has the data.
    indices: np.ndarray
    key: Key


class Loaded(NamedTuple):
    """A batch for each row."""

    tensors: list[torch.Tensor]  # Each begins with the axis of the rows.
    batch_of: Callable[..., Batch]  # It puts one row's tensors together.
    starts: list[Start]  # These are the distinct starts of the rows' random numbers.
    of_rows: np.ndarray
    size: int


def load_batches(
    engine: ModuleEngine,
    sources: list[Source],
    of_runs: tuple[int, ...],
    rows: slice,
    place: Callable[[Any], Any],
    is_random: bool,
) -> Loaded:
    """Return the batches of these nodes, run after run. `of_runs` says which source each run takes."""
    count = rows.stop - rows.start
    of_rows, starts = _sources_of_rows(of_runs, count), list[Start]()
    tables = [own if len(own) == count else own.repeat(count, axis=0) for _, own, _ in sources]
    with engine.hardware.watch("data"):
        if all(comes_in_bulk(each.engine.problem.train) for each in sources) and not engine.problem.sampler:
            pieces, pairs = [], zip(sources, tables, strict=True)
            for train, alike in groupby(pairs, lambda pair: pair[0].engine.problem.train):
                own, indices = zip(*alike, strict=True)
                places = range(rows.start, rows.stop)
                rngs = (engine._sample_generator(place, each.key) for each in own for place in places)
                resident: Any = engine.resident(train)
                pieces.append(place(resident.draw_many(indices[0] if len(own) == 1 else np.vstack(indices), rngs)))
            tensors = list(pieces[0] if len(pieces) == 1 else map(torch.cat, zip(*pieces, strict=True)))
            batch_of: Callable[..., Batch] = _pair
            if is_random:
                starts = [seed for each in sources for seed in engine._seeds(each.key, rows)]
        else:
            drawn = [pair for each in zip(sources, tables, strict=True) for pair in _one_by_one(*each, rows)]
            (tensors, batch_of), starts = _stacked([batch for batch, _ in drawn]), [start for _, start in drawn]
            tensors = [place(each) for each in tensors]
        if len(of_runs) > len(sources):
            index = to_device(of_rows, engine.hardware.like)
            tensors = [each.index_select(0, index) for each in tensors]
    return Loaded(tensors, batch_of, starts, of_rows, tables[0].shape[1])


def _one_by_one(source: Source, table: np.ndarray, rows: slice) -> Iterator[tuple[Batch, Start]]:
    """Yield each node's batch, and the state in which its dropout would find the generator in the loop."""
    engine = source.engine
    for place, indices, seed in zip(range(rows.start, rows.stop), table, engine._seeds(source.key, rows), strict=True):
        with engine._seeded(seed), engine._seeded_data(seed):
            batch = engine._draw(place, indices, source.key)
            has_drawn = engine._generators.used and engine.hardware.like.is_cpu
            start = torch.get_rng_state() if has_drawn else seed
        yield batch, start


@lru_cache(maxsize=256)
def _sources_of_rows(of_runs: tuple[int, ...], nodes: int) -> np.ndarray:
    return (np.array(of_runs)[:, None] * nodes + np.arange(nodes)).ravel()


def _pair(inputs: torch.Tensor, targets: torch.Tensor) -> Batch:
    return inputs, targets


def _stacked(batches: list[Batch]) -> tuple[list[torch.Tensor], Callable[..., Batch]]:
    """Return the tensors of batches that are alike in form, along a new first axis, and what makes a batch of them."""
    leaves, structures = zip(*map(tree_flatten, batches), strict=True)
    if any(each != structures[0] for each in structures):
        raise UnbatchableError("gets batches of different forms")
    columns = dict(enumerate(zip(*leaves, strict=True)))
    varying = [
        i for i, each in columns.items() if not (isinstance(each[0], int | float | str | None) and len(set(each)) == 1)
    ]

    def batch_of(*tensors: torch.Tensor) -> Batch:
        own = dict(enumerate(leaves[0])) | dict(zip(varying, tensors, strict=True))
        return tree_unflatten(list(own.values()), structures[0])

    return [torch.stack([_as_tensor(each) for each in columns[i]]) for i in varying], batch_of


def _as_tensor(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise UnbatchableError("gets batches that hold other objects than tensors")
    return torch.as_tensor(value)
