"""The random quadratics of RelaySGD's Figure 2, its tree, and its way of counting steps."""

import math

import networkx as nx
import numpy as np
import pandas as pd
import torch

import pcode

SIZE = 10
TESTED = np.unique(np.round(20_000 ** (np.arange(1000) / 999)).astype(int))  # the steps at which the authors look


@pcode.datasets.register("relay_quadratics")
def relay_quadratics(n_nodes: int, problem_seed: int = 0, zeta_squared: float = 1, r0: float = 100) -> pcode.Data:
    """f_i = ‖A_i x − b_i‖², with singular values from 0.5 to 1, ‖x*‖ = r0, and a mean ‖∇f_i(x*)/2‖² of ζ²."""
    generator = torch.Generator().manual_seed(problem_seed)
    shapes = (n_nodes, SIZE, SIZE), (n_nodes, SIZE, 1), (SIZE, 1)
    g, z, v = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    left, _, right = torch.linalg.svd(g)
    a = left * torch.linspace(0.5, 1, SIZE, dtype=torch.float64) @ right
    hessians = a.mT @ a
    z -= torch.linalg.solve(hessians.sum(dim=0), (hessians @ z).sum(dim=0))
    z *= (zeta_squared * n_nodes / (hessians @ z).square().sum()).sqrt()
    b, scale = a @ (r0 * v / v.norm() + z), math.sqrt(SIZE)  # the loss is a mean over the rows, and theirs a sum
    return pcode.Data((scale * a.flatten(0, 1), scale * b.flatten()), None, (SIZE,), None, (SIZE,) * n_nodes)


@pcode.graphs.register("relay_tree")
def relay_tree(n_nodes: int) -> nx.Graph:
    return nx.Graph((node, node // 2) for node in range(1, n_nodes))


def derive(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.assign(counted_steps=runs["run"].map({name: _count(run) for name, run in runs.groupby("run")}))


def _count(run: pd.DataFrame) -> float:
    """The first tested step with a gap below 1e-6, or for gossip on unlike data, at which the gap has settled."""
    gaps = run.set_index("iteration")["suboptimality"]
    gaps = gaps[gaps.index.isin(TESTED)]
    if run["graph_topology"].iloc[0] == "ring" and run["optimizer"].iloc[0] == "sgd" and run["zeta_squared"].iloc[0]:
        return gaps.index[gaps.rolling(3).apply(lambda last: abs(last - last.mean()).max(), raw=True) < 1e-8].min()
    return gaps.index[gaps < 1e-6].min()
