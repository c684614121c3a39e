"""The benchmark's models, each with a batch. `python models.py BACKEND NAME STEPS DEVICE` trains one."""

import sys

import numpy as np

GPTS = {"gpt": (4, 128, 512, 8, 64), "gpt2": (12, 768, 50257, 2, 128)}  # layers, width, vocabulary, batch, length


def batch_for(name, rng):
    if name in GPTS:
        *_, vocabulary, batch, length = GPTS[name]
        tokens = rng.integers(vocabulary, size=(batch, length + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].copy()
    shape = {"mlp": (128, 256), "cnn": (32, 3, 32, 32), "deep": (32, 32)}[name]
    return rng.normal(size=shape).astype("f"), rng.integers(10, size=shape[0])


def torch_model(name):
    import torch
    from torch import nn

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + 0.02 * super().forward(x)

    class Attention(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

        def forward(self, x):
            heads = (part.unflatten(-1, (-1, 32)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
            return self.out(
                nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
            )

    torch.manual_seed(0)
    if name == "mlp":
        return nn.Sequential(*(m for _ in range(5) for m in (nn.Linear(256, 256), nn.ReLU())), nn.Linear(256, 10))
    if name == "deep":
        return nn.Sequential(
            *(Residual(nn.LayerNorm(32), nn.Linear(32, 32), nn.ReLU()) for _ in range(500)), nn.Linear(32, 10)
        )
    if name == "cnn":
        blocks = [
            m
            for a, b in ((3, 16), (16, 32), (32, 64))
            for m in (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
        ]
        return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(1024, 10))
    layers, width, vocabulary, *_ = GPTS[name]
    embed, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
    embed.weight = head.weight
    blocks = []
    for _ in range(layers):
        blocks.append(Residual(nn.LayerNorm(width), Attention(width)))
        blocks.append(
            Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        )
    return nn.Sequential(embed, *blocks, nn.LayerNorm(width), head)


def torch_loss(logits, labels):
    import torch

    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def torch_training(name, device="cpu"):
    import torch

    model = torch_model(name).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    rng = np.random.default_rng(0)
    batches = [tuple(torch.from_numpy(part).to(device) for part in batch_for(name, rng)) for _ in range(8)]

    def step(index, before_update=lambda: None):
        x, y = batches[index % 8]
        optimizer.zero_grad()
        torch_loss(model(x), y).backward()
        before_update()
        optimizer.step()

    return model, optimizer, batches[0], step


def jax_training(name):
    """The arguments for `run_preflight`, the jitted step, and what takes a step with it."""
    import jax
    import optax
    from flax import linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            if name in GPTS:
                layers, width, vocabulary, *_ = GPTS[name]
                mask, x = nn.make_causal_mask(x), (embed := nn.Embed(vocabulary, width))(x)
                for _ in range(layers):
                    x += nn.MultiHeadAttention(width // 32)(nn.LayerNorm()(x), mask=mask)
                    x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
                return embed.attend(nn.LayerNorm()(x))
            if name == "deep":
                for _ in range(100):  # XLA takes minutes over 500
                    x += 0.02 * nn.relu(nn.Dense(32)(nn.LayerNorm()(x)))
                return nn.Dense(10)(x)
            x = x.transpose(0, 2, 3, 1) if name == "cnn" else x
            for width in (16, 32, 64) if name == "cnn" else [256] * 5:
                x = nn.relu(nn.Conv(width, (3, 3), 2)(x) if name == "cnn" else nn.Dense(width)(x))
            return nn.Dense(10)(x.reshape(len(x), -1))

    rng, optimizer = np.random.default_rng(0), optax.adamw(3e-4)
    batches = [jax.device_put(batch_for(name, rng)) for _ in range(8)]
    params = jax.jit(Net().init)(jax.random.key(0), batches[0][0])
    state = [params, optimizer.init(params)]

    def loss_fn(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def update(params, moments, x, y):
        loss, gradients = jax.value_and_grad(lambda p: loss_fn(Net().apply(p, x), y))(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    def step(index, update=update):
        *state[:], loss = update(*state, *batches[index % 8])
        loss.block_until_ready()

    parts = {"model": Net(), "params": params, "optimizer": optimizer, "loss_fn": loss_fn, "dummy_batch": batches[0]}
    return parts, update, step


if __name__ == "__main__":
    backend, chosen, steps, place = sys.argv[1:]
    *_, take_step = torch_training(chosen, place) if backend == "torch" else jax_training(chosen)
    for number in range(int(steps)):
        take_step(number)
