"""Taking a run's state out of its block and putting it into one. runs/checkpoints.py has the files' format."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pcode.errors import InputError, log
from pcode.network.saving import common_state, restore_common_state, row_starts
from pcode.per_run import BlockShape, Split, of_run
from pcode.problems.engines.base import Buffers
from pcode.problems.engines.replay import agree
from pcode.problems.oracle import privacy_of
from pcode.problems.privacy import PrivateGradient
from pcode.runs.checkpoints import Manifest, read_part, read_secret, write_manifest, write_part, write_secret
from pcode.runs.migrations import upgraded_state
from pcode.training.block import Block, Run
from pcode.training.buffers import buffers_of_average, buffers_of_nodes, estimated_names, kept_of_average
from pcode.training.timeline import Timeline

# These prefixes name the buffers that users are handed, which a run that goes on does not read.
OF_NODES, OF_AVERAGE = "fresh.nodes.", "fresh.average."
_OF_THE_RUN = ("wall_time", "scoring_time", "loss_limit", "rows")


class Snapshot(NamedTuple):
    """This is one run's state on one rank, in the form that it has when the run is alone."""

    tree: Any
    tensors: dict[str, torch.Tensor]
    manifest: Manifest


def save(run: Run, folder: Path) -> None:
    """Write a checkpoint. Each rank writes its own nodes, so nothing is gathered."""
    transport, ((tree, tensors, manifest),) = run.transport, snapshots([run])
    own = write_part(folder, run.exchange.own_nodes, tree, tensors | _fresh_statistics(run) | _average_model(run))
    files, samples, tokens = zip(*transport.share((own, manifest["samples"], manifest["tokens"])), strict=True)
    if transport.rank == 0:
        manifest |= {"files": files, "samples": sum(samples), "tokens": sum(tokens)}
        if private := privacy_of(run.oracle):
            manifest |= private.accountant.state() | {"has_secret": bool(private.secret)}
            if private.secret and run.plan.settings.dp_seed is None and not run.outcome:
                write_secret(folder.parent, private.secret)
        write_manifest(folder, manifest)


def restore(block: Block, checkpoints: Sequence[tuple[Path, Manifest]]) -> None:
    """Take a checkpoint for each run of the block. Any number of ranks may have written them."""
    rank, found = block.transport.rank, []
    starts = [each[: block.exchange.n + 1] for each in row_starts(block.network)]
    with block.transport.together():
        for run, (folder, manifest) in zip(block.runs, checkpoints, strict=True):
            tree, tensors = read_part(folder, manifest["files"], run.exchange.node_ranges, rank, starts)
            if tensors["state.x"].shape != run.x.shape:
                raise InputError(f"The checkpoint {folder} is of another model or number of nodes.")
            tree = upgraded_state(tree, block.state)
            block.state.require_whole(tree, f"The checkpoint {folder}")
            found.append(Snapshot(tree, tensors, manifest | {"samples": 0, "tokens": 0} if rank else manifest))
    put(block, found)
    if private := privacy_of(block.oracle):
        _restore_privacy(block.runs[0], private, *checkpoints[0])


def snapshots(runs: Sequence[Run]) -> list[Snapshot]:
    """Take the state of some runs of one block. The tensors are those in use, not copies."""
    block, shape = runs[0].block, runs[0].block.shape
    block.network.settle()
    tree, tensors = block.state.take()

    def tensors_at(place: int) -> dict[str, torch.Tensor]:
        return {name: shape.rows_of(each, place) if shape.has_rows(each) else each for name, each in tensors.items()}

    for place, witness in block.witnesses.items():
        if not _is_state_of(witness, _of_run(tree, place), tensors_at(place)):
            raise Split(None, "keeps state that cannot be divided among the runs")
    return [
        Snapshot(
            _of_run(tree, run.place) if shape.runs > 1 else tree,
            tensors_at(run.place),
            {
                "step": block.step,
                "timeline": dataclasses.asdict(block.timeline),
                "samples": block.oracle.samples,
                "tokens": block.oracle.tokens,
                "network": common_state(block.network, run.place),
                "phases": block.exchange.watch.seconds,
                **{name: getattr(run, name) for name in _OF_THE_RUN},
            },
        )
        for run in runs
    ]


def put(block: Block, found: Sequence[Snapshot]) -> None:
    """Fill a block that has taken no step, given a snapshot for each of its runs."""
    manifests, network = [each.manifest for each in found], block.network
    stages = [
        repr([each["step"], each["timeline"], each["samples"], each["network"]["turn"], each["network"]["clock"]])
        for each in manifests
    ]
    if len(set(stages)) > 1:
        raise Split(stages)
    (tree, tensors, manifest), bits = found[0], network.meter.bits
    if len(found) > 1:
        tree = _joined([each.tree for each in found], block.shape)
        tensors = {name: _joined_rows([each.tensors[name] for each in found], block.shape) for name in tensors}
    block.progress.iteration = manifest["step"]
    network.begin_step(block.step)
    restore_common_state(network, manifest["network"])
    block.state.put(tree, tensors)
    restore_common_state(network, manifest["network"])  # Refilling the public copies has touched the clock.
    network.meter.idle_rounds[:] = [network.meter.rounds - each["network"]["rounds"] for each in manifests]
    bits[:], block.root["bits"] = block.root["bits"], bits
    block.oracle.samples = manifest["samples"]
    if (text := block.oracle.text) is not None:  # Earlier releases counted no tokens. This is exact after whole passes.
        block.oracle.tokens = manifest.get("tokens", manifest["samples"] * text.n_tokens // len(text))
    block.exchange.watch.seconds.update(manifest["phases"])
    for run, own in zip(block.runs, manifests, strict=True):
        for name in _OF_THE_RUN:
            setattr(run, name, own[name])
    block.follow(Timeline(**manifest["timeline"]).lengthened(block.plan.settings))
    block.stateful.scatter_state()
    for place, witness in block.witnesses.items():
        put(witness, [found[place]])


def _is_state_of(witness: Block, tree: Any, tensors: dict[str, torch.Tensor]) -> bool:
    """Tell whether a run's share of its block's state is what that run holds alone."""
    own_tree, own_tensors = witness.state.take()
    own_tree = _of_run(own_tree, 0)
    if tree != own_tree and repr(tree) != repr(own_tree):  # NaN is unequal to itself.
        return False
    for name, alone in own_tensors.items():
        found = tensors[name]
        if alone.shape[:1] == (1,) and found.shape == (len(witness.x), *alone.shape[1:]):
            alone = alone.expand_as(found)  # A block has an average for each node.
        # A witness is handed its gradients, so its model's buffers do not move.
        if not name.startswith("state.buffers.") and not (found.shape == alone.shape and agree(found, alone)):
            return False
    return True


def _of_run(tree: Any, place: int) -> Any:
    if type(tree) is dict:
        return {name: _of_run(branch, place) for name, branch in tree.items()}
    return [_of_run(branch, place) for branch in tree] if type(tree) in (list, tuple) else of_run(tree, place)


def _joined(trees: list[Any], shape: BlockShape) -> Any:
    first = trees[0]
    if isinstance(first, dict) and all(isinstance(each, dict) and each.keys() == first.keys() for each in trees):
        return {name: _joined([each[name] for each in trees], shape) for name in first}
    if isinstance(first, list) and all(isinstance(each, list) and len(each) == len(first) for each in trees):
        return [_joined(list(branches), shape) for branches in zip(*trees, strict=True)]
    return shape.joined(trees)


def _joined_rows(tensors: list[torch.Tensor], shape: BlockShape) -> torch.Tensor:
    if tensors[0].ndim and len(tensors[0]) * shape.runs in shape.lengths:
        return torch.cat(tensors)
    if not all(each.equal(tensors[0]) for each in tensors):
        raise Split(None, "keeps state that has no row for each node")
    return tensors[0]


def _fresh_statistics(run: Run) -> Buffers:
    """Return the estimated buffers. The average model's are repeated for each node, to divide among ranks."""
    if not (names := estimated_names(run)):
        return {}
    found = {OF_NODES: buffers_of_nodes(run), OF_AVERAGE: buffers_of_average(run)}
    return {
        prefix + name: buffers[name].expand_as(run.buffers[name])
        for prefix, buffers in found.items()
        for name in sorted(names)
    }


def _average_model(run: Run) -> Buffers:
    return {OF_AVERAGE + name: row.expand(len(run.x), -1) for name, row in kept_of_average(run).items()}


def _restore_privacy(run: Run, private: PrivateGradient, folder: Path, manifest: Manifest) -> None:
    """Restore the account and the secret. A run that had ended forgot its secret, and goes on under the new one."""
    transport, settings, secret = run.transport, run.plan.settings, private.secret
    private.accountant.restore(manifest)
    with transport.together():
        if not manifest.get("has_secret"):
            secret = ""
            log.warning("This run began under an earlier pcode, so its noise follows from its seed, as it did then.")
        elif transport.rank == 0 and settings.dp_seed is None and not settings.evaluate:
            secret = read_secret(folder.parent) or secret
    private.secret = transport.share(secret)[0]
