"""Losses whose derivative and accuracy pcode knows, which is what lets simple models run stacked."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from pcode.errors import InputError
from pcode.kernels.layers import class_places, softmax_slope, subtract_largest

Loss = Callable[[Any, Any], torch.Tensor]
Scored = tuple[dict[str, np.ndarray], np.ndarray]


class KnownLoss(ABC):
    @abstractmethod
    def __call__(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def stacked(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's loss (nodes × batch) and its derivative, from outputs (nodes × outputs × batch).

        `targets` is nodes × batch, or 1 × batch when all nodes see the same. `outputs` may be overwritten.
        """

    def coded(self, targets: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The targets as `slope` takes them."""
        return targets

    def slope(self, outputs: np.ndarray, coded: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The derivative alone, which may be quicker, times each sample's weight (nodes or 1 × 1 × batch)."""
        slope = self.stacked(outputs, coded)[1]
        return np.multiply(slope, weights, out=slope)

    def scored(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, with_tops: bool) -> Scored:
        """Each sample's scores by name, and the weighted derivative."""
        tops = self.top_scores(torch.from_numpy(outputs), torch.from_numpy(targets)) if with_tops else {}
        losses, slope = self.stacked(outputs, targets)
        return {**{name: values.numpy() for name, values in tops.items()}, "loss": losses}, slope * weights

    def top_scores(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each sample's share of the `top1` and `top5` columns, in the shapes of `stacked`."""
        return class_scores(outputs, targets)

    def require_fit(self, outputs: int, labels: np.ndarray) -> None:
        """Refuse targets that a model with this many outputs cannot predict."""
        if labels.max() >= outputs:
            raise InputError(f"The targets go up to class {labels.max()}, but the model has only {outputs} outputs.")


class ConvexLoss(KnownLoss):
    @abstractmethod
    def curvature(self, slope: np.ndarray, targets: np.ndarray, change: np.ndarray) -> np.ndarray:
        """How the derivative `slope` from `stacked` moves when the outputs move by `change`."""


def class_scores(outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
    """100 where the target is the first, or among the first five, by falling output (ties: lower class)."""
    classes = outputs.shape[1]
    targets = targets[:, None].expand(len(outputs), 1, -1)
    own = outputs.gather(1, targets.clamp(0, classes - 1))
    lower = torch.arange(classes, device=outputs.device)[:, None] < targets
    behind = (outputs < own) | ((outputs == own) & ~lower)  # false for NaN, so a broken model scores 0
    place = (classes - behind.sum(dim=1)).masked_fill_(own[:, 0].isnan(), classes + 5)
    return {f"top{k}": 100.0 * (place < k) for k in (1, 5) if classes >= k}


class CrossEntropy(ConvexLoss):
    def __call__(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(outputs, targets)

    def stacked(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, slope = self.scored(outputs, targets, np.ones((1, 1, outputs.shape[2]), outputs.dtype), False)
        return scores["loss"], slope

    def slope(self, outputs: np.ndarray, coded: np.ndarray, weights: np.ndarray) -> np.ndarray:
        subtract_largest(outputs)
        softmax_slope(np.exp(outputs, out=outputs), coded, weights)
        return outputs

    def scored(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, with_tops: bool) -> Scored:
        outputs = np.ascontiguousarray(outputs)
        places, margins = class_places(outputs, targets)
        margins -= subtract_largest(outputs)
        losses = np.log(softmax_slope(np.exp(outputs, out=outputs), targets, weights)) - margins
        tops = {f"top{k}": (places < k) * np.int8(100) for k in (1, 5) if with_tops and outputs.shape[1] >= k}
        return {**tops, "loss": losses}, outputs

    def curvature(self, slope: np.ndarray, targets: np.ndarray, change: np.ndarray) -> np.ndarray:
        probabilities = slope + (np.arange(slope.shape[1])[:, None] == targets[:, None])
        return probabilities * (change - (probabilities * change).sum(axis=1, keepdims=True))


class Logistic(ConvexLoss):
    """log(1 + exp(−y·output)), with y = +1 for the classes from `first_positive` on and −1 for the others."""

    def __init__(self, first_positive: int = 1) -> None:
        self.first_positive = first_positive

    def __call__(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        outputs = outputs.view(targets.shape)
        return -F.logsigmoid(torch.where(targets >= self.first_positive, outputs, -outputs)).mean()

    def stacked(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = self.coded(targets, outputs.dtype)
        z = -outputs[:, 0] * y[:, 0]
        losses = np.log1p(np.exp(-np.abs(z))) + np.maximum(z, 0)
        return losses, np.exp(z - losses)[:, None] * -y

    def coded(self, targets: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return 2 * (targets[:, None] >= self.first_positive).astype(dtype) - 1

    def slope(self, outputs: np.ndarray, coded: np.ndarray, weights: np.ndarray) -> np.ndarray:
        outputs *= coded
        np.subtract(-1, np.exp(outputs, out=outputs), out=outputs)
        return np.multiply(np.divide(coded, outputs, out=outputs), weights, out=outputs)

    def curvature(self, slope: np.ndarray, targets: np.ndarray, change: np.ndarray) -> np.ndarray:
        return np.abs(slope) * (1 - np.abs(slope)) * change

    def top_scores(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
        right = torch.where(targets >= self.first_positive, outputs[:, 0] > 0, outputs[:, 0] <= 0)
        return {"top1": 100.0 * right}

    def require_fit(self, outputs: int, labels: np.ndarray) -> None:
        _require_one_output(outputs)


class Sigmoid(KnownLoss):
    """Σ_c sigmoid(−y_c·output_c), with y_c = +1 for the true class and −1 for the others."""

    def __call__(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        minus_y = torch.ones_like(outputs).scatter_(1, targets[:, None], -1.0)
        return torch.sigmoid(minus_y * outputs).sum(dim=1).mean()

    def stacked(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = 2 * (np.arange(outputs.shape[1])[:, None] == targets[:, None]).astype(outputs.dtype) - 1
        terms = 1 / (1 + np.exp(y * outputs))
        return terms.sum(axis=1), y * terms * (terms - 1)


class SquaredError(ConvexLoss):
    """For one output a sample. Its `top1` is half the squared error, as in the field's earlier code."""

    def __call__(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.mse_loss(outputs.view(targets.shape), targets.to(outputs.dtype))

    def stacked(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs -= targets[:, None]
        return np.square(outputs[:, 0]), 2 * outputs

    def curvature(self, slope: np.ndarray, targets: np.ndarray, change: np.ndarray) -> np.ndarray:
        return 2 * change

    def top_scores(self, outputs: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"top1": (outputs[:, 0] - targets).square() / 2}

    def require_fit(self, outputs: int, labels: np.ndarray) -> None:
        _require_one_output(outputs)


def _require_one_output(outputs: int) -> None:
    if outputs != 1:
        raise InputError(f"There is one target a sample, but the model has {outputs} outputs.")


def recognise(loss: Loss, targets: torch.Tensor | None) -> KnownLoss | None:
    """Our equal of a user's loss, if it is torch's plain cross-entropy or squared error on targets that fit."""
    if isinstance(loss, KnownLoss):
        return loss
    if targets is None:
        return None
    if loss is F.cross_entropy or _is_default(loss, nn.CrossEntropyLoss()):
        fits = targets.ndim == 1 and targets.dtype == torch.int64 and bool((targets >= 0).all())
        return CrossEntropy() if fits else None
    if loss is F.mse_loss or _is_default(loss, nn.MSELoss()):
        return SquaredError() if targets.shape[1:] in ((), (1,)) else None
    return None


def _is_default(loss: Loss, default: nn.Module) -> bool:
    if type(loss) is not type(default) or getattr(loss, "weight", None) is not None:
        return False
    return all(getattr(loss, name) == value for name, value in vars(default).items() if not name.startswith("_"))
