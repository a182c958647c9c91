"""Each limit of docs/formats.md is refused under real caps on memory and time."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import environment

MEMORY = 2**29  # of address space, beyond what the imports take
CPU_SECONDS, SECONDS = 10, 300  # the second allows for a busy machine

RUN = "--data digits --arch logistic_regression"
BASE = "base: {data: digits, arch: logistic_regression}\n"
CONFIG, SWEEP, TUNE, GRAPH = "--config FILE", "sweep FILE", "tune FILE", f"{RUN} --graph_topology FILE"
LINKS, ROOM = "the limit is 50,000,000", "need at least"
WIDE = "--data digits --arch mlp --mlp_hidden 5000"  # 100 MB a node


def counting(count):
    return str(list(range(1, count + 1)))


LAUGHS = "a0: &a0 [1,1,1,1,1,1,1,1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(15))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i},' * 9}]}}\n" for i in range(8))
MANY_AXES = "grid:\n" + "".join(f" a{i}: [1,2]\n" for i in range(10_000))

# The command, its FILE as text or as a size, and what the refusal says.
CASES = {
    "config size": (CONFIG, 2**33, "larger than 1,000,000 bytes"),
    "sweep size": (SWEEP, 10**6 + 1, "larger than 1,000,000 bytes"),
    "endless config": ("--config /dev/zero", "", "larger than 1,000,000 bytes"),
    "nested brackets": (CONFIG, "a: " + "[" * 900_000, "nested more than 20"),
    "nested blocks": (SWEEP, "- " * 400_000, "nested more than 20"),
    "values": (CONFIG, "a: [" + "1," * 490_000 + "]", "200,000 keys and values"),
    "aliases": (CONFIG, LAUGHS, "200,000 values"),
    "merges": (SWEEP, MERGES, "200,000 values"),
    "an alias in itself": (CONFIG, "a: &a [*a]", "20 levels"),
    "aliases of a long text": (CONFIG, f"lr: [&a {'x' * 500_000}, {'*a,' * 20_000}]", "10,000,000 characters"),
    "runs": (SWEEP, f"{BASE}grid: {{lr: {counting(1000)}}}\nseeds: {counting(101)}", "more than 100,000 runs"),
    "axes": (SWEEP, BASE + MANY_AXES, "more than 100,000 runs"),
    "axes of many methods": (
        SWEEP,
        f"{BASE}{MANY_AXES}methods: {[f'm{i}' for i in range(10_000)]}",
        "more than 100,000 runs",
    ),
    "trials": (TUNE, BASE + "tune: {trials: 10001}", "10000"),
    "trials in all": (
        TUNE,
        f"{BASE}grid: {{weight_decay: {counting(200)}, batch_size: {counting(200)}}}",
        "more than 100,000 trials",
    ),
    "nodes": (f"{RUN} --graph_topology ring --n_nodes 10000001", "", "10000000"),
    "nodes in a sweep": (SWEEP, BASE + "grid: {n_nodes: [4, 1000000000000]}", "10000000"),
    "nodes to describe": ("topology ring --n_nodes 1000000000000", "", "10000000"),
    **{
        f"links of {graph}": (f"topology {graph} --n_nodes {nodes}", "", LINKS)
        for graph, nodes in {
            "random": 100_000,
            "barbell": 100_000,
            "hypercube": 2**23,
            "exponential": 10**7,
            "directed_exponential": 10**7,
            "one_peer_exponential": 10**7,
            "base_k": 10**7,
            "geometric": 10**7,
            "random_regular --graph_degree 200": 10**6,
            "small_world --graph_degree 200": 10**6,
        }.items()
    },
    "links that fail": (f"{RUN} --graph_topology complete --n_nodes 20000 --link_failure 0.1", "", LINKS),
    "graph file size": (GRAPH, 2**25 + 1, "32 MiB"),
    "endless graph": (GRAPH.replace("FILE", "/dev/zero"), "", "larger than 33,554,432 bytes"),
    "hostfile size": (f"{RUN} --n_nodes 2 --hostfile FILE", 2**33, "larger than 10,000,000 bytes"),
    "memory": (
        f"{WIDE} --n_nodes 2000 --optimizer gnsd --dtype float64",
        "",
        ROOM,
    ),
    "memory before a long graph": (f"{WIDE} --n_nodes 10000000 --graph_topology torus", "", ROOM),
    "memory before a dense graph": (f"{WIDE} --n_nodes 100000 --graph_topology random --er_p 0.009", "", ROOM),
    "memory of several processes": (f"{WIDE} --n_nodes 10000000 --graph_topology ring --processes 2", "", ROOM),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    variables = environment() | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__], cwd=folder, env=variables, check=True)
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_limit_is_refused_quickly_in_little_memory(name, outcomes):
    status, said = outcomes[name]
    assert status == 2 and CASES[name][2] in said, said[-2000:]


def capped(words):
    """The status and the messages of a command, in a fork so that the cases share one import of torch."""
    if (child := os.fork()) == 0:
        os.dup2(os.open("said", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (taken + MEMORY,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
        signal.alarm(SECONDS)
        os._exit(main(words))  # unloading torch would take longer than the case
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), Path("said").read_text()


if __name__ == "__main__":
    import sklearn.datasets  # noqa: F401

    import pcode.experiments.tune
    import pcode.plots  # noqa: F401
    from pcode.cli import main

    found = {}
    for name, (command, content, _) in CASES.items():
        Path("FILE").write_text(content if isinstance(content, str) else "")
        if isinstance(content, int):
            os.truncate("FILE", content)
        found[name] = capped(command.split())
    Path("FILE").unlink()
    Path("outcomes.json").write_text(json.dumps(found))
