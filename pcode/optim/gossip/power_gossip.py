import torch

from pcode.optim.base import Algorithm, algorithms
from pcode.optim.direction import Direction
from pcode.problems.oracle import Oracle
from pcode.rows import Rate, Rows, descend, squared_norms


@algorithms.register("power_gossip")
class PowerGossip(Algorithm):
    """PowerGossip (Vogels, Karimireddy and Jaggi, 2020), of rank 1 and with one step of power iteration a round.

        X ← X − a·mom(U)
        for each weight matrix and each link i < j, with D = x_j − x_i, transposed when t is even:
            v ← v/‖v‖;   u = Dv;   x_i gains and x_j loses W_ij·uvᵀ;   v ← u

    A tensor is a matrix of its first axis by the rest; one with a single row or column is mixed by W. Both ends draw v
    from one normal stream, at the start and whenever it is 0.
    """

    sends = "each matrix times a vector, on each link"
    exact = False
    compresses = False
    reads = "links"
    has_own_code = True

    direction: Direction

    def start(self, x: Rows) -> None:
        self.vectors = {
            k: x.new_zeros(len(self.network.links), size // shape[0])
            for k, (shape, size) in enumerate(zip(self.layout.shapes, self.layout.sizes, strict=True))
            if shape and 1 < shape[0] < size
        }

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        descend(x, lr, self.direction(gradient(x)))
        links, is_even = self.network.links, self.progress.iteration % 2 == 0
        parts, draws = list(x[links.owner].split(self.layout.sizes, dim=1)), links.draws(shared=True)
        for k, v in self.vectors.items():
            if (is_zero := squared_norms(v) == 0).any():
                v.copy_(torch.where(is_zero, draws.child(k).normal(v), v))
            v /= torch.linalg.vector_norm(v, dim=1, keepdim=True)
            matrices = parts[k].unflatten(1, (self.layout.shapes[k][0], -1))
            # Sums along rows, since the bits of a batched product depend on the number of links.
            parts[k] = ((matrices.mT.contiguous() if is_even else matrices) * v[:, None]).sum(dim=2)
        own = torch.cat(parts, dim=1)
        gains = list(links.swap(own).sub_(own).split([part.shape[1] for part in parts], dim=1))
        is_lower = torch.as_tensor(links.node < links.peer, device=x.device)[:, None]
        for k, v in self.vectors.items():
            u = gains[k]  # −u at the upper end
            gains[k] = (v[:, :, None] * u[:, None] if is_even else u[:, :, None] * v[:, None]).flatten(1)
            self.vectors[k] = torch.where(is_lower, u, -u)
        links.spread(torch.cat(gains, dim=1).mul_(links.weights)).add_to(x)
