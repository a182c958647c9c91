"""`--evaluate`: what the average model says of each test sample."""

import csv
from pathlib import Path
from typing import Any

import torch

from pcode.errors import log, require
from pcode.escaping import for_spreadsheet
from pcode.own_files import OwnFiles
from pcode.problems.engines.replica import Replica
from pcode.problems.loss_reduction import part_of
from pcode.problems.losses import Logistic
from pcode.training.block import Run
from pcode.training.buffers import buffers_of_average
from pcode.training.workload import load_data


def write_predictions(run: Run, path: Path, own: OwnFiles) -> None:
    """Predict the test samples, or the training samples if there are none."""
    problem, mean, buffers = run.problem_class.engines[-1].problem, run.average_model(), buffers_of_average(run)
    if run.transport.rank:
        return
    labels = _labels(run)
    samples, replica = problem.test or problem.train, Replica(problem, mean.dtype, mean.device)
    with (
        own.replacing(path) as draft,
        draft.open("w", newline="", encoding="utf-8") as file,
        torch.no_grad(),
        replica.borrowed(),
    ):
        replica.become(mean[0], buffers, 0, training=False)
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["target", "prediction"])
        for indices in samples.chunks(max(run.plan.settings.node_batch_size, samples.smallest_chunk)):
            outcome = replica.forward(samples.take(indices))
            logits, targets = part_of(outcome.outputs, "logits"), outcome.targets
            outputs = outcome.outputs if logits is None else logits
            require(
                torch.is_tensor(outputs) and torch.is_tensor(targets) and targets.numel() == len(targets),
                "Predictions can be written only for a model with one target a sample.",
            )
            outputs = outputs.reshape(len(targets), -1)
            predictions = outputs.argmax(dim=1) if outputs.shape[1] > 1 else outputs[:, 0]
            if isinstance(problem.known_loss, Logistic):
                targets, predictions = (targets >= problem.known_loss.first_positive).long(), (predictions > 0).long()
            rows = zip(targets.reshape(-1).tolist(), predictions.tolist(), strict=True)
            writer.writerows([labels.get(each, each) for each in row] for row in rows)
    log.info("Predictions are in %s", path)


def _labels(run: Run) -> dict[int, Any]:
    """Map each class to the user's label. A model that tells two groups of classes apart gets those of each group."""
    labels = None if "problem" in run.plan.objects else load_data(run.plan).class_labels
    loss = run.engine.problem.known_loss
    if labels and len(labels) > 2 and isinstance(loss, Logistic):
        groups = labels[: loss.first_positive], labels[loss.first_positive :]
        labels = tuple(" or ".join(map(str, group)) for group in groups)
    return dict(enumerate(for_spreadsheet(each) if isinstance(each, str) else each for each in labels or ()))
