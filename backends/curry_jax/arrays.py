"""JAX arrays and pytrees as the core sees them."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curry_core.handoff.triple import Triple
from curry_jax import private

WORDS = {
    "to_eval": "switch the model to evaluation (model.eval(), train=False or deterministic=True)",
    "to_train": "switch the model to training (model.train(), train=True or deterministic=False)",
    "dropout": "let the model's mode set deterministic=, and guard a hand-made mask with it",
    "transpose": "jnp.transpose or jnp.swapaxes",
    "causal": "give the attention a causal mask: make_causal_mask, is_causal=True or jnp.tril",
    "freeze": "give them optax.set_to_zero(), or leave them out of the differentiated parameters",
    "hold": "initialise the optimizer on the complete model",
    "average": "average the gradients with jax.lax.pmean, or take the mean of the loss over the devices",
}


def triple(array: Any) -> Triple:
    return Triple(tuple(array.shape), str(array.dtype))


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def plain(value: Any) -> Any:
    """Typed keys can't leave the device; their data can."""
    return jax.random.key_data(value) if is_key(value) else value


def to_numpy(array: Any) -> np.ndarray:
    values = np.asarray(plain(array))
    return values.astype(np.float32) if is_float(values) and values.dtype.itemsize < 4 else values


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Leaves with dotted names, less what only wraps them: argument numbers, `params`, and NNX's containers."""
    found = []
    for path, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        name = re.sub(r"^(\d+\.)*(states\.\d+\.|params\.)|\.(raw_)?value$", "", name)
        found.append((name or "params", leaf))
    return found


def device_index() -> Any:
    """Which replica is running, inside `pmap` or `shard_map`."""
    index: Any = np.int32(0)
    for name, size in private.named_axes().items():
        index = index * size + jax.lax.axis_index(name)
    return index


def everywhere(array: Any) -> Any:
    """An array whose sharding is part of its type can't be sliced freely."""
    sharding = getattr(jax.typeof(array), "sharding", None)
    explicit = sharding is not None and any(part is not None for part in sharding.spec)
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec())) if explicit else array  # type: ignore[union-attr]
