"""Reading rows where some neighbours lie, or where a robust rule takes the place of the mean."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from pcode.errors import InputError, require
from pcode.kernels.mixing import total
from pcode.kernels.selection import take_rows
from pcode.network.aggregators import aggregators
from pcode.network.attacks import attacks, changes_labels, needs_neighbourhood
from pcode.network.halo import Halo, Operator
from pcode.per_run import once_each
from pcode.randomness import Key
from pcode.registry import Registry, is_built_in
from pcode.rows import Rows, to_device

MOST_ENTRIES = 2**18  # The rows that a stack reads should stay in a CPU's cache.


def honest_nodes(n: int, byzantine_ids: Collection[int] | None) -> np.ndarray:
    """Return a bool for each node."""
    return ~np.isin(np.arange(n), list(byzantine_ids or ()))


@dataclass(frozen=True)
class Stack:
    """Some readers whose neighbourhoods have one size, and as many liars each."""

    places: np.ndarray  # A column for each reader: its own known row, its truthful neighbours', and then the liars'.
    truthful: int  # The places of a column that come before the liars'.
    rows: np.ndarray  # This rank's rows that take a result.
    sources: np.ndarray | None = None  # If one reader stands for several, this says whose result each row takes.
    weights: dict[Operator, Rows] = field(default_factory=dict)

    def entries(self, operator: Operator, like: Rows) -> Rows:
        if operator not in self.weights:
            self.weights[operator] = torch.from_numpy(operator.entries(self.rows, self.places)[..., None]).to(like)
        return self.weights[operator]


@dataclass
class Byzantine:
    """Attackers run the method on true messages. Only what honest nodes read of them changes, and for that reading."""

    is_honest: np.ndarray
    attack: str | None
    aggregator: str
    flags: Mapping[str, Any]
    key: Key

    def __post_init__(self) -> None:
        self._forges = self.attack is not None and not changes_labels(self.attack)
        self._is_robust = self.aggregator != "mean"
        self._is_symmetric = aggregators.info(self.aggregator).symmetric and (
            not self._forges or attacks.info(str(self.attack)).symmetric
        )
        self._stacks: WeakKeyDictionary[Halo, dict[tuple, list[Stack]]] = WeakKeyDictionary()
        self.begin_step(0)

    def begin_step(self, step: int) -> None:
        self._step, self._readings = step, 0

    def require(self, reads: str) -> None:
        """Refuse a way of reading that the attack or aggregator cannot act on, whatever the method declared."""
        if reads == "all":
            raise InputError("This algorithm receives from all nodes at once, so it takes no attack or aggregator.")
        if self.aggregator != "mean" and reads != "mixed":
            what = "reads each link apart" if reads == "links" else "needs plain sums over the neighbours"
            raise InputError(f"This algorithm {what}, so it cannot use --aggregator {self.aggregator}.")
        if reads == "links" and self.attack and needs_neighbourhood(self.attack):
            raise InputError(f"This algorithm reads each link apart, so it cannot take --attack {self.attack}.")

    def read(self, halo: Halo, known: Rows, operator: Operator) -> Rows:
        """Return `operator(known)` as the nodes compute it under the attack and the aggregator."""
        is_mixing = operator is halo.mix or operator is halo.disagreement
        self.require("mixed" if is_mixing else "sums")
        self._readings += 1
        result, stacks, case = operator(known), self._stacks.setdefault(halo, {}), (known.shape[1], is_mixing)
        if case not in stacks:
            stacks[case] = list(self._new_stacks(halo, *case))
        for stack in stacks[case]:
            found = self._combined(stack, halo, known, halo.mix if is_mixing else operator)
            found = found if stack.sources is None else take_rows(found, stack.sources)
            if is_mixing and operator is not halo.mix:
                found = found - take_rows(halo.own_rows(known), stack.rows)
            result.index_copy_(0, to_device(stack.rows, known), found)
        return result

    def received(self, values: torch.Tensor, nodes: np.ndarray, peers: np.ndarray) -> torch.Tensor:
        """Return the rows that came over these ends of links, as their readers get them."""
        self.require("links")
        self._readings += 1
        if not self._forges:
            return values
        require(values.is_floating_point(), f"--attack {self.attack} changes numbers, but this method sends codes.")
        values, ends = values.clone(), np.flatnonzero(self._lies(nodes, peers))
        if len(ends):
            values[ends] = self._forged(values[ends][None], nodes[ends], peers[None, ends], {})[0]
        return values

    def _lies(self, readers: np.ndarray, senders: np.ndarray) -> np.ndarray:
        n = len(self.is_honest)  # The nodes of a block count on from one run to the next.
        return self._forges & self.is_honest[readers % n] & ~self.is_honest[senders % n]

    def _new_stacks(self, halo: Halo, width: int, is_mixing: bool) -> Iterator[Stack]:
        places = np.arange(len(halo.known))[halo.own]
        readers, sources = places, None
        if halo.topology.is_complete and is_mixing and self._is_symmetric:
            # Here a run's honest nodes all come to one result, and so do its attackers. The first of each finds it.
            n = len(self.is_honest)
            firsts = np.where(self.is_honest[places % n], self.is_honest.argmax(), self.is_honest.argmin())
            readers, sources = np.unique(places - places % n + firsts, return_inverse=True)
        starts, senders = halo.senders(readers)
        degrees = np.diff(starts)
        owners = np.repeat(np.arange(len(readers)), degrees)
        lies = self._lies(halo.known[readers[owners]], halo.known[senders])
        senders, liars = senders[np.lexsort((lies, owners))], np.bincount(owners[lies], minlength=len(readers))
        is_changed = (degrees if self._is_robust else liars) > 0
        for degree, count in np.unique(np.stack([degrees, liars])[:, is_changed], axis=1).T.tolist():
            alike = np.flatnonzero((degrees == degree) & (liars == count))
            for part in np.array_split(alike, min(len(alike), 1 + len(alike) * (degree + 1) * width // MOST_ENTRIES)):
                columns = np.vstack([readers[part], senders[starts[part] + np.arange(degree)[:, None]]])
                if sources is None:
                    yield Stack(columns, 1 + degree - count, part)
                else:
                    rows = np.flatnonzero(np.isin(sources, part))
                    yield Stack(columns, 1 + degree - count, rows, np.searchsorted(part, sources[rows]))

    def _combined(self, stack: Stack, halo: Halo, known: Rows, operator: Operator) -> Rows:
        """Return a row for each reader: the aggregate of what it reads, or else the operator's sum."""
        rows = take_rows(known, stack.places.ravel()).unflatten(0, stack.places.shape)
        weights, truthful = stack.entries(halo.mix, known), stack.truthful
        if truthful < len(rows):
            true = {"own": rows[0], "honest": rows[:truthful], "honest_weights": weights[:truthful]}
            true |= {"attacker_weights": weights[truthful:]}
            nodes = halo.known[stack.places]
            rows[truthful:] = self._forged(rows[truthful:], nodes[0], nodes[truthful:], true)
        if not self._is_robust:
            return total(rows.mul_(stack.entries(operator, known)))
        supplied = {"own": rows[0], "heard": rows[1:], "weights": weights[1:]}
        return self._called(aggregators, self.aggregator, supplied, rows[:1])[0]

    def _forged(self, sent: Rows, readers: np.ndarray, attackers: np.ndarray, seen: dict[str, Rows]) -> Rows:
        assert self.attack
        if "noise" in attacks.arguments(self.attack):
            runs, own = np.divmod(np.broadcast_to(readers, attackers.shape).ravel(), n := len(self.is_honest))
            links = zip(runs.tolist(), own.tolist(), (attackers.ravel() % n).tolist(), strict=True)
            keys = [self.key.of_run(run).child(self._step, self._readings, *link) for run, *link in links]
            noise = np.stack(once_each(lambda key: key.generator().standard_normal(sent.shape[2:]), keys))
            seen = seen | {"noise": torch.from_numpy(noise).to(sent).view(sent.shape)}
        return self._called(attacks, self.attack, seen | {"sent": sent}, sent)

    def _called(self, registry: Registry, name: str, supplied: dict[str, Rows], like: Rows) -> Rows:
        """Call a part on a stack, or else on each of its readers. The result has the shape of `like`."""
        function: Callable[..., Any] = registry[name]
        flags = {flag: self.flags[flag] for flag in registry.settings_of(name) if flag in self.flags}
        asked = {each: supplied[each] for each in registry.arguments(name) if each in supplied}
        if not is_built_in(function):  # It may work in place.
            asked = {each: values.clone() for each, values in asked.items()}

        def call(arguments: dict[str, Rows], like: Rows) -> Rows:
            found = function(**flags, **arguments)
            fits = torch.is_tensor(found) and found.shape in (like.shape, like.shape[1:], (1, *like.shape[1:]))
            require(fits, f"--{registry.flag} {name} must return a tensor with rows as long as those that it gets.")
            return found.to(like).expand_as(like)

        if registry.info(name).stacked:
            return call(asked, like)
        of_readers = (
            call({each: values[i] if each == "own" else values[:, i] for each, values in asked.items()}, like[:, i])
            for i in range(like.shape[1])
        )
        return torch.stack([each.clone() for each in of_readers], dim=1)
