"""What each compressor computes, and what it costs."""

import numpy as np
import pytest
import torch

import pcode
from pcode.compression import compressors
from pcode.compression.build import build_codec
from pcode.compression.random_k import random_places
from pcode.errors import InputError
from pcode.parameters import FLAGS
from pcode.randomness import Draws, Key
from pcode.rows import Layout

MODEL = Layout([(40, 25), (40,)])


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def draws_for(v):
    return Draws(Key.from_seed(1), np.arange(len(v)))


def decoded(codec, message, like):
    target = torch.zeros_like(like)
    codec.add(target, message)
    return target


def compress(name, v, shapes=None, **flags):
    codec = build_codec(name, flags, Layout(shapes or [v.shape[1:]]), v)
    return decoded(codec, codec.encode(v.flatten(1), draws_for(v)), v.flatten(1)).view(v.shape)


@pytest.mark.parametrize(
    ("name", "flags", "bits"),
    [
        (None, {}, lambda f: 1040 * f),
        ("compress_top_k", {"compress_ratio": 0.9}, lambda f: 104 * (f + 32)),
        ("compress_top_k", {"compress_k": 50}, lambda f: 90 * (f + 32)),
        ("compress_top_k", {"compress_k": 50, "compress_whole_model": True}, lambda f: 50 * (f + 32)),
        ("compress_top_k", {"compress_ratio": 0.9, "compact_indices": True}, lambda f: 100 * (f + 10) + 4 * (f + 6)),
        ("compress_random_k", {"compress_ratio": 0.9}, lambda f: 104 * (f + 32)),
        ("compress_random_k", {"compress_ratio": 0.9, "compact_indices": True}, lambda f: 104 * f),
        ("compress_top_k+sign", {"compress_ratio": 0.9}, lambda f: 104 * 33 + 2 * f),
        (
            "compress_random_k+quantize",
            {"compress_k": 7, "quantize_level": 2, "compact_indices": True},
            lambda f: 42 + 2 * f,
        ),
        ("sign", {}, lambda f: 1040 + 2 * f),
        ("sign", {"compress_whole_model": True}, lambda f: 1040 + f),
        ("quantize_qsgd", {"quantize_level": 4}, lambda f: 1040 * 5 + 2 * f),
        ("quantize_qsgd", {"quantize_level": 32}, lambda f: 1040 * f),
        ("float16", {}, lambda f: 1040 * 16),
        ("bfloat16", {}, lambda f: 1040 * 16),
        ("natural", {}, lambda f: 1040 * {32: 9, 64: 12}[f]),
        ("low_rank", {"compress_rank": 2}, lambda f: (2 * 65 + 40) * f),
        ("low_rank", {"compress_rank": 16}, lambda f: 1040 * f),
    ],
)
def test_message_sizes(name, flags, bits):
    for dtype in (torch.float32, torch.float64):
        codec = build_codec(name, flags, MODEL, torch.empty(0, dtype=dtype))
        assert codec.n_bytes == -(-bits(8 * dtype.itemsize) // 8)


@pytest.mark.parametrize(
    ("name", "flags", "wire"),
    [
        ("compress_top_k", {"compress_k": 2}, "000000c0 00008040 01000000 04000000"),
        ("compress_top_k", {"compress_k": 2, "compact_indices": True}, "000000c0 00008040 21"),
        ("sign", {}, "0000c03f 0a"),
    ],
)
def test_the_documented_bytes(name, flags, wire):
    v = torch.tensor([[1, -2, 0, -0.5, 4]])
    codec = build_codec(name, flags, Layout([(5,)]), v)
    assert codec.pack(codec.encode(v, draws_for(v))).numpy().tobytes() == bytes.fromhex(wire)


@pytest.mark.parametrize("size", [10, 9001, 40_000])
@pytest.mark.parametrize("ratio", [0.3, 0.9, 0.99])
def test_top_k_is_exact_and_prefers_the_first_of_equals(size, ratio):
    v = normal(4, size).float()
    v[1], v[2] = v[1].round(), 1
    v[3, :: size // 1024 | 1] *= 100  # misleads the sample
    k = max(1, round(size * (1 - ratio) - 0.49))
    places = v.abs().sort(dim=1, descending=True, stable=True).indices[:, :k]
    expected = torch.zeros_like(v).scatter(1, places, v.gather(1, places))
    assert torch.equal(compress("compress_top_k", v, compress_ratio=ratio), expected)


@pytest.mark.parametrize(("size", "k", "nodes"), [(20, 5, 4000), (12_000, 300, 100), (12_000, 4000, 30)])
def test_random_places_are_distinct_and_uniform(size, k, nodes):
    places = random_places(Draws(Key.from_seed(0), np.arange(nodes)), size, k)
    assert (np.diff(np.sort(places), axis=1) > 0).all()
    counts, expected = np.bincount(places.ravel() * 20 // size), nodes * k / 20
    assert np.abs(counts - expected).max() < 4 * expected**0.5
    assert np.array_equal(random_places(Draws(Key.from_seed(0), np.array([2, 7])), size, k), places[[2, 7]])


def test_random_k_is_scaled_only_under_its_other_name(caplog):
    v = normal(3, 50)
    plain = compress("compress_random_k", v, compress_k=10, is_biased=False)
    assert torch.equal(plain[plain != 0], v[plain != 0])
    assert torch.equal(compress("unbiased_random_k", v, compress_k=10), 5 * plain)
    assert "stays unscaled" in caplog.text and "no contraction here" in caplog.text


@pytest.mark.parametrize("comm_op", ["compress_random_k", "compress_random_k+quantize_qsgd"])
@pytest.mark.parametrize("given", [{}, {"is_biased": True}, {"is_biased": False}])
def test_random_k_mentions_is_biased_only_to_a_user_who_gave_it_as_false(comm_op, given, caplog):
    flags = {"data": "quadratic", "data_dim": 4, "arch": "least_squares", "n_nodes": 2, "num_iterations": 1}
    pcode.run(**flags, optimizer="parallel_choco_v", comm_op=comm_op, compress_k=2, quantize_level=8, **given)
    assert ("stays unscaled" in caplog.text) == (given == {"is_biased": False})


def test_signs_of_the_top_k():
    v = torch.tensor([[1.0, -4, 0.5, 2]])
    assert compress("compress_top_k+sign", v, compress_k=2).tolist() == [[0, -3, 0, 3]]


def test_whole_model_picks_across_tensors():
    v, shapes = torch.tensor([[4.0, 3, 2, 1]]), [(2,), (2,)]
    assert compress("compress_top_k", v, shapes, compress_ratio=0.5).tolist() == [[4, 0, 2, 0]]
    assert compress("compress_top_k", v, shapes, compress_ratio=0.5, compress_whole_model=True).tolist() == [
        [4, 3, 0, 0]
    ]


def test_qsgd_rounds_to_a_neighbouring_level(caplog):
    v = normal(50, 30)
    step = v.norm(dim=1, keepdim=True) / 3
    levels = compress("quantize_qsgd", v, quantize_level=2) / step
    assert torch.allclose(levels, levels.round()) and (levels - v / step).abs().max() < 1
    assert "no contraction" in caplog.text
    shrunk = compress("quantize_qsgd", v, quantize_level=2, is_biased=True) / step
    assert torch.allclose(shrunk * (1 + 30**0.5 / 3), levels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_natural_rounds_to_the_two_nearest_powers(dtype):
    result = compress("natural", torch.tensor([[2.5, -0.875, 4]], dtype=dtype).repeat(4000, 1))
    assert [column.unique().tolist() for column in result.T] == [[2, 4], [-1, -0.5], [4]]
    assert (result.abs() == torch.tensor([4, 1, 4])).double().mean(dim=0).tolist() == pytest.approx(
        [0.25, 0.75, 1], abs=0.03
    )


def test_half_precision():
    v = torch.tensor([[1 + 2**-10, 1 + 2**-7, -(2.0**20)]], dtype=torch.float64)
    assert compress("float16", v).tolist() == [[1 + 2**-10, 1 + 2**-7, -65504]]
    assert compress("bfloat16", v).tolist() == [[1, 1 + 2**-7, -(2**20)]]


@pytest.mark.parametrize("shape", [(30, 12), (12, 30), (90, 70)])
def test_low_rank_recovers_matrices_of_that_rank_or_less(shape):
    v = normal(3, shape[0], 3) @ normal(3, 3, shape[1], seed=1)
    v[1], v[2] = 0, torch.outer(v[2, :, 0], v[2, 0])
    v[1, 4, 5] = 2
    assert torch.allclose(compress("low_rank", v, compress_rank=3), v, atol=1e-10)


def test_power_steps_approach_the_best_low_rank_matrix():
    v = normal(5, 40, 20) * 0.7 ** torch.arange(20)
    best = torch.linalg.svdvals(v)[:, 2:].square().sum()
    errors = [(compress("low_rank", v, compress_rank=2, power_steps=s) - v).square().sum() / best for s in (1, 2, 15)]
    assert errors[0] > errors[1] > errors[2] == pytest.approx(1, abs=1e-3)


def test_low_rank_says_when_it_has_nothing_to_compress(caplog):
    v = normal(2, 30)
    assert torch.equal(compress("low_rank", v), v)
    assert "sent whole" in caplog.text


@pytest.mark.parametrize("name", ["compress_top_k", "compress_random_k", "compress_random_k+natural"])
def test_other_values_at_the_same_positions(name):
    v, other = normal(4, MODEL.width), 2 ** normal(4, MODEL.width, seed=1).round()
    codec = build_codec(name, {"compress_ratio": 0.8, "compact_indices": True}, MODEL, v)
    message = codec.encode(v, draws_for(v))
    mask = codec.kept(message)
    assert codec.is_sparsifier
    assert torch.equal(mask, decoded(codec, message, v) != 0)
    reply = codec.unpack(codec.pack(codec.encode_at(other[1:], message[1:])), message[1:].draws)
    assert torch.equal(decoded(codec, reply, v[1:]), (other * mask)[1:])


@pytest.mark.parametrize("name", [None, "sign", "low_rank", "unbiased_random_k"])
def test_compressors_that_stand_for_every_entry_are_no_sparsifiers(name):
    v = normal(2, MODEL.width)
    codec = build_codec(name, {"compress_ratio": 0.5}, MODEL, v)
    assert not codec.is_sparsifier
    assert codec.kept(codec.encode(v, draws_for(v))).double().mean() == (0.5 if name == "unbiased_random_k" else 1)


@pytest.mark.parametrize("size", [30, 5000])
def test_adding_to_some_rows(size):
    v, target = normal(2, size), torch.zeros(4, size, dtype=torch.float64)
    codec = build_codec("sign", {}, Layout([(size,)]), v)
    codec.add(target, codec.encode(v, draws_for(v)), 2, np.array([1, 3]))
    assert torch.equal(target[[1, 3]], 2 * compress("sign", v)) and not target[[0, 2]].any()


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("compress_top_k", {}, "needs --compress_ratio"),
        ("compress_top_k", {"compress_ratio": 0.5, "compress_k": 3}, "Leave one unset"),
        ("quantize_qsgd", {}, "needs --quantize_level"),
        ("sign+natural", {}, "A must be a sparsifier"),
        ("compress_top_k+compress_random_k", {"compress_k": 3}, "B must be a quantizer"),
        ("compress_top_k+low_rank", {"compress_k": 3}, "B must be a quantizer"),
        ("compress_top_k+sing", {"compress_k": 3}, "Did you mean sign"),
        ("topk", {}, "compress_top_k"),
    ],
)
def test_refusals(name, flags, message):
    with pytest.raises(InputError, match=message):
        build_codec(name, flags, MODEL, torch.empty(0))


def test_every_argument_is_a_flag_and_a_pair_takes_those_of_both():
    assert {flag for name in compressors for flag in compressors.settings_of(name)} <= set(FLAGS)
    assert {"compress_k", "quantize_level"} <= set(compressors.settings_of("compress_top_k+quantize"))


@pytest.mark.parametrize("compact", [False, True])
def test_indices_are_exact_where_float32_would_round_them(compact):
    size, places = 2**24 + 8, [3, 2**24 + 1, 2**24 + 3, 2**24 + 7]
    v = torch.zeros(1, size)
    v[0, places] = torch.tensor([1.0, -2.0, 3.0, -4.0])
    codec = build_codec("compress_top_k", {"compress_k": 4, "compact_indices": compact}, Layout([(size,)]), v)
    arrived = codec.unpack(codec.pack(codec.encode(v, draws_for(v))), draws_for(v))
    assert arrived.parts[0]["indices"].tolist() == [places] and decoded(codec, arrived, v).equal(v)
