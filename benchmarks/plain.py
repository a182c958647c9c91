"""The workloads as a careful researcher writes them: a loop over nodes, with nothing wasted and nothing clever."""

import copy
import time
from collections.abc import Callable

import numpy as np
import torch
from timing import WARM_UP, Timer
from torch import nn
from workloads import random_images

import pcode
from pcode.problems.samples import Batch
from pcode.workers import Workers

CPU = torch.device("cpu")


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(step: Callable[[], object], steps: int, warm_up: int = WARM_UP) -> Timer:
    def timer() -> float:
        with Workers().running():
            for _ in range(warm_up):
                step()
            start = now()
            for _ in range(steps):
                step()
            return (now() - start) / steps

    return timer


def shards_of(data: str, n: int, **flags: object) -> list[Batch]:
    samples = pcode.datasets.build(data, {"data_dir": "./data/", "data_mirror": None, **flags}).train
    return [samples.take(rows) for rows in np.array_split(np.argsort(samples.labels, kind="stable"), n)]


def shards_of_a() -> list[tuple[np.ndarray, np.ndarray]]:
    shards = shards_of("digits", 16, test_fraction=0)
    return [(np.c_[pixels.flatten(1), np.ones(len(pixels))], np.where(d >= 5, 1.0, -1.0)) for pixels, d in shards]


def workload_a(steps: int) -> Timer:
    shards = shards_of_a()
    xs = [np.zeros(65) for _ in shards]

    def step() -> None:
        for i, (rows, y) in enumerate(shards):
            slope = -y / (1 + np.exp(y * (rows @ xs[i])))
            xs[i] = xs[i] - 0.1 * (rows.T @ slope / len(y) + 0.01 * xs[i])
        xs[:] = [(xs[i - 1] + xs[i] + xs[(i + 1) % 16]) / 3 for i in range(16)]

    return timed(step, steps)


def choco(
    model: nn.Module, shards: list[Batch], batch_size: int, absorb: Callable, gamma: float, device: torch.device
) -> Callable[[], None]:
    shards = [(inputs.to(device), targets.to(device)) for inputs, targets in shards]
    models = [copy.deepcopy(model).to(device) for _ in shards]
    optimizers = [torch.optim.SGD(each.parameters(), 0.01, momentum=0.9, weight_decay=1e-4) for each in models]
    xs = [[parameter.data for parameter in each.parameters()] for each in models]
    public = [[torch.zeros_like(x) for x in own] for own in xs]

    def step() -> None:
        for each, optimizer, (inputs, targets) in zip(models, optimizers, shards, strict=True):
            rows = torch.randint(len(targets), (batch_size,), device=device)
            optimizer.zero_grad()
            nn.functional.cross_entropy(each(inputs[rows]), targets[rows]).backward()
            optimizer.step()
        for own, copies in zip(xs, public, strict=True):
            for x, hat in zip(own, copies, strict=True):
                absorb(hat.view(-1), (x - hat).view(-1))
        for i, own in enumerate(xs):
            for x, left, hat, right in zip(own, public[i - 1], public[i], public[(i + 1) % len(xs)], strict=True):
                x += gamma * ((left + hat + right) / 3 - hat)

    return step


def workload_b(batch_size: int, steps: int, device: torch.device = CPU) -> Timer:
    def top_tenth(hat: torch.Tensor, drift: torch.Tensor) -> None:
        places = torch.topk(drift.abs(), max(1, len(drift) // 10), sorted=False).indices
        hat[places] += drift[places]

    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.Sigmoid(), nn.Linear(100, 10))
    if device == CPU:
        shards = shards_of("fashion_mnist", 10)
    else:  # a GPU's machine need not have the data set
        shards = shards_of("random_images", 10, n_nodes=10, image_size=28, channels=1, batch_size=batch_size)
    return timed(choco(model, shards, batch_size, top_tenth, 0.3, device), steps)


def workload_c(steps: int, device: torch.device = CPU) -> Timer:
    def sign(hat: torch.Tensor, drift: torch.Tensor) -> None:
        scale = drift.abs().mean()
        hat += torch.where(drift < 0, -scale, scale)

    data = random_images(8)
    model = pcode.models.build("resnet20", {"data": data, "norm": "batch"})
    # pcode's own model asks for channels-last memory, which a plain script does not.
    model = nn.Sequential(*(layer for layer in model if type(layer).__name__ != "ChannelsLast"))
    shards = [data.train.take(rows) for rows in np.array_split(np.arange(len(data.train)), 8)]
    return timed(choco(model, shards, 32, sign, 0.45, device), steps, warm_up=1)


def products_of_b(steps: int) -> Timer:
    """The two large matrix products of each node's gradient at batch 256, and nothing else."""
    inputs, weights, slopes = torch.randn(256, 784), torch.randn(100, 784), torch.randn(256, 100)
    rooms = torch.empty(256, 100), torch.empty(100, 784)
    arrays = [tensor.numpy() for tensor in (inputs, weights, slopes, *rooms)]

    def by_torch() -> None:
        for _ in range(10):
            torch.mm(inputs, weights.T, out=rooms[0])
            torch.mm(slopes.T, inputs, out=rooms[1])

    def by_numpy() -> None:
        for _ in range(10):
            np.matmul(arrays[0], arrays[1].T, out=arrays[3])
            np.matmul(arrays[2].T, arrays[0], out=arrays[4])

    return lambda: min(timed(step, steps, warm_up=2)() for step in (by_torch, by_numpy))
