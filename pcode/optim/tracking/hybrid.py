"""A running estimate of a node's gradient, with less variance than one batch."""

from pcode.optim.settings import Group
from pcode.problems.oracle import Oracle
from pcode.rows import Rows


class Hybrid(Group):
    """N = U + (1 − β)(P − U⁻), where P is the last N, and U⁻ is taken at the previous X on this iteration's batch.

    The first N is the mean over `initial_batch_num` extra batches. β is divided at each of `beta_change_epochs`.
    """

    momentum_beta: float
    initial_batch_num: int
    beta_decay: float
    beta_change_epochs: tuple[float, ...] | None

    @property
    def beta(self) -> float:
        return self.progress.decayed(self.momentum_beta, self.beta_decay, self.beta_change_epochs)

    def estimate(self, gradient: Oracle, x: Rows, before: Rows, previous: Rows) -> Rows:
        u = gradient(x)
        if self.progress.iteration == 1:
            return gradient.mean_over(x, self.initial_batch_num)
        return u.add_(previous - gradient(before), alpha=1 - self.beta)

    def scheduled(self) -> dict[str, float]:
        return {"momentum_beta": self.beta}
