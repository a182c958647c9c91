import torch

from pcode.linalg import orthonormal, product
from pcode.optim.base import Algorithm, algorithms
from pcode.optim.direction import Direction
from pcode.optim.settings import setting
from pcode.problems.oracle import Oracle
from pcode.rows import Matrix, Rate, Rows, descend


@algorithms.register("power_sgd")
class PowerSgd(Algorithm):
    """PowerSGD (Vogels, Karimireddy and Jaggi, 2019): one step of power iteration on the mean gradient, at rank r.

        for each matrix of Z = U + E:
            P = orthonormal(the mean of ZQ);   Q ← the mean of ZᵀP;   D = PQᵀ;   E ← Z − D
        X ← X − a·mom(D)

    Tensors with r(p + q) ≥ pq are averaged whole. Q starts at Q_jk = sin(j²k), where the authors draw it. A column of P
    that depends on the others becomes 0, and that of Q starts again. P and Q are held transposed.

    It departs from the authors' code in two more ways. U includes the weight decay, which is so compressed too,
    whereas they add it to D. And mom(D) is the local optimizer's: M, or D + μM with Nesterov, whereas they step along
    D + M, with M ← μM + D in each case.
    """

    sends = "P and then Q, by all-reduce"
    exact = True
    communicates = "all_reduce"
    compresses = False
    examples = ({}, {"compress_rank": 3})

    direction: Direction
    r: int = setting(flag="compress_rank")

    def start(self, x: Rows) -> None:
        self.error = torch.zeros_like(x)
        self.q = [self.first_q(matrix, x).repeat(len(x), 1, 1) for matrix in self.split()[0]]

    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        (factored, whole), z = self.split(), self.error.add_(gradient(x))
        local = [matrix.view(z) for matrix in factored]
        means = self.means([*map(product, self.q, (m.mT for m in local)), *(matrix.view(z) for matrix in whole)])
        d = z.new_empty(len(means[0]), z.shape[1])
        ps = [orthonormal(p.clone(), tolerance=100 * torch.finfo(p.dtype).eps) for p in means[: len(factored)]]
        qs = self.means([product(p.expand(len(z), -1, -1), m) for p, m in zip(ps, local, strict=True)])
        for matrix, p, q, kept in zip(factored, ps, qs, self.q, strict=True):
            matrix.view(z).sub_(matrix.view(d).copy_(product(p.mT, q)))
            kept.copy_(q.where(p.any(dim=2, keepdim=True), self.first_q(matrix, x)))
        for matrix, mean in zip(whole, means[len(factored) :], strict=True):
            matrix.view(d).copy_(mean)
            matrix.view(z).zero_()
        descend(x, lr, self.direction(d.expand_as(x)))

    def means(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Average the tensors by a single all-reduce."""
        if not tensors:
            return []
        rows = [each.flatten(1) for each in tensors]
        parts = self.network.average(torch.cat(rows, dim=1)).split([each.shape[1] for each in rows], dim=1)
        return [part.unflatten(1, each.shape[1:]) for part, each in zip(parts, tensors, strict=True)]

    def split(self) -> tuple[list[Matrix], list[Matrix]]:
        """Return the matrices that are sent as factors, and the others."""
        factored = [m for m in self.layout.matrices if self.r * sum(m.shape) < m.shape[0] * m.shape[1]]
        return factored, [m for m in self.layout.matrices if m not in factored]

    def first_q(self, matrix: Matrix, like: Rows) -> torch.Tensor:
        j, k = (
            torch.arange(1, count + 1, dtype=torch.float64, device=like.device) for count in (matrix.shape[1], self.r)
        )
        return torch.outer(k, j.square()).sin_().to(like)[None]
