"""Each user's interactions s₁ ... s_n as examples: the items before one of them, and a candidate to come next."""

import numpy as np
import torch

from pcode.errors import InputError, log, require
from pcode.problems.samples import Batch, Samples
from pcode.systems.recommenders.item_sets import ranges
from pcode.systems.recommenders.ratings import Ratings

FEWEST = 3  # interactions of a user: a history, a validation item and a test item
SCORED_AT_ONCE = 2**11


class Histories:
    """`train`, `validation` and `test` are the rows of `ratings` that hold s₂ ... s_{n−2}, s_{n−1} and s_n."""

    def __init__(self, ratings: Ratings, maxlen: int) -> None:
        self.ratings, self._maxlen = ratings, maxlen
        sizes = np.bincount(ratings.users, minlength=len(ratings.user_ids))
        self._starts, kept = np.cumsum(sizes) - sizes, sizes >= FEWEST
        require(sizes.max() > FEWEST, f"No user has more than {FEWEST} interactions, so nothing is left to train on.")
        if not kept.all():
            log.warning("%d users have fewer than %d interactions, and are left out.", (~kept).sum(), FEWEST)
        starts, sizes = self._starts[kept], sizes[kept]
        self.train, self.validation, self.test = ranges(starts + 1, sizes - 3), starts + sizes - 2, starts + sizes - 1
        self.popularity = np.bincount(ratings.items[ranges(starts, sizes - 2)], minlength=len(ratings.item_ids))

    def before(self, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the histories of these rows end to end, as rows of the embedding, and the length of each."""
        lengths = (rows - self._starts[self.ratings.users[rows]]).clip(max=self._maxlen)
        return embedding_rows(self.ratings.items[ranges(rows - lengths, lengths)]), torch.from_numpy(lengths)

    def candidates(
        self, rows: np.ndarray, negatives: int, rng: np.random.Generator | np.random.RandomState
    ) -> np.ndarray:
        """Return the item of each row, and then distinct items that its user never rated."""
        rated, users = self.ratings.rated, self.ratings.users[rows]
        unrated = rated.n_items - rated.sizes[users]
        if unrated.min() < negatives:
            user, fewest = self.ratings.user_ids[users[unrated.argmin()]], unrated.min()
            remedy = f"Set --ranking_negatives to {fewest} or less" if fewest else "Remove that user"
            raise InputError(f"User {user} has {fewest} unrated items, but ranking takes {negatives}. {remedy}.")
        places = np.stack([rng.choice(count, negatives, replace=False).copy() for count in unrated])
        return np.column_stack([self.ratings.items[rows], rated.outside(users[:, None], places)])


class Examples(Samples):
    """Each row gives two examples: its item with label 1, and an item that the user never rated with label 0.

    Training draws that item anew on each pass, whereas scoring keeps it fixed.
    """

    augmented = shares_records = True
    smallest_chunk = SCORED_AT_ONCE

    def __init__(self, histories: Histories, rows: np.ndarray, epoch: int = 0) -> None:
        self._histories, self._rows, self._ratings = histories, rows, histories.ratings
        users = self._ratings.users[rows]
        self._ratings.require_negatives(self._ratings.rated, users)
        self._fixed = self._ratings.rated.fixed_outside(users, epoch)

    def __len__(self) -> int:
        return 2 * len(self._rows)

    def take(self, indices: np.ndarray) -> Batch:
        return self._batch(indices, self._fixed[indices // 2])

    def draw(self, indices: np.ndarray, rng: np.random.Generator) -> Batch:
        return self._batch(
            indices, self._ratings.rated.draw_outside(self._ratings.users[self._rows[indices // 2]], rng)
        )

    @property
    def labels(self) -> np.ndarray:
        return self._ratings.users[self._rows].repeat(2)

    def _batch(self, indices: np.ndarray, negatives: np.ndarray) -> Batch:
        rows, is_positive = self._rows[indices // 2], indices % 2 == 0
        items = embedding_rows(np.where(is_positive, self._ratings.items[rows], negatives))
        return (*self._histories.before(rows), items), torch.from_numpy(is_positive).float()


def embedding_rows(items: np.ndarray) -> torch.Tensor:
    """Row 0 is padding, which no history reads."""
    return torch.from_numpy(items + 1)
