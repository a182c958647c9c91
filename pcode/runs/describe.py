"""The graph and the split of a stored run, built again for drawing."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from pcode.build.plan import make_plan
from pcode.build.workload import build_problem, split
from pcode.errors import InputError, silenced
from pcode.parameters import FLAGS
from pcode.problems.engines.replica import generators_restored
from pcode.runs import RunFolder
from pcode.topology.base import Topology
from pcode.workloads.data.download import offline

_DRAWN = ("Graph", "Data")


def graph_and_split(folder: Path | str) -> tuple[Topology | None, np.ndarray | None]:
    """The graph, and each node's count of each class. None for what needs a plugin, a download or a missing file."""
    record = RunFolder(folder).read_record()
    objects = record.get("objects", ())
    names = [name for name in record.get("used", ()) if name in FLAGS and FLAGS[name].group in _DRAWN]
    values = {name: record["settings"][name] for name in [*names, "manual_seed", "batch_size"]}
    values |= {
        name: str(Path(record["directory"], values[name])) for name in [*record["files"], "data_dir"] if name in values
    }
    common = {"optimizer": "sgp", "arch": "logistic_regression"}
    of_graph = {name: value for name, value in values.items() if FLAGS[name].group != "Data"}
    topology = counts = None
    with silenced(), suppress(InputError):
        if "graph_topology" not in objects:
            topology = make_plan(of_graph | common).topology
        if "problem" not in objects:
            counts = _class_counts({**values, **common, "graph_topology": "complete"})
    return topology, counts


def _class_counts(values: dict) -> np.ndarray:
    plan = make_plan(values)
    with offline(), generators_restored():
        problem = build_problem(plan)
    shards, labels = split(problem, plan), problem.train.labels
    return np.stack(
        [np.bincount(labels[shards.of(node)], minlength=labels.max() + 1) for node in range(plan.topology.n)]
    )
