"""What a node makes of its neighbours' rows, in place of its row of WZ.

An aggregator may ask for flags, and by name for `own`, the node's row; `heard`, those of its neighbours; and `weights`,
their W_ij as a column. One that is `stacked` serves many nodes in a call: each of these then has a
further axis, of the nodes, just before that of the entries.
"""

import torch

from pcode.kernels.mixing import total
from pcode.kernels.sorting import sort
from pcode.registry import Registry
from pcode.rows import Rows

aggregators: Registry[torch.Tensor] = Registry("aggregator", ("own", "heard", "weights"))


@aggregators.register("mean", stacked=True, symmetric=True)
def mean(own: Rows, heard: Rows, weights: Rows) -> Rows:
    """The weighted mean WZ, which one attacker can move anywhere."""
    return own + total(weights * (heard - own))


@aggregators.register("clipped_gossip", stacked=True)
def clipped_gossip(own: Rows, heard: Rows, weights: Rows, clip_radius: float | None, trim_count: int) -> Rows:
    """Gossip in which each difference is shortened to the length τ (He, Karimireddy and Jaggi, 2022)."""
    differences = heard - own
    lengths = torch.linalg.vector_norm(differences, dim=-1, keepdim=True, dtype=torch.float64)
    is_finite = lengths.isfinite()
    lengths = torch.where(is_finite, lengths, torch.inf)
    radius = clip_radius or sort(lengths, 0)[-1 - min(trim_count, len(heard) - 1)]
    scales = torch.where(lengths > radius, radius / lengths, 1).masked_fill_(~is_finite, 0).to(own)
    # A row that is not finite has the scale 0, which leaves only 0 and NaN of it.
    return own + total(differences.mul_(weights * scales).nan_to_num_(0, torch.inf, -torch.inf))


@aggregators.register("trimmed_mean", stacked=True, symmetric=True)
def trimmed_mean(own: Rows, heard: Rows, trim_count: int) -> Rows:
    """For each entry, the plain mean without the b largest and the b smallest (Yin et al., 2018)."""
    values = sort(torch.cat([own[None], heard]), 0)
    b = min(trim_count, len(heard) // 2)
    return total(values[b : len(values) - b]) / (len(values) - 2 * b)


@aggregators.register("median", stacked=True, symmetric=True)
def median(own: Rows, heard: Rows) -> Rows:
    """For each entry, the median (Yin et al., 2018)."""
    return trimmed_mean(own, heard, len(heard))
