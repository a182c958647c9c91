"""Each tuned kernel against its plain torch form."""

import numpy as np
import pytest
import torch
from scipy import sparse

from pcode.kernels import entries, mixing, selection

SHAPES = [(3, 1), (4, 33), (1, 650), (2, 9001)]
ODD = [float("nan"), float("inf"), -float("inf"), -0.0, 1e-42]


def rows_of(kind, shape, dtype):
    v = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(shape[1]))
    if kind == "odd":
        v.view(-1)[::7] = torch.tensor(ODD, dtype=dtype).repeat(v.numel())[: len(v.view(-1)[::7])]
    return {"ties": v.round(), "zeros": 0 * v}.get(kind, v)


@pytest.fixture(params=["normal", "ties", "zeros", "odd"])
def kind(request):
    return request.param


@pytest.fixture(params=[(shape, dtype) for shape in SHAPES for dtype in (torch.float32, torch.float64)], ids=str)
def v(request, kind):
    return rows_of(kind, *request.param)


def assert_equal(found, expected, tolerance=0):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_selection(v):
    for k in {1, max(1, v.shape[1] // 10), max(1, v.shape[1] // 2), v.shape[1]}:
        places = selection.top_k(v, k)
        assert_equal(places, selection.top_k.plain(v, k))
        values, targets = selection.pick(v, places), [v.clone(), v.clone()]
        assert_equal(values, selection.pick.plain(v, places))
        selection.add_at(targets[0], places, values)
        selection.add_at.plain(targets[1], places, values)
        assert_equal(*targets)


def test_entries(v):
    assert_equal(entries.is_negative(v), entries.is_negative.plain(v))
    assert_equal(entries.cast(v.nan_to_num(0, 0, 0), torch.int16), v.nan_to_num(0, 0, 0).to(torch.int16))
    packed = entries.pack_bits((v < 0).to(torch.uint8))
    assert_equal(packed, entries.pack_bits.plain((v < 0).to(torch.uint8)))
    assert_equal(entries.unpack_bits(packed), entries.unpack_bits.plain(packed))


def test_mixing(v):
    weights = np.random.default_rng(0).normal(size=(5, len(v))).round(1)
    weights[1] = 0
    matrix, tolerance = mixing.SparseMatrix(sparse.csr_array(weights)), 16 * torch.finfo(v.dtype).eps
    assert_equal(mixing.product(v, matrix), mixing.product.plain(v, matrix), tolerance)
    x = torch.ones(5, v.shape[1], dtype=v.dtype)
    mixing.add_product(x, v, matrix, 0.3)
    assert_equal(x, 1 + 0.3 * mixing.product.plain(v, matrix), tolerance)
    assert_equal(mixing.ordered_sum(v), mixing.ordered_sum.plain(v))
