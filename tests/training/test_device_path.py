"""The code that CUDA tensors take, without a GPU.

Tensors on torch's "meta" device have no values. So a step fails there if it reads one back, or mixes in a CPU tensor.
"""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from runs import CHOCO, SMALL, untimed
from torch.overrides import TorchFunctionMode

import pcode
from pcode import rows
from pcode.build.assemble import assemble
from pcode.build.devices import hardware_for
from pcode.build.plan import make_plan
from pcode.compression.build import build_codec
from pcode.kernels import dispatch
from pcode.network import Network
from pcode.problems.engines import batched
from pcode.randomness import Draws, Key
from pcode.registry import is_built_in
from pcode.transport.base import Transport

META = torch.empty(0, device="meta")
# Values decide who sends in SPARQ-SGD, and whether PowerGossip draws a new vector.
ASK_THE_DEVICE = {"sparq_sgd", "power_gossip", "gt_saga"}  # the last fetches samples by their positions
METHODS = {
    pcode.algorithms[name]: name
    for name in pcode.algorithms
    if is_built_in(pcode.algorithms[name]) and pcode.algorithms[name].runner == "gossip"
}
COMPRESSORS = [name for name in pcode.compressors if is_built_in(pcode.compressors[name])]


@pytest.fixture
def on_meta(monkeypatch):
    monkeypatch.setattr(Network, "agree_on", lambda self, x: True)  # set-up may read values

    def build(flags):
        plan = make_plan(SMALL | flags)
        return assemble(plan, Transport(), replace(hardware_for(plan.settings, range(plan.topology.n)), like=META))

    with torch.no_grad():
        yield build


@pytest.mark.parametrize("name", METHODS.values())
def test_a_step_reads_nothing_back(name, on_meta):
    waited = False
    for example in pcode.algorithms[name].examples:
        run = on_meta({**example, "optimizer": name})
        try:
            for _ in range(3):
                run.advance()
        except RuntimeError as error:
            if name not in ASK_THE_DEVICE or "meta tensor" not in str(error):
                raise
            waited = True
    assert waited == (name in ASK_THE_DEVICE)


@pytest.mark.parametrize("flags", [{"arch": "mlp", "mlp_hidden": 8, "drop_rate": 0.2}, {"micro_batch_size": 5}])
def test_nor_does_a_step_by_autograd(flags, on_meta):
    run = on_meta(CHOCO | {"clip_grad_norm": 1, "gradient_noise": 0.1, "sam": True} | flags)
    run.advance()
    assert run.oracle.samples == 2 * 4 * 16


@pytest.mark.parametrize("name", COMPRESSORS)
def test_nor_does_a_message_between_ranks(name):
    flags = {"compress_ratio": 0.9, "quantize_level": 4, "compact_indices": True}
    codec = build_codec(name, flags, rows.Layout([(80, 64), (10,)]), META)
    x, draws = META.new_empty(2, codec.layout.width), Draws(Key.from_seed(0), torch.arange(2).numpy())
    packed = codec.pack(codec.encode(x, draws))
    codec.add(x, codec.unpack(packed, draws))
    assert packed.is_meta and packed.shape == (2, codec.n_bytes)


class CallCounter(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.calls += 1
        return function(*arguments, **keywords or {})


def test_kernels_of_a_small_dense_model_do_not_grow_with_the_nodes(on_meta):
    def calls(n):
        # The second batch is a full one on every node, so the two runs take like steps.
        run = on_meta(CHOCO | {"n_nodes": n, "batch_size": 2, "test_fraction": 0, "partition_data": "random"})
        run.advance()
        with CallCounter() as counter:
            run.advance()
        return counter.calls

    assert calls(300) == calls(4) > 0


@pytest.mark.parametrize("arch", ["logistic_regression", "binary_logistic", "linear_classification", "feedforward"])
@pytest.mark.parametrize("flags", [{}, {"true_gradient": True}])
def test_batched_nodes_give_the_values_and_scores_of_the_cpu(arch, flags, monkeypatch):
    flags = SMALL | {"arch": arch, "dtype": "float64", "num_iterations": 4, "gradient_noise": 1e-3, **flags}
    expected = pcode.run(**flags)
    monkeypatch.setattr(dispatch, "TUNED_DEVICES", set())
    monkeypatch.setattr(batched, "AT_ONCE", 3 * 16 * 100)  # so that the nodes go in several parts
    found = pcode.run(**flags)
    assert (found.parameters - expected.parameters).abs().max() < 1e-12
    pd.testing.assert_frame_equal(untimed(found.metrics), untimed(expected.metrics), rtol=1e-9)
