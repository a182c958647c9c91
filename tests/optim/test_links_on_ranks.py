"""The shared checks, for the ways of sending on single links that no method's own examples reach."""

import pytest
import torch
from live_runs import DUAL, HALF_LINKS, WINDOWS
from ranks import on_ranks

import pcode
from pcode.experiments.check import SETTING

UNEVEN = {"graph_topology": "random", "lr_scaleup": True, "lr_scaleup_factor": "graph", "lr": 0.02}
CLOCK = {"bandwidth": 1e6, "latency": 0.01, "compute_time": 0.1, "compute_jitter": 0.2}
FAILING = {"link_failure": 0.3, "failure_length": 2}
SHARED = {"one_edge": True, "shared_mask": True, "theta": 0.5, "eta": 0.01, "compress_ratio": 0.8, "quantize_level": 6}
CASES = [
    ("fsppd_ef", {**HALF_LINKS, **DUAL, "eta": 0.002, "quantize_bits": 9, **UNEVEN, **CLOCK}),
    ("di_cs_gt", {**HALF_LINKS, **WINDOWS, "compact_indices": True, **UNEVEN}),
    ("diging", {"edge_fraction": 0.7, **FAILING, **CLOCK}),
    ("ticopd", {**SHARED, "comm_op": "compress_random_k+quantize_qsgd", "compact_indices": True, **FAILING}),
    ("dimix", {"edge_fraction": 0.5, "alpha": 0.1, "comm_op": "natural", "compression_noise": 0.001, **UNEVEN}),
    ("power_gossip", UNEVEN),
    ("relay_sgd", {**UNEVEN, **CLOCK}),
]


@pytest.mark.parametrize(("name", "flags"), CASES)
def test_shared_checks_on_rough_networks(name, flags):
    pcode.check_algorithm(name, **flags)


def finish(folders):
    return [pcode.run(resume=folder, num_iterations=24, on_cuda=False).parameters for folder in folders]


@pytest.mark.slow
def test_state_on_links_is_divided_anew_among_real_ranks(tmp_path):
    runs = {str(tmp_path / name): {**SETTING, **flags, "optimizer": name} for name, flags in CASES}
    for folder, flags in runs.items():
        pcode.run(**{**flags, "num_iterations": 11, "out": folder})
    for flags, resumed in zip(runs.values(), on_ranks(3, finish, list(runs))[0], strict=True):
        assert torch.equal(resumed, pcode.run(**flags).parameters), flags
