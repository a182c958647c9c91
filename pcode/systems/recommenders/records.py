"""`--data tfrecord`: examples for the sequence model that come ready made, negatives included."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pcode.datasets.base import datasets
from pcode.errors import InputError, log, require
from pcode.models.base import models
from pcode.problems.samples import Batch, Data, Samples
from pcode.registry import is_built_in
from pcode.systems.recommenders.histories import SCORED_AT_ONCE
from pcode.systems.recommenders.item_sets import ranges
from pcode.systems.recommenders.rating_files import LARGEST_ID
from pcode.systems.recommenders.tfrecord import Position, examples, files_in, values_of

PARTS = ("train", "val", "test")


class FeatureNames(NamedTuple):
    history_feature: str
    item_feature: str
    label_feature: str


class Records(Samples):
    """The examples in one folder. Items are rows of the embedding, and equal histories are kept once."""

    shares_records = True
    smallest_chunk = SCORED_AT_ONCE

    def __init__(self, folder: Path, names: FeatureNames, maxlen: int, n_items: int | None) -> None:
        require(len(set(names)) == len(names), "--history_feature, --item_feature and --label_feature must differ.")
        self._names, self._n_items = names, n_items
        self.largest = 0  # of the items, even those that maxlen cuts off
        self._first_rows: dict[Path, int] = {}
        numbers: dict[bytes, int] = {}
        histories: list[np.ndarray] = []
        rows: list[tuple[int, ...]] = []
        for place, features in examples(folder):
            history, item, label = self._read(place, features)
            if rows and len(label) != len(rows[0]) - 2:
                raise InputError(f"{place}: either every '{names.label_feature}' in {folder} has a user, or none has.")
            number = numbers.setdefault(history.tobytes(), len(numbers))
            if number == len(histories):
                histories.append(history[-maxlen:])
                if len(history):
                    self._check_items(place, names.history_feature, int(history.min()), int(history.max()))
            self._first_rows.setdefault(place.file, len(rows))
            rows.append((number, item, *label))
        require(rows, f"{folder} holds no records.")
        self._history_of, self.items, *users, self.targets = np.array(rows, dtype=np.int64).T.copy()
        self.users = users[0] if users else None
        self._flat, self._lengths = np.concatenate(histories), np.array([len(each) for each in histories])
        self._starts = self._lengths.cumsum() - self._lengths

    def __len__(self) -> int:
        return len(self.items)

    def take(self, indices: np.ndarray) -> Batch:
        items, targets = torch.from_numpy(self.items[indices]), torch.from_numpy(self.targets[indices])
        return (*self.before(indices), items), targets.float()

    @property
    def labels(self) -> np.ndarray:
        return self.targets if self.users is None else self.users

    def before(self, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the histories of these rows end to end, and the length of each."""
        starts, lengths = self._starts[self._history_of[rows]], self._lengths[self._history_of[rows]]
        return torch.from_numpy(self._flat[ranges(starts, lengths)]), torch.from_numpy(lengths)

    def positive_rows(self) -> np.ndarray:
        """Find for each row the row of the one positive of its user, or else of its whole history."""
        keys = self._history_of if self.users is None else self.users
        _, firsts, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        positives = np.flatnonzero(self.targets)
        counts = np.bincount(groups[positives], minlength=len(sizes))
        if len(wrong := np.flatnonzero((counts != 1) | (sizes == 1))):
            group = wrong[firsts[wrong].argmin()]
            whose = "this history" if self.users is None else f"user {self.users[firsts[group]]}"
            are_merged = self.users is None and counts[group] > 1
            raise InputError(
                f"{self._place(firsts[group])}: {whose} has {counts[group]} positive and "
                f"{sizes[group] - counts[group]} negative records, but ranking needs one positive and some negatives."
                + (" If users share a history, write each label as the pair (user, 0 or 1)." if are_merged else "")
            )
        return positives[np.argsort(groups[positives])][groups]

    def _place(self, row: int) -> Position:
        starts = reversed(self._first_rows.items())
        return next(Position(file, row - first + 1) for file, first in starts if first <= row)

    def _read(self, place: Position, features: Any) -> tuple[np.ndarray, int, list[int]]:
        names = self._names
        history, item, label = (
            _whole_numbers(place, features, *each) for each in zip(names._fields, names, strict=True)
        )
        if len(item) != 1:
            raise InputError(f"{place}: '{names.item_feature}' must hold one item, not {len(item)}.")
        if len(label) not in (1, 2) or label[-1] not in (0, 1):
            wanted = "0 or 1, or the pair (user, 0 or 1)"
            raise InputError(f"{place}: '{names.label_feature}' must be {wanted}, not {label[:5].tolist()}.")
        self._check_items(place, names.item_feature, int(item[0]), int(item[0]))
        return history[history != 0], int(item[0]), label.tolist()

    def _check_items(self, place: Position, name: str, lowest: int, highest: int) -> None:
        if lowest < 1:
            raise InputError(f"{place}: '{name}' holds the item {lowest}, but items are numbered from 1.")
        if self._n_items and highest > self._n_items:
            raise InputError(f"{place}: '{name}' holds the item {highest}, but --n_items is {self._n_items}.")
        if not self._n_items and highest > LARGEST_ID:
            raise InputError(
                f"{place}: '{name}' holds the item {highest}, and every lower id would get an embedding too. "
                "Number the items 1, 2, 3, ..., or set --n_items if there are so many."
            )
        self.largest = max(self.largest, highest)


@dataclass(frozen=True, eq=False)
class RecordSets(Data):
    test: Records
    validation: Records | None = field(kw_only=True)
    n_items: int = field(kw_only=True)
    positives: np.ndarray = field(kw_only=True)  # the item of each training record with the label 1


def _files_read(data_dir: str) -> list[tuple[str, Path]]:
    return [(part, file) for part in PARTS for file in files_in(Path(data_dir, part).expanduser())]


@datasets.register("tfrecord", files=_files_read)
def tfrecord(
    data_dir: str,
    history_feature: str = "hist",
    item_feature: str = "target_item",
    label_feature: str = "label",
    n_items: int | None = None,
    maxlen: int = 100,
    arch: str = "sequence_dnn",
) -> RecordSets:
    """For --arch sequence_dnn: TFRecord files in train/, test/ and perhaps val/ of --data_dir."""
    require(
        arch == "sequence_dnn" or not is_built_in(models[arch]),
        f"--data tfrecord needs --arch sequence_dnn, not {arch}.",
    )
    root, names = Path(data_dir).expanduser(), FeatureNames(history_feature, item_feature, label_feature)
    folders = {part: folder_of(root, part) for part in parts_in(root)}
    sets = {part: Records(folder, names, maxlen, n_items) for part, folder in folders.items()}
    n_items = n_items or max(each.largest for each in sets.values())
    log.info("Records of %d items: %s.", n_items, ", ".join(f"{len(sets[part])} in {part}/" for part in sets))
    train = sets["train"]
    further: dict = {"validation": sets.get("val"), "n_items": n_items, "positives": train.items[train.targets == 1]}
    return RecordSets(train, sets["test"], (maxlen,), None, None, None, **further)


def parts_in(root: Path) -> list[str]:
    """List the parts that a run reads."""
    return [part for part in PARTS if part != "val" or (root / part).exists()]


def folder_of(root: Path, part: str) -> Path:
    require(
        (root / part).exists(),
        f"{root} has no folder {part}/. TFRecord files belong in train/, test/ and, if you like, val/ of --data_dir.",
    )
    return root / part


def _whole_numbers(place: Position, features: Any, flag: str, name: str) -> np.ndarray:
    if name not in features:
        others = ", ".join(sorted(features)) or "none"
        raise InputError(f"{place}: there is no feature '{name}'. Set --{flag}. This record has: {others}.")
    values = values_of(features[name])
    if isinstance(values, np.ndarray) and values.dtype == np.int64:
        return values
    require(not len(values), f"{place}: '{name}' must hold int64 values, not floats or bytes.")
    return np.empty(0, np.int64)
