from typing import Annotated, Literal

from pydantic import Field

from pcode.parameters.declare import (
    Count,
    FilePath,
    Fraction,
    Group,
    Natural,
    Positive,
    flag,
    part_flag,
)

MOST_NODES = 10_000_000


class GraphFlags(Group):
    """Graph"""

    n_nodes: Annotated[Count, Field(le=MOST_NODES)] = flag(
        1, "Nodes in the graph. A graph file, a matrix or TF_CONFIG sets it by itself.", aliases=("n_mpi_process",)
    )
    graph_topology: FilePath = part_flag("complete", "A graph's name (see `pcode list`), or a file.")
    er_p: Annotated[Fraction, Field(gt=0)] = part_flag(0.5, "Link probability of the random graph.")
    graph_degree: Count | None = part_flag(
        None, "Neighbours a node in random_regular and small_world (unset: 4), and a turn in base_k (unset: 1)."
    )
    rewire_p: Fraction = part_flag(0.1, "small_world: probability that a link of the ring is moved.")
    graph_radius: Positive | None = part_flag(None, "geometric: reach of a node. Unset: enough to connect them.")
    graph_seed: Annotated[Natural, Field(lt=2**32)] = part_flag(0, "Seed of the graphs that are drawn once.")
    mixing_weights: Literal["metropolis", "lazy", "max_degree", "best_constant", "fastest_mixing"] | None = flag(
        None,
        "The rule that weighs the links of an undirected graph. Unset: the graph's own weights.",
        when=lambda settings: settings.comm_algo != "all_reduce",
    )
    comm_algo: Literal["gossip", "all_reduce"] | None = flag(None, "all_reduce replaces the graph by the complete one.")
    edge_fraction: Fraction = part_flag(
        0.0, "Probability that a link is active in a step. Unset: 1, unless --one_edge.", aliases=("edge_prob",)
    )
    one_edge: bool = part_flag(False, "One active link per step: nodes take turns to pick a neighbour.")
