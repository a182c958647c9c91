"""What a node makes of its neighbours' rows, in place of its row of WZ.

An aggregator may ask for flags, and by name for `own`, the node's row; `heard`, those of its neighbours; and `weights`,
their W_ij as a column. It must change none of them.
"""

import torch

from pcode.registry import Registry
from pcode.rows import Rows

aggregators: Registry[torch.Tensor] = Registry("aggregator", ("own", "heard", "weights"))


@aggregators.register("mean")
def mean(own: Rows, heard: Rows, weights: Rows) -> Rows:
    """The weighted mean WZ, which one attacker can move anywhere."""
    return own + (weights * (heard - own)).sum(dim=0)


@aggregators.register("clipped_gossip")
def clipped_gossip(own: Rows, heard: Rows, weights: Rows, clip_radius: float | None, trim_count: int) -> Rows:
    """Gossip in which each difference is shortened to the length τ (He, Karimireddy and Jaggi, 2022)."""
    differences = heard - own
    lengths = torch.linalg.vector_norm(differences, dim=1, keepdim=True, dtype=torch.float64)
    is_finite = lengths.isfinite()
    lengths = torch.where(is_finite, lengths, torch.inf)
    radius = clip_radius or lengths.sort(dim=0, descending=True).values[min(trim_count, len(heard) - 1)]
    scales = torch.where(lengths > radius, radius / lengths, 1).to(own)
    return own + torch.where(is_finite, weights * scales * differences, 0).sum(dim=0)


@aggregators.register("trimmed_mean")
def trimmed_mean(own: Rows, heard: Rows, trim_count: int) -> Rows:
    """For each entry, the plain mean without the b largest and the b smallest (Yin et al., 2018)."""
    values = torch.cat([own[None], heard]).sort(dim=0).values  # NaN counts as the largest
    b = min(trim_count, len(heard) // 2)
    return values[b : len(values) - b].mean(dim=0)


@aggregators.register("median")
def median(own: Rows, heard: Rows) -> Rows:
    """For each entry, the median (Yin et al., 2018)."""
    return trimmed_mean(own, heard, len(heard))
