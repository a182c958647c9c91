"""Each tuned kernel against its plain form, bit for bit."""

import importlib
import itertools
import os
import pkgutil
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from ranks import ROOT, environment
from scipy import sparse
from small_runs import CHOCO, SMALL, untimed, words

import pcode
from pcode import kernels
from pcode.kernels import compiler as compiling
from pcode.kernels import dense, dispatch, entries, mixing, quantizers, selection, sorting
from pcode.kernels.compiler import compiler
from pcode.problems import losses

SHAPES = [(3, 1), (4, 33), (1, 650), (2, 9001), (0, 5)]
ODD = [float("nan"), float("inf"), -float("inf"), -0.0, 1e-42]
BY_AUTOGRAD = SMALL | CHOCO | {"arch": "mlp", "mlp_hidden": 4}  # Dense networks would load numba at once.
KERNELS = {
    value
    for module in pkgutil.iter_modules(kernels.__path__)
    if module.name != "native"
    for value in vars(importlib.import_module(f"pcode.kernels.{module.name}")).values()
    if isinstance(value, dispatch.Kernel)
}


def rows_of(kind, shape, dtype):
    v = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(shape[1]))
    if kind == "odd":
        v.view(-1)[::7] = torch.tensor(ODD, dtype=dtype).repeat(v.numel())[: len(v.view(-1)[::7])]
    return {"ties": v.round(), "zeros": 0 * v}.get(kind, v)


def calls(v):
    """Each kernel, with arguments made from these rows."""
    (height, width), random, other = v.shape, np.random.default_rng(0), rows_of("normal", v.shape, v.dtype).flip(1)
    sizes = [width] if width == 1 else [width // 3, width - width // 3]
    for share in (0, 0.1, 0.5, 1):
        quota = selection.Quota(sizes, [max(1, int(share * size)) for size in sizes])
        yield selection.top_k, v, None, quota
        yield selection.top_k, v, other, quota
        yield selection.approach, other, v, quota
        for rows in (None, np.arange(height)[::-1].copy()):
            yield selection.add_entries, other, selection.top_k.plain(v, None, quota), quota, 0.3, rows
    yield selection.take_rows, v, np.arange(height)[::2]
    matrix = mixing.SparseMatrix(sparse.csr_array(random.normal(size=(5, height)).round()) / 3)
    yield mixing.product, v, matrix
    yield mixing.add_product, torch.ones(5, width, dtype=v.dtype), v, matrix, 0.3
    yield mixing.add_at, other, torch.arange(height) // 2, v
    yield mixing.small_products, torch.stack([v, other]), torch.stack([other, v]).mT
    yield sorting.sort, v, 0
    yield sorting.sort, v, 1
    if height:
        yield mixing.ordered_sum, v
        yield mixing.ordered_sum, torch.cat([v, other]), 2
    target, norms = torch.cat([other, other], dim=1), v.norm(dim=1, keepdim=True)
    yield quantizers.add_signs, target, v, 1, v.abs().sum(dim=1, keepdim=True)
    drawn = random.integers(-(2**15), 2**15, (height, width + 1), dtype=np.int16)
    yield quantizers.add_rounded, target, v, 1, norms, drawn, 15, 20.0
    yield entries.cast, v.nan_to_num(0, 0, 0), torch.int16
    yield entries.difference, v, other, slice(0, 20)
    yield entries.is_negative, v
    yield entries.pack_bits, (v < 0).to(torch.uint8)
    yield entries.unpack_bits, entries.pack_bits.plain((v < 0).to(torch.uint8))
    rows = random.integers(9, size=(height, 4))
    pixels, scales = random.integers(256, size=(9, 3, 2, 2), dtype=np.uint8), np.float32([0.1, 0.2, 0.3])
    yield entries.normalised_pixels, pixels, rows.ravel(), scales, -scales


def outcome(function, arguments):
    """What it returns, and what becomes of its arguments."""
    arrays = (torch.Tensor, np.ndarray)
    own = [a.clone() if torch.is_tensor(a) else a.copy() if isinstance(a, arrays) else a for a in arguments]
    with np.errstate(all="ignore"):
        return [function(*own), *(a for a in own if isinstance(a, arrays))]


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setattr(compiler, "is_on", True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["normal", "ties", "zeros", "odd"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_tuned_forms_equal_plain_ones(shape, kind, dtype, native):
    for kernel, *arguments in calls(rows_of(kind, shape, dtype)):
        found, expected = outcome(kernel, arguments), outcome(kernel.plain, arguments)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=kernel.__name__)
    assert compiler.is_on  # or a loop has failed to compile, and its plain form was compared with itself


def test_the_sorting_network_sorts_any_number_of_rows():
    for count in range(1, sorting.LONGEST_NETWORK + 2):
        v = rows_of("odd", (count, 500), torch.float32)
        torch.testing.assert_close(sorting.sort(v, 0), v.sort(dim=0).values, rtol=0, atol=0, equal_nan=True)


def test_every_tuned_form_is_compared():
    reached = {kernel for kernel, *rest in calls(torch.ones(4, 33)) if not kernel._applies or kernel._applies(*rest)}
    assert KERNELS - reached == {entries.fresh_like}  # which has no values


@pytest.mark.parametrize("comm_op", ["compress_top_k", "sign", "quantize_qsgd"])
def test_the_moment_of_loading_changes_no_bit(comm_op, monkeypatch):
    flags = BY_AUTOGRAD | {"comm_op": comm_op, "quantize_level": 4}
    monkeypatch.setattr(compiling, "WORTH_LOADING", float("inf"))
    monkeypatch.setattr(compiler, "is_on", False)
    plain = pcode.run(**flags)
    monkeypatch.setattr(compiler, "is_on", True)
    native = pcode.run(**flags)
    assert native.parameters.equal(plain.parameters) and untimed(native.metrics).equals(untimed(plain.metrics))


@pytest.mark.parametrize("fault", ["cannot be imported", "is switched off"])
def test_a_run_finishes_by_the_plain_forms_if_numba(fault, monkeypatch, caplog):
    expected, broken = pcode.run(**SMALL | CHOCO), compiling.Compiler()
    broken.expect(60)
    for module in (dense, dispatch, entries, mixing, quantizers, selection):
        monkeypatch.setattr(module, "compiler", broken)
    monkeypatch.setattr(dense, "is_available", dense.is_available.__wrapped__)
    if fault == "is switched off":
        monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    else:
        monkeypatch.setitem(sys.modules, "numba", None)
    torch.testing.assert_close(pcode.run(**SMALL | CHOCO).parameters, expected.parameters)
    assert caplog.text.count("numba cannot be used") == 1


def in_new_process(script, **options):
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False, **options)
    assert ended.returncode == 0, ended.stderr


def test_a_short_command_waits_for_no_compiler(tmp_path):
    arguments = words(BY_AUTOGRAD | {"num_iterations": 1, "eval_n_points": 1, "out": tmp_path})
    script = f"import sys, pcode.cli; assert pcode.cli.main({arguments}) == 0; assert 'numba' not in sys.modules"
    in_new_process(script, env=environment())


NATIVE = "from pcode.kernels.compiler import compiler\ncompiler.is_on = True\n"


@pytest.mark.slow
def test_a_read_only_install_compiles_in_memory(tmp_path):
    shutil.copytree(ROOT / "pcode", tmp_path / "pcode", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "pcode/kernels/native/__pycache__").touch()  # a file in a folder's place stops even root
    script = f"{NATIVE}import pcode; assert pcode.run(**{SMALL | CHOCO}).status == 'finished' and compiler.seconds"
    in_new_process(script, cwd=tmp_path, env=environment() | {"HOME": os.devnull, "XDG_CACHE_HOME": os.devnull})
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.slow
def test_many_ranks_may_find_the_cache_empty(tmp_path, monkeypatch):
    (tmp_path / "native.py").write_text(NATIVE)
    expected = pcode.run(**SMALL | CHOCO)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    found = pcode.run(**SMALL | CHOCO, plugin=tmp_path / "native.py", processes=4)
    assert found.parameters.equal(expected.parameters) and list(tmp_path.rglob("*.nbi"))


def mean_loss(x, layers, inputs, targets, loss):
    activations = {dense.RELU: torch.relu, dense.SIGMOID: torch.sigmoid, dense.TANH: torch.tanh}
    for layer in layers:
        inputs = inputs @ x[layer.weight : layer.bias].view(layer.outputs, -1).T + x[layer.bias :][: layer.outputs]
        inputs = activations.get(layer.activation, lambda z: z)(inputs)
    return loss(inputs, targets), loss.top_scores(inputs.T[None], targets[None])["top1"].double().mean()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", ["dense", "sparse", "bytes"])
@pytest.mark.parametrize("size", [1, 17, 150])
@pytest.mark.parametrize(
    ("widths", "activation", "loss"),
    [
        ([64, 10], 0, losses.CrossEntropy()),
        ([123, 1], 0, losses.Logistic()),
        ([5, 1], 0, losses.SquaredError()),
        ([20, 7, 3], dense.SIGMOID, losses.CrossEntropy()),
        ([20, 33, 17, 4], dense.TANH, losses.Sigmoid()),
        ([9, 18, 1], dense.RELU, losses.Logistic()),
    ],
)
def test_the_dense_kernel_equals_autograd_and_treats_each_row_alone(widths, activation, loss, size, form, dtype):
    random, layers, width = np.random.default_rng(0), [], 0
    for depth, (inputs, outputs) in enumerate(itertools.pairwise(widths), 2):
        layers.append(dense.Layer(outputs, inputs, width, width + inputs * outputs, activation * (depth < len(widths))))
        width += (inputs + 1) * outputs
    inputs, targets = random.normal(size=(200, widths[0])).round(), random.integers(max(2, widths[-1]), size=200)
    inputs = abs(inputs) if form == "bytes" else inputs
    make = dense.Table.quickest if form == "bytes" else dense.Table.of
    table = make(inputs if form == "dense" else sparse.csr_array(inputs), loss.coded(targets), dtype)
    assert bool(len(table.small)) == (form == "bytes")
    kernel, x = dense.DenseKernel(layers, loss.code, dtype), (random.normal(size=(13, width)) / 3).astype(dtype)
    batch = (
        table,
        random.integers(200, size=(1, size)),
        np.array([size]),
    )
    out, alone, scores = np.empty_like(x), np.empty_like(x), np.zeros((13, 3))
    kernel(x, out, scores, *batch, np.array([[0, 0, 13, 1]]))
    kernel(x, alone, None, *batch, np.array([[0, 11, 1, 1]]))
    row = torch.tensor(x[11], dtype=torch.float64, requires_grad=True)
    value, top1 = mean_loss(row, layers, torch.tensor(inputs[batch[1][0]]), torch.tensor(targets[batch[1][0]]), loss)
    close = {"rtol": 50 * np.finfo(dtype).eps, "atol": 20 * np.finfo(dtype).eps}
    np.testing.assert_allclose(out[11], torch.autograd.grad(value, row)[0], **close)
    np.testing.assert_allclose(scores[11, :2] / size, [value.item(), top1.item()], **close)
    assert (out[11] == alone[11]).all()
