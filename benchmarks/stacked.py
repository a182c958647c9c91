"""A, B and Q as a skilled researcher would write them, with all nodes in one array: prints CPU seconds a step.

The Python of the peers' own environment runs it, as: stacked.py numpy|jax SHARDS.npz FLAGS_AS_JSON STEPS
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np

library, path, flags, steps = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # XLA has no switch for one thread
inputs, targets = np.load(path).values()
n, size, width = inputs.shape
lr, decay, momentum = flags["lr"], flags["weight_decay"], flags.get("momentum_factor", 0.9)
batch, gamma, is_a = flags.get("batch_size"), flags.get("consensus_stepsize"), flags["arch"] == "binary_logistic"
ring = sum(np.roll(np.eye(n, dtype=inputs.dtype), shift, axis=1) for shift in (-1, 0, 1)) / 3
pull = ring - np.eye(n, dtype=inputs.dtype)
rng, nodes = np.random.default_rng(0), np.arange(n)[:, None]
widths = [width, 100, 10] if flags["arch"] == "feedforward" else [width, 10]
shapes = [shape for fan_in, fan_out in itertools.pairwise(widths) for shape in ((fan_in, fan_out), (1, fan_out))]
xs = [np.zeros((n, width))] if is_a else [np.stack([rng.normal(0, 0.03, s).astype(np.float32)] * n) for s in shapes]


def with_numpy() -> Callable[[], np.ndarray]:
    hats, velocities = [np.zeros_like(x).reshape(n, -1) for x in xs], [np.zeros_like(x) for x in xs]

    def step_of_a() -> None:
        slope = -targets / (1 + np.exp(targets * (inputs @ xs[0][:, :, None])[:, :, 0]))
        xs[0] = ring @ (xs[0] - lr * ((slope[:, None] @ inputs)[:, 0] / size + decay * xs[0]))

    def gradients() -> list[np.ndarray]:
        rows = rng.integers(size, size=(n, batch))
        layers = [inputs[nodes, rows]]
        if len(xs) == 4:
            layers.append(1 / (1 + np.exp(-(layers[0] @ xs[0] + xs[1]))))
        z = layers[-1] @ xs[-2] + xs[-1]
        slope = np.exp(z - z.max(axis=2, keepdims=True))
        slope /= slope.sum(axis=2, keepdims=True)
        slope[nodes, np.arange(batch), targets[nodes, rows]] -= 1
        slopes = [slope / batch]
        if len(xs) == 4:
            slopes.insert(0, slopes[0] @ xs[2].mT * layers[1] * (1 - layers[1]))
        return [g for a, s in zip(layers, slopes, strict=True) for g in (a.mT @ s, s.sum(axis=1, keepdims=True))]

    def step_of_choco() -> None:
        for x, g, velocity, hat in zip(xs, gradients(), velocities, hats, strict=True):
            g += decay * x
            if momentum:
                velocity *= momentum
                g = np.add(velocity, g, out=velocity)
            x -= lr * g
            flat = x.reshape(n, -1)
            drift, k = flat - hat, max(1, hat.shape[1] // 10)
            places = np.argpartition(np.abs(drift), -k, axis=1)[:, -k:]
            hat[nodes, places] += drift[nodes, places]
            flat += (gamma * pull) @ hat

    def run() -> np.ndarray:
        for _ in range(steps):
            (step_of_a if is_a else step_of_choco)()
        return xs[0]

    return run


def with_jax() -> Callable[[], np.ndarray]:
    """With jit, vmap and scan."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", is_a)

    def loss(own: list, rows: jax.Array, labels: jax.Array) -> jax.Array:
        if is_a:
            return jnp.logaddexp(0, -labels * (rows @ own[0])).mean()
        hidden = jax.nn.sigmoid(rows @ own[0] + own[1]) if len(own) == 4 else rows
        return -jax.nn.log_softmax(hidden @ own[-2] + own[-1])[jnp.arange(batch), labels].mean()

    def choco(x: jax.Array, g: jax.Array, velocity: jax.Array, hat: jax.Array) -> tuple:
        velocity = momentum * velocity + g + decay * x
        flat = (x - lr * velocity).reshape(n, -1)
        places = jax.lax.top_k(jnp.abs(flat - hat), max(1, hat.shape[1] // 10))[1]
        hat = hat.at[nodes, places].set(flat[nodes, places])
        return (flat + gamma * pull @ hat).reshape(x.shape), velocity, hat

    @jax.jit
    def run(rows: jax.Array, labels: jax.Array) -> jax.Array:
        def step(state: tuple, key: jax.Array) -> tuple:
            if is_a:
                x, (g,) = state[0][0], jax.vmap(jax.grad(loss))(state[0], rows, labels)
                return ([ring @ (x - lr * (g + decay * x))], *state[1:]), None
            chosen = jax.random.randint(key, (n, batch), 0, size)
            gs = jax.vmap(jax.grad(loss))(state[0], rows[nodes, chosen], labels[nodes, chosen])
            return tuple(map(list, zip(*map(choco, state[0], gs, *state[1:]), strict=True))), None

        start = xs, [0 * x for x in xs], [0 * x.reshape(n, -1) for x in xs]
        return jax.lax.scan(step, start, jax.random.split(jax.random.key(0), steps))[0][0][0]

    data = jnp.asarray(inputs), jnp.asarray(targets)
    return lambda: np.asarray(run(*data))


steps = steps if library == "numpy" or len(xs) < 4 else 2  # its top-k takes a large share of a second on B
train = {"numpy": with_numpy, "jax": with_jax}[library]()
train()
began = time.process_time()
if not np.isfinite(train()).all():
    sys.exit(f"{library} diverged.")
print((time.process_time() - began) / steps)
