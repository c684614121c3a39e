"""Every interface beside its peers: `python bench.py [--device cuda] [section ...]`.

Contenders take turns within each round, and a figure is the median over the rounds. "bare again" is the
control: its distance from 1 is the noise.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Annotated

import curry_train as curry
import models
import peers
from simulated import write_record

CURRY = [sys.executable, "-m", "curry_train"]
SCRIPT = str(Path(__file__).with_name("models.py"))
SMALL = ("mlp", "cnn", "gpt")
MODELS = (*SMALL, "deep", "gpt2")
REFERENCE_RUN = """
import torch

model = torch_model("mlp")
optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
rng = np.random.default_rng(0)
for step in range(20):
    x, y = map(torch.from_numpy, batch_for("mlp", rng))
    optimizer.zero_grad()
    torch_loss(model(x), y).backward()
    optimizer.step()
"""


def timed(work, count=1):
    began = time.perf_counter()
    for index in range(count):
        work(index)
    if "torch" in sys.modules and (cuda := sys.modules["torch"].cuda).is_initialized():
        cuda.synchronize()
    return (time.perf_counter() - began) / count


def once(work):
    return partial(timed, lambda _: work())


def race(contenders, rounds):
    """Each contender times itself. Returns the median times, and the median ratios to the first."""
    times = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    first = next(iter(contenders))
    return tuple(
        {name: statistics.median(row[name] / (row[first] if relative else 1) for row in times) for name in contenders}
        for relative in (False, True)
    )


def show(label, contenders, rounds, unit=1.0, suffix="s"):
    times, ratios = race(contenders, rounds)
    print(
        f"{label}:",
        "; ".join(f"{name} {times[name] / unit:.3g} {suffix} ({ratios[name]:.3f}x)" for name in times),
        flush=True,
    )


def process(*command):
    return partial(timed, lambda _: subprocess.run(command, capture_output=True, check=True))


def peak_megabytes(*command):
    """Through a small parent of its own: a child starts with its parent's peak."""
    run = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], capture_output=True); "
    read = "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    return int(subprocess.check_output([sys.executable, "-c", run + read, *command])) / 1024


def start_up(_):
    contenders = {
        "python": process(sys.executable, "-c", ""),
        "import": process(sys.executable, "-c", "import curry_train"),
    }
    show("start-up", contenders | {"--help": process(*CURRY, "--help")}, 15, 1e-3, "ms")


def contracts(_):
    import chex
    import dltype
    import torch
    from beartype import beartype
    from jaxtyping import Float, jaxtyped

    def layer(x: Float[torch.Tensor, "b t d"], w: Float[torch.Tensor, "d d"]) -> Float[torch.Tensor, "b t d"]:
        return x

    rows, square = (Annotated[torch.Tensor, dltype.FloatTensor[axes]] for axes in ("b t d", "d d"))

    @dltype.dltyped()
    def with_dltype(x: rows, w: square) -> rows:
        return x

    def pinned(x, w):
        return curry.handoff("x", x, shape="b t 8", dtype=torch.float32, device="cpu")

    def with_chex(x, w):
        chex.assert_shape([x, w], [(None, None, 8), (8, 8)])

    functions = {
        "jaxtyping + beartype": jaxtyped(typechecker=beartype)(layer),
        "bare": layer,
        "@checked": curry.checked(layer),
        "handoff": pinned,
        "dltype": with_dltype,
        "chex": with_chex,
    }
    for label, lengths in {
        "one shape": [7],
        "500 lengths": range(1, 501),
        "every length new": range(1, 10_001),
    }.items():
        weight, pool = torch.ones(8, 8), [torch.empty(()).expand(4, length, 8) for length in lengths]
        calls = list(itertools.islice(itertools.cycle(pool), 10_000))

        def measure(function, calls=calls, weight=weight):
            began = time.perf_counter()
            for x in calls:
                function(x, weight)
            return (time.perf_counter() - began) / len(calls)

        show(f"contracts, {label}", {name: partial(measure, f) for name, f in functions.items()}, 7, 1e-6, "us")


def check(device):
    for backend, name in itertools.product(("torch", "jax"), MODELS):
        steps = "5" if name == "gpt2" and device == "cpu" else "20"
        bare = process(sys.executable, SCRIPT, backend, name, steps, device)
        checked = process(*CURRY, "check", "--steps", steps, SCRIPT, backend, name, "1000", device)
        rounds = 3 if name in SMALL and device == "cpu" else 1
        show(f"check, {backend} {name}", {"script": bare, "curry check": checked}, rounds)


def traincheck(_):
    """Only the first of its four commands: tracing a run that is known to be good."""
    script = Path(scratch, "reference.py")
    script.write_text(Path(SCRIPT).read_text().partition("if __name__")[0] + REFERENCE_RUN)
    collect = [Path(sys.executable).with_name("traincheck-collect"), "-p", script, "--models-to-track", "model"]
    contenders = {
        "script": process(sys.executable, script),
        "curry check": process(*CURRY, "check", script),
        "traincheck-collect": process(*collect, "--output-dir", Path(scratch, "trace")),
    }
    with chdir(scratch):
        show("check, torch mlp", contenders, 1)


def preflight(device):
    import torchtest2

    for name in MODELS:
        model, optimizer, batch, step = models.torch_training(name, device)
        step(0)
        trial = partial(curry.run_preflight, model, optimizer, models.torch_loss, batch)
        peer = partial(torchtest2.check_model, model, *batch, loss_fn=models.torch_loss, optimizer=optimizer)
        assert not trial()
        contenders = {"step": partial(timed, step), "run_preflight": once(trial)}
        show(f"run_preflight, torch {name}", contenders, 5 if name in SMALL else 3, 1e-3, "ms")
        if name in SMALL or device != "cpu":  # on the others it takes minutes
            show(f"torchtest2, {name}", contenders | {"torchtest2": once(peer)}, 1, 1e-3, "ms")


def preflight_memory(_):
    code = (
        f"import sys; sys.path.insert(0, {str(Path(SCRIPT).parent)!r}); import models, "
        f"curry_train as c; m, o, b, step = models.torch_training('gpt2'); "
    )
    peaks = [
        peak_megabytes(sys.executable, "-c", code + work)
        for work in ("step(0); step(1)", "step(0); o.zero_grad(); c.run_preflight(m, o, models.torch_loss, b)")
    ]
    print(f"run_preflight, gpt2, peak memory: training {peaks[0]:.0f} MB; with run_preflight {peaks[1]:.0f} MB")


def preflight_jax(_):
    """It compiles, so it is held against the first step, which does too."""
    for name in (*SMALL, "gpt2"):
        parts, _, step = models.jax_training(name)
        contenders = {"first step": partial(timed, step), "later step": partial(timed, step)}
        show(
            f"run_preflight, jax {name}", contenders | {"run_preflight": once(partial(curry.run_preflight, **parts))}, 1
        )


def watched(step, count, every, *objects):
    """The time of a step once the watch has settled. With `every` large, of an unsampled step."""
    with curry.watch(*objects, every=every, record=tempfile.mkdtemp(dir=scratch)) as run:
        timed(step, count if every == 1 else 2)
        assert not run.broken
        return timed(step, count)


def watch(device):
    for name, count in {"mlp": 60, "cnn": 40, "gpt": 10, "deep": 4, "gpt2": 1 if device == "cpu" else 10}.items():
        model, optimizer, _, step = models.torch_training(name, device)
        timed(step, 2)
        contenders = {
            "bare": partial(timed, step, count),
            "bare again": partial(timed, step, count),
            "unsampled": partial(watched, step, count, 10**9, model, optimizer),
            "every step": partial(watched, step, count, 1, model, optimizer),
        }
        for peer, attach in peers.WATCHERS.items():
            if (name, peer) != ("deep", "monitorch"):  # that takes minutes
                own, *_, own_step = models.torch_training(name, device)
                timed(own_step := attach(own, own_step), 1)
                contenders[peer] = partial(timed, own_step, count)
        show(f"watch, torch {name}", contenders, 7 if name in SMALL else 3, 1e-3, "ms")


def watch_jax(device):
    for name, count in {"mlp": 300, "cnn": 100, "gpt": 20, "gpt2": 1 if device == "cpu" else 20}.items():
        _, update, step = models.jax_training(name)
        for label, every in (("unsampled", 10**9), ("every step", 1)):
            with curry.watch(every=every) as run:
                steps = {"bare": step, "bare again": step, label: partial(step, update=run.wrap(update))}
                timed(step), timed(steps[label], 3)
                contenders = {key: partial(timed, own, count) for key, own in steps.items()}
                show(f"watch, jax {name}", contenders, 7 if name in SMALL else 3, 1e-3, "ms")
                assert not run.broken


def records(_):
    for layers, steps, ranks in (
        (200, 10**6, 1),
        (2000, 10**6, 1),
        (200, 10**7, 1),
        (200, 10**6, 10),
        (1000, 10**6, 1),
        (20, 1000, 1024),
    ):
        write_record(folder := Path(tempfile.mkdtemp(dir=scratch)), layers, steps, ranks)
        size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
        costs = []
        for command in ("diagnose", "report"):
            began = time.perf_counter()
            memory = peak_megabytes(*CURRY, command, str(folder))
            costs.append(f"{command} {time.perf_counter() - began:.2f} s, {memory:.0f} MB")
        page = (folder / "report.html").stat().st_size / 1e6
        print(
            f"record of {layers} layers, {steps:,} steps, {ranks} ranks ({size:.0f} MB):",
            "; ".join(costs),
            f"; page {page:.2f} MB",
            flush=True,
        )


def data(_):
    import numpy as np

    for rows in (10_000, 100_000):
        table = np.random.default_rng(0).normal(size=(rows, 32))
        seconds = timed(lambda _, t=table: curry.assert_no_leak_in_data_pipeline(t[len(t) // 10 :], t[: len(t) // 10]))
        print(f"leak check, {rows:,} rows: {seconds:.2f} s")


SECTIONS = {
    section.__name__: section
    for section in (
        start_up,
        records,
        check,
        traincheck,
        data,
        contracts,
        preflight,
        preflight_memory,
        preflight_jax,
        watch,
        watch_jax,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, open(os.devnull, "w") as nowhere:
        for chosen in options.sections or SECTIONS:
            with redirect_stderr(nowhere):
                SECTIONS[chosen](options.device)
