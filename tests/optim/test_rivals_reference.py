"""The iterates of the rivals of the core methods, against stored ones."""

import numpy as np
import pytest
from cases import golden, run_case

RIVALS = golden("rivals")


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("case", RIVALS["cases"], ids=lambda case: case["name"])
def test_reference_iterates(case, dtype):
    x = run_case(case, RIVALS["problems"], dtype=dtype).parameters.numpy()
    assert np.abs(x - case["X"]).max() <= (case["tol"] if dtype == "float64" else 1e-4)
