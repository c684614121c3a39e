"""Tracing for `survey` and `check_shapes`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp

from curry_core.finding import Skip
from curry_core.handoff.crash import Crash
from curry_core.handoff.triple import Triple
from curry_core.patching import Patches
from curry_core.source import Location, user_line
from curry_core.trace import Op
from curry_jax import crashes, models
from curry_jax.arrays import triple
from curry_jax.hooks import hook_calls, hook_gradients
from curry_jax.losses import trace_loss


class Surveyed:
    """Learns of a crash where a function fails to trace, and of the calls that donate their arguments."""

    def __init__(self) -> None:
        self.crash: Crash | None = None
        self._donated_at: list[Location | None] = []

    def note(self, crash: Crash) -> None:
        self.crash = self.crash or crash

    def call(self, function: Callable, args: tuple, kwargs: dict) -> Any:
        alive = [
            leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.Array) and not leaf.is_deleted()
        ]
        self.crash = None
        try:
            result = function(*args, **kwargs)
        except (TypeError, ValueError):
            if self.crash is None and hasattr(function, "trace"):
                self.retrace(lambda: function.__wrapped__(*args, **kwargs))  # type: ignore[attr-defined]
            raise
        if any(leaf.is_deleted() for leaf in alive):
            self._donated_at = [user_line()]
        return result

    def retrace(self, function: Callable[[], Any]) -> None:
        with suppress(Exception):
            trace_loss(lambda _: function(), (), self.note)

    def ops(self) -> list[Op]:
        return []

    def crashes(self, error: BaseException | None) -> list[Crash]:
        if self.crash and (error is None or str(self.crash.error)[:80] in str(error)):
            return [self.crash]
        found = error and (
            crashes.donated_crash(error, self._donated_at) or crashes.crash_of(error, crashes.operands_of(error))
        )
        return [found] if isinstance(found, Crash) else []


@contextmanager
def survey() -> Iterator[Surveyed]:
    surveyed = Surveyed()

    def differentiate(loss: Callable, arguments: Any, value_and_grad: Callable, _: Callable) -> Any:
        try:
            return value_and_grad(trace_loss(loss, arguments, surveyed.note))(arguments)
        except jax.errors.JAXTypeError:
            return None  # it needs its values, which only the plain call has

    with Patches() as patches:
        hook_calls(patches, surveyed.call)
        hook_gradients(patches, differentiate)
        yield surveyed


def trace_shapes(build_model: Callable[[], Any], cases: list[dict[Any, Triple]]) -> list[Any]:
    outcomes: list[Any] = []

    def try_all() -> None:
        built = build_model()
        for case in cases:
            given = {
                key: jnp.zeros(spec.shape, jax.dtypes.canonicalize_dtype(spec.dtype)) for key, spec in case.items()
            }
            args, kwargs = (
                [a for key, a in given.items() if isinstance(key, int)],
                {k: a for k, a in given.items() if isinstance(k, str)},
            )
            if not outcomes:
                model = _adapt(built, args, kwargs)
            outcomes.append(_try(model, args, kwargs))

    jax.eval_shape(try_all)
    return outcomes


def _adapt(built: Any, args: list, kwargs: dict) -> models.Model:
    if hasattr(built, "init") and hasattr(built, "apply"):  # Linen makes its parameters from the first batch
        made: list[Any] = []

        def bound(_: Any, training: bool) -> Callable:
            made[:] = made or [
                built.init(jax.random.key(0), *args, **models.mode_keywords(built.__call__, False), **kwargs)
            ]
            return (model := models.adapt(built, made[0])).bound(model.params, training)

        with suppress(Exception):
            return models.adapt(
                built, built.init(jax.random.key(0), *args, **models.mode_keywords(built.__call__, False), **kwargs)
            )
        return models.Model({}, bound, type(built).__call__)  # it fails already there: do so under the tracer
    return models.adapt(built, None)


def _try(model: models.Model, args: list, kwargs: dict) -> Any:
    crashed: list[Any] = []
    try:
        traced = trace_loss(
            lambda params: models.batched(model, model.bound(params, False))(*args, **kwargs),
            model.params,
            crashed.append,
        )
    except jax.errors.JAXTypeError as error:
        return Skip(f"the model needs real values ({type(error).__name__}); try it inside `with curry.survey():`")
    except Exception as error:
        return crashed[0] if crashed else error
    return [triple(variable.aval) for variable in traced.jaxpr.outvars]
