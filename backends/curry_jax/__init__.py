"""The JAX backend. Each part is imported when it is first needed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from curry_core.plugins import hookimpl
from curry_jax import arrays


class JaxBackend:
    name = "jax"
    to_numpy = staticmethod(arrays.to_numpy)

    def owns_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def owns_model(self, model: Any) -> bool:
        from curry_jax.models import is_model

        return is_model(model)

    def probe(self, setup: Any, facts: Any) -> None:
        from curry_jax.probes import probe

        probe(setup, facts)

    def overfit(self, setup: Any, steps: int) -> list[float]:
        from curry_jax.probes import overfit

        return overfit(setup, steps)

    def observe(self, observation: Any) -> None:
        from curry_jax.observer import Observer

        Observer(observation).install()

    def survey(self) -> AbstractContextManager:
        from curry_jax.shapes import survey

        return survey()

    def without_weights(self, build: Callable[[], Any]) -> None:
        jax.eval_shape(lambda: build())

    def trace_shapes(self, build_model: Callable[[], Any], cases: list[Any]) -> list[Any]:
        from curry_jax.shapes import trace_shapes

        return trace_shapes(build_model, cases)

    def record(self, run: Any, model: Any, optimizer: Any) -> AbstractContextManager:
        from curry_jax.recorder import Recorder

        return Recorder(run).install()


_BACKEND = JaxBackend()


@hookimpl
def curry_backend() -> JaxBackend:
    return _BACKEND
