"""Iterates of other people's code, and the forms of methods that only their authors' code has."""

import re

import networkx as nx
import numpy as np
import pytest
import torch
from cases import golden, run_case
from reference_pages import CHECKED_AGAINST
from torch import nn

import pcode
from pcode.optim.gossip import power_gossip

PEERS = golden("peers")
# The "reference code" is that of ChocoSGD, DoCoM and FSPDA, whose authors proposed these methods.
BY_AUTHORS_OF_REFERENCE_CODE = {"parallel_choco", "parallel_choco_v", "docom_v", "fspda_storm", "fsppd_ef", "ticopd"}
OFFERED = {"relay_sgd_as_in_figures": {"relay_padding": True}, "d2_relaysgd": {"optimizer": "d2_w"}}
OFFERED |= {"qg_momentum_nesterov": {}}
AGREEING = [
    case | {"flags": case["flags"] | OFFERED.get(case["name"], {})}
    for kind in ("cases", "directed_cases", "other_forms")
    for case in PEERS[kind]
    if kind != "other_forms" or case["name"] in OFFERED
]


@pytest.mark.parametrize("case", AGREEING, ids=lambda case: case["name"])
def test_iterates(case):
    problem = PEERS["problems"][case["problem"]]
    graph = {"graph_topology": nx.DiGraph(map(tuple, problem["edges"]))} if "directed" in case["problem"] else {}
    assert np.abs(run_case(case, PEERS["problems"], **graph).parameters.numpy() - case["X"]).max() < case["tol"]


def whose_code(case):
    """Say whose code produced a case's iterates, or return None if they were worked out from the rule."""
    if case["source"] == "reference code":
        return "authors" if case["flags"]["optimizer"] in BY_AUTHORS_OF_REFERENCE_CODE else "third party"
    return next((whose for whose in CHECKED_AGAINST if case["source"].startswith(f"{whose}: ")), None)


def test_the_catalogue_claims_only_checks_that_are_made():
    """Each of these cases is run, here or in the tests of its file. One at the learning rate 0 checks only gossip."""
    cases = [case for case in (*AGREEING, *golden("core")["cases"], *golden("rivals")["cases"]) if case["flags"]["lr"]]
    authors = {case["flags"]["optimizer"] for case in cases if whose_code(case) == "authors"}
    others = {case["flags"]["optimizer"] for case in cases if whose_code(case) == "third party"}
    assert {"authors": authors, "third party": others - authors} == CHECKED_AGAINST


def test_no_docstring_claims_a_check_of_its_own():
    """Only the catalogue says which methods match other code, since its column is tested."""
    claim = re.compile(r"\b(equals?|match(es)?|agrees? with|checked against)\b[^.]*\bcode\b|iterates are theirs")
    forms = {form for name in pcode.algorithms for form in pcode.algorithms.forms(name)}
    assert not [form for form in forms if claim.search(form.__doc__ or "")]


@pytest.mark.parametrize(("rank", "steps", "first"), [(1, 1, True), (2, 1, False), (2, 3, True), (9, 2, False)])
def test_power_gossip_follows_its_rule(rank, steps, first, monkeypatch):
    rng, orthonormal, drawn = np.random.default_rng(0), power_gossip._orthonormal, []
    start, inputs, targets = rng.normal(size=(2, 15)), rng.normal(size=(2, 6, 4)), rng.normal(size=(2, 6, 3))
    monkeypatch.setattr(power_gossip, "_orthonormal", lambda *given: drawn.append(orthonormal(*given)) or drawn[-1])
    problem = pcode.Problem(nn.Linear(4, 3).double(), nn.MSELoss(), list(zip(inputs, targets, strict=True)))
    flags = {"gossip_rank": rank, "gossip_power_steps": steps, "gossip_first": first, "optimizer": "power_gossip"}
    flags |= {"graph_topology": np.array([[0.7, 0.3], [0.3, 0.7]]), "true_gradient": True, "num_epochs": 4, "lr": 0.1}
    ours = pcode.run(problem=problem, initial=start, dtype="float64", momentum_factor=0, weight_decay=0, **flags)

    w, b = start[:, :12].reshape(2, 3, 4).copy(), start[:, 12:].copy()
    v, done = torch.stack(drawn[0])[:, 0].numpy().T, 0
    for t in range(4):
        errors = (inputs @ w.swapaxes(1, 2) + b[:, None] - targets) / 9
        moves = 0.1 * errors.swapaxes(1, 2) @ inputs, 0.1 * errors.sum(axis=1)
        w, b = (w, b) if first else (w - moves[0], b - moves[1])
        for number in range(steps if t or not first else 0):
            d, basis = (w[1] - w[0]).T if done % 2 else w[1] - w[0], np.linalg.qr(v).Q
            v = d @ basis
            gain = 0.3 * (basis @ v.T if done % 2 else v @ basis.T)
            w, b, done = w + np.stack([gain, -gain]), b if number else flags["graph_topology"] @ b, done + 1
        w, b = (w - moves[0], b - moves[1]) if first else (w, b)
    assert np.allclose(ours.parameters, np.hstack([w.reshape(2, -1), b]), atol=1e-10)
