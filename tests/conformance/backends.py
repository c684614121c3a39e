"""One small classifier in each kind of model, with the same faults switched on by name."""

import numpy as np
import pytest

RNG = np.random.default_rng(0)
Y = RNG.integers(5, size=24)
X = (RNG.normal(size=(5, 8))[Y] + RNG.normal(size=(24, 8))).astype("f")


def _forward(fault, x, encoder, head, ops):
    if fault == "mixed":
        x = x.reshape(8, -1).T
    h = ops["relu"](encoder(x))
    if fault == "cut":
        h = ops["cut"](h)
    if fault == "dropout":
        h = ops["drop"](h)
    logits = head(h) * (60 if fault == "confident" else 1)
    if fault == "pooled":
        return logits.mean(0)
    return ops["softmax"](logits) if fault == "softmax" else logits


def on_torch(fault=None):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    ops = {
        "relu": torch.relu,
        "cut": torch.Tensor.detach,
        "drop": functional.dropout,
        "softmax": lambda x: x.softmax(-1),
    }

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = torch.nn.Linear(8, 16), torch.nn.Linear(16, 5)

        def forward(self, x):
            return _forward(fault, x, self.encoder, self.head, ops)

    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(
        (model.head if fault == "missed" else model).parameters(), 1e-9 if fault == "slow" else 3e-2
    )
    loss_fn = (lambda out, y: ((out[:, :1] - y) ** 2).mean()) if fault == "broadcast" else functional.cross_entropy
    return {
        "model": model,
        "optimizer": optimizer,
        "loss_fn": loss_fn,
        "dummy_batch": (torch.tensor(X), torch.tensor(Y)),
    }


def _jax_parts(fault):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    ops = {"relu": jax.nn.relu, "cut": jax.lax.stop_gradient, "softmax": jax.nn.softmax}
    ops["drop"] = lambda h: h * jax.random.bernoulli(jax.random.key(0), 0.5, h.shape)
    optimizer = optax.adam(1e-9 if fault == "slow" else 3e-2)
    if fault == "missed":
        optimizer = optax.masked(
            optimizer, lambda tree: jax.tree.map_with_path(lambda path, _: "head" in str(path), tree)
        )

    def loss_fn(out, y):
        return (
            ((out[:, :1] - y) ** 2).mean()
            if fault == "broadcast"
            else optax.softmax_cross_entropy_with_integer_labels(out, y).mean()
        )

    return jax, ops, {"optimizer": optimizer, "loss_fn": loss_fn, "dummy_batch": (X, Y)}


def on_nnx(fault=None):
    _, ops, parts = _jax_parts(fault)
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.encoder, self.head = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 5, rngs=rngs)

        def __call__(self, x):
            return _forward(fault, x, self.encoder, self.head, ops)

    model = Net(nnx.Rngs(0))
    return parts | {"model": model, "optimizer": nnx.Optimizer(model, parts["optimizer"], wrt=nnx.Param)}


def on_linen(fault=None):
    jax, ops, parts = _jax_parts(fault)
    from flax import linen
    from flax.training.train_state import TrainState

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return _forward(fault, x, linen.Dense(16, name="encoder"), linen.Dense(5, name="head"), ops)

    params = Net().init(jax.random.key(0), X)["params"]
    return parts | {"model": TrainState.create(apply_fn=Net().apply, params=params, tx=parts["optimizer"])}


def on_plain_jax(fault=None):
    _, ops, parts = _jax_parts(fault)
    rng = np.random.default_rng(1)
    params = {
        "encoder": {"w": rng.normal(size=(8, 16)).astype("f") / 3},
        "head": {"w": rng.normal(size=(16, 5)).astype("f") / 4},
    }

    def apply(params, x):
        return _forward(fault, x, lambda h: h @ params["encoder"]["w"], lambda h: h @ params["head"]["w"], ops)

    return parts | {"model": apply, "params": params}


BUILDERS = [on_torch, on_nnx, on_linen, on_plain_jax]
