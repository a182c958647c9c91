"""`--log_steps`: each node's running means at every step."""

import csv
from pathlib import Path

import numpy as np
import torch

from pcode.build.assemble import Run
from pcode.durable import write_text


class StepLog:
    """The means start again with each epoch, and when a run is resumed."""

    def __init__(self, run: Run, folder: Path) -> None:
        self._run, engine, nodes = run, run.engine, run.network.nodes
        buffers = {name: values[:1].clone() for name, values in engine.buffers.items()}
        batch = engine.problem.train.take(next(engine.problem.train.chunks(2)))
        scores = run.oracle.scores
        scores |= {name: torch.zeros_like(scores["loss"]) for name in engine.measure(run.x[:1], buffers, batch, None)}
        self._sums, self._count = np.zeros((len(scores), len(nodes))), 0
        folder.mkdir(exist_ok=True)
        if run.post.transport.rank == 0:
            for path in folder.glob("nodes-*.csv"):
                _cut_back(path, run.step)
        run.post.transport.share(None)
        self._file = (folder / f"nodes-{nodes[0]}-{nodes[-1]}.csv").open("a", newline="")
        self._writer = csv.writer(self._file, lineterminator="\n")
        if self._file.tell() == 0:
            self._writer.writerow(
                ["iteration", "node", "epoch", "wall_time", "current_lr", "bits_transmitted", *scores]
            )

    def write(self, wall_time: float) -> None:
        run, length = self._run, self._run.timeline.steps_per_epoch
        if (run.step - 1) % length == 0:
            self._sums[:], self._count = 0, 0
        self._sums += torch.stack(list(run.oracle.scores.values())).cpu().numpy()
        self._count += 1
        rates = np.broadcast_to(run.rates.at(run.step), run.network.n)
        for node, bits, means in zip(
            run.network.nodes, run.network.meter.bits, self._sums.T / self._count, strict=True
        ):
            self._writer.writerow([run.step, node, run.step / length, wall_time, rates[node], bits, *means])

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _cut_back(path: Path, step: int) -> None:
    """The steps after a checkpoint will be taken again."""
    header, *lines = path.read_text().splitlines(keepends=True) or [""]
    whole = [line for line in lines if line.endswith("\n") and int(line.partition(",")[0]) <= step]
    write_text(path, "".join([header, *whole]) if whole else "")
