"""What is refused, what is warned of, and what each method declares."""

from pathlib import Path

import networkx as nx
import pytest
import torch
from cases import solve
from live_runs import DUAL, HYBRID, RING6, TOP_HALF, after, scattered
from reference_pages import catalogue_page

import pcode
from pcode.network.codes import Lattice
from pcode.registry import is_built_in

ROOT = Path(__file__).parents[2]
NAMES = [name for name in pcode.algorithms if is_built_in(pcode.algorithms[name]) and name != "parameter_server"]


@pytest.mark.parametrize(
    ("name", "flags", "remedy"),
    [
        ("gt_hsgd", {"initial_batch_num": None}, "--initial_batch_num"),
        ("docom_v", {"momentum_beta": None}, "--momentum_beta"),
        ("motef", {"momentum_beta": None}, "--momentum_beta"),
        ("ticopd", {**TOP_HALF, "edge_fraction": 0.5, "shared_mask": True}, "--one_edge"),
        ("ticopd", {"link_failure": 0.1, "edge_fraction": 0}, "--edge_fraction"),
        ("swarm_sgd", {"side_length": 0.1, "quantize_level": 100}, "power of 2"),
        ("swarm_sgd", {"quantize_level": 16}, "no effect. Set --side_length"),
        ("swarm_sgd", {"quantize_bits": 4}, "no effect. Set --side_length"),
        ("beer_v", {"gamma_decay": 2}, "no effect. Set --lr_change_epochs"),
        ("sgd", {"turn_on_local_step_from": 1}, "no effect. Set --local_step"),
        ("dimix", {"tau": 3}, "no effect. Set --nu"),
        ("docom_v", {"beta_decay": 2}, "no effect. Set --beta_change_epochs"),
        ("fsppd_ef", {"is_biased": True}, "no effect. Set --quantize_bits"),
        ("ticopd", {"random_lap": False}, "no effect. Set --edge_fraction"),
        ("ticopd", {"use_compressor_buffer": True}, "no effect. Set --edge_fraction"),
        ("lead", {"alpha": 2}, "at most 1"),
        ("fsppd_ef", {"omega": 2}, "--omega"),
        ("dgc", {**TOP_HALF, "mask_momentum": True, "local_optimizer": "adam"}, "--local_optimizer sgd"),
        ("dgc", {"compress_warmup_values": [1.5]}, "--compress_warmup_values"),
        ("adam", {"local_adam_memory_treatment": "forget"}, "reset"),
        ("led", {"local_step": 2}, "adam"),
        ("beer_v", {"link_failure": 0.1}, "diging"),
        ("extra", {"graph_topology": "directed_ring"}, "push_pull"),
        ("dsgd", {"graph_topology": nx.DiGraph([*nx.cycle_graph(6, nx.DiGraph).edges, (0, 2)])}, "sgp"),
    ],
)
def test_a_mismatch_is_refused_with_what_would_work(name, flags, remedy):
    with pytest.raises(pcode.InputError, match=remedy):
        solve(RING6, 1, optimizer=name, **flags)


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("fspda", {**DUAL, "edge_fraction": 0}, "--edge_fraction is 0"),
        ("fspda", {"one_edge": True, "gamma": 0}, "--gamma is 0"),
        ("fspda", {"one_edge": True, **DUAL}, "γ/2 = 0.125"),
        ("fspda_storm", {"one_edge": True, "eta": 0}, "--eta is 0"),
        ("def_atc", {"gamma": 0}, "--gamma is 0"),
        ("dimix", {"alpha": 0}, "--alpha is 0"),
        ("di_cs", {"alpha": 0}, "--alpha is 0"),
        ("lead", {**TOP_HALF, "alpha": 0}, "--alpha is 0"),
        ("ticopd", {"theta": 1, "eta": 0.1, "gamma": 0.5}, "does not use --gamma"),
        ("ticopd", {"theta": 1, "eta": 0.1, "one_edge": True, "beta": 0.5}, "does not use --beta"),
        ("fsppd_ef", {"one_edge": True, **DUAL, "quantize_bits": 1}, "no contraction"),
        ("dgc", {"mask_momentum": True, "comm_op": "sign"}, "only with a sparsifier"),
        ("dgc", {**TOP_HALF, "compress_warmup_epochs": 2}, "no warm-up"),
        ("ef_sign_sgd", TOP_HALF, "does not use: --comm_op"),
        ("gt_hsgd", {**HYBRID, "compression_noise": 0.1}, "--compression_noise"),
    ],
)
def test_settings_that_do_nothing_are_pointed_out(name, flags, words, caplog):
    solve(RING6, 1, optimizer=name, **flags)
    assert words in caplog.text


@pytest.mark.parametrize("name", NAMES)
def test_declarations_and_a_lone_node(name):
    method = pcode.algorithms[name]
    assert method.sends and method.exact is not None and is_built_in(method)
    assert set(method.search_space) <= {"lr", *pcode.algorithms.settings_of(name)}
    alone = {"A": RING6["A"][:1], "b": RING6["b"][:1], "W": [[1.0]]}
    if name == "gossip_learning":
        with pytest.raises(pcode.InputError, match="Raise --n_nodes"):
            after(7, alone, optimizer=name)
        return
    for example in method.examples:
        # The model is a single tensor, which cannot be cut into fragments.
        flags = {key: value for key, value in example.items() if key not in ("graph_topology", "fragments")}
        if method.requires:  # It refuses least squares.
            assert (
                pcode.run(data="digits", optimizer=name, num_iterations=3, **flags).metrics.bits_transmitted.max() == 0
            )
            continue
        run = after(7, alone, optimizer=name, **flags)
        assert run.runs[0].total_bits() == 0 and run.x.isfinite().all() and run.x.any()


def test_the_lattice_code_recovers_what_is_near():
    lattice, v = Lattice(0.01, 16), scattered()
    offsets = torch.linspace(-0.074, 0.074, 8)
    assert (lattice.decode(lattice.encode(v), v + offsets) - v).abs().max() <= 0.005
    assert (lattice.decode(lattice.encode(v), v + 0.16) - v).abs().min() > 0.15
    assert Lattice(1, 4).encode(torch.tensor([0.5, 1.5, 2.5, -1.0])).tolist() == [0, 2, 2, 3]


def test_the_catalogue_is_current():
    page = (ROOT / "docs" / "algorithms.md").read_text(encoding="utf-8")
    assert page == catalogue_page(), "Run: make docs"
    assert all(f"`{name}`" in page for name in NAMES)
    assert "`--direction`" not in page  # This field receives the local optimizer, and is no flag.
