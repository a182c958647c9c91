"""A network that scores the next item from the mean embedding of a user's latest items, as in RecLearn's DNN."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from pcode.errors import log, require
from pcode.problems.problem import Problem
from pcode.problems.samples import Data
from pcode.workloads.models.base import models
from pcode.workloads.recommenders.histories import Examples, Histories, embedding_rows
from pcode.workloads.recommenders.kernels import sum_rows
from pcode.workloads.recommenders.ranking import RankingColumns, SampledRanking
from pcode.workloads.recommenders.ratings import Ratings, require_ratings

DEVIATION = 0.05


class SequenceDNN(nn.Module):
    """m = (Σ V[history]) / maxlen;   z = relu(relu(m W1 + b1) W2 + b2);   logit = z · V[item]"""

    def __init__(self, n_items: int, width: int, hidden: int, maxlen: int, by_length: bool) -> None:
        super().__init__()
        self.embedding = nn.Parameter(DEVIATION * torch.randn(n_items + 1, width))
        self.embedding_tables = ("embedding",)
        self.layers = nn.Sequential(_dense(width, hidden), nn.ReLU(), _dense(hidden, width), nn.ReLU())
        self.maxlen, self.hidden, self.by_length = maxlen, hidden, by_length

    def forward(self, histories: torch.Tensor, lengths: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        """The histories come end to end. `items` has one item for each of them, or a row of items."""
        sums = sum_rows(self.embedding, histories, lengths)
        z = self.layers(sums / (lengths[:, None] if self.by_length else self.maxlen))
        return (F.embedding(items, self.embedding) * (z if items.ndim == 1 else z[:, None])).sum(dim=-1)

    def touched_rows(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The rows that a batch reads, in rising order. The loss has no gradient in any other."""
        histories, _, items = inputs
        return {"embedding": torch.cat([histories, items.reshape(-1)]).bincount().nonzero()[:, 0]}

    def item_scores(self, ratings: Ratings, user: int) -> torch.Tensor:
        history = embedding_rows(ratings.items[ratings.users == user][-self.maxlen :])
        require(len(history), f"User {ratings.user_ids[user]} has no interactions to recommend from.")
        return self(history, torch.tensor([len(history)]), embedding_rows(np.arange(len(ratings.item_ids))[None]))[0]

    def result_tables(self, rows: Sequence[Mapping[str, float]]) -> dict[str, str]:
        """By file name: a run's evaluations as RecLearn logs them, with the seconds since the evaluation before."""
        lines, fitting, scoring = ["Iteration,fit_time,evaluate_time,hit_rate,ndcg"], 0.0, 0.0
        for row in rows:
            hit_rate = next((name for name in row if name.startswith("test_hr@")), None)
            if hit_rate:
                times = row["wall_time"] - fitting, row["scoring_time"] - scoring
                cells = f"{row['epoch']:g}", *times, row[hit_rate], row[hit_rate.replace("hr", "ndcg")]
                lines.append(",".join(map(str, cells)))
                fitting, scoring = row["wall_time"], row["scoring_time"]
        name = f"DNN_log_maxlen_{self.maxlen}_dim_{self.embedding.shape[1]}_hidden_unit_{self.hidden}.csv"
        return {name: "\n".join(lines) + "\n"}


@models.register("sequence_dnn")
def sequence_dnn(
    data: Data,
    embed_dim: int = 64,
    hidden_unit: int = 128,
    maxlen: int = 100,
    history_divisor: str = "maxlen",
    embed_reg: float = 1e-6,
    ranking_k: Sequence[int] = (10,),
    ranking_negatives: int = 100,
) -> Problem:
    """A recommender that predicts a user's next item from their latest ones."""
    ratings = require_ratings(data, "sequence_dnn")
    histories = Histories(ratings, maxlen)
    held = {"test": histories.test, "validation": histories.validation}
    # The same in every run. The old generator is slower, but NumPy promises never to change its stream.
    rngs: dict[str, Any] = {"test": np.random.RandomState(0), "validation": np.random.default_rng(0)}
    rankings = {part: SampledRanking(histories.candidates(held[part], ranking_negatives, rngs[part])) for part in held}
    columns = RankingColumns(rankings, ranking_k)
    counts = torch.from_numpy(histories.popularity).float()
    log.info("Ranking by popularity gives %s.", columns.in_words(lambda rows, items: counts[items]))

    def scorer(model: nn.Module, part: str) -> Callable[[np.ndarray, np.ndarray], torch.Tensor]:
        def score(places: np.ndarray, items: np.ndarray) -> torch.Tensor:
            inputs = *histories.before(held[part][places]), embedding_rows(items)
            return model(*(tensor.to(model.get_parameter("embedding").device) for tensor in inputs))

        return score

    problem = Problem(
        SequenceDNN(len(ratings.item_ids), embed_dim, hidden_unit, maxlen, history_divisor == "length"),
        lambda logits, labels: F.binary_cross_entropy_with_logits(logits, labels),
        Examples(histories, histories.train),
        Examples(histories, histories.test),
        penalty=lambda model: embed_reg * model.get_parameter("embedding").square().sum(),
        metrics=lambda model: columns(lambda part: scorer(model, part)),
        higher_is_better=columns.names,
    )
    problem.validation = Examples(histories, histories.validation)
    return problem


def _dense(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
