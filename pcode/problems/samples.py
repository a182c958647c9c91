"""Data sets: collections of (input, target) pairs that hand out whole batches."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import ConcatDataset, Dataset, TensorDataset

from pcode.errors import InputError, require
from pcode.kernels.entries import normalised_pixels
from pcode.rows import to_device

Batch = tuple[Any, Any]  # inputs and targets: tensors, or tuples of tensors
LABELS = "labels"  # the key of the targets in a batch that is a dict


class Samples(ABC):
    """A set hands out batches on the CPU, which the caller converts and moves. It must be thread-safe."""

    augmented = False  # whether `draw` differs from `take`
    runs_user_code = False  # which may draw from the global generators
    ordered = False  # whether each batch continues the one before, as in running text, so that none is shuffled
    shares_records = False  # whether one record of the data is part of several samples, as in users' histories
    smallest_chunk = 1  # Scoring takes at least this many samples at once, however small the training batch is.
    groups: np.ndarray | None = None  # each sample's value in a table's --partition_column

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: np.ndarray) -> Batch:
        """Return the plain samples, as scoring sees them."""

    def draw(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        """Return the samples as training sees them, with all randomness taken from `rng`."""
        return self.take(indices)

    def chunks(self, size: int) -> Iterator[np.ndarray]:
        """Yield every sample once, in batches for scoring. Ordered samples choose their own batch size."""
        return (np.arange(start, min(start + size, len(self))) for start in range(0, len(self), size))

    @property
    @abstractmethod
    def labels(self) -> np.ndarray:
        """These are all the targets, for partitions by label."""


class TensorSamples(Samples):
    in_bulk = True  # It has `draw_many` and `moved_to`. A subclass must say so again, since it may change `take`.

    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        if len(inputs) != len(targets):
            raise InputError(f"There are {len(inputs)} inputs but {len(targets)} targets; they must pair up.")
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: np.ndarray) -> Batch:
        index = torch.from_numpy(indices) if self.inputs.is_cpu else to_device(indices, self.inputs)
        return self.inputs.index_select(0, index), self.targets.index_select(0, index)

    def draw_many(self, indices: np.ndarray, rngs: Iterable[np.random.Generator]) -> Batch:
        """Return what `draw` gives for each row of `indices` and each generator, along a new first axis."""
        if type(self) is TensorSamples and self.inputs.is_cpu and self.inputs.is_contiguous():
            with suppress(TypeError, RuntimeError):  # NumPy is quicker for small batches, but lacks some tensors.
                own = self.inputs.numpy().take(indices, axis=0), self.targets.numpy().take(indices, axis=0)
                return torch.from_numpy(own[0]), torch.from_numpy(own[1])
        inputs, targets = self.take(indices.ravel())
        return inputs.unflatten(0, indices.shape), targets.unflatten(0, indices.shape)

    def moved_to(self, device: torch.device) -> "TensorSamples":
        """Return a copy that serves only for batches, which are then made on that device."""
        twin = copy.copy(self)
        twin.inputs, twin.targets = self.inputs.to(device), self.targets.to(device)
        return twin

    @property
    def labels(self) -> np.ndarray:
        return (self.targets.float() if self.targets.dtype is torch.bfloat16 else self.targets).numpy()


class PixelSamples(TensorSamples):
    """Images are kept as bytes (count × channels × height × width), and normalised a batch at a time."""

    in_bulk = True
    _on_device: torch.Tensor  # the scale and the shift

    def __init__(
        self, pixels: torch.Tensor, targets: torch.Tensor, mean: Sequence[float], deviation: Sequence[float]
    ) -> None:
        super().__init__(pixels, targets)
        centre, spread = (np.array(values, dtype=np.float32) for values in (mean, deviation))
        self._scale, self._shift = 1 / (255 * spread), -centre / spread

    def take(self, indices: np.ndarray) -> Batch:
        if not self.inputs.is_cpu:
            pixels, targets = super().take(indices)
            return self._normalised_on_device(pixels), targets
        images = normalised_pixels(self.inputs.numpy(), indices, self._scale, self._shift)
        return torch.from_numpy(images), torch.from_numpy(self.targets.numpy()[indices])

    def moved_to(self, device: torch.device) -> TensorSamples:
        twin = super().moved_to(device)
        vars(twin)["_on_device"] = torch.from_numpy(np.stack([self._scale, self._shift]))[..., None, None].to(device)
        return twin

    def _normalised_on_device(self, pixels: torch.Tensor) -> torch.Tensor:
        scale, shift = self._on_device
        return (pixels * scale).add_(shift)

    def scaled(self, factor: float, is_raw: bool) -> "PixelSamples":
        """Return the images times a factor. With `is_raw`, the factor acts on the stored bytes."""
        twin = copy.copy(self)
        twin._scale = factor * (np.ones_like(self._scale) if is_raw else self._scale)
        twin._shift = factor * (np.zeros_like(self._shift) if is_raw else self._shift)
        return twin

    def normalise(self, pixels: np.ndarray) -> torch.Tensor:
        """Normalise one image, or a batch."""
        batch = pixels.reshape(-1, *pixels.shape[-3:])
        images = normalised_pixels(batch, np.arange(len(batch)), self._scale, self._shift)
        return torch.from_numpy(images.reshape(pixels.shape))


class SparseSamples(Samples):
    """The rows of a SciPy CSR matrix. A batch is a coalesced sparse COO tensor, batch × features."""

    def __init__(self, inputs: Any, targets: torch.Tensor) -> None:
        inputs.sum_duplicates()  # sorts each row too, so that batches are coalesced as they come
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: np.ndarray) -> Batch:
        rows = self.inputs[indices]
        places = np.stack([np.repeat(np.arange(len(indices)), np.diff(rows.indptr)), rows.indices])
        batch = torch.sparse_coo_tensor(
            torch.from_numpy(places), torch.from_numpy(rows.data), rows.shape, is_coalesced=True, check_invariants=False
        )
        return batch, self.targets[torch.from_numpy(indices)]

    @property
    def labels(self) -> np.ndarray:
        return self.targets.numpy()


class DatasetSamples(Samples):
    """It reads anything that has a length and an item for each index, a sample at a time.

    A batch that is no pair, such as a dict, is all inputs: its targets are None.
    """

    runs_user_code = True

    def __init__(self, dataset: Any, collate_fn: Callable[[list], Any] | None = None) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: np.ndarray) -> Batch:
        batch = (self.collate_fn or _stacked)([self.dataset[index] for index in indices.tolist()])
        if not isinstance(batch, list | tuple):
            return batch, None
        return (batch[0], batch[1]) if len(batch) == 2 else (tuple(batch), None)

    @cached_property
    def labels(self) -> np.ndarray:
        return _labels_of(self.dataset)


class Subset(Samples):
    def __init__(self, whole: Samples, indices: np.ndarray) -> None:
        self._whole, self._indices, self.augmented = whole, indices, whole.augmented
        self.runs_user_code, self.shares_records = whole.runs_user_code, whole.shares_records
        self.smallest_chunk = whole.smallest_chunk

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, indices: np.ndarray) -> Batch:
        return self._whole.take(self._indices[indices])

    def draw(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        return self._whole.draw(self._indices[indices], rng)

    @property
    def labels(self) -> np.ndarray:
        return self._whole.labels[self._indices]


@dataclass(frozen=True)
class Data:
    """A loaded data set. Runs share it, so nothing may change it."""

    train: Samples
    test: Samples | None
    input_shape: tuple[int, ...]  # This is the shape of one sample.
    n_classes: int | None  # targets are int64 in range(n_classes); None for regression, with one float a sample
    shard_sizes: tuple[int, ...] | None = None  # when `train` comes divided: node i holds its i-th shard
    vocabulary: tuple[str, ...] | None = None  # The classes of a text are these tokens.
    class_labels: tuple[str | float, ...] | None = None  # what the user's files call each class, for predictions

    def __post_init__(self) -> None:
        """A user's sets may be pairs of tensors or Datasets."""
        for name, value in {"train": self.train, "test": self.test}.items():
            if not isinstance(value, Samples | None):
                object.__setattr__(self, name, as_samples(value, name))


def comes_in_bulk(samples: Samples) -> TypeGuard[TensorSamples]:
    """Tell whether the batches of many nodes can be made at once, and on any device."""
    is_known = isinstance(samples, TensorSamples) and vars(type(samples)).get("in_bulk", False)
    return is_known and samples.inputs.layout == torch.strided  # type: ignore[attr-defined]


def subset(samples: Samples, indices: np.ndarray) -> Samples:
    """Return some of the samples. Tensors and sparse matrices stay what they are, which the kernels need."""
    if not isinstance(samples, TensorSamples | SparseSamples):
        return Subset(samples, indices)
    part = copy.copy(samples)
    part.inputs, part.targets = samples.inputs[indices], samples.targets[indices]
    if samples.groups is not None:
        part.groups = samples.groups[indices]
    return part


def count_of(batch: Batch) -> int:
    """Return the number of targets that the loss of a batch is a mean over."""
    first = batch[1]
    while isinstance(first, tuple | list | dict):
        first = next(iter(first.values() if isinstance(first, dict) else first))
    return len(first)


def is_pair(value: object) -> bool:
    return (
        isinstance(value, tuple | list)
        and len(value) == 2
        and all(hasattr(part, "__array__") and not isinstance(part, Dataset) for part in value)
    )


def is_divided(train: Any, has_collate_fn: bool) -> bool:
    """Tell whether this lists shards, not samples. Pairs of equal length are shards, unless they are collated."""

    def is_shard(part: Any) -> bool:
        if isinstance(part, Samples) or _is_map_style(part):
            return True
        if is_pair(part):
            return not has_collate_fn and np.shape(part[0])[:1] == np.shape(part[1])[:1] != ()
        return isinstance(part, list) and bool(part) and isinstance(part[0], Mapping | tuple)

    return isinstance(train, list | tuple) and not is_pair(train) and any(map(is_shard, train))


def as_samples(value: Any, name: str, collate_fn: Callable[[list], Any] | None = None) -> Samples:
    _require_indexed(value, name)
    if isinstance(value, TensorDataset) and len(value.tensors) == 2 and not collate_fn:
        value = value.tensors
    if isinstance(value, Samples):
        samples = value
    elif is_pair(value) and not (collate_fn and isinstance(value, list)):
        inputs, targets = (_finite_tensor(part, name) for part in value)
        is_narrow = targets.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)
        samples = TensorSamples(inputs, targets.long() if is_narrow else targets)  # torch's losses take no other
        samples = DatasetSamples(_as_dataset(samples), collate_fn) if collate_fn else samples
    elif isinstance(value, Mapping):
        lengths = {len(column) if isinstance(column, Sized) else None for column in value.values()}
        require(len(lengths) == 1 and None not in lengths, f"{name} is a dict, so its values must be of one length.")
        require("train" not in value, f'{name} holds several splits. Pass one of them, such as {name}["train"].')
        samples = DatasetSamples(data.StackDataset(**value), collate_fn)
    elif isinstance(value, list | tuple) or _is_map_style(value) or (collate_fn and torch.is_tensor(value)):
        samples = DatasetSamples(value, collate_fn)
    else:
        raise InputError(f"{name} must be a pair (inputs, targets) of tensors or arrays, or a Dataset with a length.")
    if len(samples) == 0:
        raise InputError(f"{name} holds no samples.")
    return samples


def join(shards: Sequence[Samples], collate_fn: Callable[[list], Any] | None = None) -> Samples:
    """Join the shards end to end."""
    plain = [shard for shard in shards if type(shard) is TensorSamples]
    if len(plain) == len(shards):
        try:
            return TensorSamples(torch.cat([s.inputs for s in plain]), torch.cat([s.targets for s in plain]))
        except RuntimeError as error:
            raise InputError(f"The shards of train must hold samples of one shape. {error}") from None
    return DatasetSamples(ConcatDataset([_as_dataset(shard) for shard in shards]), collate_fn)


def _as_dataset(shard: Samples) -> Dataset:
    if isinstance(shard, DatasetSamples):
        return shard.dataset
    return TensorDataset(*shard.take(np.arange(len(shard))))


def _is_map_style(value: Any) -> bool:
    if isinstance(value, list | tuple | str | bytes | Mapping) or (
        hasattr(value, "shape") and hasattr(value, "__array__")
    ):
        return False
    return isinstance(value, Dataset | data.DataLoader | Iterator) or hasattr(value, "__getitem__")


def _require_indexed(value: Any, name: str) -> None:
    if isinstance(value, data.DataLoader):
        raise InputError(
            f"{name} is a DataLoader, but pcode draws each node's batches itself. Pass loader.dataset, and "
            "collate_fn=loader.collate_fn if it has its own. The size of a batch is the run's batch_size."
        )
    if any(hasattr(part, "tocsr") for part in (value[:2] if isinstance(value, tuple | list) else [value])):
        raise InputError(f"{name} holds a SciPy sparse matrix. Pass its .toarray(), or give --data a LIBSVM file.")
    is_stream = isinstance(value, data.IterableDataset) or not (
        isinstance(value, Sized) and hasattr(value, "__getitem__")
    )
    if is_stream and isinstance(value, Iterable | Dataset) and not isinstance(value, Samples):
        raise InputError(
            f"{name} can only be read in order, but pcode draws samples by their index. Pass a list of its samples, "
            "or a Dataset with a length."
        )


def _stacked(items: list) -> Any:
    if isinstance(items[0], Mapping):  # torch would turn a column of lists into a list of columns
        items = [{name: _tensor_if_numbers(value) for name, value in item.items()} for item in items]
    try:
        return data.default_collate(items)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The samples do not stack into a batch ({error}). Give a collate_fn that pads them."
        ) from None


def _tensor_if_numbers(value: Any) -> Any:
    is_numbers = isinstance(value, list) and all(isinstance(each, int | float | list) for each in value)
    return torch.tensor(value) if is_numbers else value


def _labels_of(dataset: Any) -> np.ndarray:
    """Return the labels. Every sample is read only if the set has no `targets`."""
    if isinstance(targets := getattr(dataset, "targets", None), Sized) and len(targets) == len(dataset):
        return np.asarray(targets)
    if isinstance(dataset, data.Subset) and hasattr(dataset.dataset, "targets"):
        return _labels_of(dataset.dataset)[np.asarray(dataset.indices)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([_labels_of(part) for part in dataset.datasets])
    try:
        items = (dataset[index] for index in range(len(dataset)))
        return np.array([np.asarray(_label_of(item)) for item in items])
    except (LookupError, TypeError, ValueError):
        raise InputError("The samples have no label each to be split by. Give the set a list `targets`.") from None


def _label_of(item: Any) -> Any:
    if isinstance(item, Mapping):
        return item[LABELS if LABELS in item else "label"]
    _, label = item
    return label


def _finite_tensor(values: Any, name: str) -> torch.Tensor:
    tensor = values.detach().cpu() if isinstance(values, torch.Tensor) else torch.tensor(np.asarray(values))
    if tensor.is_floating_point() and not torch.isfinite(tensor).all():
        raise InputError(f"{name} holds NaN or infinite values.")
    return tensor
