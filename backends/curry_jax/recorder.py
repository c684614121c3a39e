"""Watches a JAX run. The user's compiled step is left as it is.

On a sampled step a twin of it runs first: the same function, traced again with the statistics in it and with
no outputs. It runs on the next step too, whose weights give the real update.
"""

import inspect
import itertools
import os
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import numpy as np

from curry_core.health.inputs import FIRST_PROBE
from curry_core.health.run import Run
from curry_core.health.statistics import effective_rank
from curry_core.patching import Patches
from curry_core.preflight.pipelines import keep_random_state
from curry_core.source import Location, user_frames, user_line
from curry_jax import private
from curry_jax.arrays import device_index, is_array, named_leaves
from curry_jax.hooks import Compiled, hook_calls, hook_gradients
from curry_jax.losses import trace_loss
from curry_jax.sampling import Sampler
from curry_jax.step_outputs import StepOutputs

MAX_TWINS = 16

# Part of every jit cache's key, so that a twin never reuses the real step's trace, nor the other way round.
# Its value is the recorder's number, as a twin's trace sends its statistics to the recorder that made it.
_in_twin = jax.make_user_context(0)
_numbers = itertools.count(1)


class Recorder:
    def __init__(self, run: Run) -> None:
        self.run, self._number = run, next(_numbers)
        self._steps: dict[Any, StepOutputs] = {}  # the functions that train
        self._twins: dict[tuple, Callable | None] = {}  # None for one that failed
        self._received: list[tuple[Any, dict]] = []
        self._open: dict[Any, tuple[int, dict]] = {}  # by loss: a sample that waits for the next weights
        self._models: dict[Any, str] = {}
        self._input_names: dict[int, str] = {}
        self._next = 1
        self._at: Location | None = None
        self._differentiated = self._in_loss = False

    def install(self) -> Patches:
        patches = Patches()
        patches.callback(self._finish)
        hook_calls(patches, self._call)
        hook_gradients(patches, self._differentiate)
        self.run.wrappers.append(self._adopt)
        return patches

    def _adopt(self, step: Callable) -> Callable:
        if isinstance(step, Compiled) or not hasattr(step, "lower"):
            return step
        self._steps[step] = StepOutputs()
        return Compiled(step, self._call)

    def _is_due(self, outputs: StepOutputs) -> bool:
        return not self.run.broken and (bool(self._open) or self._next <= self.run.step + outputs.steps)

    def _call(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        outputs = self._steps.get(function)
        if outputs is None or not hasattr(function, "lower"):  # a bare `scan` runs a different body at each call
            if self.run.broken or _in_twin.value or not self._trains(function, args, kwargs):
                return function(*args, **kwargs)
            outputs = self._steps.setdefault(function, StepOutputs())
        return self._step(outputs, lambda: self._run_twin(function, args, kwargs), function, args, kwargs)

    def _trains(self, function: Callable, args: tuple, kwargs: dict) -> bool:
        """Found by tracing, once a function. The real call then reuses that trace."""
        if vars(function).get("_curry_plain"):
            return False
        self._differentiated = False
        try:
            if hasattr(function, "trace"):
                function.trace(*args, **kwargs)
                vars(function)["_curry_plain"] = not self._differentiated
            else:
                jax.eval_shape(lambda: function(*args, **kwargs))
        except Exception:
            return False  # the real call raises it
        return self._differentiated

    def _step(
        self, outputs: StepOutputs, twin: Callable[[], Any], function: Callable, args: tuple, kwargs: dict
    ) -> Any:
        if not self._is_due(outputs):
            result = function(*args, **kwargs)
            self.run.step += outputs.steps
            outputs.keep(self.run.step, result)
            return result
        self._received = []
        with self.run.guarded():
            self.run.process, self.run.rank = os.getpid(), jax.process_index() if jax.process_count() > 1 else None
            with keep_random_state():
                twin()
            jax.effects_barrier()
        result = function(*args, **kwargs)
        with self.run.guarded():
            self._take_in(outputs, result)
        self.run.announce()
        return result

    def _run_twin(self, function: Callable, args: tuple, kwargs: dict) -> None:
        leaves, tree = jax.tree.flatten((args, kwargs))
        # Whether a Python number is static is the function's own business: try it as a value first.
        for numbers in ((int, float), (float,), ()):
            moving = [is_array(leaf) or type(leaf) in numbers for leaf in leaves]
            fixed = tuple(None if moves else leaf for leaf, moves in zip(leaves, moving))
            key = (function, tree, numbers, tuple(leaf if isinstance(leaf, Hashable) else id(leaf) for leaf in fixed))
            if key not in self._twins:
                if len(self._twins) > MAX_TWINS:
                    self._twins.clear()
                self._twins[key] = self._make_twin(function, tree, fixed, moving)
            if (twin := self._twins[key]) is None:
                continue
            try:
                with _in_twin(self._number):
                    return twin([leaf for leaf, moves in zip(leaves, moving) if moves])
            except (TypeError, ValueError):
                if not any(type(leaf) in numbers for leaf in leaves):
                    raise
                self._twins[key] = None

    def _make_twin(self, function: Callable, tree: Any, fixed: tuple, moving: list[bool]) -> Callable:
        def twin(values: list[Any]) -> None:
            remaining = iter(values)
            args, kwargs = tree.unflatten([next(remaining) if moves else leaf for leaf, moves in zip(fixed, moving)])
            function(*args, **kwargs)

        def without_effects(values: list[Any]) -> None:
            closed = jax.make_jaxpr(twin)(values)
            private.eval_jaxpr(private.without_callbacks(closed.jaxpr), closed.consts, *values)

        return inspect.unwrap(jax.jit)(without_effects)

    def _differentiate(self, loss: Callable, arguments: Any, value_and_grad: Callable, defined: Callable) -> Any:
        self._differentiated = True
        if self._in_loss:
            return None
        if _in_twin.value:
            return self._differentiate_with_statistics(loss, arguments, defined)
        if self.run.broken or not private.is_eager():
            return None
        outputs = self._steps.setdefault(getattr(defined, "__code__", None), StepOutputs())
        self._in_loss = True
        try:
            return self._step(
                outputs,
                partial(self._differentiate_with_statistics, loss, arguments, defined),
                value_and_grad(loss),
                (arguments,),
                {},
            )
        finally:
            self._in_loss = False

    def _differentiate_with_statistics(self, loss: Callable, arguments: Any, defined: Callable) -> Any:
        outer, self._in_loss = self._in_loss, True
        try:
            traced = trace_loss(loss, arguments, lambda _: None)
        finally:
            self._in_loss = outer
        at = user_line()
        key = (tuple(traced.names), tuple(leaf.shape for leaf in traced.leaves), at)
        model = self._models.setdefault(key, f"model{len(self._models) + 1}." if self._models else "")
        sampler = Sampler(self.run, traced, model, _names_on_stack())
        self._at = sampler.risky_line or self._at or at
        result, gradients, vector, unpack = sampler.differentiate()

        def receive(device: Any, values: Any) -> None:
            if not int(device):
                self._received.append((key, unpack(np.array(values))))

        private.emit(receive, [device_index(), vector])
        return result, traced.tree.unflatten(gradients)

    def _take_in(self, outputs: StepOutputs, result: Any) -> None:
        run, received = self.run, self._received
        if not received:
            run.cannot_see(
                "anything", "the step's gradient function was made before the watch began; make it inside the step"
            )
            run.broken = True
            return
        outputs.learn(result, [float(found["loss", None]) for _, found in received])
        self._flush()
        sentinel = outputs.sentinel_of(result)
        for index, (key, found) in enumerate(received):
            if key in self._open:
                self._close_sample(*self._open.pop(key), found)
            run.step += 1
            run.add_steps(
                run.step,
                [found["loss", None]],
                [sentinel if index == len(received) - 1 else 0],
                self._at,
                "new weights",
            )
            if run.step >= self._next:
                self._open[key] = run.step, found
                self._next = run.next_sampled(run.step + 1)
        self._open = {key: entry for key, entry in self._open.items() if entry[0] > run.step - 16}

    def _close_sample(self, step: int, found: dict, later: dict) -> None:
        for (name, place), block in list(found.items()):
            if name == "block" and (name, place) in later:
                change = later[name, place].astype(np.float64) - block
                found["block_sq", place], found["update_sq", place] = (
                    np.square(block, dtype=np.float64).sum(),
                    np.square(change).sum(),
                )
                found["update_rank", place] = effective_rank(change)
        self.run.add_sample(
            step, {key: value for key, value in found.items() if key[1] != "input_costs" or step >= FIRST_PROBE}
        )

    def _flush(self) -> None:
        kept = sorted(entry for outputs in self._steps.values() for entry in outputs.take())
        for start in range(0, len(kept), 4096):
            steps, losses, sentinels = zip(*kept[start : start + 4096])
            self.run.add_steps(steps[-1], losses, sentinels, self._at, "new weights")

    def _finish(self) -> None:
        with self.run.guarded():
            self._flush()
            for step, found in self._open.values():
                self._close_sample(step, found, {})


def _names_on_stack() -> dict[int, str]:
    """What the user's code calls each array that it holds."""
    names: dict[int, str] = {}
    for frame in user_frames():
        for name, value in frame.f_locals.items():
            if is_array(value):
                names.setdefault(id(value), name)
            elif (
                type(value) in (dict, tuple)
                and len(value) < 32
                and all(map(is_array, value.values() if isinstance(value, dict) else value))
            ):
                names |= {
                    id(leaf): path if isinstance(value, dict) else f"{name}.{path}"
                    for path, leaf in named_leaves(value)
                    if id(leaf) not in names
                }
    return names
