"""The built-in min-max, bilevel and manifold problems. All are linear in the features of a sample."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from scipy import sparse
from torch import nn

from pcode.errors import log, require
from pcode.models.base import count_classes, count_features, count_regression_features, models
from pcode.problems.classes.manifold import polar_factor
from pcode.problems.engines.base import Scores
from pcode.problems.engines.linear import LinearModule, own_penalty, products
from pcode.problems.losses import CrossEntropy, SquaredError
from pcode.problems.optimum import LinearSystem, Optimum, features_of
from pcode.problems.problem import Problem
from pcode.problems.samples import Batch, Data, Samples, SparseSamples, TensorSamples
from pcode.rows import Rows

Weighted = tuple[Samples, np.ndarray]  # This is a training set, with each sample's weight in the objective.
WORTH_DENSE = 2**25  # A sparse set with at most this many entries is made dense, so that its nodes can be batched.
_WITH_HYPER = {"eval_hyper": True}
_dense_sets: "weakref.WeakKeyDictionary[Samples, Samples]" = weakref.WeakKeyDictionary()


class TwoPlayers(LinearModule):
    """It has the parameters x and y, which start at 0."""

    def __init__(self, features: int, *outputs: int) -> None:
        super().__init__()
        self.x, self.y = nn.Parameter(torch.zeros(features)), nn.Parameter(torch.zeros(*outputs, features))


class BilinearGame(TwoPlayers):
    def outputs(self, inputs: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        """Return the columns u·x and u·y."""
        return products(inputs, torch.stack(tensors, dim=-2))

    @staticmethod
    def mean_loss(outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        of_x, of_y = outputs.unbind(dim=-1)
        return (of_y * (of_x - (targets.reshape(-1) if of_x.ndim == 1 else targets))).mean(dim=-1)


@models.register("bilinear_game", problem_class="min_max", defaults=_WITH_HYPER)
def bilinear_game(data: Data) -> Problem:
    """Minimise over x, and maximise over y, the mean of (u·y)(u·x − b) on regression samples (u, b)."""
    model = BilinearGame(count_regression_features(data, "bilinear_game"))
    problem = Problem.from_data(model, model.mean_loss, _dense(data), maximize=["y"])
    problem._closed_form = _saddle_of_game
    return problem


def _saddle_of_game(sets: Sequence[Weighted], decay: float) -> Optimum:
    a, c = _moments(*sets[0])
    shift = decay * np.eye(len(a))
    return LinearSystem(np.block([[shift, a], [-a, shift]]), np.concatenate([0 * c, -c]))


class Auc(LinearModule):
    """The square surrogate of the AUC as a saddle problem (Ying, Wen and Lyu, 2016), where p is the share of positives.

        a positive sample:  (1 − p)((s − m₊)² − 2(1 + y)s) − p(1 − p)y²
        a negative one:     p((s − m₋)² + 2(1 + y)s) − p(1 − p)y²

    It follows a third party's code for that paper's SOLAM, and has not been checked against the paper itself.
    """

    def __init__(self, features: int, first_positive: int, p: float) -> None:
        super().__init__()
        self.weight, self.centres, self.y = (nn.Parameter(torch.zeros(size)) for size in (features, 2, 1))
        self.first_positive, self.p = first_positive, p

    def extra_repr(self) -> str:
        return f"first_positive={self.first_positive}, p={self.p}"

    def outputs(self, inputs: torch.Tensor, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        """The `logits` are the scores s = θ·u. The loss also needs the centres (m₋, m₊) and y."""
        weight, centres, y = tensors
        return {"logits": products(inputs, weight.unsqueeze(-2)).squeeze(-1), "centres": centres, "y": y}

    def mean_loss(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        """The squares are multiplied out, so that only three means depend on both the model and the samples."""
        s, centres, y, p = outputs["logits"], outputs["centres"], outputs["y"].squeeze(-1), self.p
        positive = (targets >= self.first_positive).to(s).reshape(*s.shape[:-2], -1, 1)
        sides = torch.cat([p * (1 - positive), (1 - p) * positive], dim=-1) / s.shape[-1]
        firsts, seconds, shares = s @ sides, (s * s) @ sides, sides.sum(dim=-2, keepdim=s.ndim > 1)
        squares = (seconds - 2 * centres * firsts + shares * centres.square()).sum(dim=-1)
        return squares + 2 * (1 + y) * (firsts[..., 0] - firsts[..., 1]) - p * (1 - p) * y.square()

    def saddle(self, sets: Sequence[Weighted], decay: float) -> Optimum:
        ((samples, weights),), p = sets, self.p
        positive, u = 1.0 * (samples.labels >= self.first_positive), features_of(samples)
        own, sides = weights * np.abs(positive - p), np.stack([1 - positive, positive], axis=1)
        cross = -(u.T @ (own[:, None] * sides))
        squares = 2 * np.block([[_gram(u, own), cross], [cross.T, np.diag(own @ sides)]])
        slope = np.append(2 * (weights * (p - positive)) @ u, [0, 0])
        field = np.block([[squares, slope[:, None]], [-slope, 2 * p * (1 - p)]])
        return LinearSystem(field + decay * np.eye(len(field)), np.append(-slope, 0))

    def areas(self, x: Rows, batches: Iterable[Batch]) -> Scores:
        """Return the area under each model's ROC curve, in which a tie counts half."""
        parts = [
            (products(inputs.to(x).flatten(1), x[:, :-3]).T.cpu().numpy(), labels.numpy()) for inputs, labels in batches
        ]
        scores, labels = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
        negatives, positives = (np.sort(scores[:, (labels >= self.first_positive) == side]) for side in (False, True))
        pairs = 2 * negatives.shape[1] * positives.shape[1] or np.nan
        below = [
            sum(np.searchsorted(low, high, side).sum() for side in ("left", "right"))
            for low, high in zip(negatives, positives, strict=True)
        ]
        return {"auc": torch.from_numpy(np.where(np.isfinite(scores).all(axis=1), np.divide(below, pairs), np.nan))}


@models.register("auc", problem_class="min_max", defaults=_WITH_HYPER)
def auc(data: Data) -> Problem:
    """AUC maximisation with a linear score, as a min-max problem: the upper half of the classes against the lower."""
    features, classes = count_features(data, "auc"), count_classes(data, "auc")
    if classes > 2:
        log.info("auc: classes %d to %d count as positive, the others as negative.", classes // 2, classes - 1)
    model = Auc(features, classes // 2, float(np.mean(data.train.labels >= classes // 2)))
    require(0 < model.p < 1, "--arch auc needs both positive and negative samples in the training set.")
    rising = [f"{name}_auc" for name in ("train", "validation", "test")]
    problem = Problem.from_data(model, model.mean_loss, _dense(data), maximize=["y"], higher_is_better=rising)
    problem._closed_form, problem._scores_of_set = model.saddle, model.areas
    return problem


class QuadraticBilevel(TwoPlayers):
    def outputs(self, inputs: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        return products(inputs, tensors[1].unsqueeze(-2))

    def mean_loss(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        return (outputs.squeeze(-1) - targets).square().mean(dim=-1)

    def penalty(self, *tensors: torch.Tensor) -> torch.Tensor:
        x, y = tensors
        return (y - x).square().sum(dim=-1) / 2


@models.register("quadratic_bilevel", problem_class="bilevel", defaults=_WITH_HYPER)
def quadratic_bilevel(data: Data) -> Problem:
    """Least squares in y at both levels, where the lower one adds ‖y − x‖²/2."""
    model = QuadraticBilevel(count_regression_features(data, "quadratic_bilevel"))
    problem = Problem.from_data(model, SquaredError(), _dense(data), penalty=own_penalty, lower=["y"])
    problem._closed_form = _best_centre
    return problem


def _best_centre(sets: Sequence[Weighted], decay: float) -> Optimum:
    """With the moments A and c of each level, y* is M(x + 2c), where M is the inverse of 2A + (1 + w)I."""
    (a, c), (upper_a, upper_c) = (_moments(*each) for each in sets)
    m = np.linalg.inv(2 * a + (1 + decay) * np.eye(len(a)))
    matrix = 2 * m @ upper_a @ m + decay * np.eye(len(a))
    return LinearSystem(matrix, 2 * m @ (upper_c - 2 * upper_a @ m @ c))


class PenaltyTuning(TwoPlayers):
    def outputs(self, inputs: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        return products(inputs, tensors[1])

    def mean_loss(self, outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        by_class = outputs.mT.log_softmax(dim=-2)
        own = targets.unsqueeze(-2).expand(*by_class.shape[:-2], 1, -1)
        return -by_class.gather(-2, own).mean(dim=(-2, -1))

    def penalty(self, *tensors: torch.Tensor) -> torch.Tensor:
        x, y = tensors
        return (x.exp() * y.square().sum(dim=-2)).sum(dim=-1) / 2


@models.register("penalty_tuning", problem_class="bilevel", defaults=_WITH_HYPER)
def penalty_tuning(data: Data) -> Problem:
    """Softmax regression in y, where x learns the logarithm of each feature's ℓ₂ penalty on held-out samples."""
    model = PenaltyTuning(count_features(data, "penalty_tuning"), count_classes(data, "penalty_tuning"))
    return Problem.from_data(model, CrossEntropy(), _dense(data), penalty=own_penalty, lower=["y"])


class Subspace(LinearModule):
    """Its one tensor is features × components. It puts out each sample's `coordinates` in those components."""

    def __init__(self, features: int, components: int) -> None:
        super().__init__()
        self.basis = nn.Parameter(polar_factor(torch.randn(features, components)))

    def outputs(self, inputs: torch.Tensor, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"coordinates": products(inputs, tensors[0].mT)}

    @staticmethod
    def mean_loss(outputs: Any, targets: torch.Tensor) -> torch.Tensor:
        coordinates = outputs["coordinates"]
        return -coordinates.square().sum(dim=(-2, -1)) / (2 * coordinates.shape[-2])


class LeadingEigenvectors(Optimum):
    """Any basis of their span is a solution, so the distance is to the nearest such basis."""

    def __init__(self, components: int, sets: Sequence[Weighted], decay: float) -> None:
        self._components, self._moments = components, _gram(features_of(sets[0][0]), sets[0][1])

    def solve(self) -> bool:
        values, vectors = np.linalg.eigh(self._moments)
        self._basis = torch.from_numpy(vectors[:, ::-1][:, : self._components].copy())
        self.minimiser, self._variance = self._basis.numpy().ravel(), values[-self._components :].sum()
        return True

    def scores(self, x: Rows) -> Scores:
        bases = x.double().cpu().unflatten(1, self._basis.shape)
        variances = (bases * (torch.from_numpy(self._moments) @ bases)).sum(dim=(1, 2))
        offsets = bases @ polar_factor(bases.mT @ self._basis) - self._basis
        return {"suboptimality": (self._variance - variances) / 2, "distance_to_optimum": offsets.norm(dim=(1, 2))}


@models.register("pca", problem_class="manifold")
def pca(data: Data, n_components: PositiveInt = 5) -> Problem:
    """The leading eigenvectors of the mean of uuᵀ, on the Stiefel manifold. It does not centre the data."""
    features = count_features(data, "pca")
    require(n_components <= features, f"--n_components {n_components} is more than the data's {features} features.")
    model = Subspace(features, n_components)
    problem = Problem.from_data(model, model.mean_loss, _dense(data), manifold={"basis": "stiefel"})
    problem._closed_form = partial(LeadingEigenvectors, n_components)
    return problem


def _dense(data: Data) -> Data:
    def dense(samples: Samples) -> Samples:
        if not isinstance(samples, SparseSamples) or np.prod(samples.inputs.shape) > WORTH_DENSE:
            return samples
        if samples not in _dense_sets:
            _dense_sets[samples] = TensorSamples(torch.from_numpy(samples.inputs.toarray()), samples.targets)
            _dense_sets[samples].groups = samples.groups
        return _dense_sets[samples]

    return replace(data, train=dense(data.train), test=data.test and dense(data.test))


def _gram(u: np.ndarray | sparse.csr_array, weights: np.ndarray) -> np.ndarray:
    product = u.T @ (sparse.diags_array(weights) @ u)
    return product.toarray() if sparse.issparse(product) else product


def _moments(samples: Samples, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means of uuᵀ and of ub."""
    u = features_of(samples)
    return _gram(u, weights), (weights * samples.labels.reshape(-1)) @ u
