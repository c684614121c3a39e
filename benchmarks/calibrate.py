"""How often each flag fires on seeded sick and healthy runs: `python calibrate.py fit`, or `held-out`.

Defaults are chosen on `fit`. The other half has other seeds, and so other shapes, rates and schedules.
"""

import contextlib
import io
import math
import random
import sys
from collections import Counter
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import curry_train as curry
from recipes import SICK, train_torch

REGIMES = ("plain", "warm-up", "fine-tuning", "mixed precision", "converged", "accumulation", "long")


def network(kind, draw):
    width = draw.choice([32, 64, 128])
    if kind == "cnn":
        norm = draw.choice([nn.BatchNorm2d, nn.Identity])
        blocks = [layer for a, b in ((1, 8), (8, 16)) for layer in (nn.Conv2d(a, b, 3, padding=1), norm(b), nn.ReLU())]
        return nn.Sequential(
            nn.Unflatten(1, (1, 6, 6)), *blocks, nn.Flatten(), nn.Linear(576, width), nn.ReLU(), nn.Linear(width, 6)
        )
    if kind == "transformer":
        block = nn.TransformerEncoderLayer(
            32, 2, width, 0.1, draw.choice(["relu", "gelu"]), batch_first=True, norm_first=draw.random() < 0.5
        )
        return nn.Sequential(
            nn.Unflatten(1, (4, 9)),
            nn.Linear(9, 32),
            nn.TransformerEncoder(block, 2, enable_nested_tensor=False),
            nn.Flatten(),
            nn.Linear(128, 6),
        )
    activation = draw.choice([nn.ReLU, nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU])
    hidden = [layer for _ in range(draw.randint(1, 4)) for layer in (nn.Linear(width, width), activation())]
    return nn.Sequential(nn.Linear(36, width), activation(), *hidden, nn.Linear(width, 6))


def healthy(kind, regime, seed):
    draw = random.Random(f"{kind} {regime} {seed}")
    torch.manual_seed(draw.getrandbits(31))
    model, centres = network(kind, draw), 0.45 * torch.randn(6, 36)
    batch = draw.choice([16, 32, 64])

    def train(optimizer, steps, factor=lambda _: 1):
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        for _ in range(steps):
            for _ in range(2 if regime == "accumulation" else 1):
                y = torch.randint(6, (batch,))
                with torch.autocast("cpu", torch.bfloat16, enabled=regime == "mixed precision"):
                    loss = F.cross_entropy(model(centres[y] + torch.randn(batch, 36)), y)
                loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    rate = draw.choice([3e-4, 1e-3, 3e-3, 1e-2])
    optimizer = (
        torch.optim.AdamW(model.parameters(), rate)
        if draw.random() < 0.7
        else torch.optim.SGD(model.parameters(), 0.02, 0.9)
    )
    if regime in ("fine-tuning", "converged"):
        train(optimizer, 150)
    if regime == "fine-tuning":
        centres += 0.2 * torch.randn(6, 36)
        optimizer = torch.optim.AdamW(model.parameters(), draw.choice([5e-6, 1e-5, 5e-5]))
    factors = {
        "warm-up": lambda step: min(1, step / draw_length),
        "converged": lambda step: (1 + math.cos(math.pi * min(1, step / 200))) / 20,
    }
    draw_length = draw.choice([100, 2000])
    with curry.watch(model, optimizer) as run:
        train(optimizer, 2000 if regime == "long" else 300, factors.get(regime, lambda _: 1))
    return run.flags


def main(half):
    seeds = {"fit": (0, 1, 2), "held-out": (3, 4, 5)}[half]
    torch.set_num_threads(1)
    warned, noted, caught, alarmed = Counter(), Counter(), Counter(), 0
    runs = [(kind, regime, seed) for kind in ("mlp", "cnn", "transformer") for regime in REGIMES for seed in seeds]
    with contextlib.redirect_stderr(io.StringIO()):
        for run in runs:
            flags = healthy(*run)
            alarms = {f.code for f in flags if f.severity != "note"}
            warned.update(alarms)
            noted.update({f.code for f in flags} - alarms)
            alarmed += bool(alarms)
            if alarms:
                print(run, [(f.code, f.evidence[0], f.message) for f in flags if f.severity != "note"])
        for flag, recipe in SICK.items():
            for seed in seeds:
                own = replace(recipe, seed=seed, batch=(32, 64, 128)[seed % 3])
                caught[flag] += flag in [f.code for f in train_torch(own)[0].flags]
    print(f"{alarmed} of {len(runs)} healthy runs raised a warning or an error\n")
    print("| Flag | Sick runs caught | Healthy runs warned | Healthy runs noted |\n|---|---|---|---|")
    for flag in SICK:
        print(f"| {flag} | {caught[flag]} of {len(seeds)} | {warned[flag]} | {noted[flag]} |")


if __name__ == "__main__":
    main(sys.argv[1])
