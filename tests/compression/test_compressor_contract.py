"""What holds for every registered compressor."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pcode.compression import Compressor, compressors
from pcode.compression.build import build_codec
from pcode.compression.check import check_compressor
from pcode.compression.wire import DamagedMessage
from pcode.errors import InputError
from pcode.kernels import dispatch
from pcode.randomness import Draws, Key
from pcode.rows import Layout

USUAL = {"compress_ratio": 0.7, "quantize_level": 4}
CASES = [(name, {k: v for k, v in USUAL.items() if k in compressors.settings_of(name)}) for name in compressors] + [
    ("compress_top_k", {"compress_k": 5, "compact_indices": True}),
    ("compress_top_k", {"compress_ratio": 0.0}),
    ("compress_random_k", {"compress_ratio": 0.99, "compact_indices": True}),
    ("quantize_qsgd", {"quantize_level": 1, "is_biased": True}),
    *(("quantize_qsgd", {"quantize_bits": bits}) for bits in (7, 8, 15, 31, 32)),
    ("low_rank", {"compress_rank": 3, "power_steps": 2}),
    ("compress_top_k+quantize_qsgd", {"compress_ratio": 0.5, "quantize_level": 2}),
    ("compress_random_k+float16", {"compress_k": 20, "compact_indices": True}),
    ("unbiased_random_k+natural", {"compress_ratio": 0.4, "compact_indices": True}),
]
every_case = pytest.mark.parametrize(("name", "flags"), CASES, ids=[f"{n}{list(f.values())}" for n, f in CASES])
DRAWS = Draws(Key.from_seed(3), np.array([0, 1, 4]))


@every_case
def test_shared_check(name, flags):
    check_compressor(name, **flags)


@every_case
def test_torch_path_gives_the_values_of_the_numpy_path(name, flags, monkeypatch):
    layout = Layout([(141, 143), (1,), (9, 7)])
    v = torch.randn(3, layout.width, generator=torch.Generator().manual_seed(0))
    v[1] = v[1].round()

    def outcome():
        codec, target = build_codec(name, flags, layout, v), v.clone()
        packed = codec.pack(codec.encode(v, DRAWS))
        codec.add(target, codec.unpack(packed, DRAWS), 0.3)
        return packed, target

    with_numpy = outcome()
    monkeypatch.setattr(dispatch, "TUNED_DEVICES", set())
    assert all(map(torch.equal, outcome(), with_numpy))


@every_case
def test_values_of_a_diverged_run_still_make_a_message(name, flags):
    v = torch.tensor([[np.nan, 1, -2] * 21, [np.inf, -np.inf, 0] * 21, [3e38, -1e-44, 1] * 21])
    codec = build_codec(name, flags, Layout([(9, 7)]), v)
    packed = codec.pack(codec.encode(v, DRAWS))
    assert torch.equal(codec.pack(codec.unpack(packed, DRAWS)), packed)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    case=st.sampled_from(CASES),
    shapes=st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    edits=st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=20),
    extra=st.sampled_from([0, 0, 0, -1, 1]),
)
def test_damaged_bytes_are_refused_or_touch_only_their_own_row(case, shapes, dtype, edits, extra):
    v = torch.linspace(-1, 2, 3 * Layout(shapes).width, dtype=dtype).view(3, -1)
    codec = build_codec(*case, Layout(shapes), v)
    message = codec.encode(v, DRAWS)
    packed = codec.pack(message)
    for place, byte in edits:
        packed[1, place % codec.n_bytes] = byte
    try:
        arrived = codec.unpack(torch.nn.functional.pad(packed, (0, extra)), DRAWS)
    except DamagedMessage:
        assert extra or "_k" in case[0]
        return
    sent, received = torch.zeros_like(v), torch.zeros_like(v)
    codec.add(sent, message)
    codec.add(received, arrived)
    assert not extra
    assert torch.equal(received[[0, 2]], sent[[0, 2]])


class Halve(Compressor):
    """A sound compressor, which each class below breaks in one way."""

    def encode(self, v, draws):
        return {"values": v / 2}

    def decode(self, fields, size):
        return fields["values"]

    def quality(self, size):
        return 0.75


def broken(**members):
    return type("Broken", (Halve,), members)


def encoding(rule):
    return broken(encode=lambda self, v, draws: {"values": rule(v)})


@pytest.fixture
def check_class():
    def check(kind):
        compressors.register("mine")(kind)
        check_compressor("mine")

    yield check
    compressors.unregister("mine")


def test_a_users_compressor_passes_alone_and_after_a_sparsifier(check_class):
    check_class(Halve)
    check_compressor("compress_top_k+mine", compress_k=4)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (broken(unbiased=True), "declared unbiased"),
        (broken(quality=lambda self, size: 0.76), "quality promises"),
        (encoding(lambda v: v / 2 + 1e-9), r"C\(0\)"),
        (encoding(lambda v: v / v.abs().sum(dim=1, keepdim=True)), r"C\(0\)|NaN"),
        (encoding(lambda v: v.mul_(0.5)), "changes its input"),
        (encoding(lambda v: v * torch.rand_like(v)), "same draws"),
        (encoding(lambda v: v * (v.abs() >= v.abs().mean())), "other nodes"),
        (encoding(lambda v: v.float()), "unlike its input"),
        (encoding(lambda v: v[:1]), "row per node"),
        (
            broken(encode=lambda self, v, draws: {"c": v.to(torch.uint16)}, widths=lambda self, size: {"c": 12}),
            "int32 or int64",
        ),
        (encoding(lambda v: v[:, v[0] > 0]), "same shapes"),
        (broken(decode=lambda self, fields, size: fields["values"].mul_(2)), "decod"),
        (broken(add_decoded=lambda self, target, fields, scale: target.add_(fields["values"])), "add_decoded"),
        (
            broken(encode=lambda self, v, draws: {"values": v.int().abs()}, widths=lambda self, size: {"values": 3}),
            "does not fit its 3 bits",
        ),
        (
            broken(
                encode=lambda self, v, draws: {"values": v / 2, "secret": v},
                decode=lambda self, fields, size: fields["secret"],
                from_seed=lambda self, size, draws: {"secret": torch.zeros(len(draws.nodes), size)},
            ),
            "receivers decode other values",
        ),
    ],
)
def test_the_check_finds_faults(check_class, kind, message):
    with pytest.raises((AssertionError, InputError), match=message):
        check_class(kind)


def test_the_check_refuses_a_flag_that_would_be_ignored():
    with pytest.raises(InputError, match="Did you mean compress_ratio"):
        check_compressor("compress_top_k", compress_rato=0.5)
