"""What real ranks run. Each job stores what it has found, and then fails on purpose."""

import copy
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from server_problems import Lookup, failing, flat, iterations, lookup, regression, run, shards, with_statistics
from torch import nn

import pcode
from pcode.optim.direction import Momentum
from pcode.systems.parameter_server.server import TURNS
from pcode.transport.environment import current_world
from pcode.transport.mpi import MpiChannel

RANK = current_world().rank
ADAM = {"local_optimizer": "adamw", "steps_per_epoch": 6, **iterations(9)}
STOPPED = {"ps_mode": "sync", "batch_size": 3, **iterations(40), "steps_per_epoch": 40}
IN_DOUBLE = {"data": "synthetic_heterogeneous", "data_dim": 4, "num_classes": 2, "num_train_samples": 16, "n_nodes": 2}
IN_DOUBLE |= {"optimizer": "parameter_server", "ps_mode": "sync", "on_cuda": False, **iterations(3)}
# With two workers. Real ranks must give the bits of one process, with any number of servers.
REPEATABLE = {
    "sync": (lambda: with_statistics(2), {"ps_mode": "sync"}),
    "fixed order": (lambda: with_statistics(2), {"ps_fixed_order": True, **ADAM}),
    "cut by rows": (lambda: with_statistics(2, width=14_000), {"ps_fixed_order": True, "lr": 1e-5, **iterations(2)}),
    "touched rows": (lambda: lookup(2), {"ps_fixed_order": True, **ADAM}),
    "clock": (lambda: lookup(2), {"ps_mode": "bounded", "compute_time": (1, 3), "compute_jitter": 1, "bandwidth": 1e4}),
}


def summary(result):
    return {"parameters": result.parameters, "last": result.metrics.iloc[-1].to_dict(), "model": flat(result.model())}


def raised(problem, **flags):
    try:
        run(problem, **flags)
    except (pcode.InputError, pcode.RunError, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"


def by_torch(folder):
    """DistributedDataParallel with Adam, on whole shards."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=RANK, world_size=3)
    model, (inputs, targets) = nn.parallel.DistributedDataParallel(copy.deepcopy(regression(3).model)), shards(3)[RANK]
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=0.01)
    for _ in range(8):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    dist.destroy_process_group()
    return flat(model)


def with_payload(problem, **flags):
    """Also the bits of the tensors that this rank's client has handed to MPI, or taken from it."""
    sizes, send, receive = [], MpiChannel.send, MpiChannel.receive

    def sending(self, rank, header, tensors=()):
        sizes.extend(tensor.nbytes for tensor in tensors if header is None or header[1] != TURNS)
        send(self, rank, header, tensors)

    def receiving(self, rank):
        message = receive(self, rank)
        sizes.extend(tensor.nbytes for tensor in message.tensors)
        return message

    with mock.patch.multiple(MpiChannel, send=sending, receive=receiving):
        return {**summary(run(problem, **flags)), "payload": 8 * sum(sizes)}


def with_calls(problem, calls, **flags):
    return {**summary(run(problem, batch_size=3, **flags)), "calls": sum(calls.values())}


def signalled(number):
    """A worker's loss sends its own process the signal, once."""
    numbers = [number]
    return lambda: numbers and signal.raise_signal(numbers.pop())


def three_ranks(folder):
    yield (
        "all_reduce",
        summary(run(regression(3), "all_reduce", local_optimizer="adam", true_gradient=True, num_epochs=8)),
    )
    yield "by torch", by_torch(folder)
    yield "one server", summary(run(lookup(2), ps_fixed_order=True, **ADAM))
    pcode.models.register("in_double")(lambda: nn.Linear(4, 2).double())
    yield "in double", summary(pcode.run(**IN_DOUBLE, arch="in_double"))
    yield "stop", raised(failing(2, [1], 1, signalled(signal.SIGTERM))[0], **STOPPED, out=folder / "stopped")
    with mock.patch.object(Momentum, "__call__", side_effect=FloatingPointError("in the optimizer")):
        run(regression(2))


def four_ranks(folder):
    for name, (problem, flags) in REPEATABLE.items():
        yield name, summary(run(problem(), **flags))
    problem, flags = REPEATABLE["touched rows"]
    yield "resumed", summary(pcode.run(problem=problem(), resume=folder / "begun", num_iterations=9, on_cuda=False))
    run(problem(), **{**flags, **iterations(4)}, out=folder / "handed over")
    yield "free", with_payload(lookup(2), checkpoint_every=1, out=folder / "free")
    slow = failing(2, [0], 0, lambda: time.sleep(0.03))
    yield "bounded", with_calls(*slow, ps_mode="bounded", ps_staleness=1, **iterations(10))
    yield "fails", with_calls(*failing(2, [1], 0))
    yield "leaves", with_calls(*failing(2, [0], 0, signalled(signal.SIGTERM)), ps_mode="bounded", num_epochs=4)
    yield "all fail", raised(failing(2, [0, 1], 0)[0], batch_size=3)
    yield "bad input", raised(regression(2), initial=torch.zeros(2, 3))
    model = Lookup()
    model.touched_rows = lambda inputs: {"table.weight": [0]}
    yield "bad input on a worker", raised(lookup(2, model))
    run(failing(2, [1], 0, lambda: time.sleep(600))[0], batch_size=3, timeout=3)


if __name__ == "__main__":
    folder, found = Path(sys.argv[1]), {}
    for name, value in {3: three_ranks, 4: four_ranks}[current_world().size](folder):
        found[name] = value
        (folder / f"rank-{RANK}").write_bytes(pickle.dumps(found))
