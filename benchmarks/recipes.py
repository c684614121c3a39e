"""Small seeded training runs, sick and healthy, that train the same way on both backends."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

import curry_train as curry


@dataclass(frozen=True)
class Recipe:
    depth: int = 3
    width: int = 48
    activation: str = "relu"
    gain: float = 1.0
    bias: float = 0.0
    biased_share: float = 1.0  # of the last hidden layer's channels
    optimizer: str = "adam"
    rate: float = 3e-3
    steps: int = 160
    batch: int = 64
    read_share: float = 1.0  # of the first hidden layer's channels
    halves: str = ""  # of the first layer: "copied" or "separate"
    second_input: float = 1.0  # how much it matters
    poison: tuple[int, float] | None = None  # a step, and the target there
    collapse_at: int | None = None  # from this step on, every sample is the same
    new_task_every: int | None = None
    seed: int = 0
    groups: dict = field(default_factory=dict)


HEALTHY = Recipe()
_TWO_GROUPS = {"a": (0, 24), "b": (24, 48)}
SICK = {
    "NAN": Recipe(poison=(57, np.nan)),
    "INF": Recipe(poison=(57, np.inf)),
    "VANISHING": Recipe(depth=11, activation="sigmoid", optimizer="sgd", rate=0.02, steps=30),
    "EXPLODING": Recipe(activation="none", depth=1, optimizer="sgd", rate=40.0, steps=12),
    "MISSING_NORMALISATION": Recipe(depth=8, gain=5, rate=1e-4, steps=10),
    "DEAD": Recipe(bias=-8, steps=30),
    "SATURATED": Recipe(activation="tanh", gain=25, steps=30),
    "STALLED": Recipe(optimizer="sgd", rate=1e-6),
    "OVERSTEPPING": Recipe(activation="tanh", rate=3.0, steps=30),
    "DEAD_CHANNELS": Recipe(bias=-50, biased_share=0.7, steps=30),
    "IGNORED_CHANNELS": Recipe(read_share=0.5, steps=30),
    "LEAKAGE": Recipe(halves="copied", groups=_TWO_GROUPS, steps=30, rate=3e-4),
    "NARROWING": Recipe(activation="tanh", optimizer="sgd", rate=0.02, collapse_at=60, steps=500),
    "LOSING_PLASTICITY": Recipe(rate=0.04, new_task_every=20, steps=700),
    "IGNORED_INPUT": Recipe(second_input=0, steps=300, rate=1e-2),
    "SOLE_RELIANCE": Recipe(second_input=0, steps=300, rate=1e-2),
}
TWINS = dict.fromkeys(SICK, HEALTHY) | {
    "LEAKAGE": replace(SICK["LEAKAGE"], halves="separate"),
    "IGNORED_INPUT": replace(SICK["IGNORED_INPUT"], second_input=1),
    "SOLE_RELIANCE": replace(SICK["SOLE_RELIANCE"], second_input=1),
}


def weights_of(recipe):
    rng = np.random.default_rng(recipe.seed)
    sizes = [16, *[recipe.width] * (recipe.depth - 1), 12]
    weights = [rng.normal(size=(a, b)) * recipe.gain / a**0.5 for a, b in pairwise(sizes)]
    biases = [np.zeros(size) for size in sizes[1:]]
    if recipe.bias:
        biases[-2][: int(recipe.biased_share * recipe.width)] = recipe.bias
    if recipe.halves == "copied":
        weights[0][:, 24:] = weights[0][:, :24]
    elif recipe.halves:
        weights[0][8:, :24] = weights[0][:8, 24:] = 0
    return [(w.astype("f"), b.astype("f")) for w, b in zip(weights, biases)]


def batches_of(recipe):
    rng = np.random.default_rng(recipe.seed + 1000)
    for step in range(1, recipe.steps + 1):
        if step == 1 or (recipe.new_task_every and step % recipe.new_task_every == 0):
            task = rng.normal(size=(16, 12)) / 3
        x = rng.normal(size=(recipe.batch, 16))
        if recipe.collapse_at and step >= recipe.collapse_at:
            x[:] = x[0]
        y = (x * np.repeat([1, recipe.second_input], 8)) @ task + 0.1 * rng.normal(size=(recipe.batch, 12))
        if recipe.poison and step == recipe.poison[0]:
            y[0, 0] = recipe.poison[1]
        yield x[:, :8].astype("f"), x[:, 8:].astype("f"), y.astype("f")


def _read_mask(recipe):
    return (np.arange(recipe.width) < recipe.read_share * recipe.width).astype("f")


def train_torch(recipe, watch=curry.watch, **watching):
    import torch

    activation = getattr(torch, recipe.activation, lambda x: x)
    mask = torch.from_numpy(_read_mask(recipe))

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(*w.shape) for w, _ in weights_of(recipe))
            for layer, (w, b) in zip(self.layers, weights_of(recipe)):
                layer.weight.data, layer.bias.data = torch.tensor(w.T.copy()), torch.tensor(b)

        def forward(self, image, audio):
            h = torch.cat([image, audio], 1)
            for index, layer in enumerate(self.layers[:-1]):
                h = activation(layer(h)) * (1 if index else mask)
            return self.layers[-1](h)

    model = Net()
    optimizer = (torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.SGD)(model.parameters(), recipe.rate)
    with watch(model, optimizer, groups={"layers.0": recipe.groups}, **watching) as run:
        for batch in batches_of(recipe):
            image, audio, y = map(torch.from_numpy, batch)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(image, audio), y).backward()
            optimizer.step()
    return run, [layer.weight.detach().numpy().T for layer in model.layers]


def train_jax(recipe, watch=curry.watch, **watching):
    import jax
    import jax.numpy as jnp
    import optax

    activation = getattr(jax.nn, recipe.activation, lambda x: x)
    params = {"layers": [{"kernel": jnp.asarray(w), "bias": jnp.asarray(b)} for w, b in weights_of(recipe)]}
    optimizer = getattr(optax, recipe.optimizer)(recipe.rate)

    def loss_fn(params, image, audio, y):
        h = jnp.concatenate([image, audio], 1)
        for index, layer in enumerate(params["layers"][:-1]):
            h = activation(h @ layer["kernel"] + layer["bias"]) * (1 if index else _read_mask(recipe))
        return jnp.mean((h @ params["layers"][-1]["kernel"] + params["layers"][-1]["bias"] - y) ** 2)

    @jax.jit
    def step(params, state, image, audio, y):
        loss, gradients = jax.value_and_grad(loss_fn)(params, image, audio, y)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    state = optimizer.init(params)
    with watch(groups={"layers.0": recipe.groups}, **watching) as run:
        step = run.wrap(step) if run else step
        for batch in batches_of(recipe):
            params, state, _ = step(params, state, *batch)
    return run, [np.asarray(layer["kernel"]) for layer in params["layers"]]


TRAINERS = {"torch": train_torch, "jax": train_jax}
