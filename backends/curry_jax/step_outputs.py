"""Each step's loss and finiteness, from what the step returns anyway. Keeping a reference costs no device work."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from curry_jax.arrays import is_float

SMALL = 4096


def _host(array: Any) -> np.ndarray | None:
    gone = array is None or (isinstance(array, jax.Array) and array.is_deleted())
    return (
        None
        if gone
        else np.asarray(
            array if getattr(array, "is_fully_addressable", True) else array.addressable_data(0), np.float32
        )
    )


class StepOutputs:
    def __init__(self) -> None:
        self.steps = 1  # in one call
        self._loss: int | None = None  # which leaf of the result
        self._sentinels: list[int] | None = None
        self._kept: list[tuple[int, Any, list[Any]]] = []

    def learn(self, result: Any, losses: list[float]) -> None:
        """Find the loss among the outputs by its value, and two small arrays that turn NaN when the weights do."""
        self.steps = len(losses)
        if self._sentinels is not None:
            return
        leaves = jax.tree.leaves(result)
        small = {
            i: values
            for i, leaf in enumerate(leaves)
            if is_float(leaf) and leaf.size <= SMALL and (values := _host(leaf)) is not None
        }
        scalars = {
            i: values for i, values in small.items() if values.size in (1, len(losses), jax.local_device_count())
        }
        fits = (
            i
            for i, v in scalars.items()
            for mine in (np.mean(losses), losses[0], losses[-1])
            if np.isclose([v.mean(), v.flat[0]], mine, rtol=1e-2).any()
        )
        self._loss = next(fits, None)
        finite = [i for i, values in small.items() if i not in scalars and np.isfinite(values).all()]
        self._sentinels = finite[:1] + finite[-1:]

    def keep(self, step: int, result: Any) -> None:
        leaves = jax.tree.leaves(result)
        if self._sentinels is not None and len(leaves) > max([self._loss or 0, *self._sentinels]):
            self._kept.append(
                (step, None if self._loss is None else leaves[self._loss], [leaves[i] for i in self._sentinels])
            )

    def sentinel_of(self, result: Any) -> float:
        leaves = jax.tree.leaves(result)
        return _total([leaves[i] for i in self._sentinels or () if i < len(leaves)])

    def take(self) -> Iterator[tuple[int, float | None, float]]:
        """Each kept step's number, loss and sentinel."""
        kept, self._kept = self._kept, []
        # Non-finite weights stay so: unless the last are, the others needn't be fetched.
        spoilt = bool(kept) and not np.isfinite(_total(kept[-1][2]))
        for (last, _, sentinels), loss in zip(kept, jax.device_get([_alive(loss) for _, loss, _ in kept])):
            values = (
                [None] * self.steps
                if loss is None
                else loss.ravel().tolist()
                if loss.size == self.steps
                else [float(loss.mean())] * self.steps
            )
            for step, value in enumerate(values, last - self.steps + 1):
                yield step, value, _total(sentinels) if spoilt and step == last else 0.0


def _alive(array: Any) -> Any:
    return (
        None
        if array is None or array.is_deleted()
        else array
        if array.is_fully_addressable
        else array.addressable_data(0)
    )


def _total(arrays: list[Any]) -> float:
    return sum(float(values.sum()) for array in arrays if (values := _host(array)) is not None)
