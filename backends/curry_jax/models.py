"""NNX, Linen, Equinox and plain functions behind one interface: parameters, and a model to call."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from curry_core.finding import Skip
from curry_core.source import Location, is_user_file

_MODE_KEYWORDS = {"train": True, "training": True, "is_training": True, "deterministic": False, "inference": False}


@dataclass
class Model:
    params: Any
    bound: Callable[[Any, bool], Any]  # parameters and whether to train, to something to call
    function: Any  # the user's own, for its line
    optimizers: list[Any] = field(default_factory=list)
    wrong_modes: list[tuple[str, str, Location | None]] | None = None
    per_sample: bool = False

    @property
    def at(self) -> Location | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return Location(code.co_filename, code.co_firstlineno) if code and is_user_file(code.co_filename) else None


def _is(value: Any, module: str) -> bool:
    return module in sys.modules and isinstance(value, sys.modules[module].Module)


def is_model(model: Any) -> bool:
    if type(model) is tuple and len(model) == 2:
        return is_model(model[0])
    is_state = hasattr(model, "apply_fn") and hasattr(model, "params")
    is_function = (
        inspect.isroutine(model) or isinstance(model, partial) or (callable(model) and hasattr(model, "lower"))
    )
    return is_state or is_function or any(_is(model, name) for name in ("flax.nnx", "flax.linen", "equinox"))


def adapt(model: Any, params: Any) -> Model:
    if type(model) is tuple:
        model, params = model
    if _is(model, "flax.nnx"):
        return _nnx(model)
    if _is(model, "equinox"):
        return _equinox(model)
    if hasattr(model, "apply_fn"):
        others = {"batch_stats": model.batch_stats} if getattr(model, "batch_stats", None) else {}
        owner = getattr(model.apply_fn, "__self__", None)
        variables = (
            model.params
            if not _is(owner, "flax.linen") or "params" in model.params
            else {"params": model.params, **others}
        )
        adapted = adapt(model.apply_fn, variables)
        if variables is not model.params or not _is(owner, "flax.linen"):
            adapted.optimizers = [model.tx]
        return adapted
    model = model.__self__ if _is(getattr(model, "__self__", None), "flax.linen") else model
    if params is None:
        raise Skip("this model holds no parameters; pass params=, or model=(model, params)")
    return _linen(model, params) if _is(model, "flax.linen") else _plain(model, params)


def mode_keywords(function: Callable, training: bool) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return {name: training == sense for name, sense in _MODE_KEYWORDS.items() if name in names}


def _key(function: Callable) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return {name: jax.random.key(0) for name in ("key", "rng") if name in names}


def _plain(function: Callable, params: Any) -> Model:
    return Model(
        params,
        lambda params, training: partial(function, params, **mode_keywords(function, training), **_key(function)),
        function,
    )


def _linen(module: Any, variables: Any) -> Model:
    variables = dict(variables) if "params" in variables else {"params": variables}
    params = variables.pop("params")

    def bound(params: Any, training: bool) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            streams = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
            kwargs = mode_keywords(module.__call__, training) | kwargs
            return module.apply(
                {"params": params, **variables}, *args, rngs=streams, mutable=list(variables), **kwargs
            )[0]

        return call

    return Model(params, bound, type(module).__call__)


def _nnx(module: Any) -> Model:
    from flax import nnx

    structure, params, rest = nnx.split(module, nnx.Param, ...)

    def bound(params: Any, training: bool) -> Any:
        copy = nnx.merge(structure, params, rest, copy=True)
        copy.train() if training else copy.eval()
        return (
            partial(copy, **keywords)
            if callable(copy) and (keywords := mode_keywords(copy.__call__, training))
            else copy
        )

    adapted = Model(params, bound, getattr(type(module), "__call__", None))  # noqa: B004
    copy = nnx.merge(structure, params, rest, copy=True)
    copy.train()
    copy.eval()
    adapted.wrong_modes = [
        ("eval", ".".join(map(str, path)) or type(layer).__name__, adapted.at)
        for path, layer in nnx.iter_graph(copy)
        if isinstance(layer, nnx.Module)
        and False in (getattr(layer, "deterministic", None), getattr(layer, "use_running_average", None))
    ]
    return adapted


def _equinox(module: Any) -> Model:
    import equinox

    params, rest = equinox.partition(module, equinox.is_inexact_array)

    def bound(params: Any, training: bool) -> Any:
        return equinox.nn.inference_mode(equinox.combine(params, rest), not training)

    return Model(params, bound, type(module).__call__, per_sample=True)


def batched(model: Model, call: Any) -> Callable:
    """Equinox models take one sample at a time."""
    return jax.vmap(partial(call, **_key(call.__call__))) if model.per_sample else call
