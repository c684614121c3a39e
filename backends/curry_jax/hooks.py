"""The two places where curry steps into a JAX script: differentiation, and calls of compiled functions."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from curry_core.patching import Patches
from curry_jax import private

# call(function, args, kwargs): make a call that nothing is tracing.
TopLevel = Callable[[Callable, tuple, dict], Any]
# differentiate(loss of the arguments, arguments, value_and_grad for such a loss, the user's function), or None to pass.
Differentiate = Callable[[Callable, Any, Callable, Callable], Any]


class Compiled:
    """Stands in for a jitted function."""

    def __init__(self, function: Any, call: TopLevel) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = getattr(function, "__wrapped__", function)
        self._function, self._call = function, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._function, args, kwargs) if private.is_eager() else self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __reduce__(self) -> tuple:
        return functools.reduce, (max, [self._function])  # pickles as the plain function, with no need of curry


def hook_calls(patches: Patches, call: TopLevel) -> None:
    def transform(original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(2).f_globals.get("__name__", "").startswith(("jax.", "optax.")):
            return original(*args, **kwargs)
        if not args and not {"fun", "f"} & set(kwargs):
            return lambda function: Compiled(original(function, **kwargs), call)
        return Compiled(original(*args, **kwargs), call)

    def loop(original: Callable, /, *args: Any, **kwargs: Any) -> Any:
        return call(original, args, kwargs) if private.is_eager() else original(*args, **kwargs)

    for name in ("jit", "pmap"):
        patches.around(jax, name, transform)
    for name in ("scan", "fori_loop", "while_loop"):
        patches.around(jax.lax, name, loop)


def hook_gradients(patches: Patches, differentiate: Differentiate) -> None:
    value_and_grad = jax.value_and_grad

    def transform(
        with_value: bool,
        original: Callable,
        /,
        fun: Callable,
        argnums: Any = 0,
        has_aux: bool = False,
        *more: Any,
        **options: Any,
    ) -> Callable:
        plain = original(fun, argnums, has_aux, *more, **options)
        positions = [argnums] if isinstance(argnums, int) else list(argnums)

        @functools.wraps(plain)
        def differentiated(*args: Any, **kwargs: Any) -> Any:
            if not all(0 <= position < len(args) for position in positions):
                return plain(*args, **kwargs)

            def loss(arguments: Any) -> Any:
                own = dict(zip(positions, [arguments] if isinstance(argnums, int) else arguments))
                return fun(*(own.get(i, arg) for i, arg in enumerate(args)), **kwargs)

            arguments = args[argnums] if isinstance(argnums, int) else tuple(args[i] for i in positions)
            result = differentiate(loss, arguments, lambda f: value_and_grad(f, 0, has_aux, *more, **options), fun)
            if result is None:
                return plain(*args, **kwargs)
            value, gradients = result
            return result if with_value else (gradients, value[1]) if has_aux else gradients

        return differentiated

    patches.around(jax, "value_and_grad", functools.partial(transform, True))
    patches.around(jax, "grad", functools.partial(transform, False))
