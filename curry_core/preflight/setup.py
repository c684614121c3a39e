"""What a user hands to `run_preflight`, in one form for every backend."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from curry_core.finding import Skip
from curry_core.nested import arrays, map_leaves


@dataclass
class Setup:
    model: Any
    optimizers: list[Any]
    batch: Any = None
    loss_fn: Callable[[Any, Any], Any] | None = None
    objective: Callable[[Any, Any], Any] | None = None
    params: Any = None  # for a model that doesn't hold its own
    wanted: frozenset[str] = frozenset()  # of: zero_grad, modes, shapes, gradients, influence, dropout, optimizer
    enforcing: Callable[[], AbstractContextManager] = nullcontext  # checks the model's annotations while it is open

    def need_batch(self) -> Any:
        if self.batch is None:
            raise Skip("there is no batch to try; pass dummy_batch=, or give the model a dummy_batch() method")
        return self.batch

    def forward(self, call: Callable[..., Any], batch: Any) -> Any:
        inputs = self._split(call, batch)[0]
        if isinstance(inputs, Mapping):
            return call(**inputs)
        return call(*inputs) if isinstance(inputs, tuple | list) else call(inputs)

    def loss(self, call: Callable[..., Any], batch: Any, seen: Callable[[Any], None] = lambda output: None) -> Any:
        if self.objective:
            return self.objective(call, batch)
        output = self.forward(call, batch)
        seen(output)
        if self.loss_fn:
            return self.loss_fn(output, self._split(call, batch)[1])
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        own = own if own is not None else next((a for a in arrays(output) if not a.shape), None)
        if own is None:
            raise Skip("the model returns no loss of its own; pass loss_fn= or objective=")
        return own

    def _split(self, call: Callable[..., Any], batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            name = next((key for key in ("labels", "target", "targets", "label", "y") if key in batch), None)
            if name and self.loss_fn and not _takes(getattr(call, "forward", call), name):
                return {key: value for key, value in batch.items() if key != name}, batch[name]
            return batch, batch.get(name)
        if isinstance(batch, tuple | list) and len(batch) > 1:
            return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
        return batch, None

    @property
    def batch_size(self) -> int:
        return next((array.shape[0] for array in arrays(self.need_batch()) if array.shape), 0)

    def resized(self) -> tuple[Any, int]:
        """The batch at another size, chosen to equal none of its other dimensions."""
        size = self.batch_size
        taken = {length for array in arrays(self.batch) for length in array.shape}
        other = next(n for n in (3, 2, 5, 7, 11, 13, 17, size + 1) if n not in taken or n == size + 1)
        rows = [i % max(size, 1) for i in range(other)]

        def resize(array: Any) -> Any:
            return array[np.array(rows)] if array.shape and array.shape[0] == size else array

        return map_leaves(resize, self.batch), other


def _takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def make_batch(dummy_batch: Any, model: Any) -> Any:
    source = getattr(model, "dummy_batch", None) if dummy_batch is None else dummy_batch
    return source() if callable(source) else source
