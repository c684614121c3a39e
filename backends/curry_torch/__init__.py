"""The PyTorch backend. Each part is imported when it is first needed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from curry_core.plugins import hookimpl
from curry_torch import arrays


class TorchBackend:
    name = "torch"
    to_numpy = staticmethod(arrays.to_numpy)

    def owns_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def owns_model(self, model: Any) -> bool:
        return isinstance(model, torch.nn.Module)

    def keep_random_state(self) -> AbstractContextManager:
        return arrays.keep_random_state()

    def read_pipeline(self, pipeline: Any) -> Iterator[Any] | None:
        from curry_torch.datasets import read_pipeline

        return read_pipeline(pipeline)

    def probe(self, setup: Any, facts: Any) -> None:
        from curry_torch.probes import probe

        probe(setup, facts)

    def overfit(self, setup: Any, steps: int) -> list[float]:
        from curry_torch.probes import overfit

        return overfit(setup, steps)

    def observe(self, observation: Any) -> None:
        from curry_torch.observer import Observer

        Observer(observation).install()

    def survey(self) -> AbstractContextManager:
        from curry_torch.shapes import survey

        return survey()

    def without_weights(self, build: Callable[[], Any]) -> None:
        from curry_torch.shapes import faked

        with faked():
            build()

    def trace_shapes(self, build_model: Callable[[], Any], cases: list[Any]) -> list[Any]:
        from curry_torch.shapes import trace_shapes

        return trace_shapes(build_model, cases)

    def record(self, run: Any, model: Any, optimizer: Any) -> AbstractContextManager:
        from curry_torch.recorder import Recorder

        return Recorder(run, model, optimizer).install()


_BACKEND = TorchBackend()


@hookimpl
def curry_backend() -> TorchBackend:
    return _BACKEND
