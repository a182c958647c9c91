"""What a setting of `auto` is worked out from, and the rules for flags that many methods share.

Theorems give steps that are too small to be of use. These rules keep the theorems' dependence on the compressor and the
graph, with constants measured at about half of where runs begin to diverge.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pcode.topology.base import Topology

UNKNOWN_QUALITY = 0.1


@dataclass(frozen=True)
class Scales:
    lr: float  # at the peak of its schedule
    quality: float | None  # the compressor's δ as it declares it, 1 if there is none
    topology: Topology
    share: float = 1.0  # of the entries of all links, those that random links and masks let through in a step

    @property
    def delta(self) -> float:
        """In (0, 1]. A compressor that is no contraction counts as it would when scaled to be one."""
        if self.quality is None:
            return UNKNOWN_QUALITY
        return self.quality if self.quality > 0 else 1 / (2 - self.quality)

    @property
    def worst_delta(self) -> float:
        """A dual variable adds up the error of the entries that fare worst, such as the largest ones under `sign`."""
        return self.delta if self.delta > 0.8 else min(0.1, self.delta)

    @property
    def spread(self) -> float:
        """‖I − W‖₂."""
        return 1 - float(self.topology.eigenvalues.min(initial=0))

    @property
    def laplacian_norm(self) -> float:
        return self.topology.laplacian_norm or 1.0

    @property
    def pull(self) -> float:
        """The share of their largest disagreement that nodes can remove in a step, knowing only compressed copies."""
        return min(1.0, 2 * self.delta)

    @property
    def primal_pull(self) -> float:
        """Less, beside a dual variable. That sums disagreements, and swings if it outruns the news of them."""
        return min(0.4, 1.5 * self.delta)

    @property
    def dual_pull(self) -> float:
        return self.primal_pull * min(0.3, self.worst_delta) / 5

    @property
    def link_step(self) -> float:
        """The weight of each link's difference, at which a node never moves past the mean of its neighbours."""
        return 1 / self.laplacian_norm

    @property
    def link_dual_step(self) -> float:
        """The same for a dual variable, to which each entry of a link adds only as often as it is sent."""
        return self.link_step * self.share / 5


Rule = Callable[[Scales], float]


def gossip_step(scales: Scales) -> float:
    return 1.0 if scales.delta == 1 else min(1.0, scales.pull / scales.spread)


COMMON_RULES: dict[str, Rule] = {
    "consensus_stepsize": gossip_step,
    "momentum_beta": lambda scales: 0.3,
    "initial_batch_num": lambda scales: 4,
}
