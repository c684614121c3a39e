"""A regression that trains without an error message, and has two faults."""

import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
inputs = rng.normal(size=(640, 8)).astype(np.float32)
targets = inputs.sum(1) / 3
params = {"hidden": rng.normal(size=(8, 32)) / 3, "out": rng.normal(size=(32, 1)) / 6}


def loss_fn(params: dict, x: jax.Array, y: jax.Array, key: jax.Array) -> jax.Array:
    hidden = jnp.tanh(x @ params["hidden"])
    hidden = hidden * jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
    return jnp.mean((hidden @ params["out"] - y) ** 2)


@jax.jit
def step(params: dict, x: jax.Array, y: jax.Array, key: jax.Array) -> dict:
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, jax.grad(loss_fn)(params, x, y, key))


key = jax.random.key(0)
for _epoch in range(100):
    for batch in rng.permutation(640).reshape(-1, 32):
        params = step(params, inputs[batch], targets[batch], key)
