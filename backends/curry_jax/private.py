"""Every JAX name that isn't public API. tests/jax/test_private.py fails when one moves."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import CodeType
from typing import Any

import jax
import jax.extend.core
from jax._src import core, debugging
from jax._src.interpreters import batching, mlir

Literal = jax.extend.core.Literal
eval_jaxpr = core.eval_jaxpr


def is_eager() -> bool:
    return core.trace_state_clean()


def named_axes() -> dict[Any, int]:
    return dict(core.get_axis_env().axis_sizes)


def is_of_current_trace(value: Any) -> bool:
    return getattr(value, "_trace", None) is core.trace_ctx.trace


def unbatched(value: Any) -> Any:
    while isinstance(value, batching.BatchTracer):
        value = value.val
    return value


def is_unbatched_eager() -> bool:
    """No compiler is tracing, though `vmap` may be."""
    trace = core.trace_ctx.trace
    while isinstance(trace, batching.BatchTrace):
        trace = trace.parent_trace
    return trace is core.eval_trace


def frames_of(eqn: Any) -> list[tuple[CodeType, int]]:
    """The stack at which an equation was traced, innermost first: each frame's code and instruction."""
    traceback = eqn.source_info.traceback
    return list(zip(*traceback.raw_frames())) if traceback else []


def carries_of(scan: Any) -> range:
    """Which of a scan's operands are carried."""
    params = scan.params
    constants, carried = (
        map(len, params["ft_in"].unpack()[:2]) if "ft_in" in params else (params["num_consts"], params["num_carry"])
    )
    return range(constants, constants + carried)


def bind(eqn: Any, operands: Sequence[Any], without_mesh: bool) -> list[Any]:
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    if without_mesh:
        params = params | {name: None for name in ("sharding", "out_sharding") if name in params}
    with nullcontext() if without_mesh else eqn.ctx.manager:
        result = eqn.primitive.bind(*functions, *operands, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def without_callbacks(jaxpr: Any) -> Any:
    """A jaxpr less the user's prints and logging callbacks, which mustn't run twice."""

    def strip(value: Any) -> Any:
        if hasattr(value, "eqns") and value.effects:
            inner = getattr(value, "jaxpr", value)
            return without_callbacks(value) if inner is value else value.replace(jaxpr=without_callbacks(inner))
        return tuple(map(strip, value)) if type(value) is tuple else value

    kept = []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("debug_callback", "debug_print", "io_callback"):
            if eqn.outvars:
                raise NotImplementedError("the step reads from the host with io_callback, so it can't be run twice")
        else:
            kept.append(
                eqn.replace(params={key: strip(value) for key, value in eqn.params.items()}) if eqn.effects else eqn
            )
    return jaxpr.replace(eqns=kept)


# A debug callback that `vmap` doesn't unroll: it reports the first element only.
_emit = jax.extend.core.Primitive("curry_emit")
_emit.multiple_results = True
_emit.def_impl(lambda *values, receiver: receiver(*values) or [])
_emit.def_effectful_abstract_eval(lambda *_, receiver: ([], {debugging.debug_effect}))


def _lower(*values: Any, receiver: Callable) -> list:
    jax.debug.callback(partial(receiver), *values)
    return []


def _first_element(_: Any, values: Sequence[Any], axes: Sequence[int | None], *, receiver: Callable) -> tuple:
    firsts = [v if axis is None else jax.lax.index_in_dim(v, 0, axis, keepdims=False) for v, axis in zip(values, axes)]
    return _emit.bind(*firsts, receiver=receiver), ()


mlir.register_lowering(_emit, mlir.lower_fun(_lower, multiple_results=True), cacheable=False)
batching.fancy_primitive_batchers[_emit] = _first_element


def emit(receiver: Callable[..., None], values: Sequence[Any]) -> None:
    """Call `receiver(*values)` on the host whenever the traced code runs."""
    _emit.bind(*map(jax.lax.stop_gradient, values), receiver=receiver)
