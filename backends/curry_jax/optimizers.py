"""What optax transformations and NNX filters do to each parameter."""

import difflib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curry_core.patching import Patches
from curry_core.source import Location, user_line
from curry_core.syntax import search
from curry_jax.program import quickly_compiled

PROBE_STEPS = 4
PROBE_GRADIENT = 0.375


@dataclass(frozen=True)
class Response:
    """Of one leaf to made-up gradients."""

    frozen: bool
    passed_through: bool
    decay: float


def probe_updates(init: Callable, update: Callable, tree: Any, shapes: list[tuple]) -> list[Response]:
    """Push gradients through a transformation for a few steps, on tiny stand-ins for the leaves."""
    ones = tree.unflatten([np.ones([min(size, 2) for size in shape], np.float32) for shape in shapes])

    def updates_for(level: Any) -> list[Any]:
        def step(state: Any, _: None) -> tuple[Any, Any]:
            updates, state = update(jax.tree.map(lambda one: one * level, ones), state, ones)
            return state, [jnp.mean(leaf) for leaf in jax.tree.leaves(updates)]

        return jax.lax.scan(step, init(jax.tree.map(jnp.asarray, ones)), length=PROBE_STEPS)[1]

    compiled = quickly_compiled(updates_for)
    pushed, idle = (np.array(compiled(np.float32(level))) for level in (PROBE_GRADIENT, 0))
    # Where nothing moves yet, as under accumulation or a delayed start, nothing can be called frozen.
    return [
        Response(bool(pushed.any() and not a.any()), bool((a == PROBE_GRADIENT).all()), float(b[-1]))
        for a, b in zip(pushed, idle)
    ]


def hook_updates(patches: Patches, optax: Any, on_update: Callable[..., None]) -> None:
    """Report the outermost update of any transformation: `on_update(made at, init, update, inputs, outputs)`."""
    depth = [0]

    def watched(init: Callable, update: Callable, at: Location | None) -> Callable:
        def wrapper(updates: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            depth[0] += 1
            try:
                result = update(updates, state, *args, **kwargs)
            finally:
                depth[0] -= 1
            if not depth[0]:
                on_update(at, init, update, (updates, state), result)
            return result

        return wrapper

    make = optax.GradientTransformation.__new__
    patches.set(
        optax.GradientTransformation,
        "__new__",
        staticmethod(lambda kind, init, update: make(kind, init, watched(init, update, user_line()))),
    )

    def watch_multi_steps(optimizer: Any, *_: Any, **__: Any) -> None:
        optimizer.update = watched(optimizer.init, optimizer.update, user_line())

    patches.after(optax.MultiSteps, "__init__", watch_multi_steps)


def unmatched_clauses(model: Any, wrt: Any) -> Iterator[tuple[str, Location | None, list[str]]]:
    from flax import nnx

    entries = list(nnx.to_flat_state(nnx.state(model)))
    chosen = nnx.filterlib.to_predicate(wrt)
    left_out = [path for path, variable in entries if isinstance(variable, nnx.Param) and not chosen(path, variable)]

    def clauses(part: Any) -> Iterator[Any]:
        part = nnx.filterlib.to_predicate(part)
        for inner in getattr(part, "predicates", [part.predicate] if isinstance(part, nnx.Not) else ()):
            yield from clauses(inner)
        if isinstance(part, nnx.PathContains | nnx.WithTag):
            yield part

    for clause in clauses(wrt):
        if not any(clause(path, variable) for path, variable in entries):
            key = str(getattr(clause, "key", getattr(clause, "tag", "")))
            near = difflib.get_close_matches(key, {str(part) for path, _ in entries for part in path}, n=1)
            if left_out or near:
                at = next(search(f"[\"']{re.escape(key)}[\"']"), user_line())
                yield f"{type(clause).__name__}({key!r})", at, [".".join(map(str, path)) for path in left_out]
