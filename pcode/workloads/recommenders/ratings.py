"""`--data ratings`: who chose which items, and in what order."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from pcode.errors import InputError, log, require
from pcode.problems.samples import Data, TensorSamples
from pcode.registry import is_built_in
from pcode.workloads.data.base import datasets
from pcode.workloads.models.base import models
from pcode.workloads.recommenders.item_lists import read_item_lists
from pcode.workloads.recommenders.item_sets import ItemSets, ranges
from pcode.workloads.recommenders.rating_table import read_rating_table

RECOMMENDERS = ("ngcf", "sequence_dnn")
FILES = ("ratings.dat", "u.data", "ratings.csv", "*.inter", "train.txt")
FOLDERS = (".", "ratings", "movielens", "ml-*", "gowalla", "amazon-book")
TEST_EVERY = 5


@dataclass(frozen=True, eq=False)
class Ratings(Data):
    """Interactions sorted by user, time and item. Users and items are numbered from 0, in the order of their ids."""

    user_ids: np.ndarray = field(kw_only=True)  # as in the file
    item_ids: np.ndarray = field(kw_only=True)
    users: np.ndarray = field(kw_only=True)
    items: np.ndarray = field(kw_only=True)
    is_test: np.ndarray = field(kw_only=True)
    rated: ItemSets = field(kw_only=True)  # also what was rated too low to be an interaction

    def item_sets(self, rows: np.ndarray) -> ItemSets:
        return ItemSets(self.users[rows], self.items[rows], len(self.user_ids), len(self.item_ids))


@datasets.register("ratings", "movielens")
def ratings(data_dir: str, trans_score: float = 1.0, arch: str = RECOMMENDERS[0]) -> Ratings:
    """For recommenders: a MovieLens file, or the lists train.txt and test.txt, whichever is in --data_dir."""
    require(
        arch in RECOMMENDERS or not is_built_in(models[arch]),
        f"--arch {arch} is not a recommender. For ratings use --arch {' or '.join(RECOMMENDERS)}.",
    )
    found = find_sources(data_dir)
    if not found:
        raise InputError(
            f"{data_dir} holds no ratings. Place there one of MovieLens's files ratings.dat, u.data, ratings.csv and "
            "ml-100k.inter, or train.txt with test.txt; or set --data_dir to your file. Nothing is downloaded for you."
        )
    if len(found) > 1:
        log.warning("Reading %s, not %s. To choose, set --data_dir to the file.", found[0][0], found[1][0])
    if len(found[0]) == 1:
        return _from_table(found[0][0], trans_score)
    require(trans_score == 1, f"--trans_score needs ratings, but {found[0][0]} only lists items. Leave it out.")
    return _from_lists(*found[0])


def find_sources(data_dir: str) -> list[tuple[Path, ...]]:
    """Each rating file, or pair of lists, that `data_dir` is or holds. The first is the one that is read."""
    root = Path(data_dir).expanduser()
    paths = [root] if root.is_file() else []
    for folder in (folder for name in FOLDERS for folder in ([root] if name == "." else sorted(root.glob(name)))):
        present = sorted(folder.glob("*"))
        paths += [path for name in FILES for path in present if Path(path.name.lower()).match(name) and path.is_file()]
    return [(path, _test_lists_beside(path)) if path.name.lower() == "train.txt" else (path,) for path in paths]


def files_read(data: str, data_dir: str) -> tuple[Path, ...]:
    """Those that `--data` reads, if it names the ratings. Unlike a published set, users may change them."""
    return next(iter(find_sources(data_dir)), ()) if datasets[data] is ratings else ()


def require_ratings(data: Data, arch: str) -> Ratings:
    if not isinstance(data, Ratings):
        raise InputError(f"--arch {arch} needs --data ratings, with --data_dir set to the ratings or their folder.")
    return data


def _test_lists_beside(train: Path) -> Path:
    return next((path for path in train.parent.iterdir() if path.name.lower() == "test.txt"), train.parent / "test.txt")


def _from_table(path: Path, trans_score: float) -> Ratings:
    """Each user's 5th, 10th, ... interaction is for testing."""
    table = read_rating_table(path)
    (user_ids, users), (item_ids, items) = (np.unique(ids, return_inverse=True) for ids in (table.users, table.items))
    rated = ItemSets(users, items, len(user_ids), len(item_ids))
    rows = np.lexsort((items, table.times, users))
    if repeats := len(rows) - len(rated):
        log.warning("%s: %d rows rate an item that their user rated before. The latest counts.", path, repeats)
        latest = np.unique((users * len(item_ids) + items)[rows[::-1]], return_index=True)[1]
        rows = rows[np.sort(len(rows) - 1 - latest)]
    rows = rows[table.ratings[rows] >= trans_score]
    require(len(rows), f"No rating in {path} reaches --trans_score {trans_score:g}. Lower it.")
    sizes = np.bincount(users[rows])
    is_test = ranges(np.ones_like(sizes), sizes) % TEST_EVERY == 0
    return _assemble(user_ids, item_ids, users[rows], items[rows], table.ratings[rows], is_test, rated)


def _from_lists(train_path: Path, test_path: Path) -> Ratings:
    """In time, a user's test items follow their training items, and both keep the order of their line."""
    train, test = read_item_lists(train_path), read_item_lists(test_path)
    require(any(map(len, train.values())), f"{train_path} lists no items. A line holds a user and then their items.")
    lines = [
        (user, lists is test, lists[user]) for user in sorted(train | test) for lists in (train, test) if user in lists
    ]
    owners, in_test, listed = zip(*lines, strict=True)
    sizes = [len(items) for items in listed]
    users, is_test, items = np.repeat(owners, sizes), np.repeat(in_test, sizes), np.concatenate(listed)
    n_users, n_items = max(owners) + 1, int(items.max()) + 1
    rated = ItemSets(users, items, n_users, n_items)
    return _assemble(np.arange(n_users), np.arange(n_items), users, items, np.ones(len(items)), is_test, rated)


def _assemble(
    user_ids: np.ndarray,
    item_ids: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    stars: np.ndarray,
    is_test: np.ndarray,
    rated: ItemSets,
) -> Ratings:
    """Users' own models see plain samples: the pair (user, item), with the rating as its target."""
    pairs, targets = torch.from_numpy(np.stack([users, items], axis=1)), torch.from_numpy(stars)
    train, test = (TensorSamples(pairs[rows], targets[rows]) for rows in (~is_test, is_test))
    log.info("%d interactions of %d users with %d items.", len(users), len(user_ids), len(item_ids))
    numbering = {"user_ids": user_ids, "item_ids": item_ids, "users": users, "items": items}
    return Ratings(train, test or None, (2,), None, None, None, **numbering, is_test=is_test, rated=rated)
