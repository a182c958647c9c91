"""`make bench`: each speed and memory target beside what this machine measures. Keep two cores idle.

python benchmarks/main.py            everything, in about 12 minutes
python benchmarks/main.py a b        some groups
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import plain
import torch
from commands import commands
from features import features
from files import files, server
from own_loops import own_loop
from systems import gp, store
from timing import Finding, Timer, cost, in_turns, ours, peers_python, speed_up
from trials import blocks, jax
from workloads import A, B, C, Q, random_images

import pcode
from pcode.network.clock import Clock, Conditions
from pcode.network.table import LinkTable
from pcode.parameters import Settings
from pcode.randomness import Key
from pcode.topology.build import build_topology

HERE = Path(__file__).parent
GIB = 2**30
ROUNDS = 5


def apart(flags: dict, count: int) -> dict[str, float]:
    command = [sys.executable, HERE / "one_run.py", json.dumps(flags), str(count)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def a() -> Iterator[Finding]:
    times = in_turns({"plain": plain.workload_a(1000), "ours": ours(A, 1000, 100)}, 2 * ROUNDS + 1)
    yield speed_up("A, against plain", times["plain"], times["ours"], 1.5)


def peers() -> Iterator[Finding]:
    pythons = {name: peers_python(name.replace("-", "_")) for name in ("tvopt", "decent-bench")}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "a.npz"), *(part for shard in plain.shards_of_a() for part in shard))

        def peer(name: str) -> float:
            command = [pythons[name], HERE / "peers.py", name, Path(folder, "a.npz")]
            return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

        timers = {name: lambda name=name: peer(name) for name in pythons if pythons[name]}
        times = in_turns({**timers, "ours": ours(A | {"optimizer": "dsgd"}, 2000, 200)}, ROUNDS)
    for name in timers:
        yield speed_up(f"A, against {name}", times[name], times["ours"], 4)


def b() -> Iterator[Finding]:
    for batch, count, target, own_target in ((256, 20, 2.0, 1.7), (32, 40, 3.0, 2.3)):
        flags = B | {"batch_size": batch}
        timers = {"plain": plain.workload_b(batch, count), "ours": ours(flags, count)}
        timers["own"] = ours(flags | {"arch": "own_net"}, count)
        times = in_turns(timers | ({"products": plain.products_of_b(10)} if batch == 256 else {}), ROUNDS)
        yield speed_up(f"B at batch {batch}, against plain", times["plain"], times["ours"], target)
        yield speed_up("  with a user's own module", times["plain"], times["own"], own_target)
        if batch == 256:
            yield cost("  over the bare matrix products", times["ours"], times["products"], 2)
    yield Finding("B, peak memory in GiB", apart(B, 40)["peak"] / GIB, 10**9 / GIB, True)


def variants() -> Iterator[Finding]:
    others = {
        "top-1%": {"compress_ratio": 0.99, "consensus_stepsize": 0.03},
        "random-1%": {"comm_op": "compress_random_k", "compress_ratio": 0.99, "consensus_stepsize": 0.01},
        "sign": {"comm_op": "sign"},
        "4-bit QSGD": {"comm_op": "quantize_qsgd", "quantize_level": 4, "is_biased": True, "consensus_stepsize": 0.05},
        "float16": {"comm_op": "float16"},
        "natural": {"comm_op": "natural"},
        "rank 1": {"comm_op": "low_rank", "consensus_stepsize": 0.03},
        "signs of top-10%": {"comm_op": "compress_top_k+sign", "consensus_stepsize": 0.1},
        "DeTAG": {"optimizer": "detag"},
        "SPARQ-SGD": {"optimizer": "sparq_sgd"},
        "CP-SGD": {"optimizer": "cp_sgd", "gamma": 2, "omega": 1, "alpha": 0.5},
        "TiCoPD": {"optimizer": "ticopd", "theta": 2, "eta": 0.01},
    }
    for batch in (256, 32):
        timers = {
            name: ours(B | {"batch_size": batch} | flags, 15, 5) for name, flags in {"CHOCO": {}, **others}.items()
        }
        times = in_turns(timers, ROUNDS)
        for name in others:
            yield cost(f"B at batch {batch} with {name}, over top-10%", times[name], times["CHOCO"], 1.3)


def links() -> Iterator[Finding]:
    flags = B | {"optimizer": "fspda", "one_edge": True, "gamma": 0.5, "eta": 1e-4, "batch_size": 32}
    times = in_turns({graph: ours(flags | {"graph_topology": graph}, 80) for graph in ("ring", "complete")}, ROUNDS)
    yield cost("B with one active link: 45 links over 10", times["complete"], times["ring"], 1.1)


def c() -> Iterator[Finding]:
    times = in_turns({"plain": plain.workload_c(2), "ours": ours(C, 2, 1)}, ROUNDS)
    yield speed_up("C, against plain", times["plain"], times["ours"], 1.05)


def cores() -> Iterator[Finding]:
    ways = {"one": {}, "threads": {"threads": 2}, "ranks": {"processes": 2}}
    times = in_turns({name: ours(B | flags, 40) for name, flags in ways.items()}, ROUNDS)
    for way in ("threads", "ranks"):
        yield speed_up(f"B on 2 cores by {way}, against 1", times["one"], times[way], 1.4)


def exchange() -> Iterator[Finding]:
    """One node a rank, over TCP on this machine. The exchange is all that a step costs beyond one node's compute."""
    flags = B | {"n_nodes": 2, "processes": 2}
    with mock.patch.dict(os.environ, OMPI_MCA_btl="tcp,self", OMPI_MCA_btl_tcp_if_include="lo"):
        times = in_turns({"ranks": ours(flags, 400), "one": ours(flags | {"processes": 1}, 200)}, ROUNDS)
    yield Finding("B, one node's compute in ms", 1e3 * times["one"] / 2, None)
    yield Finding("  its exchange with one neighbour in ms", 1e3 * (times["ranks"] - times["one"] / 2), None)


def nodes() -> Iterator[Finding]:
    sizes = (1000, 10_000, 100_000)
    found = {n: apart(A | {"data": "eight_digits_a_node", "n_nodes": n}, 4_000_000 // n) for n in sizes}
    each = [found[n]["step"] / n for n in sizes]
    detail = ", ".join(f"{1e6 * seconds:.2f}" for seconds in each) + " µs a node"
    yield Finding("A on 1,000 to 100,000 nodes: spread of time a node", max(each) / min(each), 3, True, detail)
    yield Finding(
        "  memory a node, 100,000 over 10,000", found[100_000]["growth"] / found[10_000]["growth"] / 10, 1.3, True
    )
    yield Finding("  set-up with the spectral gap, in s", max(run["set_up"] for run in found.values()), 10, True)
    yield Finding("  peak memory in GiB", found[100_000]["peak"] / GIB, 4e9 / GIB, True)


def graphs() -> Iterator[Finding]:
    for name in ("ring", "torus", "random_regular"):
        seconds = timeit.timeit(lambda name=name: build_topology(name, 100_000, {}).spectral_gap, number=1)
        yield Finding(f"A {name} of 100,000 nodes and its spectral gap, in s", seconds, 10, True)


def capacity() -> Iterator[Finding]:
    flags, shared = A | {"data": "eight_digits_a_node"}, {"uplink": 1e6, "downlink": 4e6, "compute_time": 0.01}
    timers = {name: ours(flags | {"n_nodes": 10_000} | own, 40, 10) for name, own in {"none": {}, "on": shared}.items()}
    times = in_turns(timers, ROUNDS)
    yield cost("A on 10,000 nodes with shared capacity, over no clock", times["on"], times["none"], 1.3)

    def exchange(n: int) -> Timer:
        table = LinkTable(build_topology("torus", n, Settings().offered()))
        clock, entries = Clock(table, Conditions(uplink=(1e6,), downlink=(4e6,)), Key.from_seed(0)), np.arange(4 * n)
        return lambda: timeit.timeit(lambda: clock.transmit(entries, 1000), number=5) / (5 * len(entries))

    each = in_turns({str(n): exchange(n) for n in (2500, 10_000, 40_000, 160_000)}, ROUNDS).values()
    detail = ", ".join(f"{1e9 * seconds:.0f}" for seconds in each) + " ns a message"
    yield Finding("  10,000 to 640,000 messages: spread of time for each", max(each) / min(each), 3, True, detail)


def straggler() -> Iterator[Finding]:
    """AD-PSGD on 4 ranks, whose gradients take 20 ms."""
    flags = {name: Q[name] for name in ("data", "arch", "graph_topology", "batch_size")}
    flags |= {"optimizer": "ad_psgd", "n_nodes": 4, "processes": 4, "sleep_compute": True, "compute_time": 0.02}
    flags |= {"stop_criteria": "iteration", "num_iterations": 300, "eval_n_points": 2, "skip_eval": True}

    def turn(stragglers: int) -> float:
        """Of the three nodes that are never slowed."""
        rows = pcode.run(**flags, stragglers=stragglers).metrics
        spent = rows.iloc[-1] - rows.iloc[1]
        return spent.wall_time / ((spent.turns - spent.fewest_turns) / 3)

    times = in_turns({"even": lambda: turn(0), "slowed": lambda: turn(1)}, 3)
    yield speed_up("AD-PSGD: the others' pace beside a tenfold straggler", times["even"], times["slowed"], 0.8)


def operators() -> Iterator[Finding]:
    """The tests' pretend GPU counts a step's operators, and its waits for the GPU."""
    small = {"data": "random_images", "image_size": 8, "batch_size": 2, "plugin": str(HERE.resolve() / "workloads.py")}
    qsgd = {"comm_op": "quantize_qsgd", "quantize_level": 4, "is_biased": True}
    program = f"import json, sys; sys.path.append({str(HERE.parent.resolve() / 'tests')!r}); import pretend_gpu; "
    program += "print(json.dumps(pretend_gpu.in_a_step(json.loads(sys.argv[1]))))"
    for name, flags, most in (("B", B, None), ("C", C, 600), ("C with QSGD", C | qsgd, 600)):
        found = json.loads(subprocess.check_output([sys.executable, "-c", program, json.dumps(flags | small)]))
        yield Finding(f"{name} on a GPU: operators in a step", found["operators"], most, True)
        yield Finding("  blocking copies", found["waits"], 0, True)


def private() -> Iterator[Finding]:
    linear = B | {"arch": "logistic_regression", "optimizer": "sgd", "comm_op": None}
    cases = {
        "Q": (Q, 600),
        "a linear model on Fashion-MNIST": (linear | {"batch_size": 32}, 200),
        "B at batch 256": (B, 20),
        "B at batch 32": (B | {"batch_size": 32}, 40),
    }
    for name, (flags, count) in cases.items():
        times = in_turns({"plain": ours(flags, count), "private": ours(flags | {"dp_clip": 1}, count)}, ROUNDS)
        yield cost(f"A private step of {name}, over a plain one", times["private"], times["plain"], 3)


def resnet50() -> Iterator[Finding]:
    flags = C | {"arch": "resnet50", "n_nodes": 4, "image_size": 224, "num_classes": 1000, "batch_size": 8}
    flags |= {"comm_op": "compress_top_k", "compress_ratio": 0.99, "consensus_stepsize": 0.03}
    data = random_images(4, image_size=224, num_classes=1000, batch_size=8)
    model = pcode.models.build("resnet50", {"data": data, "norm": "batch"})
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            kept.append(tensor)

    kept: list[torch.Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        model(data.train.take(np.arange(8))[0])
    state = 4 * 4 * 4 * sum(parameter.numel() for parameter in model.parameters())  # X, G, M and X̂ of 4 nodes
    growth, needed = apart(flags, 2)["growth"], state + sum(saved.values())
    detail = f"{growth / GIB:.2f} GiB against {needed / GIB:.2f}"
    yield Finding("ResNet-50 on 4 nodes: memory over state and activations", growth / needed, 1.3, True, detail)


def imports() -> Iterator[Finding]:
    command = [sys.executable, "-X", "importtime", "-m", "pcode", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    yield Finding("Imports of torch by pcode --help", sum(line.endswith(" torch") for line in lines), 0, True)


_RUNS = (commands, jax, blocks)
_STEPS = (a, peers, b, variants, links, c, cores, exchange, own_loop, private, features)
_OTHERS = (nodes, graphs, capacity, straggler, operators, resnet50, files, server, store, gp, imports)
GROUPS = {group.__name__: group for group in (*_RUNS, *_STEPS, *_OTHERS)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    chosen = parser.parse_args().groups or GROUPS
    if unknown := set(chosen) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    print(f"OPENBLAS_CORETYPE, which can slow NumPy down, is {os.environ.get('OPENBLAS_CORETYPE', 'unset')}.")
    for group in chosen:
        for found in GROUPS[group]():
            print(found, flush=True)
