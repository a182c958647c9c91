"""Reference iterates, bits and times for shared capacity, churn and the methods for large models."""

import numpy as np
import pytest
from cases import run_case
from network_cases import NETWORKS, in_tensors

import pcode


def cases(kind):
    return pytest.mark.parametrize("case", NETWORKS[kind], ids=lambda case: case["name"])


def assert_matches(result, case):
    assert np.abs(result.parameters.numpy() - case["X"]).max() <= case["tol"]
    assert result.metrics.bits_transmitted.iloc[-1] == case["bits_transmitted"]


@cases("cases")
def test_iterates_and_bits(case):
    assert_matches(run_case(case, NETWORKS["problems"]), case)


@cases("tensor_cases")
def test_iterates_and_bits_of_a_model_with_several_tensors(case):
    given = NETWORKS["problems"][case["problem"]]
    fixed = {"true_gradient": True, "num_epochs": case["iterations"], "eval_n_points": 1, "dtype": "float64"}
    assert_matches(pcode.run(problem=in_tensors(given, given["shapes"]), **fixed, **case["flags"]), case)


@cases("clock_cases")
def test_times_and_bits(case):
    last = pcode.run(**case["flags"], skip_eval=True).metrics.iloc[-1]
    assert last.bits_transmitted == case["bits_transmitted"]
    assert last.simulated_time == pytest.approx(case["simulated_time"], abs=1e-9)
